"""Says which files a row may read, so that they can be fetched before it asks."""

import contextlib
import re
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

from speech_datamodule.corpus.references import Reference, as_stored, location_in, reference_of, with_list_parsed
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.plan.partners import Pool
from speech_datamodule.storage.locations import parse_location
from speech_datamodule.storage.opening_ahead import MAIN_AUDIO, Expected
from speech_datamodule.table.columns import Kind, Owner
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.rng import Draw

_FILE_NAME = re.compile(r"\.\w{1,7}(\?\S*)?$")


def main_files(rows: SpeechRows, row: int) -> list[Expected]:
    number, index = rows.corpus.locate(row)
    audio = rows.audio(number, index)
    return rows.locators[number].expected(audio.location or "", rows.is_read_in_part(number, audio))


def files_of_row(rows: SpeechRows, row: int, groups: Container[Hashable] | None) -> Iterator[tuple[str, Expected]]:
    """A file's group is its column. None stands for all groups."""
    if groups is None or MAIN_AUDIO in groups:
        for file in main_files(rows, row):
            yield MAIN_AUDIO, file
    number, index = rows.corpus.locate(row)
    table = rows.corpus.tables[number]
    for column in table.columns_of(Owner.MANIFEST):
        if (groups is not None and column not in groups) or table.kind(column) is Kind.ARRAY:
            continue
        cell = with_list_parsed(table.value(column, index))
        # A column that lines up with the main audio is read in the same way.
        follows_span = isinstance(cell, str) and rows.is_read_in_part(number, rows.audio(number, index))
        for named in _references_in(cell):
            reference = as_stored(named, table, index)
            if isinstance(reference.source, str):
                partly = follows_span or reference.start is not None
                for file in rows.locators[number].expected(reference.source, partly):
                    yield column, file


def files_of_partners(
    rows: SpeechRows, name: str, pool: Pool, row: int, draw: Draw, groups: Container[Hashable] | None
) -> Iterator[tuple[Hashable, Expected]]:
    """A task may read other columns of a partner than of its row, so each name has groups of its own."""
    own = None
    if groups is not None:
        columns = {column for table in rows.corpus.tables for column in table.columns_of(Owner.MANIFEST)}
        own = {group for group in (MAIN_AUDIO, *columns) if (name, group) in groups}
    for partner in pool.pick(row, draw) if own is None or own else ():
        for group, file in files_of_row(rows, partner, own):
            yield (name, group), file


def _references_in(value: Any) -> Iterator[Reference]:
    """Finds whatever is named like a file, at any depth."""
    if isinstance(value, str):
        if _FILE_NAME.search(parse_location(value.strip() or ".")[0]):
            yield Reference(location_in(value))
    elif isinstance(value, Mapping) and (value.get("path") or value.get("audio")):
        with contextlib.suppress(RowError):
            yield reference_of(value)
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _references_in(item)
