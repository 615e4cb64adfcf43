"""Training a tokenizer on a sample, and the passes that take a table in blocks."""

import functools
import random
import sys
import tracemalloc
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from speech_datamodule import DataError, TextDataModule, Tokenizer, train_tokenizer
from speech_datamodule.config.loading import Loader
from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.pipeline.counting import counted
from speech_datamodule.pipeline.text_checks import table_coverage
from speech_datamodule.tasks.speech_to_text.token_counts import count_tokens
from speech_datamodule.text import cached_training, scanning, sentences
from speech_datamodule.text.coverage import coverage_table
from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.prompts import Prompt, PromptEncoder
from speech_datamodule.text.targets import Targets
from speech_datamodule.text.training import Alphabet
from speech_datamodule.util.cache import Cache
from tests.support.corpora import WORDS, assert_same_batches, module, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.resuming import SaveAt


def lines_of(count, seed=0):
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS, k=1 + row % 4)) for row in range(count)]


def table_of(path, **columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    write_tsv(path, [{"id": f"u{index}", "audio": "a.wav", "n_frames": 20, **row} for index, row in enumerate(rows)])
    return read_speech_manifest(Cache(path.parent / "cache"), path.stem, path, Manifest(), False, None)


@pytest.fixture
def small_limits(monkeypatch):
    """A corpus is large from 100 rows, and its sample has 600 characters."""
    monkeypatch.setattr(sentences, "_LEAST_ROWS_TO_SAMPLE", 100)
    monkeypatch.setattr(sentences, "_LEAST_CHARACTERS", 600)
    monkeypatch.setattr(sentences, "_CHARACTERS_FOR_PIECE", 0)
    monkeypatch.setattr(scanning, "BLOCK_ROWS", 7)
    monkeypatch.setattr("speech_datamodule.table.blocks.BLOCK_ROWS", 7)


@pytest.fixture
def trained_on(monkeypatch):
    """The sentences of each training. The models are of characters, which takes no time."""
    calls, train = [], cached_training.train_model

    def record(lines, characters, control, options):
        calls.append(lines)
        return train(lines[:200], characters, control, TokenizerOptions(model_type="char"))

    monkeypatch.setattr(cached_training, "train_model", record)
    return calls


def written(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_sampling_starts_at_100_000_rows_and_follows_the_vocabulary(tmp_path, trained_on):
    lines = [f"{row:0100d}" for row in range(100_000)]
    train_tokenizer(written(tmp_path / "small.txt", lines[1:]))
    train_tokenizer(large := written(tmp_path / "large.txt", lines))
    train_tokenizer(large, vocab_size=2500)
    assert trained_on[0] == lines[1:] and trained_on[2] == lines[1::2]
    assert len(trained_on[1]) == 40_000 and set(np.diff(list(map(int, trained_on[1])))) == {2, 3}


@pytest.mark.parametrize(
    ("options", "step"),
    [({"sample_large_corpus": False}, 1), ({"max_sentences": None}, 1), ({"max_sentences": 200}, 2)],
)
def test_the_users_own_amount_of_text_is_taken(tmp_path, small_limits, trained_on, options, step):
    path = written(tmp_path / "train.txt", lines := lines_of(400))
    train_tokenizer(path)
    train_tokenizer(path, **options)
    assert len(trained_on[0]) < 100 and trained_on[1] == lines[step - 1 :: step]


@pytest.mark.parametrize(("samples", "counts"), [(False, [360, 120]), (True, [45, 15])])
def test_languages_keep_their_balance(tmp_path, small_limits, trained_on, samples, counts):
    languages = ["fr" if row % 10 == 3 else "en" for row in range(400)]
    texts = [f"{language}{row:08d}" for row, language in enumerate(languages)]
    table_of(tmp_path / "train.tsv", tgt_text=texts, tgt_lang=languages)
    train_tokenizer(tmp_path / "train.tsv", alpha=0.5, sample_large_corpus=samples)
    assert Counter(line[:2] for line in trained_on[0]) == dict(zip(["en", "fr"], counts, strict=True))
    assert trained_on[0] == sorted(trained_on[0], key=lambda line: line[2:])


def test_a_pair_is_one_row(tmp_path, small_limits, trained_on):
    for count in (99, 100):
        for language in ("en", "fr"):
            written(tmp_path / f"train.{language}", lines_of(count))
        TextDataModule(root=tmp_path, train="train", pairs=["en-fr"]).prepare_data()
    assert len(trained_on[0]) == 198 and len(trained_on[-1]) < 100


@pytest.mark.parametrize("normalizer", [None, ["nfc", "upper"], {"pattern": "ß", "replacement": "þ"}])
def test_characters_outside_the_sample_are_covered(tmp_path, small_limits, caplog, normalizer):
    lines = lines_of(400)
    lines[200] = "straße e\u0301 語 <unk>"
    table_of(tmp_path / "train.tsv", tgt_text=lines)
    tokenizer = train_tokenizer(tmp_path / "train.tsv", vocab_size=34, normalizer=normalizer)
    assert tokenizer.coverage(lines).unknown == 0
    assert ("holds <unk>" in caplog.text) == (not isinstance(normalizer, list))


def test_a_vocabulary_that_only_the_whole_text_fills_is_trained_on_the_whole(tmp_path, small_limits):
    lines = ["red red red red red"] * 2000
    lines[1:5] = [" ".join(WORDS)] * 2 + [" ".join(WORDS[::-1])] * 2
    path, options = written(tmp_path / "train.txt", lines), {"vocab_size": 24}
    with pytest.raises(DataError, match="more than this text can fill"):
        train_tokenizer(path, max_sentences=32, **options)
    whole = train_tokenizer(path, sample_large_corpus=False, **options)
    assert train_tokenizer(path, **options).to_state() == whole.to_state()


def test_a_run_from_the_whole_text_resumes_with_its_tokenizer_and_batches(tmp_path, small_limits):
    root = tmp_path / "corpus"
    write_split(root, "train", [0.1] * 120, same_audio=True, texts=lines_of(120))

    def make(**options):
        limits = {"filter": {"max_tokens": 9}, "batching": {"max_rows": 30}}
        return module(root, tokenizer={"vocab_size": 28, **options}, **limits)

    old, saver = make(sample_large_corpus=False), SaveAt(tmp_path, most=1)
    unbroken, new = fit(old, max_epochs=1, callbacks=[saver]), make()
    assert make().tokenizer.pieces != old.tokenizer.pieces
    (path,) = saver.saved
    assert_same_batches(fit(new, path, max_epochs=1).batches(), unbroken.batches()[1:])
    assert new.tokenizer.to_state() == old.tokenizer.to_state()


NAMED_STEPS = [
    ["lower"],
    ["upper", "lower"],
    ["nfc"],
    ["nfkc", "remove_punctuation", "lower"],
    ["collapse_spaces", "upper", "nfc"],
]


@pytest.mark.parametrize("normalizer", [None, *NAMED_STEPS])
def test_the_alphabet_is_that_of_every_row_after_its_steps(normalizer):
    choose, steps = random.Random(0).choices, TextSteps(normalizer=normalizer)
    for _ in range(12):
        letters = choose("aeEΣςϹß'’.- \t\u00a0\u0301\u0308\u1100\u1161\u11a8ｶﾞﬁİǰ¨語😀0]\\", k=6)
        alphabet, expected = Alphabet(steps), set()
        for size in [1] * 8 + [2] * 8 + [3] * 8:
            rows = ["".join(choose(letters, k=size)) for _ in range(3)]
            alphabet.add(pa.array(rows, pa.large_string())[1:])
            expected.update(*map(steps, rows[1:]))
            assert alphabet.characters == expected, rows


@pytest.mark.long
def test_every_character_that_composes_is_known_to_depend_on_its_neighbour():
    alphabet = Alphabet(TextSteps(normalizer="nfc"))
    for character in map(chr, range(sys.maxunicode + 1)):
        parts = unicodedata.normalize("NFD", character)
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == character:
            assert alphabet._becomes(parts[-1]) is None, hex(ord(character))


def test_rows_that_can_add_no_character_skip_the_steps(monkeypatch):
    alphabet, seen = Alphabet(TextSteps(normalizer="lower")), []
    alphabet.add(pa.array(["Red tall"], pa.large_string()))
    monkeypatch.setattr(TextSteps, "__call__", lambda _, text: seen.append(text) or text.lower())
    alphabet.add(pa.array(["all Red", "late", "Rex"], pa.large_string()))
    assert seen == ["0x0", "lxl", "Rex"]


def test_coverage_is_measured_on_evenly_spread_rows_of_each_language(tmp_path, small_limits):
    texts, languages = lines_of(100), ["fr" if row % 5 == 0 else "en" for row in range(100)]
    table = table_of(tmp_path / "train.tsv", tgt_text=texts, tgt_lang=languages)
    tokenizer = train_tokenizer(tmp_path / "train.tsv", model_type="char")
    english = [text for row, text in enumerate(texts) if row % 5]
    assert table_coverage(table, tokenizer, most=9) == {
        "train en": tokenizer.coverage(english[::9]),
        "train fr": tokenizer.coverage(texts[::15]),
    }
    printed = coverage_table(table_coverage(table, tokenizer, most=20))
    assert "train en are from a sample: 20 of 80 rows, evenly spread" in printed and printed.count("sample") == 1


def test_prompts_are_found_in_every_block(tmp_path, small_limits):
    tasks = ["late" if row == 38 else "ab"[row % 2] for row in range(40)]
    notes = ["ø" if row == 20 else f"n{39 - row:02d}" for row in range(40)]
    table = table_of(tmp_path / "train.tsv", tgt_lang=["en"] * 21 + ["fr"] * 19, task=tasks, note=notes)
    prompt = Prompt("<|{target_language}|><|{task}|>{note}")
    assert prompt.rows_with_distinct_tokens(table) == [0, 1, 21, 22, 38]
    tokens = ["<|a|>", "<|b|>", "<|en|>", "<|fr|>", "<|late|>"]
    assert prompt.vocabulary([table], most=3) == (tokens, ["n00", "n01", "n02"], set("".join(notes)))


@pytest.mark.long
def test_no_pass_holds_as_much_as_a_number_for_each_row(tmp_path, trained_on, monkeypatch):
    monkeypatch.setattr(sentences, "_LEAST_CHARACTERS", 10_000)
    monkeypatch.setattr(sentences, "_CHARACTERS_FOR_PIECE", 1)
    # Small blocks, so that what one of them takes does not count as memory for each row.
    for name in ("text.scanning", "table.blocks"):
        monkeypatch.setattr(f"speech_datamodule.{name}.BLOCK_ROWS", 1 << 14)
    rows = 2_000_000
    with (tmp_path / "train.tsv").open("w") as file:
        file.write("id\taudio\tn_frames\ttgt_text\ttgt_lang\n")
        file.writelines(f"u{row}\ta.wav\t20\t{WORDS[row % 7]}\t{'en' if row % 9 else 'fr'}\n" for row in range(rows))
    cache, prompt = Cache(tmp_path / "cache"), Prompt("<|{target_language}|>")
    table = read_speech_manifest(cache, "train", tmp_path / "train.tsv", Manifest(), False, None)
    tracemalloc.start()
    try:
        texts, options = [sentences.Texts.of_table(table)], TokenizerOptions(normalizer="lower")
        prompts = cached_training.Prompts(prompt, [table])
        # The digest of a column is made once, by the table, and is no pass of ours.
        prompts.version(cache)
        tracemalloc.reset_peak()
        tokenizer = Tokenizer(cached_training.trained_model(texts, options, 0.5, cache, prompts))
        table_coverage(table, tokenizer, 2000)
        (encoder := PromptEncoder(prompt, tokenizer)).check(table)
        count = functools.partial(count_tokens, Targets(tokenizer, "ctc", "none"), encoder)
        assert counted(table, count, Loader(num_workers=0), cache, "counts", width=2).shape == (rows, 2)
        assert tracemalloc.get_traced_memory()[1] < 4 * rows
    finally:
        tracemalloc.stop()
