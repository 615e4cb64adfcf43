"""Maps a compressed file's samples to its bytes. That takes a pass over the file, so for a long one it is cached."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from speech_datamodule.storage.blob import Blob
from speech_datamodule.util.cache import atomic, digest

# Part of every name. Raise it when what a reader puts in its index changes.
_VERSION = 2
# A shorter file is quick to go through, and a corpus may have millions.
LONG_SECONDS = 60
_SMALLEST_LONG_BYTES = 1 << 14


class SeekIndex(NamedTuple):
    """`facts` are whatever JSON can hold. `rows` are whole numbers, in columns of the reader's choice."""

    facts: dict[str, Any]
    rows: np.ndarray


class SeekIndexes:
    """There are no locks: at worst, two workers make the same index. A missing or damaged one costs only time."""

    def __init__(self, cache_folder: Path | None) -> None:
        self._folder = cache_folder and cache_folder / "seek"

    def find(self, blob: Blob) -> SeekIndex | None:
        if path := self._path(blob):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if content[:8] == xxhash.xxh3_64_digest(memoryview(content)[8:]):
                    end = content.index(b"\n", 8)
                    facts, shape = json.loads(content[8:end])
                    return SeekIndex(facts, np.frombuffer(content, "<i8", offset=end + 1).reshape(shape))
        return None

    def keep(self, blob: Blob, index: SeekIndex, seconds: float) -> SeekIndex:
        # A decoder takes a failed read for the end of the file.
        if seconds > LONG_SECONDS and not blob.failure and (path := self._path(blob)):
            text = json.dumps([index.facts, index.rows.shape]).encode()
            # NumPy searches rows quickly only if they start at a multiple of 8 bytes.
            content = text + b" " * (7 - len(text) % 8) + b"\n" + index.rows.astype("<i8").tobytes()
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic(path) as partial:
                    partial.write_bytes(xxhash.xxh3_64_digest(content) + content)
        return index

    def copy_path(self, blob: Blob) -> Path | None:
        """Returns where to cache a FLAC copy of a file that can only be decoded from its start."""
        return (path := self._path(blob)) and path.with_suffix(".flac")

    def _path(self, blob: Blob) -> Path | None:
        if not (self._folder and blob.version and blob.size >= _SMALLEST_LONG_BYTES):
            return None
        name = digest([_VERSION, blob.version])
        return self._folder / name[:2] / name
