import pytest

from speech_datamodule import DataError, Source, SpeechToTextDataModule, compose_datamodule
from speech_datamodule.text.prompts import PromptEncoder
from tests.support.corpora import module, only_batch, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, trainer
from tests.support.pretrained import rows_of, save_byte_pairs
from tests.support.resuming import SaveAt, assert_resumes_from_every_step
from tests.support.tools import check, pack

PROMPT = "<|{source_language}|><|{task}|>"
MIXED = [Source("train", constants={"task": "transcribe"}), Source("french", constants={"task": "translate"})]


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(2), texts=["red {task}", "one <|endoftext|>"], language="en")
    write_split(tmp_path / "corpus", "french", varied(2), texts=["tall", "two"], language="fr")
    return tmp_path / "corpus"


@pytest.fixture
def theirs(root):
    return save_byte_pairs(root / "model")


def prompted(root, prompt=PROMPT, **options):
    return module(root, **{"train": MIXED, "tokenizer": {"pretrained": "model"}, "prompt": prompt, **options})


def with_column(root, values):
    rows = write_split(root, "train", varied(len(values)), texts=["red"] * len(values), language="en")
    write_tsv(root / "train.tsv", [row | {"question": value} for row, value in zip(rows, values, strict=True)])


def test_each_row_has_its_own_language_and_task(root, theirs):
    batch = only_batch(prompted(root).train_dataloader())
    starts = {"train": theirs.encode("<|en|><|transcribe|>"), "french": theirs.encode("<|fr|><|translate|>")}
    for (name, row), text, before in zip(rows_of(batch).items(), batch.texts, batch.prev_output_tokens, strict=True):
        assert row == [*starts[name[:-1]], *theirs.encode(text, split_special_tokens=True), theirs.eos_token_id]
        assert before[: len(row)].tolist() == [*theirs.encode("<|startoftranscript|>"), *row[:-1]]
    assert batch.prompt_lengths.tolist() == [2] * 4


def test_an_instruction_is_text_and_is_not_normalised(root, theirs):
    questions = ["Who?", "", "Say <|fr|> and {question}", "|><|fr", "{0.__class__}"]
    with_column(root, questions)
    tokenizer = {"pretrained": "model", "normalizer": "upper"}
    data = prompted(root, "<|en|>{{q}} {question}<|transcribe|>", train="train", tokenizer=tokenizer)
    batch = only_batch(data.train_dataloader())
    for number, row, length in zip(batch.rows, rows_of(batch).values(), batch.prompt_lengths, strict=True):
        text = theirs.encode("{q} " + questions[number], split_special_tokens=True)
        assert row[:length] == [*theirs.encode("<|en|>"), *text, *theirs.encode("<|transcribe|>")]
        assert row[length:] == theirs.encode("RED<|endoftext|>")


def test_prediction_has_the_prompt_alone(root, theirs, tmp_path):
    saver = SaveAt(tmp_path)
    fit(prompted(root), max_steps=1, callbacks=[saver])
    plain = Source("french_0.wav", constants={"task": "translate", "source_language": "fr"})
    data = SpeechToTextDataModule.from_checkpoint(*saver.saved, predict=[MIXED[0], plain], val=MIXED[0])
    trainer().predict(model := Recorder(), data)
    with_text, without = model.batches("predict")
    assert with_text.targets.tolist() == [theirs.encode("<|en|><|transcribe|>")] * 2
    assert without.targets.tolist() == [theirs.encode("<|fr|><|translate|>")]
    assert without.target_lengths.tolist() == without.prompt_lengths.tolist() == [2]
    assert (only_batch(data.val_dataloader()).target_lengths > 3).all()


def test_a_tokenizer_that_we_train_learns_the_prompts(root):
    data = prompted(root, "<|{task}|><lang:{target_language}>Q:", tokenizer={"model_type": "char"})
    rows = rows_of(only_batch(data.train_dataloader()))
    pieces = [data.tokenizer.pieces[token] for token in rows["french0"]]
    assert pieces == ["<|translate|>", "<lang:fr>", *"▁Q:▁tall", "</s>"]
    assert len(data.tokenizer.encode("<|translate|>")) > 10


def test_caps_on_tokens_count_the_prompt(root, theirs):
    with_column(root, ["x" * 3, "x" * 30])
    kept = only_batch(prompted(root, "{question}", train="train", filter={"max_tokens": 20}).train_dataloader())
    assert kept.ids == ["train0"]


def test_a_resume_is_exact_and_notices_another_prompt(root, theirs, tmp_path):
    def make(workers=0, prompt=PROMPT):
        return prompted(root, prompt, batching={"max_rows": 2}, loader={"num_workers": workers})

    assert assert_resumes_from_every_step(make, tmp_path) == 6
    with pytest.raises(DataError, match=r"data\.prompt"):
        fit(make(prompt="<|en|>"), tmp_path / "1-on_train_batch_end.ckpt", max_epochs=2)


def test_a_resume_notices_a_change_in_a_prompts_column(root, theirs, tmp_path):
    with_column(root, ["a", "b"])
    saver, options = SaveAt(tmp_path), {"train": "train", "batching": {"max_rows": 1}}
    fit(prompted(root, "{question}", **options), max_steps=1, callbacks=[saver])
    with_column(root, ["a", "c"])
    with pytest.raises(DataError, match="question"):
        fit(prompted(root, "{question}", **options), *saver.saved, max_epochs=1)


@pytest.mark.parametrize("template", [PROMPT, "{task}", "{task}: it's 5, ok?", "[INST] {task}", "a\nb"])
def test_a_template_needs_no_quotes_for_hydra(template):
    assert compose_datamodule(f"data.prompt={template}").prompt == template


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{tsak}"}, r"\{tsak\}, but .*train.tsv has no such column.*task"),
        ({"prompt": "{task.__class__}"}, "no such column"),
        ({"prompt": "{task!r:>9}"}, "no such column"),
        ({"prompt": "{task"}, "stray {"),
        ({"prompt": "<|{speaker}|>"}, r"train.tsv.*train0.*<\|s0\|>, which is not in the vocabulary"),
        ({"targets": "ctc"}, "CTC targets cannot have one"),
        ({"language_tag": "prepend"}, "would both start the targets"),
    ],
)
def test_a_wrong_prompt_names_its_cause(root, theirs, options, message):
    with pytest.raises(DataError, match=message):
        only_batch(prompted(root, **options).train_dataloader())


def test_check_finds_a_wrong_prompt_and_a_row_past_the_padding(root, theirs, tmp_path):
    train = Source("train", constants={"task": "TRANSLATE"})
    summary, _ = check(prompted(root, train=train, batching={"pad_to_seconds": 0.1}), tmp_path / "check")
    assert "error: prompt" in summary and "Did you mean '<|translate|>'" in summary and "warning: too long" in summary


@pytest.mark.parametrize(("prompt", "said"), [(r"a\nb", "not a line break"), ("<|startoftranscript|>a", "twice")])
def test_a_slip_in_the_prompt_is_refused_unless_the_model_was_trained_with_it(root, theirs, monkeypatch, prompt, said):
    with pytest.raises(DataError, match=said):
        fit(prompted(root, prompt), max_steps=1)
    with pytest.raises(DataError, match=said):
        prompted(root, prompt, train=None, val="train").val_dataloader()
    with monkeypatch.context() as as_released:
        as_released.setattr(PromptEncoder, "slip", lambda *_: None)
        fit(prompted(root, prompt), max_epochs=1, callbacks=[SaveAt(root)])
    trainer(max_epochs=2).fit(model := Recorder(), prompted(root, prompt), ckpt_path=root / "1-on_train_batch_end.ckpt")
    assert len(model.batches()) == 1


def test_a_constant_reaches_the_prompt_of_a_pack(root, theirs, tmp_path):
    pack(prompted(root, "<|{source_language}|>", train="train"), tmp_path / "packed")
    source = Source(str(tmp_path / "packed/train.tsv"), constants={"src_lang": "fr"})
    batch = only_batch(prompted(root, "<|{source_language}|>", train=source).train_dataloader())
    assert set(batch.targets[:, 0].tolist()) == {theirs.convert_tokens_to_ids("<|fr|>")}
