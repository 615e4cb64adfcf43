"""Reads records from JSON: one on each line, a list of them, or an object that keys them by id."""

import contextlib
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.textfile import lines_in, not_utf8, numbered_lines, open_bytes

# A whole document may be written on one line.
_LONGEST_DOCUMENT_BYTES = 1024 * MAX_LINE_BYTES


def _read(path: Path, most: int) -> bytes:
    with open_bytes(path) as file:
        # In pieces, so that a gzip of blank space is refused before it fills the memory.
        pieces = iter(lambda: file.read(MAX_LINE_BYTES), b"")
        return b"".join(itertools.islice(pieces, most // MAX_LINE_BYTES))


def _start(path: Path) -> bytes:
    return _read(path, MAX_LINE_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n")


def is_json(path: Path) -> bool:
    """A file with a JSON suffix counts however it starts, so that its error is about JSON."""
    start = _start(path)[:1]
    is_named_so = path.name.removesuffix(".gz").endswith((".json", ".jsonl"))
    return start in (b"{", b"[") or (is_named_so and start != b"")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # json would keep the last of two equal keys, and so lose a row silently.
    record = dict(pairs)
    if len(record) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {repeated!r} is repeated")
    return record


_decode = json.JSONDecoder(object_pairs_hook=_unique).decode


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return _decode(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", error)
        if isinstance(error, json.JSONDecodeError) and error.msg.endswith(" at"):
            problem = f"{error.msg} column {error.colno}"
        remedy = "Write one record on each line" if problem == "Extra data" else "Fix the JSON there"
        raise ManifestError(f"{path}, line {line}: {problem}. {remedy}.") from error


def is_one_record_a_line(path: Path) -> bool:
    first, _, rest = _start(path).replace(b"\r", b"\n").partition(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(first)
        # An object of objects may be a whole document, which keys its records by id.
        has_lines = bool(rest.strip()) or path.name.removesuffix(".gz").endswith(".jsonl")
        return isinstance(record, dict) and (has_lines or not all(isinstance(value, dict) for value in record.values()))
    return first[:2] == b'{"' and rest.lstrip()[:1] == b"{"


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record's place, such as "line 3", and the record. A record keyed by id gains that `id`."""
    is_lines = is_one_record_a_line(path)
    return _objects(path, _line_records(path, numbered_lines(path)) if is_lines else _document_records(path))


def records_in(path: Path, content: bytes, first_line: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Like `json_records`, for some of the file's lines."""
    return _objects(path, _line_records(path, lines_in(path, io.BytesIO(content), first_line)))


def _line_records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    return ((f"line {number}", _parse(line, path, number)) for number, line in lines if line.strip(" \t"))


def _objects(path: Path, records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, record in records:
        if not isinstance(record, dict):
            raise ManifestError(f"{path}, {place}: this is not a JSON object. Give one object for each row.")
        yield place, record


def _document_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        text = _read(path, _LONGEST_DOCUMENT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error.object.count(b"\n", 0, error.start) + 1) from error
    document = _parse(text, path, 1)
    # An object that does not start with another one is a single record, written over several lines.
    if isinstance(document, dict) and isinstance(next(iter(document.values()), {}), dict):
        for key, item in document.items():
            yield f"id {key!r}", {"id": key, **item} if isinstance(item, dict) else item
    else:
        for number, item in enumerate(document if isinstance(document, list) else [document], start=1):
            yield f"record {number}", item
