"""Text that a given tokenizer cannot spell."""

import pytest
import torch

from speech_datamodule import DataError, Tokenizer, train_tokenizer
from speech_datamodule.pipeline import counting, unknown_tokens
from tests.support.corpora import WORDS, module, write_split, write_tsv
from tests.support.jobs import ids_of
from tests.support.pretrained import save_ctc_vocabulary
from tests.support.tools import check
from tests.tasks.test_text import text_module


class Own(Tokenizer):
    pass


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    (root / "words.txt").write_text("\n".join(WORDS))
    train_tokenizer(root / "words.txt", model_type="char").save(root / "spm")
    (root / "dict.txt").write_text("".join(f"{word} 1\n" for word in WORDS))
    return root


def write_texts(root, texts, name="train"):
    return write_split(root, name, [0.2] * len(texts), texts=texts, same_audio=True)


def planned(data):
    return sorted(row for batch in data.plan() for row in batch.tolist())


@pytest.mark.parametrize("kind", ["model", "dictionary", "pretrained", "object", "subclass"])
def test_rows_that_no_sample_would_find_are_counted(root, kind, monkeypatch):
    monkeypatch.setattr(counting, "_ROWS_AT_ONCE", 256)
    save_ctc_vocabulary(root / "letters")
    tokenizer = {
        "model": {"model": "spm.model"},
        "dictionary": {"dictionary": "dict.txt"},
        "pretrained": {"pretrained": "letters", "normalizer": "upper"},
        "object": Tokenizer(root / "spm.model"),
        "subclass": Own(root / "spm.model"),
    }[kind]
    write_texts(root, ["one two"] * 593 + ["one twö"] * 7)
    with pytest.raises(DataError, match=r"7 of 600 rows \(1\.2%\) have unknown tokens.*'train593'.*'twö'.*=drop"):
        module(root, tokenizer=tokenizer).train_dataloader()
    assert planned(module(root, tokenizer=tokenizer, filter={"unknown_tokens": "drop"})) == list(range(593))
    assert planned(module(root, tokenizer=tokenizer, filter={"unknown_tokens": "keep"})) == list(range(600))


def test_a_few_rows_and_evaluation_get_a_warning_and_are_counted_once(root, caplog, monkeypatch):
    write_texts(root, ["one"] * 198 + ["öne"] * 2)
    write_texts(root, ["öne"] * 2, "dev")
    data = module(root, val="dev", tokenizer="spm.model")
    assert len(planned(data)) == 200 and len(ids_of(data.val_dataloader())) == 2
    assert "2 of 200 rows" in caplog.text and "dev.tsv: 2 of 2 rows" in caplog.text
    monkeypatch.setattr(unknown_tokens, "encode_texts", None)
    assert len(planned(module(root, tokenizer="spm.model"))) == 200


def test_a_small_language_is_judged_alone_and_excluded_rows_are_not(root):
    rows = write_texts(root, ["да", "да", *["one"] * 300, "öne"])
    write_tsv(root / "train.tsv", [row | {"tgt_lang": "ru" if row["tgt_text"] == "да" else "en"} for row in rows])
    with pytest.raises(DataError, match="2 of 2 rows in ru"):
        module(root, tokenizer="spm.model").plan()
    (root / "exclude.txt").write_text("train0\ntrain1\n")
    for choice, end in (("refuse", 303), ("drop", 302)):
        data = module(root, tokenizer="spm.model", filter={"exclude": "exclude.txt", "unknown_tokens": choice})
        assert planned(data) == list(range(2, end))


def test_the_suggested_normalizer_works(root, tmp_path):
    write_texts(root, ["One, two!", "Red"])
    with pytest.raises(DataError, match=r"Adding \[remove_punctuation,lower\]"):
        module(root, tokenizer="spm.model").plan()
    summary, errors = check(module(root, tokenizer="spm.model"), tmp_path / "check")
    assert errors == 1 and "unknown tokens" in summary
    assert planned(module(root, tokenizer={"model": "spm.model", "normalizer": ["remove_punctuation", "lower"]})) == [
        0,
        1,
    ]


def test_a_dictionarys_words_may_be_spaced_in_any_way(root):
    write_texts(root, ["one  two", "one <unk>", "one four", "red", "<unk> five"])
    data = module(root, tokenizer={"dictionary": "dict.txt"}, filter={"unknown_tokens": "drop"})
    assert planned(data) == [0, 1, 3]


def test_an_unchanged_run_resumes(root, caplog):
    write_texts(root, ["öne", "twö"])
    first, resumed = (module(root, tokenizer="spm.model") for _ in range(2))
    first.setup("fit")
    resumed.load_state_dict(first.state_dict())
    assert sorted(ids_of(resumed.train_dataloader())) == ["train0", "train1"]
    assert "a new one would be refused: The tokenizer cannot spell" in caplog.text


def test_raw_text_is_counted_on_both_sides_but_a_written_unknown_is_not(root):
    (root / "train.en-fr.en").write_text("one <unk>\n\nred four <unk>\ntwo\nfive\n")
    (root / "train.en-fr.fr").write_text("one\ntwo\nred\ntrois\none\n")
    options = {"train": "train", "pairs": "en-fr", "tokenizer": {"dictionary": "dict.txt"}}
    with pytest.raises(DataError, match=r"en-fr\.en: 2 of 5 rows.*line 3.*'four'"):
        text_module(root, **options).train_dataloader()
    assert planned(text_module(root, filter={"unknown_tokens": "drop"}, **options)) == [0, 1]


def test_a_checkpoints_tokenizer_is_counted_on_all_new_text_and_on_no_other(root, tmp_path, caplog):
    def tuned(train, **options):
        (data := module(root, train=train, **options)).use_checkpoint(tmp_path / "last.ckpt")
        return planned(data)

    # The tokenizer is told to leave out the rarest characters, which two rows have.
    write_texts(root, ["one two " * 20] * 8 + ["one é", "one à"])
    write_texts(root, ["one"] * 593 + ["öne"] * 7, "more")
    (first := module(root, tokenizer={"model_type": "char", "character_coverage": 0.98})).setup("fit")
    assert first.tokenizer.unk_id in first.tokenizer.encode("é")
    torch.save({"SpeechToTextDataModule": first.state_dict()}, tmp_path / "last.ckpt")
    assert len(tuned("train", seed=5)) == 10 and "cannot spell" not in caplog.text
    with pytest.raises(DataError, match=r"more\.tsv: 7 of 600 rows.*'öne'.*is the checkpoint's.*=drop"):
        tuned(["train", "more"])
    assert tuned("more", filter={"unknown_tokens": "drop"}) == list(range(593))
