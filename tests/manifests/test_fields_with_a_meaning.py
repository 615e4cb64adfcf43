"""A field that changes which samples, rows or text are meant is honoured, or else named in a warning."""

import json

import numpy as np
import pyarrow as pa
import pytest
import soundfile

from speech_datamodule import AudioDataModule, DataError, Source, read_manifest
from tests.corpora import assert_same_batches, module, only_batch
from tests.jobs import fit
from tests.kaldi_data import numbered, write_folder
from tests.manifests.test_more_layouts import Row, assert_rows, served, sound, write
from tests.resuming import SaveAt


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def call(root):
    """Two seconds in two channels."""
    return sound(root / "call.wav", 0, 32000, channels=2)


def heard(root, name, **options):
    (row,) = served(root, name, **options)
    return row.samples.tolist()


def table(root, name, **cells):
    """One row, as CSV or as a line of JSON."""
    row = ",".join("" if cell is None else str(cell) for cell in cells.values())
    lines = [",".join(cells), row] if name.endswith(".csv") else [cells]
    return write(root / name, *lines).name


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize(("side", "channel"), [(0, 0), (1, 1), ("1", 1), (1.0, 1), ("A", 0), ("B", 1)])
def test_a_mapped_channel_is_served_alone(root, call, name, side, channel):
    table(root, name, audio="call.wav", text="a", side=side)
    assert heard(root, name, manifest={"columns": {"channel": "side"}}) == call[:, channel].tolist()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize(("side", "message"), [(2, "id 'u'.* channel"), ("left", r"line \d: .* is 'left'")])
def test_a_channel_that_the_file_lacks_is_refused(root, call, name, side, message):
    table(root, name, id="u", audio="call.wav", text="a", side=side)
    with pytest.raises(DataError, match=message):
        served(root, name, manifest={"columns": {"channel": "side"}})


@pytest.mark.parametrize("name", ["m.csv", "m.json"])
@pytest.mark.parametrize(
    ("cells", "first", "last"),
    [
        ({"duration": 0.5, "start": 8000, "stop": 16000}, 8000, 16000),
        ({"duration": 0.5, "start": 8000.0, "stop": 16000.0}, 8000, 16000),
        # The duration is the whole file's.
        ({"duration": 2.0, "start": 8000, "stop": 16000}, 8000, 16000),
        ({"duration": 2.0, "start": 0.5, "end": 1.0}, 8000, 16000),
        ({"duration": 0.5, "start": 1, "end": 1.5}, 16000, 24000),
        ({"duration": 0.5, "start": 0.25}, 4000, 12000),
        ({"duration": 0.5, "start": 1.0}, 16000, 24000),
        # With no stop, SpeechBrain reads to the end of the file.
        ({"duration": 0.5, "start": 16000}, 16000, None),
    ],
)
def test_speechbrain_counts_samples_or_seconds_and_names_a_channel(root, call, name, cells, first, last):
    fields = {"wav": "call.wav", "channel": 1, "wrd": "a", **cells}
    write(root / name, json.dumps({"u": fields}, indent=2)) if "json" in name else table(root, name, ID="u", **fields)
    assert heard(root, name) == call[first:last, 1].tolist()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize("cells", [{}, {"start": None}, {"start": 0, "duration": 0.5}, {"duration": None}])
def test_an_end_always_counts(root, call, name, cells):
    table(root, name, audio="call.wav", text="a", end=0.5, **cells)
    assert heard(root, name) == call[:8000].mean(axis=1).tolist()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_a_duration_that_contradicts_the_end_is_refused(root, call, name):
    table(root, name, audio="call.wav", text="a", start=0, end=0.5, duration=2)
    with pytest.raises(DataError, match=r"line \d: its duration is not the time from its start to its end"):
        served(root, name)


def test_a_start_that_may_be_samples_or_seconds_is_warned_of(root, call, caplog):
    name = table(root, "m.csv", ID="u", duration=0.5, wav="call.wav", start=1, channel=0, wrd="a")
    assert heard(root, name) == call[1:, 0].tolist() and "+data.manifest.columns.start=start" in caplog.text
    assert heard(root, name, manifest={"columns": {"start": "start"}}) == call[16000:24000, 0].tolist()


@pytest.mark.parametrize("variable", ["$data_root/", "{data_root}/", "$data_folder/", "{corpus}/", "${ROOT}/"])
def test_a_path_variable_is_the_root(root, call, variable):
    table(root, "save/m.csv", ID="u", duration=2.0, wav=f"{variable}call.wav", spk_id="s", wrd="a")
    assert_rows(served(root, "save/m.csv"), [Row("u", call.mean(axis=1), "a", "s")])


def test_nemos_skip_mark_leaves_a_row_out_of_the_batches_and_the_tokenizer(root, call, caplog):
    marks = {"a": False, "b": True, "c": "", "d": "too noisy", "e": 0, "f": 1}
    records = ({"audio_filepath": "call.wav", "duration": 2, "text": text, "_skipme": marks[text]} for text in marks)
    write(root / "m.json", *records)
    assert [row.text for row in served(root, "m.json")] == ["a", "c", "e"] and "3 row(s) with _skipme" in caplog.text
    write(root / "kept.json", *({"audio_filepath": "call.wav", "duration": 2, "text": text} for text in "ace"))
    assert module(root, train="m.json").vocab_size == module(root, train="kept.json").vocab_size


def labelled(root, *labels):
    records = [{"audio_filepath": "call.wav", "duration": 2, "text": "a"}] * 4
    write(root / "m.json", *(record | {"label": labels[n]} if labels else record for n, record in enumerate(records)))


def test_nemos_label_names_a_class_and_stays_a_number_in_extras(root, call):
    labelled(root, 3, 7, 3, 7)
    (batch,) = module(root, train="m.json", val="m.json", extras=["label"]).val_dataloader()
    assert [batch.extras["label"][place] for place in batch.rows.argsort()] == [3, 7, 3, 7]
    assert sorted(row.id for row in served(root, Source("m.json", where="label == 3"))) == ["call", "call#3"]
    data = AudioDataModule(root=root, train="m.json", cache_dir=root / "cache", label="label")
    assert data.labels == {"3": 0, "7": 1}


def test_a_label_that_is_not_served_may_be_added_before_a_resume(root, call, tmp_path):
    labelled(root)
    saver, options = SaveAt(tmp_path), {"train": "m.json", "batching": {"max_rows": 1}}
    unbroken = fit(module(root, **options), max_epochs=1, callbacks=[saver])
    labelled(root, 3, 7, 3, 7)
    resumed = fit(module(root, **options), next(iter(saver.saved)), max_epochs=1)
    assert_same_batches(resumed.batches(), unbroken.batches()[1:])


def kaldi(root, segment=None):
    write(root / "dev/wav.scp", f"{'r' if segment else 'u'} call.wav")
    write(root / "dev/text", "u a")
    if segment:
        write(root / "dev/segments", f"u r {segment}")
    return "dev"


@pytest.mark.parametrize(
    ("segment", "first", "last", "channel"),
    [
        (None, 0, None, 0),
        ("0.5 1", 8000, 16000, 0),
        ("0.5 1 1", 8000, 16000, 1),
        ("1.5 -1", 24000, None, 0),
        ("1.5 2.3", 24000, None, 0),
        ("1.7 2.5 1", 27200, None, 1),
    ],
)
def test_kaldi_takes_one_channel_and_trims_a_small_overshoot(root, call, segment, first, last, channel):
    assert heard(root, kaldi(root, segment)) == call[first:last, channel].tolist()


@pytest.mark.parametrize("segment", ["1.5 2.51", "0 3", "2.1 2.4"])
def test_kaldi_refuses_a_segment_that_lies_further_outside_its_file(root, call, segment):
    with pytest.raises(DataError, match=r"id 'u': call\.wav"):
        served(root, kaldi(root, segment))


@pytest.mark.parametrize(
    ("files", "rows_in_a_batch"),
    [({}, 4), ({"frame_shift": "0.02"}, 2), ({"utt2dur": "KEY 4.0", "utt2num_frames": "KEY 100"}, 1)],
)
def test_kaldis_frame_shift_decides_how_many_seconds_a_row_is(root, caplog, files, rows_in_a_batch):
    keys = [f"s-{n}" for n in range(4)]
    write_folder(root / "train", {key: numbered(100) for key in keys})
    for name, line in {"text": "KEY a", **files}.items():
        write(root / "train" / name, *dict.fromkeys(line.replace("KEY", key) for key in keys))
    batches = list(module(root, batching={"max_seconds": 4.5}, normalize="none").train_dataloader())
    assert {len(batch) for batch in batches} == {rows_in_a_batch} and ("frame_shift_ms" in caplog.text) == bool(files)
    np.testing.assert_array_equal(batches[0].inputs[0, :100], numbered(100))


@pytest.mark.parametrize("options", [{"filter": {"ctc_subsampling": 4}}, {"batching": {"pad_to_seconds": 3}}])
def test_an_option_that_counts_frames_needs_the_stored_frame_shift(root, options):
    write_folder(root / "train", {"s-1": numbered(100)})
    write(root / "train/text", "s-1 a")
    write(root / "train/frame_shift", "0.02")
    with pytest.raises(DataError, match=r"would count its frames wrongly.*frame_shift_ms=20"):
        module(root, **options).train_dataloader()
    batch = only_batch(module(root, features={"frame_shift_ms": 20}, **options).train_dataloader())
    assert batch.inputs.shape[1] == (150 if "batching" in options else 100)


@pytest.mark.parametrize("route", ["as it is", "without metadata", "joined"])
def test_an_exported_table_keeps_kaldis_channel(root, route):
    root.mkdir(exist_ok=True)
    soundfile.write(root / "two.wav", np.tile(np.int16([1000, 3000]), (1600, 1)), 16000)
    write(root / "kaldi/wav.scp", "a two.wav")
    table = read_manifest("kaldi", root=root)
    if route == "without metadata":
        table = table.replace_schema_metadata()
    if route == "joined":
        table = pa.concat_tables(
            [table, pa.table({"id": ["b"], "audio": ["two.wav"]}, table.select([0, 1]).schema)],
            promote_options="default",
        )
    batch = only_batch(AudioDataModule(root=root, val=table, loader={"num_workers": 0}).val_dataloader())
    levels = dict(zip(batch.ids, (batch.inputs[:, 0] * 32768).tolist(), strict=True))
    assert levels == ({"a": 1000, "b": 2000} if route == "joined" else {"a": 1000})


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ({"audio": "call.wav", "channel": 1}, "'channel', which is not used, so you get the mean"),
        ({"audio": "call.wav", "start_time": 0.5}, "+data.manifest.columns.start=start_time"),
        ({"audio_filepath": "call.wav", "channel_selector": 1}, "+data.manifest.columns.channel=channel_selector"),
        ({"audio_filepath": "call.wav", "text_filepath": "a.txt"}, "'text_filepath'"),
        ({"audio_filepath": "call.wav", "answer": "b"}, "+data.manifest.columns.text=answer"),
        ({"file_name": "call.wav", "start": 0.5}, "+data.manifest.columns.start=start"),
        ({"audio": "call.wav", "start_sec": 0.5}, "+data.manifest.columns.start=start_sec"),
        ({"audio": "call.wav", "start_ms": 500}, "'start_ms', which is not used, so you get whole files"),
        ({"audio": "call.wav", "vad": [[0, 1]]}, "'vad'"),
        # These say nothing about the samples.
        ({"audio": "call.wav", "channel": "BBC One"}, None),
        ({"audio": "call.wav", "offset": 0}, None),
    ],
)
def test_a_field_that_is_not_used_is_named_even_when_the_table_is_cached(root, call, caplog, cells, warning):
    table(root, "m.jsonl", text="a", **cells)
    for _ in range(2):
        caplog.clear()
        assert heard(root, "m.jsonl") == call.mean(axis=1).tolist()
        warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
        assert [warning in message for message in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize(
    ("cells", "ours", "field"),
    [
        ({"audio": "call.wav", "end_time": 1.5}, "end", "end_time"),
        ({"file_name": "call.wav", "end": 1.5}, "end", "end"),
        ({"file_name": "call.wav", "duration": 1.0}, "duration", "duration"),
    ],
)
def test_a_start_that_is_mapped_without_its_end_is_warned_of(root, call, caplog, name, cells, ours, field):
    table(root, name, text="a", start_time=0.5, **cells)
    columns, mean = {"start": "start_time"}, call.mean(axis=1).tolist()
    assert heard(root, name, manifest={"columns": columns}) == mean[8000:]
    assert f"+data.manifest.columns.{ours}={field}." in caplog.text
    caplog.clear()
    assert heard(root, name, manifest={"columns": columns | {ours: field}}) == mean[8000:24000]
    assert "not used" not in caplog.text


def test_wenets_list_is_not_taken_for_speechbrains(root, call):
    fields = {"wav": "call.wav", "start": 1, "end": 2}
    wenet = table(root, "wenet.json", key="k", txt="a", **fields)
    assert_rows(served(root, wenet), [Row("k", call[16000:, 0], "a")])
    speechbrain = write(root / "speechbrain.json", {"u": fields | {"words": "b"}}).name
    assert_rows(served(root, speechbrain), [Row("u", call[16000:].mean(axis=1), "b")])


@pytest.mark.parametrize("count", ["87", "87.0", "87.00", "8.7E+01", "8.7e1", " 87 ", "87,0"])
def test_a_whole_number_may_be_written_as_a_spreadsheet_does(root, count):
    write_folder(root / "train", {"s-0": numbered(87)})
    write(root / "m.tsv", "id\taudio\tn_frames\ttgt_text", f"u\ttrain/feats.ark:4\t{count}\ta")
    write(root / "train/utt2num_frames", f"s-0 {count}")
    write(root / "train/text", "s-0 a")
    for name in ("m.tsv", "train"):
        assert [batch.input_lengths.tolist() for batch in module(root, train=name).train_dataloader()] == [[87]]


@pytest.mark.parametrize("count", ["87.5", "8.75E+01", "1.000", "1,000", "-87", "8.7E+99", "many"])
def test_another_number_or_a_doubtful_one_is_refused_by_its_line(root, count):
    write(root / "m.tsv", "id\taudio\tn_frames\ttgt_text", "u\ta.wav\t87\ta", f"v\ta.wav\t{count}\ta")
    with pytest.raises(DataError, match=r"m\.tsv, line 3: n_frames is .* whole number"):
        served(root, "m.tsv")
