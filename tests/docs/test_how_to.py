"""The code blocks of the how-to pages."""

import json
import random
import re
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from speech_datamodule import SpeechToTextDataModule, demo_corpus, read_manifest
from speech_datamodule.cli.compose import compose_config
from speech_datamodule.cli.main import main
from speech_datamodule.recipes.training import reference_model
from tests.support import shards
from tests.support.corpora import module, noise, write_split, write_tsv
from tests.support.jobs import CHECKOUT, ids_of, run_python, trainer
from tests.support.pages import AnyModel, blocks
from tests.support.pairs import write_jsonl, write_pairs
from tests.support.pretrained import save_timed_whisper
from tests.support.recordings import write_recording

ON_THE_DEMO_CORPUS = ["concepts", "speech-to-text", "features", "formats"]


@pytest.mark.parametrize("page", ON_THE_DEMO_CORPUS)
def test_the_code_on_the_demo_corpus_runs(page):
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
        assert len(scope["data"].batch_at()) > 0
    assert scope


def test_the_code_on_evaluation_runs():
    Path("corpus").symlink_to(demo_corpus())
    dropping, joined, _ = blocks("evaluation", "python")
    exec(dropping, scope := {})
    held_out, trained = (set(ids_of(getattr(scope["data"], f"{role}_dataloader")())) for role in ("val", "train"))
    assert held_out and trained and not held_out & trained
    exec(joined, scope)
    assert len(ids_of(scope["data"].val_dataloader())) == sum(
        len(read_manifest(f"corpus/{name}")) for name in ("dev", "train_es")
    )


def run_blocks_on_loops():
    scope = {}
    for block in blocks("loops", "python"):
        exec(block, scope)
    return sorted(scope["ids"]), len(scope["data"].plan()) % 4


@pytest.mark.long
def test_the_code_on_other_loops_runs():
    Path("corpus").symlink_to(demo_corpus())
    # In a process of its own, since Accelerate keeps its state.
    result = run_python("-c", f"from {__name__} import run_blocks_on_loops; print(run_blocks_on_loops())")
    assert result.stdout == f"{sorted(read_manifest('corpus/dev')['id'].to_pylist()), 0}\n", result.stderr


def save_checkpoint(data):
    (runner := trainer(max_steps=1)).fit(AnyModel(), datamodule=data)
    runner.save_checkpoint("last.ckpt")


def test_the_code_on_text_runs(capsys):
    Path("corpus").symlink_to(demo_corpus())
    exec(*blocks("text", "python"), {})
    assert capsys.readouterr().out == "three four\n"


def test_the_code_on_prediction_runs():
    save_checkpoint(SpeechToTextDataModule(root=demo_corpus(), train="train_de", tokenizer={"model_type": "char"}))
    Path("recordings").mkdir()
    soundfile.write("recordings/call.wav", noise(40 * 16000), 16000)
    exec(blocks("evaluation", "python")[-1], {"model": AnyModel()})
    lines = map(json.loads, Path("transcripts.jsonl").read_text().splitlines())
    assert [(line["id"], line["start_seconds"]) for line in lines] == [("call.wav", 0), ("call.wav", 28)]


def test_the_code_on_long_recordings_runs(tmp_path):
    write_recording(Path("talks/call.wav"), 40)
    Path("talks/call.srt").write_text(
        "1\n00:00:01,000 --> 00:00:03,500\nHello.\n\n2\n00:00:04,000 --> 00:00:05,000\nYes?\n"
    )
    Path("talks.rttm").write_text("SPEAKER call 1 1 38 <NA> <NA> A <NA> <NA>\n")
    task, diarization, whisper, transcripts = blocks("long-recordings", "python")
    exec(task, scope := {"__name__": __name__, "model": AnyModel()})
    audio, _, turns = scope["data"].batch_at()
    assert audio.shape == (4, 160_000) and [(0, 10, "A")] in turns
    exec(diarization, scope)
    assert scope["batch"].activity.shape == (4, 500, 1)
    save_timed_whisper(tmp_path / "whisper")
    exec(whisper.replace("openai/whisper-tiny", str(tmp_path / "whisper")), scope)
    assert scope["data"].batch_at().texts == ["Hello. Yes?"]
    save_checkpoint(scope["data"])
    exec(transcripts, scope)
    assert json.loads(Path("whole.jsonl").read_text())["prediction"] == "call.wav call.wav"
    assert Path("subtitles/call.wav.srt").read_text().count("-->") == 2


def test_the_code_on_model_outputs_runs():
    Path("corpus").symlink_to(demo_corpus())
    write, join, train = blocks("model-outputs", "python")
    exec(write + join, scope := {"__name__": __name__})
    assert scope["codes"].dtype == torch.int16 and 1900 < scope["offsets"][-1] <= 2000
    data = SpeechToTextDataModule(root="corpus", train="train_de", predict="dev", tokenizer={"model_type": "char"})
    trainer(callbacks=[scope["PredictionWriter"]("transcripts.jsonl")]).predict(AnyModel(), data)
    exec(train, scope)
    assert len(scope["data"].split_names("train")) == 1 and len(scope["data"].batch_at()) > 1


def test_the_code_on_synthesis_runs():
    Path("corpus").symlink_to(demo_corpus())
    Path("sentences.txt").write_text("eins zwei\n")
    train, speak = blocks("text-to-speech", "python")
    exec(train, scope := {"model": AnyModel()})
    save_checkpoint(scope["data"])
    exec(speak, scope)
    assert len(scope["ids"]) == len("Good morning.")


@pytest.mark.long
def test_the_code_on_conversations_runs():
    write_split(Path("corpus"), "asr", [0.3, 0.2], language="en")
    soundfile.write("corpus/a.wav", noise(16000), 16000)
    Path("corpus/chat.jsonl").write_text(*blocks("chat", "json"))
    scope, counts = {}, []
    for block in blocks("chat", "python"):
        exec(block, scope)
        counts.append(len(ids_of(scope["data"].train_dataloader())))
    assert counts == [2, 4]


def test_the_code_on_fairseq_runs():
    write_split(folder := Path("must-c/en-de").absolute(), "train_st", [0.3, 0.2], texts=["b a", "a"])
    (folder / "dict.txt").write_text("a 2\nb 1\n")
    (folder / "config_st.yaml").write_text("vocab_filename: dict.txt\n")
    exec(*blocks("migrating", "python"), scope := {})
    assert scope["sample"]["target"].tolist() == [[5, 4, 2], [4, 2, 1]]


@pytest.mark.parametrize("page", ["tasks", "audio"])
@pytest.mark.long
def test_the_code_on_pairs_of_audio_runs(tmp_path, page):
    rows = write_pairs(tmp_path / "corpus", "pairs", [70_000, 20_000, 9000])
    write_jsonl(tmp_path / "corpus/pairs.jsonl", [row | {"room": row["topic"]} for row in rows])
    code = blocks(page, "python")
    ending = "print(len(list(data.train_dataloader())))\nglobals().get('test_my_task', int)()"
    (tmp_path / "page.py").write_text("\n".join(["import numpy as np, torch", *code, ending]))
    result = run_python("page.py")
    assert result.returncode == 0 and int(result.stdout.split()[-1]) > 0, result.stderr


def test_the_code_on_choosing_rows_runs(tmp_path):
    for name in ("cv/clips/a.mp3", "musan/noise/a.wav", *(f"voxceleb/dev/wav/id1000{n}/v/1.wav" for n in (1, 2))):
        (path := tmp_path / "corpus" / name).parent.mkdir(parents=True)
        soundfile.write(path, noise(8000), 16000)
    rows, chance = [], random.Random(0)
    words = ["".join(chance.choices(string.ascii_letters, k=6)) for _ in range(1500)]
    for number in range(30):
        shutil.copy(tmp_path / "corpus/cv/clips/a.mp3", tmp_path / f"corpus/cv/clips/{number}.mp3")
        text = " ".join(chance.sample(words, 400))
        rows.append({"client_id": number // 2, "path": f"{number}.mp3", "sentence": text, "up_votes": number % 4})
    write_tsv(tmp_path / "corpus/cv/train.tsv", rows)
    scope, counts = {}, []
    for block in blocks("sources", "python"):
        exec(block, scope)
        counts.append(len(texts := [text for batch in scope["data"].train_dataloader() for text in batch.texts]))
    assert 0 < counts[0] < 15 and sorted(texts) == sorted(row["sentence"].lower() for row in rows)
    assert scope["speakers"].labels == {"id10001": 0, "id10002": 1}


def test_the_steps_on_steering_a_run_work(tmp_path, monkeypatch, capsys, caplog):
    """Each `train` takes a few more steps of one epoch."""
    for name, texts in (("train", ["red"] * 60), ("dev", ["red"] * 2), ("more", ["red"] * 8 + ["жёлтый"])):
        write_split(tmp_path / "corpus", name, [0.5] * len(texts), same_audio=True, texts=texts)
    monkeypatch.chdir(tmp_path)
    page, logs = (CHECKOUT / "docs/long-runs.md").read_text(), []
    small = ["data.tokenizer.model_type=char", "data.batching.max_rows=3", "data.loader.num_workers=0", "model.width=8"]
    for number, block in enumerate(blocks("long-runs", "sh")):
        # The shell runs the block and prints the command's arguments. Starting Python for each would take a minute.
        script = "\n".join(['speech-datamodule() { printf "%s\\n" "$@"; }', re.search("RUN=.*", page)[0], block])
        arguments = subprocess.check_output(["bash", "-ec", script], text=True, timeout=60).splitlines()
        steps = f"trainer.max_steps={3 * number + 3}"
        monkeypatch.setattr(
            sys, "argv", ["", *arguments, *small, steps, "trainer.accelerator=cpu", "data.cache_dir=cache"]
        )
        caplog.clear()
        main()
        logs.append(capsys.readouterr().out + caplog.text)
    assert "Step 2 took 3 rows" in logs[1] and "Epoch 0 goes on" in logs[2] and "9 draws" in logs[2]
    assert "max_seconds was 200.0 and is 100.0" in logs[3] and "more.tsv: 1 of 9 rows" in logs[4]
    assert "Training mix from epoch 10" in logs[5]

    saver = ModelCheckpoint("runs/checkpoints", save_last=True, enable_version_counter=False)
    data = module(tmp_path / "corpus", train=["train", "more"], targets="ctc", on_change="continue")
    runner = trainer(max_steps=16, enable_checkpointing=True, callbacks=[saver])

    def make(feature_size, vocab_size):
        assert vocab_size < module(tmp_path / "corpus", train=["train", "more"]).vocab_size
        return reference_model(data, {"width": 8, "learning_rate": 0.001})

    exec(*blocks("long-runs", "python"), {"data": data, "trainer": runner, "MyModel": make})
    assert runner.global_step == 16


def test_the_two_ways_to_configure_are_the_same():
    imports, _, by_arguments, by_overrides = blocks("configuration", "python")[0].splitlines()
    settings = []
    for line in (by_arguments, by_overrides):
        exec(f"{imports}\n{line}", scope := {})
        settings.append(scope["data"].hparams)
    assert settings[0] == settings[1] and settings[0]["batching"]["max_seconds"] == 60


def test_every_page_with_python_has_a_test_that_runs_it():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    pages = {page.stem for page in CHECKOUT.glob("docs/*.md") if blocks(page, "python")}
    # test_reference.py runs the docstrings that api.md is made from, and test_finetuning.py runs the other page.
    assert {f"{page}.md" for page in pages if f'"{page}"' not in tests} == {"api.md", "pretrained-models.md"}


def test_every_command_in_the_manual_has_valid_overrides():
    """They name corpora that are not here, so they are only composed."""
    commands = []
    for page in sorted(CHECKOUT.glob("docs/*.md")):
        for block in blocks(page, "sh"):
            lines = re.findall(r"speech-datamodule (?!-).*", block.replace("\\\n", " "))
            commands += [shlex.split(line, comments=True)[1:] for line in lines if "$RUN" not in line]
    assert len(commands) > 15
    for name, *overrides in commands:
        overrides = [override for override in overrides if not override.startswith("--")]
        compose_config(
            name if name in ("binarize", "normalize") else "speech_datamodule", overrides, allow_missing=True
        )


def test_the_code_that_publishes_an_index_runs():
    for number in range(2):
        shards.write_webdataset(Path("corpus/shards"), number)
    exec(*blocks("scale", "python"), {})
    Path("corpus").rename("moved")
    assert shards.served(shards.started("moved/train.parquet")) == shards.expected(range(2))
