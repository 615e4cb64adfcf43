"""Chooses which samples of a row each draw takes."""

import dataclasses
import functools
import math
from typing import Literal

from speech_datamodule.config.options import Options
from speech_datamodule.corpus.sounds import Span
from speech_datamodule.plan.windows import WindowLayout
from speech_datamodule.util.rng import Draw, keyed_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Crop(Options):
    """Takes a random crop of each row in training, and whole rows or windows of the crop's size in evaluation.

    Each epoch takes a new crop, and only that part of the file is decoded. Batches are planned and mixed by the
    cropped lengths, and filtered by the whole ones. Speed perturbation cannot be used with a crop. See docs/audio.md.

    Args:
        samples: The crop's size in samples, at the rate of `features`. Give this or `seconds`. With neither, and
            without `to_shortest`, rows are not cropped.
        seconds: The crop's size in seconds.
        to_shortest: Crops each training batch to its shortest row, so that it has no padding. A size is then the
            upper limit.
        grid: Crops start at a multiple of this many samples.
        short: What happens to a row that is shorter than the crop. `whole` pads it to the batch's longest row, or to
            `batching.pad_to_seconds`. `repeat` repeats it until it is long enough. `drop` leaves it out of training.
        evaluation: `whole` serves whole rows. `windows` serves windows of the crop's size, which cover every sample.
            The last window is moved back to end with the row, and may be a little shorter if starts must keep to a
            grid or to frame labels.
        overlap: The share of a window that the next one repeats, from 0 up to but not including 1.

    Example:
        crop = Crop(seconds=1, short="repeat", evaluation="windows")
        data = AudioDataModule(root="corpus", train="train_en", val="dev", crop=crop)
    """

    key = "data.crop"

    samples: int | None = None
    seconds: float | None = None
    to_shortest: bool = False
    grid: int = 1
    short: Literal["whole", "repeat", "drop"] = "whole"
    evaluation: Literal["whole", "windows"] = "whole"
    overlap: float = 0.0

    def check(self) -> None:
        self.require_positive("samples", "seconds", "grid")
        self.require("seconds", not (self.samples and self.seconds), "null, or leave out data.crop.samples")
        if not (self.samples or self.seconds):
            for name in ("short", "evaluation"):
                self.require(name, getattr(self, name) == "whole", "whole, or set data.crop.samples or seconds")
        self.require("overlap", 0 <= self.overlap < 1, "a number from 0 up to, but not including, 1")
        self.require("overlap", self.evaluation == "windows" or not self.overlap, "0, or set evaluation=windows")

    @property
    def is_set(self) -> bool:
        return bool(self.samples or self.seconds or self.to_shortest)


class Cropper:
    """Applies a `Crop` at one sample rate. `label_period` is the fewest samples that hold a whole number of labels."""

    def __init__(self, crop: Crop, sample_rate: int, label_period: int) -> None:
        self.size = crop.samples or (max(1, round(crop.seconds * sample_rate)) if crop.seconds else None)
        self.grid, self._overlap = math.lcm(crop.grid, label_period), crop.overlap
        if self.size and crop.evaluation == "windows":
            crop.require("grid", self.grid <= self.size, "the crop's size or less, so that windows cover each row")

    def random_span(self, length: int, size: int, draw: Draw, purpose: str) -> Span | None:
        """Returns a random span of `size` samples, or None if the row is no longer than that."""
        if length <= size:
            return None
        choices = (length - size) // self.grid + 1
        return Span(keyed_integer(draw.seed, draw.epoch, draw.number, purpose) % choices * self.grid, size)

    @functools.cached_property
    def windows(self) -> WindowLayout:
        assert self.size
        hop = max(1, round(self.size * (1 - self._overlap)) // self.grid) * self.grid
        return WindowLayout(size=self.size, hop=hop, grid=self.grid)

    def window(self, length: int, place: int) -> Span | None:
        """Returns the row's window number `place`, or None if the row is no longer than one."""
        if length <= self.windows.size:
            return None
        return Span(*map(int, self.windows.spans(length, place)))
