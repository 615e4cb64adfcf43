"""The optional methods through which a task tells the commands what only it knows."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from speech_datamodule.pipeline.split import Split
from speech_datamodule.table.table import Table
from speech_datamodule.text.coverage import Coverage


class Problem(NamedTuple):
    severity: Literal["error", "warning"]
    kind: str
    message: str


class Preview(NamedTuple):
    """The first row of a batch: its input as (frames, bins) or as samples, and its tokens as readable text."""

    inputs: torch.Tensor | None = None
    tokens: str = ""


class ToolSupport:
    """`split` is the training data, or the first evaluation set where there is none."""

    def summary_sections(self, split: Split) -> list[str]:
        """For `prepare`."""
        return []

    def tokenizer_coverage(self, split: Split) -> dict[str, Coverage]:
        """For `inspect`."""
        reader = split.engine.reader
        found = (self.sampled_coverage(split, table) for role in reader.splits for table in reader.tables(role))
        return {name: coverage for of_table in found for name, coverage in of_table.items()}

    def sampled_coverage(self, split: Split, table: Table) -> dict[str, Coverage]:
        """How well the tokenizer covers one table's text, by language."""
        return {}

    def costliest_settings(self) -> dict[str, Any]:
        """For `find_max_batch`: options, by group, under which the plan's costliest batches are the true worst."""
        return {}

    def preview_batch(self, batch: Any) -> Preview:
        """For `inspect`. By default it shows the row's own audio."""
        return Preview()

    def check_split(self, split: Split) -> list[Problem]:
        """For `check`: the problems of one source as a whole."""
        return []

    def check_transcript(self, split: Split, text: str, seconds: float) -> Problem | None:
        """For `check`."""
        return None

    def reads_only_mono_audio(self, table: Table) -> bool:
        """If false, `check` also calls `load` on each row, and `pack` refuses, since it would lose the other data."""
        return False

    def files_beside_pack(self, split: Split) -> dict[str, Path]:
        """For `pack`: the files to copy, by their new names."""
        return {}
