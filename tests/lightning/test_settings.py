"""Settings by every door: checkpoints, loggers, attributes and pickles."""

import collections
import copy
import datetime
import inspect
import io
import os
import pickle
import sys
import typing

import omegaconf
import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

import speech_datamodule
from speech_datamodule import Batching, DataError, Fbank, Mixing, SpeechToTextDataModule
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, fit, trainer
from tests.support.resuming import SaveAt

KINDS = [
    "SpeechToTextDataModule",
    "KaldiChunkDataModule",
    "TextDataModule",
    "TextToSpeechDataModule",
    "AudioDataModule",
]
OPTIONS = {"features": Fbank(num_mel_bins=40), "batching": {"max_rows": 2}, "augment": "specaugment"}


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(8))
    return tmp_path / "corpus"


class Configured(Recorder):
    def __init__(self, config, seed=7):
        super().__init__()
        self.save_hyperparameters()


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("the code was run",)


def saved(data, folder, config=None):
    trainer(max_epochs=1, callbacks=[SaveAt(folder)]).fit(model := Configured(config), data)
    return folder / "1-on_train_batch_end.ckpt", model.batches()


@pytest.mark.parametrize("door", ["from_checkpoint", "load_from_checkpoint"])
def test_a_checkpoint_opens_whatever_the_model_saved_and_runs_none_of_it(root, tmp_path, door):
    config = omegaconf.OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 2})
    path, _ = saved(module(root, **OPTIONS), tmp_path, config)
    others = [RunsCode(), {1, 2}, collections.defaultdict(list, a=[1]), collections.deque([1]), datetime.date.today()]
    torch.save(torch.load(path, weights_only=False) | {"more": [*others, torch.nn.Linear(2, 2), tmp_path, b"a"]}, path)
    data = getattr(SpeechToTextDataModule, door)(path)
    assert data.inputs_from(torch.rand(4000), 16000).shape == (23, 40) and data.batching.max_rows == 2
    assert not os.path.exists("the code was run")


def test_load_from_checkpoint_goes_on_from_its_place_and_reads_no_corpus_until_then(root, tmp_path):
    path, batches = saved(module(root, **OPTIONS), tmp_path)
    moved = root.rename(tmp_path / "moved")
    assert SpeechToTextDataModule.load_from_checkpoint(io.BytesIO(path.read_bytes())).feature_size == 40
    assert_same_batches(SpeechToTextDataModule.load_from_checkpoint(path, root=moved).train_dataloader(), batches[1:])
    with pytest.raises(DataError, match=r"data\.seed was 0 and is 1"):
        list(SpeechToTextDataModule.load_from_checkpoint(path, root=moved, seed=1).train_dataloader())


class PassingOn(SpeechToTextDataModule):
    def __init__(self, **options):
        super().__init__(**options)


class WithOwnArguments(SpeechToTextDataModule):
    def __init__(self, folder, bins=40, **options):
        own = {"features": {"num_mel_bins": bins}, "batching": Batching(max_rows=2)}
        super().__init__(root=folder, train="train", tokenizer={"model_type": "char"}, **own, **options)
        self.save_hyperparameters()


class Fixed(SpeechToTextDataModule):
    def __init__(self):
        super().__init__(root="corpus", train="train", tokenizer={"model_type": "char"}, **OPTIONS)


def test_subclasses_open_their_checkpoints(root, tmp_path):
    passing_on = PassingOn(root=root, train="train", tokenizer={"model_type": "char"}, **OPTIONS)
    for data in (passing_on, WithOwnArguments(str(root)), Fixed()):
        path, batches = saved(data, tmp_path / type(data).__name__)
        assert_same_batches(type(data).load_from_checkpoint(path).train_dataloader(), batches[1:])
    assert dict(WithOwnArguments("a").hparams) == {"folder": "a", "bins": 40}


@pytest.mark.parametrize("content", [b"", b"PK\3\4 cut short", b"text"])
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, content):
    (tmp_path / "a.ckpt").write_bytes(content)
    with pytest.raises(DataError, match=r"Cannot read the checkpoint .*a\.ckpt"):
        SpeechToTextDataModule.from_checkpoint(tmp_path / "a.ckpt")


def test_the_settings_reach_a_logger_beside_the_models(root, tmp_path):
    data = module(root, **OPTIONS, seed=3, remote={"storage_options": {"secret": "hidden"}})
    trainer(max_steps=1, logger=(logger := CSVLogger(tmp_path))).fit(Configured({"a": 1}), data)
    text = (tmp_path / logger.log_dir / "hparams.yaml").read_text()
    logged = yaml.safe_load(text)
    assert (logged["seed"], logged["data.seed"], logged["config"]) == (7, 3, {"a": 1}) and "hidden" not in text
    assert logged["batching"]["max_rows"] == 2 and logged["features"]["num_mel_bins"] == 40
    assert_same_batches(SpeechToTextDataModule(**data.hparams).train_dataloader(), fit(data, max_epochs=1).batches())


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_cannot_be_assigned(kind):
    data = getattr(speech_datamodule, kind)()
    for name in {*data.hparams, "cache_dir", "on_change"}:
        with pytest.raises(DataError, match=f"data.{name} cannot be changed"):
            setattr(data, name, None)
    data.note = "a user's own attribute"
    assert pickle.loads(pickle.dumps(data)).note == data.note


def test_the_loaders_options_can_be_assigned_since_they_take_effect(root):
    (data := module(root)).loader = {"num_workers": 1}
    assert data.train_dataloader().num_workers == 1


def test_a_subclass_may_keep_its_own_attributes(root):
    data = WithOwnArguments(str(root))
    data.train = "its own"
    assert len(data.plan()) == 4
    with pytest.raises(AttributeError, match=r"data\.mixing cannot be changed"):
        data.mixing = Mixing(alpha=0)


@pytest.mark.parametrize("copied", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy, copy.copy])
def test_copied_options_mean_what_they_meant(copied):
    chunks, text = speech_datamodule.KaldiChunkDataModule, speech_datamodule.TextDataModule
    assert chunks(batching=copied(Batching())).batching == Batching(max_seconds=None, max_rows=128)
    assert chunks(batching=copied(Batching(max_seconds=200))).batching == Batching(max_seconds=200, max_rows=None)
    assert text(batching=copied(Batching(max_rows=3))).batching == Batching(
        max_seconds=None, max_rows=3, max_tokens=4096
    )


@pytest.mark.parametrize("kind", [*KINDS, "TaskDataModule"])
def test_a_signature_shows_every_argument_and_an_unknown_one_suggests_the_right_one(kind):
    cls = getattr(speech_datamodule, kind)
    parameters = inspect.signature(cls).parameters
    assert {"root", "train", "loader"} < parameters.keys() == typing.get_type_hints(cls.__init__).keys() - {"return"}
    assert not any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    with pytest.raises(TypeError, match=f"{kind} has no argument 'bathcing'.*Did you mean 'batching'"):
        cls(bathcing=None)
    with pytest.raises(DataError, match="Did you mean 'max_rows'"):
        Batching(max_row=3)


@pytest.mark.parametrize("is_subclass_mode", [False, True])
@pytest.mark.parametrize("cls", [SpeechToTextDataModule, PassingOn])
def test_lightning_cli_offers_every_argument(root, monkeypatch, capsys, cls, is_subclass_mode):
    pytest.importorskip("jsonargparse")

    def run(*arguments):
        choice = [f"--data={cls.__module__}.{cls.__name__}"] if is_subclass_mode else []
        monkeypatch.setattr(sys, "argv", ["main.py", *choice, f"--data.root={root}", *arguments])
        base = LightningDataModule if is_subclass_mode else cls
        return LightningCLI(
            Recorder, base, subclass_mode_data=is_subclass_mode, seed_everything_default=False, run=False
        )

    with pytest.raises(SystemExit):
        run("--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["data"]
    assert printed.get("init_args", printed).keys() == inspect.signature(SpeechToTextDataModule).parameters.keys()
    data = run("--data.train=train", "--data.batching.max_rows=2", "--data.tokenizer.model_type=char").datamodule
    assert type(data) is cls and [len(batch) for batch in fit(data, max_epochs=1).batches()] == [2, 2, 2, 2]
