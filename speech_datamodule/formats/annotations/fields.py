"""Splits a file's lines into fields at white space, a block at a time, with no Python object for each line."""

import codecs
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.annotations.columns import EMPTY, TEXT, error_at
from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.textfile import lines_in, open_bytes, too_long

BLOCK_BYTES = 1 << 22
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
# 1,500 is a second and a half in Germany, and 25 minutes in Britain.
_MAY_GROUP_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_COMMENT = r"^(;;|[;#](\s|$))"
_NOT_GIVEN = pa.scalar("<NA>", TEXT)
_SPACE = pa.scalar(" ", TEXT)


@dataclasses.dataclass(frozen=True)
class Fields:
    """Some lines of a file. Row k has `counts[k]` of the `words`, starting at `firsts[k]`."""

    path: Path
    words: pa.Array
    firsts: np.ndarray
    counts: np.ndarray
    lines: np.ndarray
    # The number of the file's last line, if it has no line end.
    open_line: int | None

    def only(self, is_kept: np.ndarray) -> "Fields":
        if is_kept.all():
            return self
        return dataclasses.replace(
            self, firsts=self.firsts[is_kept], counts=self.counts[is_kept], lines=self.lines[is_kept]
        )

    def refuse(self, is_wrong: np.ndarray, problem: str, place: int = 0) -> None:
        """In `problem`, {count} is the line's number of fields, and {word} is its field at `place`."""
        if is_wrong.any():
            row = is_wrong.argmax()
            word = self.words[self.firsts[row] + place].as_py()[:60]
            problem = problem.format(count=self.counts[row], word=repr(word))
            if "\xa0" in "".join(self.words.slice(self.firsts[row], self.counts[row]).to_pylist()):
                problem += " The line has no-break spaces, which do not separate fields."
            raise error_at(self.path, self.lines[row], problem)

    def refuse_cut_after(self, count: int) -> None:
        """Refuses a file that stops in field number `count`, though all the lines before go on after it."""
        if len(self.lines) > 1 and self.lines[-1] == self.open_line and self.counts[-1] == count:
            is_cut = (self.lines == self.open_line) & (self.counts[:-1].min() > count)
            self.refuse(is_cut, "the file stops in the middle of this line. Copy it again, or finish the line.")

    def field(self, place: int) -> pa.Array:
        """It is "" in a line that is too short."""
        is_missing = self.counts <= place
        if is_missing.any():
            return self.words.take(pa.array(self.firsts + place, mask=is_missing)).fill_null(EMPTY)
        return self.words.take(self.firsts + place)

    def optional(self, place: int) -> pa.Array:
        """It is "" for <NA> too."""
        words = self.field(place)
        is_absent = pc.equal(words, _NOT_GIVEN)
        if is_absent.true_count:
            return pc.if_else(is_absent, EMPTY, words)
        return words

    def rest(self, place: int) -> pa.Array:
        """The fields from `place` on, with one space between them."""
        counts = self.counts - place
        edges = np.concatenate([[0], counts.cumsum()])
        places = np.arange(edges[-1]) + np.repeat(self.firsts + place - edges[:-1], counts)
        return pc.binary_join(pa.LargeListArray.from_arrays(edges, self.words.take(places)), _SPACE)

    def seconds(self, place: int) -> np.ndarray:
        words = self.field(place)
        try:
            return words.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass
        self.refuse(
            ~matches(words, f"^{NUMBER}$"),
            f"field {place + 1} is {{word}}, which is not a time. Write seconds there, as in 12.5, "
            "and check that no name before it has a space.",
            place,
        )
        self.refuse(
            matches(words, _MAY_GROUP_THOUSANDS),
            "the comma in {word} may mark decimals or thousands. Write times with a decimal point and no comma.",
            place,
        )
        return pc.replace_substring_regex(pc.replace_substring(words, ",", "."), r"^\+", "").cast("float64").to_numpy()


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def is_among(texts: pa.Array, wanted: pa.Array) -> np.ndarray:
    return pc.is_in(texts, wanted).to_numpy(zero_copy_only=False)


def field_blocks(path: Path) -> Iterator[Fields]:
    """Blank lines and comments are left out."""
    first = 1
    for content in _whole_lines(path):
        # Files that were joined by `cat` have a BOM each.
        if not content.isascii():
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        lines = _split_lines(path, content, first)
        numbers = np.arange(first, first + len(lines))
        first += len(lines)
        open_line = None if content.endswith(b"\n") else first - 1

        lines = pc.utf8_trim_whitespace(lines)
        edges, _ = edges_and_bytes(lines)
        is_kept = edges[1:] > edges[:-1]
        if b";" in content or b"#" in content:
            is_kept &= ~matches(lines, _COMMENT)
        if is_kept.any():
            lists = pc.ascii_split_whitespace(lines)
            offsets = lists.offsets.to_numpy().astype(np.int64)
            counts = offsets[1:] - offsets[:-1]
            yield Fields(path, lists.values, offsets[:-1], counts, numbers, open_line).only(is_kept)


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Yields the file in pieces that end where a line does. Every line end becomes LF."""
    with open_bytes(path) as file:
        left = b""
        while True:
            content = left + file.read(BLOCK_BYTES)
            is_last = len(content) < len(left) + BLOCK_BYTES
            # A CR at the very end may be half of a CRLF.
            cut = max(content.rfind(b"\n"), content.rfind(b"\r", 0, -1)) + 1
            if is_last or len(content) - cut > MAX_LINE_BYTES + 1:
                cut = len(content)
            left = content[cut:]
            content = content[:cut]
            if b"\r" in content:
                content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if content:
                yield content
            if is_last:
                return


def _split_lines(path: Path, content: bytes, first: int) -> pa.Array:
    ends = np.flatnonzero(np.frombuffer(content, np.uint8)[:-1] == ord("\n")) + 1
    edges = np.concatenate([[0], ends, [len(content)]])
    lines = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))
    if not _is_text(content):
        # Reading the lines one by one raises the error that names the one at fault.
        for _ in lines_in(path, io.BytesIO(content), first):
            pass
    if b"\x1b[" in content:
        line = first + content.count(b"\n", 0, content.index(b"\x1b["))
        raise error_at(path, line, "it has a terminal's colour codes. Write the file again without them.")
    is_long = edges[1:] - edges[:-1] > MAX_LINE_BYTES
    if is_long.any():
        raise too_long(path, first + int(is_long.argmax()))
    return lines


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False
