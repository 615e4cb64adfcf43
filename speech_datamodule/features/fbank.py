"""Kaldi's log mel filterbank."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from speech_datamodule.features.fbank_spec import EPSILON, INT16_SCALE, FbankSpec
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.features.mel import mel_filters, span_of, window_function


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fbank(Filterbank):
    """`compute-fbank-feats`, with fairseq's defaults: 80 bins and no dither.

    `sample_scale` is what a sample at full scale counts as: 32768 in Kaldi and fairseq, and 1 in Lhotse.
    """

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
    sample_scale: float = INT16_SCALE

    def check(self) -> None:
        super().check()
        self.require_positive("sample_scale")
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
        return self.samples_in(self.frame_length_ms)

    @property
    def overhang(self) -> int:
        return (self.window_samples - self.shift_samples) * self.snip_edges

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

    def covered(self, samples: np.ndarray) -> np.ndarray:
        count = (self.frame_count(len(samples)) - 1) * self.shift_samples + self.window_samples
        first = 0 if self.snip_edges else self.shift_samples // 2 - self.window_samples // 2
        return span_of(samples, first, count, "symmetric")

    def spec(self) -> FbankSpec:
        return FbankSpec(
            window=window_function(self.window_type, self.window_samples),
            shift=self.shift_samples,
            fft_size=self.fft_size,
            filters=mel_filters(self.num_mel_bins, self.low_freq, self.top_freq, self.fft_size, self.sample_rate),
            scale=self.sample_scale,
            removes_mean=self.remove_dc_offset,
            preemphasis=self.preemphasis_coefficient,
            dither=self.dither,
            use_power=self.use_power,
            use_log=self.use_log_fbank,
            energy_floor=max(EPSILON, self.energy_floor) if self.use_energy else None,
        )


def lhotse_fbank() -> Fbank:
    """Lhotse's defaults, which icefall's models are trained on. conf/data/features/lhotse.yaml says the same."""
    return Fbank(sample_scale=1, snip_edges=False, high_freq=-400)
