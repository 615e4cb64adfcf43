"""The names by which a manifest says what made its stored features."""

from speech_datamodule.features.contracts import Extractor
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.features.nemo import NemoLogMel
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.features.whisper import WhisperLogMel

_NAMES: dict[type, str] = {Fbank: "fbank", NemoLogMel: "nemo", WhisperLogMel: "whisper", Waveform: "waveform"}


def extractor_name(extractor: Extractor | Waveform) -> str:
    """Returns the name in data/features, or the class's name for a user's own."""
    if type(extractor) is Fbank and extractor.sample_scale == 1:
        return "lhotse"
    return _NAMES.get(type(extractor), type(extractor).__name__)
