"""The filterbank's options, and the sizes and tables that follow from them."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from speech_datamodule.features.mel import mel_filters, window_function
from speech_datamodule.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class FbankOptions(Options):
    key = "data.features"

    sample_rate: int = 16000
    num_mel_bins: int = 80
    frame_length_ms: float = 25.0
    frame_shift_ms: float = 10.0
    window_type: Literal["povey", "hamming", "hanning", "blackman", "sine", "rectangular"] = "povey"
    preemphasis_coefficient: float = 0.97
    remove_dc_offset: bool = True
    snip_edges: bool = True
    low_freq: float = 20.0
    high_freq: float = 0.0
    dither: float = 0.0
    round_to_power_of_two: bool = True
    use_power: bool = True
    use_log_fbank: bool = True
    use_energy: bool = False
    energy_floor: float = 0.0

    def check(self) -> None:
        self.require_positive("sample_rate", "num_mel_bins")
        self.require_not_negative("low_freq", "dither", "energy_floor")
        self.require("frame_length_ms", self.window_samples >= 2, "the length of two samples or more")
        self.require("frame_shift_ms", self.shift_samples >= 1, "the length of one sample or more")
        self.require_share("preemphasis_coefficient")
        nyquist = self.sample_rate / 2
        self.require("high_freq", self.low_freq < self.top_freq <= nyquist, f"between low_freq and {nyquist:g}")

    @functools.cached_property
    def feature_size(self) -> int:
        return self.num_mel_bins + self.use_energy

    @functools.cached_property
    def window_samples(self) -> int:
        return int(self.sample_rate * self.frame_length_ms / 1000 + 1e-9)

    @functools.cached_property
    def shift_samples(self) -> int:
        return int(self.sample_rate * self.frame_shift_ms / 1000 + 1e-9)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window_samples - 1).bit_length() if self.round_to_power_of_two else self.window_samples

    @property
    def top_freq(self) -> float:
        return self.high_freq if self.high_freq > 0 else self.sample_rate / 2 + self.high_freq

    def frame_count(self, sample_count: int) -> int:
        if self.snip_edges:
            return max(0, 1 + (sample_count - self.window_samples) // self.shift_samples)
        return (sample_count + self.shift_samples // 2) // self.shift_samples

    def window(self) -> np.ndarray:
        return window_function(self.window_type, self.window_samples)

    def filters(self) -> np.ndarray:
        return mel_filters(self.num_mel_bins, self.low_freq, self.top_freq, self.fft_size, self.sample_rate)
