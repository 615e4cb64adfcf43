import csv
import io
import re
import shlex

import pytest
import soundfile

from speech_datamodule import DataError, Manifest, Source, compose_datamodule, read_manifest
from tests.support.corpora import module, noise, only_batch

HEADER = "id\taudio\tn_frames\ttgt_text\ttgt_lang"
ROWS = ["007\ta.wav\t98\tun, deux\tno", '008\ta.wav\t98\til dit "été"\tnan']
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


@pytest.fixture
def read(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(16000), 16000)

    def read(content, **options):
        (tmp_path / "train.tsv").write_bytes(content.encode() if isinstance(content, str) else content)
        batch = only_batch(module(tmp_path, val="train", cache_dir=tmp_path / "cache", **options).val_dataloader())
        return list(zip(batch.ids, batch.texts, batch.target_languages, strict=True))

    return read


def by_spreadsheet(**options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(line.split("\t") for line in CLEAN.splitlines())
    return file.getvalue()


SAME_TABLE = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n \n\t\t\t\t\n"),
    "title": "\ufeffExported, 2026\r\n\r\n" + CLEAN,
    "header case": CLEAN.replace(HEADER, " ID\tAudio \tN Frames\tTGT_TEXT\ttgt-lang "),
    "spaces around cells": CLEAN.replace("\ta.wav\t98", " \t a.wav \t 98 ").replace("no\n", "no \n"),
    "decimals": CLEAN.replace("98", "98.0"),
    "empty last columns": CLEAN.replace("\n", "\t\t\n"),
    "row index": "\n".join(f"{index or ''}\t{line}" for index, line in enumerate(CLEAN.splitlines())),
    "commas": by_spreadsheet(),
    "semicolons": by_spreadsheet(delimiter=";"),
    "all quoted": by_spreadsheet(delimiter="\t", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_a_manifest_as_people_save_it_gives_the_same_table(read, name):
    assert read(SAME_TABLE[name]) == [("007", "un, deux", "no"), ("008", 'il dit "été"', "nan")]


def test_a_spreadsheets_quotes_in_a_tsv_are_asked_about(read):
    content = by_spreadsheet(delimiter="\t")
    with pytest.raises(DataError, match=r"line 3.*data.manifest.quoting"):
        read(content)
    assert read(content, manifest={"quoting": "spreadsheet"})[1][1] == 'il dit "été"'
    assert read(content, manifest={"quoting": "none"})[1][1] == '"il dit ""été"""'


FAULTS = {
    "extra tab": (CLEAN.replace("il dit", "il\tdit").replace("\n008", "\n\n008"), "line 4: 6 cells"),
    "pushed into an unnamed column": (f"{HEADER}\t\n{ROWS[0]}\t\n{ROWS[1]}\tx\n", "line 3: column 6"),
    "line break in text": (CLEAN.replace("un, deux", "un\rdeux"), "line 2: 4 cells"),
    "repeated ids": (CLEAN + ROWS[0] + "\n" + ROWS[0], "line 4: the id '007' is repeated; 2 row"),
    "missing column": (CLEAN.replace("n_frames", "length"), "lacks 1 column.*'n_frames'"),
    "repeated column": (CLEAN.replace("tgt_lang", "tgt_text"), "two columns are named 'tgt_text'"),
    "two files joined": (CLEAN + CLEAN, "line 4: n_frames is 'n_frames'"),
    "thousands": (CLEAN.replace("98", "1.000"), "line 2: n_frames is '1.000'"),
    "negative": (CLEAN.replace("98\til", "-1\til"), "line 3: n_frames is '-1'"),
    "no path": (CLEAN.replace("8\ta.wav", "8\t"), "line 3: audio is empty"),
    "latin-1": (CLEAN.encode("latin-1"), "line 3: this is not UTF-8"),
    "utf-16": (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
    "open quote": ('id,audio,n_frames,tgt_text\n1,a.wav,98,"a\n2,a.wav,98,b\n', "line 2: a quote is left open"),
    "empty": ("", "is empty"),
    "header alone": (HEADER + "\n", "no rows"),
    "long line": (CLEAN.replace("un, deux", "a" * 2**20), "line 2: longer than the limit"),
    "endless line": (CLEAN + "a" * 2**24, "line 4: longer than the limit"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_line(read, name):
    with pytest.raises(DataError, match=f"train.tsv.*{FAULTS[name][1]}"):
        read(FAULTS[name][0])


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_text_stays_as_written(read, start, end):
    texts = ['"hello', "world", 'a "b" c', "null", "NA", "007", "$ukran costs $5", "a\u2028b"]
    rows = [(f"00{number}", text, ("no", "nan")[number % 2]) for number, text in enumerate(texts)]
    lines = [HEADER, *(f"{name}\ta.wav\t98\t{text}\t{language}" for name, text, language in rows)]
    assert read(start + end.join(lines) + end) == rows


def test_n_frames_in_samples_is_one_second(read, tmp_path):
    limits = {"min_seconds": 1, "max_seconds": 1}
    read(CLEAN.replace("98", "16000"))
    data = module(tmp_path, filter=limits, cache_dir=tmp_path / "cache")
    assert only_batch(data.train_dataloader()).input_lengths.tolist() == [98, 98]


@pytest.mark.parametrize("has_language", [False, True])
def test_a_table_that_only_looks_like_fairseqs_gets_advice_that_works(read, has_language):
    content = "audio\ttgt_text\ttgt_lang\na.wav\tun\tfr\n" if has_language else "audio\ttgt_text\na.wav\tun\n"
    with pytest.raises(DataError, match=r"lacks 2 column.*read as fairseq's TSV") as error:
        read(content)
    typed, in_python = re.search(r"set: (.*)\n.*manifest=(.*)\.$", str(error.value)).groups()
    manifest = eval(in_python, {"Manifest": Manifest})
    assert compose_datamodule("data.train=train", *shlex.split(typed)).manifest == manifest
    (row,) = read_manifest(Source("train", manifest=manifest)).to_pylist()
    assert (row["text"], row.get("target_language")) == ("un", "fr" if has_language else None)


def test_with_a_stated_unit_set_up_opens_no_audio(tmp_path):
    (tmp_path / "train.tsv").write_text(CLEAN)
    options = {"val": "train", "cache_dir": tmp_path / "cache"}
    data = module(tmp_path, n_frames_unit="frames", **options)
    data.setup("fit")
    assert data.feature_size == 80
    with pytest.raises(DataError, match=r"a.wav: there is no such file in .*data.root"):
        module(tmp_path, **options).setup("fit")


def test_audio_is_found_under_the_root_and_else_beside_the_manifest(tmp_path):
    (tmp_path / "lists").mkdir()
    soundfile.write(tmp_path / "a.wav", noise(16000), 16000)
    soundfile.write(tmp_path / "lists/b.wav", noise(16000), 16000)
    (tmp_path / "lists/train.tsv").write_text(CLEAN.replace("a.wav", "b.wav", 1))
    assert len(only_batch(module(tmp_path, train="lists/train", cache_dir=tmp_path / "cache").train_dataloader())) == 2
