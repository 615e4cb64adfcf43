"""`where` and `part` on random tables, against plain Python."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet
import pytest
import xxhash

from speech_datamodule import DataError, Source, read_manifest

LOCALES = ["fr", "de", "zh-CN", "fr ca", "l'oc"]


def random_rows(seed, count=120):
    chance = random.Random(seed)
    return [
        {
            "id": f"u{number}",
            "audio": f"{number}.wav",
            "duration": chance.randint(1, 40) / 4,
            "text": chance.choice(["a b", "b c", "c"]),
            "speaker": f"s{chance.randrange(30)}",
            "up": chance.randint(0, 11),
            "down": chance.randint(0, 11),
            "score": chance.randint(-8, 8) / 8,
            "accent": chance.choice(LOCALES),
            "checked": chance.random() < 0.5,
        }
        for number in range(count)
    ]


def saved(folder, rows, form, name="rows"):
    if form == "arrow":
        return pa.Table.from_pylist(rows)
    path = folder / f"{name}.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif form == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path


def kept(path, **options):
    try:
        return read_manifest(Source(path, **options))["id"].to_pylist()
    except DataError as error:
        if "keeps none of" not in str(error):
            raise
        return []


def random_condition(chance, depth=0):
    if depth < 3 and chance.random() < 0.55:
        first, second = random_condition(chance, depth + 1), random_condition(chance, depth + 1)
        return chance.choice(
            [f"not {first}", f"({first} or {second})", f"{first} and {second}", f"{first} or {second}"]
        )
    sign, number = chance.choice(["<", "<=", "==", "!=", ">", ">="]), chance.randint(0, 11)
    among = chance.choice(["in", "not in"])
    return chance.choice(
        [
            f"up {sign} {number}",
            f"{number} {sign} down",
            f"up {sign} down",
            f"2 <= up {sign} {number}",
            f"score {sign} {chance.randint(-8, 8) / 8}",
            f"seconds {sign} {chance.randint(1, 40) / 4}",
            f"accent {sign} {chance.choice(LOCALES)!r}",
            f"accent {among} {chance.sample(LOCALES, 2)}",
            f"up {among} {tuple(chance.sample(range(12), 4))}",
            f"speaker {sign} 's{chance.randrange(30)}'",
            f"'b' {among} text",
            f"up {chance.choice('+-*')} down {sign} {number}",
            f"(up - 3) {chance.choice(['/', '//', '%'])} (down + 1) {sign} {chance.randint(-2, 3)} / 2",
            f"len(text) / seconds {sign} {chance.randint(1, 8) / 4}",
            f"abs(score) * 8 {sign} -up ** 2 + 9",
            f"len(accent) + up {sign} len(speaker)",
            "up % 2",
            "checked",
            f"checked == {chance.random() < 0.5}",
        ]
    )


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "arrow"])
def test_where_keeps_the_rows_that_python_does(tmp_path, form):
    rows, chance = random_rows(1), random.Random(form)
    path, sizes = saved(tmp_path, rows, form), set()
    for _ in range(80):
        where = random_condition(chance)
        expected = [row["id"] for row in rows if eval(where, {}, row | {"seconds": row["duration"]})]
        assert kept(path, where=where) == expected, where
        sizes.add(len(expected))
    assert len(sizes) > 25


@pytest.mark.parametrize(
    "where",
    [
        "open('ran', 'w')",
        "up > 1 and __import__('pathlib').Path('ran').touch()",
        "up in [open('ran', 'w')]",
        "[open('ran', 'w') for _ in text]",
        "(lambda: open('ran', 'w'))()",
        'f\'{open("ran", "w")}\' == text',
        "up > 1); open('ran', 'w'); (1",
        "(up := 1)",
        "text.upper == 'A'",
        "text[0] == 'a'",
        "up > 9**9**9",
        "up = 2",
        "len(text, open('ran', 'w')) > 1",
        "up" + " + 1" * 500 + " > 1",
        "not " * 5000 + "checked",
        "up > 1 or " * 200_000 + "checked",
    ],
    ids=lambda where: where[:30],
)
def test_where_never_runs_code(tmp_path, where):
    with pytest.raises(DataError, match=r"Source\.where is .* Compare columns with numbers or quoted text"):
        kept(saved(tmp_path, random_rows(1), "csv"), where=where)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow"])
def test_len_counts_characters_and_items(tmp_path, form):
    cells = [("żó", [1, 2, 3], [[1, 2]], 0), ("abc", [], [[1], [2, 3]], 2), ("", None, None, None)]
    rows = [dict(zip(("text", "units", "codes", "n"), row, strict=True), id=str(n)) for n, row in enumerate(cells)]
    path = saved(tmp_path, rows, form)
    assert kept(path, where="len(text) == 2") == kept(path, where="len(units) == 3") == ["0"]
    assert kept(path, where="len(codes) == 2") == ["1"]
    assert kept(path, where="len(units) + len(codes) + len(text) == 0") == ["2"]
    assert kept(path, where="1 / n > 100") == ["0"]
    assert kept(path, where="n + 1 > 0 or n + 1 <= 0") == ["0", "1"]


def test_where_takes_odd_names_and_empty_cells(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("id,audio,duration,Up Votes,age\na,a.wav,1,10,\nb,b.wav,1,9,teens\nc,c.wav,1,,\n")
    assert kept(path, where="`Up Votes` > 9") == ["a"]
    assert kept(path, where="`up votes` < 10") == ["b"]
    assert kept(path, where="age") == kept(path, where="age != ''") == ["b"]
    assert kept(path, where="age is None") == ["a", "c"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "upp > 1"}, "rows.csv.*'upp'"),
        ({"where": "accent == fr"}, "put it in quotes"),
        ({"where": "accent > 1"}, "u0.*its accent is '.*compares with a number"),
        ({"where": "accent + 1 > 1"}, "u0.*its accent is '.*compares with a number"),
        ({"where": "text + 'a' == 'ba'"}, "arithmetic takes only columns and numbers"),
        ({"where": "len(seconds) > 1"}, "len takes a column of text"),
        ({"where": "up > 1 / 0"}, "no finite number"),
        ({"where": "up > 99"}, "keeps none of the 120 rows.*up > 99"),
        ({"part": (0.5, 0.2)}, "two increasing numbers"),
        ({"where": "up >= '2'"}, "'2' is in quotes"),
        ({"where": "accent in [fr]"}, "fr is in a list without quotes"),
        ({"where": "accent in speaker"}, "`in` takes a column and a list"),
        ({"where": "accent == ['fr']"}, "a list needs `in`"),
        ({"where": "up == 9007199254740993"}, "must be in quotes"),
        ({"constants": {"channel": "A"}}, "a whole number from 0 up"),
        ({"part": 0.1}, r"as in \[0, 0.1\]"),
        ({"part": (0, 90)}, "two increasing numbers"),
        ({"by": "speaker"}, "there is no part"),
        ({"part": (0, 0.5), "by": "reader"}, "'reader'"),
        ({"constants": {"duration": 1}}, "must come from each row itself"),
        ({"constants": {"language": False}}, "Put it in quotes"),
    ],
)
def test_a_mistake_in_a_selection_is_named(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        read_manifest(Source(saved(tmp_path, random_rows(1), "csv"), **options))


@pytest.mark.parametrize("by", [None, "speaker", "up"])
@pytest.mark.parametrize("seed", range(3))
def test_parts_are_disjoint_and_nested_whatever_the_order_the_format_and_the_other_rows(tmp_path, seed, by):
    rows, chance = random_rows(seed, 300), random.Random(seed)
    path, edges = saved(tmp_path, rows, "csv"), [0, *sorted(chance.random() for _ in range(3)), 1]
    parts = [set(kept(path, part=edges[n : n + 2], by=by)) for n in range(4)]
    assert sorted(name for part in parts for name in part) == sorted(row["id"] for row in rows)
    values = [{row[by or "id"] for row in rows if row["id"] in part} for part in parts]
    assert sum(map(len, values)) == len(set().union(*values))
    assert set(kept(path, part=(0, edges[2]), by=by)) == parts[0] | parts[1]

    fewer = chance.sample(rows, 200)
    for form in ("csv", "jsonl", "parquet", "arrow"):
        found = kept(saved(tmp_path, fewer, form, "fewer"), part=(0, edges[2]), by=by, where="down > 2")
        assert found == [row["id"] for row in fewer if row["id"] in parts[0] | parts[1] and row["down"] > 2]


def test_a_part_is_the_documented_hash(tmp_path):
    """Users' held-out sets depend on it."""
    rows = random_rows(0, 2000)
    expected = [row["id"] for row in rows if xxhash.xxh3_64_intdigest(row["id"].encode()) / 2**64 < 0.1]
    assert kept(saved(tmp_path, rows, "csv"), part=(0, 0.1)) == expected and 160 < len(expected) < 240


def test_rows_without_ids_keep_their_part_when_the_manifest_is_reordered(tmp_path):
    rows = [{"audio": f"{n // 3}.wav", "start": n % 3, "duration": 1, "text": str(n)} for n in range(90)]
    parts = [
        sorted(read_manifest(Source(saved(tmp_path, some, "csv", name), part=(0, 0.5)))["text"].to_pylist())
        for name, some in [("one", rows), ("other", rows[::-1])]
    ]
    assert parts[0] == parts[1] and 25 < len(parts[0]) < 65


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow"])
def test_where_reads_lists_and_nulls(tmp_path, form):
    cells = [("a", ["noisy", "far"], "x"), ("b", ["noisy room"], None), ("c", [], "y")]
    rows = [{"id": name, "audio": "a.wav", "text": "y", "tags": tags, "note": note} for name, tags, note in cells]
    path = saved(tmp_path, rows, form)
    # An item of a list must match whole.
    assert kept(path, where="'noisy' in tags") == ["a"]
    assert kept(path, where="not tags") == kept(path, where="note == text") == ["c"]
    assert kept(path, where="note == null") == ["b"]


def test_where_takes_a_missing_channel_for_empty(tmp_path):
    (path := tmp_path / "m.csv").write_text("id,audio,channel\na,a.wav,1\nb,a.wav,\nc,a.wav,0\n")
    assert kept(path, where="channel < 1") == ["c"] and kept(path, where="channel == ''") == ["b"]


def test_parquet_rows_without_ids_keep_their_part_when_reordered(tmp_path):
    rows = [{"audio": {"bytes": bytes([n]), "path": None}, "text": str(n)} for n in range(60)]
    parts = [
        sorted(read_manifest(Source(saved(tmp_path, some, "parquet", name), part=(0, 0.5)))["text"].to_pylist())
        for name, some in [("one", rows), ("other", rows[::-1])]
    ]
    assert parts[0] == parts[1] and 15 < len(parts[0]) < 45
