"""The caps and shapes of a batch."""

import dataclasses
import sys
from typing import Any, Literal

import numpy as np

from speech_datamodule.options import Options

# Durations are whole nanoseconds, so that "rows times the longest" is compared with a cap exactly.
TICKS_PER_SECOND = 10**9
# Marks max_seconds as unset. Chunks and text have other defaults, so they must tell it from a stated 200.
_DEFAULT_SECONDS = float("200")


def ticks(seconds: float) -> int:
    return round(seconds * TICKS_PER_SECOND)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching(Options):
    """Caps per batch and rank, the order of training batches, and their shapes."""

    key = "data.batching"

    max_seconds: float | None = _DEFAULT_SECONDS
    max_rows: int | None = None
    max_tokens: int | None = None
    max_joint_size: int | None = None
    order: Literal["bucketed", "sorted", "random"] = "bucketed"
    row_multiple: int | None = None
    pad_to_multiple: int | None = None
    pad_to_seconds: float | None = None
    quadratic_seconds: float | None = None
    token_groups: int | None = None
    balance_ranks: bool = False
    costliest_first: bool | Literal["tokens", "joint"] = False

    def check(self) -> None:
        self.require_positive(
            "max_seconds", "max_rows", "max_tokens", "row_multiple", "pad_to_multiple", "pad_to_seconds"
        )
        self.require_positive("quadratic_seconds", "token_groups", "max_joint_size")
        if self.max_seconds and self.pad_to_seconds:
            self.require("pad_to_seconds", self.pad_to_seconds <= self.max_seconds, "max_seconds or less")

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling would make the mark an ordinary 200. Left out, it is found on the class.
        return {name: value for name, value in vars(self).items() if value is not _DEFAULT_SECONDS}

    @property
    def caps_tokens(self) -> bool:
        return bool(self.max_tokens or self.max_joint_size)

    @property
    def needs_tokens(self) -> bool:
        """Whether planning speech needs the length of each row's target."""
        return self.caps_tokens or bool(self.token_groups) or isinstance(self.costliest_first, str)

    def require_no_tokens(self, reason: str) -> None:
        self.require_unset(reason, "max_tokens", "max_joint_size", "token_groups")
        self.require("costliest_first", isinstance(self.costliest_first, bool), f"true or false; {reason}")

    def capped_by_rows(self, rows: int) -> "Batching":
        """With a cap on rows as the default, in place of the one in seconds."""
        if self.max_seconds is not _DEFAULT_SECONDS:
            return self
        return dataclasses.replace(self, max_seconds=None, max_rows=self.max_rows or rows)

    def capped_by_tokens(self, tokens: int) -> "Batching":
        if self.max_seconds is not _DEFAULT_SECONDS:
            return self
        return dataclasses.replace(self, max_seconds=None, max_tokens=self.max_tokens or tokens)

    def padded_steps(self, longest: int, step_seconds: float) -> int:
        """The size of the time axis of a batch whose longest row has this many steps."""
        steps = max(longest, round((self.pad_to_seconds or 0) / step_seconds))
        return steps + -steps % (self.pad_to_multiple or 1)

    def padded_lengths(self, lengths: np.ndarray, step: float) -> np.ndarray:
        """What rows of these lengths cost once padded. `step` is one step of the time axis, in their unit."""
        if self.pad_to_seconds:
            lengths = np.maximum(lengths, ticks(self.pad_to_seconds))
        if self.pad_to_multiple:
            unit = step * self.pad_to_multiple
            lengths = np.rint(np.ceil(lengths / unit - 1e-9) * unit).astype(np.int64)
        if self.quadratic_seconds:
            lengths = np.ceil(np.minimum(lengths * (1 + lengths / ticks(self.quadratic_seconds)), 2.0**62)).astype(
                np.int64
            )
        return lengths


@dataclasses.dataclass(frozen=True, kw_only=True)
class Caps:
    """The caps in the unit of the lengths: ticks for speech, tokens for text.

    `tokens` caps rows times the longest target of speech, and `joint` caps that times the longest length.
    """

    cost: int | None
    rows: int | None
    row_multiple: int = 1
    tokens: int | None = None
    joint: int | None = None

    @property
    def counts_tokens(self) -> bool:
        return bool(self.tokens or self.joint)

    def for_targets(self, longest: int) -> "Caps":
        """The same caps on rows and cost alone, for batches with no longer target."""

        def lowered(cap: int | None, shared: int | None) -> int | None:
            return min(cap or sys.maxsize, max(shared // max(longest, 1), 1)) if shared else cap

        cost, rows = lowered(self.cost, self.joint), lowered(self.rows, self.tokens)
        return Caps(cost=cost, rows=rows, row_multiple=self.row_multiple)

    def rows_within(self, longest: int) -> int:
        """How many rows a batch may hold when its longest is this long. Never fewer than one."""
        rows = min(self.rows or sys.maxsize, self.cost // max(longest, 1) if self.cost else sys.maxsize)
        return max(1, rows - rows % self.row_multiple or rows)
