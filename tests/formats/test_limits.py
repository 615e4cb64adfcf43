"""Oversized inputs cost little, and equal columns stay apart."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from speech_datamodule import DataError, Source, SpeechToTextDataModule, TextDataModule, read_manifest
from speech_datamodule.formats.parsers import json_blocks
from speech_datamodule.formats.splits import expand_braces
from tests.support.servers import serving


def write(path, rows):
    path.write_text(json.dumps(list(rows)) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("value", [lambda k: {f"w{k}": 1}, lambda k: [{f"a{k % 60}": {f"b{k // 60}": 1}}]])
def test_arrow_never_gets_a_column_for_each_of_many_keys(tmp_path, monkeypatch, value):
    parsed, parse = [], json_blocks._parse
    monkeypatch.setattr(json_blocks, "_parse", lambda *given: parsed.append(table := parse(*given)) or table)
    # The keys start to vary only after the first lines.
    values = [value(max(k, 1000)) for k in range(4000)]
    table = read_manifest(write(tmp_path / "m.jsonl", ({"audio": "a.wav", "words": one} for one in values)))
    assert list(map(json.loads, table["words"].to_pylist())) == values
    assert 0 < max(map(len, parsed)) < 1000


def test_a_field_that_first_appears_late_is_read(tmp_path):
    rows = [{"audio": "a.wav", "tags": [], "score": 1}] * 2000 + [
        {"audio": "a.wav", "tags": ["x"], "score": 0.5, "a": 2}
    ]
    last = read_manifest(write(tmp_path / "m.jsonl", rows)).to_pylist()[-1]
    assert (last["tags"], last["score"], last["a"]) == (["x"], 0.5, 2)


def test_too_many_columns_are_refused_in_every_format(tmp_path):
    row = {"audio": "a.wav"} | {f"c{k}": "x" for k in range(1100)}
    (tmp_path / "m.tsv").write_text("\t".join(row) + "\n" + "\t".join(row.values()))
    (tmp_path / "m.csv").write_text(",".join(list(row)[1:]) + "\n" + ",".join(row.values()))
    pyarrow.parquet.write_table(table := pa.Table.from_pylist([row]), tmp_path / "m.parquet")
    write(tmp_path / "m.json", [row])
    write(tmp_path / "m.jsonl", ({"audio": "a.wav", name: "a.wav"} for name in row))
    for source in (table, "m.tsv", "m.csv", "m.parquet", "m.json", "m.jsonl"):
        with pytest.raises(DataError, match="limit of 1,000 columns"):
            read_manifest(source)


@pytest.mark.parametrize(
    ("name", "start", "blank"),
    [
        ("m.jsonl.gz", b'{"audio": "a.wav"}\n', b"\n"),
        ("m.json.gz", b"[", b" "),
        ("m.tsv.gz", b"id\taudio\n" + b"u\ta.wav\n" * 30, b"\r\n"),
        ("m.csv.gz", b"", b" \n"),
        ("m.txt.gz", b"hello\n", b"\n"),
    ],
    ids=["lines", "document", "table", "nothing else", "text"],
)
def test_a_gzip_of_blank_lines_is_refused(tmp_path, name, start, blank):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(blank * 2**20) * 4000)
    kind = TextDataModule if "txt" in name else SpeechToTextDataModule
    with pytest.raises(DataError, match=f"{name}.* limit of 1,048,576 bytes"):
        kind(train=name).plan()


def test_a_gzip_of_one_record_over_and_over_is_refused(tmp_path):
    (tmp_path / "m.json.gz").write_bytes(gzip.compress(b"[") + gzip.compress(b"{}," * 2**20) * 40)
    with pytest.raises(DataError, match="300 times its size"):
        read_manifest("m.json.gz")


def test_braces_and_prompts_have_limits(tmp_path):
    assert expand_braces("{en,fr}-{09..10}.tar") == ["en-09.tar", "en-10.tar", "fr-09.tar", "fr-10.tar"]
    for pattern in ("s-{0..9999}-{0..9999}.tar", "{a,b}" * 40 + ".json"):
        with pytest.raises(DataError, match="limit of 100,000 names"):
            read_manifest(pattern)
    with pytest.raises(DataError, match="3,000,000 characters, and the limit is 100,000"):
        SpeechToTextDataModule(prompt="a b" * 10**6)
    path = write(tmp_path / "m.jsonl", [{"audio": "a.wav", "duration": 1, "text": "a", "topic": "b" * 60_000}])
    with pytest.raises(DataError, match=r"id 'a': its cells give data.prompt over the limit"):
        SpeechToTextDataModule(train=path, prompt="{topic}{topic}", tokenizer={"model_type": "char"}).setup("fit")


def test_the_first_missing_shard_ends_the_search(tmp_path):
    with serving(tmp_path) as server, pytest.raises(DataError, match=r"s-00000.tar: there is no such file"):
        read_manifest(f"{server.url}/s-{{00000..99999}}.tar")
    assert len(server.asked) < 1000


def test_a_config_of_nested_aliases_is_refused(tmp_path):
    lines = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)]
    (tmp_path / "config.yaml").write_text("\n".join(["a0: &a0 x", *lines, "sampling_alpha: *a12"]))
    with pytest.raises(DataError, match="limit of 100,000 values"):
        SpeechToTextDataModule.from_fairseq(root=tmp_path)


@pytest.mark.parametrize("name", ["m.jsonl", "m.json"])
@pytest.mark.parametrize("speakers", [("a", "b"), ("a", " b"), (1, 2)])
def test_a_constant_changes_the_column_that_a_field_filled_and_no_twin(tmp_path, name, speakers):
    twins = {"text": "x", "context": "x", "sentence": "x", "audio": "a.wav", "clean": "a.wav"}
    path = write(tmp_path / name, (twins | {"speaker_id": one, "accent": one} for one in speakers))

    def first(**constants):
        return read_manifest(Source(path, constants=constants)).to_pylist()[0]

    changed = first(context="1", sentence="2", clean="b.wav", accent="3")
    assert (changed["text"], changed["audio"], changed["speaker"]) == ("x", str(tmp_path / "a.wav"), str(speakers[0]))
    changed = first(text="new", speaker_id="new")
    assert (changed["text"], changed["speaker"]) == ("new", "new")
    assert (changed["context"], changed["sentence"], changed["accent"]) == ("x", "x", speakers[0])


def test_a_rows_languages_do_not_depend_on_other_rows(tmp_path):
    rows = [{"audio": "a.wav", "source_language": "en", "target_language": target} for target in ("en", "de")]
    table = read_manifest(Source(write(tmp_path / "m.jsonl", rows), constants={"language": "xx"}))
    assert table["source_language"].to_pylist() == ["xx", "en"] and table["target_language"].to_pylist() == ["xx"] * 2
