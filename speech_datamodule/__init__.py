"""Fast, exact Lightning DataModules for speech. docs/api.md describes every name here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speech_datamodule.compose import compose_datamodule
    from speech_datamodule.datamodules.batches import ChunkBatch, SpeechToTextBatch, TextBatch, TextToSpeechBatch
    from speech_datamodule.datamodules.binarizing import binarize
    from speech_datamodule.datamodules.kaldi_chunks import KaldiChunkDataModule
    from speech_datamodule.datamodules.monitor import DataMonitor
    from speech_datamodule.datamodules.skips import BadRows
    from speech_datamodule.datamodules.speech_to_text import SpeechToTextDataModule
    from speech_datamodule.datamodules.text import TextDataModule
    from speech_datamodule.datamodules.text_to_speech import TextToSpeechDataModule
    from speech_datamodule.datamodules.tokenizer_training import train_tokenizer
    from speech_datamodule.datamodules.workers import Loader
    from speech_datamodule.errors import DataError
    from speech_datamodule.features.deltas import Deltas
    from speech_datamodule.features.fbank import Fbank
    from speech_datamodule.features.normalize import Normalize
    from speech_datamodule.features.specaugment import SpecAugment
    from speech_datamodule.features.spectrogram import Spectrogram
    from speech_datamodule.features.waveform import Waveform
    from speech_datamodule.features.waveform_augment import Gain, Noise, Reverb, Speed
    from speech_datamodule.manifests.splits import Manifest
    from speech_datamodule.sampling.batching import Batching
    from speech_datamodule.sampling.chunks import Chunks
    from speech_datamodule.sampling.filtering import Filter
    from speech_datamodule.sampling.mixing import Mixing
    from speech_datamodule.storage.kaldi_files import read_kaldi_matrix
    from speech_datamodule.storage.remote import Remote
    from speech_datamodule.text.dictionary import Dictionary
    from speech_datamodule.text.options import TokenizerOptions
    from speech_datamodule.text.tokenizer import Tokenizer
    from speech_datamodule.tools.normalizing import normalize

# Imported on first use, so that tools which only handle text start without torch.
_MODULES = {
    "BadRows": "datamodules.skips",
    "Batching": "sampling.batching",
    "ChunkBatch": "datamodules.batches",
    "Chunks": "sampling.chunks",
    "DataError": "errors",
    "DataMonitor": "datamodules.monitor",
    "Deltas": "features.deltas",
    "Dictionary": "text.dictionary",
    "Fbank": "features.fbank",
    "Filter": "sampling.filtering",
    "Gain": "features.waveform_augment",
    "KaldiChunkDataModule": "datamodules.kaldi_chunks",
    "Loader": "datamodules.workers",
    "Manifest": "manifests.splits",
    "Mixing": "sampling.mixing",
    "Noise": "features.waveform_augment",
    "Normalize": "features.normalize",
    "Remote": "storage.remote",
    "Reverb": "features.waveform_augment",
    "SpecAugment": "features.specaugment",
    "Spectrogram": "features.spectrogram",
    "SpeechToTextBatch": "datamodules.batches",
    "SpeechToTextDataModule": "datamodules.speech_to_text",
    "Speed": "features.waveform_augment",
    "TextBatch": "datamodules.batches",
    "TextDataModule": "datamodules.text",
    "TextToSpeechBatch": "datamodules.batches",
    "TextToSpeechDataModule": "datamodules.text_to_speech",
    "Tokenizer": "text.tokenizer",
    "TokenizerOptions": "text.options",
    "Waveform": "features.waveform",
    "binarize": "datamodules.binarizing",
    "compose_datamodule": "compose",
    "normalize": "tools.normalizing",
    "read_kaldi_matrix": "storage.kaldi_files",
    "train_tokenizer": "datamodules.tokenizer_training",
}

__all__ = [
    "BadRows",
    "Batching",
    "ChunkBatch",
    "Chunks",
    "DataError",
    "DataMonitor",
    "Deltas",
    "Dictionary",
    "Fbank",
    "Filter",
    "Gain",
    "KaldiChunkDataModule",
    "Loader",
    "Manifest",
    "Mixing",
    "Noise",
    "Normalize",
    "Remote",
    "Reverb",
    "SpecAugment",
    "Spectrogram",
    "SpeechToTextBatch",
    "SpeechToTextDataModule",
    "Speed",
    "TextBatch",
    "TextDataModule",
    "TextToSpeechBatch",
    "TextToSpeechDataModule",
    "Tokenizer",
    "TokenizerOptions",
    "Waveform",
    "binarize",
    "compose_datamodule",
    "normalize",
    "read_kaldi_matrix",
    "train_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
