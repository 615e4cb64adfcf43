"""The part of `check` that compares rows: repeated ids, and training audio that evaluation has too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.report import Problem
from speech_datamodule.table.facts import PARENT
from speech_datamodule.tools.examining import Examined

_LOOKED_UP_AT_ONCE = 1 << 20


def find_repeats(tables: Sequence[Examined], pipeline: Pipeline) -> list[dict[int, list[Problem]]]:
    """Returns each table's problems, by row. Only rows whose hashes recur become Python objects."""
    found: list[dict[int, list[Problem]]] = [defaultdict(list) for _ in tables]
    for number, row, problem in (*_repeated_ids(tables), *_shared_audio(tables, pipeline)):
        found[number][row].append(problem)
    return found


def _repeated_ids(tables: Sequence[Examined]) -> Iterator[tuple[int, int, Problem]]:
    repeated = _recurring([examined.hashes["id"][: examined.count] for examined in tables])
    split_of_id: dict[str, str] = {}
    for number, examined in enumerate(tables):
        table, seen = examined.table, set[str]()
        for row in _rows_with(examined, "id", repeated):
            name = table.value("id", row)
            # The parts of a row share its id.
            if name in seen and not table.has(PARENT):
                yield number, row, Problem("error", "repeated id", "An earlier row has this id.")
            elif split_of_id.setdefault(name, table.name) != table.name:
                yield number, row, Problem("warning", "repeated id", f"{split_of_id[name]} has this id too.")
            seen.add(name)


def _shared_audio(tables: Sequence[Examined], pipeline: Pipeline) -> Iterator[tuple[int, int, Problem]]:
    """Yields the training rows that have an evaluation row's samples, or its file and span."""
    if not pipeline.is_speech:
        return
    leaks = pipeline.speech.left_out.leaks
    held_out = [one for one in tables if one.role in ("val", "test") and not leaks.is_trained_on_whole(one.table)]
    repeated = _recurring([examined.hashes["audio"][: examined.count] for examined in tables])
    repeated = repeated[repeated != 0]
    with_content = {
        one.hashes[row].item()[1:]: f"the row {one.table.value('id', row)!r} of {one.table.name}"
        for one in held_out
        for row in _rows_with(one, "audio", repeated)
    }
    for number, trained in enumerate(tables):
        if trained.role != "train":
            continue
        twins = {
            row: f"a row of {one.table.name}"
            for one in held_out
            for row in leaks.shared_rows(trained.table, one.table).tolist()
        }
        for row in _rows_with(trained, "audio", repeated):
            if twin := with_content.get(trained.hashes[row].item()[1:]):
                twins[row] = twin
        for row, twin in twins.items():
            yield number, row, Problem("error", "shared audio", f"It has the same audio as {twin}.")


def _recurring(parts: list[np.ndarray]) -> np.ndarray:
    """Returns the values that occur more than once, sorted."""
    values = np.concatenate([np.zeros(0, np.uint64), *parts])
    values.sort()
    return np.unique(values[1:][values[1:] == values[:-1]])


def _rows_with(examined: Examined, field: str, wanted: np.ndarray) -> Iterator[int]:
    for first in range(0, examined.count if len(wanted) else 0, _LOOKED_UP_AT_ONCE):
        values = examined.hashes[field][first : min(first + _LOOKED_UP_AT_ONCE, examined.count)]
        nearest = wanted[np.searchsorted(wanted, values).clip(max=len(wanted) - 1)]
        yield from (first + np.flatnonzero(nearest == values)).tolist()
