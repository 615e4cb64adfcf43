"""A field that changes which samples, rows or text are meant is honoured, or else the manifest is refused."""

import json
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
from hydra.core.override_parser.overrides_parser import OverridesParser

from speech_datamodule import AudioDataModule, DataError, Source, TextToSpeechDataModule, read_manifest
from tests.formats.test_more_layouts import Row, assert_rows, served, sound, write
from tests.formats.test_unknown_manifests import write_records
from tests.support.corpora import assert_same_batches, module, only_batch
from tests.support.jobs import fit
from tests.support.kaldi_data import numbered, write_folder
from tests.support.resuming import SaveAt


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


def refusal(root, name, **options):
    with pytest.raises(DataError) as error:
        served(root, name, **options)
    return str(error.value)


def pasted(advice):
    """The manifest's options that the overrides in one line of an error give."""
    typed = re.findall(r"'[^' ]*data\.manifest\.[^']*'|\+data\.manifest\.[^ ]*\w", advice)
    parsed = OverridesParser.create().parse_overrides(shlex.split(" ".join(typed)))
    values = {override.key_or_group.rpartition(".")[2]: override.value() for override in parsed}
    return {"ignore": values.pop("ignore", []), "columns": values}


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_a_start_that_may_be_samples_or_seconds_is_refused(root, call, name):
    table(root, name, ID="u", duration=0.5, wav="call.wav", start=1, channel=0, wrd="a")
    for_seconds = refusal(root, name).partition("For samples")[0]
    assert heard(root, name, manifest=pasted(for_seconds)) == call[16000:24000, 0].tolist()


def test_a_start_inside_speechbrains_wav_counts_samples(root, call):
    write(root / "m.json", {"u": {"wav": {"file": "call.wav", "start": 5}, "channel": 0, "wrd": "a"}})
    assert heard(root, "m.json") == call[5:, 0].tolist()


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


def test_a_table_that_an_earlier_release_exported_keeps_its_channel_and_overshoot(root, call):
    # As 36481c7 wrote it for a Kaldi folder with segments.
    saved = (
        '{"headers": {}, "digests": {}, "repeated_ids": null, "notes": [], "ids": "given", "audio_folders": [], '
        '"first_command": null, "is_pack": false, "is_plain_audio": false, "is_text_only": false, "channel": 0, '
        '"overshoot_seconds": 0.5, "truncates_times": false, "counts_frames": true, "frame_seconds": null, '
        '"are_labels_speakers": false, "label_file": null, "has_numbered_labels": false, "synthesis_stage": null, '
        '"largest_token": 0}'
    )
    cells = {"id": ["u"], "audio": [str(root / "call.wav")], "text": ["a"], "start": [1.5], "duration": [0.9]}
    assert heard(root, pa.table(cells, metadata={"speech_datamodule": saved})) == call[24000:, 0].tolist()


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


def records(root, name, *rows):
    write_records(root / name, list(rows))
    return name


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.parquet", "arrow"])
@pytest.mark.parametrize(
    ("cells", "first", "last", "channel"),
    [
        ({"channel_index": 1}, 0, None, 1),
        ({"Channel ID": "A"}, 0, None, 0),
        ({"start_time": 0.5}, 8000, None, None),
        ({"end_time": 0.5}, 0, 8000, None),
        ({"startTime": 0, "endTime": 0.5}, 0, 8000, None),
        ({"Start (s)": 0.5, "End (s)": 1}, 8000, 16000, None),
        ({"onset": 0.5, "offset": 1}, 8000, 16000, None),
        ({"seg_begin": 0.5, "dur": 1, "chan": 1}, 8000, 24000, 1),
        ({"start": 0.5, "stop": 1}, 8000, 16000, None),
        # The duration is the whole file's.
        ({"duration": 2, "begin_time": 0.5, "end_time": 1}, 8000, 16000, None),
    ],
)
def test_unused_times_and_channels_are_refused_with_overrides_that_work(root, call, name, cells, first, last, channel):
    row = {"audio": "call.wav", "text": "a", **cells}
    source = pa.Table.from_pylist([row]) if name == "arrow" else records(root, name, row)
    to_use, to_ignore = refusal(root, source).split("\n")
    samples = call.mean(axis=1) if channel is None else call[:, channel]
    assert heard(root, source, manifest=pasted(to_use)) == samples[first:last].tolist()
    assert heard(root, source, manifest=pasted(to_ignore)) == call.mean(axis=1)[8000 * ("start" in cells) :].tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"audio_filepath": "call.wav", "channel_selector": 1}, "columns.channel=channel_selector"),
        ({"audio_filepath": "call.wav", "start": 0.5, "end": 1}, "columns.start=start"),
        ({"audio": "call.wav", "channel": 1}, "columns.channel=channel"),
        ({"file_name": "call.wav", "start": 0.5}, "columns.start=start"),
        ({"audio_filepath": "call.wav", "token_labels": [3]}, "'token_labels' cannot be applied"),
        ({"audio": "call.wav", "vad": [[0, 1]]}, "'vad' cannot be applied"),
        ({"audio": "call.wav", "start_ms": 1}, "since times must be in seconds"),
        ({"audio": "call.wav", "start_time": 500, "end_time": 900}, "since its file is only 2 s long"),
        ({"audio": "call.wav", "start_time": "00:00:01"}, "since start is '00:00:01'"),
        ({"audio": "call.wav", "channel": 2}, "since its file has 2 channel"),
        ({"audio": "call.wav", "channel": "left"}, "since channel is 'left'"),
    ],
)
def test_an_override_is_offered_only_if_it_reads_the_row(root, call, cells, message):
    table(root, "m.jsonl", text="a", **cells)
    said = refusal(root, "m.jsonl")
    assert message in said and ("+data.manifest.columns" in said) == ("columns" in message)
    assert heard(root, "m.jsonl", manifest=pasted(said.splitlines()[-1])) == call.mean(axis=1).tolist()


@pytest.mark.parametrize(
    "cells",
    [
        {"channel": "BBC One"},
        {"offset": 0},
        {"start_time": "2020-01-02 10:30"},
        {"from": "Ann", "to": "Bo"},
        {"vad": []},
        # The clip was cut from a longer recording.
        {"begin_time": 61.5, "end_time": 63.5},
    ],
)
def test_a_field_that_cannot_change_the_audio_is_only_a_column(root, call, cells):
    table(root, "m.jsonl", audio="call.wav", text="a", **cells)
    assert heard(root, "m.jsonl") == call.mean(axis=1).tolist()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_spans_of_one_file_are_noticed_under_any_name(root, call, name):
    def lengths(spans, **options):
        rows = [{"audio": "call.wav", "text": "a", "fin": end, "debut": start} for start, end in spans]
        lines = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
        write(root / name, *(lines if name.endswith(".csv") else rows))
        return sorted(len(row.samples) for row in served(root, name, **options))

    with pytest.raises(DataError, match="'debut', 'fin' may choose a part") as caught:
        lengths([(0, 0.5), (1, 2)])
    assert lengths([(0, 0.5), (1, 2)], manifest=pasted(str(caught.value).splitlines()[0])) == [8000, 16000]
    # Numbers that overlap or run past the file, such as scores and ids, are not spans.
    assert lengths([(0.1, 0.9), (0.2, 0.8)]) == lengths([(1, 2), (3, 4)]) == [32000, 32000]


@pytest.mark.parametrize(
    ("cell", "name"), [({"source": {"path": "call.wav", "n": 1}}, "source.path"), ({"clips": ["call.wav"]}, "clips.0")]
)
def test_the_override_for_a_nested_path_in_parquet_reads_it(root, call, cell, name):
    pyarrow.parquet.write_table(pa.Table.from_pylist([cell | {"text": "a"}]), root / "m.parquet")
    said = refusal(root, "m.parquet")
    assert f"columns.audio={name}" in said
    assert heard(root, "m.parquet", manifest=pasted(said.splitlines()[0])) == call.mean(axis=1).tolist()


@pytest.mark.parametrize(
    ("cells", "first", "last", "channel"),
    [({"channel": 1}, 0, None, 1), ({"start": 0.5, "end": 1}, 8000, 16000, None)],
)
def test_embedded_audio_is_a_clip_unless_its_fields_choose_a_part(root, call, cells, first, last, channel):
    row = {"audio": {"bytes": (root / "call.wav").read_bytes(), "path": None}, "text": "a"}
    to_use = refusal(root, records(root, "m.parquet", row | cells)).splitlines()[0]
    samples = call.mean(axis=1) if channel is None else call[:, channel]
    assert heard(root, "m.parquet", manifest=pasted(to_use)) == samples[first:last].tolist()
    clip = records(root, "clip.parquet", row | {"start": 61500, "end": 63500})
    assert heard(root, clip) == call.mean(axis=1).tolist()


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_an_end_may_be_mapped_alone_and_a_standard_column_may_be_ignored(root, call, name):
    table(root, name, file_name="call.wav", text="a", until=0.5)
    assert heard(root, name, manifest={"columns": {"end": "until"}}) == call[:8000].mean(axis=1).tolist()
    table(root, name, audio="call.wav", text="a", start=0.5, end=1)
    assert heard(root, name) == call[8000:16000].mean(axis=1).tolist()
    assert heard(root, name, manifest={"ignore": ["start", "end"]}) == call.mean(axis=1).tolist()


def test_a_run_that_has_trained_with_an_unused_field_resumes_but_no_new_one_starts(root, tmp_path):
    for name, seeds in {"train": range(3), "val": [3]}.items():
        for seed in seeds:
            sound(root / f"{seed}.wav", seed)
        records(root, f"{name}.csv", *({"audio": f"{seed}.wav", "text": "a", "end_time": 0.1} for seed in seeds))
    saver, options = SaveAt(tmp_path), {"train": "train.csv", "val": "val.csv", "batching": {"max_rows": 1}}
    # Ignoring the field gives the batches that a release did.
    unbroken = fit(module(root, **options, manifest={"ignore": ["end_time"]}), max_epochs=1, callbacks=[saver])
    resumed = fit(module(root, **options), next(iter(saver.saved)), max_epochs=1)
    assert_same_batches(resumed.batches(), unbroken.batches()[1:])
    with pytest.raises(DataError, match="'end_time' may choose a part"):
        fit(module(root, **options), max_epochs=1)


def texts(root, name, **options):
    return [row.text for row in served(root, name, **options)]


@pytest.mark.parametrize(
    ("name", "audio", "other"),
    [
        *((name, "audio", "normalized_text") for name in ("m.csv", "m.jsonl", "m.parquet")),
        ("m.csv", "file_name", "transcription"),
        ("m.txt", "audio", "normalized_text"),
        ("m.jsonl", "audio_filepath", "answer"),
    ],
)
def test_the_user_chooses_between_two_texts(root, call, name, audio, other):
    same = {"id": "u", audio: "call.wav", "text": "a", other: "a"}
    assert texts(root, records(root, name, same)) == ["a"]
    records(root, name, same, same | {"id": "v", "text": "b 1", other: "b one"})
    choices = refusal(root, name).split(" or ")
    assert [texts(root, name, manifest=pasted(choice))[1] for choice in choices] == ["b 1", "b one"]
    assert len(AudioDataModule(root=root, train=name, cache_dir=root / "cache").batch_at()) == 2


def test_a_list_with_bars_and_speechbrains_table_may_have_two_texts_too(root, call):
    write(root / "metadata.csv", "id|text|normalized_text", "call|b 1|b one")
    sound(root / "wavs/call.wav", 0)
    table(root, "m.csv", ID="u", duration=2, wav="call.wav", wrd="b 1", text="b one")
    for name in ("metadata.csv", "m.csv"):
        choices = refusal(root, name).split(" or ")
        assert [texts(root, name, manifest=pasted(choice)) for choice in choices] == [["b 1"], ["b one"]]


def test_nemos_text_file_counts_only_without_a_text(root, call):
    table(root, "m.jsonl", audio_filepath="call.wav", text_filepath="a.txt", text="a")
    assert texts(root, "m.jsonl") == ["a"]
    table(root, "m.jsonl", audio_filepath="call.wav", text_filepath="a.txt", normalized_text="a")
    assert "'text_filepath' cannot be applied" in refusal(root, "m.jsonl")


def test_nemos_normalized_text_is_a_rival_only_in_synthesis(root, call):
    table(root, "m.jsonl", audio_filepath="call.wav", text="b 1", normalized_text="b one")
    assert texts(root, "m.jsonl") == ["b 1"]
    with pytest.raises(DataError, match=r"columns\.text=normalized_text"):
        TextToSpeechDataModule(root=root, train="m.jsonl", cache_dir=root / "cache").batch_at()


def test_a_mapping_may_be_for_only_some_manifests_unless_it_passes_over_their_column(root, call):
    sound(root / "b.wav", 1)
    table(root, "plain.jsonl", audio_filepath="b.wav", text="b")
    options = {"val": "plain.jsonl", "manifest": {"columns": {"text": "said"}}}
    supplied = module(root, train=table(root, "m.csv", audio="call.wav", said="a"), **options)
    assert only_batch(supplied.val_dataloader()).texts == ["b"]
    replaced = module(root, train=table(root, "n.csv", audio="call.wav", text="c", said="a"), **options)
    with pytest.raises(DataError, match=r"plain\.jsonl has no column 'said'"):
        replaced.val_dataloader()


def test_a_mistyped_audio_column_is_refused(root, call):
    table(root, "m.jsonl", audio_filepath="call.wav", noisy="other.wav", text="a")
    assert "Did you mean 'noisy'?" in refusal(root, "m.jsonl", manifest={"columns": {"audio": "nosy"}})


def test_a_record_that_lacks_the_mapped_field_does_not_take_another(root, call):
    row = {"audio_filepath": "call.wav", "text": "heard"}
    write(root / "m.jsonl", row | {"translation": "a"}, row)
    columns = {"text": "translation"}
    said = refusal(root, "m.jsonl", manifest={"columns": columns})
    assert "id 'call#2': it has no translation" in said
    assert texts(root, "m.jsonl", manifest=pasted(said) | {"columns": columns}, on_error="skip") == ["a"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["m.jsonl", "list.json", "arrow"])
def test_a_mapping_reaches_into_nested_records(root, call, name, count):
    rows = [{"source": {"Path": "call.wav", "at": {"s": n}}, "target": {"text": f"t{n}"}} for n in range(count)]
    write(root / "m.jsonl", *rows)
    write(root / "list.json", json.dumps(rows, indent=1))
    source = pa.Table.from_pylist(rows) if name == "arrow" else name
    columns = {"audio": "source.Path", "text": "target.text", "start": "source.at.s"}
    found = served(root, source, manifest={"columns": columns})
    assert [(row.text, len(row.samples)) for row in found] == [("t0", 32000), ("t1", 16000)][:count]


def test_a_mapping_reaches_into_lists_and_an_error_offers_it(root, call):
    write(root / "m.jsonl", {"audios": ["call.wav"], "reply": {"text": "one"}, "speech_length": 9, "text_length": 2})
    options = pasted(refusal(root, "m.jsonl").splitlines()[0])
    assert options["columns"] == {"audio": "audios.0", "text": "reply.text"}
    assert texts(root, "m.jsonl", manifest=options) == ["one"]


def test_times_beside_a_nested_path_count_too(root, call):
    write(root / "m.jsonl", {"clip": {"path": "call.wav", "start": 1}, "text": "a"})
    assert "columns.start=clip.start" in refusal(root, "m.jsonl", manifest={"columns": {"audio": "clip.path"}})


def test_training_needs_some_text(root, call):
    sound(root / "b.wav", 1)
    table(root, "noise.csv", audio="call.wav", text=" ")
    table(root, "speech.csv", audio="b.wav", text="a")
    mixed = module(root, train=["noise.csv", "speech.csv"], mixing={"alpha": 1})
    assert sorted(text for batch in mixed.train_dataloader() for text in batch.texts) == ["", "a"]
    with pytest.raises(DataError, match="empty in every training row"):
        module(root, train="noise.csv", tokenizer=mixed.tokenizer).batch_at()


@pytest.mark.parametrize("labels", [([0.5], [1.5]), ("dog", [0, 1, 0]), (0.5, 1.5)])
def test_labels_that_are_not_classes_do_not_give_way_to_speakers(root, call, labels):
    write(root / "m.jsonl", *({"audio": "call.wav", "speaker": "s", "label": label} for label in labels))
    options = {"root": root, "train": "m.jsonl", "cache_dir": root / "cache"}
    with pytest.raises(DataError, match="which is not one class"):
        AudioDataModule(**options).batch_at()
    batch = AudioDataModule(**options, label=None, extras=["label"]).batch_at()
    assert batch.extras["label"][batch.rows.argmax()] == labels[1]


@pytest.mark.parametrize("form", ["lists", "text", "files"])
def test_a_synthesis_manifest_of_audio_gives_its_durations_pitch_and_energy(root, form):
    sound(root / "a.wav", 0, 256 * 10)
    arrays = {"durations": [3, 4, 4], "pitch": [100.5, 0, 120], "energy": list(range(11))}
    for field, values in arrays.items():
        np.save(root / f"{field}.npy", values)
    cells = {
        "lists": arrays,
        "text": {field: " ".join(map(str, values)) for field, values in arrays.items()},
        "files": {field: f"{field}.npy" for field in arrays},
    }[form]
    name = table(root, "m.jsonl" if form == "lists" else "m.csv", audio="a.wav", text="x", phones="a b c", **cells)
    options = {"root": root, "train": name, "sample_rate": 16000, "cache_dir": root / "cache"}
    batch = TextToSpeechDataModule(**options).batch_at()
    assert {field: getattr(batch, field)[0].tolist() for field in arrays} == arrays
    assert TextToSpeechDataModule(**options, manifest={"ignore": ["pitch"]}).batch_at().pitch is None


def test_durations_in_seconds_are_refused_and_a_mean_pitch_is_no_contour(root):
    sound(root / "a.wav", 0, 256 * 3)
    options = {"root": root, "train": "m.jsonl", "sample_rate": 16000, "cache_dir": root / "cache"}
    table(root, "m.jsonl", audio="a.wav", text="ab", durations=[1.5, 2.5])
    with pytest.raises(DataError, match="not in seconds"):
        TextToSpeechDataModule(**options).batch_at()
    table(root, "m.jsonl", audio="a.wav", text="ab", pitch=180.5, energy="very low")
    batch = TextToSpeechDataModule(**options).batch_at()
    assert batch.pitch is None and batch.energy is None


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


@pytest.mark.parametrize(
    "times",
    [
        lambda start, end: {"segment": {"start": start, "end": end}},
        lambda start, end: {"timestamp": [start, end]},
        lambda start, end: {"t0": start, "t1": end},
        lambda start, end: {"xmin": start, "xmax": end},
        lambda start, end: {"tbeg": start, "tend": end},
        lambda start, end: {"beg": start, "dur": end - start},
    ],
)
def test_times_are_noticed_inside_a_field_and_under_other_names(root, times):
    samples = sound(root / "talk.wav", 0, 32000)
    write(root / "m.jsonl", *({"audio": "talk.wav", "text": "a", **times(start, start + 0.5)} for start in (0.5, 1.25)))
    use, do_without = str(refusal(root, "m.jsonl")).splitlines()
    rows = served(root, "m.jsonl", manifest=pasted(use))
    assert [row.samples.tolist() for row in rows] == [samples[8000:16000].tolist(), samples[20000:28000].tolist()]
    assert [len(row.samples) for row in served(root, "m.jsonl", manifest=pasted(do_without))] == [32000, 32000]


@pytest.mark.parametrize("nests", [False, True])
def test_one_clip_that_is_already_cut_does_not_hide_the_spans_of_other_rows(root, nests):
    for name in ("first", "talk", "last"):
        sound(root / f"{name}.wav", 0, 32000)

    def row(name, start, end):
        times = {"start_time": start, "end_time": end}
        return {"audio": f"{name}.wav", "text": "a", **({"origin": times} if nests else times)}

    clips = [row("first", 0, 2), row("last", 100, 102)]
    write(root / "clips.jsonl", *clips)
    assert [len(one.samples) for one in served(root, "clips.jsonl")] == [32000, 32000]
    write(root / "m.jsonl", clips[0], row("talk", 0, 0.5), row("talk", 0.5, 1), clips[1])
    assert "may choose a part of its audio" in str(refusal(root, "m.jsonl"))
