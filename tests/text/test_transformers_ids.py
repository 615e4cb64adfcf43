"""Our targets against the ids that transformers gives for the same text."""

import re

import pytest
import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from speech_datamodule import DataError, SpeechToTextDataModule, TextDataModule, compose_datamodule
from speech_datamodule.pipeline import tokenizing
from speech_datamodule.text import hub
from tests.support.corpora import assert_same_batches, module, only_batch, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.pretrained import (
    TRANSLATORS,
    rows_of,
    save_byte_pairs,
    save_first_marked,
    save_marian,
    save_translator,
)
from tests.support.resuming import SaveAt
from tests.support.tools import check

PLAIN = "<|en|><|transcribe|>"
PREVIOUS = "<|startofprev|>{before}<|startoftranscript|><|en|><|transcribe|>"
SPACE_FIRST = {"pattern": "^", "replacement": " "}
NO_TIMESTAMPS = {"pattern": r"<\|[0-9.]+\|>", "replacement": ""}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def whisper(root):
    return save_byte_pairs(root / "model")


def write(root, texts, split="train", **columns):
    rows = write_split(root, split, [0.1] * len(texts), texts=texts)
    cells = [{name: values[n] for name, values in columns.items()} for n in range(len(texts))]
    write_tsv(root / f"{split}.tsv", [row | own for row, own in zip(rows, cells, strict=True)])


def data_of(root, prompt=None, name="model", tokenizer=(), **options):
    return module(root, prompt=prompt, tokenizer={"pretrained": name, **dict(tokenizer)}, **options)


def targets_of(data):
    """Each row's target, in the manifest's order."""
    rows = {}
    for batch in data.train_dataloader():
        rows.update(zip(batch.rows.tolist(), rows_of(batch).values(), strict=True))
    return [rows[number] for number in sorted(rows)]


def ids_of(theirs, text):
    return [*theirs.encode(text, add_special_tokens=False), theirs.eos_token_id]


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize(
    "prompt", ["<s><|user|>\n{ask}</s>\nbot:\n", "{ask}<|user|>", "<|user|>{ask}<|bot|>\n", "say <|{code}|>"]
)
def test_a_prompt_and_its_answer_are_split_as_one_text(root, scheme, prompt):
    theirs = save_first_marked(root / "model", scheme)
    texts, asks = ["red one", "tall"], ["read it", ""]
    write(root, texts, ask=asks, code=["en", "en"])
    data = data_of(root, prompt, batching={"max_tokens": 100})
    prompts = [prompt.format(ask=ask, code="en") for ask in asks]
    assert targets_of(data) == [ids_of(theirs, start + text) for start, text in zip(prompts, texts, strict=True)]
    batch = only_batch(data.train_dataloader())
    assert batch.prompt_lengths.tolist() == [len(theirs.tokenize(prompts[row])) for row in batch.rows]


def test_a_control_token_in_a_cell_stays_text_in_a_whole_prompt(root):
    theirs = save_first_marked(root / "model")
    write(root, ["a</s>b"], ask=["x<|user|>"])
    (ids,) = targets_of(data_of(root, "<|user|>{ask}<|bot|>"))
    assert [theirs.convert_ids_to_tokens(token) for token in ids].count("<|user|>") == 1
    assert ids.count(theirs.eos_token_id) == 1
    write(root, ["red"], ask=["x<|user|>"])
    for prompt in ("{ask}<|en|>a ", "<|en|>{ask}a "):
        pieces = theirs.convert_ids_to_tokens(targets_of(data_of(root, prompt))[0])
        assert pieces.count("<|en|>") == 1 and "<|user|>" not in pieces and pieces[-4:] == ["▁r", "e", "d", "</s>"]


@pytest.mark.parametrize("kind", ["first", "always", "byte pairs"])
@pytest.mark.parametrize("prompt", ["say: ", "say:", "<|en|>say  ", "<|en|> ", "{ask} ", "<|en|>{ask}", "say\n"])
def test_a_prompt_may_end_in_any_way(root, kind, prompt):
    theirs = save_byte_pairs(root / "model") if kind == "byte pairs" else save_first_marked(root / "model", kind)
    texts, asks = ["red one", "ed", " red", "r"], ["it:", "r", "", "a "]
    write(root, texts, ask=asks)
    data = data_of(root, prompt, batching={"max_tokens": 1000}, predict="train")
    prompts = [prompt.format(ask=ask) for ask in asks]
    expected = [ids_of(theirs, start + text) for start, text in zip(prompts, texts, strict=True)]
    assert targets_of(data) == expected
    # A model generates from the same tokens that it had before the answer in training.
    alone = theirs.encode(prompts[0].rstrip(" "), add_special_tokens=False)
    assert rows_of(only_batch(data.predict_dataloader()))["train0"] == alone == expected[0][: len(alone)]
    batch = only_batch(data.train_dataloader())
    assert batch.prompt_lengths[batch.ids.index("train0")] == len(alone)
    most = len(expected[2])
    kept = targets_of(data_of(root, prompt, filter={"max_tokens": most}))
    assert kept == [ids for ids in expected if len(ids) <= most]


def test_a_prompt_that_runs_into_its_text_is_refused(root, whisper):
    write(root, ["red"])
    with pytest.raises(DataError, match=r"train0.*would run into.*End data\.prompt with a space"):
        data_of(root, "<|en|>say").train_dataloader()
    spaced = data_of(root, "<|en|>say", tokenizer={"normalizer": SPACE_FIRST})
    assert targets_of(spaced) == [ids_of(whisper, "<|en|>say red")]


def test_the_space_that_ends_a_prompt_stays_before_text_that_spells_a_token(root, whisper):
    write(root, ["red<|en|>"])
    text = whisper.encode("say red<|en|>", split_special_tokens=True)
    assert targets_of(data_of(root, "say ")) == [[*text, whisper.eos_token_id]]


@pytest.mark.parametrize("separate_vocabs", [False, True])
def test_each_side_of_marian_has_its_own_model(root, separate_vocabs):
    source, target = "the house is small", "das haus ist klein"
    write(root, [target])
    theirs = save_marian(root / "model", source, target, separate_vocabs=separate_vocabs)
    wanted, data = theirs(source, text_target=target), data_of(root)
    assert targets_of(data) == [wanted.labels] and data.tokenizer.decode(wanted.labels) == target
    (root / "text.en").write_text(source)
    (root / "text.de").write_text(target)
    options = {"pairs": ["en-de"], "tokenizer": {"pretrained": "model"}, "loader": {"num_workers": 0}}
    batch = only_batch(TextDataModule(root=root, train="text", **options).train_dataloader())
    assert (batch.sources.tolist(), batch.targets.tolist()) == ([wanted.input_ids], [wanted.labels])


needs_version_5 = pytest.mark.skipif(
    int(transformers.__version__[0]) < 5, reason="These classes take a vocabulary since version 5."
)


@needs_version_5
@pytest.mark.parametrize("kind", TRANSLATORS)
def test_a_translation_model_gets_the_token_of_each_language(root, kind):
    write(root, ["red"])
    theirs = save_translator(root / "model", kind)
    source, target = TRANSLATORS[kind]
    wanted = theirs("deer", text_target="red")
    # SeamlessM4T's labels also start with the decoder's start token.
    labels = wanted.labels[kind == "SeamlessM4T" :]
    start = labels[-1]
    with pytest.raises(DataError, match="target_language is '', for which the model has no token"):
        data_of(root).train_dataloader()
    write(root, ["red"], tgt_lang=[target])
    data = data_of(root, batching={"max_tokens": 100})
    batches = [only_batch(data.train_dataloader())]
    assert data.tokenizer.decode(labels).strip("▁ ") == "red" and data.tokenizer.vocab_size > max(labels)
    with pytest.raises(DataError, match="language_tag=auto"):
        data_of(root, language_tag="none").train_dataloader()
    if kind != "Speech2Text":
        (root / f"text.{source}").write_text("deer")
        (root / f"text.{target}").write_text("red")
        options = {"pairs": [f"{source}-{target}"], "tokenizer": {"pretrained": "model"}, "loader": {"num_workers": 0}}
        batches.append(only_batch(TextDataModule(root=root, train="text", **options).train_dataloader()))
        assert batches[1].sources.tolist() == [wanted.input_ids]
    for batch in batches:
        assert batch.targets.tolist() == [labels] and batch.prev_output_tokens.tolist() == [[start, *labels[:-1]]]


@needs_version_5
@pytest.mark.parametrize(
    ("kind", "prompt"), [("Nllb", "{target_language}"), ("Nllb", "fra_Latn"), ("M2M100", "__{target_language}__")]
)
def test_a_translation_models_prompt_is_the_token_of_the_rows_language(root, kind, prompt):
    source, target = TRANSLATORS[kind]
    write(root, ["red"], tgt_lang=[target], src_lang=[source])
    theirs = save_translator(root / "model", kind)
    assert targets_of(data_of(root, prompt)) == [theirs(text_target="red").input_ids]
    for wrong in ("{source_language}", source, "red "):
        with pytest.raises(DataError, match=f"train0.*not the token of its language '{target}'"):
            data_of(root, wrong).train_dataloader()


@needs_version_5
def test_a_model_whose_language_comes_last_takes_no_prompt(root):
    write(root, ["red"], tgt_lang=["fr_XX"])
    save_translator(root / "model", "MBart")
    with pytest.raises(DataError, match=r"data\.prompt=null"):
        data_of(root, "{target_language}").train_dataloader()


@pytest.mark.parametrize("prompt", ["<|tr|><|transcribe|>", "<|Turkish|>", "<|{spoken}|>"])
def test_a_turkish_prompt_needs_the_language_of_the_text(root, whisper, prompt):
    whisper.add_special_tokens({"additional_special_tokens": ["<|tr|>"]})
    whisper.save_pretrained(root / "model")
    write(root, ["Ilık"], spoken=["tr"])
    options = {"tokenizer": {"normalizer": "lower"}}
    with pytest.raises(DataError, match=r"constants=\{target_language: tr\}"):
        data_of(root, prompt, **options).train_dataloader()
    data = data_of(root, prompt, train={"path": "train", "constants": {"target_language": "tr"}}, **options)
    assert whisper.decode(targets_of(data)[0], skip_special_tokens=True) == "ılık"
    assert data.tokenizer.encode("Ilık", "tr") == whisper.encode("ılık")


def test_a_kind_of_tokenizer_that_we_cannot_hold_is_named(root, whisper, monkeypatch):
    class MistralCommonBackend(PreTrainedTokenizerBase):
        pass

    monkeypatch.setattr(hub, "load_with_transformers", lambda _: object.__new__(MistralCommonBackend))
    with pytest.raises(DataError, match=r"is a MistralCommonBackend, .* cannot hold.*give that object"):
        data_of(root, train=None).tokenizer.encode("")


def test_previous_text_starts_the_decoder(root, whisper):
    texts, befores = ["red", "one two"], ["", "<|0.00|> tall<|2.40|>"]
    write(root, texts, before=befores)
    batch = only_batch(data_of(root, PREVIOUS).train_dataloader())
    for place, row in enumerate(batch.rows):
        prompt = PREVIOUS.format(before=befores[row])
        whole = ids_of(whisper, prompt + texts[row])
        assert batch.prev_output_tokens[place, : len(whole) - 1].tolist() == whole[:-1]
        assert list(rows_of(batch).values())[place] == whole[1:]
        assert batch.prompt_lengths[place] == len(whisper.encode(prompt)) - 1


@pytest.mark.parametrize("prompt", ["<|startofprev|> red<|en|>", "red<|startoftranscript|><|en|>"])
def test_whispers_start_tokens_out_of_order_are_refused(root, whisper, prompt):
    write(root, ["red"])
    with pytest.raises(DataError, match="start tokens out of order"):
        data_of(root, prompt).train_dataloader()


@pytest.mark.parametrize(
    ("normalizer", "prompt", "expected"),
    [
        (None, PLAIN, "<|0.00|> Red.<|2.40|>"),
        ([SPACE_FIRST, "lower"], PLAIN, "<|0.00|> red.<|2.40|>"),
        ([NO_TIMESTAMPS, "remove_punctuation"], "<|notimestamps|>", "Red"),
    ],
)
def test_timestamps_become_their_tokens_or_are_removed(root, whisper, normalizer, prompt, expected):
    write(root, ["<|0.00|> Red.<|2.40|>"])
    data = data_of(root, prompt, tokenizer={"normalizer": normalizer})
    assert targets_of(data) == [ids_of(whisper, prompt + expected)]
    assert not data.coverage()["train"].lost


@pytest.mark.parametrize(
    ("text", "before", "prompt", "normalizer", "message"),
    [
        ("<|0.00|> red<|2.41|>", "", PLAIN, None, "not in the vocabulary"),
        ("red<|2.4|>", "", None, None, "not in the vocabulary"),
        ("red", "<|31.00|>", PREVIOUS, None, "not in the vocabulary"),
        ("<|0.00|> red", "", PLAIN, "remove_punctuation", "normalizer breaks"),
        ("<|0.00|> red", "", PLAIN, {"pattern": r"[^\w ]", "replacement": ""}, "normalizer breaks"),
        ("<|0.00|> red", "", "<|notimestamps|>", None, r"data.prompt has <\|notimestamps\|>"),
    ],
)
def test_a_timestamp_is_never_spelt_out(root, whisper, text, before, prompt, normalizer, message):
    write(root, ["red", text], before=["", before])
    options = {"prompt": prompt, "tokenizer": {"normalizer": normalizer}}
    with pytest.raises(DataError, match=f"train1.*{message}"):
        data_of(root, **options).train_dataloader()
    with pytest.raises(DataError, match=f"train1.*{message}"):
        data_of(root, train=None, val="train", **options).val_dataloader()


@pytest.mark.parametrize(
    ("prompt", "steps", "expected"),
    [("<|notimestamps|>", "", "Red. One"), (PLAIN, ", remove_punctuation", "Red One")],
)
def test_the_suggested_pattern_removes_timestamps(root, whisper, prompt, steps, expected):
    def loaded(normalizer):
        overrides = [f"data.root={root}", "data.train=train", f"data.prompt={prompt}", "data.loader.num_workers=0"]
        overrides += ["data.tokenizer.pretrained=model", f"data.tokenizer.normalizer=[{normalizer}{steps}]"]
        return targets_of(compose_datamodule(*overrides, f"data.cache_dir={root / 'cache'}"))

    write(root, ["<|0.00|> Red.<|2.40|><|2.40|> One<|2.40|>"])
    with pytest.raises(DataError, match=r"first in data\.tokenizer\.normalizer") as caught:
        loaded("nfc")
    (step,) = re.findall(r"put (\{.*\}) first", str(caught.value))
    assert loaded(f"{step}, nfc") == [ids_of(whisper, prompt + expected)]


def test_whispers_limit_counts_the_prompt_and_the_end_token(root, whisper):
    # The last row has over 448 bytes, but few tokens.
    texts = ["#" * 445, "#" * 446, "red" * 200]
    assert [len(ids_of(whisper, PLAIN + text)) for text in texts[:2]] == [448, 449]
    texts[2] = max(filter(str.isalpha, whisper.get_vocab()), key=len) * 230
    assert len(ids_of(whisper, PLAIN + texts[2])) < 448 < len(texts[2])
    write(root, texts)
    with pytest.raises(DataError, match=r"train1.* 449 tokens.* first of 1 row.*data.filter.max_tokens=448"):
        data_of(root, PLAIN).train_dataloader()
    assert "warning: Whisper's limits" in check(data_of(root, PLAIN), root / "check")[0]
    assert len(targets_of(data_of(root, PLAIN, filter={"max_tokens": 448}))) == 2
    assert len(targets_of(data_of(root, PLAIN, tokenizer={"max_positions": 449}))) == 3
    assert len(targets_of(data_of(root, targets="ctc"))) == 3


def test_a_long_evaluation_row_is_refused_before_training(root, whisper):
    write(root, ["red"])
    write(root, ["red", "#" * 500], "dev")
    with pytest.raises(DataError, match=r"dev1.* 501 tokens.*data.filter.exclude"):
        fit(data_of(root, val="dev"), max_steps=1, num_sanity_val_steps=0, check_val_every_n_epoch=5)
    (root / "out.txt").write_text("dev1\n")
    assert only_batch(data_of(root, val="dev", filter={"exclude": "out.txt"}).val_dataloader()).ids == ["dev0"]


def test_the_limit_comes_from_the_models_config(root, whisper):
    write(root, ["#" * 20])
    (root / "model/config.json").write_text('{"max_target_positions": 20}')
    with pytest.raises(DataError, match="over the 20 that"):
        data_of(root).train_dataloader()


def test_a_languages_name_or_other_code_gives_its_own_token(root, whisper):
    names = {"English": "en", "FRENCH": "fr", "EN": "en", "iw": "he", "hebrew": "he", "it": "it"}
    write(root, ["red"] * len(names), spoken=list(names))
    firsts = [row[0] for row in targets_of(data_of(root, "<|{spoken}|>"))]
    assert whisper.convert_ids_to_tokens(firsts) == [f"<|{code}|>" for code in names.values()]


@pytest.mark.parametrize("name", ["is", "eng", "en-US", "Icelandic"])
def test_no_other_language_is_suggested(root, whisper, name):
    write(root, ["red"], spoken=[name])
    with pytest.raises(DataError, match="not in the vocabulary") as caught:
        data_of(root, "<|{spoken}|>").train_dataloader()
    assert "Did you mean" not in str(caught.value)


def as_format_1(patch):
    def fetch(*arguments, **options):
        saved = hub.fetch_tokenizer(*arguments, **options)
        return {key: saved[key] for key in saved.keys() - {"side", "whisper"}} | {"version": 1}

    patch.setattr(tokenizing, "fetch_tokenizer", fetch)


def test_a_run_that_began_with_format_1_keeps_its_ids(root, whisper, monkeypatch):
    def make():
        return data_of(root, PREVIOUS, batching={"max_rows": 1})

    write(root, ["<|0.00|>" + "#" * 450] * 2, before=["a", "a"])
    with monkeypatch.context() as patch:
        as_format_1(patch)
        unbroken = fit(make(), max_epochs=1, callbacks=[saver := SaveAt(root)]).batches()
    rest = fit(make(), first := next(iter(saver.saved)), max_epochs=1).batches()
    assert_same_batches(rest, unbroken[1:])
    assert whisper.decode(rest[0].prev_output_tokens[0, :2]) == "<|startoftranscript|><|startofprev|>"
    assert len(SpeechToTextDataModule.from_checkpoint(first).tokenizer.encode("<|0.00|>")) == len("<|0.00|>")


def test_format_1_splits_each_part_of_a_prompt_alone(root, monkeypatch):
    theirs = save_first_marked(root / "model")
    write(root, ["a"])
    as_format_1(monkeypatch)
    (ids,) = targets_of(data_of(root, "<|user|>\n"))
    assert theirs.convert_ids_to_tokens(ids) == ["<|user|>", "▁", "\n", "▁", "a", "</s>"]


def real_texts(reference, languages=("en", "fr", "ru")):
    tables = (reference / f"prompts/dev_{language}.tsv" for language in languages)
    texts = [line.split("\t")[3] for table in tables for line in table.read_text().splitlines()[1:13]]
    return [*texts, "It's 3.50 €,  isn’t it?", "ఇది ఒక వాక్యం 語 🙂"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai/whisper-tiny", "<|{code}|><|transcribe|><|notimestamps|>"),
        ("facebook/wav2vec2-base-960h", None),
        ("google-t5/t5-small", "write {code}:<extra_id_0>"),
        ("google-t5/t5-small", "write {code}: "),
        ("openai-community/gpt2", "<|endoftext|>Write this in {code}.\n"),
        ("openai-community/gpt2", "Write this in {code}: "),
        ("FacebookAI/xlm-roberta-base", "<s>Write in {code}:"),
        ("google-bert/bert-base-uncased", "[CLS] Write this in {code}. [SEP]"),
        ("FacebookAI/xlm-roberta-base", "<s>Write <mask> in {code}.</s></s>"),
        ("facebook/bart-large-cnn", "<s>Write <mask> in {code}.</s></s>"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_start|>user\n{code}<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_the_targets_of_a_published_tokenizer(root, reference, name, prompt):
    theirs, texts = AutoTokenizer.from_pretrained(name), real_texts(reference)
    texts += [text.upper() for text in texts]
    write(root, texts, code=["fr"] * len(texts))
    end = theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id
    for template in {None, prompt}:
        start = (template or "").format(code="fr")
        expected = [[*theirs.encode(start + text, add_special_tokens=False), end] for text in texts]
        assert targets_of(data_of(root, template, name, filter={"unknown_tokens": "keep"})) == expected


@pytest.mark.long
def test_a_published_chat_template(root, reference):
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", real_texts(reference)
    theirs = AutoTokenizer.from_pretrained(name)
    write(root, texts, ask=texts[::-1])
    turns = [{"role": "user", "content": "{ask}"}]
    prompt = theirs.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    for ours, ask, text in zip(targets_of(data_of(root, prompt, name)), texts[::-1], texts, strict=True):
        turns = [{"role": "user", "content": ask}, {"role": "assistant", "content": text}]
        # The template has a line break after the end token.
        assert ours == theirs.apply_chat_template(turns, return_dict=True)["input_ids"][:-1]


@pytest.mark.long
def test_published_whisper_with_previous_text_timestamps_and_every_language(root):
    name = "openai/whisper-tiny"
    theirs = AutoTokenizer.from_pretrained(name, task="transcribe", predict_timestamps=True)
    languages = [language.title() for language, code in TO_LANGUAGE_CODE.items() if f"<|{code}|>" in theirs.vocab]
    texts = [f"<|0.00|> Good morning.<|{0.26 * n:.2f}|><|30.00|>" for n in range(len(languages))]
    write(root, texts, spoken=languages, before=["Earlier words."] * len(texts))
    prompt = "<|startofprev|> {before}<|startoftranscript|><|{spoken}|><|transcribe|>"
    data = data_of(root, prompt, name)
    previous = theirs.get_prompt_ids("Earlier words.").tolist()
    for ours, language, text in zip(targets_of(data), languages, texts, strict=True):
        theirs.set_prefix_tokens(language=language)
        assert [previous[0], *ours] == previous + theirs(text).input_ids
    assert next(iter(data.train_dataloader())).prev_output_tokens[:, 0].unique().tolist() == previous[:1]
    assert len(languages) > 99 and data.tokenizer.max_positions == 448
