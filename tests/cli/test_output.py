"""What the command prints: --help, --version, the lines and bars of `train`, and the warning about the kernels."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import sys
import termios
from pathlib import Path

import pytest
import yaml

import speech_datamodule
from speech_datamodule.cli.compose import compose_config
from speech_datamodule.cli.help import COMMANDS, EXTRAS
from speech_datamodule.cli.main import main
from speech_datamodule.util import reporting
from tests.support.corpora import write_split
from tests.support.jobs import CHECKOUT, command, run_python, run_ranks

TRAIN = [
    *("train", "data.root=corpus", "data.train=train", "data.val=train", "data.tokenizer.model_type=char"),
    *("model.width=8", "trainer.max_epochs=2", "trainer.accelerator=cpu"),
]
EPOCH_LINE = r"epoch (\d)  step \d+  train_loss [\d.]+(  val_cer [\d.]+  val_wer [\d.]+)?  time [\d.]+s"
WARNING = "Running without the C kernels"


@pytest.fixture
def printed(monkeypatch, capsys):
    """Runs the command in this process, and returns its output or its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["speech-datamodule", *arguments])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                return stop.code
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_the_command_and_is_still_yaml(printed, name):
    text = printed(name, "--help")
    assert text.startswith(f"# {COMMANDS[name].summary}\n") and f"# usage:   speech-datamodule {name} " in text
    config = name if name in ("binarize", "normalize") else "speech_datamodule"
    usual = ["data=demo", "data.targets=ctc", "data.seed_model=true"] if name == "train" else []
    assert yaml.safe_load(text) == compose_config(config, usual, allow_missing=True)
    assert compose_config(config, re.search(rf"# example: speech-datamodule {name} (.*)", text)[1].split())


def test_a_mistyped_command_or_flag_gets_a_suggestion(printed):
    assert "Did you mean 'train'?" in printed("trian")
    assert "Did you mean '--dumpdir'?" in printed("normalize", "--dumpdr=x")
    assert "Did you mean 'output='?" in printed("normalize", "--output", "x")
    assert "hunter2" not in printed("data.remote.storage_options.key=hunter2", "train")


def test_version_reports_the_kernels_and_the_extras(printed, monkeypatch, kernels):
    monkeypatch.setitem(EXTRAS, "remote", ["pytest", "no-such-package"])
    monkeypatch.setitem(EXTRAS, "moses", ["pytest"])
    text = printed("--version")
    assert text.startswith(f"speech-datamodule {speech_datamodule.__version__}\n") and "C kernels: in use" in text
    assert re.search(r"remote +not installed \(needs no-such-package\)", text)
    assert re.search(rf"moses +installed \(pytest {pytest.__version__}\)", text)


def test_version_and_the_docs_know_every_extra():
    tomllib = pytest.importorskip("tomllib")
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = {extra: [re.match(r"[\w-]+", one)[0] for one in wanted] for extra, wanted in extras.items()}
    assert {extra: names[extra] for extra in names.keys() - {"benchmark", "docs", "dev"}} == EXTRAS
    assert all(f"| `{extra}` |" in (CHECKOUT / "docs/install.md").read_text() for extra in extras)


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, speech_datamodule as s; print(s.__version__, {'numpy', 'torch', 'hydra'} & set(sys.modules))"
    assert run_python("-c", code).stdout == f"{speech_datamodule.__version__} set()\n"


def run_into(folder, arguments, is_terminal):
    """Runs the command with its output going to a real terminal or pipe, and returns what was written there."""
    os.chdir(folder)
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    reading, writing = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    for descriptor in (1, 2):
        os.dup2(writing, descriptor)
    # Buffered, and never flushed here, so only what the command flushes is read.
    sys.stdout, sys.stderr = open(1, "w", closefd=False), open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    # Our own bars wait for a second before they appear.
    reporting._bar_options["delay"] = 0
    sys.argv = ["speech-datamodule", *arguments]
    main()
    os.set_blocking(reading, False)
    parts = []
    with contextlib.suppress(BlockingIOError):
        while True:
            parts.append(os.read(reading, 1 << 16))
    return b"".join(parts).decode()


def trained(*overrides, is_terminal=False, ranks=1):
    write_split(Path("corpus").absolute(), "train", [0.5, 0.5], texts=["a b", "b"])
    return run_ranks(ranks, run_into, Path.cwd(), [*TRAIN, *overrides], is_terminal)


@pytest.mark.long
def test_into_a_pipe_rank_0_prints_a_line_for_each_epoch_and_one_about_the_kernels(monkeypatch):
    monkeypatch.setenv("SPEECH_DATAMODULE_KERNELS", "0")
    options = ["trainer.devices=2", "trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2"]
    first, second = trained(*options, "data.loader.num_workers=1", ranks=2)
    lines = [(number, bool(scores)) for number, scores in re.findall(f"^{EPOCH_LINE}$", first, re.MULTILINE)]
    assert lines == [("0", False), ("1", True), ("2", False)], first
    assert "\r" not in first + second and "train_loss" not in second
    assert first.count(WARNING) == 1 and "Unset SPEECH_DATAMODULE_KERNELS" in first and WARNING not in second


@pytest.mark.parametrize("is_terminal", [True, False])
def test_bars_appear_on_a_terminal_or_when_asked_for(is_terminal):
    asked = [] if is_terminal else ["trainer.enable_progress_bar=true"]
    (text,) = trained("data.loader.num_workers=0", *asked, is_terminal=is_terminal)
    assert "Epoch 1: 100%" in text and "Reading text" in text and len(re.findall(EPOCH_LINE, text)) == 2, text


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_and_workers_that_are_started_afresh_do_not_repeat_the_warning(tmp_path, monkeypatch, strategy):
    write_split(tmp_path / "corpus", "train", [0.5, 0.5], texts=["a b", "b"])
    monkeypatch.setenv("SPEECH_DATAMODULE_KERNELS", "0")
    workers = ["data.loader.num_workers=1", "data.loader.multiprocessing_context=spawn"]
    result = command(*TRAIN, *workers, "trainer.devices=2", f"trainer.strategy={strategy}")
    assert result.stderr.count(WARNING) == 1 and len(re.findall(EPOCH_LINE, result.stdout)) == 2, result.stderr
