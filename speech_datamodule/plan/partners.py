"""Chooses other rows for each draw, within a length that is fixed for each row so that batches can be planned.

The rows that may be partners are sorted by length within each group, and cut into classes of a few rows or a narrow
range. Each row is given one class at random, and is planned with that class's longest. A draw picks within the class.
"""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.config.options import Options, checked
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.rng import Draw, keyed_integer, uniform
from speech_datamodule.util.shared_arrays import by_reference, narrowed

# A class has this many rows more than a draw needs, so that a row's partners can change.
_SPARE_ROWS = 3
# Beyond that, its lengths are about one of these steps apart at most.
_LEVELS = np.cumprod(np.full(540, 1.08))
_MOST_PARTNERS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Partner(Options):
    """Says which other rows a draw is given, as a voice prompt or to mix with. See docs/tasks.md.

    A partner is another row of the training data, or of the same evaluation set, that no filter leaves out. A row whose
    cell is empty in one of these columns neither has a partner nor is one.

    Args:
        same: A column, or a list of them, in which the partner must have the row's value. `source` is the row's source,
            unless a manifest has such a column.
        different: A column in which it must have another value.
        min_seconds: The least length of a partner. None is no limit.
        max_seconds: The greatest length of a partner. Longer rows are not chosen. None is no limit.
        count: How many partners each draw has, all different.

    Example:
        prompt = Partner(same="speaker", max_seconds=10)
        data = TextToSpeechDataModule(root="corpus", train="train_de", partners={"prompt": prompt})
    """

    key = "data.partners"

    same: str | Sequence[str] | None = None
    different: str | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    count: int = 1

    def check(self) -> None:
        self.require_positive("max_seconds")
        self.require_not_negative("min_seconds")
        self.require("count", 1 <= self.count <= _MOST_PARTNERS, f"a number from 1 to {_MOST_PARTNERS}")
        self.require("different", self.different not in self.same_columns, "a column that is not in `same`")
        if self.min_seconds and self.max_seconds:
            self.require("min_seconds", self.min_seconds <= self.max_seconds, "max_seconds or less")

    @property
    def same_columns(self) -> list[str]:
        return [self.same] if isinstance(self.same, str) else list(self.same or ())

    @property
    def columns(self) -> list[str]:
        return [*self.same_columns, *filter(None, [self.different])]

    def in_words(self) -> str:
        rules = [f"the same {column}" for column in self.same_columns]
        if self.different:
            rules.append(f"another {self.different}")
        if self.min_seconds:
            rules.append(f"{self.min_seconds:g} s or more")
        if self.max_seconds:
            rules.append(f"{self.max_seconds:g} s or less")
        return f"{self.count} other row(s) with {' and '.join(rules)}" if rules else f"{self.count} other row(s)"


def partners_of(given: Any) -> dict[str, Partner]:
    named = checked("data.partners", given, Mapping[str, Any] | None) or {}
    for name, one in named.items():
        if not isinstance(one, Mapping | Partner | None):
            raise SettingsError(
                f"data.partners.{name} is {one!r}. Give each partner a name and then its options, as in "
                "{'prompt': {'same': 'speaker'}}."
            )
    return {name: Partner.of(one) for name, one in named.items() if one is not None}


class Classes(NamedTuple):
    # The rows that may be partners: class after class, and in each by their codes.
    members: np.ndarray
    # Where each class starts among the members, and each group among the classes. Both have the end too.
    class_starts: np.ndarray
    group_starts: np.ndarray
    # For each row: 0 if it has no partner, 1 + its class, or -1 - its group if it may need all of that.
    choices: np.ndarray


def choose_classes(
    groups: np.ndarray,
    codes: np.ndarray,
    is_member: np.ndarray,
    costs: np.ndarray | None,
    rooms: np.ndarray | None,
    needed: int,
    key: int,
) -> tuple[np.ndarray, ...]:
    """Returns the fields of `Classes`. A partner has its row's group, and another code. Either is -1 if unknown.

    With no `costs`, each group is one class. `rooms` has the most that a partner of each row should cost.
    """
    is_known = (groups >= 0) & (codes >= 0)
    members = np.flatnonzero(is_member & is_known)
    choices = np.zeros(len(groups), np.int32)
    if not len(members):
        return members, np.zeros(1, np.int64), np.zeros(1, np.int64), choices
    if costs is None:
        costs = np.zeros(len(groups), np.int8)
    members = members[np.lexsort((costs[members], groups[members]))]
    names, group_firsts = np.unique(groups[members], return_index=True)
    group_edges = np.append(group_firsts, len(members))
    starts = _class_starts(group_edges, costs[members], needed + _SPARE_ROWS)
    group_starts = np.searchsorted(starts, group_edges)
    group_of_class = np.arange(len(names)).repeat(np.diff(group_starts))
    class_of_member = np.arange(len(starts) - 1).repeat(np.diff(starts))

    rows = np.flatnonzero(is_known & np.isin(groups, names))
    own_groups = np.searchsorted(names, groups[rows])
    firsts = group_edges[own_groups]
    ends = group_edges[own_groups + 1]
    if rooms is not None:
        keys = group_of_class * len(_LEVELS) + np.searchsorted(_LEVELS, costs[members[starts[1:] - 1]])
        fitting = np.searchsorted(keys, own_groups * len(_LEVELS) + np.searchsorted(_LEVELS, rooms[rows]))
        ends = starts[np.maximum(fitting, group_starts[own_groups] + 1)]
    # A class is as likely as it is large, so every member is a partner about equally often.
    places = firsts + (uniform(rows, seed=key, epoch=0, purpose="partners") * (ends - firsts)).astype(np.int64)
    own_classes = class_of_member[places]

    in_class = _others(class_of_member, codes[members], own_classes, codes[rows])
    in_group = _others(group_of_class[class_of_member], codes[members], own_groups, codes[rows])
    suffices = in_class >= np.minimum(in_group, needed + _SPARE_ROWS - 1)
    choices[rows] = np.where(suffices, 1 + own_classes, -1 - own_groups) * (in_group >= needed)
    members = members[np.lexsort((codes[members], class_of_member))]
    return narrowed(members), narrowed(starts), narrowed(group_starts), choices


def _class_starts(group_edges: np.ndarray, costs: np.ndarray, least: int) -> np.ndarray:
    """Cuts each group into blocks of the least size, and joins those whose longest rows are on one level."""
    blocks = np.maximum(np.diff(group_edges) // least, 1)
    places = np.arange(blocks.sum()) - (np.cumsum(blocks) - blocks).repeat(blocks)
    sizes = np.diff(group_edges).repeat(blocks)
    starts = np.append(group_edges[:-1].repeat(blocks) + places * sizes // blocks.repeat(blocks), len(costs))
    levels = np.searchsorted(_LEVELS, costs[starts[1:] - 1])
    is_first = (places == 0) | (levels != np.roll(levels, 1))
    return starts[np.append(is_first, True)]


def _others(sets: np.ndarray, codes: np.ndarray, own_sets: np.ndarray, own_codes: np.ndarray) -> np.ndarray:
    """Returns how many members of each row's set have another code than the row."""
    width = max(int(codes.max()), int(own_codes.max(initial=0))) + 1
    pairs, counts = np.unique(sets * width + codes, return_counts=True)
    wanted = own_sets * width + own_codes
    # A search in order stays in the processor's cache.
    order = np.argsort(wanted)
    places = np.empty_like(order)
    places[order] = np.searchsorted(pairs, wanted[order]).clip(max=len(pairs) - 1)
    return np.bincount(sets)[own_sets] - counts[places] * (pairs[places] == wanted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """One name's partners. A partner has another of the `codes` than its row, and another of the `identities`.

    Either is None where it would be the row's number. Two sources may have selected the same row, and `spare` is then
    how many of a row's picks could be the row itself.
    """

    name: str
    options: Partner
    classes: Classes
    codes: np.ndarray | None
    identities: np.ndarray | None
    spare: int

    def __getstate__(self) -> dict[str, Any]:
        arrays = {"codes": by_reference(self.codes), "identities": by_reference(self.identities)}
        return vars(self) | arrays | {"classes": Classes(*map(by_reference, self.classes))}

    def lacking(self) -> np.ndarray:
        return self.classes.choices == 0

    def most(self, values: np.ndarray) -> np.ndarray:
        """Returns, for each row, the greatest total of the values that its partners can have."""
        members, class_starts, group_starts, choices = self.classes
        if not len(members):
            return np.zeros(len(choices), np.int64)
        of_classes = np.maximum.reduceat(values[members], class_starts[:-1])
        of_groups = np.maximum.reduceat(of_classes, group_starts[:-1])
        return np.concatenate([[0], of_classes, of_groups[::-1]]).astype(np.int64)[choices] * self.options.count

    def pick(self, row: int, draw: Draw) -> list[int]:
        """Returns no rows for one that has no partner."""
        spans = self._allowed(row)
        total = sum(map(len, spans))
        needed = self.options.count + self.spare
        if total < needed:
            return []
        places = range(total)
        if not draw.is_training:
            draw = Draw(draw.seed, 0, row)
        elif total >= 2 * needed:
            # Each epoch has the other half, so that even a small class never gives the same partner twice running.
            places = places[(draw.epoch + keyed_integer(draw.seed, self.name, row)) % 2 :: 2]
        picks = draw.generator(f"partner {self.name}").choice(len(places), needed, replace=False)
        rows = [int(self.classes.members[_nth(spans, places[pick])]) for pick in picks.tolist()]
        if self.identities is not None:
            rows = [other for other in rows if self.identities[other] != self.identities[row]]
        return rows[: self.options.count]

    def _allowed(self, row: int) -> list[range]:
        """Returns the places among the members that the row may pick."""
        members, class_starts, group_starts, choices = self.classes
        choice = int(choices[row])
        numbers = range(max(choice - 1, 0), choice)
        if choice < 0:
            numbers = range(group_starts[-1 - choice], group_starts[-choice])
        code_of = int if self.codes is None else self.codes.item
        spans = []
        for number in numbers:
            start, end = class_starts[number : number + 2].tolist()
            spans.append(range(start, bisect.bisect_left(members, code_of(row), start, end, key=code_of)))
            spans.append(range(bisect.bisect_right(members, code_of(row), start, end, key=code_of), end))
        return spans


def lacking_rules(pools: Mapping[str, Pool]) -> dict[str, np.ndarray]:
    return {f"with no partner {name!r} ({pool.options.in_words()})": pool.lacking() for name, pool in pools.items()}


def _nth(spans: Sequence[range], place: int) -> int:
    for span in spans:
        if place < len(span):
            return span[place]
        place -= len(span)
    raise IndexError(place)
