"""TransformersMixin with small Whisper and wav2vec 2.0 models. test_setups.py has random stops and resumes."""

import logging
import shutil

import numpy as np
import pytest
import torch
import transformers

from speech_datamodule import (
    AudioDataModule,
    DataError,
    SpeechToTextDataModule,
    Task,
    TaskDataModule,
    TransformersMixin,
    Waveform,
    WhisperLogMel,
    Windows,
)
from tests.support.corpora import module, varied, write_split, write_tsv
from tests.support.jobs import run_ranks
from tests.support.loop_setups import arguments, needs_trainer

pytestmark = needs_trainer


class Trainer(TransformersMixin, transformers.Trainer):
    pass


class Seq2SeqTrainer(TransformersMixin, transformers.Seq2SeqTrainer):
    pass


def for_whisper(root, max_rows=4, batches_per_step=None, **options):
    batching = {"max_rows": max_rows, "pad_to_seconds": 1, "batches_per_step": batches_per_step}
    return module(root, **{"val": "dev", "features": WhisperLogMel(), "batching": batching, **options})


def whisper(data):
    torch.manual_seed(0)
    ids = data.tokenizer
    config = transformers.WhisperConfig(
        vocab_size=data.vocab_size,
        max_source_positions=50,
        init_std=0.3,
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        begin_suppress_tokens=None,
        pad_token_id=ids.pad_id,
        bos_token_id=ids.bos_id,
        eos_token_id=ids.eos_id,
        decoder_start_token_id=ids.decoder_start_id,
    )
    return transformers.WhisperForConditionalGeneration(config)


def for_ctc(root, max_rows=4, **options):
    defaults = {"val": "dev", "features": Waveform(), "normalize": "utterance", "targets": "ctc"}
    return module(root, batching={"max_rows": max_rows}, **defaults | options)


def wav2vec2(kind, **options):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_kernel=(20, 4),
        conv_stride=(20, 4),
        feat_extract_norm="layer",
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        do_stable_layer_norm=True,
        **{"mask_time_prob": 0.0, "layerdrop": 0.0, **options},
    )
    return kind(config)


def ctc_model(data, **options):
    return wav2vec2(
        transformers.Wav2Vec2ForCTC, vocab_size=data.vocab_size, pad_token_id=data.tokenizer.blank_id, **options
    )


def single_rows(data):
    return sorted(data.val_dataloader(), key=lambda batch: int(batch.rows))


@pytest.fixture
def prompted(root):
    """Its prompts have two lengths."""
    for name, count in (("train", 37), ("dev", 11)):
        rows = write_split(root, name, varied(count))
        write_tsv(root / f"{name}.tsv", [row | {"hint": ["red", "d"][place % 2]} for place, row in enumerate(rows)])
    return root


def test_whisper_gets_its_names_masks_and_labels(prompted, tmp_path):
    data = for_whisper(prompted, prompt="{hint}<|go|>")
    batch = next(iter(data.train_dataloader()))
    inputs = Trainer(whisper(data), arguments(tmp_path), data=data).model_inputs(batch)
    assert inputs.keys() == {"input_features", "attention_mask", "labels", "decoder_input_ids"}
    assert inputs["input_features"].shape == (len(batch), 80, 100)
    assert inputs["attention_mask"].sum(dim=1).tolist() == batch.input_lengths.tolist()
    for labels, text in zip(inputs["labels"], batch.texts, strict=True):
        assert labels[labels != -100].tolist() == [*data.tokenizer.encode(text), data.tokenizer.eos_id]
        assert labels[0] == -100


def whispers_results(root, folder, max_rows):
    data = for_whisper(root, max_rows, prompt="{hint}<|go|>")
    options = arguments(folder, predict_with_generate=True, generation_max_length=12)
    trainer = Seq2SeqTrainer(whisper(data), options, data=data)
    found = trainer.predict("val")
    return found.metrics["test_loss"], found.predictions, [one.id for one in trainer.evaluated]


def test_whispers_loss_and_transcripts_are_those_of_each_row_alone_on_any_ranks(prompted, tmp_path):
    data = for_whisper(prompted, 1, prompt="{hint}<|go|>")
    model, losses, written = whisper(data).eval(), [], []
    for batch in single_rows(data):
        prompt = int(batch.prompt_lengths)
        scores = model(batch.inputs.mT, decoder_input_ids=batch.prev_output_tokens).logits[0, prompt:]
        losses += torch.nn.functional.cross_entropy(scores, batch.targets[0, prompt:], reduction="none").tolist()
        ids = model.generate(
            batch.inputs.mT, decoder_input_ids=batch.prev_output_tokens[:, : prompt + 1], max_length=12
        )
        written.append(data.tokenizer.decode(ids[0]))
    assert len(set(written)) > 1
    # With one row to a batch, the ranks take 6 steps and 5.
    results = [whispers_results(prompted, tmp_path, 4), *run_ranks(2, whispers_results, prompted, tmp_path, 1)]
    for loss, predictions, ids in results:
        assert loss == pytest.approx(np.mean(losses), rel=1e-5)
        assert [data.tokenizer.decode(row) for row in predictions] == written
        assert ids == [f"dev{row}" for row in range(11)]

    (prompted / "bare.tsv").write_text(
        "audio\thint\n" + "".join(f"dev_{n}.wav\t{['red', 'd'][n % 2]}\n" for n in range(11))
    )
    bare = for_whisper(prompted, prompt="{hint}<|go|>", predict="bare")
    options = arguments(tmp_path, predict_with_generate=True, generation_max_length=12)
    predictions = Seq2SeqTrainer(model, options, data=bare).predict().predictions
    assert [data.tokenizer.decode(row) for row in predictions] == written


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_wav2vec2s_loss_is_the_mean_of_each_rows_own(root, tmp_path, reduction):
    data = for_ctc(root)
    model = ctc_model(data, ctc_loss_reduction=reduction).eval()
    alone = [model(batch.inputs, labels=batch.targets).loss.item() for batch in single_rows(for_ctc(root, 1))]
    trainer = Trainer(model, arguments(tmp_path, max_steps=5, learning_rate=0.01), data=data)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(np.mean(alone), rel=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.9 * np.mean(alone)


def test_a_classifier_gets_labels(root, tmp_path):
    data = AudioDataModule(root=root, train="train", test="dev", label="speaker", loader={"num_workers": 0})
    model = wav2vec2(transformers.Wav2Vec2ForSequenceClassification, num_labels=3)
    trainer = Trainer(model, arguments(tmp_path, max_steps=1), data=data)
    trainer.train()
    found = trainer.predict()
    assert found.label_ids.tolist() == [row % 3 for row in range(11)] and found.predictions.shape == (11, 3)


def test_windows_are_predicted_in_order_and_named(root, tmp_path):
    data = for_ctc(root, predict="dev_[12].wav", windows=Windows(seconds=0.2))
    trainer = Trainer(ctc_model(data), arguments(tmp_path), data=data)
    assert len(trainer.predict().predictions) == 4
    assert [(one.id[:5], round(one.start_seconds, 1)) for one in trainer.evaluated] == [
        ("dev_1", 0),
        ("dev_1", 0.2),
        ("dev_2", 0),
        ("dev_2", 0.2),
    ]


def trained(root, folder, ranks, source, stops=False):
    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = stops

    data = for_whisper(root, batches_per_step=4)
    options = arguments(
        folder,
        num_train_epochs=2,
        gradient_accumulation_steps=4 // ranks,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="steps",
        save_steps=2,
    )
    trainer = Trainer(whisper(data), options, data=data, callbacks=[Stop()])
    trainer.train(source)
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()


def test_whisper_ends_with_the_same_weights_on_one_rank_on_two_and_on_two_and_then_one(root, tmp_path):
    one = trained(root, tmp_path / "one", 1, None)
    two, _ = run_ranks(2, trained, root, tmp_path / "two", 2, None)
    early, _ = run_ranks(2, trained, root, tmp_path / "moved", 2, None, True)
    assert two == pytest.approx(one, abs=1e-5) and early != pytest.approx(one, abs=1e-3)
    assert trained(root, tmp_path / "moved", 1, True) == pytest.approx(one, abs=1e-5)


class Numbers(Task):
    def load(self, row, draw):
        return row.number

    def collate(self, items):
        return {"labels": torch.tensor(items)}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, labels):
        if self.training:
            self.seen.append(labels.tolist())
        return {"loss": self.weight + labels.float().mean(), "logits": labels[:, None].repeat(1, len(labels))}


def numbers(root, max_rows=4, **options):
    defaults = {"train": "train", "val": "dev", "batching": {"max_rows": max_rows}, "loader": {"num_workers": 0}}
    return TaskDataModule(Numbers(), root=root, **defaults | options)


def recorded(folder, data, source=None, callbacks=None, **options):
    options = arguments(folder, **{"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3, **options})
    trainer = Trainer(Recorder(), options, data=data, callbacks=callbacks)
    trainer.train(source)
    return trainer


def of_dicts(root, folder):
    trainer = Trainer(
        Recorder(),
        arguments(folder),
        data=numbers(root, val=["dev", "one"]),
        compute_metrics=lambda found: {"rows": len(found.label_ids)},
    )
    return trainer.evaluate(), trainer.predict(trainer.data.val_dataloader()[0]).predictions


def test_dicts_go_to_the_model_as_they_are_and_each_set_counts_each_row_once(root, tmp_path):
    write_split(root, "one", [0.3])
    for metrics, predictions in run_ranks(2, of_dicts, root, tmp_path):
        assert (metrics["eval_dev_rows"], metrics["eval_one_rows"]) == (11, 1)
        assert metrics["eval_dev_loss"] == pytest.approx(5)
        assert [set(row) - {-100} for row in predictions.tolist()] == [{row} for row in range(11)]


class Reversed(Numbers):
    def collate(self, items):
        return {"labels": torch.tensor(items[::-1]), "rows": items[::-1]}


def test_a_collate_that_reorders_names_its_rows(root, tmp_path):
    data = TaskDataModule(Reversed(), root=root, test="dev", loader={"num_workers": 0})
    assert Trainer(Recorder(), arguments(tmp_path), data=data).predict().label_ids.tolist() == list(range(11))


def test_another_datamodule_must_have_the_same_tokenizer_and_a_prompt_is_not_contradicted(root, tmp_path):
    data = for_whisper(root, prompt="<|go|>")
    trainer = Seq2SeqTrainer(whisper(data), arguments(tmp_path, predict_with_generate=True), data=data)
    assert trainer.evaluate(for_whisper(root, 2, prompt="<|go|>"))["eval_loss"] == pytest.approx(
        trainer.evaluate()["eval_loss"]
    )
    write_split(root, "other", varied(3), texts=["xyz"] * 3)
    with pytest.raises(DataError, match="does not have the tokenizer"):
        trainer.evaluate(for_whisper(root, train="other", val="other"))
    with pytest.raises(DataError, match="would ignore its language"):
        trainer.predict("val", language="fr")


def test_a_change_of_settings_is_refused_or_finishes_the_epoch(root, tmp_path):
    first = recorded(tmp_path, numbers(root))
    with pytest.raises(DataError, match="cannot resume exactly"):
        recorded(tmp_path / "next", numbers(root, 2), tmp_path / "checkpoint-6")
    resumed = recorded(tmp_path / "next", numbers(root, 2, on_change="continue"), tmp_path / "checkpoint-6")
    rows = [row for batch in first.model.seen[:6] + resumed.model.seen for row in batch]
    assert sorted(rows[:37]) == sorted(rows[37:]) == list(range(37))
    assert (resumed.state.global_step, resumed.state.epoch) == (resumed.state.max_steps, 2)


def test_a_resume_passes_over_an_unfinished_checkpoint_and_does_nothing_after_the_last_step(root, tmp_path):
    whole = recorded(tmp_path, numbers(root), max_steps=14)
    assert recorded(tmp_path, numbers(root), True, max_steps=14).model.seen == []
    (tmp_path / "checkpoint-14/trainer_state.json").unlink()
    (tmp_path / "checkpoint-12/trainer_state.json").write_text('{\n  "global_step"')
    resumed = recorded(tmp_path, numbers(root), True, max_steps=14, ignore_data_skip=True)
    assert resumed.model.seen == whole.model.seen[9:] and resumed.state.epoch == whole.state.epoch == 1.4
    whole.train()
    assert whole.model.seen[14:] == whole.model.seen[:14]


def test_a_checkpoint_without_our_state_goes_on_from_the_trainers_step(root, tmp_path, caplog):
    whole = recorded(tmp_path, numbers(root), gradient_accumulation_steps=3)
    (tmp_path / "checkpoint-6/speech_datamodule.pt").unlink()
    with caplog.at_level(logging.WARNING):
        resumed = recorded(tmp_path / "next", numbers(root), tmp_path / "checkpoint-6", gradient_accumulation_steps=3)
    assert resumed.model.seen == whole.model.seen[16:] and "holds no position" in caplog.text


def test_a_callback_that_looks_at_the_loader_moves_nothing(root, tmp_path):
    class Looking(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            next(iter(train_dataloader))

        on_train_begin = on_step_end

    expected = recorded(tmp_path / "plain", numbers(root)).model.seen
    assert recorded(tmp_path, numbers(root), callbacks=[Looking()]).model.seen == expected
    assert recorded(tmp_path / "next", numbers(root), tmp_path / "checkpoint-6").model.seen == expected[6:]


def test_without_the_mixin_a_resume_is_right_between_epochs_and_refused_inside_one(root, tmp_path):
    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return numbers(root).train_dataloader()

    def seen(source):
        trainer = Plain(Recorder(), arguments(tmp_path, num_train_epochs=2, save_strategy="steps", save_steps=5))
        trainer.train(source and str(tmp_path / source))
        return trainer.model.seen

    assert seen(None)[10:] == seen("checkpoint-10")
    with pytest.raises(DataError, match=r"use speech_datamodule.TransformersMixin"):
        seen("checkpoint-5")


def test_a_saved_model_has_the_tokenizer_and_statistics(root, tmp_path):
    data = for_whisper(root, normalize="global")
    trainer = Trainer(whisper(data), arguments(tmp_path, max_steps=1), data=data)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    shutil.rmtree(root)
    shutil.rmtree(tmp_path / "cache")
    loaded, waveform = SpeechToTextDataModule.from_checkpoint(tmp_path / "model"), torch.rand(4000)
    assert loaded.tokenizer.pieces == data.tokenizer.pieces
    assert torch.equal(loaded.inputs_from(waveform, 16000), data.inputs_from(waveform, 16000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: (whisper, for_whisper(root, targets="ctc"), {}), "Set data.targets=seq2seq"),
        (lambda root: (whisper, for_whisper(root, batching=None), {}), "pad_to_seconds=1 "),
        (lambda root: (whisper, for_whisper(root, features=Waveform()), {}), "takes features"),
        (lambda root: (ctc_model, for_ctc(root, targets="seq2seq"), {}), "Set data.targets=ctc"),
        (lambda root: (ctc_model, for_whisper(root, targets="ctc"), {}), "takes waveforms"),
        (lambda root: (with_a_letter_as_blank, for_ctc(root), {}), "that id is text"),
        (lambda root: (whisper, for_whisper(root, 2, 4), {}), "Set gradient_accumulation_steps=4"),
        (lambda root: (whisper, for_whisper(root), {"auto_find_batch_size": True}), "Lower the caps"),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(root, tmp_path, make, message):
    model_for, data, options = make(root)
    with pytest.raises(DataError, match=message):
        Trainer(model_for(data), arguments(tmp_path, max_steps=1, **options), data=data).train()


def with_a_letter_as_blank(data):
    return wav2vec2(
        transformers.Wav2Vec2ForCTC, vocab_size=data.vocab_size, pad_token_id=data.tokenizer.encode("e")[-1]
    )


def test_the_mixin_must_come_before_a_trainer(root):
    with pytest.raises(DataError, match=r"class Wrong\(TransformersMixin, Trainer\)"):
        type("Wrong", (transformers.Trainer, TransformersMixin), {})
    with pytest.raises(DataError, match=r"speech-datamodule\[transformers\]"):
        TransformersMixin(data=numbers(root))
