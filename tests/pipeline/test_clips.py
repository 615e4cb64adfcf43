"""Cells that hold lists of audio."""

import threading
import zipfile

import numpy as np
import pytest
import soundfile
import soxr

from speech_datamodule import DataError, DataMonitor, Task
from tests.support.jobs import Recorder, trainer
from tests.support.pairs import RATE, as_float, audio_module, loaded, ramp, task_module, write_jsonl
from tests.support.servers import serving

WHOLE = as_float(ramp(16000))


@pytest.fixture
def root(tmp_path):
    soundfile.write(tmp_path / "a.wav", ramp(16000), RATE)
    soundfile.write(tmp_path / "two.flac", np.stack([ramp(4411), ramp(4411, 9)], axis=1), 44100)
    return tmp_path


def of_one_row(root, cell, load=lambda row, draw: row.audios("audios"), **options):
    write_jsonl(root / "train.jsonl", [{"id": "a", "audios": cell}])
    return loaded(root, load, **options)["a"]


def are_equal(found, expected):
    return len(found) == len(expected) and all(map(np.array_equal, found, expected))


def test_each_clip_has_its_own_span_and_storage(root):
    content = (root / "a.wav").read_bytes()
    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        archive.writestr("a.wav", content)
    member = f"all.zip:{(root / 'all.zip').read_bytes().index(content)}:{len(content)}"
    with serving(root) as server:
        expected = [
            ("a.wav", WHOLE),
            ({"path": "a.wav", "start": 0.25}, WHOLE[4000:]),
            ({"type": "audio", "audio": member, "offset": 0.5, "duration": 0.25}, WHOLE[8000:12000]),
            ({"path": f"{server.url}/a.wav", "end": 0.125, "bytes": None}, WHOLE[:2000]),
            ({"audio": {"path": "a.wav"}, "duration": 1.02}, WHOLE),
        ]
        cell, samples = zip(*expected, strict=True)
        assert are_equal(of_one_row(root, cell), samples)
    given = {"bytes": content, "path": "absent.wav", "start": 0.5}
    assert np.array_equal(of_one_row(root, [], lambda row, draw: row.clips(given)[0].audio()), WHOLE[8000:])
    assert of_one_row(root, []) == []


def test_a_clip_knows_its_length_at_any_rate_and_has_channels(root):
    def load(row, draw):
        (clip,) = row.clips(row["audios"])
        sizes = [(clip.samples(rate), len(clip.audio(rate))) for rate in (8000, 16000, 22050, 44100)]
        return clip.seconds, sizes, clip.audio(), clip.audio(44100, "all")

    seconds, sizes, second, both = of_one_row(root, [{"path": "two.flac", "channel": 1}], load)
    assert (seconds, sizes) == (4411 / 44100, [(800, 800), (1600, 1600), (2206, 2206), (4411, 4411)])
    assert np.array_equal(second, soxr.resample(as_float(ramp(4411, 9)), 44100, 16000))
    assert np.array_equal(both, as_float(np.stack([ramp(4411), ramp(4411, 9)])))


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ("absent.wav", r"absent\.wav: there is no such file"),
        (None, "names no audio"),
        ({"file": "a.wav"}, r"has the keys \['file'\]"),
        ({"path": "a.wav", "audio": "two.flac"}, "both a path and an audio"),
        ({"path": "a.wav", "start_ms": 500}, "its start_ms may choose a part"),
        ({"path": "a.wav", "start": 0.5, "offset": 0.7}, "its start and its offset differ"),
        ({"path": "a.wav", "start": 0.5, "end": 0.2}, "its end is not after its start"),
        ({"path": "a.wav", "start": 0, "end": 0.5, "duration": 0.9}, "its duration is not the time"),
        ({"path": "a.wav", "start": -1}, "not a number from 0 up"),
        ({"path": "a.wav", "start": 2}, r"a\.wav: the span starts at 2 s"),
        ({"path": "a.wav", "start": 0.5, "end": 3}, r"a\.wav: it is 0\.50 s long, but the manifest declares 2\.50"),
        ({"path": "a.wav", "duration": 0.5}, "give it a start of 0"),
    ],
)
def test_a_wrong_clip_makes_its_row_bad_before_any_audio_is_decoded(root, item, problem):
    with pytest.raises(DataError, match=rf"id 'a': .*{problem}.*on_error=skip"):
        of_one_row(root, ["a.wav", item], lambda row, draw: [clip.samples() for clip in row.clips(row["audios"])])


def test_the_audio_field_may_hold_a_list(root):
    rows = [{"id": "list", "audio": ["a.wav", "a.wav"]}, {"id": "one", "audio": "a.wav"}, {"id": "none"}]
    write_jsonl(root / "train.jsonl", rows)
    found = loaded(root, lambda row, draw: (row["audio"], len(row.audios("audio")), row.seconds))
    assert found == {"list": (["a.wav", "a.wav"], 2, 0), "one": ("a.wav", 1, 1), "none": (None, 0, 0)}
    write_jsonl(root / "train.jsonl", rows[:2])
    with pytest.raises(DataError, match=r'is a list\. Read it with row\.audios\("audio"\)'):
        loaded(root, lambda row, draw: row.audio(), on_error="skip")
    with pytest.raises(DataError, match="line 1: its audio is a list"):
        audio_module(root).setup("fit")


def test_a_clip_that_is_two_different_files_is_refused(root):
    (root / "lists").mkdir()
    soundfile.write(root / "lists/a.wav", ramp(100), RATE)
    write_jsonl(root / "lists/train.jsonl", [{"turns": [{"audio": "a.wav"}]}])
    with pytest.raises(DataError, match=r"a\.wav is one file under .* and another under"):
        loaded(root, lambda row, draw: row.id, "lists/train.jsonl")


def test_clips_by_url_are_read_concurrently(root):
    both = threading.Barrier(2, timeout=10)

    def load(row, draw):
        both.wait()
        return len(row.audios("audios")[0])

    with serving(root) as server:
        write_jsonl(root / "train.jsonl", [{"id": name, "audios": [f"{server.url}/a.wav"]} for name in "ab"])
        assert loaded(root, load) == {"a": 16000, "b": 16000}


class Lists(Task):
    def load(self, row, draw):
        row.audios("audios")
        return row.id

    def collate(self, items):
        return items

    def lengths(self, split):
        return split.clip_seconds("audios")


class Counted(Lists):
    def tokens(self, row):
        return sum(clip.samples() // 1000 for clip in row.clips(row["audios"]))


def planned_rows(root, task, **options):
    return sorted({name for batch in task_module(root, task, **options).train_dataloader() for name in batch})


def test_rows_are_planned_and_filtered_by_the_sum_of_their_clips(root):
    span = {"path": "a.wav", "start": 0.25}
    cells = {"none": [], "short": [span], "fits": ["a.wav", span], "long": ["a.wav"] * 3, "bad": ["b.wav"]}
    write_jsonl(root / "train.jsonl", [{"id": name, "audios": cell} for name, cell in cells.items()])
    with pytest.raises(DataError, match=r"id 'bad': b\.wav: there is no such file.*on_error=skip"):
        planned_rows(root, Lists())
    options = {"filter": {"min_seconds": 1, "max_seconds": 2}, "batching": {"max_seconds": 4}, "on_error": "skip"}
    assert planned_rows(root, Lists(), **options) == ["fits", "none"]
    soundfile.write(root / "b.wav", ramp(24000), RATE)
    assert planned_rows(root, Lists(), **options) == ["bad", "fits", "none"]


@pytest.mark.parametrize(("task", "limit"), [(Lists(), {"max_seconds": 1.5}), (Counted(), {"max_tokens": 24})])
def test_lengths_follow_a_clip_that_is_replaced(root, task, limit):
    # The changed row is not among those that are counted at every start.
    soundfile.write(root / "b.wav", ramp(16000), RATE)
    cells = [[{"path": "a.wav", "end": 0.1}], ["b.wav"], *[[]] * 100]
    write_jsonl(root / "train.jsonl", [{"id": number, "audios": cell} for number, cell in enumerate(cells)])
    assert "1" in planned_rows(root, task, filter=limit)
    soundfile.write(root / "b.wav", ramp(32000), RATE)
    assert "1" not in planned_rows(root, task, filter=limit)


class Enrolled(Lists):
    def load(self, row, draw):
        row.audio("enrolment", aligned=False, seconds=0.5)
        return super().load(row, draw)


class InTokens(Lists):
    def measure_batch(self, batch):
        return [0], [3], 4, None


@pytest.mark.parametrize(
    ("task", "seconds", "padding"), [(Lists(), 1.25, 0.375), (Enrolled(), 2.25, 0.4375), (InTokens(), 1.25, 0.25)]
)
def test_the_monitor_counts_every_clip_that_was_read(root, task, seconds, padding):
    cells = [["a.wav", {"path": "a.wav", "end": 0.25}], []]
    write_jsonl(root / "train.jsonl", [{"audios": cell, "enrolment": "a.wav"} for cell in cells])
    runner = trainer(max_epochs=1, callbacks=[DataMonitor()])
    runner.fit(Idle(), datamodule=task_module(root, task))
    assert float(runner.callback_metrics["data/hours/train"]) * 3600 == pytest.approx(seconds)
    assert float(runner.callback_metrics["data/padding"]) == pytest.approx(padding)


class Idle(Recorder):
    def training_step(self, batch, index):
        return sum(weight.sum() for weight in self.parameters())


class Unplanned(Task):
    def load(self, row, draw):
        return row.audios("audios")

    def collate(self, items):
        return items


@pytest.mark.parametrize("packed", [False, True])
def test_clips_that_the_plan_does_not_know_of_may_not_pass_the_cap(root, packed):
    write_jsonl(root / "train.jsonl", [{"id": str(row), "audios": ["a.wav"]} for row in range(12)])
    with pytest.raises(DataError, match=r"read 12 s of clips for one batch.* split.clip_seconds"):
        task_module(root, Unplanned(), batching={"max_seconds": 5, "packed": packed}).batch_at()
