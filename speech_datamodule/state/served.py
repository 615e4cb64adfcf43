"""How often an epoch has served each row. A checkpoint holds this, so that the epoch can continue under new settings.

Rows are counted by their place in their manifest, so the counts stay valid whichever sources select them, in any order.
"""

import base64
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.table.facts import MANIFEST_ROW
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import CheckpointError

# While these columns are unchanged, a row is the same row, even if its text has been corrected.
_NAMING_COLUMNS = ("id", "n_frames", "start", "duration", "first_sample", "last_sample")
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, ("id", "text", "n_frames", "duration")
# A row of another manifest is taken for a sampled one if it has its id, and agrees in any one of these.
_MARKS = (("text",), ("audio",), ("n_frames", "duration", "start"))
_BATCHES_AT_ONCE = 1 << 14
_RESTORE = (
    "Restore the original manifest; you can then drop rows with data.filter.exclude, and add rows as another source."
)


class _Origin(NamedTuple):
    """A source's manifest: its size, digests of its content and of `_NAMING_COLUMNS`, and the selected rows."""

    size: int
    content: str
    naming: str
    rows: np.ndarray | slice

    @classmethod
    def of(cls, table: Table) -> "_Origin":
        whole = table.selected_from or table
        content = whole.content_digests()
        has_ids = "id" in content and whole.facts.ids == "given"
        naming = [content[name] for name in _NAMING_COLUMNS] if has_ids else content
        rows = slice(None) if whole is table else table.columns[MANIFEST_ROW].to_numpy()
        return cls(len(whole), digest(content), digest(naming), rows)


class Matched(NamedTuple):
    """A count for each row of the corpus, and the entries for rows that it lacks, in case their source comes back."""

    counts: np.ndarray
    absent: list[dict[str, Any]]


class ServedRows:
    """The state is a list of entries. Each has the counts of one manifest, for sources that share no row."""

    def __init__(self, corpus: Corpus, joins: Sequence[str] = ()) -> None:
        """If a row stands for a window of several, `joins` has a digest of each table's windows."""
        self._joins = list(joins) or [""] * len(corpus.tables)
        self._corpus, self._origins = corpus, list(map(_Origin.of, corpus.tables))
        self._matched: tuple[object, Matched] | None = None
        self._counted: tuple[Position, int, np.ndarray] | None = None

    def to_state(self, schedule: Schedule, position: Position) -> dict[str, Any]:
        """Returns the counts for the epoch that the next batch would come from."""
        world_size = position.segments[-1].world_size if position.segments else 1
        if position.has_begun and not schedule.rest(position, world_size).orders:
            position = schedule.next_epoch(position, world_size)
        entries = []
        if position.segments or position.carried or position.earlier:
            counts = self._counts_at(schedule, position)
            entries = [self._entry(numbers, counts) for numbers in self._groups]
            entries += self._match(position.earlier).absent if position.earlier else []
        change = 1 + (position.earlier["change"] if position.earlier else 0)
        return {"epoch": position.epoch, "has_begun": position.has_begun, "change": change, "entries": entries}

    def counts_of(self, state: dict[str, Any]) -> np.ndarray:
        return self._match(state).counts

    def require_same_manifests(self, state: dict[str, Any]) -> None:
        """Refuses an edited manifest, under any name. Its rows would be mistaken for new ones and served again."""
        for entry in state["entries"]:
            self._require_same_windows(entry)
        for entry in self._match(state).absent:
            if any(self._can_take(number, entry) for number in range(len(self._origins))):
                continue
            for table, origin in zip(self._corpus.tables, self._origins, strict=True):
                name = entry["sources"][0]
                remedy = _RESTORE
                if table.name in entry["sources"] and table.cut_from:
                    problem = "has other windows than"
                    remedy = "Restore its rows and data.windows; you can drop rows with data.filter.exclude."
                elif table.name in entry["sources"]:
                    problem = "has other rows or lengths than"
                elif any(table.name in other["sources"] for other in state["entries"]):
                    continue
                elif origin.naming == entry["naming"]:
                    problem = "has the same ids and lengths as"
                    remedy = f"If it is a corrected copy, give it that name: Source(path, name={name!r})."
                elif _has_any(table, entry) or _is_row_for_row(table, entry):
                    problem = "looks like an edited copy of"
                else:
                    continue
                raise CheckpointError(
                    f"Training cannot continue in the saved epoch, because {table.manifest} {problem} the "
                    f"checkpoint's {name}, and rows that were already served would come again. {remedy} "
                    "Otherwise, set data.on_change=new_epoch to start a new epoch."
                )

    def _require_same_windows(self, entry: dict[str, Any]) -> None:
        """A count stands for the rows that were joined to its own."""
        for number, table in enumerate(self._corpus.tables):
            if self._can_take(number, entry) and self._joins[number] not in entry.get("joins", [""]):
                raise CheckpointError(
                    f"Training cannot continue in the saved epoch, because data.long_form now joins the rows of "
                    f"{table.name} in another way, so some would be served twice and others not at all. Set "
                    "data.on_change=new_epoch to start a new epoch."
                )

    def replacements(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of the new sources, if the saved epoch has served rows that no source has any more."""
        if not self._match(state).absent:
            return []
        return [
            table.name
            for number, table in enumerate(self._corpus.tables)
            if not any(self._can_take(number, entry) for entry in state["entries"])
        ]

    def _can_take(self, number: int, entry: dict[str, Any]) -> bool:
        return self._is_named_in(number, entry) or self._origins[number].content == entry["content"]

    def _is_named_in(self, number: int, entry: dict[str, Any]) -> bool:
        return self._corpus.tables[number].name in entry["sources"] and self._origins[number].naming == entry["naming"]

    def _match(self, state: dict[str, Any]) -> Matched:
        if self._matched and self._matched[0] is state:
            return self._matched[1]
        counts, absent, numbers = np.zeros(len(self._corpus), np.int32), [], range(len(self._origins))
        for entry in state["entries"]:
            saved = unpack_counts(entry["counts"], entry["size"])
            # A source first takes its own rows. Then any source of that manifest takes what is left.
            takers = [number for number in numbers if self._can_take(number, entry)]
            for number in sorted(takers, key=lambda number: not self._is_named_in(number, entry)):
                counts[self._span(number)] += saved[rows := self._origins[number].rows]
                saved[rows] = 0
            if saved.any():
                absent.append(entry | {"counts": pack_counts(saved)} if takers else entry)
        self._matched = state, Matched(_narrowed(counts), absent)
        return self._matched[1]

    def _counts_at(self, schedule: Schedule, position: Position) -> np.ndarray:
        """Returns how often each row has been served. It goes through only the batches since the last checkpoint."""
        if self._counted and _leads_to(self._counted[0], position):
            _, done, counts = self._counted
        else:
            done = 0
            counts = self.counts_of(position.earlier) if position.earlier else np.zeros(len(self._corpus), np.int8)
            counts = _with_draws(counts, position.carried, sign=-1)
        served = schedule.served(position)
        self._counted = position, len(served), _with_draws(counts, served[done:], sign=1)
        return self._counted[2]

    def _span(self, number: int) -> slice:
        return slice(*self._corpus.starts[number : number + 2])

    @functools.cached_property
    def _groups(self) -> list[list[int]]:
        """The tables of each entry. Selections from one manifest share an entry, which keeps the state small."""
        groups: dict[str, list[tuple[list[int], np.ndarray]]] = {}
        for number, origin in enumerate(self._origins):
            of_manifest = groups.setdefault(origin.content, [])
            if not (free := [group for group in of_manifest if not group[1][origin.rows].any()]):
                of_manifest += (free := [([], np.zeros(origin.size, bool))])
            numbers, is_taken = free[0]
            numbers.append(number)
            is_taken[origin.rows] = True
        return [numbers for of_manifest in groups.values() for numbers, _ in of_manifest]

    def _entry(self, numbers: list[int], counts: np.ndarray) -> dict[str, Any]:
        origin, table = self._origins[numbers[0]], self._corpus.tables[numbers[0]]
        own = np.zeros(origin.size, counts.dtype)
        for number in numbers:
            own[self._origins[number].rows] = counts[self._span(number)]
        sampled = _sampled(table)
        joins = {"joins": [self._joins[number] for number in numbers]} if any(self._joins) else {}
        return joins | {
            "sources": [self._corpus.tables[number].name for number in numbers],
            "size": origin.size,
            "content": origin.content,
            "naming": origin.naming,
            "samples": {table.value("id", index): _row_digest(table, index) for index in sampled},
            "marks": [_marks(table, index) for index in sampled],
            "counts": pack_counts(own),
        }


def _leads_to(before: Position, now: Position) -> bool:
    """Whether `now` is `before` plus some more steps on the same ranks, so that its counts can be extended."""
    if not (before.segments and before.carried is now.carried and before.earlier is now.earlier):
        return False
    return before.after(max(now.steps - before.steps, 0), before.segments[-1].world_size).is_at_same_step(now)


def _with_draws(counts: np.ndarray, orders: Sequence[WorkOrder], sign: int) -> np.ndarray:
    """Returns the counts with the batches' rows added or taken away. A count stays one byte while that is enough."""
    counts = counts.copy()
    for first in range(0, len(orders), _BATCHES_AT_ONCE):
        drawn = np.concatenate([order.rows for order in orders[first : first + _BATCHES_AT_ONCE]])
        rows, times = np.unique(drawn, return_counts=True)
        totals = _narrowed(counts[rows] + sign * times)
        counts = counts.astype(np.promote_types(counts.dtype, totals.dtype), copy=False)
        counts[rows] = totals
    return counts


def _narrowed(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(-max(int(counts.max()), -int(counts.min())) - 1))


def _sampled(table: Table) -> range:
    if "id" not in table.columns:
        return range(0)
    return range(0, len(table), -(-len(table) // _SAMPLED_ROWS))


def _row_digest(table: Table, index: int) -> str:
    return digest([table.value(column, index) for column in _SAMPLED_COLUMNS])[:12]


def _marks(table: Table, index: int) -> list[str]:
    """Returns a digest for each of `_MARKS`, or empty text where the row has no such cells."""
    groups = ([table.value(column, index) for column in columns] for columns in _MARKS)
    return [digest(cells)[:8] if any(cells) else "" for cells in groups]


def _is_row_for_row(table: Table, entry: dict[str, Any]) -> bool:
    """Whether the sampled places hold the same audio and spans. Ids that we made change with a manifest's name."""
    saved = [marks[1:] for marks in entry["marks"]]
    return any(audio for audio, _ in saved) and saved == [_marks(table, index)[1:] for index in _sampled(table)]


def _has_any(table: Table, entry: dict[str, Any]) -> bool:
    samples = entry["samples"]
    if not samples:
        return False
    marks = dict(zip(samples, entry["marks"], strict=False))
    found = pc.indices_nonzero(pc.is_in(table.columns["id"], pa.array(list(samples), pa.large_string())))
    for index in found.to_pylist():
        name = table.value("id", index)
        pairs = zip(marks.get(name, ()), _marks(table, index), strict=False)
        if samples[name] == _row_digest(table, index) or any(old and old == new for old, new in pairs):
            return True
    return False


def pack_counts(counts: np.ndarray) -> list[str]:
    """Compresses each bit plane separately: the signs, then the bits from the lowest up. Most planes are all 0."""
    sizes = np.abs(counts)
    planes = [counts < 0, *(sizes & (1 << bit) != 0 for bit in range(int(sizes.max(initial=0)).bit_length()))]
    return [base64.b64encode(zlib.compress(np.packbits(plane).data, 1)).decode() for plane in planes]


def unpack_counts(packed: list[str], length: int) -> np.ndarray:
    bits = (np.frombuffer(zlib.decompress(base64.b64decode(plane)), np.uint8) for plane in packed)
    signs, *planes = (np.unpackbits(plane, count=length) for plane in bits)
    counts = np.zeros(length, np.min_scalar_type(-(1 << len(planes))))
    for bit, plane in enumerate(planes):
        counts |= plane.astype(counts.dtype) << bit
    return np.negative(counts, out=counts, where=signs.view(bool))
