"""Kaldi's log mel filterbank."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.features.mel import EPSILON, INT16_SCALE, FbankSpec, mel_filters, span_of, window_function


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fbank(Filterbank):
    """Computes log mel filterbank features as Kaldi's `compute-fbank-feats` does.

    This is `data/features=fbank`. The options are Kaldi's, with fairseq's defaults. `data/features=lhotse` is the same
    class with Lhotse's defaults, which icefall uses: `sample_scale=1`, `snip_edges=False` and `high_freq=-400`. Stored
    features, such as Kaldi archives or `.npy` files, pass through unchanged. They may have any width, unless you set
    `num_mel_bins`.

    You can also call it on a mono CPU tensor at `sample_rate`, of floats from -1 to 1 or of int16. It returns a
    float32 tensor of shape (frames, bins).

    Args:
        sample_rate: Audio is mixed to mono and resampled to this rate, in Hz.
        num_mel_bins: The number of mel filters.
        frame_length_ms: The length of a frame, in milliseconds.
        frame_shift_ms: The time from one frame to the next, in milliseconds. It also turns the frame counts of stored
            features into seconds.
        window_type: The window function. `povey` is a Hann window raised to the power 0.85.
        preemphasis_coefficient: Each sample has this share of the previous one subtracted. 0 turns pre-emphasis off.
        remove_dc_offset: Subtracts each frame's mean from its samples.
        snip_edges: Keeps only the frames that fit wholly inside the audio. If false, there is one frame for each
            shift, and the audio is mirrored at its ends.
        low_freq: The lower edge of the lowest filter, in Hz.
        high_freq: The upper edge of the highest filter, in Hz. A value of 0 or less is added to the Nyquist frequency.
        dither: The standard deviation of Gaussian noise that is added to each frame, on the scale of `sample_scale`.
        round_to_power_of_two: Pads each frame with zeros to a power of two before the FFT.
        use_power: Filters the power spectrum. If false, it filters the magnitudes.
        use_log_fbank: Takes the natural logarithm of each filter's output.
        use_energy: Adds each frame's log energy as an extra first column.
        energy_floor: The least value of that energy, before the logarithm.
        sample_scale: The value of a full-scale sample: 32768 in Kaldi and fairseq, and 1 in Lhotse.

    Example:
        fbank = Fbank(num_mel_bins=40)
        features = fbank(torch.rand(16000) - 0.5)  # one second gives (98, 40)
        data = SpeechToTextDataModule(root="corpus", train="train_en", features=fbank)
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
    """Returns Lhotse's defaults, which icefall trains on."""
    return Fbank(sample_scale=1, snip_edges=False, high_freq=-400)
