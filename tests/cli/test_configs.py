import hydra
import pytest

from speech_datamodule import (
    AudioDataModule,
    DataError,
    KaldiChunkDataModule,
    SpecAugment,
    SpeechToTextDataModule,
    TextDataModule,
    TextToSpeechDataModule,
    compose_datamodule,
)
from speech_datamodule.cli.compose import compose_config
from tests.support.corpora import only_batch, open_state, write_split

MODULES = {
    "speech_to_text": SpeechToTextDataModule,
    "kaldi_chunks": KaldiChunkDataModule,
    "audio": AudioDataModule,
    "text": TextDataModule,
    "text_to_speech": TextToSpeechDataModule,
}


@pytest.mark.parametrize("name", MODULES)
def test_the_configs_defaults_are_the_constructors(name):
    composed, plain = compose_datamodule(f"data={name}"), MODULES[name]()
    assert open_state(composed)["settings"] == open_state(plain)["settings"] and composed.loader == plain.loader


@pytest.mark.parametrize("value", ["[a,b]", "a,b", "'a, b'"])
def test_splits_are_a_list_or_a_comma_separated_string(tmp_path, value):
    write_split(tmp_path, "a", [0.2])
    write_split(tmp_path, "b", [0.2, 0.2])
    assert sum(map(len, compose_datamodule(f"data.train={value}").plan())) == 3


@pytest.mark.parametrize("path", ["epoch=3-step=9.ckpt", "données (1)/it's.ckpt", "a b\\c=\\"])
def test_paths_need_no_quotes(path):
    assert compose_config("speech_datamodule", [f"ckpt_path={path}"])["ckpt_path"] == path


def test_groups_and_their_options():
    data = compose_datamodule(
        "data/augment=[specaugment]", "data.augment.specaugment.preset=sm", "data.transforms=[deltas]"
    )
    assert data.augment == [SpecAugment(preset="sm")] and data.feature_size == 240
    assert compose_datamodule("data/features=waveform").normalize.mode == "none"


def test_a_users_own_classes_can_be_named(tmp_path):
    write_split(tmp_path, "a", [0.2], texts=["a"])
    own = [
        "data.features._target_=tests.features.test_features.Loudness",
        "+data.features.gain=0",
        "data/normalize=none",
    ]
    data = compose_datamodule("data.train=a", *own, "+data.tokenizer._target_=tests.text.test_tokenizer_training.Bytes")
    batch = only_batch(data.train_dataloader())
    assert batch.inputs.shape == (1, 21, 1) and not batch.inputs.any() and batch.targets.tolist() == [[97, 256]]


def test_composing_inside_a_hydra_app_leaves_that_app_alone(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 1\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose_datamodule("data.seed=4").seed == 4
        assert hydra.compose("mine").answer == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batching.max_second=3", "max_second"),
        ("data.batching.max_seconds=-1", "data.batching.max_seconds is -1"),
        ("data.batching.max_rows=many", "whole number"),
        ("data.mixing.alpha=0,5", "data.mixing.alpha is '0,5'"),
        ("data.targets=rnnt", "seq2seq or ctc"),
        ("data/features=mfcc", "waveform"),
        ("data.features.high_freq=9000", "data.features.high_freq"),
        ("+data.colour=red", "data.colour"),
        ("data.features._target_=no.Such", "no.Such"),
    ],
)
def test_a_wrong_override_names_its_key(override, message):
    with pytest.raises(DataError, match=message):
        compose_datamodule(override)


@pytest.mark.parametrize("choice", ["speech_to_text", "audio", "task", "kaldi_chunks"])
def test_an_apps_config_may_give_augment_as_a_list(tmp_path, choice):
    (tmp_path / "config.yaml").write_text(f"defaults: [data: {choice}, _self_]\ndata:\n  augment: [speed, gain]\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert hydra.compose("config").data.augment == ["speed", "gain"]
