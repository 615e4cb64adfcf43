import io

import pytest
import sentencepiece

from speech_datamodule import DataError, Tokenizer
from tests.support.corpora import WORDS, module, only_batch, write_split, write_tsv


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def models(root):
    return sorted((root.parent / "cache").glob("**/*.model"))


def test_the_key_is_the_text_and_the_options(root):
    rows = write_split(root, "train", [0.1] * 40, same_audio=True)

    def count_after(**options):
        module(root, tokenizer={"vocab_size": 28, **options}).prepare_data()
        return len(models(root))

    assert count_after() == 1
    made = models(root)[0].stat().st_mtime_ns
    write_tsv(root / "train.tsv", [row | {"speaker": "other"} for row in rows])
    assert count_after() == 1 and models(root)[0].stat().st_mtime_ns == made
    assert count_after(vocab_size=27) == 2
    assert count_after(model_type="bpe") == 3
    write_tsv(root / "train.tsv", [rows[0] | {"tgt_text": "tall tale"}, *rows[1:]])
    assert count_after() == 4


def test_two_caches_hold_the_same_bytes(root):
    write_split(root, "train", [0.1] * 60, same_audio=True)
    for name in "ab":
        module(
            root, cache_dir=root.parent / "cache" / name, tokenizer={"vocab_size": 28, "max_sentences": 50}
        ).prepare_data()
    first, second = models(root)
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("texts", "size", "bound"),
    [
        (["a b", "b c", "c d"], 8000, r"at most \d+"),
        (["".join(map(chr, range(0x4E00, 0x4E00 + 200)))], 50, "at least 205"),
    ],
)
def test_an_impossible_size_names_our_key_and_the_bound(root, texts, size, bound):
    write_split(root, "train", [0.1] * len(texts), texts=texts)
    with pytest.raises(DataError, match=f"data.tokenizer.vocab_size is {size}.*{bound}"):
        module(root, tokenizer={"vocab_size": size}).prepare_data()
    assert not models(root)


@pytest.mark.parametrize("most", [None, 50])
@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
def test_rare_characters_are_known_and_text_stays_as_written(root, kind, most):
    texts = ["Straße… ﬁn <lang:de>", *[" ".join(WORDS)] * 3000]
    write_split(root, "train", [0.1] * len(texts), same_audio=True, texts=texts, language="de")
    write_split(root, "dev", [0.1], texts=texts, language="de")
    data = module(root, val="dev", tokenizer={"model_type": kind, "vocab_size": 32, "max_sentences": most})
    batch, tokenizer = only_batch(data.val_dataloader()), data.tokenizer
    target = batch.targets[0].tolist()
    assert batch.texts == texts[:1] and tokenizer.decode(target) == texts[0] and tokenizer.unk_id not in target
    assert target[0] == tokenizer.tag_id("de") and target.count(target[0]) == 1 and target[-1] == tokenizer.eos_id
    assert (tokenizer.bos_id, tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id, tokenizer.blank_id) == (
        0,
        1,
        2,
        3,
        0,
    )


def test_ctc_targets_have_no_tag_no_end_and_no_decoder_inputs(root):
    write_split(root, "train", [0.2], language="en", texts=["ab"])
    data = module(root, targets="ctc")
    batch = only_batch(data.train_dataloader())
    assert batch.targets.tolist() == [data.tokenizer.encode("ab")] and batch.prev_output_tokens is None
    assert batch.targets.min() > data.tokenizer.tag_id("en")


def test_a_language_with_no_tag_is_unknown_in_evaluation_and_refused_in_training(root, caplog):
    write_split(root, "train", [0.2], language="en")
    write_split(root, "dev", [0.2], language="fr")
    data = module(root, val="dev")
    assert only_batch(data.val_dataloader()).targets[0, 0] == 3
    assert "no tag for 'fr'" in caplog.text
    with pytest.raises(DataError, match=r"no tag for 'fr' in .*dev\.tsv"):
        list(module(root, train="dev", tokenizer=data.tokenizer).train_dataloader())


def test_a_foreign_model_gets_its_missing_ids_past_its_end(root):
    model = io.BytesIO()
    options = {"vocab_size": 22, "bos_id": -1, "eos_id": -1, "minloglevel": 2, "model_type": "bpe"}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(WORDS), model_writer=model, **options)
    write_split(root, "train", [0.3, 0.2], language="en", texts=["red green", "one"])
    (root / "theirs.model").write_bytes(model.getvalue())
    data = module(root, tokenizer={"model": "theirs.model"})
    ours, theirs = data.tokenizer, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert sorted([ours.bos_id, ours.pad_id, ours.eos_id]) == [22, 23, 24] and data.vocab_size == 25
    assert ours.blank_id >= 22
    targets = only_batch(data.train_dataloader()).targets
    assert targets[0].tolist() == [*theirs.encode("red green"), ours.eos_id] and ours.decode(targets[1]) == "one"
    assert not models(root)


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "words.model").write_text("not a model")
    with pytest.raises(DataError, match=r"words\.model is not a SentencePiece model"):
        Tokenizer(tmp_path / "words.model")


class Bytes:
    """As in Whisper, padding is the end token and decoding starts from a token of its own."""

    vocab_size, pad_id, bos_id, eos_id, unk_id, blank_id, decoder_start_id = 260, 256, 257, 256, 256, 257, 258

    def __init__(self, shift=0):
        self.shift = shift

    def encode(self, text, language=None):
        return [259] * bool(language) + [byte + self.shift for byte in text.encode()]

    def decode(self, ids):
        return bytes(token - self.shift for token in ids if token < 256).decode()


def test_a_users_tokenizer_is_used_as_given(root):
    write_split(root, "train", [0.3, 0.2], language="en", texts=["ab", "c"])
    tokenizer = Bytes()
    data = module(root, tokenizer=tokenizer)
    batch = only_batch(data.train_dataloader())
    assert data.tokenizer is tokenizer and not models(root)
    assert batch.targets.tolist() == [[259, 97, 98, 256], [259, 99, 256, 256]] and batch.target_lengths.tolist() == [
        4,
        3,
    ]
    assert batch.prev_output_tokens.tolist() == [[258, 259, 97, 98], [258, 259, 99, 256]]
    with pytest.raises(DataError, match="blank_id"):
        module(root, tokenizer=object())
