"""The caps and shapes of a batch."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from speech_datamodule.config.options import Options

# Durations are whole nanoseconds, so that "rows times the longest" is compared with a cap exactly.
TICKS_PER_SECOND = 10**9
# What max_seconds="auto" means for speech.
DEFAULT_SECONDS = 200.0
# Our configs spell out every default, so a mapping with all these keys does not show which values the user chose.
_KEYS_OF_A_CONFIG = frozenset({"max_seconds", "max_tokens", "order", "row_multiple", "balance_ranks"})


def ticks(seconds: float) -> int:
    return round(seconds * TICKS_PER_SECOND)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching(Options):
    """Sets the size, order and shape of batches.

    Batches have caps and no fixed size. Every cap applies to one batch on one rank, and counts the padding. A training
    row that alone exceeds a cap is dropped with a warning, and such an evaluation row gets a batch of its own. If a cap
    that you left at its default would drop over 5% of the training data, that is an error. docs/concepts.md explains
    how the options work together.

    In speech, the caps on targets count tokens as `target_lengths` does, for the longest split that
    `tokenizer.sampling` can choose. When one is set, rows are batched with others of similar target length, which pads
    the audio a little more. The options that count tokens are refused by DataModules that have no text.

    Args:
        max_seconds: The most padded audio in a batch: its rows times its longest row. None is no limit. `auto` is
            200, but no limit for chunks and text. Text accepts no number.
        max_rows: The most rows in a batch. None is no limit. For chunks it counts chunks, and is 128 if you give
            neither this nor `max_seconds`.
        max_tokens: The most padded tokens in a batch: its rows times its longest target, in speech to text and text to
            speech. None is no limit. For text it is the rows times the longest side, and is 4096 if you give neither
            this nor `max_seconds`.
        max_joint_size: A cap on rows times the longest input's steps times the longest target, which is what a
            transducer's memory grows with. None is no limit.
        packed: Puts a batch's rows end to end, so that `max_seconds` and `max_tokens` cap their sum. A batch then has
            both long and short rows. It is for speech to text, chat and your own task. See docs/concepts.md.
        fixed_length: With `packed`, pads every batch to its cap, so that `torch.compile` meets one length.
        order: The order of training batches. `bucketed` batches rows of similar length together, and shuffles the
            batches. `sorted` serves the longest rows first, with ties shuffled. `random` ignores length, so it sizes
            every batch for the corpus's longest row.
        row_multiple: Makes the number of rows in a training batch a multiple of this, where the caps and the number of
            ranks allow.
        pad_to_multiple: Pads the time axis to a multiple of this many steps.
        pad_to_seconds: Pads the time axis to this fixed length, which must not exceed `max_seconds`. A longer row is
            treated like one that exceeds a cap.
        quadratic_seconds: Makes long rows cost more, as they do under attention. A row of t seconds counts as t + t² /
            `quadratic_seconds` against `max_seconds`.
        token_groups: Splits each bucket into this many groups of similar target length, so that targets need less
            padding.
        batches_per_step: The number of batches in one optimizer step, over all ranks. Each step then has the same
            batches on any number of ranks that divides this, and the ranks make up the rest by accumulation. See
            docs/loops.md. With None, the epoch is dealt for the ranks that there are.
        balance_ranks: Gives the ranks batches of similar length at each step, so that no rank waits for another. With
            `batches_per_step`, that is all the batches of an optimizer step.
        costliest_first: Starts each epoch with its costliest batch, so that a job that will run out of memory does so
            at once. True means the batch with the most padded seconds; if `max_joint_size` or `max_tokens` is set, the
            largest batch by that measure comes before it. `joint` or `tokens` chooses that one measure, and does not
            need its cap to be set.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", batching=Batching(max_seconds=60, max_rows=32))
    """

    key = "data.batching"

    max_seconds: float | Literal["auto"] | None = "auto"
    max_rows: int | None = None
    max_tokens: int | None = None
    max_joint_size: int | None = None
    packed: bool = False
    fixed_length: bool = False
    order: Literal["bucketed", "sorted", "random"] = "bucketed"
    row_multiple: int | None = None
    pad_to_multiple: int | None = None
    pad_to_seconds: float | None = None
    quadratic_seconds: float | None = None
    token_groups: int | None = None
    batches_per_step: int | None = None
    balance_ranks: bool = False
    costliest_first: bool | Literal["tokens", "joint"] = False

    def check(self) -> None:
        if self.max_seconds != "auto":
            self.require_positive("max_seconds")
        self.require_positive("max_rows", "max_tokens", "row_multiple", "pad_to_multiple", "pad_to_seconds")
        self.require_positive("quadratic_seconds", "token_groups", "max_joint_size", "batches_per_step")
        if self.seconds_cap and self.pad_to_seconds:
            self.require("pad_to_seconds", self.pad_to_seconds <= self.seconds_cap, "max_seconds or less")
        if not self.packed:
            self.require("fixed_length", not self.fixed_length, "false, or set data.batching.packed=true")
            return
        reason = "data.batching.packed fills each batch with rows of all lengths"
        self.require_unset(reason, "max_joint_size", "row_multiple", "token_groups")
        self.require("order", self.order != "sorted", f"bucketed; {reason}")
        self.require("packed", bool(self.seconds_cap or self.max_tokens), "false, or set max_seconds or max_tokens")

    @property
    def seconds_cap(self) -> float | None:
        """`max_seconds`, with `auto` as it is for speech."""
        return DEFAULT_SECONDS if self.max_seconds == "auto" else self.max_seconds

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

    def capped_by_seconds(self) -> "Batching":
        return dataclasses.replace(self, max_seconds=self.seconds_cap)

    def capped_by_rows(self, rows: int) -> "Batching":
        """Returns a copy whose default cap is on rows instead of seconds."""
        if self.max_seconds != "auto":
            return self
        return dataclasses.replace(self, max_seconds=None, max_rows=self.max_rows or rows)

    def capped_by_tokens(self, tokens: int) -> "Batching":
        if self.max_seconds != "auto":
            return self
        return dataclasses.replace(self, max_seconds=None, max_tokens=self.max_tokens or tokens)

    def padded_steps(self, longest: int, step_seconds: float) -> int:
        """The size of the time axis of a batch whose longest row has this many steps."""
        steps = max(longest, round((self.pad_to_seconds or 0) / step_seconds))
        return steps + -steps % (self.pad_to_multiple or 1)

    def padded_lengths(self, lengths: np.ndarray, step: float) -> np.ndarray:
        """Returns what rows of these lengths cost once padded. `step` is one step of the time axis, in their unit."""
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


def leaves_default(given: Any, cap: str, default: float = DEFAULT_SECONDS) -> bool:
    """Whether the user's `batching` argument leaves that cap at its default."""
    if isinstance(given, Mapping) and given.keys() >= _KEYS_OF_A_CONFIG and given[cap] == default:
        return True
    return getattr(Batching.of(given), cap) == getattr(Batching, cap)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Caps:
    """The caps in the unit of the lengths: ticks for speech, tokens for text.

    `cost` caps rows times the longest length. For speech, `tokens` caps rows times the longest target, and `joint` caps
    that times the longest length. For packs, `cost` caps the sum of the lengths, and stands for the cap on tokens too.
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
        """Returns equivalent caps on rows and cost alone, for batches whose targets have at most `longest` tokens."""

        def lowered(cap: int | None, shared: int | None) -> int | None:
            return min(cap or sys.maxsize, max(shared // max(longest, 1), 1)) if shared else cap

        cost, rows = lowered(self.cost, self.joint), lowered(self.rows, self.tokens)
        return Caps(cost=cost, rows=rows, row_multiple=self.row_multiple)

    def rows_within(self, longest: int) -> int:
        """Returns how many rows a batch may hold if its longest row has this length. It is at least one."""
        rows = min(self.rows or sys.maxsize, self.cost // max(longest, 1) if self.cost else sys.maxsize)
        return max(1, rows - rows % self.row_multiple or rows)
