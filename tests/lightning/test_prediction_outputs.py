"""PredictionWriter's folders and files: stopping and going on, what is refused, and reading them back."""

import json
import os
import shutil
import signal
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from lightning.pytorch import LightningModule

from speech_datamodule import DataError, PredictionWriter, Source, TextDataModule, TextToSpeechDataModule, read_manifest
from speech_datamodule.lightning import internals
from speech_datamodule.loader.predictions import rank_writer, text_file
from tests.support.corpora import module, noise, varied, write_split, write_tsv
from tests.support.extraction import Extractor, audio_to_predict, codes_of, extract, extract_until_killed, logged
from tests.support.jobs import run_python, run_ranks, trainer
from tests.support.pairs import Calling, task_module, write_jsonl

ROWS = 40
IDS = [f"train{index}" for index in range(ROWS)]
OUTPUTS = ["codes", "out.jsonl", "out.tsv"]
SAMPLE = Path(__file__).parents[1] / "samples/pieces-1"


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(ROWS))
    return tmp_path / "corpus"


class Returning(LightningModule):
    def __init__(self, predict):
        super().__init__()
        self.predict_step = lambda batch, batch_idx, dataloader_idx=0: predict(batch)


def content_of(path):
    return pq.read_table(path).sort_by("_row") if path.is_dir() else path.read_bytes()


def fail(root, output, batch=5, log=None, **options):
    with pytest.raises(KeyError, match="the model failed"):
        extract(root, output, Extractor(log, (0, batch, None)), **options)


def test_a_folder_is_plain_parquet_with_each_row_its_audio_and_its_types(root, tmp_path):
    table = content_of(extract(root, tmp_path / "codes"))
    assert table["id"].to_pylist() == IDS
    assert table["audio"].to_pylist() == [str(root / f"train_{index}.wav") for index in range(ROWS)]
    assert table["codes"].to_pylist() == list(map(codes_of, table["audio"].to_pylist()))
    assert table["codes"].type == pa.list_(pa.list_(pa.int16()))
    assert table["end"].to_pylist() == pytest.approx(varied(ROWS)) and set(table["start"].to_pylist()) == {0}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool, torch.float16, torch.float64, torch.bfloat16])
def test_tensors_come_back_in_their_own_type_and_shape(root, tmp_path, dtype):
    def ragged(row):
        return torch.arange(row % 4 * 6).reshape(row % 4, 2, 3).to(dtype)

    def predict(batch):
        rows = batch.rows.tolist()
        whole = batch.rows[:, None].expand(-1, 3).to(dtype)
        return {"ragged": list(map(ragged, rows)), "whole": whole, "some": [ragged(n) if n % 5 else None for n in rows]}

    def load(row, draw):
        return row.number, row.array("ragged"), row.array("whole"), row["some"]

    extract(root, tmp_path / "codes", Returning(predict))
    for train in (Source("train", join="../codes"), str(tmp_path / "codes")):
        items = [item for batch in task_module(root, Calling(load), train=train).train_dataloader() for item in batch]
        assert len(items) == ROWS
        for row, found, whole, some in items:
            assert found.dtype == whole.dtype == (torch.float32 if dtype == torch.bfloat16 else dtype)
            assert (
                found.tolist() == ragged(row).tolist() and whole.tolist() == torch.tensor([row] * 3).to(dtype).tolist()
            )
            assert some == (ragged(row).tolist() if row % 5 else None)


def test_pieces_end_with_one_schema_though_the_first_have_no_values(root, tmp_path, monkeypatch):
    def predict(batch):
        return [
            {"words": [], "n": 1} if row > 9 else {"words": [{"at": 0.5}], "n": 0.5, "k": [row]} for row in batch.rows
        ]

    monkeypatch.setattr(rank_writer, "_PIECE_ROWS", 1)
    folder = extract(root, tmp_path / "codes", Returning(predict))
    assert len({pq.read_schema(path).remove_metadata() for path in folder.glob("*.parquet")}) == 1
    assert content_of(folder)["n"].to_pylist() == [0.5] * 10 + [1] * 30
    assert read_manifest(folder)["k"].to_pylist() == [[row] for row in range(10)] + [None] * 30
    with pytest.raises(DataError, match="another kind of value"):
        extract(root, tmp_path / "more", Returning(lambda batch: batch.ids if 0 in batch.rows else batch.rows))


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_exception_loses_no_batch_and_what_is_left_cannot_be_read(root, tmp_path, name, monkeypatch):
    monkeypatch.setattr(text_file, "_BUCKET_BYTES", 2000)
    output = tmp_path / "stopped" / name
    fail(root, output, log=tmp_path / "log")
    for source in (Source("train", join=output), output):
        with pytest.raises(DataError, match="is unfinished" if name == "codes" else "nothing at|no manifest"):
            read_manifest(source, root=root)
    if name == "codes":
        with pytest.raises(DataError, match="is unfinished"):
            read_manifest(f"{output}/*.parquet")
        with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
            pq.read_table(output)
    extract(root, output, Extractor(tmp_path / "log"), limit=2)
    assert len(logged(tmp_path / "log")) == 21 and not output.is_file()
    extract(root, output, Extractor(tmp_path / "log"))
    assert sorted(logged(tmp_path / "log")) == sorted(IDS)
    monkeypatch.undo()
    assert content_of(output) == content_of(extract(root, tmp_path / name))
    assert [one for one in os.listdir(output.parent) if "written" not in one] == [name]


def test_a_finished_folder_is_not_predicted_again_unless_a_piece_has_gone(root, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_writer, "_PIECE_ROWS", 6)
    whole = content_of(folder := extract(root, tmp_path / "codes"))
    extract(root, folder, Extractor(tmp_path / "log"))
    assert not logged(tmp_path / "log")
    first, second, *_ = sorted(folder.glob("*.parquet"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-20])
    with pytest.raises(DataError, match="is missing, or is not as PredictionWriter wrote it"):
        read_manifest(folder)
    assert content_of(extract(root, folder, Extractor(tmp_path / "log"))) == whole
    assert len(logged(tmp_path / "log")) == 12


def test_two_writers_each_get_the_rows_that_they_lack(root, tmp_path):
    fail(root, tmp_path / "begun")
    fail(root, tmp_path / "further", batch=9)
    writers = [PredictionWriter(name) for name in ("begun", "further")]
    trainer(callbacks=writers).predict(Extractor(tmp_path / "log"), audio_to_predict(root))
    assert len(logged(tmp_path / "log")) == ROWS - 15
    assert content_of(Path("begun")) == content_of(Path("further")) == content_of(extract(root, Path("whole")))


def test_lines_wait_no_longer_than_the_limit(root, tmp_path, monkeypatch):
    """Each batch takes 15 s on this clock."""
    now, counts = [0.0], []

    def predict(batch):
        now[0] += 15
        counts.append(sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("codes/*.parquet")))
        return batch.ids

    monkeypatch.setattr(rank_writer, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    extract(root, tmp_path / "codes", Returning(predict))
    assert counts[:7] == [0, 0, 0, 9, 9, 9, 18]


def test_a_skipped_row_is_tried_again_by_the_next_run(root, tmp_path):
    longest = root / f"train_{np.argsort(varied(ROWS))[-2]}.wav"
    hidden = longest.rename(tmp_path / "hidden.wav")
    fail(root, tmp_path / "codes", log=tmp_path / "log", on_error="skip")
    fail(root, tmp_path / "codes", batch=2, log=tmp_path / "log", on_error="skip")
    hidden.rename(longest)
    extract(root, tmp_path / "codes", Extractor(tmp_path / "log"), on_error="skip")
    assert sorted(logged(tmp_path / "log")) == sorted(IDS) and content_of(tmp_path / "codes")["id"].to_pylist() == IDS


def replace_audio(root):
    soundfile.write(root / "train_7.wav", noise(soundfile.info(root / "train_7.wav").frames, 99), 16000)


def edit_manifest(root):
    (root / "train.tsv").write_text((root / "train.tsv").read_text().replace("train3\t", "other3\t"))


class WithSettings(Extractor):
    def __init__(self):
        super().__init__()
        self.hparams.beam = 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Extractor(scale=2.0)}, "other weights"),
        ({"model": WithSettings()}, r"model\[beam\] was None and is 5"),
        ({"batching": {"max_rows": 4}}, "data.batching.max_rows was 3 and is 4"),
        ({"features": "fbank"}, "data.features"),
        ({"predict": Source("train", where="seconds > 0.3")}, "rows, cells or names"),
        (edit_manifest, "rows, cells or names"),
        (replace_audio, "audio of train has changed"),
    ],
)
@pytest.mark.parametrize("is_finished", [False, True])
def test_another_run_is_never_mixed_in(root, tmp_path, change, message, is_finished):
    folder = tmp_path / "codes"
    extract(root, folder) if is_finished else fail(root, folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(DataError, match=f"predictions of another run: .*{message}"):
        extract(root, folder, **(change(root) or {} if callable(change) else change))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_file_is_made_again_for_other_weights(root, tmp_path):
    fail(root, tmp_path / "out.jsonl")
    extract(root, tmp_path / "out.jsonl", Extractor(scale=0.0))
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [np.any(line["codes"]) for line in lines] == [False] * ROWS


def test_a_folder_with_other_files_or_pieces_is_refused(root, tmp_path):
    with pytest.raises(DataError, match="which PredictionWriter did not write"):
        extract(root, root)
    fail(root, tmp_path / "codes")
    (piece,) = extract(root, tmp_path / "other", Extractor(scale=2.0)).glob("*.parquet")
    shutil.copy(piece, tmp_path / "codes")
    with pytest.raises(DataError, match=piece.name):
        extract(root, tmp_path / "codes")


def test_a_rank_that_outlives_its_run_adds_no_row_twice(root, tmp_path):
    whole = content_of(extract(root, tmp_path / "whole"))
    folder = tmp_path / "codes"
    fail(root, folder)
    (piece,) = folder.glob("*.parquet")
    shutil.copy(piece, str(piece).replace("-0-0", "-1-0"))

    def overtaken(batch):
        if not (folder / "_pieces.json").exists():
            extract(root, folder)
        return Extractor().predict_step(batch, 0)

    model = Extractor()
    model.predict_step = lambda batch, batch_idx: overtaken(batch)
    with pytest.raises(DataError, match="Another run has taken over"):
        extract(root, folder, model)
    assert content_of(folder) == whole


@pytest.mark.parametrize("stop", [(1, 2, None), (0, 2, signal.SIGTERM)], ids=["exception", "SIGTERM"])
def test_when_one_rank_stops_all_save_their_batches(root, tmp_path, stop):
    results = run_ranks(2, extract_until_killed, root, tmp_path / "codes", tmp_path / "log", stop, may_fail=True)
    assert isinstance(results[stop[0]], SystemExit if stop[2] else KeyError)
    assert isinstance(results[1 - stop[0]], SystemExit if stop[2] else DataError)
    assert stop[2] or "failed with KeyError: 'the model failed'" in str(results[0])
    assert 0 < len(logged(tmp_path / "log")) < ROWS
    extract(root, tmp_path / "codes", Extractor(tmp_path / "log"))
    assert sorted(logged(tmp_path / "log")) == sorted(IDS)
    assert content_of(tmp_path / "codes") == content_of(extract(root, tmp_path / "whole"))


@pytest.mark.long
@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("world_sizes", [(1, 1, 1, 1, 1, 1), (2, 2, 2, 2, 2, 2), (1, 2, 1, 3, 2, 1)])
def test_extraction_that_is_killed_five_times_equals_an_unbroken_one(tmp_path, name, world_sizes):
    write_split(root := tmp_path / "corpus", "train", varied(700))
    output = tmp_path / "killed" / name
    # Another rank may finish its whole share before it sees the stop.
    stops = [(0, 3, signal.SIGKILL), (0, 2, signal.SIGKILL), (0, 2, signal.SIGTERM), (0, 1, signal.SIGKILL)]
    for world_size, stop in zip(world_sizes, [*stops, (0, 0, signal.SIGKILL), None], strict=True):
        assert not output.is_file() and not (output / "_pieces.json").exists()
        run_ranks(world_size, extract_until_killed, root, output, tmp_path / "log", stop, may_fail=bool(stop))
    assert content_of(output) == content_of(extract(root, tmp_path / name))
    assert max(Counter(logged(tmp_path / "log")).values()) <= 3 and len(logged(tmp_path / "log")) <= 700 + 4 * 3


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_processes_stop_together_and_go_on(root, tmp_path, strategy):
    """Lightning kills the first rank when another has failed, so it must have saved by then."""
    program = f"""
        import pathlib, sys, time
        from speech_datamodule import PredictionWriter
        from tests.support.extraction import Extractor, audio_to_predict
        from tests.support.jobs import trainer

        class Slow(Extractor):
            def predict_step(self, batch, batch_idx):
                begun = pathlib.Path("begun")
                if self.stop and self.global_rank == 0:
                    begun.touch()
                    time.sleep(2)
                while not begun.exists():
                    time.sleep(0.01)
                return super().predict_step(batch, batch_idx)

        if __name__ == "__main__":
            runner = trainer(devices=2, strategy="{strategy}", callbacks=[PredictionWriter("codes")])
            data = audio_to_predict("corpus", loader={{"num_workers": 1}})
            runner.predict(Slow("log", (1, 3, None) if sys.argv[1:] else None), data, return_predictions=False)
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    assert "the model failed" in run_python("program.py", "fail").stderr
    assert 9 < len(logged("log")) < ROWS
    result = run_python("program.py")
    assert result.returncode == 0, result.stderr
    assert sorted(logged("log")) == sorted(IDS)
    assert content_of(tmp_path / "codes") == content_of(extract(root, tmp_path / "whole"))


def extract_apart(root, name):
    folder = root.parent / f"node{os.environ['RANK']}"
    extract(root, folder / name)


def test_ranks_with_no_shared_disk_can_write_a_file_but_not_a_folder(root, tmp_path):
    run_ranks(2, extract_apart, root, "out.jsonl")
    assert content_of(tmp_path / "node0/out.jsonl") == content_of(extract(root, tmp_path / "out.jsonl"))
    for error in run_ranks(2, extract_apart, root, "codes", may_fail=True):
        assert "Rank 1 cannot see" in str(error)


class Together(Extractor):
    def predict_step(self, batch, batch_idx):
        torch.distributed.barrier()
        return super().predict_step(batch, batch_idx)


def extract_sharded(root, output):
    from speech_datamodule.lightning import tracker

    tracker.shards_model = internals.shards_model = lambda trainer: True
    extract(root, output, Together())


@pytest.mark.long
def test_a_model_that_needs_every_rank_at_each_step_writes_no_row_twice(root, tmp_path):
    run_ranks(3, extract_sharded, root, tmp_path / "codes")
    assert content_of(tmp_path / "codes") == content_of(extract(root, tmp_path / "whole"))


def waves_of(root, source):
    task = Calling(lambda row, draw: (row.id, row.audio().tolist()))
    return dict(item for batch in task_module(root, task, train=source).train_dataloader() for item in batch)


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_gives_the_very_audio_that_was_predicted(root, tmp_path, name):
    """The lengths in train.tsv are rounded down, and the other rows are spans, channels or sped up."""
    soundfile.write(root / "two.wav", np.column_stack([noise(32_000, 1), noise(32_000, 2)]), 16000)
    write_jsonl(root / "spans.jsonl", [{"id": "train0", "audio": "two.wav", "start": 0.5, "end": 1.25}])
    write_tsv(root / "counted.csv", [{"ID": "c", "duration": 0.5, "wav": "two.wav", "start": 4000, "stop": 12_000}])
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "train_0.wav"}]}
    recording |= {"sampling_rate": 16000, "num_samples": 3127, "duration": 3127 / 16000}
    recording["transforms"] = [{"name": "Speed", "kwargs": {"factor": 1.1}}]
    cut = {"id": "fast", "start": 0.05, "duration": 0.1, "channel": 0, "supervisions": [], "type": "MonoCut"}
    write_jsonl(root / "cuts.jsonl", [cut | {"recording": recording}])
    sources = ["train", Source("spans.jsonl", constants={"channel": 1}), "counted.csv", "cuts.jsonl"]
    output = extract(root, tmp_path / name, Returning(lambda batch: batch.ids), predict=sources)
    expected = {}
    for source in sources:
        expected |= {f"{getattr(source, 'path', source)}/{key}": wave for key, wave in waves_of(root, source).items()}
    assert waves_of(root, str(output)) == expected and len(expected) == ROWS + 3


@pytest.mark.parametrize("name", OUTPUTS)
def test_labelled_windows_are_trained_on_at_once(root, tmp_path, name):
    samples = noise(80_000)
    soundfile.write(root / "talk.wav", samples, 16000)
    data = module(root, predict="talk.wav", windows={"seconds": 2, "overlap_seconds": 0.5})
    model = Returning(lambda batch: [f"at {start:g}" for start in batch.start_seconds])
    trainer(callbacks=[PredictionWriter(tmp_path / name)]).predict(model, data)
    data = module(root, train=str(tmp_path / name), features="waveform", normalize=None)
    found = {}
    for batch in data.train_dataloader():
        for row_id, text, wave, length in zip(batch.ids, batch.texts, batch.inputs, batch.input_lengths, strict=True):
            found[row_id, text] = (wave[:length] * 32768).tolist()
    spans = {0: samples[:32_000], 1.5: samples[24_000:56_000], 3: samples[48_000:]}
    assert found == {(f"talk.wav@{start}", f"at {start}"): wave.tolist() for start, wave in spans.items()}
    with pytest.raises(DataError, match=r"'talk\.wav' is repeated.*windows of longer rows"):
        read_manifest(Source("talk.wav", join=tmp_path / name), root=root)


@pytest.mark.parametrize("features", ["waveform", "fbank"])
def test_a_crop_has_its_own_span(root, features):
    data = audio_to_predict(root, crop={"seconds": 0.3, "evaluation": "windows"}, features=features)
    model = Returning(lambda batch: {"first": batch.starts, "count": batch.sample_lengths})
    trainer(callbacks=[PredictionWriter("codes")]).predict(model, data)
    waves = waves_of(root, str(Path("codes").absolute()))
    for line in read_manifest("codes").to_pylist():
        assert waves[line["id"]] == soundfile.read(line["audio"], line["count"], line["first"])[0].tolist()
    assert len(waves) > ROWS


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_result_changes_how_the_lines_are_read(root, tmp_path, name):
    results = {"wav": "b.wav", "audio_filepath": "b.wav", "channel": 1, "duration": 9, "text": 'a "b"\tc\nd'}

    def predict(batch):
        units = [torch.arange(row, dtype=torch.int16) if row < 5 else torch.tensor([]) for row in batch.rows.tolist()]
        return {key: [value] * len(batch) for key, value in results.items()} | {"units": units}

    output = extract(root, tmp_path / name, Returning(predict))
    assert waves_of(root, str(output)) == waves_of(root, "train")
    join = {"path": output, "columns": ["text", "units"], "replace": True}
    for source in (Source(output, where="len(units) == 3"), Source("train", join=join, where="len(units) == 3")):
        task = Calling(lambda row, draw: (row.id, row["text"], row.array("units")))
        ((row_id, text, units),) = task_module(root, task, train=source).batch_at()
        assert (row_id, text, units.tolist(), units.is_floating_point()) == (
            "train3",
            results["text"],
            [0, 1, 2],
            False,
        )


def test_rows_with_no_audio_have_lines_with_none(root):
    Path("lines.txt").write_text("red\n")
    for name in ("a.en", "a.fr"):
        Path(name).write_text("red\n")
    options = {"loader": {"num_workers": 0}}
    spoken = TextToSpeechDataModule(root=root, train="train", predict=Path("lines.txt").absolute(), **options)
    translated = TextDataModule(train="a", predict="a", pairs=["en-fr"], tokenizer={"model_type": "char"}, **options)
    for data in (spoken, translated):
        trainer(callbacks=[PredictionWriter("out.jsonl")]).predict(Returning(lambda batch: ["x"]), data)
        line = json.loads(Path("out.jsonl").read_text())
        assert line == {"id": next(iter(data.predict_dataloader())).ids[0], "prediction": "x"}


def test_a_folder_by_url(root, tmp_path):
    url = f"file://{tmp_path}/remote"
    for name in OUTPUTS:
        fail(root, f"{url}/{name}")
        extract(root, f"{url}/{name}")
        assert content_of(tmp_path / "remote" / name) == content_of(extract(root, tmp_path / name))
        joined = [read_manifest(Source("train", join=f"{where}/{name}"), root=root) for where in (url, tmp_path)]
        assert joined[0] == joined[1] and read_manifest(f"{url}/{name}")["id"].to_pylist() == IDS
    (tmp_path / "remote/out.tsv").write_text("my own")
    with pytest.raises(DataError, match=f"{url}/out.tsv would be overwritten"):
        extract(root, f"{url}/out.tsv")


def test_the_first_format_of_pieces_opens():
    table = read_manifest(SAMPLE)
    assert table.select(["id", "audio", "start", "duration", "score", "codes"]).to_pylist() == [
        {"id": "a", "audio": "/corpus/a.wav", "start": None, "duration": 1.5, "score": 0.25, "codes": [[1, 2], [3, 4]]},
        {"id": "b", "audio": "/corpus/b.wav", "start": 2.0, "duration": 0.5, "score": 0.5, "codes": [[5, 6]]},
    ]
