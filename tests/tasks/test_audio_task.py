"""data=audio. Each sample of these corpora says where it came from, and so does each frame label."""

import collections
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import AudioDataModule, DataError, Fbank, assert_exact, compose_datamodule
from tests.support.corpora import assert_same_batches, noise, only_batch
from tests.support.pairs import RATE, as_float, audio_module, ramp, varied_samples, write_jsonl, write_pairs
from tests.support.resuming import assert_resumes_from_every_step
from tests.support.tools import check, inspect, pack

SAMPLES = varied_samples(12)
LINED_UP = {"columns": ["clean"], "frame_labels": {"file": "{split}.km", "rate": 50}}


@pytest.fixture
def rows(tmp_path):
    return write_pairs(tmp_path / "corpus", "train", SAMPLES)


@pytest.fixture
def root(tmp_path, rows):
    return tmp_path / "corpus"


def checked_crops(batches):
    """(row, start, length) of each crop, once its samples, its further column and its labels are found right."""
    crops = []
    for batch in batches:
        fields = batch.rows.tolist(), batch.starts.tolist(), batch.input_lengths.tolist()
        for place, (row, start, length) in enumerate(zip(*fields, strict=True)):
            expected = as_float(ramp(SAMPLES[row], row)[start : start + length])
            assert np.array_equal(batch.inputs[place], np.pad(expected, (0, batch.inputs.shape[1] - length)))
            if batch.frame_labels is not None:
                frames = range(start // 320, start // 320 + round(length / 320))
                labels = [row + frame if frame < SAMPLES[row] // 320 else -100 for frame in frames]
                padding = [-100] * (round(batch.inputs.shape[1] / 320) - len(labels))
                assert start % 320 == 0 and batch.frame_labels[place].tolist() == labels + padding
                assert batch.frame_label_lengths[place] == len(labels)
            crops.append((row, start, length))
        assert all(torch.equal(clean, -batch.inputs) for clean in batch.audio.values())
    return crops


def epochs(data, count):
    loader = data.train_dataloader()
    return [batch for _ in range(count) for batch in loader]


def test_by_default_it_serves_whole_waveforms(root):
    batches = list(audio_module(root).train_dataloader())
    assert sorted(checked_crops(batches)) == [(row, 0, count) for row, count in enumerate(SAMPLES)]
    assert (batches[0].labels, batches[0].frame_labels, batches[0].audio) == (None, None, {})


@pytest.mark.parametrize("crop", [{"samples": 4801}, {"seconds": 0.3000625}])
@pytest.mark.parametrize("options", [{}, LINED_UP, LINED_UP | {"frame_labels": {"column": "units", "rate": 50}}])
def test_crops_are_exact_and_everything_is_cropped_alike(root, either_arithmetic, crop, options):
    crops = checked_crops(epochs(audio_module(root, crop=crop, **options), 3))
    assert [length for *_, length in crops] == [min(SAMPLES[row], 4801) for row, *_ in crops]
    assert len({(row, start) for row, start, _ in crops}) > 20


def test_starts_are_uniform_on_the_grid_from_the_first_to_the_last(tmp_path):
    (row,) = write_pairs(tmp_path, "train", [1300], "wav")
    write_jsonl(tmp_path / "train.jsonl", [row | {"id": str(number)} for number in range(800)])
    data = audio_module(tmp_path, crop={"samples": 1000, "grid": 100}, batching=None)
    counts = collections.Counter(start for batch in data.train_dataloader() for start in batch.starts.tolist())
    assert sorted(counts) == [0, 100, 200, 300] and min(counts.values()) > 160


@pytest.mark.parametrize("most", [None, 6000])
def test_a_batch_is_cropped_to_its_shortest_row(root, most):
    batches = epochs(audio_module(root, crop={"to_shortest": True, "samples": most}, **LINED_UP), 2)
    assert any(start for _, start, _ in checked_crops(batches))
    for batch in batches:
        assert set(batch.input_lengths.tolist()) == {min(most or 99_999, *(SAMPLES[row] for row in batch.rows))}


def test_batches_are_planned_from_the_cropped_lengths_and_mix_the_whole_corpus(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"audio": f"{n}.wav", "duration": 5 + n} for n in range(2000)])
    plan = audio_module(tmp_path, crop={"seconds": 2}, batching={"max_seconds": 40}).plan()
    assert [len(rows) for rows in plan] == [20] * 100 and np.mean([np.ptp(rows) for rows in plan]) > 1700


def test_short_rows_may_be_dropped_by_their_true_length(root, rows):
    write_jsonl(root / "train.jsonl", [row | {"duration": round(row["duration"], 1)} for row in rows])
    for size in (SAMPLES[2], SAMPLES[2] + 1, SAMPLES[4], SAMPLES[4] + 1):
        crops = checked_crops(audio_module(root, crop={"samples": size, "short": "drop"}).train_dataloader())
        assert sorted(row for row, *_ in crops) == [row for row, count in enumerate(SAMPLES) if count >= size]
        assert {length for *_, length in crops} == {size}


def test_short_rows_may_be_repeated_with_their_labels_in_step(tmp_path):
    write_pairs(tmp_path, "train", [1000])
    batch = only_batch(audio_module(tmp_path, crop={"samples": 2560, "short": "repeat"}, **LINED_UP).train_dataloader())
    assert np.array_equal(batch.inputs[0], as_float(np.resize(ramp(960), 2560)))
    assert batch.frame_labels.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] and torch.equal(
        batch.audio["clean"], -batch.inputs
    )


def test_evaluation_gives_whole_rows(root):
    data = audio_module(root, val="train", crop={"samples": 3300, "to_shortest": True}, **LINED_UP)
    assert sorted(checked_crops(data.val_dataloader())) == [(row, 0, count) for row, count in enumerate(SAMPLES)]


@pytest.mark.parametrize(("options", "overlap", "hop"), [({}, 0, 3300), ({}, 0.5, 1650), (LINED_UP, 0, 3200)])
def test_windows_cover_every_sample_though_the_manifest_rounds(root, rows, tmp_path, options, overlap, hop):
    write_jsonl(root / "train.jsonl", [row | {"duration": round(row["duration"], 1)} for row in rows])
    (tmp_path / "exclude.txt").write_text("train3\n")
    crop = {"samples": 3300, "evaluation": "windows", "overlap": overlap}
    data = audio_module(root, val="train", crop=crop, filter={"exclude": "exclude.txt"}, **options)
    crops, grid = checked_crops(data.val_dataloader()), 320 if options else 1
    for row, count in enumerate(SAMPLES):
        last = max(0, -(-(count - 3300) // grid) * grid)
        starts = [] if row == 3 else [*range(0, count - 3300, hop), last]
        assert [crop[1:] for crop in crops if crop[0] == row] == [(s, min(3300, count - s)) for s in starts]


def test_the_front_end_changes_the_inputs_and_leaves_the_columns(root):
    data = audio_module(root, crop={"samples": 3200}, features="fbank", normalize="none", columns="audio")
    for batch in data.train_dataloader():
        torch.testing.assert_close(batch.inputs, torch.stack(list(map(Fbank(), batch.audio["audio"]))))
        assert set(batch.input_lengths.tolist()) == {18} and set(batch.sample_lengths.tolist()) == {3200}
    plain, noisy = (audio_module(root, crop={"samples": 3200}, columns="audio", augment=a) for a in (None, "noise"))
    pairs = list(zip(plain.train_dataloader(), noisy.train_dataloader(), strict=True))
    assert all(torch.equal(one.inputs, other.audio["audio"]) for one, other in pairs)
    assert not all(torch.equal(one.inputs, other.inputs) for one, other in pairs)


def test_channels(tmp_path):
    samples = np.stack([noise(4000, seed) for seed in range(3)], axis=1)
    soundfile.write(tmp_path / "a.wav", samples, RATE)
    soundfile.write(tmp_path / "b.wav", samples[:, 1], RATE)
    write_jsonl(tmp_path / "train.jsonl", [{"audio": "a.wav", "clean": "b.wav"}])
    for channels, chosen in [(2, 2), ([2, 0], [2, 0]), ("all", [0, 1, 2])]:
        data = audio_module(tmp_path, channels=channels, crop={"samples": 1000}, columns=["clean"])
        batch = only_batch(data.train_dataloader())
        expected = as_float(samples.T)[:, int(batch.starts) :][:, :1000]
        assert np.array_equal(batch.inputs[0], expected[chosen]) and batch.input_lengths.tolist() == [1000]
        assert np.array_equal(batch.audio["clean"][0], expected[1 if channels == 2 else [1]])
    write_jsonl(tmp_path / "train.jsonl", [{"audio": "a.wav"}, {"audio": "b.wav"}])
    with pytest.raises(DataError, match=r"has \d channel\(s\) and .* cannot share a batch"):
        list(audio_module(tmp_path, channels="all").train_dataloader())


def test_labels_come_from_any_column_and_from_a_checkpoint(root, rows, tmp_path, caplog):
    write_jsonl(root / "dev.jsonl", [rows[10], rows[1] | {"snr": 99}, rows[2] | {"snr": None}])
    data = audio_module(root, label="snr", val="dev", on_leak="keep")
    assert data.num_classes == 12 and all(torch.equal(batch.labels, batch.rows) for batch in data.train_dataloader())
    torch.save(data.state_dict(), tmp_path / "a.ckpt")
    (root / "train.jsonl").unlink()
    batch = only_batch(AudioDataModule.from_checkpoint(tmp_path / "a.ckpt").val_dataloader())
    assert dict(zip(batch.ids, batch.labels.tolist(), strict=True)) == {"train10": 10, "train1": -100, "train2": -100}
    assert "1 label(s) that training lacks: '99'" in caplog.text
    write_jsonl(root / "train.jsonl", [row | {"label": row["topic"]} for row in rows])
    assert audio_module(root).labels == {"t0": 0, "t1": 1, "t2": 2} and audio_module(root, label=None).labels == {}


def test_labels_at_a_rate_whose_hop_is_no_whole_number(tmp_path):
    (row,) = write_pairs(tmp_path, "train", [32000])
    write_jsonl(tmp_path / "train.jsonl", [row | {"units": " ".join(map(str, range(150)))}])
    data = audio_module(tmp_path, crop={"samples": 6400}, frame_labels={"column": "units", "rate": 75})
    for batch in epochs(data, 10):
        first, rest = divmod(int(batch.starts) * 75, RATE)
        assert rest == 0 and batch.frame_labels.tolist() == [list(range(first, first + 30))]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.rstrip("\n"),
        lambda text: "\ufeff" + text.replace("\n", " \r\n"),
        lambda text: text.replace(" ", "\t") + "\n\n",
    ],
)
def test_a_label_file_as_people_save_it(root, saved):
    (root / "train.km").write_bytes(saved((root / "train.km").read_text()).encode())
    assert len(checked_crops(audio_module(root, **LINED_UP).train_dataloader())) == 12


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda lines: lines[1:], r"train\.km has 11 line\(s\), but .*train\.jsonl has 12"),
        (lambda lines: [*lines[:5], "", *lines[5:]], "has 13 line"),
        (
            lambda lines: [f"train{n} {line}" for n, line in enumerate(lines)],
            r"train\.km, line 1: 'train0.*no id in front",
        ),
        (lambda lines: [*lines[:2], "1 2.5", *lines[3:]], "line 3"),
        (lambda lines: lines[::-1], r"id 'train\d+': it has \d+ frame labels for .* in the order of the rows"),
        (lambda lines: [f"{line} {line}" for line in lines], r"a second, but data\.frame_labels\.rate is 50"),
    ],
)
def test_labels_that_do_not_fit_are_refused(root, changed, message):
    (root / "train.km").write_text("\n".join(changed((root / "train.km").read_text().splitlines())) + "\n")
    with pytest.raises(DataError, match=message):
        list(audio_module(root, **LINED_UP).train_dataloader())


def test_frame_labels_in_a_column_are_never_rounded(root, rows):
    write_jsonl(root / "train.jsonl", [rows[0] | {"units": [unit + 0.5 for unit in rows[0]["units"]]}])
    with pytest.raises(DataError, match=r"'train0'.*not all whole numbers"):
        list(audio_module(root, frame_labels={"column": "units", "rate": 50}).train_dataloader())


def test_each_split_has_its_own_labels_and_prediction_needs_none(root, rows):
    write_jsonl(root / "new.jsonl", [{"audio": rows[0]["audio"]}])
    batch = only_batch(audio_module(root, predict="new", **LINED_UP).predict_dataloader())
    assert batch.frame_labels is None and batch.audio == {}
    with pytest.raises(DataError, match=r"There is no new\.km"):
        audio_module(root, val="new", **LINED_UP).val_dataloader()
    with pytest.raises(DataError, match=r"Both train and new .* Put \{split\}"):
        audio_module(root, val="new", frame_labels={"file": "train.km", "rate": 50}).plan()


def test_it_resumes_exactly_and_notices_other_labels(root, tmp_path):
    options = {"crop": {"samples": 4000}, "augment": "gain", "label": "topic", "frame_labels": LINED_UP["frame_labels"]}
    assert_resumes_from_every_step(lambda n: audio_module(root, **options, loader={"num_workers": n}), tmp_path)
    options = {"crop": {"samples": 4000, "to_shortest": True, "evaluation": "windows"}, "val": "train", **LINED_UP}
    assert_exact(lambda: audio_module(root, **options), batches=6)
    (data := audio_module(root, **options)).setup()
    (root / "train.km").write_text((root / "train.km").read_text().replace("5", "6"))
    with pytest.raises(DataError, match="differs in its frame labels column"):
        audio_module(root, **options).load_state_dict(data.state_dict())


def test_overrides(root):
    overrides = ["data.crop.samples=3300", "data.frame_labels.file={split}.km", "data.frame_labels.rate=50"]
    data = compose_datamodule("data=audio", f"data.root={root}", "data.train=train", "data.columns=[clean]", *overrides)
    assert {length for *_, length in checked_crops(data.train_dataloader())} == {3200, 3300}


def test_the_tools(root, rows, tmp_path):
    pack(audio_module(root, label="topic"), tmp_path / "packed")
    options = {"crop": {"samples": 3300}, "label": "topic"}
    packed, source = (audio_module(folder, **options).train_dataloader() for folder in (tmp_path / "packed", root))
    assert_same_batches(packed, source)
    with pytest.raises(DataError, match="may read more than that"):
        pack(audio_module(root, **LINED_UP), tmp_path / "refused")
    inspect(audio_module(root, **options), tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("<img") == 4
    soundfile.write(root / rows[5]["clean"], ramp(100), RATE)
    assert check(audio_module(root, crop={"samples": 3300, "evaluation": "windows"}, **LINED_UP), tmp_path)[1] == 1
    assert Path("exclude.txt").read_text() == "train\ttrain\ttrain5\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": {"samples": 5, "seconds": 1}}, r"data\.crop\.seconds is 1"),
        ({"crop": {"evaluation": "windows"}}, r"set data\.crop\.samples or seconds"),
        ({"crop": {"seconds": 300}}, r"exceeds data\.batching\.max_seconds"),
        ({"crop": {"seconds": 1}, "augment": "speed"}, "Speed perturbation"),
        ({"channels": "all", "features": "fbank"}, "take one channel"),
        ({"columns": ["cleen"]}, "Did you mean 'clean'"),
        ({"label": "topik"}, "Did you mean 'topic'"),
        ({"label": "duration"}, "which is not one class"),
        ({"frame_labels": {"column": "units"}}, r"data\.frame_labels\.rate is None"),
        ({"frame_labels": {"column": "snr", "rate": 50}}, "Give a list"),
    ],
)
def test_a_mistake_is_named(root, options, message):
    with pytest.raises(DataError, match=message):
        list(audio_module(root, **options).train_dataloader())


def test_lists_of_classes_in_a_tsv_are_multi_hot(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 16000)
    (tmp_path / "train.tsv").write_text('audio\ttags\na.wav\t["dog"]\na.wav\t["dog", "rain"]\na.wav\t[]\n')
    batch = AudioDataModule(root=tmp_path, train="train", label="tags").batch_at()
    assert batch.labels[batch.rows.argsort()].tolist() == [[1, 0], [1, 1], [0, 0]]
