"""The demo corpus and its DataModules. scripts/make_demo_corpus.py made the corpus."""

from pathlib import Path
from typing import Any

from speech_datamodule.lightning.datamodules.chunks import KaldiChunkDataModule
from speech_datamodule.lightning.datamodules.speech_to_text import SpeechToTextDataModule
from speech_datamodule.lightning.datamodules.text import TextDataModule
from speech_datamodule.lightning.datamodules.text_to_speech import TextToSpeechDataModule


def demo_corpus() -> Path:
    """Returns the folder of a small corpus that ships with the package, for trying things out.

    It has 444 short clips of digits in English, Spanish and German, spoken by a synthesiser. Its splits are `train_en`,
    `train_es`, `train_de` and `dev`. `kaldi/train` and `kaldi/dev` are Kaldi folders, and `text/` has parallel text.

    Example:
        data = SpeechToTextDataModule(root=demo_corpus(), train="train_en", val="dev", tokenizer={"vocab_size": 30})
        print(data.summary())
    """
    return Path(__file__).parent / "demo_corpus"


def speech_to_text(*, root: str | None = None, **options: Any) -> SpeechToTextDataModule:
    return SpeechToTextDataModule(root=root or demo_corpus(), **options)


def chunks(*, root: str | None = None, **options: Any) -> KaldiChunkDataModule:
    return KaldiChunkDataModule(root=root or demo_corpus(), **options)


def text(*, root: str | None = None, **options: Any) -> TextDataModule:
    return TextDataModule(root=root or demo_corpus(), **options)


def text_to_speech(*, root: str | None = None, **options: Any) -> TextToSpeechDataModule:
    return TextToSpeechDataModule(root=root or demo_corpus(), **options)
