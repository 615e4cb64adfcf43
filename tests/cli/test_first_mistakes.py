"""What a newcomer gets wrong first. Each message must lead to the remedy."""

import json
import sys

import pytest
import soundfile
import yaml

from speech_datamodule import Batching, DataError, SpeechToTextDataModule, compose_datamodule
from speech_datamodule.cli.main import main
from tests.support.corpora import noise


@pytest.fixture
def folder(tmp_path):
    (train := tmp_path / "speech/train").mkdir(parents=True)
    for number, text in enumerate(["yes", "no", "maybe"]):
        soundfile.write(train / f"{number}.wav", noise(8000 + number), 16000)
        (train / f"{number}.txt").write_text(text)
    return train


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"root": "spech"}, "spech does not exist"),
        ({"train": "trian"}, "Did you mean 'train'"),
        ({"train": "train/0.wave"}, "Did you mean '0.wav'"),
        ({"num_workers": 2}, 'loader={"num_workers": ...}'),
        ({"vocab_size": 30}, 'tokenizer={"vocab_size": ...}'),
        ({"batch_size": 8}, 'batching={"max_rows": ...}'),
        ({"tokenizer": "char"}, 'tokenizer={"model_type": "char"}'),
        ({}, "model_type=char"),
    ],
)
def test_a_wrong_argument(folder, arguments, message):
    with pytest.raises(DataError) as caught:
        SpeechToTextDataModule(**{"root": "speech", "train": "train"} | arguments).setup("fit")
    assert message in str(caught.value)


def test_batch_size_leads_to_max_rows():
    with pytest.raises(DataError, match="Did you mean 'max_rows'"):
        Batching(batch_size=8)
    with pytest.raises(DataError, match=r"Did you mean data\.batching\.max_rows"):
        compose_datamodule("data.batch_size=8")


def test_the_help_of_train_shows_the_values_that_it_uses(monkeypatch, capsys):
    run(monkeypatch, "train", "--help")
    data = yaml.safe_load(capsys.readouterr().out)["data"]
    assert (data["targets"], data["seed_model"]) == ("ctc", True)


def test_check_warns_of_a_tokenizer_that_cannot_be_trained(folder, monkeypatch, capsys):
    assert run(monkeypatch, "check", "data.root=speech", "data.train=train", "data.loader.num_workers=0") == 0
    printed = capsys.readouterr().out
    assert "Training would stop" in printed and "vocab_size is 1000" in printed and "0 errors, 1 warning." in printed


def test_check_says_that_a_transcript_is_missing(folder, monkeypatch, tmp_path):
    (folder / "1.txt").unlink()
    assert run(monkeypatch, "check", "data.root=speech", "data.train=train", "data.loader.num_workers=0") == 1
    findings = json.loads((tmp_path / "check/report.json").read_text())["findings"]
    (error,) = [finding for finding in findings if finding["severity"] == "error"]
    assert error["id"] == "1.wav" and "no .txt or .lab beside it" in error["message"]
