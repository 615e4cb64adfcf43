import errno
import functools
import io
import json
import logging
import os

import pytest
import torch

from speech_datamodule import AudioDataModule, DataError, KaldiChunkDataModule
from speech_datamodule.corpus.wav_batch import WavReader
from tests.support.corpora import assert_same_batches, module, only_batch, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, ids_of, run_ranks, trainer
from tests.support.kaldi_data import write_table
from tests.support.resuming import SaveAt, assert_resumes_from_every_step

CAUSES = {
    "truncated.flac": "(cut short|ends after)",
    "not_audio.wav": "not a sound",
    "missing.wav": "no such file",
    "nan.npy": "NaN",
    "samples0.wav": "no samples",
    "samples399.wav": "0.02 s long",
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def with_missing(root, count, missing, name="train"):
    write_split(root, name, varied(count))
    for row in missing:
        (root / f"{name}_{row}.wav").unlink()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("file", CAUSES)
def test_an_error_names_the_id_the_path_and_the_cause(reference, tmp_path, file, workers):
    rows = [{"id": name, "audio": audio, "n_frames": 98} for name, audio in [("good", "clean.wav"), ("the-id", file)]]
    options = {"cache_dir": tmp_path, "loader": {"num_workers": workers}}
    data = module(reference / "awkward", train=None, test=write_tsv(tmp_path / "a.tsv", rows), **options)
    with pytest.raises(DataError, match=f"^[^\n]*a.tsv, id 'the-id': {file}: [^\n]*{CAUSES[file]}[^\n]*$"):
        list(data.test_dataloader())


def test_skipping_serves_the_good_row_and_logs_each_bad_one_once(reference, tmp_path, caplog):
    data = module(reference / "awkward", train="unreadable", on_error="skip", cache_dir=tmp_path)
    batches = fit(data, max_epochs=3).batches()
    assert ids_of(batches) == ["good"] * 3 and sorted(batches[0].skipped) == [f"bad{n}" for n in range(6)]
    assert data.skipped == {"training": 18, "evaluation": 0, "substitutes": 0}
    assert [caplog.text.count(f"'bad{n}'") for n in range(6)] == [1] * 6 and "18 in training" in caplog.text


def skipping(root, workers=0):
    return module(root, val="dev", on_error="skip", batching={"max_rows": 1}, loader={"num_workers": workers})


def fit_skipping(root, folder, source=None):
    data = skipping(root)
    return fit(data, source, max_epochs=2, callbacks=[SaveAt(folder, ["on_train_epoch_end"])]), data.skipped


def test_ranks_stay_in_step_and_the_totals_reach_the_checkpoint(root, tmp_path):
    with_missing(root, 12, [0, 3, 4, 7, 11])
    with_missing(root, 4, [1], "dev")
    ranks = run_ranks(2, fit_skipping, root, tmp_path)
    assert [[len(batch) for batch in model.batches()] for model, _ in ranks] == [[1] * 12] * 2
    assert sorted(ids_of(batch for model, _ in ranks for batch in model.batches("val"))) == sorted(
        ["dev0", "dev2", "dev3"] * 2
    )
    first_epoch = tmp_path / "6-on_train_epoch_end.ckpt"
    assert torch.load(first_epoch)["SpeechToTextDataModule"]["skipped"] == {
        "training": 5,
        "evaluation": 1,
        "substitutes": 5,
    }
    for _, totals in ranks + run_ranks(2, fit_skipping, root, tmp_path / "again", first_epoch):
        assert totals == {"training": 10, "evaluation": 2, "substitutes": 10}


def test_a_run_that_skips_resumes_exactly(root, tmp_path):
    with_missing(root, 5, [0, 3])
    with_missing(root, 2, [], "dev")
    assert assert_resumes_from_every_step(functools.partial(skipping, root), tmp_path) == 12


def test_too_many_skips_stop_the_run(root):
    with_missing(root, 100, range(0, 100, 3))
    with pytest.raises(DataError, match=r"data.bad_rows.max_share=0.05.*no such file"):
        list(module(root, on_error="skip").train_dataloader())
    assert sum(map(len, module(root, on_error="skip", bad_rows={"max_share": 0.4}).train_dataloader())) == 66


def clustered(root, **options):
    """With lengths from the headers, the missing rows all have length 0 and share a few batches."""
    write_split(root, "train", varied(20))
    missing = 24 * options.pop("times", 1)
    audio = {f"u{n:04}": "missing.wav" if n < missing else f"train_{n % 20}.wav" for n in range(600)}
    write_table(root / "kaldi/wav.scp", audio)
    write_table(root / "kaldi/text", dict.fromkeys(audio, "a"))
    return {"train": "kaldi", "on_error": "skip", "features": "waveform", "batching": {"max_rows": 24}} | options


def skipped_in_three_epochs(root, options):
    data = module(root, **options)
    fit(data, max_epochs=3)
    torch.distributed.barrier()
    return data.skipped["training"]


def test_bad_rows_under_the_limit_never_stop_a_run_however_they_cluster(root):
    options = clustered(root)
    assert run_ranks(3, skipped_in_three_epochs, root, options) == [72] * 3
    data = module(root, **options)
    for state in [data.state_dict() for _ in data.train_dataloader()][:-1:3]:
        (resumed := module(root, **options)).load_state_dict(state)
        list(resumed.train_dataloader())
        assert resumed.skipped["training"] == 24


def test_the_limit_counts_over_all_ranks(root):
    errors = run_ranks(3, skipped_in_three_epochs, root, clustered(root, times=2), may_fail=True)
    assert any(isinstance(error, DataError) and "of the 600 rows of this epoch" in str(error) for error in errors)


def test_the_limit_counts_across_resumes(root):
    options, state = clustered(root, times=2, bad_rows={"always_allowed": 0}), None
    with pytest.raises(DataError, match="of the 600 rows of this epoch"):
        for _ in range(25):
            data = module(root, **options)
            data.load_state_dict(state or data.state_dict())
            next(iter(data.train_dataloader()))
            state = data.state_dict()


def test_the_count_of_an_epoch_survives_a_trainers_resume(root, tmp_path):
    options, path = clustered(root, times=2, bad_rows={"always_allowed": 0}), None
    with pytest.raises(DataError, match="of the 600 rows of this epoch"):
        for steps in range(1, 26):
            (runner := trainer(max_steps=steps)).fit(Recorder(), module(root, **options), ckpt_path=path)
            runner.save_checkpoint(path := tmp_path / "a.ckpt")


class Syncing(Recorder):
    def validation_step(self, batch, batch_index):
        self.seen["val"].append((0, batch))
        self.log("rows", float(len(batch)), batch_size=1, on_step=True, sync_dist=True)


def validate_skipping(root, model):
    data = module(root, val="train", on_error="skip", batching={"max_rows": 3}, loader={"num_workers": 1})
    trainer().validate(model, data, verbose=False)
    torch.distributed.barrier()
    return model.batches("val"), data.skipped["evaluation"]


@pytest.mark.parametrize("missing", [[0, 1, 2], [21, 22, 23], [3, 4, 5, 15, 16, 17, 21, 22, 23, 9]], ids=str)
def test_evaluation_keeps_equal_steps_and_serves_each_good_row_once(root, missing):
    write_split(root, "train", [0.5 - row / 100 for row in range(36 if len(missing) > 3 else 24)])
    good = len(list(root.glob("*.wav"))) - len(missing)
    for row in missing:
        (root / f"train_{row}.wav").unlink()
    (first, skipped), (second, _) = run_ranks(2, validate_skipping, root, Syncing())
    assert len(first) == len(second) and len(set(ids_of(first + second))) == len(ids_of(first + second)) == good
    assert skipped == len(missing) == sum(len(batch.skipped) for batch in first + second) + len(missing) // 3 * 3


def warnings_of_validation(root):
    logging.getLogger("speech_datamodule").addHandler(logging.StreamHandler(text := io.StringIO()))
    trainer().validate(Recorder(), module(root, val="train", on_error="skip", batching={"max_rows": 1}), verbose=False)
    return text.getvalue()


def test_a_rank_that_cannot_make_up_its_evaluation_steps_says_so(root):
    with_missing(root, 4, [1])
    assert sum("1 step(s) fewer" in text for text in run_ranks(2, warnings_of_validation, root)) == 1


@pytest.mark.parametrize("role", ["train", "val"])
def test_a_set_with_no_good_row_is_an_error(root, role):
    with_missing(root, 3, range(3))
    data = module(root, val="train", on_error="skip", n_frames_unit="frames")
    with pytest.raises(DataError, match=r"No .*row"):
        list(getattr(data, f"{role}_dataloader")())


@pytest.mark.parametrize(("failures", "recovers"), [(2, True), (3, False)])
def test_a_passing_read_error_is_retried(root, monkeypatch, failures, recovers):
    write_split(root, "train", [0.3])
    expected, real_read, calls = only_batch(module(root).train_dataloader()), os.preadv, []

    def flaky_read(*arguments):
        calls.append(arguments)
        if len(calls) <= failures:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_read(*arguments)

    monkeypatch.setattr(os, "preadv", flaky_read)
    # Reads in C cannot be made to fail. The kernel leaves such a row to the code that is tested here.
    monkeypatch.setattr(WavReader, "read", lambda *_: None)
    loader = module(root, bad_rows={"retries": 2}).train_dataloader()
    if recovers:
        assert_same_batches(loader, [expected])
    else:
        with pytest.raises(DataError, match="Stale file handle, 3 times"):
            list(loader)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(module, filter={"min_seconds": 0.2}),
        functools.partial(module, filter={"ctc_subsampling": 2}),
        functools.partial(AudioDataModule, crop={"seconds": 0.2, "short": "drop"}),
        functools.partial(KaldiChunkDataModule, chunks={"min_frames": 20, "max_frames": 20, "short": "drop"}),
    ],
    ids=["min_seconds", "ctc_subsampling", "crop", "chunks"],
)
def test_a_missing_file_is_bad_and_not_short(root, make):
    rows = write_split(root, "train", [0.3] * 6 + [0.01])
    write_tsv(
        root / "train.tsv", [{"id": row["id"], "audio": row["audio"], "text": "ab", "speaker": "s"} for row in rows]
    )
    (root / "train_0.wav").unlink()
    (root / "train_1.wav").write_bytes(b"not a sound")
    options = {"root": root, "train": "train", "on_error": "skip", "loader": {"num_workers": 0}}
    data = make(**options)
    assert {name for batch in data.train_dataloader() for name in batch.ids} == {f"train{n}" for n in range(2, 6)}
    assert data.skipped["training"] >= 2
    with pytest.raises(DataError, match="max_share"):
        list(make(**options, bad_rows={"always_allowed": 0}).train_dataloader())


def test_a_row_whose_length_cannot_be_parsed_is_bad_and_not_short(root):
    write_split(root, "train", [0.3])
    rows = [{"id": str(length), "audio": "train_0.wav", "text": "a", "duration": length} for length in (0.315, "?", 0)]
    (root / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = module(root, train="m.jsonl", on_error="skip", filter={"min_seconds": 0.2})
    assert only_batch(data.train_dataloader()).skipped == ["?"]
