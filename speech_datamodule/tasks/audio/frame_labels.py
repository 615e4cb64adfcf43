"""Labels at a fixed rate, such as HuBERT's clusters, and the part of them that goes with a crop."""

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np

from speech_datamodule.config.options import Options, PathLike
from speech_datamodule.corpus.labels import UNKNOWN_LABEL
from speech_datamodule.corpus.references import with_list_parsed
from speech_datamodule.corpus.sounds import Part
from speech_datamodule.util.errors import LengthError, RowError

# A convolutional encoder gives a frame or two fewer than the audio's length times its rate.
_MOST_SECONDS_APART, _MOST_FRAMES_APART = 0.1, 2
# A rate such as 86.13 has been rounded. The true hop is a whole number of samples, or a simple fraction.
_LARGEST_DENOMINATOR = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrameLabels(Options):
    """Reads labels at a fixed rate, such as HuBERT's clusters, and crops them with the audio.

    The labels are whole numbers, from either a `column` or a `file`. Crops then start only where a label starts. A
    row is bad if its labels and its audio differ in length by more than both 0.1 s and two labels. See docs/audio.md.

    Args:
        column: A manifest column that holds a list of whole numbers, or the numbers with spaces between them.
        file: A file with a line of such numbers for each row of the manifest, in order. `{split}` stands for the
            manifest's name without its suffix, as in `{split}.km`. The file is looked for beside the manifest, and
            then under the root.
        rate: The number of labels in a second. It is required with `column` or `file`.

    Example:
        labels = FrameLabels(file="{split}.km", rate=50)
        data = AudioDataModule(root="corpus", train="train_en", crop=Crop(seconds=1), frame_labels=labels)
    """

    key = "data.frame_labels"
    files = ("file",)

    column: str | None = None
    file: PathLike | None = None
    rate: float | None = None

    def check(self) -> None:
        self.require_positive("rate")
        self.require("file", not (self.column and self.file), "null, or leave out data.frame_labels.column")
        self.require("rate", bool(self.rate or not self.is_set), "the number of labels a second, such as 50")
        self.require("rate", bool(self.is_set or not self.rate), "null, or name a column or a file")

    @property
    def is_set(self) -> bool:
        return bool(self.column or self.file)


class LabelCutter:
    def __init__(self, rate: float, sample_rate: int) -> None:
        self._rate, self._sample_rate = rate, sample_rate
        # Crops start at a multiple of this, where a sample and a label begin together.
        self.period = max(1, Fraction(sample_rate / rate).limit_denominator(_LARGEST_DENOMINATOR).numerator)

    def count(self, samples: int) -> int:
        return round(samples * self._rate / self._sample_rate)

    def cut(self, cell: Any, part: Part) -> np.ndarray:
        """Returns the labels for that part of the row. If they end before its audio does, the rest are -100."""
        cell = with_list_parsed(cell)
        labels = cell.split() if isinstance(cell, str) else cell
        if not isinstance(labels, list):
            raise RowError(
                f"its frame labels are {str(cell)[:40]!r}. Give a list, or numbers with spaces between them."
            )
        if abs(len(labels) / self._rate - part.seconds) > max(_MOST_SECONDS_APART, _MOST_FRAMES_APART / self._rate):
            raise LengthError(
                f"it has {len(labels)} frame labels for {part.seconds:.2f} s, which is "
                f"{len(labels) / part.seconds:.1f} a second, but data.frame_labels.rate is {self._rate:g}. "
                "Check the rate, and that the labels are in the order of the rows."
            )
        first, count = self.count(part.span.start), self.count(part.span.size)
        wanted, out = labels[first : first + count], np.full(count, UNKNOWN_LABEL, dtype=np.int64)
        try:
            # Converting through text refuses 1.5 and true, where int() alone would round them.
            out[: len(wanted)] = list(map(int, map(str, wanted)))
        except (ValueError, OverflowError) as error:
            raise RowError(f"its frame labels are not all whole numbers ({error}). Give each class a number.") from None
        return out
