"""What a user is told about a file that is in no known format, and whether the advice works."""

import ast
import re
import shlex

import pyarrow as pa
import pyarrow.parquet
import pytest

from speech_datamodule import DataError, compose_datamodule
from tests.formats.test_more_layouts import Row, assert_rows, served, sound, write
from tests.support.corpora import module, only_batch


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def write_records(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        write(path, *records)
    else:
        separator = {".csv": ",", ".tsv": "\t", ".txt": "|"}[path.suffix]
        write(path, *(separator.join(map(str, cells)) for cells in [records[0], *map(dict.values, records)]))


def refusal(root, name, **options):
    with pytest.raises(DataError) as error:
        list(module(root, train=name, **options).train_dataloader())
    return str(error.value)


@pytest.mark.parametrize("name", ["m.csv", "m.tsv", "m.txt", "m.jsonl", "m.parquet"])
@pytest.mark.parametrize(
    "header",
    [
        ("utt_id", "Wav Path", "Caption", "spk", "begin", "dur"),
        ("Utterance ID", "source", "what was said", "Reader Name", "start_time", "seconds"),
        ("key", "1", "Text (été)", "spk", "offset", "duration_s"),
    ],
    ids=["by_name", "by_content", "odd_names"],
)
def test_the_error_lists_the_columns_and_its_override_reads_the_file(root, name, header):
    talk = sound(root / "talk.wav", 0, 16000)
    expected = [Row("u", talk[4000:8000], "one two", "ann"), Row("v", talk[8000:], "three four", "bo")]
    rows = [("u", "talk.wav", "one two", "ann", 0.25, 0.25), ("v", "talk.wav", "three four", "bo", 0.5, 0.5)]
    write_records(root / name, [dict(zip(header, row, strict=True)) for row in rows])
    message = refusal(root, name)
    assert name in message and all(repr(column) in message for column in header)
    typed, in_python = re.search(r"seconds: (.*)\n.*columns=(\{.*\})", message).groups()
    assert_rows(served(root, name, manifest={"columns": ast.literal_eval(in_python)}), expected)
    if name == "m.jsonl":
        settings = [f"data.root={root}", f"data.train={name}", f"data.val={name}", "data.loader.num_workers=0"]
        data = compose_datamodule(*settings, "data.tokenizer.model_type=char", *shlex.split(typed))
        assert only_batch(data.val_dataloader()).texts == ["three four", "one two"]


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.parquet"])
def test_text_under_another_name_gets_an_override_too(root, name):
    samples = sound(root / "a.wav", 0)
    write_records(root / name, [{"id": "u", "audio": "a.wav", "Raw Caption": "one"}])
    (typed,) = shlex.split(refusal(root, name).rpartition("read it: ")[2])
    columns = {"text": typed.removeprefix("+data.manifest.columns.text=").strip('"')}
    assert_rows(served(root, name, manifest={"columns": columns}), [Row("u", samples, "one")])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", b"name,score\na,1\n", r"columns are: 'name', 'score'\. .*columns\.audio=NAME"),
        ("m.csv", b"a.wav,one two\nb.wav,three\n", r"no header.*\n.*\n.*=\[audio,text\]"),
        ("m.tsv", b"u\ta.wav\tone two\nv\tb.wav\tthree\n", r"no header.*\n.*\n.*=\[id,audio,text\]"),
        ("m.tsv", b"Scores\npath\tscore\na.wav\t4\nb.wav\t3\n", r"'path', 'score'\. .*columns\.audio=path"),
        ("feats.ark", b"u \0BFM \4\1\0\0\0\4\1\0\0\0\0\0\x80\xbf", "not a manifest. Name the scp"),
        ("m.xlsx", b"PK\3\4\xff", "Save it as CSV"),
        ("m.csv", b"", "is empty"),
        ("m.jsonl", b"[1, 2]\n", "record 1: this is not a JSON object"),
        ("m.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("m.jsonl", b'{"speech_length": 98, "file_id": "a"}', r"None of them holds a path.*audio=NAME"),
        ("m.csv", b"noisy,clean\na.wav,b.wav\n", r"Choose its audio with .*=noisy or .*=clean"),
        ("words.ctm", b";; a comment\ntalk 1 0.5 0.25 one\n", "is a CTM"),
        ("words.txt", b"talk A 0.50 0.25 one 0.9\ntalk A 0.75 0.25 two 1.0\n", "is a CTM"),
        ("turns.rttm", b"SPEAKER talk 1 0.5 2 <NA> <NA> ann <NA> <NA>\n", "is an RTTM"),
        ("input_cfg.yaml", b"- type: nemo\n  manifest_filepath: a.json\n  weight: 1\n", "is NeMo's input_cfg"),
        ("blend.yaml", b"input_cfg:\n- type: group\n", "is NeMo's input_cfg"),
        ("m.yaml", b"sample_rate: 16000\n", "not a list of MuST-C segments"),
    ],
)
def test_a_file_that_cannot_be_a_manifest_is_told_apart(root, name, content, message):
    root.mkdir()
    (root / name).write_bytes(content)
    assert re.match(f"{re.escape(str(root / name))}.*{message}", refusal(root, name))


@pytest.mark.parametrize("name", ["a.wav", "recording"])
def test_an_audio_file_is_one_row_that_lacks_only_its_text(root, name):
    samples = sound(root / "a.wav", 0)
    (root / "a.wav").rename(root / name)
    assert re.search(r"has no text.* \.txt or \.lab beside", refusal(root, name))
    write((root / name).with_suffix(".txt"), "one")
    assert_rows(served(root, name), [Row(name, samples, "one")])


@pytest.mark.parametrize("is_embedded", [False, True])
@pytest.mark.parametrize(("column", "problem"), [("audio", "row 2.* names no audio"), ("text", "row 2.* has no text")])
def test_a_null_cell_in_parquet_costs_only_its_row(root, is_embedded, column, problem):
    samples, records = [sound(root / f"{n}.wav", n) for n in range(3)], []
    for n in range(3):
        audio = {"bytes": (root / f"{n}.wav").read_bytes(), "path": None} if is_embedded else f"{n}.wav"
        records.append({"id": f"u{n}", "audio": audio, "text": "abc"[n]} | ({column: None} if n == 1 else {}))
    write_records(root / "m.parquet", records)
    assert re.search(rf"m\.parquet, .*{problem}", refusal(root, "m.parquet"))
    assert_rows(served(root, "m.parquet", on_error="skip"), [Row(f"u{n}", samples[n], "abc"[n]) for n in (0, 2)])


@pytest.mark.parametrize(
    "times", [("onset", "offset"), ("begin", "stop"), ("Start (s)", "End (s)"), ("tmin", "tmax"), ("from", "to")]
)
def test_the_advice_maps_a_start_with_its_end_and_does_not_choose_between_two_texts(root, times):
    talk = sound(root / "talk.wav", 0, 16000)
    cells = {"file": "talk.wav", times[0]: 0.25, times[1]: 0.5, "notes": "a bad line", "said": "one two"}
    write_records(root / "m.csv", [cells])
    message = refusal(root, "m.csv")
    columns = ast.literal_eval(re.search(r"columns=(\{.*\})", message)[1])
    assert "text" not in columns and "leaves out 'notes', 'said'" in message
    (row,) = served(root, "m.csv", manifest={"columns": columns | {"text": "said"}})
    assert row.samples.tolist() == talk[4000:8000].tolist()
