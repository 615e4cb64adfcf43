"""Lists of steps, and a `_target_` wherever Python takes a function."""

import sys

import numpy as np
import pytest

from speech_datamodule import DataError, SpeechToTextDataModule, TextDataModule, Tokenizer, compose_datamodule
from speech_datamodule.cli.main import main
from tests.support.corpora import module, only_batch, open_state, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.resuming import SaveAt

HERE = "tests.text.test_normalizers"


def swapped(text, old="a", new="b"):
    return text.replace(old, new)


def letters(line):
    return list(line.strip())


class Swapper:
    def __init__(self, new):
        self.new = new

    def __call__(self, text):
        return text.replace("a", self.new)


def make_swapper(new="m"):
    return Swapper(new)


def read_pairs(path):
    return [dict(zip(("audio", "text"), line.split("="), strict=True)) for line in path.read_text().splitlines()]


def composed(tmp_path, *overrides, text="Ａ cat, isn't it?"):
    write_split(tmp_path, "train", [0.2], texts=[text])
    return compose_datamodule("data.train=train", "data.loader.num_workers=0", *overrides)


def spelt(data):
    return data.tokenizer.decode(only_batch(data.train_dataloader()).targets[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it isn't “well-known”…", "Well it isn't well known"),
        ("l’été ' ¿Qué?", "l'été Qué"),
        ("She said ‘don’t go’, and the dogs’ owner left.", "She said don't go and the dogs' owner left"),
        ("‘Hawai‘i’ va o‘zbek, ‚ja‘", "Hawai‘i va o‘zbek ja"),
        ("Una pel·lícula · 马丁·路德", "Una pel·lícula 马丁 路德"),
        ("Ինչո՞ւ, ափսո՜ս։", "Ինչու ափսոս"),
        ("צה״ל ״שלום״", "צה״ל שלום"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("مَرْحَبًا، بِكَ؟", "مَرْحَبًا بِكَ"),
        ("น้ำ e\u0301 你好。", "น้ำ e\u0301 你好"),
    ],
)
def test_removing_punctuation_keeps_apostrophes_and_marks(tmp_path, text, expected):
    (tmp_path / "dict.txt").write_text("a 1\n")
    assert Tokenizer(dictionary="dict.txt", normalizer=["remove_punctuation"]).normalize(text) == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("normalizer=[nfkc,lower,remove_punctuation]", "a cat isn't it"),
        (r"normalizer=[nfkc,{pattern: '(\w+)\?', replacement: '<\1>'},upper]", "A CAT, ISN'T <IT>"),
        (f"normalizer._target_={HERE}.swapped", "Ａ cbt, isn't it?"),
        (f"normalizer={{_target_: {HERE}.swapped, new: u}}", "Ａ cut, isn't it?"),
        (f"normalizer=[nfkc,lower,{{_target_: {HERE}.Swapper, new: o}}]", "o cot, isn't it?"),
        (f"normalizer._target_={HERE}.make_swapper", "Ａ cmt, isn't it?"),
        ("normalizer._target_=builtins.str.title", "Ａ Cat, Isn'T It?"),
        (f"pre_tokenizer._target_={HERE}.swapped", "Ａ cbt, isn't it?"),
    ],
)
def test_the_config_normalises_targets_and_leaves_the_texts(tmp_path, override, expected):
    data = composed(tmp_path, "data.tokenizer.model_type=char", f"data.tokenizer.{override}")
    assert spelt(data) == expected and only_batch(data.train_dataloader()).texts == ["Ａ cat, isn't it?"]


def test_the_config_takes_a_reader_and_a_source_of_tokens(tmp_path):
    (tmp_path / "pairs.list").write_text("train_0.wav=abba\n")
    reader = ["data.train=pairs.list", f"data.manifest.format._target_={HERE}.read_pairs"]
    assert spelt(composed(tmp_path, "data.tokenizer.model_type=char", *reader)) == "abba"
    data = composed(tmp_path, "data=text_to_speech", "data.tokens._target_=builtins.str.split", text="ab cd")
    assert list(data.phones)[2:] == ["ab", "cd"]


def test_a_checkpoint_holds_steps_and_never_imports_a_function(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.2], texts=["A b"])
    steps = ["lower", {"pattern": "b", "replacement": "c"}]
    for name, normalizer in (("plain", steps), ("own", [*steps, {"_target_": f"{HERE}.swapped"}])):
        data = module(root, tokenizer={"model_type": "char", "normalizer": normalizer})
        fit(data, max_steps=1, callbacks=[SaveAt(tmp_path / name)])
    plain, own = (tmp_path / name / "1-on_train_batch_end.ckpt" for name in ("plain", "own"))
    assert SpeechToTextDataModule.from_checkpoint(plain).tokenizer.normalize("A B") == "a c"
    with pytest.raises(DataError, match="tokenizer"):
        SpeechToTextDataModule.from_checkpoint(own).tokenizer.encode("a")
    again = SpeechToTextDataModule.from_checkpoint(own, tokenizer={"normalizer": [*steps, swapped]})
    assert again.tokenizer.normalize("A B") == "b c"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("normalizer=[lowercase]", "no step 'lowercase'.*lower"),
        ("normalizer=[{pattern: '(', replacement: ''}]", "`re` refuses"),
        ("normalizer=[{pattern: a}]", "replacement"),
        ("normalizer._target_=no.such", "cannot find no.such"),
        ("normalizer._target_=math.pi", "math.pi"),
    ],
)
def test_a_wrong_step_names_its_key(override, message):
    with pytest.raises(DataError, match=f"(?s)data.tokenizer.normalizer.*{message}"):
        compose_datamodule(f"data.tokenizer.{override}")


def test_binarize_takes_a_function_that_splits(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("abba\n")
    (tmp_path / "dict.txt").write_text("a 2\nb 2\n")
    overrides = ["input=a.txt", "dictionary=dict.txt", "output=out", f"split._target_={HERE}.letters"]
    monkeypatch.setattr(sys, "argv", ["", "binarize", *overrides])
    main()
    assert np.fromfile(tmp_path / "out.bin", np.uint16).tolist() == [4, 5, 5, 4, 2]


def test_a_function_that_gives_no_text_is_named(tmp_path):
    with pytest.raises(DataError, match=r"len of data.tokenizer returned .* Make it return text"):
        spelt(composed(tmp_path, "data.tokenizer.model_type=char", "data.tokenizer.normalizer._target_=builtins.len"))


@pytest.mark.parametrize("override", ["._target_=my.clean", "={_target_: my.clean}"])
def test_a_function_cannot_be_merged_into_a_list(override):
    with pytest.raises(DataError, match="give a whole list"):
        compose_datamodule("data.tokenizer.normalizer=[lower]", f"data.tokenizer.normalizer{override}")


def test_a_checkpoint_keeps_its_normalizer_and_says_so(tmp_path, caplog):
    write_split(root := tmp_path / "corpus", "train", [0.2], texts=["A b"])
    fit(
        module(root, tokenizer={"model_type": "char", "normalizer": "lower"}),
        max_steps=1,
        callbacks=[saver := SaveAt(tmp_path)],
    )
    path = next(iter(saver.saved))
    assert (
        SpeechToTextDataModule.from_checkpoint(path, tokenizer={"normalizer": "lower"}).tokenizer.normalize("A") == "a"
    )
    with pytest.raises(DataError, match="was given `tokenizer`"):
        SpeechToTextDataModule.from_checkpoint(path, tokenizer={"normalizer": "upper"})
    data = module(root, tokenizer={"model_type": "char", "normalizer": "upper"})
    data.use_checkpoint(path)
    assert data.tokenizer.normalize("A") == "a" and "keeps its own normalizer" in caplog.text


@pytest.mark.parametrize(("step", "expected"), [("lower", ["izmir ılık", "it is"]), ("upper", ["İZMİR ILIK", "IT IS"])])
@pytest.mark.parametrize("language", ["tr", "tr-TR", "Turkish", "az"])
def test_case_follows_each_rows_language(tmp_path, step, expected, language):
    rows = write_split(tmp_path, "train", [0.5, 0.4], texts=["İzmir [NOISE]Ilık", "It is"])
    rows = [{"audio": row["audio"], "text": row["tgt_text"]} for row in rows]
    write_tsv(tmp_path / "train.tsv", [rows[0] | {"language": language}, rows[1] | {"language": "en"}])
    steps = [{"pattern": r"\[NOISE\]", "replacement": ""}, step]
    data = module(tmp_path, targets="ctc", tokenizer={"model_type": "char", "normalizer": steps})
    batch = only_batch(data.train_dataloader())
    assert [
        data.tokenizer.decode(ids[:n]) for ids, n in zip(batch.targets, batch.target_lengths, strict=True)
    ] == expected
    assert list(map(data.tokenizer.normalize, batch.texts, batch.target_languages)) == expected
    assert {piece for piece in data.tokenizer.pieces if len(piece) == 1} == set("".join(expected).replace(" ", "▁"))


def test_raw_text_is_binarized_by_its_language(tmp_path):
    (tmp_path / "train.tr").write_text("İzmir Ilık\n")
    tokenizer = {"model_type": "char", "normalizer": "lower"}
    data = TextDataModule(train="train", pairs=["tr"], tokenizer=tokenizer, loader={"num_workers": 0})
    assert spelt(data) == "izmir ılık"


def test_turkish_speech_needs_the_language_of_its_text(tmp_path):
    (row,) = write_split(tmp_path, "train", [0.5])
    write_tsv(tmp_path / "train.tsv", [{"audio": row["audio"], "text": "I", "source_language": "tr"}])
    with pytest.raises(DataError, match="does not say which language its text is in"):
        module(tmp_path, tokenizer={"model_type": "char", "normalizer": "lower"}).train_dataloader()


@pytest.mark.parametrize(
    ("step", "text", "expected"),
    [
        ("lower", "ÌÍĨ ĮI", "i\u0307\u0300i\u0307\u0301i\u0307\u0303 įi"),
        ("lower", "J\u0303 Į\u0301 I\u0328\u0303 I\u0328", "j\u0307\u0303 į\u0307\u0301 i\u0307\u0328\u0303 i\u0328"),
        ("upper", "i\u0307\u0300 j\u0307\u0303 i\u0328\u0307\u0301 e\u0307", "I\u0300 J\u0303 I\u0328\u0301 E\u0307"),
    ],
)
def test_lithuanian_keeps_the_dot_of_an_accented_i(tmp_path, step, text, expected):
    """The expected values are ICU's."""
    rows = [{"audio": row["audio"], "text": text} for row in write_split(tmp_path, "train", [0.5, 0.4])]
    write_tsv(tmp_path / "train.tsv", [rows[0] | {"language": "lt"}, rows[1] | {"language": "it"}])
    options = {"targets": "ctc", "tokenizer": {"model_type": "char", "normalizer": step}}
    data = module(tmp_path, **options)
    batch = only_batch(data.train_dataloader())
    assert list(map(data.tokenizer.decode, batch.targets)) == [expected, getattr(text, step)()]
    write_tsv(tmp_path / "train.tsv", [rows[0] | {"source_language": "lt"}])
    with pytest.raises(DataError, match="does not say which language its text is in"):
        module(tmp_path, **options).train_dataloader()
    write_tsv(tmp_path / "train.tsv", [rows[0] | {"source_language": "lt", "text": "Į Iš"}])
    assert len(module(tmp_path, **options).plan()) == 1


def test_a_stored_tokenizer_keeps_the_steps_that_it_was_made_with(tmp_path):
    write_split(tmp_path, "train", [0.5])
    options = {"tokenizer": {"model_type": "char", "normalizer": ["lower", "remove_punctuation"]}}
    (data := module(tmp_path, **options)).setup("fit")
    state = open_state(data)
    assert data.tokenizer.normalize("I l·l l’a", "tr") == "ı l·l l'a"
    state["assets"]["tokenizer"] = {k: v for k, v in state["assets"]["tokenizer"].items() if k != "steps_version"}
    (data := module(tmp_path, **options)).load_state_dict(state)
    assert data.tokenizer.normalize("I l·l l’a", "tr") == "i l l l’a"
    assert open_state(data)["assets"] == state["assets"]
