"""data=chat, against transformers' own templates, processor and models."""

import glob
import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import transformers
from lightning.pytorch import LightningModule, Trainer

from speech_datamodule import (
    ChatDataModule,
    DataError,
    Fbank,
    Source,
    TransformersMixin,
    assert_exact,
    compose_datamodule,
    replay,
)
from speech_datamodule.huggingface.inputs import inputs_for
from tests.support.chats import (
    AUDIO,
    CHATML,
    chat_module,
    chat_tokenizer,
    clip,
    said,
    text,
    tokens_by_id,
    write_clip,
    write_rows,
)
from tests.support.corpora import WORDS, only_batch, write_tsv
from tests.support.jobs import run_ranks
from tests.support.loop_setups import needs_trainer

WHISPER = {"features": "whisper", "batching": {"pad_to_seconds": 30}}


@pytest.fixture(scope="module")
def theirs():
    return chat_tokenizer()


@pytest.fixture(scope="module")
def model(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    theirs.save_pretrained(folder)
    return folder


@pytest.fixture
def root(tmp_path):
    """a.wav takes 7 tokens, and b.wav 4."""
    write_clip(tmp_path / "corpus", "a.wav", 8000)
    write_clip(tmp_path / "corpus", "b.wav", 5120)
    return tmp_path / "corpus"


def ids_of(theirs, messages, **options):
    return theirs.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def learnt(theirs, labels):
    return theirs.decode([label for label in labels if label != -100])


def write_mixed(root, count=24):
    rows = []
    for number in range(count):
        clips = [clip(name) for name in ["a.wav", "b.wav"][: number % 3]]
        words = " ".join(WORDS[: 1 + number % 10])
        rows.append({"messages": said([*clips, text(words)], words[::-1], *["and", words] * (number % 2))})
    write_rows(root, rows)


def test_every_format_gives_the_ids_of_the_same_conversation(root, model, theirs):
    messages = [{"role": "system", "content": "tall"}, *said([clip("a.wav"), text("or"), clip("b.wav")], "red")]
    tagged = [messages[0], *said("<audio>or<audio>", "red")]
    nemo = [("System", "text", "tall"), ("User", "audio", "a.wav"), ("User", "text", "or"), ("User", "audio", "b.wav")]
    nemo = [{"from": role, "type": kind, "value": value} for role, kind, value in [*nemo, ("Assistant", "text", "red")]]
    shared = [{"from": "human", "value": "<audio>or<audio>"}, {"from": "gpt", "value": "red"}]
    other_keys = [{"type": "audio", "audio_url": "a.wav"}, text("or"), {"type": "audio", "path": "b.wav"}]
    manifests = {
        "parts": {"messages": messages},
        "keys": {"messages": [messages[0], *said(other_keys, [text("red")])]},
        "swift": {"messages": tagged, "audios": ["a.wav", "b.wav"]},
        "sharegpt": {"conversations": shared, "system": "tall", "audios": ["a.wav", "b.wav"]},
        "nemo": {"conversations": nemo},
    }
    for name, row in manifests.items():
        write_rows(root, [row | {"id": name}], name)
    as_parts = [{"role": "system", "content": [text("tall")]}, *said(messages[1]["content"], [text("red")])]
    pq.write_table(pa.Table.from_pylist([{"id": "parquet", "messages": as_parts}]), root / "c.parquet")
    write_tsv(root / "d.tsv", [{"id": "tsv", "messages": json.dumps(tagged), "audios": '["a.wav", "b.wav"]'}])
    sources = [*(f"{name}.jsonl" for name in manifests), "c.parquet", "d.tsv"]
    batch = only_batch(chat_module(root, model, train=sources, normalize="none").train_dataloader())

    expected = ids_of(theirs, [messages[0], *said(f"{AUDIO * 7}or{AUDIO * 4}", "red")])
    found = tokens_by_id([batch])
    assert {name: ids for name, (ids, _) in found.items()} == dict.fromkeys([*manifests, "parquet", "tsv"], expected)
    assert {learnt(theirs, labels) for _, labels in found.values()} == {"red<|im_end|>"}
    assert torch.equal(batch.labels[batch.labels != -100], batch.input_ids[batch.labels != -100])
    assert batch.audio_token_counts.tolist() == [7, 4] * 7 and batch.clip_counts.tolist() == [2] * 7
    for inputs, length, name in zip(batch.inputs, batch.input_lengths, ["a.wav", "b.wav"] * 7, strict=True):
        features = Fbank()(torch.from_numpy(soundfile.read(root / name, dtype="float32")[0]))
        torch.testing.assert_close(inputs[:length], features, atol=1e-3, rtol=0)


def test_spans_weights_and_the_audio_column(root, model, theirs):
    unlearnt = said("one", "red", "two", "blue")
    unlearnt[1]["weight"] = 0
    rows = [
        {"messages": said([clip("a.wav", offset=0.1, duration=0.24)], "red")},
        {"messages": said("<audio>one", "red"), "audio": "b.wav"},
        {"messages": said([text("<audio>")], "red")},
        {"messages": unlearnt},
    ]
    write_rows(root, rows)
    found = tokens_by_id(chat_module(root, model).train_dataloader())
    for name, question in (("0", AUDIO * 3), ("1", AUDIO * 4 + "one"), ("2", "<audio>")):
        assert found[name][0] == ids_of(theirs, said(question, "red"))
    assert learnt(theirs, found["3"][1]) == "blue<|im_end|>"


def test_a_bad_row_says_why_and_can_be_skipped(root, model):
    causes = {
        "gone.wav": {"messages": said([clip("gone.wav")], "red")},
        "unknown role 'robot'": {"messages": [{"role": "robot", "content": "a"}, *said("a", "b")]},
        "2 <audio> tag.* lists 1 clip": {"messages": said("<audio><audio>", "red"), "audios": ["a.wav"]},
        "0 <audio> tag.* lists 1 clip": {"messages": said("one", "red"), "audios": ["a.wav"]},
        "1 <audio> tag.* lists 0 clip": {"messages": said("<audio>", "red"), "audios": []},
        "no answer": {"messages": said("one")},
        "the part .*image": {"messages": said([{"type": "image", "image": "a.png"}], "red")},
        "an answer has audio": {"messages": said("one", [clip("a.wav")])},
        "no list of messages": {"messages": []},
    }
    good = {"messages": said("one", "red")}
    for cause, row in causes.items():
        write_rows(root, [good, row])
        with pytest.raises(DataError, match=f"train.jsonl, id '1': .*{cause}"):
            chat_module(root, model).train_dataloader()
    write_rows(root, [good, *causes.values()])
    batch = only_batch(chat_module(root, model, on_error="skip").train_dataloader())
    assert batch.ids == ["0"] and len(batch.skipped) == len(causes)


def test_a_clip_that_appears_is_counted_and_one_that_grows_is_refused(root, model):
    # The rows are too many for all of them to be in the sample that the cache's key has.
    rows = [{"messages": said("one", "red")}] * 150
    rows[1] = {"messages": said([clip("late.wav")], "red")}
    write_rows(root, rows)
    chat_module(root, model, on_error="skip").plan()
    write_clip(root, "late.wav", 16000)
    assert sum(batch.audio_token_counts.sum() for batch in chat_module(root, model).train_dataloader()) == 13

    write_rows(root, [*rows, rows[0]])
    chat_module(root, model).plan()
    write_clip(root, "late.wav", 32000)
    with pytest.raises(DataError, match=r"id '1'.* was planned with .*`rm .*tokens-\*`") as refusal:
        list(chat_module(root, model).train_dataloader())
    for file in glob.glob(str(refusal.value).split("`")[1].removeprefix("rm ")):
        Path(file).unlink()
    assert sum(batch.audio_token_counts.sum() for batch in chat_module(root, model).train_dataloader()) == 25


def test_a_transcript_gets_an_instruction_for_each_draw_and_the_first_in_evaluation(root, model, theirs):
    write_tsv(root / "st.tsv", [{"id": "s", "audio": "a.wav", "text": "RED", "target_language": "<audio>"}])
    write_rows(root, [{"messages": said("one", "two")}])
    source = Source("st.tsv", constants={"task": "translate"})
    options = {"train": [source, "train.jsonl"], "val": source, "on_leak": "keep"}
    options["tokenizer"] = {"pretrained": str(model), "normalizer": "lower"}
    data = chat_module(root, model, instructions={"translate": ["To {target_language}.", "A <audio> B"]}, **options)
    first, second = (ids_of(theirs, said(one, "red")) for one in (f"{AUDIO * 7}To <audio>.", f"A {AUDIO * 7} B"))
    drawn = {tuple(tokens_by_id([data.batch_at(epoch)])["s"][0]) for epoch in range(8)}
    assert drawn == {tuple(first), tuple(second)}
    assert tokens_by_id(data.val_dataloader())["s"][0] == first
    usual = tokens_by_id(chat_module(root, model, **options).val_dataloader())["s"][0]
    assert "Write down the speech in the language <audio>." in theirs.decode(usual)


@pytest.mark.parametrize(("column", "remedy"), [("question", "{question}"), ("source_text", "target_language")])
def test_the_default_instruction_is_not_given_to_a_row_that_may_need_another(root, model, column, remedy):
    write_rows(root, [{"audio": "a.wav", "text": "red", column: "Rot?"}])
    with pytest.raises(DataError, match=remedy):
        chat_module(root, model).batch_at()


@pytest.mark.parametrize("packed", [False, True])
def test_caps_hold_and_tokens_follow_the_clips_under_speed_perturbation(root, model, theirs, packed):
    write_mixed(root)
    augment = [{"_target_": "speech_datamodule.Speed", "factors": [0.5, 2.0]}]
    batching = {"max_tokens": 200, "packed": packed, "pad_to_multiple": 8}
    data = chat_module(root, model, features="waveform", augment=augment, batching=batching)
    batches = list(data.train_dataloader())
    pairs = set()
    for batch in batches:
        assert batch.input_ids.numel() <= 200 and batch.input_ids.shape[1] % 8 == 0
        counts = [math.ceil(length / 1280) for length in batch.input_lengths.tolist()]
        assert batch.audio_token_counts.tolist() == counts
        assert (batch.input_ids == data.audio_token_id).sum() == sum(counts)
        pairs |= {tuple(row.tolist()) for row in batch.input_lengths.split(batch.clip_counts.tolist()) if len(row) == 2}
    assert sum(map(len, batches)) == 24
    # The two clips of a row have their own factors.
    assert pairs & {(16000, 2560), (4000, 10240)}


def test_a_transcript_may_have_a_system_message_several_clips_or_no_text_yet(root, model, theirs):
    names = [write_clip(root, "first.wav", 16000), write_clip(root, "second.wav", 8000)]
    rows = [{"audio": names, "text": "red", "system": "blue"}, {"messages": said("red", "blue")}]
    write_rows(root, rows)
    write_rows(root, [*rows, {"audio": names[0]}], "new")
    data = chat_module(root, model, instructions="green", predict="new.jsonl")
    batch = only_batch(data.train_dataloader())
    place = batch.ids.index("0")
    asked = AUDIO * int(batch.audio_token_counts.sum()) + "green"
    expected = ids_of(theirs, [{"role": "system", "content": "blue"}, *said(asked, "red")])
    assert batch.input_ids[place, : batch.lengths[place]].tolist() == expected and batch.clip_counts[place] == 2
    assert sorted(only_batch(data.predict_dataloader()).clip_counts.tolist()) == [0, 1, 2]


def test_audio_that_would_be_taken_for_text_or_chosen_by_no_length_is_refused(root, model):
    name = write_clip(root, "first.wav", 16000)
    typed = [{"role": "user", "message_type": "audio", "content": name}, {"role": "assistant", "content": "red"}]
    for row, source, message in [
        ({"messages": typed}, "train", "message_type"),
        ({"messages": said("<speech>red", "blue"), "speech": name}, "train", "would not be heard"),
        ({"messages": said([clip(name)], "blue")}, {"path": "train", "where": "seconds > 5"}, "has no main audio"),
    ]:
        write_rows(root, [row])
        with pytest.raises(DataError, match=message):
            chat_module(root, model, train=[source]).batch_at()


def test_stored_features_take_the_tokens_of_their_frames(root, model):
    np.save(root / "a.npy", np.random.default_rng(0).random((81, 80), dtype=np.float32))
    write_tsv(root / "asr.tsv", [{"id": "a", "audio": "a.npy", "n_frames": 81, "tgt_text": "red"}])
    batch = chat_module(root, model, train="asr.tsv").batch_at()
    assert batch.inputs.shape == (1, 81, 80) and batch.audio_token_counts.tolist() == [11]


def test_features_on_the_device_have_the_same_masks(root, model):
    write_mixed(root, 6)
    augment = [{"_target_": "speech_datamodule.SpecAugment", "time_warp": 0}]
    here, there = (chat_module(root, model, augment=augment, features_on_device=flag) for flag in (False, True))
    torch.testing.assert_close(there.batch_at().inputs, here.batch_at().inputs, atol=1e-2, rtol=0)


def test_prediction_pads_prompts_on_the_left_even_if_training_is_packed(root, model, theirs):
    conversations = [said("one", "red", "two three", "blue"), said("one"), said([clip("b.wav")], "tall")]
    write_rows(root, [{"messages": messages} for messages in conversations])
    data = chat_module(root, model, train=None, predict="train.jsonl", batching={"packed": True})
    batch = only_batch(data.predict_dataloader())
    prompts = {"0": conversations[0][:3], "1": said("one"), "2": said(AUDIO * 4)}
    assert dict(zip(batch.ids, batch.texts, strict=True)) == {"0": "blue", "1": "", "2": "tall"}
    for name, ids, mask, positions in zip(
        batch.ids, batch.input_ids, batch.attention_mask, batch.position_ids, strict=True
    ):
        expected = ids_of(theirs, prompts[name], add_generation_prompt=True)
        padding = len(ids) - len(expected)
        assert ids.tolist() == [theirs.pad_token_id] * padding + expected
        assert mask.tolist() == [0] * padding + [1] * len(expected)
        assert positions[padding:].tolist() == list(range(len(expected)))


def test_a_set_is_packed_when_it_is_scored_and_keeps_to_the_cap_when_it_is_predicted(root, model, theirs):
    conversations = [said("x" * length, "red") for length in (1, 2, 3, 90)]
    write_rows(root, [{"messages": messages} for messages in conversations])
    total = sum(len(ids_of(theirs, messages)) for messages in conversations)
    sets = dict.fromkeys(("val", "test", "predict"), "train.jsonl")
    data = chat_module(root, model, batching={"packed": True, "max_tokens": total}, **sets)
    for loader in (data.val_dataloader(), data.test_dataloader()):
        assert only_batch(loader).input_ids.shape == (1, total)
    prompts = list(data.predict_dataloader())
    assert sum(map(len, prompts)) == 4 and max(batch.input_ids.numel() for batch in prompts) <= total


def test_long_rows_and_long_clips_are_never_cut(root, model, caplog):
    write_clip(root, "long.wav", 16001)
    short = {"messages": said([clip("a.wav")], "red")}
    write_rows(root, [short, {"messages": said([clip("long.wav")], "red")}, {"messages": said("one", "x" * 99)}])
    batching = {"max_tokens": 64, "pad_to_seconds": 1, "pad_to_multiple": 64}
    data = chat_module(root, model, val="train.jsonl", features="whisper", batching=batching)
    batch = only_batch(data.train_dataloader())
    assert batch.ids == ["0"] and batch.inputs.shape == (1, 100, 80)
    assert "1 with a clip longer than" in caplog.text and "max_tokens=64" in caplog.text
    with pytest.raises(DataError, match="id '1' is the first of 1 row"):
        data.val_dataloader()
    whole = tokens_by_id(chat_module(root, model, val="train.jsonl", batching=batching).val_dataloader())
    assert len(whole) == 3 and len(whole["2"][0]) > 99


def test_text_alone_needs_no_audio_tokens_and_gives_an_encoder_no_clips(root, model):
    write_rows(root, [{"messages": said("The <audio> tag", "red")}])
    batch = only_batch(chat_module(root, model, audio_tokens=None).train_dataloader())
    assert batch.input_lengths.shape == (0,)
    encoder = torch.nn.Conv1d(80, 4, 5)
    encoder(batch.inputs.mT).sum().backward()
    assert torch.equal(encoder.weight.grad, torch.zeros(4, 80, 5))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"audio_tokens": None}, "Set data.audio_tokens.token"),
        ({"audio_tokens": {"token": "<|sound|>", "per_second": 5}}, "not in the vocabulary"),
        ({"audio_tokens": {"token": AUDIO}}, "per_second"),
        ({"tokenizer": None}, "data.tokenizer.pretrained"),
        ({"normalize": "global"}, "data.normalize.stats"),
        ({"normalize": "speaker"}, "data/normalize=utterance"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(root, model, options, remedy):
    write_mixed(root, 3)
    with pytest.raises(DataError, match=remedy):
        chat_module(root, model, **options).batch_at()


def small_llm(theirs):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.Qwen2Config(vocab_size=len(theirs), num_hidden_layers=2, initializer_range=0.5, **sizes)


@pytest.mark.skipif(int(transformers.__version__.split(".")[0]) < 5, reason="It does not look for packed rows.")
def test_the_packed_loss_equals_the_padded_loss(root, model, theirs):
    write_rows(root, [{"messages": said(word, word * (1 + place), "and", word)} for place, word in enumerate(WORDS)])
    torch.manual_seed(0)
    llm = transformers.AutoModelForCausalLM.from_config(small_llm(theirs))
    padded, packed, fixed = (
        only_batch(chat_module(root, model, batching={"max_tokens": 900} | options).train_dataloader())
        for options in ({}, {"packed": True}, {"packed": True, "fixed_length": True})
    )
    assert packed.input_ids.shape == (1, padded.lengths.sum()) and fixed.input_ids.shape == (1, 900)
    assert packed.offsets.dtype == torch.int32 and packed.offsets.diff().tolist() == packed.lengths.tolist()
    expected, *losses = (llm(**inputs_for(llm, batch)).loss.item() for batch in (padded, packed, fixed))
    assert losses == pytest.approx([expected] * 2, abs=1e-5)
    assert llm(packed.input_ids, labels=packed.labels).loss.item() != pytest.approx(expected, abs=1e-3)


@pytest.mark.skipif(int(transformers.__version__.split(".")[0]) < 5, reason="Its processor writes one token a clip.")
def test_qwen2_audio_gets_what_its_own_processor_gives(root, theirs, tmp_path):
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(), chat_tokenizer(None))
    processor.save_pretrained(tmp_path / "qwen")
    # The last two are either side of a length at which a begun frame adds a token.
    names = [write_clip(root, f"{samples}.wav", samples) for samples in (16000, 8000, 8001)]
    messages = said([text("one"), clip(names[0]), clip(names[1])], "red", [clip(names[2]), text("and")], "blue")
    write_rows(root, [{"messages": messages}])
    data = chat_module(root, tmp_path / "qwen", audio_tokens={"token": AUDIO, "count": "qwen2_audio"}, **WHISPER)
    batch = data.batch_at()
    audio = [soundfile.read(root / name, dtype="float32")[0] for name in names]
    rendered = processor.apply_chat_template(messages, tokenize=False)
    expected = processor(text=rendered, audio=audio, sampling_rate=16000, return_tensors="pt")
    assert batch.audio_token_counts.tolist() == [25, 12, 13]
    assert learnt(theirs, batch.labels[0].tolist()) == "red<|im_end|>blue<|im_end|>"

    encoder = {"num_mel_bins": 80, "d_model": 8, "encoder_layers": 0, "encoder_attention_heads": 1}
    config = transformers.Qwen2AudioConfig(
        audio_config=encoder, text_config=small_llm(theirs).to_dict(), audio_token_index=data.audio_token_id
    )
    llm = transformers.Qwen2AudioForConditionalGeneration(config)
    inputs = inputs_for(llm, batch)
    assert inputs.keys() == {*expected, "labels"} and llm(**inputs).loss.isfinite()
    for name, value in expected.items():
        torch.testing.assert_close(inputs[name], value, atol=1e-3, rtol=0, check_dtype=False)
    with pytest.raises(DataError, match=r"for a clip the chat template writes <\|AUDIO\|>"):
        chat_module(root, tmp_path / "qwen", audio_tokens={"token": "<end>", "per_second": 25}).batch_at()


def test_a_processor_s_template_comes_first_and_the_user_s_before_that(root, model, theirs, tmp_path):
    write_rows(root, [{"messages": said("one", "red")}])
    shutil.copytree(model, tmp_path / "own")
    (tmp_path / "own/chat_template.json").write_text(json.dumps({"chat_template": "A" + CHATML}))
    (root / "b.jinja").write_bytes(("\ufeffB" + CHATML).replace("\n", "\r\n").encode())
    for start, given in (("A", None), ("B", "b.jinja"), ("C", "C" + CHATML)):
        batch = chat_module(root, tmp_path / "own", chat_template=given).batch_at()
        assert batch.input_ids[0].tolist() == ids_of(theirs, said("one", "red"), chat_template=start + CHATML)


class Listener(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def training_step(self, batch, batch_index):
        self.seen.append(tokens_by_id([batch]))
        return (self.weight * batch.inputs).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def test_a_checkpoint_needs_neither_the_model_s_folder_nor_the_cache(root, model, tmp_path):
    write_mixed(root)
    shutil.copytree(model, tmp_path / "own")
    overrides = [f"data.root={root}", "data.train=train", f"data.tokenizer.pretrained={tmp_path / 'own'}"]
    overrides += [f"data.audio_tokens.token={AUDIO}", "data.audio_tokens.per_second=12.5", "data.loader.num_workers=0"]
    data = compose_datamodule("data=chat", *overrides, "data.batching.packed=true", "data.batching.max_tokens=300")
    listener = Listener()
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(listener, data)
    trainer.save_checkpoint("last.ckpt")
    shutil.rmtree(tmp_path / "own")
    shutil.rmtree(tmp_path / "user-cache")
    restored = pickle.loads(pickle.dumps(ChatDataModule.from_checkpoint("last.ckpt")))
    assert tokens_by_id([restored.batch_at(index=1)]) == listener.seen[1]
    assert tokens_by_id(replay("last.ckpt", step=2)[0]) == listener.seen[2]


def test_it_is_exact_with_workers_and_resumes(root, model):
    write_mixed(root, 12)
    options = {"val": "train.jsonl", "augment": ["speed", "specaugment"]}
    assert_exact(lambda: chat_module(root, model, batching={"max_tokens": 200, "packed": True}, **options))


def hugging_face_trainer(llm, data, **options):
    class Mine(TransformersMixin, transformers.Seq2SeqTrainer):
        pass

    arguments = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, max_steps=2, save_strategy="no", **options)
    return Mine(llm, arguments, data=data)


@needs_trainer
def test_transformers_trainer_learns_from_packs_and_generates_from_prompts(root, model, theirs):
    write_rows(root, [{"messages": said(word * (1 + place), word)} for place, word in enumerate(WORDS[:4])])
    sets = {"val": "train.jsonl", "predict": "train.jsonl"}
    data = chat_module(root, model, batching={"packed": True}, **sets)
    torch.manual_seed(0)
    llm = transformers.AutoModelForCausalLM.from_config(small_llm(theirs))
    llm.generation_config.update(pad_token_id=theirs.pad_token_id, max_new_tokens=3)
    trainer = hugging_face_trainer(llm, data, learning_rate=1e-2)
    before = trainer.evaluate()["eval_loss"]
    padded = hugging_face_trainer(llm, chat_module(root, model, **sets)).evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before == pytest.approx(padded, abs=1e-4)

    generating = hugging_face_trainer(llm, chat_module(root, model, **sets), predict_with_generate=True)
    for place, answer in enumerate(generating.predict().predictions):
        prompt = ids_of(theirs, said(WORDS[place] * (1 + place)), add_generation_prompt=True)
        assert answer.tolist() == llm.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()

    blind = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=len(theirs), hidden_size=8, n_layer=1))
    with pytest.raises(DataError, match="lets packed rows see each other"):
        hugging_face_trainer(blind, chat_module(root, model, batching={"packed": True})).train()


def train_with_a_rank_that_hears_nothing(root, model):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    encoder = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv1d(80, 4, 5))
    clips = []
    for batch in chat_module(root, model, batching={"max_rows": 1}).train_dataloader():
        encoder(batch.inputs.mT).square().sum().backward()
        clips.append(len(batch.inputs))
    return clips, encoder.module.weight.grad.abs().sum().item()


@pytest.mark.long
def test_ranks_agree_when_one_has_no_clip(root, model):
    write_rows(root, [{"messages": said(question, "red")} for question in ("a", "b", "c", [clip("a.wav")])])
    (clips, gradient), (other_clips, other) = run_ranks(2, train_with_a_rank_that_hears_nothing, root, model)
    assert sorted(clips + other_clips) == [0, 0, 0, 1] and gradient == other > 0


@pytest.mark.long
def test_smollm2_gets_its_own_ids(root):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Hello, wörld! 🙂", "\n\n  spaces \n", "", "1 < 2 <| 3", "def f():\n\treturn {{ x }}", " 12345"]
    conversations = [said(one, other, other, one) for one in texts for other in texts]
    conversations.append([{"role": "system", "content": "Be brief."}, *said("Hi", "Hello")])
    write_rows(root, [{"messages": messages} for messages in conversations])
    found = tokens_by_id(chat_module(root, name, audio_tokens=None).train_dataloader())
    for number, messages in enumerate(conversations):
        ids, labels = found[str(number)]
        assert ids == ids_of(theirs, messages)
        answers = "".join(f"{one['content']}<|im_end|>" for one in messages if one["role"] == "assistant")
        assert learnt(theirs, labels).split() == answers.split()
