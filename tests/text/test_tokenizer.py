import csv
import json

import numpy as np
import pytest
import sentencepiece
import torch

from speech_datamodule import DataError, Dictionary, SpeechToTextDataModule, Tokenizer, train_tokenizer
from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.tokenizer import restore_tokenizer
from tests.support.corpora import WORDS, assert_same_batches, module, only_batch, write_split, write_tsv
from tests.support.jobs import run_ranks

LINES = [" ".join(np.random.default_rng(seed).choice(WORDS, 5)) for seed in range(80)]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    return tmp_path / "a.txt"


def test_every_source_of_the_same_text_gives_the_same_pieces(tmp_path, text):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["ID", "wrd"], *enumerate(LINES)])
    (tmp_path / "a.json").write_text(json.dumps({f"u{n}": {"words": line} for n, line in enumerate(LINES)}, indent=1))
    write_tsv(
        tmp_path / "a.tsv", [{"id": n, "audio": "a", "n_frames": 1, "tgt_text": line} for n, line in enumerate(LINES)]
    )
    sources = [(text, None), ("a.csv", "wrd"), ("a.json", "words"), ("a.tsv", None)]
    first, *others = (train_tokenizer(path, column=column, vocab_size=28).pieces for path, column in sources)
    assert others == [first] * 3 and len(first) == 28 and "▁little" in first
    with pytest.raises(DataError, match=r"a.json, id 'u0'.*'wrd'"):
        train_tokenizer("a.json", column="wrd")


def test_speechbrains_options(text):
    ids = {"unk_id": 0, "bos_id": -1, "eos_id": -1, "pad_id": -1}
    options = {
        "user_symbols": ["[noise]"],
        "max_piece_length": 3,
        "add_dummy_prefix": False,
        "split_by_whitespace": False,
    }
    tokenizer = train_tokenizer(text, model_type="bpe", vocab_size=70, **ids, **options)
    assert tokenizer.pieces[:2] == ["<unk>", "[noise]"] and tokenizer.vocab_size == 73
    assert max(map(len, tokenizer.pieces[2:70])) == 3 and any("▁" in piece[1:] for piece in tokenizer.pieces)
    assert not tokenizer.split("red")[0].startswith("▁")
    assert train_tokenizer(text, model_type="char", vocab_size=5).vocab_size == 4 + len(set("".join(LINES)))


def test_the_sentence_cap_is_exact(text, caplog):
    train_tokenizer(text, model_type="char", max_sentences=7)
    assert "on 7 sentences" in caplog.text


def test_batches_of_words_and_of_characters(tmp_path, text):
    tokenizer = train_tokenizer(text, vocab_size=28)
    ids, relative = tokenizer.encode_batch(
        torch.tensor([[0, 1, 2], [9, 0, 0]]), torch.tensor([1, 1 / 3]), dict(enumerate(WORDS))
    )
    assert ids.dtype == torch.long and ids[0].tolist() == tokenizer.encode("red green blue")
    assert relative.tolist() == pytest.approx([1, len(tokenizer.encode("tall")) / ids.shape[1]])
    assert tokenizer.decode_batch(ids, relative) == [["red", "green", "blue"], ["tall"]]
    assert tokenizer.decode_batch([tokenizer.encode("one two"), []]) == [["one", "two"], []]

    (tmp_path / "spelt.txt").write_text("\n".join(" ".join(line.replace(" ", "_")) for line in LINES))
    spelt = train_tokenizer("spelt.txt", vocab_size=28, char_format=True)
    ids, _ = spelt.encode_batch(torch.tensor([[0, 1, 2, 3, 0, 1, 2]]), torch.ones(1), "red_")
    assert spelt.pieces == tokenizer.pieces and ids[0].tolist() == tokenizer.encode("red red")


@pytest.mark.parametrize("kind", ["plain", "bytes", "no prefix", "dictionary", "words"])
def test_streamed_chunks_join_to_the_whole_decode_at_any_cut(tmp_path, text, kind):
    options = {"byte_fallback": True, "vocab_size": 284} if kind in ("bytes", "dictionary") else {"vocab_size": 26}
    tokenizer, rng = train_tokenizer(text, add_dummy_prefix=kind != "no prefix", **options), np.random.default_rng(0)
    if kind in ("dictionary", "words"):
        tokenizer.save("saved")
        tokenizer = Tokenizer("saved.model" if kind == "dictionary" else None, dictionary="saved.txt")
    space = tokenizer.pieces.index("▁")
    for trial in range(400):
        stray = rng.integers(tokenizer.vocab_size, size=12).tolist()
        ids = [tokenizer.encode("red 語🙂 é tall"), stray, [space, 1, space, *stray]][trial % 3]
        stream, cuts = tokenizer.stream(), np.sort(rng.integers(len(ids) + 1, size=rng.integers(12)))
        joined = "".join(stream.decode(chunk) for chunk in np.split(np.array(ids), cuts))
        assert joined + (rest := stream.finish()) == tokenizer.decode(ids) and (trial % 3 or not rest)


def test_byte_fallback_loses_nothing(text):
    assert train_tokenizer(text, vocab_size=284, byte_fallback=True).coverage(["語 red"]).lost == {}
    coverage = train_tokenizer(text, vocab_size=28).coverage(["語 little", "little"])
    assert (coverage.lost, coverage.words, coverage.unknown_rate, coverage.tokens_per_word) == (
        {"語": 1},
        3,
        1 / 4,
        4 / 3,
    )


def test_a_saved_tokenizer_keeps_its_ids_here_and_through_its_dictionary(text):
    tokenizer = train_tokenizer({"en": text}, vocab_size=28)
    tokenizer.save("out/spm")
    expected = tokenizer.encode("north x tall")
    assert sentencepiece.SentencePieceProcessor(model_file="out/spm.model").encode("north x tall") == expected
    again = Tokenizer("out/spm.model", dictionary="out/spm.txt")
    assert again.encode("north x tall") == expected and again.pieces == tokenizer.pieces and again.languages == ["en"]


@pytest.mark.parametrize("is_path", [False, True])
def test_a_datamodule_takes_a_tokenizer_or_the_path_of_a_model(tmp_path, text, is_path):
    write_split(tmp_path / "corpus", "train", [0.2], texts=["north tall"])
    (tokenizer := train_tokenizer(text, model_type="bpe", vocab_size=30)).save("spm")
    data = module(tmp_path / "corpus", tokenizer=tmp_path / "spm.model" if is_path else tokenizer)
    expected = sentencepiece.SentencePieceProcessor(model_file="spm.model").encode("north tall", add_eos=True)
    assert only_batch(data.train_dataloader()).targets.tolist() == [expected]


def test_what_a_tokenizer_cannot_do_is_refused_or_warned_of(tmp_path, caplog):
    tokenizer = Tokenizer(dictionary=Dictionary([("a", 1)]), normalizer=lambda text: text.lower())
    with pytest.raises(DataError, match="Cannot decode the id -100"):
        tokenizer.decode([4, -100])
    with pytest.raises(DataError, match="no <lang:fr>"):
        tokenizer.encode("a", language="fr")
    with pytest.raises(DataError, match="made with a normalizer function"):
        restore_tokenizer(tokenizer.to_state(), TextSteps())
    tokenizer.save("words")
    assert "does not hold the normalizer" in caplog.text and (tmp_path / "words.txt").read_text() == "a 1\n"


def test_fairseqs_model_keeps_its_ids(reference):
    path = reference / "prompts/spm_unigram600.model"
    assert Tokenizer(path).encode("Bonjour.") == sentencepiece.SentencePieceProcessor(model_file=str(path)).encode(
        "Bonjour."
    )


def test_balancing_keeps_a_small_language_from_being_spelt_out(reference):
    def tokens_per_word(alpha):
        options = {"train": "train_en,train_ru", "mixing": {"alpha": alpha}, "tokenizer": {"vocab_size": 220}}
        return SpeechToTextDataModule(root=reference / "prompts", **options).coverage()["train_ru ru"].tokens_per_word

    assert tokens_per_word(0) < 0.7 * tokens_per_word(1)


def test_balancing_gives_a_small_language_more_of_the_pieces(tmp_path, text):
    small = [line.upper() for line in LINES[:4]]
    (tmp_path / "b.txt").write_text("\n".join(small))

    def tokens_per_word(alpha):
        tokenizer = train_tokenizer({"en": text, "xx": "b.txt"}, model_type="bpe", vocab_size=70, alpha=alpha)
        return tokenizer.coverage(small).tokens_per_word

    assert tokens_per_word(0) < 0.8 * tokens_per_word(1)


@pytest.mark.parametrize(("given", "has_hint"), [("openai/whisper-tiny", True), ("saved", True), ("a/b.model", False)])
def test_a_hugging_face_name_given_as_a_model_points_to_pretrained(tmp_path, given, has_hint):
    (tmp_path / "corpus/saved").mkdir(parents=True)
    with pytest.raises(DataError, match=given) as caught:
        module(tmp_path / "corpus", train=None, tokenizer=given).tokenizer.encode("")
    assert (f"set data.tokenizer.pretrained={given}" in str(caught.value)) == has_hint


def test_a_normalizer_applies_to_training_and_encoding_and_is_part_of_the_key(text):
    shouting = train_tokenizer(text, vocab_size=28, normalizer="upper")
    assert "▁LITTLE" in shouting.pieces and shouting.decode(shouting.encode("Red")) == "RED"
    first, second = (train_tokenizer(text, vocab_size=28, normalizer=lambda t, c=c: t.replace("l", c)) for c in "xy")
    assert "▁xittxe" in first.pieces and "▁yittye" in second.pieces


def test_subword_sampling_varies_by_draw_and_repeats_by_key(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.1] * 40, same_audio=True, texts=LINES[:20] + LINES[:1] * 20)

    def data(workers=0):
        return module(root, val="train", tokenizer={"vocab_size": 28, "sampling": 0.1}, loader={"num_workers": workers})

    assert_same_batches(data().train_dataloader(), data(2).train_dataloader())
    for loader, is_varied in ((data().train_dataloader(), True), (data().val_dataloader(), False)):
        (batch,) = loader
        assert [data().tokenizer.decode(ids) for ids in batch.targets[:3]] == batch.texts[:3]
        assert (
            len({tuple(ids.tolist()) for ids, text in zip(batch.targets, batch.texts, strict=True) if text == LINES[0]})
            > 1
        ) == is_varied
    with pytest.raises(DataError, match="unigram"):
        list(module(root, tokenizer={"model_type": "bpe", "vocab_size": 28, "sampling": 0.1}).train_dataloader())


def train_on_this_rank(text):
    import logging

    logging.getLogger("speech_datamodule").addHandler(logging.FileHandler(text.parent / "log"))
    return train_tokenizer(text, vocab_size=28, cache_dir=text.parent / "cache").pieces


def test_called_from_every_rank_it_trains_once(text):
    first, *others = run_ranks(3, train_on_this_rank, text)
    assert others == [first, first] and (text.parent / "log").read_text().count("Training a") == 1
