"""The docstrings, and the pages that are generated from them."""

import inspect
import re
import shutil
import textwrap

import pytest
import torch
from lightning.pytorch import Trainer

import speech_datamodule
from speech_datamodule import SpeechToTextDataModule, Task, TaskDataModule, demo_corpus
from tests.support.jobs import CHECKOUT, run_python, trainer
from tests.support.pages import AnyModel

PUBLIC = {name: getattr(speech_datamodule, name) for name in speech_datamodule.__all__}
EXAMPLES = {name: textwrap.dedent(inspect.getdoc(one).partition("\nExample:\n")[2]) for name, one in PUBLIC.items()}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """What docs/api.md says that the examples assume."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(demo_corpus(), folder / "corpus")
    data = SpeechToTextDataModule(
        root=folder / "corpus", train="train_de", tokenizer={"vocab_size": 30}, cache_dir=folder / "cache"
    )
    (runner := trainer(max_steps=3)).fit(AnyModel(), datamodule=data)
    runner.save_checkpoint(folder / "last.ckpt")
    return folder


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_in_a_docstring_runs(name, prepared, tmp_path):
    assert PUBLIC[name].__name__ == name
    code = compile(EXAMPLES[name], name, "exec")
    assert EXAMPLES[name]
    if EXAMPLES[name].startswith("# Needs "):
        pytest.skip(EXAMPLES[name].partition("\n")[0])
    for file in ("corpus", "last.ckpt"):
        (tmp_path / file).symlink_to(prepared / file)
    exec(code, scope := PUBLIC | {"__name__": __name__, "torch": torch, "Trainer": Trainer, "model": AnyModel()})
    # Some examples are methods of a task.
    if methods := {name: scope[name] for name in ("load", "make_assets") if name in scope}:
        task = type(
            "Example", (Task,), {"load": lambda _, row, draw: row.id, "collate": lambda _, items: items} | methods
        )
        assert len(TaskDataModule(task(), root="corpus", train="train_de").batch_at()) == 60


def test_the_reference_is_up_to_date():
    result = run_python(CHECKOUT / "scripts/make_reference.py", "--check")
    assert result.returncode == 0, result.stderr


def test_every_page_that_the_package_or_the_changelog_names_exists():
    files = [CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("speech_datamodule/**/*.py")]
    files += CHECKOUT.glob("speech_datamodule/**/*.yaml")
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert {page for page in named if not (CHECKOUT / page).exists()} == set()
