"""SentencePiece models from other toolkits, trained with the options that those toolkits pass."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch

from speech_datamodule import DataError, SpeechToTextDataModule, TextDataModule, Tokenizer, binarize
from speech_datamodule.text import tokenizer as tokenizer_module
from speech_datamodule.text.special_ids import declared_ids
from tests.support.corpora import WORDS, assert_same_batches, module, only_batch, varied, write_split
from tests.support.jobs import fit
from tests.support.pretrained import rows_of
from tests.support.resuming import SaveAt

SIZE = 26
TEXTS = ["red", "north tall one"]
NO_ENDS = {"bos_id": -1, "eos_id": -1}
TOOLKITS = {
    "icefall": {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, **NO_ENDS},
    "only a blank": {"control_symbols": ["<blank>"], "unk_id": 1, **NO_ENDS},
    "nemo": NO_ENDS,
    "nemo with padding": {"pad_id": 1, **NO_ENDS},
    "plain": {},
    "fairseq": {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3, "user_defined_symbols": ["<blank>"]},
}


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path, "train", varied(2), texts=TEXTS)
    return tmp_path


def trained(root, toolkit):
    lines = (" ".join(np.random.default_rng(seed).choice(WORDS, 5)) for seed in range(80))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=root / "spm", vocab_size=SIZE, minloglevel=2, **TOOLKITS[toolkit]
    )
    return sentencepiece.SentencePieceProcessor(model_file=str(root / "spm.model"))


def as_released(patch):
    patch.setattr(tokenizer_module, "own_ids", lambda processor, **_: declared_ids(processor))


@pytest.mark.parametrize(
    ("toolkit", "targets", "given", "blank", "pad", "end", "size"),
    [
        ("icefall", "ctc", None, 0, 0, [], SIZE),
        ("icefall", "seq2seq", None, 0, 0, [1], SIZE),
        ("only a blank", "ctc", None, 0, 0, [], SIZE),
        ("only a blank", "seq2seq", None, 0, 0, [SIZE], SIZE + 1),
        ("nemo", "ctc", None, SIZE, SIZE, [], SIZE + 1),
        ("nemo with padding", "ctc", None, SIZE, 1, [], SIZE + 1),
        ("nemo", "seq2seq", None, SIZE, SIZE + 1, [SIZE + 2], SIZE + 3),
        ("nemo", "ctc", 0, 0, 0, [], SIZE),
        ("plain", "ctc", None, 1, SIZE, [], SIZE + 1),
        ("plain", "ctc", SIZE, SIZE, SIZE, [], SIZE + 1),
        ("fairseq", "seq2seq", None, 0, 1, [2], SIZE),
    ],
)
def test_a_model_keeps_its_blank_and_its_size(root, toolkit, targets, given, blank, pad, end, size):
    theirs = trained(root, toolkit)
    data = module(root, targets=targets, tokenizer={"model": "spm.model", "blank_id": given})
    batch = only_batch(data.train_dataloader())
    assert rows_of(batch) == {f"train{n}": theirs.encode(text) + end for n, text in enumerate(TEXTS)}
    for tokenizer in (data.tokenizer, pickle.loads(pickle.dumps(data.tokenizer))):
        assert (tokenizer.blank_id, tokenizer.pad_id, tokenizer.vocab_size) == (blank, pad, size)
        assert len(tokenizer.pieces) == size
    if blank != theirs.unk_id():
        assert [data.tokenizer.decode([blank, *row]) for row in batch.targets.tolist()] == batch.texts


def test_an_object_is_treated_as_its_file_is(root):
    trained(root, "nemo")
    assert module(root, targets="ctc", tokenizer=Tokenizer(root / "spm.model")).vocab_size == SIZE + 1
    chosen = module(root, targets="ctc", tokenizer={"model": "spm.model", "blank_id": 0}).tokenizer
    assert module(root, targets="ctc", tokenizer=chosen).tokenizer.blank_id == 0


def test_text_never_gives_the_blank_or_the_end_token(root):
    theirs = trained(root, "icefall")
    tokenizer, text = Tokenizer(root / "spm.model"), "red<blk> one<sos/eos>"
    expected = [*theirs.encode("red"), 2, *theirs.encode("one"), 2]
    assert tokenizer.encode(text) == expected
    assert not {0, 1} & set(tokenizer.sample(text, np.random.default_rng(0), 0.1))
    Path("lines").write_text(text)
    binarize("lines", (found := []).extend, model=tokenizer)
    assert found == [*expected, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "spm.model", "blank_id": 9}, f"not a special piece.* or {SIZE} for"),
        ({"model": "spm.model", "blank_id": SIZE + 1}, "not a special piece"),
        ({"model": "spm.model", "blank_id": -1}, "not a special piece"),
        ({"blank_id": 0}, "applies only to a `model`"),
    ],
)
def test_a_blank_that_cannot_be_one_is_refused(root, options, message):
    trained(root, "nemo")
    with pytest.raises(DataError, match=message):
        module(root, tokenizer=options).summary()


class Subclass(Tokenizer):
    pass


@pytest.mark.parametrize(("toolkit", "targets", "kind"), [("icefall", "seq2seq", Subclass), ("nemo", "ctc", str)])
def test_a_run_that_began_with_added_ids_keeps_them(root, monkeypatch, toolkit, targets, kind):
    def make():
        return module(root, targets=targets, tokenizer=kind(root / "spm.model"), batching={"max_rows": 1})

    trained(root, toolkit)
    with monkeypatch.context() as patch:
        as_released(patch)
        unbroken = fit(make(), max_epochs=1, callbacks=[saver := SaveAt(root)]).batches()
    assert_same_batches(fit(data := make(), next(iter(saver.saved)), max_epochs=1).batches(), unbroken[1:])
    assert (data.tokenizer.blank_id, data.vocab_size) == (SIZE, SIZE + 3)


def test_a_checkpoint_holds_the_models_own_ids(root):
    trained(root, "nemo")
    data = module(root, targets="ctc", tokenizer={"model": "spm.model", "blank_id": 0})
    only_batch(data.train_dataloader())
    torch.save({"SpeechToTextDataModule": data.state_dict()}, "a.ckpt")
    (root / "spm.model").unlink()
    tokenizer = SpeechToTextDataModule.from_checkpoint("a.ckpt").tokenizer
    assert (tokenizer.blank_id, tokenizer.vocab_size) == (0, SIZE)


@pytest.mark.parametrize(("is_released", "end"), [(True, SIZE + 2), (False, 1)])
def test_binarized_text_opens_with_either_end_token(root, monkeypatch, is_released, end):
    theirs = trained(root, "icefall")
    Path("lines").write_text("red one\n")
    with monkeypatch.context() as patch:
        if is_released:
            as_released(patch)
        binarize("lines", root / "stored", model=root / "spm.model")
    data = TextDataModule(root=root, train="stored", tokenizer={"model": "spm.model"}, loader={"num_workers": 0})
    batch = only_batch(data.train_dataloader())
    assert batch.targets.tolist() == [[*theirs.encode("red one"), end]] and batch.prev_output_tokens[0, 0] == end
