import re

import pytest

from speech_datamodule import demo_corpus
from tests.support.jobs import command

QUIET = "trainer.enable_progress_bar=false"


@pytest.mark.long
def test_the_demo_learns_on_two_processes():
    result = command(
        "train", "trainer.devices=2", "trainer.max_epochs=6", "model.width=96", "data.batching.max_seconds=10", QUIET
    )
    rates = [float(rate) for rate in re.findall(r"val_wer (\S+)", result.stdout)]
    assert len(rates) == 6 and rates[-1] < 0.7 < rates[0], result.stdout + result.stderr
    assert result.stderr.count("new share") == 1


def test_the_demo_corpus_is_small():
    assert sum(path.stat().st_size for path in demo_corpus().rglob("*")) < 3_000_000


@pytest.mark.long
def test_prepare_fills_the_cache_and_prints_a_summary(tmp_path):
    result = command("prepare", "data=demo", "data.cache_dir=cache")
    assert re.search(r"de-de +60 ", result.stdout) and "Vocabulary size: 56" in result.stdout
    assert len(list(tmp_path.glob("cache/*.model"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "data.root=nowhere", "data.train=train"], "no manifest 'train'"),
        pytest.param(["train", "trainer.devises=2"], "devises", marks=pytest.mark.long),
        (["prepare", "data.trian=x"], "trian"),
        (["fly"], "no command 'fly'"),
    ],
)
def test_a_mistake_prints_one_message(arguments, message):
    result = command(*arguments)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
