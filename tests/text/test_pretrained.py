import json
import pickle
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from speech_datamodule import DataError, SpeechToTextDataModule, TextDataModule, compose_datamodule
from speech_datamodule.text import hub
from tests.support.corpora import assert_same_batches, module, only_batch, varied, write_split
from tests.support.jobs import CHECKOUT, fit, run_python, run_ranks
from tests.support.pretrained import CONTROL, rows_of, save_byte_pairs, save_ctc_vocabulary
from tests.support.resuming import SaveAt

TEXTS = ["red green", "Où est  l'été ? 語", "tall"]


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(3), texts=TEXTS, language="en")
    return tmp_path / "corpus"


@pytest.fixture
def theirs(root):
    return save_byte_pairs(root / "model")


def pretrained(root, name="model", **options):
    return module(root, tokenizer={"pretrained": name, **options.pop("tokenizer", {})}, **options)


def test_targets_are_its_own_ids_and_its_end_token(root, theirs):
    data = compose_datamodule("data.root=corpus", "data.train=train", "data.tokenizer.pretrained=model")
    batch = only_batch(data.train_dataloader())
    assert rows_of(batch) == {f"train{n}": [*theirs.encode(text), theirs.eos_token_id] for n, text in enumerate(TEXTS)}
    assert set(batch.prev_output_tokens[:, 0].tolist()) == {theirs.convert_tokens_to_ids("<|startoftranscript|>")}
    assert list(map(data.tokenizer.decode, batch.targets)) == batch.texts and data.vocab_size == len(theirs)


@pytest.mark.parametrize("text", ["a <|endoftext|> b", "<|fr|>", "x<|notimestamps|>"])
def test_a_control_token_in_a_transcript_is_text(root, theirs, text):
    tokenizer = pretrained(root).tokenizer
    for copy in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        ids = copy.encode(text)
        assert max(ids) < theirs.convert_tokens_to_ids(CONTROL[0]) and theirs.decode(ids) == text


def test_one_datamodules_tokenizer_can_be_given_to_another(root, theirs):
    first = pretrained(root)
    assert first.tokenizer.pieces == theirs.convert_ids_to_tokens(range(len(theirs)))
    assert_same_batches(module(root, tokenizer=first.tokenizer).train_dataloader(), first.train_dataloader())


def test_user_symbols_let_transcripts_hold_a_control_token(root, theirs):
    tokenizer = pretrained(root, tokenizer={"user_symbols": ["<|0.00|>", "<|fr|>"]}).tokenizer
    assert tokenizer.encode("<|0.00|>red<|fr|>") == theirs.encode("<|0.00|>red<|fr|>")
    assert tokenizer.decode(theirs.encode("<|en|><|0.00|>red")) == "<|0.00|>red"


def test_a_ctc_vocabulary(root):
    theirs = save_ctc_vocabulary(root / "model")
    write_split(root, "train", varied(2), texts=["Tall, isn't it?", "<pad> three"])
    data = pretrained(root, targets="ctc", tokenizer={"normalizer": ["remove_punctuation", "upper"]})
    rows, tokenizer = rows_of(only_batch(data.train_dataloader())), data.tokenizer
    assert rows["train0"] == theirs.encode("TALL ISN'T IT") and tokenizer.blank_id == theirs.pad_token_id
    assert tokenizer.decode([0, *rows["train0"], 0]) == "TALL ISN'T IT"
    as_written = pretrained(root, targets="ctc", filter={"unknown_tokens": "keep"})
    assert tokenizer.blank_id not in rows_of(only_batch(as_written.train_dataloader()))["train1"]


@pytest.mark.parametrize("save", [save_byte_pairs, save_ctc_vocabulary])
def test_a_checkpoint_holds_the_whole_tokenizer(root, tmp_path, save):
    save(root / "model")
    options = {"tokenizer": {"normalizer": ["nfkc", "upper"]}, "batching": {"max_rows": 1}}
    saver = SaveAt(tmp_path)
    unbroken = fit(data := pretrained(root, **options), max_epochs=1, callbacks=[saver]).batches()
    shutil.rmtree(root / "model")
    shutil.rmtree(tmp_path / "cache")
    first = next(iter(saver.saved))
    assert SpeechToTextDataModule.from_checkpoint(first).tokenizer.encode("ｒed") == data.tokenizer.encode("RED")
    (resumed := pretrained(root, **options)).use_checkpoint(first)
    assert_same_batches(fit(resumed, first, max_epochs=1).batches(), unbroken[1:])


@pytest.mark.parametrize("name", ["1-byte-pairs", "1-ctc", "2-byte-pairs"])
def test_each_format_of_a_saved_tokenizer_opens(tmp_path, name):
    sample = json.loads((CHECKOUT / f"tests/samples/pretrained-{name}.json").read_text())
    torch.save({"SpeechToTextDataModule": sample["state"]}, tmp_path / "a.ckpt")
    tokenizer = SpeechToTextDataModule.from_checkpoint(tmp_path / "a.ckpt").tokenizer
    assert tokenizer.encode(sample["text"]) == sample["ids"]


def test_a_changed_folder_is_read_again(root, theirs):
    assert pretrained(root).vocab_size == len(theirs)
    theirs.add_tokens(["purple"])
    theirs.save_pretrained(root / "model")
    assert pretrained(root).tokenizer.encode("purple") == [len(theirs) - 1]


def loads_on_a_rank(root):
    loads, real = [], hub.load_with_transformers
    hub.load_with_transformers = lambda name: loads.append(name) or real(name)
    fit(pretrained(root, batching={"max_rows": 1}), max_epochs=1)
    return len(loads)


@pytest.mark.long
def test_one_rank_of_a_node_fetches_it(root, theirs):
    assert sorted(run_ranks(2, loads_on_a_rank, root)) == [0, 1]


@pytest.mark.long
@pytest.mark.parametrize("save", [save_byte_pairs, save_ctc_vocabulary])
def test_spawned_workers_encode_alike(root, save):
    save(root / "model")
    kept = {"unknown_tokens": "keep"}
    spawned = pretrained(root, filter=kept, loader={"num_workers": 1, "multiprocessing_context": "spawn"})
    assert_same_batches(spawned.train_dataloader(), pretrained(root, filter=kept).train_dataloader())


def test_the_text_datamodule_takes_one(root, theirs):
    (root / "lines.txt").write_text("red green\n")
    data = TextDataModule(root=root, train="lines", tokenizer={"pretrained": "model"}, loader={"num_workers": 0})
    assert only_batch(data.train_dataloader()).targets.tolist() == [[*theirs.encode("red green"), theirs.eos_token_id]]


def test_a_tokenizers_own_code_is_never_run(root):
    (folder := root / "model").mkdir()
    (folder / "own.py").write_text(f"open({str(root / 'ran')!r}, 'w')\nclass Own: pass\n")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="code of its own, which is never run"):
        pretrained(root).summary()
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "./nowhere"}, "is not a folder"),
        ({"name": "model/tokenizer.json"}, "is not a folder"),
        ({"name": "empty"}, "Cannot load the tokenizer|no tokenizer files"),
        ({"tokenizer": {"sampling": 0.1}}, "sampling.*pretrained"),
        ({"tokenizer": {"user_symbols": ["<noise>"]}}, "'<noise>', which .* lacks"),
        ({"language_tag": "prepend"}, "write the model's own tag in data.prompt"),
    ],
)
def test_a_wrong_setting_names_its_remedy(root, theirs, options, message):
    (root / "empty").mkdir()
    with pytest.raises(DataError, match=message):
        only_batch(pretrained(root, **options).train_dataloader())


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "openai/whisper-tiny",
        "facebook/wav2vec2-base-960h",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_published_tokenizer(root, reference, name):
    ours, theirs = pretrained(root, name).tokenizer, AutoTokenizer.from_pretrained(name)
    for language in ("en", "fr", "ru"):
        for line in (reference / f"prompts/dev_{language}.tsv").read_text().splitlines()[1:]:
            for text in (line.split("\t")[3], line.split("\t")[3].upper()):
                assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    control = set(theirs.all_special_ids) - {theirs.unk_token_id} | {ours.eos_id}
    control -= {getattr(theirs, "word_delimiter_token_id", None)}
    assert control.isdisjoint(ours.encode(" A ".join(theirs.all_special_tokens))) and ours.vocab_size == len(theirs)


@pytest.mark.long
def test_a_checkpoint_needs_no_network(root, tmp_path, monkeypatch):
    saver = SaveAt(tmp_path)
    fit(pretrained(root, "openai/whisper-tiny"), max_steps=1, callbacks=[saver])
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    program = "import sys; from speech_datamodule import SpeechToTextDataModule as S"
    result = run_python("-c", f"{program}; print(S.from_checkpoint(sys.argv[1]).tokenizer.encode(' Hi'))", *saver.saved)
    expected = AutoTokenizer.from_pretrained("openai/whisper-tiny").encode(" Hi", add_special_tokens=False)
    assert result.stdout.strip() == str(expected), result.stderr
