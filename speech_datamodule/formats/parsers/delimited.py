"""Reads files separated by tabs, commas, semicolons or bars, as programs, spreadsheets and people save them."""

import contextlib
import csv
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from speech_datamodule.table.blocks import blocks, first_true, first_where, text_columns
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_COLUMNS, MAX_LINE_BYTES
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import SAMPLE_LINES, numbered_lines, open_bytes, too_long

# With "backslash", quotes are text, and a backslash makes the next character plain text.
Quoting = Literal["auto", "none", "spreadsheet", "backslash"]

_SEPARATORS = "\t,;|"
_QUOTED_CELL = r'^"([^"]|"")*"$'


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    is_quoted: bool = False
    # For a file with no header, what says how many cells a row has. Its rows then start after `line`.
    implied_by: str = ""


def require_few_columns(path: Path | str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise ManifestError(
            f"{path} has more than the limit of {MAX_COLUMNS:,} columns. Remove those that are not needed. "
            "In JSON, each distinct field is a column, so put varying keys inside one field."
        )


def find_header(path: Path, required: Sequence[str], remedy: Callable[[list[str]], str] | None = None) -> Header:
    """Finds the first line that names the required columns. A title or blank lines may come before it.

    `remedy` is given the names in the closest line, and returns the advice for the error.
    """
    nearest: list[str] = []
    for number, line in itertools.islice(numbered_lines(path), SAMPLE_LINES):
        for separator in _SEPARATORS:
            names = [plain_name(cell) for cell in line.split(separator, MAX_COLUMNS)]
            if set(required) <= set(names):
                return Header(number, separator, names, line.lstrip().startswith('"'))
            if any(names) and (not nearest or len({*names} & {*required}) > len({*nearest} & {*required})):
                nearest = names
    if not nearest:
        raise ManifestError(f"{path} is empty. Give it a header and at least one row.")
    missing = [name for name in required if name not in nearest]
    usual_remedy = (
        f"Start the file with a line of tab-separated names that include {', '.join(required)}, "
        "or name your own in data.manifest.columns."
    )
    raise ManifestError(
        f"{path}: the header lacks {len(missing)} column(s), {name_some(missing)}; it has "
        f"{name_some((name[:60] for name in nearest), most=12)}. {remedy(nearest) if remedy else usual_remedy}"
    )


def header_names(path: Path, required: Sequence[str]) -> list[str]:
    """Returns the names in the header that has the required ones, or an empty list if there is none."""
    with contextlib.suppress(ManifestError):
        return find_header(path, required).names
    return []


class DelimitedFile:
    """The cells of a file as text, by lower-case column name. Blank rows are left out.

    `required` are the columns that the header must have. For a file with no header, give a `Header` in their place.
    `published` is the quoting in the corpus's official files. "auto" means that, unless the file was clearly re-saved.
    """

    def __init__(
        self, path: Path, required: Sequence[str] | Header, quoting: Quoting = "auto", published: Quoting = "auto"
    ) -> None:
        self.path, self._header = path, required if isinstance(required, Header) else find_header(path, required)
        self.separator = self._header.separator
        require_few_columns(path, len(self._header.names))
        # fairseq's TSV has no quoting, so there a quote is text unless the file shows otherwise.
        is_csv = self.separator != "\t" or (len(self._header.names) == 1 and ".csv" in path.name.lower())
        # LJSpeech's quotes are text too, and many are left open.
        is_bare_list = self.separator == "|" and bool(self._header.implied_by)
        looks_quoted = self._header.is_quoted or (is_csv and not is_bare_list)
        self.is_as_published = quoting == "auto" and published != "auto" and not looks_quoted
        quoting = published if self.is_as_published else quoting
        self._escape = "\\" if quoting == "backslash" else None
        self._is_quoted = quoting == "spreadsheet" or (quoting == "auto" and looks_quoted)
        self._may_join_rows = quoting != "auto"
        self.columns = self._read()
        if quoting == "auto" and not self._is_quoted:
            if not is_bare_list:
                self._refuse_spreadsheet_quotes()
            elif self._has_a_writers_quotes():
                self._is_quoted = True
                self.columns = self._read()
        if self._is_quoted:
            self._refuse_open_quotes()
        # A spreadsheet treats the original backslashes as text, and saves them again.
        if self._is_quoted and published == "backslash":
            self.columns = {
                name: pc.replace_substring_regex(cells, r'\\(["\\])', r"\1") for name, cells in self.columns.items()
            }

    def line(self, row: int) -> int:
        """Returns the line that a row starts on. It reads the file again, so use it for errors only."""
        return next(itertools.islice(self._records(), row, None))[0]

    def error(self, row: int, problem: str) -> ManifestError:
        return ManifestError(f"{self.path}, line {self.line(row)}: {problem}")

    def _read(self) -> dict[str, pa.ChunkedArray]:
        with open_bytes(self.path) as file:
            # Arrow reads a plain file faster by itself.
            cells = self._parse(file if self.path.suffix == ".gz" else self.path)
        if cells.num_rows == 0:
            raise ManifestError(f"{self.path} has a header but no rows. Add rows, or leave this manifest out.")
        self._refuse_long_lines(cells)
        return self._named(cells)

    def _parse(self, source: Any) -> pa.Table:
        names = [str(place) for place in range(len(self._header.names))]
        blank = self._header.separator + " \t"
        try:
            reader = pyarrow.csv.open_csv(
                source,
                pyarrow.csv.ReadOptions(column_names=names, skip_rows=self._header.line, block_size=4 * MAX_LINE_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self._header.separator,
                    quote_char='"' if self._is_quoted else False,
                    escape_char=self._escape or False,
                    newlines_in_values=self._is_quoted or bool(self._escape),
                    invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            return pa.table(text_columns(map(self._without_blank_rows, reader), names), names)
        except pa.ArrowInvalid as error:
            problem = str(error)
        # Arrow does not say which line, so find it. Its own error is not chained, since it may quote a signed URL.
        if self._count_valid_records() == 0:
            return pa.table({name: pa.array([], pa.large_string()) for name in names})
        raise ManifestError(f"{self.path} cannot be parsed: {problem}. Fix that row.")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        may_span_lines = self._is_quoted or bool(self._escape)
        lines = itertools.islice(numbered_lines(self.path, keep_ends=may_span_lines), self._header.line, None)
        if may_span_lines:
            records = self._quoted_records(line for _, line in lines)
        else:
            records = ((number, line.split(self._header.separator)) for number, line in lines)
        return ((number, cells) for number, cells in records if any(cell.strip() for cell in cells))

    def _quoted_records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        quoting: Any = csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE
        read: list[str] = []

        def noted(line: str) -> str:
            read.append(line)
            return line

        lines = map(noted, lines)
        reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, escapechar=self._escape, strict=True)
        number = self._header.line + 1
        try:
            for cells in reader:
                # A program that quotes a row's first cell has quoted its text too.
                if self._is_quoted and not self._may_join_rows and not (self._header.is_quoted and read[0][0] == '"'):
                    self._refuse_joined_rows(number, cells)
                yield number, cells
                read.clear()
                number = self._header.line + reader.line_num + 1
        except csv.Error as error:
            raise ManifestError(
                f"{self.path}, line {number}: a quote is left open ({error}). Close it and double the quotes "
                "inside the cell, or set data.manifest.quoting=none if quotes are part of the text."
            ) from error

    def _refuse_joined_rows(self, number: int, cells: list[str]) -> None:
        """Two rows that a quotation joins leave a line break in a cell, and the separators of a whole row."""
        broken = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
        if broken and broken.count(self.separator) >= len(self._header.names) - 1:
            raise ManifestError(
                f"{self.path}, line {number}: a quotation opens here and closes in what looks like another row. Set "
                "data.manifest.quoting=none if quotes are part of the text, or data.manifest.quoting=spreadsheet "
                "if that is one cell of several lines."
            )

    def _count_valid_records(self) -> int:
        expected, count = len(self._header.names), 0
        for number, cells in self._records():
            if len(cells) != expected:
                separator = "tab" if self._header.separator == "\t" else repr(self._header.separator)
                whole = self._header.implied_by or "the header"
                raise ManifestError(
                    f"{self.path}, line {number}: {len(cells)} cells, but {whole} has {expected}. "
                    f"Look for a stray or missing {separator}, or a line break inside a cell."
                )
            count += 1
        return count

    @staticmethod
    def _without_blank_rows(cells: pa.RecordBatch) -> pa.RecordBatch:
        blank = None
        for column in cells.columns:
            is_blank = pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column))
            blank = is_blank if blank is None else pc.and_(blank, is_blank)
            if not pc.any(blank).as_py():
                return cells
        return cells.filter(pc.invert(blank))

    def _refuse_long_lines(self, cells: pa.Table) -> None:
        widest = (max(pc.max(pc.binary_length(some)).as_py() for some in blocks(column)) for column in cells.columns)
        if sum(widest) <= MAX_LINE_BYTES:
            return
        sizes = functools.reduce(pc.add, map(pc.binary_length, cells.columns))
        if (row := first_true(pc.greater(sizes, MAX_LINE_BYTES))) is not None:
            raise too_long(self.path, self.line(row))

    def _named(self, cells: pa.Table) -> dict[str, pa.ChunkedArray]:
        columns = {}
        for place, (name, column) in enumerate(zip(self._header.names, cells.columns, strict=True)):
            if name in columns:
                raise ManifestError(
                    f"{self.path}, line {self._header.line}: two columns are named {name!r}. Rename one."
                )
            if name:
                columns[name] = column
            # An unnamed first column is a row index. Elsewhere, a stray separator has pushed a cell there.
            elif place and (row := first_true(pc.not_equal(pc.utf8_trim_whitespace(column), ""))) is not None:
                raise self.error(row, f"column {place + 1} has a value but no name. Name it, or remove the extra cell.")
        return columns

    def _has_any(self, test: Callable[[pa.Array], pa.Array]) -> bool:
        return any(first_where(column, test) is not None for column in self.columns.values())

    def _refuse_open_quotes(self) -> None:
        # Arrow lets an open quote swallow the rows after it. It also drops the quotes of `"Stop," he said`, which
        # is usual in a list with bars.
        has_breaks = self._has_any(lambda some: pc.match_substring_regex(some, "[\r\n]"))
        if has_breaks or (self.separator == "|" and self._has_quotes()):
            self._count_valid_records()

    def _has_quotes(self) -> bool:
        with open_bytes(self.path) as file:
            return any(b'"' in block for block in iter(lambda: file.read(1 << 20), b""))

    def _has_a_writers_quotes(self) -> bool:
        """Whether a CSV writer placed every quote, and doubled some."""
        has_doubled = self._has_any(lambda some: pc.match_substring_regex(some, '^".*"".*"$'))
        return has_doubled and not self._has_any(_has_bare_quotes)

    def _refuse_spreadsheet_quotes(self) -> None:
        if (row := self.first_doubtful_quote()) is not None:
            raise self.error(
                row,
                "a cell is quoted the way that spreadsheets do it, but in most TSVs quotes are text. Set "
                "data.manifest.quoting=spreadsheet to remove them, or data.manifest.quoting=none to keep them.",
            )

    def first_doubtful_quote(self) -> int | None:
        """Returns an ambiguous row if every quote sits where a spreadsheet would put it, and otherwise None."""
        if not self._has_any(lambda some: pc.starts_with(some, '"')) or self._has_any(_has_bare_quotes):
            return None
        doubled, with_comma, has_bare_comma = [], [], False
        for column in self.columns.values():
            bare_comma = first_where(column, lambda some: pc.and_not(pc.match_substring(some, ","), _is_wrapped(some)))
            has_bare_comma |= bare_comma is not None
            doubled.append(first_where(column, lambda some: pc.match_substring_regex(some, '^".*"".*"$')))
            with_comma.append(
                first_where(column, lambda some: pc.and_(_is_wrapped(some), pc.match_substring_regex(some, "[,;]")))
            )
            if first_where(column, lambda some: pc.invert(_is_wrapped(some))) is None and len(column) > 1:
                doubled.append(0)
        return min((row for row in doubled + ([] if has_bare_comma else with_comma) if row is not None), default=None)


def _is_wrapped(cells: pa.Array) -> pa.Array:
    return pc.match_substring_regex(cells, _QUOTED_CELL)


def _has_bare_quotes(cells: pa.Array) -> pa.Array:
    return pc.and_not(pc.match_substring(cells, '"'), _is_wrapped(cells))
