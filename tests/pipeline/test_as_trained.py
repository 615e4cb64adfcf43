"""A checkpoint's model is evaluated on the inputs that it was trained on."""

import shutil

import numpy as np
import pytest

from speech_datamodule import DataError, SpeechToTextDataModule, train_tokenizer
from tests.support.corpora import assert_same_batches, module, write_split, write_tsv
from tests.support.jobs import Recorder, trainer

from_checkpoint = SpeechToTextDataModule.from_checkpoint


@pytest.fixture
def root(tmp_path):
    for name in ("train", "dev"):
        write_split(tmp_path / "corpus", name, [0.3, 0.4], language="en")
    return tmp_path / "corpus"


def save(data):
    (run := trainer(max_steps=1)).fit(Recorder(), data)
    run.save_checkpoint("last.ckpt")
    return data


@pytest.mark.parametrize(
    "change",
    [
        {"normalize": "none"},
        {"features": {"_target_": "speech_datamodule.Fbank", "num_mel_bins": 80, "low_freq": 300}},
        {"n_frames_per_step": 2},
    ],
)
def test_other_inputs_are_refused_wherever_a_model_would_get_them(root, change):
    save(module(root, val="dev"))
    message = f"other inputs than it was trained on: data.{next(iter(change))}"
    for stage, role in (("validate", "val"), ("test", "test"), ("predict", "predict")):
        with pytest.raises(DataError, match=message):
            getattr(trainer(), stage)(Recorder(), module(root, **{role: "dev"}, **change), ckpt_path="last.ckpt")
    data = from_checkpoint("last.ckpt", **change)
    for use in (data.val_dataloader, lambda: data.inputs_from(np.zeros(4000), 16000)):
        with pytest.raises(DataError, match=message):
            use()
    # Training goes on to make a model that suits them.
    run, model = trainer(max_epochs=1), Recorder()
    run.fit(model, data)
    assert len(model.batches("val")) == 1 == len(list(data.val_dataloader()))


def test_settings_that_only_training_uses_may_differ(root):
    trained = save(module(root, val="dev", augment="gain"))
    model = Recorder()
    trainer().validate(model, module(root, val="dev", seed=5, batching={"max_rows": 9}), ckpt_path="last.ckpt")
    assert_same_batches(model.batches("val"), trained.val_dataloader())


def test_another_request_must_be_made_through_from_checkpoint(root):
    save(module(root, val="dev", language_tag="prepend"))
    with pytest.raises(DataError, match=r"data\.language_tag was 'prepend' and is 'none'"):
        trainer().validate(Recorder(), module(root, val="dev", language_tag="none"), ckpt_path="last.ckpt")
    lengths = []
    for data in (from_checkpoint("last.ckpt"), from_checkpoint("last.ckpt", language_tag="none")):
        trainer().validate(model := Recorder(), data, ckpt_path="last.ckpt")
        lengths.append(model.batches("val")[0].target_lengths)
    assert (lengths[0] - lengths[1]).tolist() == [1, 1]


def test_an_argument_for_another_asset_is_refused_and_a_moved_file_is_not(root, tmp_path, caplog):
    for name, text in (("own", "abcdefghijklmnopqrstuvwxyz"), ("other", "xyz")):
        (tmp_path / "text").write_text(f"{text}\n")
        tokenizer = train_tokenizer(tmp_path / "text", model_type="char")
        tokenizer.save(tmp_path / name)
    (tmp_path / "speakers.txt").write_text("s1\ns0\n")
    trained = save(module(root, val="dev", tokenizer=tmp_path / "own.model", speakers=True))

    other = [tmp_path / "other.model", tokenizer, {"model_type": "bpe", "vocab_size": 25}]
    for name, value in [*(("tokenizer", one) for one in other), ("speakers", tmp_path / "speakers.txt")]:
        with pytest.raises(DataError, match=f"was given `{name}`.*Leave that argument out"):
            from_checkpoint("last.ckpt", **{name: value})
    moved = shutil.move(tmp_path / "own.model", tmp_path / "moved.model")
    assert_same_batches(from_checkpoint("last.ckpt", tokenizer=moved).val_dataloader(), trained.val_dataloader())

    model, data = Recorder(), module(root, val="dev", tokenizer=other[0], speakers=True)
    trainer().validate(model, data, ckpt_path="last.ckpt")
    assert_same_batches(model.batches("val"), trained.val_dataloader())
    assert "data.tokenizer is not used" in caplog.text


def test_a_waveform_is_refused_where_training_had_stored_features_of_another_width(root):
    np.save(root / "stored.npy", np.ones((30, 13), np.float32))
    write_tsv(root / "stored.tsv", [{"id": "a", "audio": "stored.npy", "n_frames": 30, "tgt_text": "a"}])
    save(module(root, train="stored"))
    with pytest.raises(DataError, match=r"stored features of 13 bins, but data\.features gives 80"):
        from_checkpoint("last.ckpt").inputs_from(np.zeros(4000), 16000)
