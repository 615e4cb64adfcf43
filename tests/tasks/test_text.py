import functools
import re
import shutil
from collections import Counter

import pytest

from speech_datamodule import Batching, DataError, Dictionary, TextDataModule, binarize
from speech_datamodule.lightning.datamodules.settings import pipeline_of
from speech_datamodule.text.coverage import coverage_table
from tests.support.corpora import WORDS, only_batch
from tests.support.indexed_files import write_indexed
from tests.support.jobs import command, fit, run_ranks
from tests.support.resuming import SaveAt, assert_resumes_from_every_step


def text_module(root, workers=0, **options):
    return TextDataModule(root=root, cache_dir=root.parent / "cache", loader={"num_workers": workers}, **options)


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    for pair, count in (("en-fr", 24), ("en-de", 6)):
        for language in pair.split("-"):
            lines = [" ".join(WORDS[n % 7 : n % 7 + 1 + n % 3]) for n in range(count)]
            (root / f"train.{pair}.{language}").write_text("".join(f"{line} {language}\n" for line in lines))
    return root


def test_fairseqs_own_files_are_served_as_they_are(reference, tmp_path):
    (root := tmp_path / "bin").mkdir()
    for suffix in (".bin", ".idx"):
        shutil.copy(reference / f"text/expected/plain{suffix}", root / f"dev.en-fr.fr{suffix}")
    shutil.copy(reference / "text/expected/dict.fr.txt", root)
    english, french = Dictionary.build(reference / "text/dev.en"), Dictionary.load(root / "dict.fr.txt")
    english.save(root / "dict.en.txt")
    binarize(reference / "text/dev.en", root / "dev.en-fr.en", dictionary=english)
    data = text_module(root, val="dev", batching={"max_tokens": 10**5})
    batch = only_batch(data.val_dataloader())
    assert (data.source_vocab_size, data.vocab_size, len(batch)) == (len(english), len(french), 94)
    for language, dictionary, padded, lengths in [
        ("en", english, batch.sources, batch.source_lengths),
        ("fr", french, batch.targets, batch.target_lengths),
    ]:
        lines = (reference / f"text/dev.{language}").read_text().splitlines()
        for row, ids, length in zip(batch.rows, padded.tolist(), lengths.tolist(), strict=True):
            assert ids == [*map(dictionary.index, lines[row].split()), 2] + [1] * (len(ids) - length)


@pytest.fixture
def binarized(tmp_path):
    """As fairseq-preprocess leaves a folder, with a dictionary for each language."""
    (root := tmp_path / "bin").mkdir()
    (root / "dict.en.txt").write_text("yes 2\nno 1\nthanks 1\n")
    (root / "dict.fr.txt").write_text("non 2\noui 1\n")
    write_indexed(root / "dev.en-fr.en", [[4, 2], [5, 6, 2]])
    write_indexed(root / "dev.en-fr.fr", [[5, 5, 3, 2], [4, 2]], "i")
    write_indexed(root / "dev.align.en-fr", [[0, 0, 0, 1], [1, 0]], "I")
    return root


def test_binarized_pairs_and_alignments_are_found_and_served_as_they_are(binarized):
    data = text_module(binarized, val="dev", alignments=True)
    batch = only_batch(data.val_dataloader())
    assert batch.ids == ["dev.en-fr:2", "dev.en-fr:1"] and (data.source_vocab_size, data.vocab_size) == (7, 6)
    assert data.split_names("val") == ["dev.en-fr"]
    assert batch.sources.tolist() == [[5, 6, 2], [4, 2, 1]] and batch.source_lengths.tolist() == [3, 2]
    assert batch.targets.tolist() == [[4, 2, 1, 1], [5, 5, 3, 2]] and batch.target_lengths.tolist() == [2, 4]
    assert batch.prev_output_tokens.tolist() == [[2, 4, 1, 1], [2, 5, 5, 3]]
    assert batch.alignments.tolist() == [[0, 1, 0], [1, 0, 0], [1, 0, 1]]
    assert data.source_tokenizer.decode(batch.sources[0]) == "no thanks"
    assert data.tokenizer.decode(batch.targets[0]) == "non"


def test_a_binarized_pair_can_be_read_in_the_other_direction(binarized):
    data = text_module(binarized, val="dev", pairs="fr-en")
    batch = only_batch(data.val_dataloader())
    assert batch.sources.tolist() == [[5, 5, 3, 2], [4, 2, 1, 1]] and batch.target_languages == ["en", "en"]
    assert [data.tokenizer.decode(ids) for ids in batch.targets] == ["yes", "no thanks"]


def test_binarized_text_needs_one_dictionary_for_each_side(binarized):
    write_indexed(binarized / "dev.en-de.en", [[4, 2]])
    write_indexed(binarized / "dev.en-de.de", [[4, 2]])
    with pytest.raises(DataError, match=r"dev.en-de.de.bin has no dictionary beside it"):
        list(text_module(binarized, val="dev").val_dataloader())
    (binarized / "dict.de.txt").write_text("ja 1\n")
    with pytest.raises(DataError, match=r"dict.de.txt and .*dict.fr.txt differ"):
        list(text_module(binarized, val="dev").val_dataloader())


def test_coverage_says_when_it_read_only_the_first_lines(root):
    data = text_module(root, train="train", pairs="en-fr,en-de", tokenizer={"model_type": "char"})
    table = coverage_table(pipeline_of(data).reader.coverage(most=6))
    assert re.findall(r"for (\S+) are from a sample: its first 6 lines", table) == ["train.en-fr.en", "train.en-fr.fr"]
    assert "sample" not in data.summary()


def test_tags_decoder_inputs_and_alignments(tmp_path):
    files = {
        "a.en": "x y\nx\n",
        "a.fr": "y\ny x x\n",
        "a.align": "1-0\n0-0 0-2\n",
        "dict.txt": "x 1\ny 1\n<lang:fr> 1\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    options = {
        "val": "a",
        "pairs": "en-fr",
        "alignments": True,
        "tokenizer": {"dictionary": "dict.txt"},
        "cache_dir": "cache",
    }
    batch = only_batch(TextDataModule(**options).val_dataloader())
    assert batch.ids == ["a.en-fr:1", "a.en-fr:2"] and batch.sources.tolist() == [[4, 5, 2], [4, 2, 1]]
    assert batch.targets.tolist() == [[6, 5, 2, 1, 1], [6, 5, 4, 4, 2]]
    assert batch.prev_output_tokens.tolist() == [[2, 6, 5, 1, 1], [2, 6, 5, 4, 4]]
    assert batch.alignments.tolist() == [[0, 1, 1], [1, 0, 1], [1, 0, 3]]
    (tmp_path / "a.align").write_text("1-0\n5-0\n")
    with pytest.raises(DataError, match=r"line 2.*a.align aligns a position past"):
        list(TextDataModule(**options).val_dataloader())


def test_one_side_has_one_sequence_for_each_line_feed(root):
    (root / "lm.txt").write_bytes("a\rb\n\nc\u2028d\x85e\r\n".encode())
    data = text_module(root, train="lm", val="lm", tokenizer={"model_type": "char"})
    batch = only_batch(data.val_dataloader())
    assert len(batch) == 3 and batch.sources is None and batch.target_lengths[-1] == 1


def test_sides_of_different_lengths_are_an_error(root):
    (root / "train.en-de.de").write_text("eins\n")
    with pytest.raises(DataError, match=r"en-de.en has 6 and .*en-de.de has 1"):
        text_module(root, train="train", pairs="en-de", tokenizer={"model_type": "char"}).setup("fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": "en-es"}, r"There is no .*train.en-es.en or "),
        ({"pairs": "en-pt-br"}, "use _ inside a code"),
        ({"pairs": "en-fr,de"}, "not both"),
        ({"val": "empty"}, "empty.txt is empty"),
        ({"tokenizer": {"sampling": 0.1}}, "sampling cannot apply"),
    ],
)
def test_a_mistake_is_named(root, options, message):
    (root / "empty.txt").write_text("")
    (root / "dict.txt").write_text("red 1\n")
    with pytest.raises(DataError, match=message):
        list(text_module(root, **{"val": "train", "tokenizer": {"dictionary": "dict.txt"}} | options).val_dataloader())


def mixed(root, workers=0, **options):
    defaults = {
        "mixing": {"alpha": 0},
        "tokenizer": {"model_type": "char"},
        "batching": Batching(max_tokens=160, pad_to_multiple=4),
    }
    return text_module(root, workers, train="train", val="train", pairs="en-fr,en-de", **defaults | options)


def test_pairs_are_mixed_and_tagged_under_the_cap(root):
    data = mixed(root)
    batches = list(data.train_dataloader())
    counts = Counter(language for batch in batches for language in batch.target_languages)
    assert abs(counts["fr"] - counts["de"]) <= 2 and len(data.val_dataloader()) == 2
    for batch in batches:
        assert max(batch.targets.numel(), batch.sources.numel()) <= 160 and batch.targets.shape[1] % 4 == 0
        assert batch.targets[:, 0].tolist() == list(map(data.tokenizer.tag_id, batch.target_languages))
        assert [data.tokenizer.decode(ids)[-2:] for ids in batch.targets] == batch.target_languages
    assert "train.en-de.de" in data.summary()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.long
def test_a_resume_from_any_step_gives_the_same_tensors(root, tmp_path, world_size):
    assert min(run_ranks(world_size, assert_resumes_from_every_step, functools.partial(mixed, root), tmp_path)) >= 6


def test_the_checkpoint_stands_alone_and_notices_changed_text(root, tmp_path):
    fit(data := mixed(root), max_epochs=1, callbacks=[SaveAt(tmp_path)])
    path = tmp_path / "1-on_train_batch_end.ckpt"
    (root / "train.en-de.de").write_text((root / "train.en-de.de").read_text().replace("red", "der"))
    with pytest.raises(DataError, match=r"train.en-de differs in its target"):
        fit(mixed(root), path, max_epochs=1)
    shutil.rmtree(root)
    assert TextDataModule.from_checkpoint(path).source_tokenizer.pieces == data.tokenizer.pieces


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".idx", lambda content: content[:-5], "a.idx ends at byte 57"),
        (".idx", lambda content: content[:10], "a.idx, byte 0"),
        (".idx", lambda content: content[:-8] + bytes(8), "a.idx, sequence 3"),
        (".bin", lambda content: content[:-2], "a.bin ends at byte 12"),
        (".bin", lambda content: content + content, "a.bin ends at byte 28"),
        (".bin", lambda content: content[:-2] + b"\x09\0", "line 3: .*a.bin has an id outside the vocabulary of 5"),
    ],
)
def test_a_cut_or_mismatched_file_is_named_with_its_place(root, suffix, change, message):
    (root / "text").write_text("x\nx x\nx\n")
    (root / "dict.txt").write_text("x 1\n")
    binarize(root / "text", root / "a", dictionary=root / "dict.txt")
    (root / f"a{suffix}").write_bytes(change((root / f"a{suffix}").read_bytes()))
    with pytest.raises(DataError, match=message):
        list(text_module(root, train="a").train_dataloader())


@pytest.mark.long
def test_the_command_learns_to_translate_the_demo():
    result = command(
        "train", "data=text", "trainer.max_epochs=5", "model.width=64", "trainer.enable_progress_bar=false"
    )
    accuracies = [float(value) for value in re.findall(r"val_accuracy/text/dev.en-es (\S+)", result.stdout)]
    assert accuracies and accuracies[-1] > accuracies[0] + 0.15, result.stdout + result.stderr


@pytest.mark.parametrize(("pair", "source", "target"), [("en-zh-CN", "en", "zh-CN"), ("pt-br-en", "pt-br", "en")])
def test_the_files_say_where_a_pair_with_hyphens_divides(root, pair, source, target):
    for language in (source, target):
        (root / f"own.{language}").write_text("red\n")
    batch = only_batch(text_module(root, train="own", pairs=pair, tokenizer={"model_type": "char"}).train_dataloader())
    assert (batch.source_languages, batch.target_languages) == ([source], [target])


def test_a_pair_that_the_files_do_not_settle_is_refused(root):
    for language in ("pt", "br-fr", "pt-br", "fr"):
        (root / f"own.{language}").write_text("red\n")
    with pytest.raises(DataError, match="fit 2 of the ways"):
        text_module(root, train="own", pairs="pt-br-fr").setup("fit")
