"""NeMo's log mel spectrogram."""

import dataclasses

import numpy as np

from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.features.mel import INT16_SCALE, FbankSpec, slaney_filters, window_function
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.util.memory import recycled

_ADDED_BEFORE_LOG = 2.0**-24


@dataclasses.dataclass(frozen=True, kw_only=True)
class NemoLogMel(Filterbank):
    """Computes NeMo's log mel spectrogram.

    This is `data/features=nemo`. It matches `AudioToMelSpectrogramPreprocessor` as NeMo's Conformer recipes set it,
    without the dither that NeMo adds in training. With it, `data/normalize=auto` normalises each utterance as NeMo
    does, which is `Normalize(mode="utterance", unbiased=True)`.

    You can also call it on a mono CPU tensor at `sample_rate`, of floats from -1 to 1 or of int16. It returns a
    float32 tensor of shape (frames, bins), which is not normalised.

    Args:
        sample_rate: Audio is mixed to mono and resampled to this rate, in Hz.
        num_mel_bins: The number of mel filters.
        frame_length_ms: The length of a frame, in milliseconds.
        frame_shift_ms: The time from one frame to the next, in milliseconds.
        fft_size: The size of the FFT. None is the smallest power of two that holds a frame.
        preemphasis_coefficient: Each sample has this share of the previous one subtracted. 0 turns pre-emphasis off.
        low_freq: The lower edge of the lowest filter, in Hz.
        high_freq: The upper edge of the highest filter, in Hz. None is the Nyquist frequency.

    Example:
        log_mel = NemoLogMel()
        features = log_mel(torch.rand(16000) - 0.5)  # one second gives (100, 80)
        data = SpeechToTextDataModule(root="corpus", train="train_en", features=log_mel)
    """

    usual_normalize = Normalize(mode="utterance", unbiased=True)

    frame_length_ms: float = 25.0
    frame_shift_ms: float = 10.0
    fft_size: int | None = None
    preemphasis_coefficient: float = 0.97
    low_freq: float = 0.0
    high_freq: float | None = None

    def check(self) -> None:
        super().check()
        self.require("frame_length_ms", self._window_samples >= 2, "the length of two samples or more")
        self.require("frame_shift_ms", self.shift_samples >= 1, "the length of one sample or more")
        is_large_enough = self._fft_size >= self._window_samples and self._fft_size % 2 == 0
        self.require("fft_size", is_large_enough, f"an even number, {self._window_samples} or more")
        self.require_share("preemphasis_coefficient")
        self.require_not_negative("low_freq")
        nyquist = self.sample_rate / 2
        self.require("high_freq", self.low_freq < self._top_freq <= nyquist, f"between low_freq and {nyquist:g}")

    def spec(self) -> FbankSpec:
        return FbankSpec(
            window=window_function("hanning", self._window_samples),
            shift=self.shift_samples,
            fft_size=self._fft_size,
            filters=slaney_filters(self.num_mel_bins, self.low_freq, self._top_freq, self._fft_size, self.sample_rate),
            offset=_ADDED_BEFORE_LOG,
            floor=_ADDED_BEFORE_LOG,
        )

    def covered(self, samples: np.ndarray) -> np.ndarray:
        """Pre-emphasis is done here, since NeMo does it on the whole row and before it pads with zeros."""
        count = (self.frame_count(len(samples)) - 1) * self.shift_samples + self._window_samples
        before, scale = -(-self._window_samples // 2), 1 / INT16_SCALE if samples.dtype == np.int16 else 1
        padded = recycled([max(count, before + len(samples))], np.float32)
        padded[:before], padded[before + len(samples) :] = 0, 0
        inside, earlier = padded[before : before + len(samples)], recycled([len(samples) - 1], np.float32)
        np.multiply(samples, np.float32(scale), out=inside)
        inside[1:] -= np.multiply(inside[:-1], np.float32(self.preemphasis_coefficient), out=earlier)
        return padded[:count]

    @property
    def _window_samples(self) -> int:
        return self.samples_in(self.frame_length_ms)

    @property
    def _fft_size(self) -> int:
        return 1 << (self._window_samples - 1).bit_length() if self.fft_size is None else self.fft_size

    @property
    def _top_freq(self) -> float:
        return self.high_freq or self.sample_rate / 2
