"""Which training rows are left out."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from speech_datamodule.config.options import Options, PathLike
from speech_datamodule.util.errors import SettingsError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filter(Options):
    """Leaves out rows by their length, their tokens or their id.

    Only `exclude` applies to evaluation too; the limits apply to training rows. A limit of None is off. Dropped rows
    are counted, and the log gives the count for each reason.

    Args:
        min_seconds: Drops rows that are shorter than this. It applies to the whole row, even if a task crops it.
        max_seconds: Drops rows that are longer than this. It too applies to the whole row.
        max_tokens: Drops rows with more tokens than this, counted as in `target_lengths`.
        ctc_subsampling: Drops rows that are too short for CTC. Set it to the number of input steps that your model
            joins into one output. A row is dropped if its outputs (its input steps divided by this, rounded down) are
            fewer than its tokens plus the blanks needed between repeated tokens.
        unknown_tokens: What happens to training rows whose text gives an unknown token, with a tokenizer that the
            DataModule did not train. `refuse` stops the run if there are several, and they are over 1% of a
            manifest's rows in any language. `drop` leaves them out, and `keep` trains on them.
        exclude: A file of rows to leave out, such as `speech-datamodule check` writes. A line is an id, with its source
            before it if another source has that id too: see docs/evaluation.md. The file is read once, so an edit
            during a run takes effect at the next resume.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", filter=Filter(min_seconds=0.5, max_seconds=20))
    """

    key = "data.filter"
    files = ("exclude",)

    min_seconds: float | None = None
    max_seconds: float | None = None
    max_tokens: int | None = None
    ctc_subsampling: int | None = None
    unknown_tokens: Literal["refuse", "drop", "keep"] = "refuse"
    exclude: PathLike | None = None

    def check(self) -> None:
        self.require_not_negative("min_seconds")
        self.require_positive("max_seconds", "max_tokens", "ctc_subsampling")


def ctc_steps_needed(ids: Sequence[int]) -> int:
    """CTC needs a step for each token, and a blank between two that are the same."""
    return len(ids) + sum(first == second for first, second in itertools.pairwise(ids))


def apply_rules(row_count: int, rules: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    """Returns a mask of the rows that break no rule, and a count for each rule. A row counts under its first."""
    kept = np.ones(row_count, dtype=bool)
    dropped = {}
    for reason, broken in rules.items():
        if count := int(np.count_nonzero(kept & broken)):
            dropped[reason] = count
            kept &= ~broken
    if not kept.any():
        raise SettingsError(
            f"All {row_count} training rows are filtered out: {list_dropped(dropped)}. Change those settings."
        )
    return kept, dropped


def list_dropped(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in dropped.items())
