"""Applies Moses tokenisation before SentencePiece, as fairseq's `pre_tokenizer` does."""

import functools
from typing import Any

from speech_datamodule.errors import SettingsError


@functools.cache
def _tools(language: str) -> tuple[Any, Any]:
    try:
        import sacremoses
    except ImportError as error:
        raise SettingsError(
            "The moses pre-tokenizer needs sacremoses. Install it with: pip install 'speech-datamodule[moses]'"
        ) from error
    return sacremoses.MosesTokenizer(language), sacremoses.MosesDetokenizer(language)


def moses_split(text: str, language: str) -> str:
    return _tools(language)[0].tokenize(text, aggressive_dash_splits=True, return_str=True, escape=True)


def moses_join(text: str, language: str) -> str:
    return _tools(language)[1].detokenize(text.split())
