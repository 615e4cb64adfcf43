"""Fast, exact Lightning DataModules for speech. docs/api.md describes every name here."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    # The public names. `as` tells editors and type checkers that a name is exported.
    from speech_datamodule.cli.compose import compose_datamodule as compose_datamodule
    from speech_datamodule.config.loading import BadRows as BadRows
    from speech_datamodule.config.loading import Loader as Loader
    from speech_datamodule.config.segments import Segments as Segments
    from speech_datamodule.config.source import Join as Join
    from speech_datamodule.config.source import Manifest as Manifest
    from speech_datamodule.config.source import Source as Source
    from speech_datamodule.corpus.clip import Clip as Clip
    from speech_datamodule.corpus.read_manifest import read_manifest as read_manifest
    from speech_datamodule.corpus.segments.timeline import Segment as Segment
    from speech_datamodule.corpus.windows import Windows as Windows
    from speech_datamodule.features.contracts import Waveform as Waveform
    from speech_datamodule.features.deltas import Deltas as Deltas
    from speech_datamodule.features.fbank import Fbank as Fbank
    from speech_datamodule.features.nemo import NemoLogMel as NemoLogMel
    from speech_datamodule.features.normalize import Normalize as Normalize
    from speech_datamodule.features.specaugment import SpecAugment as SpecAugment
    from speech_datamodule.features.spectrogram import Spectrogram as Spectrogram
    from speech_datamodule.features.waveform_augment import BandLimit as BandLimit
    from speech_datamodule.features.waveform_augment import Gain as Gain
    from speech_datamodule.features.waveform_augment import MuLaw as MuLaw
    from speech_datamodule.features.waveform_augment import Noise as Noise
    from speech_datamodule.features.waveform_augment import OneOf as OneOf
    from speech_datamodule.features.waveform_augment import OnWaveform as OnWaveform
    from speech_datamodule.features.waveform_augment import Reverb as Reverb
    from speech_datamodule.features.waveform_augment import Speed as Speed
    from speech_datamodule.features.whisper import WhisperLogMel as WhisperLogMel
    from speech_datamodule.huggingface.mixin import TransformersMixin as TransformersMixin
    from speech_datamodule.lightning.datamodules.audio import AudioDataModule as AudioDataModule
    from speech_datamodule.lightning.datamodules.chat import ChatDataModule as ChatDataModule
    from speech_datamodule.lightning.datamodules.chunks import KaldiChunkDataModule as KaldiChunkDataModule
    from speech_datamodule.lightning.datamodules.custom import TaskDataModule as TaskDataModule
    from speech_datamodule.lightning.datamodules.speech_to_text import SpeechToTextDataModule as SpeechToTextDataModule
    from speech_datamodule.lightning.datamodules.text import TextDataModule as TextDataModule
    from speech_datamodule.lightning.datamodules.text_to_speech import TextToSpeechDataModule as TextToSpeechDataModule
    from speech_datamodule.lightning.monitor import DataMonitor as DataMonitor
    from speech_datamodule.lightning.prediction_writer import PredictionWriter as PredictionWriter
    from speech_datamodule.pipeline.planner import Planner as Planner
    from speech_datamodule.pipeline.report import Report as Report
    from speech_datamodule.pipeline.row import Row as Row
    from speech_datamodule.pipeline.split import Split as Split
    from speech_datamodule.pipeline.task import Task as Task
    from speech_datamodule.plan.batching import Batching as Batching
    from speech_datamodule.plan.chunks import Chunks as Chunks
    from speech_datamodule.plan.filtering import Filter as Filter
    from speech_datamodule.plan.mixing import Mixing as Mixing
    from speech_datamodule.plan.partners import Partner as Partner
    from speech_datamodule.recipes.demo import demo_corpus as demo_corpus
    from speech_datamodule.storage.kaldi_files import read_kaldi_matrix as read_kaldi_matrix
    from speech_datamodule.storage.remote import Remote as Remote
    from speech_datamodule.tasks.audio.activity import Activity as Activity
    from speech_datamodule.tasks.audio.batch import AudioBatch as AudioBatch
    from speech_datamodule.tasks.audio.crops import Crop as Crop
    from speech_datamodule.tasks.audio.frame_labels import FrameLabels as FrameLabels
    from speech_datamodule.tasks.chat.audio_tokens import AudioTokens as AudioTokens
    from speech_datamodule.tasks.chat.batch import ChatBatch as ChatBatch
    from speech_datamodule.tasks.chunks.batch import ChunkBatch as ChunkBatch
    from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch as SpeechToTextBatch
    from speech_datamodule.tasks.speech_to_text.long_form import LongForm as LongForm
    from speech_datamodule.tasks.text.batch import TextBatch as TextBatch
    from speech_datamodule.tasks.text_to_speech.batch import TextToSpeechBatch as TextToSpeechBatch
    from speech_datamodule.text.binarizing import binarize as binarize
    from speech_datamodule.text.cached_training import train_tokenizer as train_tokenizer
    from speech_datamodule.text.dictionary import Dictionary as Dictionary
    from speech_datamodule.text.options import TokenizerOptions as TokenizerOptions
    from speech_datamodule.text.tokenizer import Tokenizer as Tokenizer
    from speech_datamodule.tools.exactness import assert_exact as assert_exact
    from speech_datamodule.tools.max_batch import find_max_batch as find_max_batch
    from speech_datamodule.tools.normalizing import normalize as normalize
    from speech_datamodule.tools.replaying import replay as replay
    from speech_datamodule.util.errors import DataError as DataError
    from speech_datamodule.util.errors import RowError as RowError
    from speech_datamodule.util.rng import Draw as Draw
    from speech_datamodule.workers.padding import concatenate as concatenate
    from speech_datamodule.workers.padding import pad as pad
else:
    import ast
    import importlib

    # Each of those imports runs on first use, so that tools which only handle text start without torch.
    _MODULES = {
        node.names[0].asname: node.module
        for node in ast.walk(ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(node, ast.ImportFrom) and node.names[0].asname
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return list(__all__)
