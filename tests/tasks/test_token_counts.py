import functools
import itertools
import os

import numpy as np
import pytest

from speech_datamodule import DataError, Dictionary, Tokenizer, train_tokenizer
from speech_datamodule.config.loading import Loader
from speech_datamodule.pipeline import counting
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.tasks.speech_to_text.token_counts import count_tokens
from speech_datamodule.tasks.text_to_speech.spelling import PhoneCounter
from speech_datamodule.text import scanning
from speech_datamodule.text.prompts import Prompt, PromptEncoder
from speech_datamodule.text.targets import Targets
from speech_datamodule.util.cache import Cache
from tests.text.test_large_corpora import table_of
from tests.text.test_tokenizer_training import Bytes

# Tokens repeat inside a row, and across the ends of rows, which CTC does not mind.
TEXTS = ["tall", "ll", "", "l", "Red red", "語語 é", "", "d", "d d"] * 3
LANGUAGES, NOTES = ["en", "fr", "en"] * 9, ["a", "tall tale"] * 13 + ["red"]


class Doubled(Tokenizer):
    def encode(self, text, language=None):
        return super().encode(text, language) * 2


class ProcessIds(Bytes):
    """Gives one token in the process that made it, and two in any other."""

    def __init__(self):
        super().__init__()
        self.home = os.getpid()

    def encode(self, text, language=None):
        return [1] if os.getpid() == self.home else [1, 2]


def token_counts(table, targets, prompts, cache, loader):
    return counting.counted(table, functools.partial(count_tokens, targets, prompts), loader, cache, "key", width=2)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_ROWS_AT_ONCE", 10)
    monkeypatch.setattr(scanning, "BLOCK_ROWS", 4)
    monkeypatch.setattr("speech_datamodule.table.blocks.BLOCK_ROWS", 4)
    return table_of(tmp_path / "train.tsv", tgt_text=TEXTS, tgt_lang=LANGUAGES, note=NOTES)


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "text.txt").write_text("tall red tale\n")
    train_tokenizer({"en": path}, model_type="char", add_dummy_prefix=False).save(tmp_path / "spm")
    return tmp_path / "spm.model"


def test_counts_are_those_of_each_rows_target(tmp_path, table, model):
    words = Dictionary([("d", 1), ("l", 1)])
    ours = [Tokenizer(model), Tokenizer(model, normalizer="lower"), Tokenizer(model, dictionary=words)]
    cases = itertools.product([*ours, Tokenizer(dictionary=words), Doubled(model), Bytes()], ["ctc", "seq2seq"], [0, 1])
    for number, (tokenizer, kind, has_prompt) in enumerate(cases):
        targets, prompts = Targets(tokenizer, kind, "auto"), PromptEncoder(Prompt("{note} "), tokenizer)
        expected = [
            [
                len(targets.encode(text, language)) + has_prompt * len(prompts.encode((note,))),
                ctc_steps_needed(tokenizer.encode(text)),
            ]
            for text, language, note in zip(TEXTS, LANGUAGES, NOTES, strict=True)
        ]
        cache = Cache(tmp_path / str(number))
        counts = token_counts(table, targets, prompts if has_prompt else None, cache, Loader())
        assert counts.tolist() == expected, number


@pytest.mark.parametrize(("least", "workers", "tokens"), [(27, 2, 2), (28, 2, 1), (27, 0, 1)])
def test_workers_count_a_large_table(tmp_path, table, monkeypatch, least, workers, tokens):
    monkeypatch.setattr(counting, "_LEAST_ROWS_FOR_WORKERS", least)
    targets, loader = Targets(ProcessIds(), "ctc", "none"), Loader(num_workers=workers)
    assert token_counts(table, targets, None, Cache(tmp_path), loader)[:, 1].tolist() == [tokens] * 27


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_workers_give_the_same_counts(tmp_path, table, model, monkeypatch, start):
    monkeypatch.setattr(counting, "_LEAST_ROWS_FOR_WORKERS", 1)
    targets = Targets(Tokenizer(model), "seq2seq", "auto")
    arguments = table, targets, PromptEncoder(Prompt("{note}"), targets.tokenizer)
    inline = token_counts(*arguments, Cache(tmp_path / "a"), Loader(num_workers=0))
    loader = Loader(num_workers=2, multiprocessing_context=start)
    assert token_counts(*arguments, Cache(tmp_path / "b"), loader).tolist() == inline.tolist()


@pytest.mark.parametrize("width", [1, 3])
def test_counts_of_any_width_are_made_once_and_mapped(tmp_path, table, width):
    asked = []

    def count(_, rows):
        asked.extend(rows)
        return np.column_stack([rows] * width)

    for _ in range(2):
        counts = counting.counted(table, count, Loader(), Cache(tmp_path), "key", width=width)
    columns = counting.as_columns([counts])
    assert columns.tolist() == [asked] * width and asked == list(range(27))
    assert isinstance(counts.base, np.memmap) and np.shares_memory(columns, counts)


@pytest.mark.parametrize("wrong", [np.ones((2, 10)), np.ones(10), np.full((10, 2), 0.5), np.full((10, 2), 2**31)])
def test_counts_that_would_be_stored_wrongly_are_refused(tmp_path, table, wrong):
    with pytest.raises(DataError, match=r"train\.tsv.*width=2, return the shape \(10, 2\)"):
        counting.counted(table, lambda *_: wrong, Loader(), Cache(tmp_path), "key", width=2)


@pytest.mark.parametrize("blank", ["none", "phone"])
def test_synthesis_counts_characters_as_it_counts_a_functions_symbols(table, blank):
    expected = [[len(text), 2 * len(text) + 1 if blank == "phone" else len(text)] for text in TEXTS[3:]]
    for tokens in ("auto", "characters", list):
        assert PhoneCounter(tokens, blank, None)(table, range(3, 27)).tolist() == expected
    assert PhoneCounter("note", blank, None)(table, range(2))[:, 0].tolist() == [1, 2]
