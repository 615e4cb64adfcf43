import gzip
from pathlib import Path

import numpy as np
import pytest

from speech_datamodule import DataError, Dictionary, TextDataModule, binarize, train_tokenizer
from speech_datamodule.text import blocks
from speech_datamodule.util import reporting
from tests.support.corpora import WORDS, assert_same_batches
from tests.support.jobs import command

SYMBOLS = ["é", "語", "a"]
DICTIONARY = Dictionary((symbol, 1) for symbol in SYMBOLS)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 37)


def write(name, content):
    path, content = Path(name), content.encode() if isinstance(content, str) else content
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def sequences(path, **options):
    found = []
    binarize(path, lambda ids: found.append(ids.tolist()), dictionary=DICTIONARY, **options)
    return found


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", "")])
def test_lines_cross_blocks_and_joined_gzip_files(small_blocks, workers, start, between, end):
    ids = [np.random.default_rng(n).integers(3, size=n % 23).tolist() for n in range(100)]
    content = (start + between.join(" ".join(SYMBOLS[n] for n in row) for row in ids) + end).encode()
    Path("a.gz").write_bytes(gzip.compress(content[:501]) + gzip.compress(content[501:]))
    assert sequences("a.gz", workers=workers) == [[n + 4 for n in row] + [2] for row in ids]
    counts = dict(Dictionary.build("a.gz", workers=workers, multiple=1).entries())
    assert counts == {symbol: sum(row.count(n) for row in ids) for n, symbol in enumerate(SYMBOLS)}


def test_the_command_reads_gzip():
    DICTIONARY.save("dict.txt")
    result = command("binarize", f"input={write('a.txt.gz', 'a é x')}", "dictionary=dict.txt", "output=out")
    assert result.returncode == 0, result.stderr
    assert np.fromfile("out.bin", np.uint16).tolist() == [6, 4, 3, 2]


def test_training_gives_the_model_of_the_plain_file():
    Path("train").mkdir()
    for name in ("plain", "train.gz"):
        train_tokenizer(write(name, "\n".join(WORDS * 5)), model_type="bpe", vocab_size=30).save(f"from-{name}")
    assert Path("from-plain.model").read_bytes() == Path("from-train.gz.model").read_bytes()


def test_a_gzipped_manifest_is_not_taken_for_text():
    tokenizer = train_tokenizer(write("m.json.gz", '{"audio": "x.wav", "text": "hi"}\n'), model_type="char")
    assert sorted(tokenizer.pieces[4:]) == ["h", "i", "▁"]


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["train.en", "train.fr", "train.align"], {"pairs": "en-fr", "alignments": True}),
        (["train.fr-en.en", "train.fr-en.fr"], {"pairs": "en-fr"}),
        (["train.en"], {"pairs": "en"}),
        (["train.txt"], {}),
        (["train"], {}),
    ],
)
def test_a_datamodule_gives_the_batches_of_the_plain_files(names, options):
    def batches(root, suffix):
        for shift, name in enumerate(names):
            lines = ["0-0" if "align" in name else " ".join(WORDS[shift + n % 5 :]) for n in range(12)]
            write(f"{root}/{name}{suffix}", "\n".join(lines))
        quick = {"tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}, "batching": {"max_rows": 4}}
        data = TextDataModule(root=root, train="train", **quick, **options)
        assert all(coverage.words and not coverage.unknown for coverage in data.coverage().values())
        return list(data.train_dataloader())

    plain = batches("plain", "")
    assert sum(map(len, plain)) == 12
    assert_same_batches(plain, batches("zipped", ".gz"))


def test_plain_text_under_any_name_comes_before_gzip():
    write("train.gz", "a\n")
    write("train.txt", "b\n")
    assert "b" in TextDataModule(train="train", tokenizer={"model_type": "char"}).tokenizer.pieces


STORED = gzip.compress("é a\n".encode() * 5000, compresslevel=0)
DAMAGED = {
    "cut short": STORED[:-20],
    "plain text": b"a a\n",
    "bad block": STORED[:10] + b"\xff" + STORED[11:],
    "bad text before the checksum": STORED[:40] + b"\xff" + STORED[41:],
}


@pytest.mark.parametrize("hidden_bars", [False, True])
@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize(
    "read",
    [
        lambda: binarize("train.gz", "out", dictionary=DICTIONARY, workers=2),
        lambda: train_tokenizer("train.gz", model_type="char"),
        lambda: TextDataModule(train="train").prepare_data(),
    ],
)
def test_damage_names_the_file_and_the_remedy(monkeypatch, damage, read, hidden_bars):
    monkeypatch.setitem(reporting._bar_options, "disable", hidden_bars)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1000)
    Path("train.gz").write_bytes(DAMAGED[damage])
    with pytest.raises(DataError, match=r"Cannot decompress .*train\.gz.*download it again"):
        read()
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("line", "cause"), [(b"\xff", "not UTF-8"), (b"a" * (2**20 + 5), "longer than")], ids=["bytes", "length"]
)
def test_a_bad_line_has_its_number_in_the_text(small_blocks, workers, line, cause):
    with pytest.raises(DataError, match=rf"a\.gz, line 301: .*{cause}"):
        sequences(write("a.gz", b"a a\n" * 300 + line + b"\na\n"), workers=workers)


def test_a_byte_range_of_gzip_is_refused():
    with pytest.raises(DataError, match=r"a\.gz is gzipped.*byte_range"):
        sequences(write("a.gz", "a\n"), byte_range=(0, 1))
