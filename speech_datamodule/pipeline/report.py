"""What a task tells the commands."""

from typing import Any, Literal, NamedTuple

import torch

from speech_datamodule.pipeline.split import Split
from speech_datamodule.util.errors import SettingsError


class Report:
    """What only a task can tell the `prepare`, `check` and `inspect` commands. `Task.make_report` returns one.

    Override the methods that you have something to say in.

    Members: `summary`, `problems`, `problem_of_text`, `preview`.

    Args:
        split: The rows that are reported on, which the report keeps as `self.split`.

    Example:
        class Speakers(Report):
            def summary(self):
                return [f"Speakers: {len(set(self.split.column('speaker')))}."]
    """

    def __init__(self, split: Split) -> None:
        self.split = split

    def summary(self) -> list[str]:
        """Returns paragraphs for `prepare` to print. The split is the training data, or else the first other set."""
        return []

    def problems(self) -> list[tuple[Literal["error", "warning"], str, str]]:
        """Returns `check`'s findings about one manifest as a whole, as (`"error"` or `"warning"`, kind, message)."""
        return []

    def problem_of_text(self, text: str, seconds: float) -> tuple[Literal["error", "warning"], str, str] | None:
        """Returns `check`'s finding about one row's text, in that same form, or None.

        Args:
            text: The row's text, which is not empty.
            seconds: The length of its audio.
        """
        return None

    def preview(self, batch: Any) -> tuple[torch.Tensor | None, str]:
        """Returns what `inspect` shows of a batch's first row: its input, and its tokens as readable text.

        The input is (frames, bins) or samples. With None, the row's own audio is shown.

        Args:
            batch: A training batch of one row.
        """
        return None, ""


class Problem(NamedTuple):
    severity: Literal["error", "warning"]
    kind: str
    message: str


def checked_problem(given: Any) -> Problem:
    if not (isinstance(given, tuple | list) and len(given) == 3 and given[0] in ("error", "warning")):
        raise SettingsError(f'A task\'s report gave the finding {given!r}. Give ("error" or "warning", kind, message).')
    return Problem(*given)
