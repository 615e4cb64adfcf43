"""Whisper's log mel spectrogram."""

import dataclasses
import math

import numpy as np
import torch

from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.features.mel import FbankSpec, slaney_filters, span_of, window_function
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.util.rng import Draw

_WINDOW, _SHIFT, _FLOOR = 400, 160, 1e-10
# A feature is (log10(energy) + 4) / 4. It is kept within 80 dB of the row's highest, which is 2 on that scale.
_PER_NATURAL_LOG, _RANGE = 1 / (4 * math.log(10)), 2.0
_LOWEST = math.log(_FLOOR) * _PER_NATURAL_LOG + 1
# This many frames after a row's last one may still have windows that overlap its samples.
_FADING_FRAMES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperLogMel(Filterbank):
    """Computes Whisper's log mel spectrogram.

    This is `data/features=whisper`, and with it `data/normalize=auto` means `none`. Frames are 10 ms apart. With
    `Batching(pad_to_seconds=30)`, a batch is padded with the values that Whisper's own extractor gives for silence,
    while `input_lengths` still counts each row's own frames. If you also normalise, add deltas or stack frames, the
    padding is zeros. A row is never cut at 30 s. See docs/pretrained-models.md.

    You can also call it on a mono CPU tensor at 16 kHz, of floats from -1 to 1 or of int16. It returns a float32
    tensor of shape (frames, bins). Whisper's encoder wants the bins first, so give it `batch.inputs.mT`.

    Args:
        sample_rate: Audio is mixed to mono and resampled to this rate. Whisper takes no other.
        num_mel_bins: The number of mel filters. Set it to 128 for large-v3 and turbo.

    Example:
        log_mel = WhisperLogMel(num_mel_bins=128)
        features = log_mel(torch.rand(16000) - 0.5)  # one second gives (100, 128)
        data = AudioDataModule(root="corpus", train="train_en", features=log_mel, batching=Batching(pad_to_seconds=30))
    """

    usual_normalize = Normalize(mode="none")

    def check(self) -> None:
        super().check()
        self.require("sample_rate", self.sample_rate == 16000, "16000, which is the only rate that Whisper takes")

    @property
    def frame_shift_ms(self) -> float:
        return 10.0

    def spec(self) -> FbankSpec:
        return FbankSpec(
            window=window_function("hanning", _WINDOW + 1)[:-1],
            shift=_SHIFT,
            fft_size=_WINDOW,
            filters=slaney_filters(self.num_mel_bins, 0, self.sample_rate / 2, _WINDOW, self.sample_rate),
            floor=_FLOOR,
        )

    def covered(self, samples: np.ndarray) -> np.ndarray:
        return span_of(samples, -_WINDOW // 2, (self.frame_count(len(samples)) - 1) * _SHIFT + _WINDOW, "reflect")

    def fill(self, features: np.ndarray, samples: np.ndarray, draw: Draw) -> None:
        super().fill(features, samples, draw)
        features *= _PER_NATURAL_LOG
        features += 1
        np.maximum(features, self.silence(features), out=features)

    @staticmethod
    def silence(features: np.ndarray) -> float:
        """Returns the value that silence has in a row with these features."""
        return max(float(features.max(initial=_LOWEST)) - _RANGE, _LOWEST)

    @staticmethod
    def faded(samples: np.ndarray, padded_frames: int) -> np.ndarray:
        """Returns the samples, padded with zeros up to where every later frame is pure silence."""
        # One frame more, so that the end which is mirrored holds only zeros.
        count = min(padded_frames, len(samples) // _SHIFT + _FADING_FRAMES + 1) * _SHIFT
        return span_of(samples, 0, max(count, len(samples)), "constant")

    @staticmethod
    def finish_batch(logs: torch.Tensor, inside: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scales and clamps a batch as `fill` does, using the frames `inside` each row. Also returns their silence."""
        features = (logs * _PER_NATURAL_LOG + 1).masked_fill_(~inside, _LOWEST)
        silence = (features.amax(dim=(1, 2), keepdim=True) - _RANGE).clamp_min_(_LOWEST)
        return torch.maximum(features, silence), silence
