"""The demo corpus's DataModules. scripts/make_demo_corpus.py made the corpus."""

from pathlib import Path
from typing import Any

from speech_datamodule.tasks.chunks.datamodule import KaldiChunkDataModule
from speech_datamodule.tasks.speech_to_text.datamodule import SpeechToTextDataModule
from speech_datamodule.tasks.text.datamodule import TextDataModule
from speech_datamodule.tasks.text_to_speech.datamodule import TextToSpeechDataModule

DEMO_CORPUS = Path(__file__).parent / "demo_corpus"


def speech_to_text(*, root: str | None = None, **options: Any) -> SpeechToTextDataModule:
    return SpeechToTextDataModule(root=root or DEMO_CORPUS, **options)


def chunks(*, root: str | None = None, **options: Any) -> KaldiChunkDataModule:
    return KaldiChunkDataModule(root=root or DEMO_CORPUS, **options)


def text(*, root: str | None = None, **options: Any) -> TextDataModule:
    return TextDataModule(root=root or DEMO_CORPUS, **options)


def text_to_speech(*, root: str | None = None, **options: Any) -> TextToSpeechDataModule:
    return TextToSpeechDataModule(root=root or DEMO_CORPUS, **options)
