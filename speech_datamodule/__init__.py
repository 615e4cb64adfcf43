"""Fast, exact Lightning DataModules for speech. docs/api.md describes every name here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speech_datamodule.cli.compose import compose_datamodule
    from speech_datamodule.config.loading import BadRows, Loader
    from speech_datamodule.config.source import Manifest, Source
    from speech_datamodule.corpus.read_manifest import read_manifest
    from speech_datamodule.corpus.windows import Windows
    from speech_datamodule.features.contracts import Waveform
    from speech_datamodule.features.deltas import Deltas
    from speech_datamodule.features.fbank import Fbank
    from speech_datamodule.features.nemo import NemoLogMel
    from speech_datamodule.features.normalize import Normalize
    from speech_datamodule.features.specaugment import SpecAugment
    from speech_datamodule.features.spectrogram import Spectrogram
    from speech_datamodule.features.waveform_augment import (
        BandLimit,
        Gain,
        MuLaw,
        Noise,
        OneOf,
        OnWaveform,
        Reverb,
        Speed,
    )
    from speech_datamodule.features.whisper import WhisperLogMel
    from speech_datamodule.lightning.datamodules.audio import AudioDataModule
    from speech_datamodule.lightning.datamodules.chunks import KaldiChunkDataModule
    from speech_datamodule.lightning.datamodules.custom import TaskDataModule
    from speech_datamodule.lightning.datamodules.speech_to_text import SpeechToTextDataModule
    from speech_datamodule.lightning.datamodules.text import TextDataModule
    from speech_datamodule.lightning.datamodules.text_to_speech import TextToSpeechDataModule
    from speech_datamodule.lightning.monitor import DataMonitor
    from speech_datamodule.lightning.prediction_writer import PredictionWriter
    from speech_datamodule.pipeline.planner import Planner
    from speech_datamodule.pipeline.report import Report
    from speech_datamodule.pipeline.row import Row
    from speech_datamodule.pipeline.split import Split
    from speech_datamodule.pipeline.task import Task
    from speech_datamodule.plan.batching import Batching
    from speech_datamodule.plan.chunks import Chunks
    from speech_datamodule.plan.filtering import Filter
    from speech_datamodule.plan.mixing import Mixing
    from speech_datamodule.recipes.demo import demo_corpus
    from speech_datamodule.storage.kaldi_files import read_kaldi_matrix
    from speech_datamodule.storage.remote import Remote
    from speech_datamodule.tasks.audio.batch import AudioBatch
    from speech_datamodule.tasks.audio.crops import Crop
    from speech_datamodule.tasks.audio.frame_labels import FrameLabels
    from speech_datamodule.tasks.chunks.batch import ChunkBatch
    from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
    from speech_datamodule.tasks.text.batch import TextBatch
    from speech_datamodule.tasks.text_to_speech.batch import TextToSpeechBatch
    from speech_datamodule.text.binarizing import binarize
    from speech_datamodule.text.cached_training import train_tokenizer
    from speech_datamodule.text.dictionary import Dictionary
    from speech_datamodule.text.options import TokenizerOptions
    from speech_datamodule.text.tokenizer import Tokenizer
    from speech_datamodule.tools.exactness import assert_exact
    from speech_datamodule.tools.max_batch import find_max_batch
    from speech_datamodule.tools.normalizing import normalize
    from speech_datamodule.tools.replaying import replay
    from speech_datamodule.util.errors import DataError, RowError
    from speech_datamodule.util.rng import Draw
    from speech_datamodule.workers.padding import pad

__version__ = "0.1.0"

# Imported on first use, so that tools which only handle text start without torch.
_MODULES = {
    "AudioBatch": "tasks.audio.batch",
    "AudioDataModule": "lightning.datamodules.audio",
    "BadRows": "config.loading",
    "BandLimit": "features.waveform_augment",
    "Batching": "plan.batching",
    "ChunkBatch": "tasks.chunks.batch",
    "Chunks": "plan.chunks",
    "Crop": "tasks.audio.crops",
    "DataError": "util.errors",
    "DataMonitor": "lightning.monitor",
    "Deltas": "features.deltas",
    "Dictionary": "text.dictionary",
    "Draw": "util.rng",
    "Fbank": "features.fbank",
    "NemoLogMel": "features.nemo",
    "WhisperLogMel": "features.whisper",
    "Filter": "plan.filtering",
    "FrameLabels": "tasks.audio.frame_labels",
    "Gain": "features.waveform_augment",
    "KaldiChunkDataModule": "lightning.datamodules.chunks",
    "Loader": "config.loading",
    "Manifest": "config.source",
    "Mixing": "plan.mixing",
    "MuLaw": "features.waveform_augment",
    "Noise": "features.waveform_augment",
    "OnWaveform": "features.waveform_augment",
    "OneOf": "features.waveform_augment",
    "Normalize": "features.normalize",
    "PredictionWriter": "lightning.prediction_writer",
    "Remote": "storage.remote",
    "Reverb": "features.waveform_augment",
    "Planner": "pipeline.planner",
    "Report": "pipeline.report",
    "Row": "pipeline.row",
    "RowError": "util.errors",
    "Source": "config.source",
    "SpecAugment": "features.specaugment",
    "Spectrogram": "features.spectrogram",
    "SpeechToTextBatch": "tasks.speech_to_text.batch",
    "SpeechToTextDataModule": "lightning.datamodules.speech_to_text",
    "Speed": "features.waveform_augment",
    "Split": "pipeline.split",
    "Task": "pipeline.task",
    "TaskDataModule": "lightning.datamodules.custom",
    "TextBatch": "tasks.text.batch",
    "TextDataModule": "lightning.datamodules.text",
    "TextToSpeechBatch": "tasks.text_to_speech.batch",
    "TextToSpeechDataModule": "lightning.datamodules.text_to_speech",
    "Tokenizer": "text.tokenizer",
    "TokenizerOptions": "text.options",
    "Waveform": "features.contracts",
    "Windows": "corpus.windows",
    "assert_exact": "tools.exactness",
    "binarize": "text.binarizing",
    "compose_datamodule": "cli.compose",
    "demo_corpus": "recipes.demo",
    "find_max_batch": "tools.max_batch",
    "normalize": "tools.normalizing",
    "pad": "workers.padding",
    "read_kaldi_matrix": "storage.kaldi_files",
    "read_manifest": "corpus.read_manifest",
    "replay": "tools.replaying",
    "train_tokenizer": "text.cached_training",
}

__all__ = [
    "AudioBatch",
    "AudioDataModule",
    "BadRows",
    "BandLimit",
    "Batching",
    "ChunkBatch",
    "Chunks",
    "Crop",
    "DataError",
    "DataMonitor",
    "Deltas",
    "Dictionary",
    "Draw",
    "Fbank",
    "Filter",
    "FrameLabels",
    "Gain",
    "KaldiChunkDataModule",
    "Loader",
    "Manifest",
    "Mixing",
    "MuLaw",
    "NemoLogMel",
    "Noise",
    "Normalize",
    "OnWaveform",
    "OneOf",
    "Planner",
    "PredictionWriter",
    "Remote",
    "Report",
    "Reverb",
    "Row",
    "RowError",
    "Source",
    "SpecAugment",
    "Spectrogram",
    "SpeechToTextBatch",
    "SpeechToTextDataModule",
    "Speed",
    "Split",
    "Task",
    "TaskDataModule",
    "TextBatch",
    "TextDataModule",
    "TextToSpeechBatch",
    "TextToSpeechDataModule",
    "Tokenizer",
    "TokenizerOptions",
    "Waveform",
    "WhisperLogMel",
    "Windows",
    "assert_exact",
    "binarize",
    "compose_datamodule",
    "demo_corpus",
    "find_max_batch",
    "normalize",
    "pad",
    "read_kaldi_matrix",
    "read_manifest",
    "replay",
    "train_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
