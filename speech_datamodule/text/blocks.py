"""Reads a text file, plain or gzipped, as blocks of whole lines that threads can share. Only LF ends a line."""

import codecs
import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress
from speech_datamodule.util.textfile import not_utf8, open_bytes, reading, too_long

Result = TypeVar("Result")
Splitter = Callable[[str], list[str]]

_BLOCK_BYTES = 1 << 21


class Block:
    """Some whole lines of a file. `start` is their byte offset in the text."""

    def __init__(self, path: Path, start: int, content: bytes) -> None:
        self._path, self._start = path, start
        content = content if self._start else content.removeprefix(codecs.BOM_UTF8)
        if not self._start and content.endswith(b"\r") and b"\r" in content.rstrip(b"\r") and b"\n" not in content:
            raise ManifestError(
                f"{path}: its lines end in CR alone, so it would be read as one line. Save it with LF line endings."
            )
        content += b"\n" * bool(content and not content.endswith(b"\n"))
        edges = np.append(0, np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1)
        if np.diff(edges).max(initial=0) > MAX_LINE_BYTES:
            raise too_long(path, self._line_number(int(np.argmax(np.diff(edges) > MAX_LINE_BYTES))))
        self.lines = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))
        try:
            # UTF-16 with no byte order mark can be valid UTF-8, so it is detected from its NUL bytes.
            fault = content.find(b"\0")
            content.decode()
        except UnicodeDecodeError as error:
            fault = error.start
        if fault >= 0:
            raise not_utf8(path, self._line_number(content.count(b"\n", 0, fault)))

    def texts(self) -> list[str]:
        return [line.rstrip("\r\n") for line in self.lines.to_pylist()]

    def words(self, split: Splitter | None = None) -> tuple[pa.Array, np.ndarray]:
        """Returns all the words, and the number of words on each line."""
        if split:
            lists = pa.array([list(split(text)) for text in self.texts()], pa.list_(pa.large_string()))
            return lists.flatten(), pc.list_value_length(lists).to_numpy()
        trimmed = pc.utf8_trim_whitespace(self.lines)
        is_filled = pc.greater(pc.binary_length(trimmed), 0)
        lists = pc.utf8_split_whitespace(trimmed.filter(is_filled))
        lengths = np.zeros(len(trimmed), dtype=np.int64)
        lengths[is_filled.to_numpy(zero_copy_only=False)] = pc.list_value_length(lists)
        return lists.flatten(), lengths

    def error(self, line: int, problem: str) -> ManifestError:
        return ManifestError(f"{self._path}, line {self._line_number(line)}: {problem}")

    def _line_number(self, line: int) -> int:
        with _opened(self._path) as file:
            sizes = (min(_BLOCK_BYTES, self._start - at) for at in range(0, self._start, _BLOCK_BYTES))
            return sum(file.read(size).count(b"\n") for size in sizes) + line + 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    with open_bytes(path) as file:
        try:
            yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ManifestError(
                f"Cannot decompress {path}: {error}. Copy or download it again; "
                "if it is plain text, remove .gz from its name."
            ) from error


def _whole_lines(file: io.BufferedIOBase, size: int) -> bytes:
    content = file.read(size)
    return content + file.readline(MAX_LINE_BYTES + 1) if content and not content.endswith(b"\n") else content


def _block_at(path: Path, start: int, stop: int) -> Block:
    """Returns the lines that start in a range of bytes."""
    with _opened(path) as file:
        if start:
            file.seek(start - 1)
            file.readline(MAX_LINE_BYTES + 1)
        start = file.tell()
        return Block(path, start, _whole_lines(file, max(0, stop - start)))


def _gzipped_parts(path: Path) -> Iterator[tuple[int, bytes]]:
    with _opened(path) as file:
        while content := _whole_lines(file, _BLOCK_BYTES):
            yield file.tell() - len(content), content


def _map_gzipped(path: Path, work: Callable[[Block], Result], workers: int) -> Iterator[Result]:
    """Gzip can only be read from its start, so one thread decompresses for the workers."""
    parts = _gzipped_parts(path)
    # A hidden bar closes the generator that it is given when it is dropped. A chain cannot be closed.
    counted = progress(itertools.chain(parts), f"Reading {path.name}")
    try:
        yield from map_in_order(lambda part: work(Block(path, *part)), counted, workers)
    except ManifestError:
        # A damaged archive can look like a bad line. Read on to the checksum, so that the real cause is reported.
        for _ in parts:
            pass
        raise


def map_blocks(
    path: Path, work: Callable[[Block], Result], *, workers: int = 1, byte_range: tuple[int, int] | None = None
) -> Iterator[Result]:
    """Yields `work(block)` for each block, in order. Threads suffice, as Arrow and SentencePiece release the GIL."""
    if path.suffix == ".gz":
        if byte_range:
            raise SettingsError(f"{path} is gzipped, so it has no byte ranges. Leave out byte_range, or gunzip it.")
        return _map_gzipped(path, work, workers)
    with reading(path):
        size = path.stat().st_size
    start, stop = byte_range or (0, size)
    stop = min(stop, size)
    step = max(1, min(_BLOCK_BYTES, -(-(stop - start) // workers)))
    starts = progress(range(start, stop, step), f"Reading {path.name}")
    return map_in_order(lambda first: work(_block_at(path, first, min(first + step, stop))), starts, workers)


def file_lines(path: Path) -> Iterator[str]:
    return (text for texts in map_blocks(path, Block.texts) for text in texts)
