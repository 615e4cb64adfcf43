"""Finds how much audio each row has in a column of clips."""

import array
import dataclasses
import itertools
import math

import numpy as np

from speech_datamodule.corpus.clip import clip_of
from speech_datamodule.corpus.derived import ROWS_PER_TASK, DerivedColumn, on_threads
from speech_datamodule.corpus.from_files import cell_files_key
from speech_datamodule.corpus.references import reference_of, references_in
from speech_datamodule.storage.known_files import Watch, packed, recording
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.job import rows_per_piece


def clip_seconds(table: Table, column: str, locator: Locator, cache: Cache, *, skips: bool) -> np.ndarray:
    """A clip's length is the one that it states, or else its header's. A bad row has 0, and is tried at every start."""
    seen = array.array("q")

    def seconds_of(index: int) -> float:
        references = map(reference_of, references_in(table.value(column, index)))
        return sum(one.seconds or clip_of(one, table, index, locator).seconds for one in references)

    def read(index: int) -> tuple[float]:
        try:
            with recording() as sightings:
                seconds = seconds_of(index)
        except RowError as error:
            if not skips:
                message = f"{table.describe(index)}: {error} To skip bad rows, set data.on_error=skip."
                raise RowError(message) from error
            return (math.nan,)
        # One call, so that another thread cannot come between the two halves of a sighting.
        seen.fromlist(list(itertools.chain(*sightings)))
        return (seconds,)

    lengths = DerivedColumn(
        cache=cache,
        kind="clips",
        key=[column, cell_files_key(table, locator, [column])],
        rows=range(len(table)),
        dtype="<f8",
        width=1,
        piece_size=rows_per_piece(len(table), ROWS_PER_TASK),
        compute=on_threads(read, f"Reading the lengths of {table.name}"),
        beside={".seen": lambda _: packed(seen)},
    )

    def opened() -> tuple[np.ndarray, Watch]:
        path, sightings = lengths.files()
        return np.load(path)[:, 0], Watch(sightings, "lengths")

    seconds, watch = despite_deletion(opened)
    locator.known.add(watch)
    failed = np.flatnonzero(np.isnan(seconds))
    if len(failed):
        seconds[failed] = np.nan_to_num(dataclasses.replace(lengths, key=None, rows=failed).load()[:, 0])
    return seconds
