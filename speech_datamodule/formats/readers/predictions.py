"""Reads what `PredictionWriter` wrote as a split."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import Cells, repeated_ids
from speech_datamodule.formats.parsers.delimited import header_names
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.pieces import CHANNEL, ORDER, WHOLE
from speech_datamodule.formats.readers.arrow_tables import read_cells
from speech_datamodule.formats.readers.columns import USUAL_NAMES, Lines, read_columns
from speech_datamodule.table.blocks import converted
from speech_datamodule.table.columns import Kind, holds_json, type_of
from speech_datamodule.table.facts import ALTERATIONS, INNER_SECONDS, SPEED, Facts, Reading
from speech_datamodule.table.strings import earlier_uses, joined

# Every line has these, if its row has audio.
PLACE = ("id", "audio", "start", "end")
# Lines with none of these are read like any other manifest.
SIGNATURES = [[*PLACE, mark] for mark in ("start_seconds", "prediction", WHOLE, CHANNEL, SPEED, INNER_SECONDS)]
_ABOUT_AUDIO = ("duration", "n_frames", "channel", "first_sample", "last_sample", "cmvn")
# The spans come from manifests of any format, and Kaldi's may run this far past their file's end.
_OVERSHOOT_SECONDS = 0.5


def has_lines(lines: Lines) -> bool:
    return any(map(set(lines.audio_header).issuperset, SIGNATURES))


def read_lines(path: Path, options: Manifest) -> Reading:
    if is_json(path):
        records = itertools.islice(json_records(path), 1)
        texts = [name for _, record in records for name, value in record.items() if isinstance(value, str)]
    else:
        texts = header_names(path, ["audio"])
    if options.quoting == "auto":
        options = dataclasses.replace(options, quoting="spreadsheet")
    return _as_split(path, read_columns(path, _for_results(options, texts)))


def read_pieces(origin: Path | str, rows: pa.Table, options: Manifest) -> Reading:
    """Takes the rows of a `LinkedTable`."""
    order = [(name, "ascending") for name in (ORDER, "start_seconds") if name in rows.column_names]
    rows = rows.sort_by(order).drop_columns(ORDER)
    arrays = [name for name in rows.column_names if type_of(name).kind is Kind.ARRAY]
    texts = [field.name for field in rows.schema if pa.types.is_string(field.type)]
    columns, facts = read_cells(origin, rows.drop_columns(arrays), _for_results(options, texts))
    for name in arrays:
        columns[name] = rows[name].fill_null(b"null")
        facts.headers[type_of(name).field] = name
    return _as_split(origin, (columns, facts))


def _for_results(options: Manifest, texts: list[str]) -> Manifest:
    """No result says where a row's audio is. A `predict_step` that returns only texts has transcribed its rows."""
    options = dataclasses.replace(options, ignore=[*options.ignore, *_ABOUT_AUDIO])
    has_other = "text" in options.mapping or not set(USUAL_NAMES["text"]).isdisjoint(texts)
    if has_other or "prediction" not in texts or "prediction" in options.ignore:
        return options
    return dataclasses.replace(options, columns={"text": "prediction", **options.mapping})


def _as_split(origin: Path | str, read: Reading) -> Reading:
    columns, facts = read
    facts.format = "predictions"
    facts.conventions.overshoot_seconds = _OVERSHOOT_SECONDS
    for name in (*ALTERATIONS, CHANNEL, WHOLE):
        if name not in facts.headers:
            continue
        cells = converted(columns.pop(facts.headers.pop(name)), _numbers).to_numpy()
        if name == WHOLE:
            columns["start"] = np.where(cells == 1, np.nan, columns["start"])
        elif name == CHANNEL:
            columns["channel"] = np.nan_to_num(cells, nan=-1).astype(np.int64)
        else:
            columns[name] = cells
    if facts.repeated_ids:
        _tell_ids_apart(origin, columns, facts)
    return columns, facts


def _numbers(cells: pa.Array) -> pa.Array:
    words = pa.array(["", "null", "false", "true"], cells.type)
    meanings = pa.array(["nan", "nan", "0", "1"], cells.type)
    return pc.coalesce(meanings.take(pc.index_in(pc.utf8_lower(cells), words)), cells).cast(pa.float64())


def _tell_ids_apart(origin: Path | str, columns: dict[str, Any], facts: Facts) -> None:
    """A row's windows share its id, and two sources may have the same ones."""
    ids = columns["id"]
    if "start_seconds" in facts.headers:
        starts = converted(columns[facts.headers["start_seconds"]], _numbers)
        is_cut = pc.is_in(ids, ids.filter(pc.greater(starts, 0)).combine_chunks())
        ids = pc.if_else(is_cut, joined(ids, "@", starts), ids)
    source = facts.headers.get("source")
    if source and not holds_json(source) and earlier_uses(ids) is not None:
        ids = joined(columns[source], "/", ids)
    columns["id"] = ids
    facts.repeated_ids = repeated_ids(ids, Cells(Path(origin), {}, lambda row: f"row {row + 1}").error)
