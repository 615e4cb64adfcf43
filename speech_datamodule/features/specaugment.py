"""SpecAugment (Park et al., 2019), as fairseq applies it, and with Lhotse's bound on all the time masks together."""

import dataclasses
import functools
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.config.options import Options

Preset = Literal["lb", "ld", "sm", "ss", "icefall"]


class _Unset(int):
    """Marks time_warp as unset, so that a stated 0 can turn a preset's warp off."""


UNSET = _Unset(0)


class _Policy(NamedTuple):
    freq_masks: int
    freq_width: int
    time_masks: int
    time_width: int
    time_share: float
    total_time_share: float | None = None
    probability: float = 1.0
    time_warp: int = 0


PRESETS = {
    "lb": _Policy(1, 27, 1, 100, 1.0),
    "ld": _Policy(2, 27, 2, 100, 1.0),
    "sm": _Policy(2, 15, 2, 70, 0.2),
    "ss": _Policy(2, 27, 2, 70, 0.2),
    "icefall": _Policy(2, 27, 10, 100, 1.0, total_time_share=0.15, probability=0.9, time_warp=80),
}


class Masks(NamedTuple):
    """Each mask is (start, stop). `warp` is the frame that a time warp moves, and the position that it moves to."""

    bins: list[list[int]]
    frames: list[list[int]]
    warp: tuple[int, int] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecAugment(Options):
    """Masks random bands of frequencies and spans of frames in training, and can warp time (Park et al., 2019).

    This is `data/augment=specaugment`. It follows fairseq: the width of each mask is drawn uniformly below its limit.
    An option that is left as None takes the preset's value.

    Args:
        preset: The policy that fills in the other options. `lb`, `ld`, `sm` and `ss` are the paper's, without time
            warping. `icefall` is Lhotse's SpecAugment as icefall sets it.
        freq_masks: The number of frequency masks.
        freq_width: The limit on a frequency mask's width, in bins.
        time_masks: The number of time masks.
        time_width: The limit on a time mask's width, in frames.
        time_share: A further limit on each time mask, as a share of the row's frames.
        time_warp: The limit on how far a time warp moves a frame, in frames. If it is left out or None, it takes the
            preset's value. Passing 0 turns warping off.
        mask_value: The value that masks are filled with. None is the mean of the utterance.
        total_time_share: A limit on all of the time masks together, as a share of the row's frames.
        probability: The share of rows that are changed at all.

    Example:
        augment = SpecAugment(preset="ld", time_masks=4, time_share=0.1)
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[augment])
    """

    key = "data.augment.specaugment"

    preset: Preset = "ld"
    freq_masks: int | None = None
    freq_width: int | None = None
    time_masks: int | None = None
    time_width: int | None = None
    time_share: float | None = None
    time_warp: int = UNSET
    mask_value: float | None = None
    total_time_share: float | None = None
    probability: float | None = None

    def __post_init__(self) -> None:
        if (self.time_warp is UNSET or self.time_warp is None) and self.preset in get_args(Preset):
            object.__setattr__(self, "time_warp", PRESETS[self.preset].time_warp)
        super().__post_init__()

    def check(self) -> None:
        self.require_not_negative(*_Policy._fields)
        for name in ("time_share", "total_time_share", "probability"):
            self.require(name, (getattr(self, name) or 0) <= 1, "a number from 0 to 1")

    @functools.cached_property
    def _policy(self) -> _Policy:
        given = {name: getattr(self, name) for name in _Policy._fields if getattr(self, name) is not None}
        return PRESETS[self.preset]._replace(**given)

    @property
    def mask_counts(self) -> tuple[int, int]:
        """The number of frequency masks, and the number of time masks."""
        return self._policy.freq_masks, self._policy.time_masks

    @property
    def numbers_needed(self) -> int:
        """How many uniform numbers a row needs: one if it may be skipped, two for each mask, and two for the warp."""
        return (self._policy.probability < 1) + 2 * sum(self.mask_counts) + 2

    def spans(self, numbers: np.ndarray, frames: np.ndarray, bins: int) -> np.ndarray:
        """Returns the masks of rows with these numbers of `frames`, as (rows, masks, 2), frequency masks first."""
        policy, frames, count = self._policy, frames[:, None], sum(self.mask_counts)
        is_in_time, own = np.arange(count) >= policy.freq_masks, numbers[:, -2 * count - 2 : -2]
        widest = np.where(is_in_time, self._widest_in_time(frames), min(policy.freq_width, bins))
        widths = (own[:, 0::2] * widest * (numbers[:, :1] < policy.probability)).astype(np.int64)
        starts = (own[:, 1::2] * (np.where(is_in_time, frames, bins) - widths)).astype(np.int64)
        return np.stack([starts, starts + widths], axis=2)

    def _widest_in_time(self, frames: np.ndarray) -> np.ndarray:
        """With `total_time_share`, a row uses the fewest masks that can reach that total, and they share it equally."""
        policy = self._policy
        widest = np.minimum(policy.time_width, (policy.time_share * frames).astype(np.int64))
        if policy.total_time_share is None:
            return widest
        total = policy.total_time_share * frames
        used = np.minimum(np.ceil(total / np.maximum(widest, 1)), policy.time_masks)
        is_used = np.arange(sum(self.mask_counts)) < policy.freq_masks + used
        return np.minimum(widest, total // np.maximum(used, 1)) * is_used

    def warp(self, numbers: np.ndarray, frames: int) -> tuple[int, int] | None:
        """Returns the frame that one row's time warp moves and where it lands, or None if the row is not warped."""
        reach = self.time_warp
        if not (0 < 2 * reach < frames and numbers[0] < self._policy.probability):
            return None
        moved = reach + int(numbers[-2] * (frames - 2 * reach))
        return moved, moved + int(numbers[-1] * (2 * reach - 1)) - reach + 1

    def masks(self, numbers: np.ndarray, shape: tuple[int, ...]) -> Masks:
        frames, bins = shape
        spans = self.spans(numbers[None], np.array([frames]), bins)[0].tolist()
        return Masks(spans[: self._policy.freq_masks], spans[self._policy.freq_masks :], self.warp(numbers, frames))

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Masks:
        return self.masks(generator.random(self.numbers_needed), shape)

    def apply(self, values: torch.Tensor, parameters: Masks) -> torch.Tensor:
        self.mask(values.numpy(), parameters)
        return values

    def mask(self, values: np.ndarray, masks: Masks, mean: float | None = None) -> None:
        """Warps and masks in place. A `mean` that is already known saves a pass over the values."""
        fill = mean if self.mask_value is None else self.mask_value
        if fill is None:
            fill = torch.from_numpy(values).mean().item()
        if masks.warp:
            moved, landing = masks.warp
            before, after = _stretched(values[:moved], landing), _stretched(values[moved:], len(values) - landing)
            values[:landing], values[landing:] = before, after
        library = native.kernels_for(values)
        for start, stop in masks.bins:
            if library and 0 <= start <= stop <= values.shape[1]:
                library.fill_columns(values.ctypes.data, *values.shape, start, stop, fill)
            else:
                values[:, start:stop] = fill
        for start, stop in masks.frames:
            values[start:stop] = fill


def _stretched(values: np.ndarray, frames: int) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.from_numpy(values).T[None], size=frames, mode="linear")[0].T.numpy()
