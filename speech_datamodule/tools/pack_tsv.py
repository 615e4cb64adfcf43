"""The TSV of a pack. formats/readers/fairseq.py reads the columns that are not fairseq's."""

import base64
import csv
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.corpus.lengths import frame_seconds
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.sounds import true_lengths
from speech_datamodule.formats.parsers.delimited import DelimitedFile
from speech_datamodule.formats.readers import fairseq
from speech_datamodule.formats.readers.fairseq import OPTIONAL, REQUIRED
from speech_datamodule.frontend.stored import MAKER_COLUMN
from speech_datamodule.plan.batching import TICKS_PER_SECOND
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.storage.kaldi_files import whole_matrix
from speech_datamodule.table.columns import Kind, Owner, type_of
from speech_datamodule.table.facts import plain_name
from speech_datamodule.table.table import Table
from speech_datamodule.tools.shards import Placed
from speech_datamodule.util.cache import Cache, atomic
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_LINE_BYTES

# From a row's index to its cell.
Column = Callable[[int], str]

_OWN_HEADERS = (
    fairseq.VERSION_COLUMN,
    fairseq.SECONDS_COLUMN,
    fairseq.NUMBERED_LABEL_COLUMN,
    fairseq.STATISTICS_COLUMN,
    fairseq.LABEL_FILE_COLUMN,
    fairseq.FRAME_SECONDS_COLUMN,
    fairseq.FILES_COLUMN,
)
_RESERVED = (*REQUIRED, *OPTIONAL.values(), *_OWN_HEADERS)


def write_tsv(
    path: Path,
    rows: SpeechRows,
    placed: Iterable[Placed],
    asked_for: Sequence[str],
    cache: Cache,
    maker: str,
    has_further_files: bool,
) -> None:
    """`asked_for` are the columns that the settings use, which must work in the pack too. `maker` made its features."""
    (table,), ((counts, unit),) = rows.corpus.tables, rows.declared
    columns = _fairseq_columns(table) | _extra_columns(table, asked_for)
    # Batches are planned from declared lengths, so those are kept as they were.
    counts_frames = unit == frame_seconds(rows.extractor, table)
    if not counts_frames:
        lengths = _trimmed_lengths(rows, cache) if table.facts.conventions.overshoot_seconds else rows.lengths()
        columns[fairseq.SECONDS_COLUMN] = lambda row: f"{lengths[row] / TICKS_PER_SECOND:.9f}"
    if table.has("cmvn"):
        moved = _write_statistics(path.with_suffix(".cmvn.ark"), rows)
        columns[fairseq.STATISTICS_COLUMN] = lambda row: moved[table.value("cmvn", row)]
    if shift := table.facts.frame_seconds:
        columns[fairseq.FRAME_SECONDS_COLUMN] = lambda row: repr(shift)
    # Features with no such column count as fbank.
    if maker not in ("", "fbank"):
        columns.setdefault(MAKER_COLUMN, lambda row: maker)
    if label_file := table.facts.label_file:
        columns[fairseq.LABEL_FILE_COLUMN] = lambda row: label_file
    last_headers = [fairseq.VERSION_COLUMN]
    if has_further_files:
        last_headers.insert(0, fairseq.FILES_COLUMN)
    # A pack that needs nothing new can still be read by earlier releases.
    is_new = has_further_files or any(header.startswith(fairseq.ARRAY_PREFIX) for header in columns)
    version = fairseq.VERSIONS[-1] if is_new else fairseq.VERSIONS[0]

    def lines() -> Iterator[Sequence[object]]:
        yield [*REQUIRED, *columns, *last_headers]
        for row, locations, length, further in placed:
            cells = [table.value("id", row), "".join(locations.values()), str(counts[row] if counts_frames else length)]
            cells += [column(row) for column in columns.values()]
            if has_further_files:
                cells.append(json.dumps({name.partition(".")[0]: place for name, place in further.items()}))
            _require_short(table, row, cells)
            yield [*cells, version]

    # fairseq's TSV cannot hold separators, so then every cell is quoted.
    is_quoted = _has_text(table, "[\t\r\n]")
    with atomic(path) as partial:
        has_rows = _write_lines(partial, lines(), is_quoted) > 1
        if has_rows and not is_quoted and _has_text(table, '^"'):
            _quote_if_in_doubt(partial)


def _require_short(table: Table, row: int, cells: list[str]) -> None:
    size = sum(len(cell.encode(errors="replace")) + 1 for cell in cells)
    if size >= MAX_LINE_BYTES:
        raise SettingsError(
            f"{table.describe(row)} would take {size:,} bytes in the pack's manifest, over the limit of "
            f"{MAX_LINE_BYTES:,} for a line. Train on this manifest as it is, or save its arrays as .npy files."
        )


def _trimmed_lengths(rows: SpeechRows, cache: Cache) -> np.ndarray:
    """A span that runs well past the end of its file has been cut short, and a pack must declare what it holds."""
    declared = rows.lengths()
    held = true_lengths(rows, np.arange(len(declared)), cache) / rows.extractor.sample_rate
    return np.where(are_as_declared(held, declared / TICKS_PER_SECOND), declared, np.rint(held * TICKS_PER_SECOND))


def _write_lines(path: Path, lines: Iterable[Sequence[object]], is_quoted: bool) -> int:
    """Returns the number of lines."""
    quoting: dict[str, Any] = (
        {"quoting": csv.QUOTE_ALL} if is_quoted else {"quoting": csv.QUOTE_NONE, "quotechar": None}
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n", **quoting)
        return sum(1 for _ in map(writer.writerow, lines))


def _quote_if_in_doubt(path: Path) -> None:
    """Quotes every cell if the text's own quotes could be mistaken for a spreadsheet's."""
    written = DelimitedFile(path, REQUIRED, "none")
    if written.first_doubtful_quote() is not None:
        rows = zip(*(column.to_pylist() for column in written.columns.values()), strict=True)
        _write_lines(path, [list(written.columns), *rows], is_quoted=True)


def _as_text(table: Table, column: str) -> Column:
    return lambda row: table.value(column, row)


def _as_json(table: Table, column: str) -> Column:
    def cell(row: int) -> str:
        value = table.value(column, row)
        text = json.dumps(value, ensure_ascii=False)
        # UTF-8 cannot hold half a surrogate pair.
        if text != text.encode(errors="replace").decode():
            text = json.dumps(value)
        # After a space, no reader takes a string's quotes for a spreadsheet's.
        return f" {text}" if text.startswith('"') else text

    return cell


def _as_base64(table: Table, column: str) -> Column:
    return lambda row: base64.b64encode(table.array_cell(column, row)).decode()


def _fairseq_columns(table: Table) -> dict[str, Column]:
    headers = {name: header for name, header in OPTIONAL.items() if table.has(name)}
    if table.facts.has_numbered_labels:
        headers["label"] = fairseq.NUMBERED_LABEL_COLUMN
    elif table.facts.are_labels_speakers:
        headers.pop("label", None)
    return {header: _as_text(table, name) for name, header in headers.items()}


def _extra_columns(table: Table, asked_for: Sequence[str]) -> dict[str, Column]:
    extras = {type_of(column).field: column for column in table.columns_of(Owner.MANIFEST)}
    extras |= {name: column for name in asked_for if (column := table.column_for(name))}
    columns = {}
    for name, column in extras.items():
        header = plain_name(name)
        if header == OPTIONAL.get(column) or (header == column and column in ("id", "n_frames", *OPTIONAL)):
            continue
        has_prefix = header.startswith((fairseq.JSON_PREFIX, fairseq.ARRAY_PREFIX))
        if table.kind(column) is Kind.ARRAY:
            columns[fairseq.ARRAY_PREFIX + header] = _as_base64(table, column)
        elif table.is_text(column) and header not in _RESERVED and not has_prefix:
            columns[header] = _as_text(table, column)
        else:
            columns[fairseq.JSON_PREFIX + header] = _as_json(table, column)
    return columns


def _has_text(table: Table, pattern: str) -> bool:
    texts = (getattr(values, "dictionary", values) for name, values in table.columns.items() if table.is_text(name))
    return any(pc.any(pc.match_substring_regex(values, pattern)).as_py() for values in texts)


def _write_statistics(path: Path, rows: SpeechRows) -> dict[str, str]:
    """Copies the statistics of cmvn.scp to one Kaldi archive. Returns the new location of each."""
    moved = {"": ""}
    with path.open("wb") as file:
        for number, location in enumerate(rows.corpus.distinct("cmvn")):
            sums = rows.locators[0].read(location, lambda source: whole_matrix(source, exact=True))
            file.write(f"{number} ".encode())
            moved[location] = f"{path.name}:{file.tell()}"
            file.write(b"\0BDM " + struct.pack("<bibi", 4, len(sums), 4, sums[0].size) + sums.astype("<f8").tobytes())
    return moved
