"""Temperature mixing: how many times an epoch draws from each part of the corpus."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from speech_datamodule.config.options import Options, refuse_unknown, require_plannable
from speech_datamodule.plan.batching import TICKS_PER_SECOND
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_DRAWS_PER_ROW, MAX_STAGES
from speech_datamodule.util.reporting import format_table, name_some

_MOST_GROUPS_SHOWN = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Stage(Options):
    key = "data.mixing.schedule"

    epoch: int | None = None
    alpha: float | Sequence[float] | None = None
    weights: Mapping[str, float] | None = None

    def check(self) -> None:
        self.require("epoch", self.epoch is not None and self.epoch >= 0, "the epoch that the stage starts at, from 0")
        self.require("alpha", self.alpha is None or np.all(np.array(self.alpha) >= 0).item(), "0 or more")
        self.require("weights", all(weight >= 0 for weight in (self.weights or {}).values()), "numbers from 0 up")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixing(Options):
    """Sets how much of an epoch comes from each language, source or other group of rows.

    A group's natural share is its share of the corpus, counted in `unit`. Its new share is that to the power `alpha`,
    times its weight, renormalised. docs/concepts.md has examples.

    Args:
        alpha: The power that natural shares are raised to. 1 keeps them, and 0 gives every group the same share. With
            two levels in `by`, it may be a list with a power for each.
        by: What the groups are. With `language` they are (source, target) language pairs, and rows with no language are
            grouped by split. It may also be `split`, or the name of any column. A list of two, such as
            `[split, language]`, shares the epoch out by the first, and then each of those shares by the second.
        unit: What shares are counted in: `hours`, `rows` or `tokens`. `auto` is hours, but tokens where batches are
            planned by their tokens, as for text and chat. An epoch has as much of this unit as the corpus has.
        weights: A factor for the share of each split, group or target language that it names, as in
            `+data.mixing.weights.train_fr=2`. A weight of 0 leaves those rows out. A name that could mean two
            different sets of rows is refused.
        epoch_hours: The length of every epoch, which is met within 10% or one row. None is the length of the corpus.
            Successive short epochs still go through all the rows. With many small groups, a group gets its share on
            average, and may be absent from an epoch. Text does not accept it.
        schedule: A list of stages, each a mapping `{epoch, alpha, weights}` that sets `alpha`, `weights` or both from
            its epoch on. Epochs count from 0. What a stage leaves out stays as it was, and empty `weights` clears them.
            See docs/long-runs.md.

    Example:
        schedule = [{"epoch": 8, "alpha": 1.0}, {"epoch": 10, "weights": {"train_es": 0}}]
        mixing = Mixing(alpha=0.5, schedule=schedule)
        data = SpeechToTextDataModule(root="corpus", train=["train_en", "train_es"], mixing=mixing)
    """

    key = "data.mixing"

    alpha: float | Sequence[float] = 1.0
    by: str | Sequence[str] = "language"
    unit: Literal["auto", "hours", "rows", "tokens"] = "auto"
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    epoch_hours: float | None = None
    schedule: Sequence[Mapping[str, Any]] = ()

    def check(self) -> None:
        self.require("by", len(self.levels) == len(set(self.levels)) in (1, 2), "one name, or a list of two")
        self._require_alpha_for_levels("data.mixing.alpha", self.alpha)
        self.require("alpha", min(self.alphas) >= 0, "0 or more")
        self.require_positive("epoch_hours")
        self.require("weights", all(weight >= 0 for weight in self.weights.values()), "numbers from 0 up")
        if len(self.schedule) > MAX_STAGES:
            raise SettingsError(f"data.mixing.schedule has {len(self.schedule):,} stages. Give at most {MAX_STAGES:,}.")
        stages = [vars(_Stage.of(stage)) for stage in self.schedule]
        for stage in stages:
            self._require_alpha_for_levels("An alpha of data.mixing.schedule", stage["alpha"])
        epochs = [stage["epoch"] for stage in stages]
        self.require("schedule", epochs == sorted(set(epochs)), "stages whose epochs rise")
        plain = ({name: value for name, value in stage.items() if value is not None} for stage in stages)
        object.__setattr__(self, "schedule", tuple(plain))

    def stages(self) -> dict[int, "Mixing"]:
        """Returns the mix of each stage, keyed by the stage's first epoch."""
        stages = {0: (mix := dataclasses.replace(self, schedule=()))}
        for stage in self.schedule:
            changed = {name: value for name, value in stage.items() if name != "epoch"}
            stages[stage["epoch"]] = mix = dataclasses.replace(mix, **changed)
        return stages

    @property
    def levels(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else list(self.by)

    @property
    def alphas(self) -> list[float]:
        """The power for each of the levels."""
        return list(self.alpha) if isinstance(self.alpha, Sequence) else [self.alpha] * len(self.levels)

    @property
    def alpha_of_languages(self) -> float:
        return dict(zip(self.levels, self.alphas, strict=True)).get("language", self.alphas[0])

    @property
    def columns(self) -> list[str]:
        """The manifest columns that `by` names."""
        return [level for level in self.levels if level not in ("language", "split")]

    def _require_alpha_for_levels(self, subject: str, alpha: object) -> None:
        if isinstance(alpha, Sequence) and len(alpha) != len(self.levels):
            raise SettingsError(
                f"{subject} is {list(alpha)}, and data.mixing.by has {len(self.levels)} level(s). Give one number, or "
                "one for each level."
            )


class Stratum(NamedTuple):
    """The rows of one split that belong to one group. `names` are what a weight may call it, each with its meaning."""

    group: str
    rows: np.ndarray
    split: str = ""
    names: tuple[tuple[str, str], ...] = ()
    # With two levels, the group of the first that `group` is a part of.
    outer: str = ""

    def named_among(self, weights: Container[str]) -> list[str]:
        return sorted({name for name, _ in self.names if name in weights})


class Unit(NamedTuple):
    """How an amount of data is shown: it is divided by `size`."""

    name: str
    size: float


UNITS = {"hours": Unit("hours", 3600 * TICKS_PER_SECOND), "tokens": Unit("M tokens", 1e6), "rows": Unit("k rows", 1e3)}


class Share(NamedTuple):
    """`length` is what the corpus holds, and `drawn` what an epoch takes."""

    rows: int
    length: float
    drawn: float


def draw_ratios(
    strata: Sequence[Stratum],
    sizes: np.ndarray,
    mixing: Mixing,
    key: str = "data.mixing.weights",
    ticks: np.ndarray | None = None,
) -> np.ndarray:
    """Returns how many times an epoch draws each row of each stratum.

    `sizes` are the strata's totals in the unit of the mix, and `ticks` their audio, if that is another. `key` names
    the weights in error messages.
    """
    refuse_unknown(key, mixing.weights, dict.fromkeys(sorted(name for one in strata for name, _ in one.names)))
    weights = np.array([math.prod(mixing.weights[name] for name in one.named_among(mixing.weights)) for one in strata])
    if not weights.any():
        raise SettingsError(f"{key} are all 0, so nothing would be drawn. Raise one.")
    totals = _totals_by([stratum.group for stratum in strata], sizes)
    factors = (totals / totals.max()) ** (mixing.alphas[-1] - 1)
    if len(mixing.levels) > 1:
        outers = [stratum.outer for stratum in strata]
        outer_totals = _totals_by(outers, sizes)
        # The second level only moves draws within a group of the first.
        factors *= outer_totals / _totals_by(outers, factors * sizes)
        factors *= (outer_totals / outer_totals.max()) ** (mixing.alphas[0] - 1)
    ratios = weights * factors
    if not mixing.epoch_hours:
        return ratios * (math.fsum(sizes) / math.fsum(ratios * sizes))
    drawn = math.fsum(ratios * (sizes if ticks is None else ticks))
    return ratios * (mixing.epoch_hours * 3600 * TICKS_PER_SECOND / drawn)


def _totals_by(names: Sequence[str], sizes: np.ndarray) -> np.ndarray:
    """Returns, for each size, the sum of all those with its name."""
    numbers = np.unique(names, return_inverse=True)[1]
    return np.bincount(numbers, sizes)[numbers]


def ambiguous_weight(strata: Sequence[Stratum], weights: Container[str]) -> str | None:
    """Returns a refusal if a weight's name has several meanings, and they do not all give the same rows."""
    meanings: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, stratum in enumerate(strata):
        for name, meaning in stratum.names:
            if name in weights:
                meanings[name][meaning].append(number)
    for name, found in meanings.items():
        if len(set(map(tuple, found.values()))) > 1:
            splits = dict.fromkeys(strata[number].split for numbers in found.values() for number in numbers)
            return (
                f"data.mixing has a weight for {name!r}, which could mean {' or '.join(found)}, in "
                f"{name_some(splits)}. Give the splits other names with Source(path, name=...), and weight by those."
            )
    return None


def require_few_draws(strata: Sequence[Stratum], ratios: np.ndarray) -> None:
    rows = np.array([len(stratum.rows) for stratum in strata])
    remedy = f"Lower data.mixing.epoch_hours, or the share of {strata[int(ratios.argmax())].group}."
    require_plannable(math.fsum(rows * ratios), int(rows.sum()), MAX_DRAWS_PER_ROW, "An epoch's draws", remedy)


def total_lengths(strata: Sequence[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    return np.array([max(lengths[rows].sum(dtype=np.float64), 1.0) for rows in strata])


def draw_count(stratum: Stratum, ratio: float) -> int:
    # A ratio that differs from 1 only by rounding error must not add a draw.
    return math.ceil(len(stratum.rows) * ratio * (1 - 1e-12))


def shares_by(
    names: Sequence[str], strata: Sequence[Stratum], sizes: np.ndarray, ratios: np.ndarray
) -> dict[str, Share]:
    shares: dict[str, Share] = defaultdict(lambda: Share(0, 0.0, 0.0))
    for name, stratum, size, ratio in zip(names, strata, sizes, ratios, strict=True):
        rows, length, drawn = shares[name]
        shares[name] = Share(rows + len(stratum.rows), length + size, drawn + size * ratio)
    return dict(shares)


def share_table(shares: dict[str, Share], unit: Unit) -> str:
    length, drawn = sum(share.length for share in shares.values()), sum(share.drawn for share in shares.values())
    rows = [
        [
            name,
            s.rows,
            f"{s.length / unit.size:.3f}",
            f"{s.length / length:.1%}",
            f"{s.drawn / drawn:.1%}",
            f"{s.drawn / s.length:.2f}",
        ]
        for name, s in shares.items()
    ]
    more = f"\n... and {len(rows) - _MOST_GROUPS_SHOWN} more groups" * (len(rows) > _MOST_GROUPS_SHOWN)
    return (
        format_table(
            ["group", "rows", unit.name, "natural share", "new share", "draws per row"], rows[:_MOST_GROUPS_SHOWN]
        )
        + more
    )
