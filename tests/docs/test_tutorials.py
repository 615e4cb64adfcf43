"""The README's program and the tutorial, in real processes."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torchmetrics.functional.text import word_error_rate

from speech_datamodule import demo_corpus
from tests.support.jobs import CHECKOUT
from tests.support.pages import blocks, run_shell, save_files


def checkpoint(path):
    return torch.load(path, weights_only=True)


def assert_transcribes_the_new_files(path):
    with open(demo_corpus() / "dev.tsv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["tgt_lang"] == "en"]
    spoken = dict(sorted((f"{row['speaker']}/{row['id']}.opus", row["tgt_text"]) for row in rows))
    lines = list(map(json.loads, Path(path).read_text().splitlines()))
    assert [line["id"] for line in lines] == list(spoken)
    assert word_error_rate([line["prediction"] for line in lines], list(spoken.values())) < 0.35


def test_the_readmes_program_runs_as_pasted():
    (program,) = blocks(CHECKOUT / "README.md", "python")
    Path("pasted.py").write_text(program)
    run_shell("python pasted.py")
    (path,) = Path("lightning_logs").rglob("*.ckpt")
    assert checkpoint(path)["epoch"] == 4


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_tutorial_trains_resumes_and_transcribes():
    save_files("tutorial")
    make_and_check, start, resume, transcribe = blocks("tutorial", "sh")[:4]
    assert "240 rows" in run_shell(make_and_check)
    run_shell(start)
    progress = checkpoint("checkpoints/last.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    assert progress["total"]["processed"] == 40 and not progress["is_last_batch"]
    log = run_shell(resume)
    assert blocks("tutorial", "text")[-1] in log and float(re.findall(r"val_wer\W+(\d\.\d+)", log)[-1]) < 0.2
    run_shell(transcribe)
    assert_transcribes_the_new_files("transcripts.jsonl")


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_tutorials_resume_gives_the_weights_of_an_unbroken_run():
    save_files("tutorial")
    make_and_check, start, resume = blocks("tutorial", "sh")[:3]
    for commands in (make_and_check, start, resume):
        run_shell(commands)
    resumed = checkpoint("checkpoints/last.ckpt")
    shutil.rmtree("checkpoints")
    run_shell(resume)
    torch.testing.assert_close(checkpoint("checkpoints/last.ckpt")["state_dict"], resumed["state_dict"], rtol=0, atol=0)


@pytest.fixture
def app_commands():
    save_files("tutorial")
    exec(Path("make_folders.py").read_text(), {})
    return blocks("tutorial", "sh")[4:]


@pytest.mark.long
def test_the_hydra_app_trains_on_two_ranks(app_commands):
    assert "Starting with 2 processes" in run_shell(app_commands[0])
    assert checkpoint("experiment/last.ckpt")["global_step"] == 40


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_hydra_app_resumes_on_other_ranks_and_transcribes(app_commands):
    *training, transcribe = app_commands
    logs, steps = [], []
    for command in training:
        logs.append(run_shell(command))
        steps.append(checkpoint("experiment/last.ckpt")["global_step"])
    assert steps == [40, 80, 300]
    assert ["Starting with 2 processes" in log for log in logs] == [True, False, True]
    assert "goes on" in logs[2]
    run_shell(transcribe)
    assert_transcribes_the_new_files("experiment/transcripts.jsonl")
