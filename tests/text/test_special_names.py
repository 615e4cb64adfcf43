"""Text that spells the name of a special token."""

from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from speech_datamodule import Dictionary, SpeechToTextDataModule, TextDataModule, Tokenizer, binarize, train_tokenizer
from tests.support.corpora import WORDS, module, only_batch, write_split
from tests.support.jobs import fit

KINDS = ["unigram", "bpe", "char"]
LINE = "<unk> red <unk> <unk> one<unk>"


def lines_with(symbol, count=200):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice([*WORDS, symbol], 6)) for _ in range(count)]


def trained(symbol="<unk>", **options):
    Path("train.txt").write_text("\n".join(lines_with(symbol)))
    return train_tokenizer("train.txt", **{"vocab_size": 32, "user_symbols": [symbol], **options})


def warnings(caplog):
    return [message for message in caplog.messages if "data.tokenizer.user_symbols" in message]


@pytest.mark.parametrize("kind", KINDS)
def test_a_listed_unk_is_one_token_with_the_same_id_in_every_saved_form(kind, caplog):
    tokenizer = trained(model_type=kind)
    ids = tokenizer.encode(LINE)
    assert ids.count(4) == 4 and 3 not in ids and tokenizer.unk_id == 3 and not warnings(caplog)
    tokenizer.save("spm")
    assert sentencepiece.SentencePieceProcessor(model_file="spm.model").encode(LINE) == ids
    saved = Path("spm.txt").read_text().splitlines()
    assert saved[0] == "<unk> 1 #fairseq:overwrite" and len(saved) == tokenizer.vocab_size - 4

    for form in (tokenizer, Tokenizer("spm.model"), Tokenizer("spm.model", dictionary="spm.txt")):
        assert form.encode(LINE) == ids and form.decode(ids) == LINE and form.pieces == tokenizer.pieces
        stream = form.stream()
        assert "".join(stream.decode([token]) for token in ids) == LINE
        assert form.decode(form.encode("red語<unk>")) == "red ⁇ <unk>"
        assert (form.coverage([LINE]).unknown, form.coverage([LINE]).lost) == (0, {})
        form.save("again")
        assert Path("again.txt").read_text().splitlines() == saved


@pytest.mark.parametrize("options", [{"byte_fallback": True, "vocab_size": 290}, {"max_sentences": 20}, {"unk_id": 6}])
def test_a_listed_unk_goes_with_other_options(options):
    tokenizer = trained(model_type="bpe", **options)
    tokenizer.save("spm")
    for form in (tokenizer, Tokenizer("spm.model", dictionary="spm.txt")):
        assert form.split(LINE).count("<unk>") == 4 and form.decode(form.encode(LINE)) == LINE
        assert form.unk_id not in form.encode(LINE)


def test_binarizing_tells_a_listed_unk_from_an_unknown_character():
    tokenizer = trained()
    tokenizer.save("spm")
    Path("raw").write_text("<unk>語\n", encoding="utf-8")
    Path("split").write_text("▁ <unk> 語\n", encoding="utf-8")
    for name, options in [
        ("raw", {"model": "spm.model"}),
        ("raw", {"model": "spm.model", "dictionary": "spm.txt"}),
        ("split", {"dictionary": "spm.txt"}),
    ]:
        found = []
        summary = binarize(name, found.extend, **options)
        assert found == [tokenizer.pieces.index("▁"), 4, 3, 2] and summary.replaced == {"語": 1}


def test_a_dictionary_with_only_its_own_unk_still_decodes_the_text():
    trained(model_type="char").save("spm")
    tokenizer = Tokenizer("spm.model", dictionary=Dictionary([("▁", 1), ("e", 1)]))
    assert tokenizer.encode("e <unk>") == [4, 5, 4, 3] and tokenizer.decode([4, 5, 4, 3]) == "e <unk>"


def test_a_listed_unk_reaches_batches_and_checkpoints(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.2, 0.3], texts=["a <unk>", "<unk> b <unk>"])
    data = module(root, val="train", targets="ctc", tokenizer={"model_type": "char", "user_symbols": ["<unk>"]})
    fit(data, max_steps=1).trainer.save_checkpoint("last.ckpt")
    for one in (data, SpeechToTextDataModule.from_checkpoint("last.ckpt", cache_dir=tmp_path / "other")):
        batch = only_batch(one.val_dataloader())
        for text, ids in zip(batch.texts, batch.targets.tolist(), strict=True):
            assert ids.count(4) == text.count("<unk>") and one.tokenizer.decode(ids) == text


def test_a_listed_unk_reaches_text_batches():
    Path("train.txt").write_text("a <unk>\n")
    options = {"tokenizer": {"model_type": "char", "user_symbols": ["<unk>"]}, "loader": {"num_workers": 0}}
    data = TextDataModule(train="train", **options)
    (ids,) = only_batch(data.train_dataloader()).targets.tolist()
    assert [data.tokenizer.pieces[token] for token in ids] == ["▁", "a", "▁", "<unk>", "</s>"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_unlisted_unk_is_split_and_warned_of_once(kind, caplog):
    for _ in range(2):
        tokenizer = trained(model_type=kind, user_symbols=[])
    assert tokenizer.pieces[3] == "<unk>" and "<unk>" not in tokenizer.split(LINE)
    assert len(warnings(caplog)) == 1


@pytest.mark.parametrize(("last", "count"), [("<UNK>", 1), ("unk", 0)])
def test_the_warning_follows_all_of_the_normalized_text(caplog, last, count):
    Path("train.txt").write_text("\n".join([last, *WORDS]))
    train_tokenizer("train.txt", model_type="char", normalizer="lower", max_sentences=2)
    assert len(warnings(caplog)) == count


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("symbol", "name", "asked"), [("<s>", "bos_id", 0), ("<pad>", "pad_id", 1), ("</s>", "eos_id", 2)]
)
def test_a_listed_marker_is_text_and_never_the_marker_itself(kind, symbol, name, asked, caplog):
    tokenizer, line = trained(symbol, model_type=kind), f"red {symbol} one"
    last = tokenizer.vocab_size - 1
    assert getattr(tokenizer, name) == last and tokenizer.encode(line).count(asked) == 1
    assert len(warnings(caplog)) == 1 and name in warnings(caplog)[0]
    tokenizer.save("spm")
    loaded = Tokenizer("spm.model", dictionary="spm.txt")
    assert loaded.encode(line) == [last if token == asked else token for token in tokenizer.encode(line)]
    for form in (tokenizer, loaded):
        assert form.decode([form.bos_id, *form.encode(line), form.eos_id, form.pad_id]) == line
