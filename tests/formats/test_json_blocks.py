"""Whole blocks of JSON lines give the table that single records give, wherever the blocks end."""

import gzip
import json
import random

import pytest

from speech_datamodule import DataError, Manifest
from speech_datamodule.formats.parsers import json_blocks
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.table import blocks
from speech_datamodule.util.cache import Cache

ABSENT = object()
NUMBERS = [0, 0.0, 1, 2.0, 0.5, 1.25, 3.0000000000000004, 1e-5, 123456.789, 1e10, 2**53 + 1, 0.1234567, 1e6]
WORDS = ["a", "b c", " padded\x1f", "été", "語", "😀", 'q"\\', "", "2020-01-01", "7", "a#2", "\u2028"]
ODD = [
    None,
    ABSENT,
    -1,
    "1.5",
    True,
    [1, 2.0],
    {"b": 1, "a": [0.1]},
    {},
    float("nan"),
    "\udc00",
    "\ud800",
    7,
    0.5,
    -0.0,
    2**70,
]
PATHS = ["a.wav", "x/a.wav", "/x.y/b", "c.d.flac", " e.wav", ".hidden", "f.", "g/", "é.wav"]
FIELDS = {
    "text": WORDS,
    "normalized_text": WORDS,
    "id": [*WORDS, *map(str, range(400))],
    "speaker_id": [1, 2],
    "Speaker": WORDS,
    "lang": ["en", "fr"],
    "label": ["x", "y"],
    "duration": [1, 1.0, 1.05],
    "offset": [*NUMBERS[:9], *NUMBERS[-2:]],
    "start": [0, 0.0],
    "end": [1, 1.0, 1.02],
    "score": NUMBERS,
    "née": NUMBERS[:5],
    "is_good": [True, False],
    "day": ["2020-01-01", "2020-01-01T10:00:00"],
    "words": [[], [{"w": "a", "t": 1}], [{"t": 0.5}]],
    "_skipme": [False, False, False, True],
}


def spoilt(record, chance):
    """With one value, at any depth, changed or taken out."""
    key = chance.choice(list(record) if isinstance(record, dict) else range(len(record)))
    if record[key] and isinstance(record[key], dict | list) and chance.random() < 0.8:
        spoilt(record[key], chance)
    elif (value := chance.choice(ODD)) is ABSENT:
        del record[key]
    else:
        record[key] = json.loads(json.dumps(value))


def flat_records(audio, chance):
    chosen = {audio: PATHS[: chance.choice([4, 9])], **dict(chance.sample(sorted(FIELDS.items()), 5))}
    chosen |= {"key": FIELDS["id"]} if audio == "wav" else {}
    return [{name: chance.choice(values) for name, values in chosen.items()} for _ in range(40)]


def cuts(chance):
    custom = chance.sample(["score", "day", "words", "label", "is_good", "text"], 2)
    for number in range(40):
        seconds = chance.choice([1, 1.01, 2.35, 0.123456789])
        supervision = {"start": 0, "duration": seconds, "text": chance.choice(WORDS), "speaker": chance.choice(WORDS)}
        supervision |= {"language": "en", "gender": "f", "custom": {custom[0]: chance.choice(FIELDS[custom[0]])}}
        source = {"type": "file", "channels": [0], "source": chance.choice(PATHS)}
        yield {
            "id": f"cut{number}",
            "start": chance.choice([0, 0.01, 7.77]),
            "duration": seconds,
            "channel": 0,
            "supervisions": [supervision],
            "recording": {"sources": [source], "sampling_rate": chance.choice([16000, 22050]), "duration": 11},
            "custom": {custom[1]: chance.choice(FIELDS[custom[1]])},
            "type": "MonoCut",
        }


def write_random_manifest(path, kind, seed):
    chance = random.Random(seed)
    audio = {"nemo": "audio_filepath", "columns": "audio", "wenet": "wav"}.get(kind)
    records = json.loads(json.dumps(flat_records(audio, chance) if audio else list(cuts(chance))))
    for record in chance.sample(records[1:], chance.choice([0, 0, 1, 3])):
        spoilt(record, chance)
    ending, is_ascii = chance.choice(["\n", "\n", "\r\n", "\r", "\n\n"]), chance.random() < 0.5
    text = ending.join(json.dumps(record, ensure_ascii=is_ascii) for record in records)
    path.write_bytes(text.encode(chance.choice(["utf-8", "utf-8-sig"]), "backslashreplace"))


def contents(path, kind, cache):
    try:
        table = read_speech_manifest(Cache(cache), "train", path, Manifest(format=kind), True, None)
    except DataError as error:
        return str(error)
    return {name: repr(cells.to_pylist()) for name, cells in table.columns.items()}, table.facts


def refuse(*_):
    raise json_blocks.Unusual


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 600), marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["nemo", "columns", "wenet", "lhotse"])
def test_blocks_give_what_records_give(tmp_path, monkeypatch, kind, seeds):
    slow, real, quick_files = [], json_blocks.records_in, 0
    monkeypatch.setattr(json_blocks, "records_in", lambda *given: slow.append(1) or real(*given))
    for seed in seeds:
        write_random_manifest(path := tmp_path / "train.jsonl", kind, seed)
        with monkeypatch.context() as patch:
            patch.setattr(json_blocks, "Block", refuse)
            expected = contents(path, kind, tmp_path / "slow")
        slow.clear()
        assert contents(path, kind, tmp_path / "whole") == expected, seed
        quick_files += not slow
        with monkeypatch.context() as patch:
            patch.setattr(json_blocks, "_BLOCK_BYTES", 900)
            patch.setattr(blocks, "_MOST_BYTES_IN_MEMORY", 0)
            assert contents(path, kind, tmp_path / "small") == expected, seed
    assert quick_files > len(seeds) / 6


GOOD = b'{"audio_filepath": "a.wav", "duration": 1.5, "text": "red"}'


@pytest.mark.parametrize("name", ["train.json", "train.json.gz"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-1], "Expecting"),
        (GOOD[:-3], "Unterminated string starting at column 54"),
        (GOOD + GOOD, "Extra data"),
        (GOOD[:-1] + b', "text": "blue"}', "the key 'text' is repeated"),
        (b'{"text": null, ' + GOOD[1:], "the key 'text' is repeated"),
        (GOOD.replace(b"red", b"r\xe9d"), "this is not UTF-8"),
        (GOOD.replace(b"red", b"r" * 2**20), "longer than the limit"),
        (GOOD[:-1] + b', "a": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "maximum recursion"),
        (b"[1]", "this is not a JSON object"),
    ],
    ids=range(9),
)
def test_a_fault_in_a_later_block_names_its_line(tmp_path, monkeypatch, name, line, message):
    monkeypatch.setattr(json_blocks, "_BLOCK_BYTES", 5000)
    content = b"\r\n".join([GOOD, b"", *[GOOD] * 297, line, GOOD])
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert f"{name}, line 300: {message}" in contents(tmp_path / name, "nemo", tmp_path / "cache")


def test_ids_and_gaps_are_settled_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_blocks, "_BLOCK_BYTES", 100)
    lines = (
        [b'{"audio_filepath": "a.wav", "room": "x"}'] * 3 + [GOOD] * 3 + [GOOD[:-1] + b', "room": 2, "offset": 0.5}']
    )
    (tmp_path / "train.json").write_bytes(b"\n".join(lines))
    columns, _ = contents(tmp_path / "train.json", "nemo", tmp_path / "cache")
    assert columns["id"] == repr(["a", "a#2", "a#3", "a#4", "a#5", "a#6", "a@0.5"])
    assert columns["json:room"] == repr(['"x"'] * 3 + ["null"] * 3 + ["2"])
    assert columns["_text_problem"].count("it has no text") == 3 and "line 3: it has" in columns["_text_problem"]
