import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import Batching, DataError, Fbank, Task, TaskDataModule, Windows, pad
from tests.support.corpora import module, noise, only_batch, write_split

RATE = 16000


@pytest.fixture
def root(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.3, 0.4])
    (root / "talks").mkdir()
    return root


def windows_of(root, predict="talks", **options):
    """Each window's id, start and samples, in order."""
    found = []
    for batch in module(root, predict=predict, **{"features": "waveform", **options}).predict_dataloader():
        rows = zip(batch.ids, batch.start_seconds, batch.inputs, batch.input_lengths, strict=True)
        found += [(name, start, inputs[:length]) for name, start, inputs, length in rows]
    return sorted(found, key=lambda window: window[:2])


@pytest.mark.parametrize(
    ("samples", "windows", "spans"),
    [
        (70 * RATE + 7, None, [(0, 30), (30, 60), (60, None)]),
        (30 * RATE, None, [(0, None)]),
        (70 * RATE, Windows(seconds=None), [(0, None)]),
        (60 * RATE + 1, Windows(overlap_seconds=5), [(0, 30), (25, 55), (50, None)]),
        (8 * RATE, Windows(seconds=4), [(0, 4), (4, None)]),
        (int(8.25 * RATE), Windows(seconds=4), [(0, 4), (4, 7.25), (7.25, None)]),
        (6 * RATE, Windows(seconds=4, overlap_seconds=3), [(0, 4), (1, 5), (2, None)]),
    ],
)
def test_windows_hold_the_samples_from_their_start(root, samples, windows, spans):
    soundfile.write(root / "talks/a.flac", sound := noise(samples), RATE)
    found = windows_of(root, windows=windows)
    assert [window[:2] for window in found] == [("a.flac", start) for start, _ in spans]
    for (*_, inputs), (start, end) in zip(found, spans, strict=True):
        assert np.array_equal(inputs * 32768, sound[int(start * RATE) : end and int(end * RATE)])


def test_windows_of_resampled_audio_join_up_to_the_whole(root):
    soundfile.write(root / "talks/a.wav", np.stack([noise(44100 * 5 + 441, seed) for seed in (0, 1)], 1), 44100)
    ((*_, whole),) = windows_of(root)
    joined = torch.cat([inputs for *_, inputs in windows_of(root, windows={"seconds": 1.7})])
    assert joined.shape == whole.shape and torch.allclose(joined, whole, atol=1e-3)


def test_a_manifest_is_cut_only_if_asked_and_a_start_counts_from_its_row(root):
    soundfile.write(root / "a.wav", sound := noise(40 * RATE), RATE)
    (root / "m.csv").write_text("id,audio,start,duration,text\nlong,a.wav,2,35,red\nshort,a.wav,1,1,red\n")
    assert [window[:2] for window in windows_of(root, "m.csv")] == [("long", 0), ("short", 0)]
    found = windows_of(root, "m.csv", windows={"seconds": 20})
    assert [window[:2] for window in found] == [("long", 0), ("long", 20), ("short", 0)]
    for (*_, inputs), (start, end) in zip(found, [(2, 22), (22, 37), (1, 2)], strict=True):
        assert np.array_equal(inputs * 32768, sound[start * RATE : end * RATE])
    data = module(root, val="m.csv", predict="m.csv", windows={"seconds": 20})
    assert only_batch(data.val_dataloader()).texts == ["red", "red"]
    assert only_batch(data.predict_dataloader()).texts is None


def test_a_row_over_the_cap_is_served_whole_with_a_hint(root, caplog):
    assert len(windows_of(root, "train")) == 2 and "data.windows.seconds" not in caplog.text
    module(root, predict="train", batching=Batching(max_seconds=0.35)).setup("predict")
    assert "To cut the long rows of train into windows, set data.windows.seconds" in caplog.text


def test_features_are_made_for_each_window_and_stored_ones_are_cut(root):
    soundfile.write(root / "talks/a.wav", sound := noise(5 * RATE), RATE)
    options = {"features": "fbank", "normalize": "none"}
    _, start, inputs = windows_of(root, batching=Batching(max_seconds=3), **options)[1]
    assert start == 3 and torch.allclose(inputs, Fbank()(torch.tensor(sound[3 * RATE :] / 32768).float()), atol=1e-3)

    np.save(root / "a.npy", frames := np.random.default_rng(0).random((530, 80), dtype=np.float32))
    (root / "m.tsv").write_text("id\taudio\tn_frames\na\ta.npy\t530\n")
    found = windows_of(root, "m", windows={"seconds": 2}, **options)
    assert [start for _, start, _ in found] == [0, 2, 4]
    assert np.array_equal(torch.cat([inputs for *_, inputs in found]), frames)


class Tails(Task):
    def load(self, row, draw):
        return row.start_seconds, row.audio(start=row.seconds - 0.5)

    def collate(self, items):
        return dict(zip([start for start, _ in items], pad([tail for _, tail in items])[0], strict=True))


def test_a_task_sees_each_window_as_a_row(root):
    soundfile.write(root / "talks/a.wav", sound := noise(5 * RATE), RATE)
    data = TaskDataModule(Tails(), predict=root / "talks", windows=Windows(seconds=3), loader={"num_workers": 0})
    tails = {start: (tail * 32768).tolist() for start, tail in only_batch(data.predict_dataloader()).items()}
    assert tails == {0: sound[40_000:48_000].tolist(), 3: sound[72_000:].tolist()}


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": 4, "overlap_seconds": 4}, {"overlap_seconds": -1}])
def test_windows_that_cannot_advance_are_refused(options):
    with pytest.raises(DataError, match=f"data.windows.{list(options)[-1]}"):
        Windows(**options)
