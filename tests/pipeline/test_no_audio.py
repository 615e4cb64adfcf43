"""Manifests and rows that have no audio."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from speech_datamodule import DataError, Source
from tests.support.pairs import RATE, Calling, audio_module, loaded, ramp, task_module, write_jsonl

FORMS = ["jsonl", "json", "tsv", "csv", "parquet", "table"]


def written(root, rows, form):
    """Returns what names the rows as a split."""
    path = root / f"rows.{form}"
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    if form == "table":
        return Source(table, name="rows")
    if form == "parquet":
        pq.write_table(table, path)
    elif form == "jsonl":
        write_jsonl(path, rows)
    elif form == "json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="\t" if form == "tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path.name


@pytest.fixture
def root(tmp_path):
    soundfile.write(tmp_path / "a.wav", ramp(8000), RATE)
    return tmp_path


@pytest.mark.parametrize("form", FORMS)
def test_a_manifest_needs_no_audio_unless_it_is_read(root, form):
    split = written(root, [{"question": f"why {k}", "start": k + 1, "recording": "a.wav"} for k in range(2)], form)
    found = loaded(root, lambda row, draw: (row["question"], row.seconds, "audio" in row), split)
    stem = "the Arrow table 'rows'" if form == "table" else "rows"
    assert found == {f"{stem}-1": ("why 0", 0, False), f"{stem}-2": ("why 1", 0, False)}
    remedy = r"names no audio(?s:.*)\+data\.manifest\.columns\.audio=recording"
    with pytest.raises(DataError, match=remedy):
        loaded(root, lambda row, draw: row.audio(), split, on_error="skip")
    with pytest.raises(DataError, match=remedy):
        loaded(root, lambda row, draw: row.features(draw), split, on_error="skip")
    with pytest.raises(DataError, match=remedy):
        loaded(root, lambda row, draw: row.audio(), split, batching={})
    with pytest.raises(DataError, match=remedy):
        audio_module(root, train=split).setup("fit")
    with pytest.raises(DataError, match="has no column 'recordng'"):
        loaded(root, lambda row, draw: 0, split, manifest={"columns": {"audio": "recordng"}})


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_cell_is_bad_only_for_a_task_that_reads_it(root, form):
    split = written(root, [{"id": "text"}, {"id": "speech", "audio": "a.wav"}], form)
    found = loaded(root, lambda row, draw: (row.seconds, "audio" in row), split)
    assert found == {"text": (0, False), "speech": (0.5, True)}
    with pytest.raises(DataError, match=r"id 'text': it names no audio"):
        loaded(root, lambda row, draw: row.audio(), split)
    assert loaded(root, lambda row, draw: len(row.audio()), split, on_error="skip") == {"speech": 8000}
    with pytest.raises(DataError, match=r"names no audio|audio is empty"):
        audio_module(root, train=split).setup("fit")


def test_spaces_after_separators_are_dropped_beside_quoted_cells(root):
    (root / "rows.csv").write_text('question, answer\nwhy,"air, mostly"\nwhere, here\n')
    assert loaded(root, lambda row, draw: row["answer"], "rows.csv") == {"rows-1": "air, mostly", "rows-2": "here"}


def test_a_stated_duration_is_kept(root):
    split = written(root, [{"id": "a", "duration": 2.5}, {"id": "b"}], "jsonl")
    assert loaded(root, lambda row, draw: row.seconds, split) == {"a": 2.5, "b": 0}


def test_a_file_with_no_header_is_not_taken_for_a_table_of_text(root):
    (root / "rows.tsv").write_text("1\tWhy is the sky blue?\n2\tBecause of the air.\n")
    with pytest.raises(DataError, match="names no audio"):
        loaded(root, lambda row, draw: row.id, "rows.tsv")


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_parts_of_rows_with_no_ids_go_by_their_cells(root, form):
    rows = [{"question": f"why {k}"} for k in range(40)]

    def half(some):
        source = Source(written(root, some, form), part=(0, 0.5))
        return set(loaded(root, lambda row, draw: row["question"], source).values())

    assert 10 < len(half(rows)) < 30
    assert half(rows) == half(rows[::-1])


def test_statistics_pass_over_rows_with_no_audio(root):
    def features(rows):
        task = Calling(lambda row, draw: row.features(draw) if "audio" in row else None)
        data = task_module(root, task, train=written(root, rows, "jsonl"), normalize="global")
        return next(item for batch in data.train_dataloader() for item in batch if item is not None)

    speech = {"id": "speech", "audio": "a.wav"}
    assert np.array_equal(features([{"id": "text"}, speech]), features([speech]))
