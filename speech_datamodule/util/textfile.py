"""Reads the lines of a UTF-8 file, with errors that name the line."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_BLANK_BYTES, MAX_GZIP_RATIO, MAX_LINE_BYTES

# A file's format and header are detected from this many lines.
SAMPLE_LINES = 20
# Blank space is measured by looking at the first bytes of each stretch.
_STRETCH_BYTES, _SAMPLE_BYTES = 1 << 16, 1 << 10
_SMALL_TEXT_BYTES = 1 << 25


class _Gzip(gzip.GzipFile):
    """Refuses a small file that would take long, or much memory, to read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._most_bytes = max(_SMALL_TEXT_BYTES, MAX_GZIP_RATIO * path.stat().st_size)
        self._blank_bytes = 0

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, content: bytes) -> bytes:
        for start in range(0, len(content), _STRETCH_BYTES):
            if content[start : start + _SAMPLE_BYTES].isspace():
                self._blank_bytes += min(_STRETCH_BYTES, len(content) - start)
        if self._blank_bytes > MAX_BLANK_BYTES:
            raise ManifestError(
                f"{self.name} has over the limit of {MAX_BLANK_BYTES:,} bytes of blank lines. Remove them."
            )
        if self.tell() > self._most_bytes:
            raise ManifestError(
                f"{self.name} unpacks to over the limit of {MAX_GZIP_RATIO} times its size. "
                "If it is the right file, gunzip it."
            )
        return content


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns a failure to read a user's file into an error that names it."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ManifestError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Opens a user's file in binary mode, and decompresses it if its name ends in .gz."""
    with reading(path), _Gzip(path) if path.suffix == ".gz" else path.open("rb") as file:
        yield file


def not_utf8(path: Path | str, line: int) -> ManifestError:
    return ManifestError(f"{path}, line {line}: this is not UTF-8 text. Save the file with the UTF-8 encoding.")


def too_long(path: Path | str, line: int, limit: int = MAX_LINE_BYTES) -> ManifestError:
    return ManifestError(
        f"{path}, line {line}: longer than the limit of {limit:,} bytes. "
        "Check that this is the right file, and that it has one row on each line."
    )


def numbered_lines(path: Path, *, keep_ends: bool = False, limit: int = MAX_LINE_BYTES) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, from 1. LF, CRLF and CR end a line. A .gz file is decompressed."""
    with open_bytes(path) as binary:
        yield from lines_in(path, binary, 1, keep_ends=keep_ends, limit=limit)


def lines_in(
    path: Path, binary: Any, first: int, *, keep_ends: bool = False, limit: int = MAX_LINE_BYTES
) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines of `binary`, a part of the file that starts at line `first`."""
    text = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape", newline="")
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), start=first):
        try:
            size = len(line.encode())
        except UnicodeEncodeError:
            raise not_utf8(path, number) from None
        if "\0" in line:
            raise not_utf8(path, number)
        if size > limit:
            raise too_long(path, number, limit)
        yield number, line if keep_ends else line.rstrip("\r\n")


def filled_lines(path: Path, limit: int = MAX_LINE_BYTES) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines that are not blank, without the spaces and tabs around them."""
    return ((number, content) for number, line in numbered_lines(path, limit=limit) if (content := line.strip(" \t")))


def first_lines(path: Path) -> list[str]:
    """Returns the first few of `filled_lines`, for detecting the file's format."""
    return [line for _, line in itertools.islice(filled_lines(path), SAMPLE_LINES)]
