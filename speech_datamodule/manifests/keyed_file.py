"""Kaldi's text tables: a key, white space, and the rest of the line."""

import contextlib
import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from speech_datamodule.errors import ManifestError
from speech_datamodule.limits import MAX_LINE_BYTES
from speech_datamodule.manifests.cells import require_unique_ids
from speech_datamodule.manifests.delimited import first_true
from speech_datamodule.manifests.strings import is_visible_ascii
from speech_datamodule.reporting import name_some
from speech_datamodule.textfile import filled_lines, reading

# One line of spk2utt lists every utterance of a speaker.
_LONGEST_LIST_BYTES = 256 * MAX_LINE_BYTES


class KeyedFile:
    def __init__(self, path: Path, *, allow_empty_values: bool = False, holds_lists: bool = False) -> None:
        self.path, self._longest = path, _LONGEST_LIST_BYTES if holds_lists else MAX_LINE_BYTES
        pairs = None if holds_lists else self._read_pairs()
        self._has_one_field = pairs is not None
        self.keys, self.values = pairs or self._split_lines(allow_empty_values)

    def error(self, row: int, problem: str) -> ManifestError:
        number, _ = next(itertools.islice(filled_lines(self.path, self._longest), row, None))
        return ManifestError(f"{self.path}, line {number}: {problem}")

    def unique_keys(self) -> pa.Array:
        require_unique_ids(self.keys, self.error)
        return self.keys

    def fields(self, *counts: int) -> pa.Array:
        """The values split at white space, into one of these numbers of fields."""
        fields = pc.ascii_split_whitespace(self.values)
        is_allowed = pc.is_in(pc.list_value_length(fields), pa.array(counts, pa.int32()))
        if (row := first_true(pc.invert(is_allowed))) is not None:
            raise self.error(row, f"{len(fields[row])} field(s) follow the key, not {counts[0]}. Fix that line.")
        return fields

    def only_field(self) -> pa.Array:
        return self.values if self._has_one_field else pc.list_element(self.fields(1), 0)

    def for_keys(self, keys: pa.Array, values: pa.Array | None = None, *, required: bool = True) -> pa.Array:
        """The value of each key, or what `values` holds in its row. Null where it has none."""
        values = self.values if values is None else values
        if self.keys.equals(keys):
            return values
        return looked_up(keys, self.unique_keys(), values, self.path if required else None)

    def _read_pairs(self) -> list[pa.Array] | None:
        """The usual table, of two words and one space on each line, needs no splitting of ours."""
        columns = self._read_columns(" ", ["key", "value"])
        for column in columns or ():
            sizes = pc.min_max(pc.binary_length(column)).as_py()
            if not (sizes["min"] and 2 * sizes["max"] < self._longest and is_visible_ascii(column)):
                return None
        return columns and [column.combine_chunks() for column in columns]

    def _split_lines(self, allow_empty_values: bool) -> list[pa.Array]:
        lines = pc.ascii_trim_whitespace(self._read_lines())
        lines = lines.filter(pc.greater(pc.binary_length(lines), 0)).combine_chunks()
        if len(lines) == 0:
            raise ManifestError(f"{self.path} is empty. Fill it, or remove it.")
        parts = pc.ascii_split_whitespace(lines, max_splits=1)
        if (row := first_true(pc.less(pc.list_value_length(parts), 2))) is not None:
            if not allow_empty_values:
                raise self.error(
                    row, f"{lines[row].as_py()[:60]!r} is a key alone. Put a space and its value after it."
                )
            parts = pc.ascii_split_whitespace(pc.binary_join_element_wise(lines, _text(""), _text(" ")), max_splits=1)
        keys, values = pc.list_element(parts, 0), pc.list_element(parts, 1)
        return [keys, values if row is None else pc.ascii_rtrim_whitespace(values)]

    def _read_lines(self) -> pa.ChunkedArray:
        columns = self._read_columns("\x1f", ["line"])
        if columns and (pc.max(pc.binary_length(columns[0])).as_py() or 0) <= self._longest:
            return columns[0]
        # Arrow does not say which line is at fault. Reading them one by one does.
        return pa.chunked_array([[line for _, line in filled_lines(self.path, self._longest)]], pa.large_string())

    def _read_columns(self, separator: str, names: list[str]) -> list[pa.ChunkedArray] | None:
        with reading(self.path), contextlib.suppress(pa.ArrowInvalid):
            block_size = min(2 * self._longest, self.path.stat().st_size + 4)
            return pyarrow.csv.read_csv(
                self.path,
                pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
                pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            ).columns
        return None


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def looked_up(wanted: pa.Array, keys: pa.Array, values: pa.Array, required_in: Path | None) -> pa.Array:
    places = pc.index_in(wanted, keys)
    if required_in and places.null_count:
        missing = pc.unique(wanted.filter(places.is_null()))
        raise ManifestError(
            f"{required_in} lacks {len(missing)} key(s): {name_some(missing[:5].to_pylist(), len(missing))}. "
            "Add them, or run Kaldi's fix_data_dir.sh."
        )
    return values.take(places)
