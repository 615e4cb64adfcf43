"""The options that say where a source's timed segments are."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from speech_datamodule.config.options import OptionsOfPath, PathLike

# In place of a path, it says that the source's own rows are the segments.
OWN_ROWS = "rows"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segments(OptionsOfPath):
    """Names the files that give a `Source` its timed segments. Their path alone will do for the defaults.

    The formats are RTTM, CTM, STM, SRT, WebVTT and TextGrid. A UEM among them limits the rows to its regions. See
    docs/long-recordings.md.

    Args:
        path: A file, a folder or a pattern; a suffix such as `.srt`, for the file beside each recording; or a list of
            these. A relative path is tried under the root, and then in the launch folder. `rows` makes one row of
            each recording, whose segments are the source's own rows, such as those of Kaldi's `segments`.
        tiers: The tiers to read from a TextGrid that has several. Each tier's name is then its speaker. `["*"]` is all.
        on_unknown: What happens to a segment of a recording that the source lacks. Use `ignore` if one file covers
            several splits.

    Example:
        segments = Segments(path=["all.rttm", "train.uem"], on_unknown="ignore")
        meetings = Source("recordings", segments=segments)
    """

    key = "Source.segments"

    path: Sequence[PathLike] | PathLike
    tiers: Sequence[str] = ()
    on_unknown: Literal["raise", "ignore"] = "raise"

    def check(self) -> None:
        self.require("path", bool(self.paths) and all(self.paths), "a file, a folder or a suffix")

    @property
    def paths(self) -> list[str]:
        return list(map(str, self.path)) if isinstance(self.path, tuple) else [str(self.path)]


GivenSegments: TypeAlias = Mapping[str, Any] | Segments | Sequence[PathLike] | PathLike | None
