"""Reads Kaldi's text tables, whose lines have a key, white space and a value."""

import contextlib
import functools
import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from speech_datamodule.formats.parsers.cells import require_unique_ids
from speech_datamodule.table.blocks import Column, are_equal, blocks, converted, first_true, first_where, text_columns
from speech_datamodule.table.strings import is_visible_ascii, joined
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import filled_lines, reading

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

    def unique_keys(self) -> Column:
        require_unique_ids(self.keys, self.error)
        return self.keys

    def fields(self, *counts: int) -> list[Column]:
        """Splits the values into a column for each word. All must have the same number of words, one of `counts`."""
        lists, allowed = converted(self.values, pc.ascii_split_whitespace), pa.array(counts, pa.int32())
        sizes = converted(lists, pc.list_value_length)
        if (row := first_true(pc.invert(pc.is_in(sizes, allowed)))) is not None:
            raise self.error(row, f"{sizes[row]} field(s) follow the key, not {counts[0]}. Fix that line.")
        if pc.min(sizes) != pc.max(sizes):
            return self.fields(pc.max(sizes).as_py())
        return [converted(lists, functools.partial(_element, place)) for place in range(sizes[0].as_py())]

    def only_field(self) -> Column:
        return self.values if self._has_one_field else self.fields(1)[0]

    def for_keys(self, keys: Column, values: Column | None = None, *, required: bool = True) -> Column:
        """Returns the value of each key, or what `values` holds in its row. It is null for a missing key."""
        values = self.values if values is None else values
        if are_equal(self.keys, keys):
            return values
        return looked_up(keys, self.unique_keys(), values, self.path if required else None)

    def _read_pairs(self) -> list[pa.ChunkedArray] | None:
        """The fast path for the usual table, which has two words and one space on each line."""
        columns = self._read_columns(" ", ["key", "value"])
        for block in (block for column in columns or () for block in blocks(column)):
            sizes = pc.min_max(pc.binary_length(block)).as_py()
            if not (sizes["min"] and 2 * sizes["max"] < self._longest and is_visible_ascii(block)):
                return None
        return columns if columns and len(columns[0]) else None

    def _split_lines(self, allow_empty_values: bool) -> list[pa.ChunkedArray]:
        keys, values = text_columns(map(_keys_and_values, blocks(self._read_lines())), ["key", "value"])
        if len(keys) == 0:
            raise ManifestError(f"{self.path} is empty. Fill it, or remove it.")
        if not allow_empty_values and (row := first_where(values, lambda some: pc.equal(some, ""))) is not None:
            raise self.error(row, f"{keys[row].as_py()[:60]!r} is a key alone. Put a space and its value after it.")
        return [keys, values]

    def _read_lines(self) -> pa.ChunkedArray:
        columns = self._read_columns("\x1f", ["line"])
        if columns and first_where(columns[0], lambda some: pc.greater(pc.binary_length(some), self._longest)) is None:
            return columns[0]
        # Arrow does not say which line is at fault. Reading them one by one does.
        return pa.chunked_array([[line for _, line in filled_lines(self.path, self._longest)]], pa.large_string())

    def _read_columns(self, separator: str, names: list[str]) -> list[pa.ChunkedArray] | None:
        with reading(self.path), contextlib.suppress(pa.ArrowInvalid):
            block_size = min(2 * self._longest, self.path.stat().st_size + 4)
            reader = pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
                pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            return text_columns(reader, names)
        return None


def _element(place: int, lists: pa.Array) -> pa.Array:
    return pc.list_element(lists, place)


def _keys_and_values(lines: pa.Array) -> pa.RecordBatch:
    """A key with nothing after it gets an empty value."""
    lines = pc.ascii_trim_whitespace(lines)
    parts = pc.ascii_split_whitespace(joined(lines.filter(pc.not_equal(lines, "")), " "), max_splits=1)
    return pa.record_batch([_element(0, parts), pc.ascii_rtrim_whitespace(_element(1, parts))], ["key", "value"])


def looked_up(wanted: Column, keys: Column, values: Column, required_in: Path | None) -> Column:
    places = pc.index_in(wanted, keys)
    if required_in and places.null_count:
        missing = pc.unique(wanted.filter(places.is_null()))
        raise ManifestError(
            f"{required_in} lacks {len(missing)} key(s): {name_some(missing[:5].to_pylist(), len(missing))}. "
            "Add them, or run Kaldi's fix_data_dir.sh."
        )
    return converted(places, pa.chunked_array(values).combine_chunks().take)
