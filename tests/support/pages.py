"""Reads the code blocks of the manual, and follows a page as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule

from tests.support.jobs import CHECKOUT, TIMEOUT_SECONDS


class AnyModel(LightningModule):
    """Stands for the reader's own model."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_index):
        return self.weight**2

    def predict_step(self, batch, batch_index):
        return batch.ids

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def blocks(page, language=r"\w+"):
    """The page is a name under docs/, or a path."""
    text = (page if isinstance(page, Path) else CHECKOUT / f"docs/{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def save_files(page):
    """A block whose first line is a comment with a file's name is that file."""
    for block in blocks(page):
        if name := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(name[1]).write_text(block)


def run_shell(script):
    """Returns all that the commands print."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(CHECKOUT), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        ["bash", "-ec", script],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout
