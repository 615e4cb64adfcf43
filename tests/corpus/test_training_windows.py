from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from speech_datamodule import Source, SpeechToTextDataModule, read_manifest
from speech_datamodule.util.errors import CheckpointError, ManifestError, SettingsError
from tests.support.jobs import fit
from tests.support.pairs import Calling, audio_module, task_module, write_pairs
from tests.support.recordings import epoch_of, time_of, write_recordings
from tests.support.resuming import SaveAt, assert_resumes_from_every_step

LENGTHS = [20.0, 9.3, 2.7, 1.2]
TWO_SECONDS = {"seconds": 2, "train": True}


@pytest.fixture
def root(tmp_path):
    write_recordings(tmp_path, "train", LENGTHS, text=["a", "b", "c", "d"], tags=[[{"a": n}] for n in range(4)])
    write_recordings(tmp_path, "dev", [5.0, 1.0])
    return tmp_path


def place(row, _):
    samples = row.audio()
    return row.id, row.start_seconds, time_of(samples[0]), len(samples) / 16000


def test_rows_give_full_windows_in_proportion_to_their_length_at_places_that_move(root):
    data = task_module(root, Calling(place), windows=TWO_SECONDS)
    covered = np.zeros(20_000, int)
    starts = set()
    for epoch in range(12):
        windows = [window for batch in epoch_of(data, epoch) for window in batch]
        assert Counter(name for name, *_ in windows) == {"train0": 10, "train1": 5, "train2": 1, "train3": 1}
        heard = np.zeros(20_000, bool)
        for name, told, found, seconds in windows:
            assert told == pytest.approx(found, abs=0.001)
            assert seconds == (1.2 if name == "train3" else 2)
            if name == "train0":
                heard[round(found * 1000) :][:2000] = True
                starts.add(found)
        assert heard.mean() >= 0.95
        covered += heard
    assert len(starts) > 100 and covered.min() > 0


def test_evaluation_covers_each_recording_in_fixed_windows(root):
    data = task_module(root, Calling(place), val="dev", windows=TWO_SECONDS)
    windows = sorted(window for batch in data.val_dataloader() for window in batch)
    assert windows == [("dev0", 0, 0, 2), ("dev0", 2, 2, 2), ("dev0", 4, 4, 1), ("dev1", 0, 0, 1)]


def test_a_task_has_whole_rows_in_training_unless_it_asks(root):
    data = task_module(root, Calling(place), windows={"seconds": 2})
    assert sorted(seconds for batch in epoch_of(data, 0) for *_, seconds in batch) == sorted(LENGTHS)


def test_a_window_has_its_rows_cells_and_the_tokenizer_but_not_its_text(root):
    table = read_manifest("train", root=root).append_column("voice", pa.array([[0.5 * n, 255.0] for n in range(4)]))
    task = Calling(lambda row, _: (row.id, row["tags"], row.array("voice").tolist(), "text" in row, row.tokenizer))
    data = task_module(root, task, train=table, val=table, windows=TWO_SECONDS, tokenizer={"model_type": "char"})
    assert next(iter(data.train_dataloader())) and data.state_dict()
    for name, tags, voice, has_text, tokenizer in [*data.batch_at(index=0), *next(iter(data.val_dataloader()))]:
        number = int(name[-1])
        assert (tags, voice, has_text) == ([{"a": number}], [0.5 * number, 255], False)
        assert tokenizer.decode(tokenizer.encode("abcd")) == "abcd"


def test_audio_cuts_other_columns_and_frame_labels_in_the_same_place(tmp_path):
    write_pairs(tmp_path, "train", [29_000, 16_123, 3000])
    options = {"columns": ["clean"], "frame_labels": {"column": "units", "rate": 50}, "val": "train"}
    data = audio_module(tmp_path, windows={"seconds": 0.4}, **options)
    ends = {}
    for batch in [*epoch_of(data, 0), *epoch_of(data, 1), *data.val_dataloader()]:
        assert batch.audio["clean"].equal(-batch.inputs)
        for place, name in enumerate(batch.ids):
            start, number = int(batch.starts[place]), int(name[-1])
            assert start % 320 == 0 and round(float(batch.inputs[place, 0]) * 32768) == start + 7 * number
            assert batch.frame_labels[place, 0] == start // 320 + number
            ends[name] = max(ends.get(name, 0), round(batch.end_seconds[place] * 16000))
    assert ends == {"train0": 29_000, "train1": 16_123, "train2": 3000}


def test_rows_are_left_out_with_all_their_windows(root):
    (root / "bad.txt").write_text("train1\n")
    val = Source("train", name="held", where="id == 'train0'")
    with pytest.raises(ManifestError, match="same audio and span"):
        audio_module(root, val=val, windows={"seconds": 2}).train_dataloader()
    data = audio_module(root, val=val, windows={"seconds": 2}, on_leak="drop", filter={"exclude": "bad.txt"})
    assert sorted(name for batch in epoch_of(data, 0) for name in batch.ids) == ["train2", "train3"]
    assert Counter(name for batch in data.val_dataloader() for name in batch.ids) == {"train0": 10}


def test_a_partner_is_never_another_window_of_the_row(root):
    task = Calling(lambda row, _: (row.id, row.partner("other").id))
    data = task_module(root, task, windows=TWO_SECONDS, partners={"other": {}})
    assert all(own != other for epoch in range(3) for batch in epoch_of(data, epoch) for own, other in batch)


def test_it_resumes_from_every_step(root, tmp_path):
    def make(workers):
        return audio_module(root, windows={"seconds": 3}, batching={"max_rows": 4}, loader={"num_workers": workers})

    assert assert_resumes_from_every_step(make, tmp_path) >= 6


def test_an_epoch_goes_on_with_the_same_windows_after_a_change(root, tmp_path):
    def windows(model):
        return sorted(pair for batch in model.batches() for pair in zip(batch.ids, batch.start_seconds, strict=True))

    saver = SaveAt(tmp_path, most=2)
    unbroken = fit(audio_module(root, windows={"seconds": 2}), max_epochs=1, callbacks=[saver])
    path = list(saver.saved)[-1]
    with pytest.raises(CheckpointError, match=r"data\.windows\.seconds in training was 2\.0 and is 3\.0"):
        fit(audio_module(root, windows={"seconds": 3}), path, max_epochs=1)
    with pytest.raises(CheckpointError, match="new_epoch"):
        fit(audio_module(root, windows={"seconds": 3}, on_change="continue"), path, max_epochs=1)
    (root / "bad.txt").write_text("train1\n")
    changes = {"batching": {"max_rows": 5}, "filter": {"exclude": "bad.txt"}, "on_change": "continue"}
    resumed = fit(audio_module(root, windows={"seconds": 2}, **changes), path, max_epochs=1)
    unbroken.seen["train"][:2] = []
    assert windows(resumed) == [window for window in windows(unbroken) if window[0] != "train1"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SpeechToTextDataModule(windows=TWO_SECONDS), "data.long_form"),
        (lambda: task_module(None, windows={"train": True}), "length of a training window"),
        (lambda: audio_module(None, windows={"seconds": 2}, crop={"seconds": 1}), "only one of them"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(SettingsError, match=message):
        make()
