"""How many tokens the rows of `data.long_form` take in a window, so that its plan can keep to every limit."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from speech_datamodule.corpus.segments.joined_spans import JoinedSpans
from speech_datamodule.pipeline.split import Split
from speech_datamodule.tasks.speech_to_text.timed_targets import Counts, TimedTargets

NO_LIMIT = 2**40


@dataclasses.dataclass(frozen=True)
class WindowTokens:
    """The most tokens that each row takes in a window, and how many a window that starts with it has room for."""

    own: np.ndarray
    room: np.ndarray
    # What a target adds to its rows' own, at most, and the limit that it is cut to.
    added: np.ndarray | int = 0
    limit: int = NO_LIMIT
    counts: Counts | None = None

    @classmethod
    def for_whisper(
        cls, counts: Counts, timed: TimedTargets, *, has_timestamps: bool, has_previous: bool
    ) -> "WindowTokens":
        own = counts.text + 2 * has_timestamps
        added = counts.added + timed.most_previous * has_previous
        return cls(own, timed.limit - 1 - counts.added, added, timed.limit, counts)

    def of_windows(self, joined: Sequence[JoinedSpans]) -> np.ndarray:
        return np.minimum(np.concatenate([one.tokens for one in joined]) + self.added, self.limit)

    def refusal(self, split: Split, is_kept: np.ndarray) -> str | None:
        if self.counts is None:
            return None
        for is_wrong, problem in (
            (
                self.counts.has_timestamps > 0,
                "has timestamps in its text, and data.long_form writes its own. Remove them, or unset data.long_form.",
            ),
            (
                self.counts.text + self.counts.added > self.limit,
                f"has over the {self.limit} tokens that Whisper's decoder takes. Cut it, or leave it out.",
            ),
        ):
            if (is_wrong & is_kept).any():
                return f"{split.corpus.describe(int(np.argmax(is_wrong & is_kept)))} {problem}"
        return None
