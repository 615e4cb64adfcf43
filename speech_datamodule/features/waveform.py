"""The samples themselves as the model's input."""

import dataclasses

from speech_datamodule.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waveform(Options):
    """Gives the model the audio samples themselves, as mono floats from -1 to 1.

    This is `data/features=waveform`. A batch's `inputs` then has the shape (rows, samples), and `data/normalize=auto`
    means `none`. Transforms of features, such as deltas and SpecAugment, are refused.

    Args:
        sample_rate: Audio is mixed to mono and resampled to this rate, in Hz.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", features=Waveform(sample_rate=8000))
    """

    key = "data.features"

    sample_rate: int = 16000

    def check(self) -> None:
        self.require_positive("sample_rate")
