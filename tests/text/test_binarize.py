import itertools
import json
import struct
import sys
from collections import Counter

import numpy as np
import pytest
import sentencepiece

from speech_datamodule import DataError, Dictionary, Tokenizer, binarize
from tests.support.corpora import WORDS
from tests.support.indexed_files import indexed_files
from tests.support.jobs import command

RECIPES = {
    "plain": ("dev.fr", {}),
    "reversed_no_eos": ("dev.fr", {"reverse": True, "append_eos": False}),
    "numberized": ("dev.ids", {"kind": "ids"}),
    "align": ("dev.align", {"kind": "alignments"}),
}


def sequences(path, **options):
    found = []
    summary = binarize(path, lambda ids: found.append(ids.tolist()), **options)
    return found, summary


@pytest.mark.parametrize("workers", [1, 2, 7, 200])
def test_the_dictionary_equals_fairseqs(reference, tmp_path, workers):
    expected = reference / "text/expected/dict.fr.txt"
    Dictionary.build(reference / "text/train.fr", min_count=2, workers=workers).save(tmp_path / "built.txt")
    Dictionary.load(expected).save(tmp_path / "loaded.txt")
    assert (tmp_path / "built.txt").read_bytes() == (tmp_path / "loaded.txt").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("workers", [1, 2, 7, 200])
@pytest.mark.parametrize("name", RECIPES)
def test_files_and_summaries_equal_fairseqs(reference, tmp_path, name, workers):
    expected, (source, options) = reference / "text/expected", RECIPES[name]
    summary = binarize(
        reference / "text" / source,
        tmp_path / "bin/out",
        dictionary=expected / "dict.fr.txt",
        workers=workers,
        **options,
    )
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"bin/out{suffix}").read_bytes() == (expected / f"{name}{suffix}").read_bytes()
    counts = {"sequences": summary.sequences, "tokens": summary.tokens, "replaced": summary.replaced.total()}
    assert counts == json.loads((expected / "summary.json").read_text())[name]


def test_the_command_binarizes(tmp_path):
    (tmp_path / "dev.fr").write_text("oui non\nsi\n")
    (tmp_path / "dict.fr.txt").write_text("non 2\noui 1\n")
    result = command("binarize", "input=dev.fr", "dictionary=dict.fr.txt", "output=bin/dev", "workers=2")
    assert "2 sequences, 5 tokens, 1 replaced" in result.stdout, result.stderr
    assert (tmp_path / "bin/dev.bin").read_bytes() == indexed_files([[5, 4, 2], [3, 2]])[".bin"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"multiple": 1}, "b 3\nZ 2\na 2\né 2\nrare 1\n"),
        ({"min_count": 2, "multiple": 5}, "b 3\nZ 2\na 2\né 2\nmadeupword0000 0\nmadeupword0001 0\n"),
        ({"max_size": 7, "workers": 3}, "b 3\nZ 2\na 2\nmadeupword0000 0\n"),
    ],
)
def test_a_dictionary_is_ordered_by_count_then_symbol_and_padded(tmp_path, options, expected):
    (tmp_path / "one").write_bytes("é b a\n<unk> Z\tb\n\n".encode())
    (tmp_path / "two").write_bytes("rare a é  Z b".encode())
    Dictionary.build(["one", "two"], **options).save("built.txt")
    Dictionary.load("built.txt").save("loaded.txt")
    assert (tmp_path / "built.txt").read_bytes() == (tmp_path / "loaded.txt").read_bytes() == expected.encode()
    assert Dictionary.load("built.txt").symbols == ["<s>", "<pad>", "</s>", "<unk>", *expected.split()[::2]]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("text", "options", "expected", "kind", "replaced"),
    [
        ("a b b\n\nzz a <unk> zz\n", {}, [[5, 4, 4, 2], [2], [3, 5, 3, 3, 2]], "H", {"zz": 2}),
        ("a b b\n\nzz a\n", {"reverse": True}, [[4, 4, 5, 2], [2], [5, 3, 2]], "H", {"zz": 1}),
        ("a b b\n\nb\n", {"reverse": True, "append_eos": False}, [[4, 4, 5], [], [4]], "H", {}),
        ("a\nb a\n", {"dtype": "int64"}, [[5, 2], [4, 5, 2]], "q", {}),
        ("5 4\n3\n", {"kind": "ids"}, [[5, 4, 2], [3, 2]], "H", {}),
        ("0-0 1-12\n\n3-1\n", {"kind": "alignments"}, [[0, 0, 1, 12], [], [3, 1]], "I", {}),
    ],
    ids=["words", "reversed", "reversed with no end", "int64", "ids", "alignments"],
)
def test_the_files_have_the_bytes_of_the_format(tmp_path, workers, text, options, expected, kind, replaced):
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "dict.txt").write_text("b 9\na 4\n")
    summary = binarize("a.txt", "bin/out", dictionary="dict.txt", workers=workers, **options)
    assert {path.suffix: path.read_bytes() for path in (tmp_path / "bin").iterdir()} == indexed_files(expected, kind)
    assert (summary.sequences, summary.tokens, summary.replaced) == (len(expected), sum(map(len, expected)), replaced)


def test_raw_text_takes_its_pieces_from_a_model_and_its_ids_from_any_dictionary(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS), model_prefix="spm", model_type="bpe", vocab_size=30, minloglevel=2
    )
    model, lines = sentencepiece.SentencePieceProcessor(model_file="spm.model"), ["red one", "", "tall 語 two"]
    (tmp_path / "raw").write_bytes("\r\n".join(lines).encode())
    assert sequences("raw", model="spm.model")[0] == [[*ids, model.eos_id()] for ids in model.encode(lines)]

    ids = {model.id_to_piece(own): place for place, own in enumerate(range(29, 2, -1), start=4)}
    found, summary = sequences("raw", model="spm.model", dictionary=Dictionary((piece, 1) for piece in ids))
    assert found == [[*(ids.get(piece, 3) for piece in pieces), 2] for pieces in model.encode(lines, out_type=str)]
    assert str(summary).startswith(f"3 sequences, {sum(map(len, found))} tokens, 1 replaced by <unk>")
    assert summary.replaced == {"語": 1}


@pytest.mark.parametrize("seed", range(25))
def test_any_cut_into_byte_ranges_gives_the_same_sequences(tmp_path, seed):
    rng, dictionary = np.random.default_rng(seed), Dictionary([("é", 1), ("語", 1), ("🙂", 1), ("a", 1)])
    atoms = ["é", "語", "🙂", "a", "zz", "<unk>", " ", " ", "\t", "\r", "\u2028", "\x85", "\xa0", "\n", "\r\n", "\n\n"]
    text = "".join(atoms[index] for index in rng.integers(len(atoms), size=150)) + ["a", "\n"][seed % 2]
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig" if seed % 3 == 0 else "utf-8"))
    lines = [line.split() for line in text.removesuffix("\n").split("\n")]
    expected = [[*map(dictionary.index, words), 2] for words in lines]

    cuts = [0, *sorted(rng.integers(len(text.encode()), size=12).tolist()), 10**6]
    parts = [sequences(tmp_path / "a.txt", dictionary=dictionary, byte_range=span) for span in itertools.pairwise(cuts)]
    assert [ids for found, _ in parts for ids in found] == expected
    whole, summary = sequences(tmp_path / "a.txt", dictionary=dictionary, workers=seed + 1)
    assert whole == expected and sum((part for _, part in parts[1:]), parts[0][1]) == summary
    assert summary.replaced == Counter(word for words in lines for word in words if word not in dictionary)


def test_words_are_split_at_exactly_pythons_white_space(tmp_path):
    characters = [chr(code) for code in range(1, min(sys.maxunicode, 0xD800)) if code != 10]
    (tmp_path / "a.txt").write_bytes("".join(f"a{character}a\n" for character in characters).encode())
    found, _ = sequences(tmp_path / "a.txt", dictionary=Dictionary([("a", 1)]), append_eos=False)
    assert list(map(len, found)) == [1 + character.isspace() for character in characters]


def test_a_users_splitter_and_alignment_parser(tmp_path):
    (tmp_path / "a.txt").write_text("1:2\n")
    dictionary = Dictionary.build([tmp_path / "a.txt"], split=list, multiple=1, max_size=6)
    assert dictionary.symbols[4:] == ["1", "2"]
    assert sequences(tmp_path / "a.txt", dictionary=dictionary, split=list)[0] == [[4, 3, 5, 2]]
    assert sequences(tmp_path / "a.txt", kind="alignments", parse_alignment=lambda line: line.split(":"))[0] == [[1, 2]]


def test_raw_text_through_a_model_equals_its_pieces_through_the_dictionary(reference, tmp_path):
    model, dictionary = (reference / f"prompts/spm_unigram600.{suffix}" for suffix in ("model", "txt"))
    lines = [*(reference / "text/dev.fr").read_text().splitlines(), "語 inconnu"]
    (tmp_path / "raw").write_text("\r\n".join(lines))
    (tmp_path / "pieces").write_text("\n".join(" ".join(Tokenizer(model).split(line)) for line in lines))
    direct = sequences(tmp_path / "raw", model=model, dictionary=dictionary, workers=3)
    assert direct == sequences(tmp_path / "pieces", dictionary=dictionary) and direct[1].replaced["語"] == 1


@pytest.mark.parametrize(("size", "code"), [(65_499, 8), (65_500, 9)])
def test_the_type_follows_the_vocabulary(tmp_path, size, code):
    (tmp_path / "a.txt").write_text("7\n")
    binarize("a.txt", "out", dictionary=Dictionary((str(n), 1) for n in range(size - 4)))
    assert (tmp_path / "out.idx").read_bytes() == struct.pack("<9sQBQiq", b"MMIDIDX\0\0", 1, code, 1, 2, 0)


@pytest.mark.parametrize(
    ("last_line", "options", "message"),
    [
        (b"caf\xe9", {"kind": "ids"}, "not UTF-8"),
        (b"4294967296", {"kind": "ids"}, "the id 4294967296 is outside the range of uint32"),
        (b"70000", {"kind": "ids", "dtype": "uint16"}, "outside the range of uint16"),
        (b"5", {"kind": "ids", "dictionary": Dictionary([("a", 1)])}, "outside the vocabulary of 5"),
        (b"-1", {"kind": "ids"}, "'-1' is not a whole number"),
        (b"1" * 2**21, {"kind": "ids"}, "longer than the limit"),
    ],
    ids=range(6),
)
def test_a_fault_names_its_line_and_leaves_the_old_output(tmp_path, last_line, options, message):
    (tmp_path / "a.txt").write_bytes(b"1 2\n\n" * 50)
    binarize("a.txt", "bin/out", kind="ids")
    before = {path: path.read_bytes() for path in (tmp_path / "bin").iterdir()}
    (tmp_path / "a.txt").write_bytes(b"1 2\n\n" * 50 + last_line)
    with pytest.raises(DataError, match=f"a.txt, line 101: .*{message}"):
        binarize("a.txt", "bin/out", workers=3, **options)
    assert {path: path.read_bytes() for path in (tmp_path / "bin").iterdir()} == before


def test_a_repeated_symbol_needs_the_overwrite_flag(tmp_path):
    (tmp_path / "dict.txt").write_bytes("\ufeffa b 3\r\n<unk> 2 #fairseq:overwrite\r\n\r\n".encode())
    dictionary = Dictionary.load("dict.txt")
    assert (dictionary.index("a b"), dictionary.index("<unk>"), len(dictionary)) == (4, 5, 6)
    (tmp_path / "dict.txt").write_text("a 3\n\na 2\n")
    with pytest.raises(DataError, match=r"dict.txt, line 3.*overwrite"):
        Dictionary.load("dict.txt")


@pytest.mark.parametrize("workers", [1, 3])
def test_lines_that_end_in_cr_alone_are_not_taken_for_one(tmp_path, workers):
    (tmp_path / "a.txt").write_bytes(b"1 2\r3\r4 5\r")
    with pytest.raises(DataError, match=r"a.txt: its lines end in CR alone"):
        binarize("a.txt", "out", kind="ids", workers=workers)


def test_a_dictionary_of_characters_keeps_its_space_when_saved(tmp_path):
    (tmp_path / "a.txt").write_text("a b\ta 1\n")
    Dictionary.build("a.txt", split=list, multiple=1).save("dict.txt")
    assert Dictionary.load("dict.txt").entries() == [(" ", 2), ("a", 2), ("\t", 1), ("1", 1), ("b", 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [("a 1\nb\t2\n", "line 2: .* is not `symbol count`"), (" 5\n", "line 1"), (" \n\n", "dict.txt is empty")],
)
def test_a_file_that_is_not_a_dictionary_is_refused(tmp_path, content, message):
    (tmp_path / "dict.txt").write_text(content)
    with pytest.raises(DataError, match=message):
        Dictionary.load("dict.txt")


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out", {}, "needs a vocabulary"),
        ("out", {"kind": "ids", "dtype": "float32"}, "dtype is 'float32'. Choose from"),
        ("a.txt/out", {"kind": "ids"}, "Cannot write a.txt/out.bin"),
    ],
)
def test_a_mistake_in_the_options_is_named(tmp_path, output, options, message):
    (tmp_path / "a.txt").write_text("1\n")
    with pytest.raises(DataError, match=message):
        binarize("a.txt", output, **options)
