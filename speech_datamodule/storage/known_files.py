"""Ties what was worked out from a file to that file, and checks it whenever the file is opened again.

A check uses only what opening the file gives anyway, so it costs no request.
"""

import bisect
import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from speech_datamodule.storage.blob import Blob
from speech_datamodule.util.cache import discard
from speech_datamodule.util.errors import ChangedError, RowError
from speech_datamodule.util.memory import mapped
from speech_datamodule.util.shared_arrays import by_reference

# Two hashes: of a file's location, and of what was found there.
Sighting = tuple[int, int]

# What is found in a file that cannot be opened.
_UNREAD = 0
# This much, with the file's size, tells recordings of different lengths apart. It ends before a WAV file's samples.
_HEADER_BYTES = 44

_recording: "ContextVar[tuple[list[Sighting], bool] | None]" = ContextVar("recording", default=None)


@contextlib.contextmanager
def recording(*, of_content: bool = False) -> Iterator[list[Sighting]]:
    """Yields a list that gets a sighting of each file that this thread opens in the block.

    A sighting stands for the file's length, or with `of_content` for all the bytes that opening it gave.
    """
    sightings: list[Sighting] = []
    token = _recording.set((sightings, of_content))
    try:
        yield sightings
    finally:
        _recording.reset(token)


def sighting(place: str, content: bytes, size: int = 0) -> Sighting:
    # Both fit a signed integer, and the second is never _UNREAD.
    place_hash = xxhash.xxh3_64_intdigest(place.encode(errors="replace")) >> 1
    return place_hash, xxhash.xxh3_64_intdigest(content, size) >> 1 | 1


def packed(sightings: Any) -> bytes:
    """Returns the content of a file for `Sightings`: all the places, sorted, and then what was found in each."""
    pairs = np.asarray(sightings, "<i8").reshape(-1, 2)
    return pairs[np.lexsort(pairs.T[::-1])].T.tobytes()


class Sightings:
    """The sightings in a cached file, which all of a node's processes map."""

    def __init__(self, path: Path) -> None:
        self._places, self._found = np.frombuffer(mapped(path), "<i8").reshape(2, -1)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_places": by_reference(self._places), "_found": by_reference(self._found)}
        state.pop("_views", None)
        return state

    @property
    def is_empty(self) -> bool:
        """A value that came from no file of its own has the place 0."""
        return not self._places[-1:].any()

    def found_at(self, place: int) -> int | None:
        # The last, since a file that one row could not use may have served another.
        places, found = self._views
        index = bisect.bisect_right(places, place) - 1
        if index < 0 or places[index] != place:
            return None
        return found[index]

    @functools.cached_property
    def _views(self) -> tuple[memoryview, memoryview]:
        """Every row is looked up, and NumPy's own search for one value would cost a tenth of a short row's time."""
        return self._places.data, self._found.data


class Watch(Sightings):
    """The files behind the cache entry at `path`. `subject` says what the entry holds, as in "lengths"."""

    def __init__(self, path: Path, subject: str, *, of_content: bool = False) -> None:
        super().__init__(path)
        self.path = path
        self.subject = subject
        self.of_content = of_content


class KnownFiles:
    """What a start assumes of the files of one manifest, which are looked for in `folders`."""

    def __init__(self, folders: Sequence[object] = ()) -> None:
        self._folders = "\0".join(map(str, folders))
        self._watches: dict[Path, Watch] = {}
        self._archives: dict[str, tuple[int, int]] = {}
        # The digests of some rows' sizes and times, as they were when this start first looked.
        self.stamps: dict[tuple[str, str], str] = {}
        # The rows whose length is unknown since their file could not be read, by the name of their cached table.
        self.unread_rows: dict[str, np.ndarray] = {}
        # Cache entries that judge all rows by a few.
        self.samples: set[Path] = set()

    def add(self, watch: Watch) -> None:
        if watch.is_empty:
            return
        # Not changed in place, since other threads may be going through it.
        self._watches = self._watches | {watch.path: watch}

    def is_idle(self) -> bool:
        """Whether an opened file has nothing to be compared with, and need not be noted."""
        return not self._watches and _recording.get() is None

    def record(self, location: str, blob: Blob) -> None:
        current = _recording.get()
        if current:
            sightings, of_content = current
            sightings.append(self._sighting(location, blob, of_content))

    def check(self, location: str, blob: Blob) -> None:
        """Raises if the file is not as the cache entries assume, and has the next start make those again."""
        outdated = None
        for watch in self._watches.values():
            place, found = self._sighting(location, blob, watch.of_content)
            expected = watch.found_at(place)
            if expected == _UNREAD:
                raise RowError(f"it could not be read when the {watch.subject} were worked out. Start again")
            if expected not in (None, found):
                discard(watch.path)
                outdated = watch.subject
        if outdated:
            raise ChangedError(
                f"it has changed since the {outdated} were worked out. Start again, and they will be made anew"
            )

    def unread(self, location: str) -> Sighting:
        return sighting(f"{self._folders}\0{location}", b"")[0], _UNREAD

    def doubt_samples(self) -> None:
        """For a row that is unlike the sampled ones. The next start looks at those again."""
        for entry in self.samples:
            discard(entry)

    def note_archive(self, path: str, size_and_time: tuple[int, int]) -> None:
        self._archives.setdefault(path, size_and_time)

    def check_archive(self, path: str, offset: int, size_and_time: tuple[int, int]) -> None:
        """A row's offset is right only for the archive as it was when the manifest was read."""
        if offset:
            self.note_archive(path, size_and_time)
        if self._archives.get(path, size_and_time) != size_and_time:
            raise rewritten()

    def _sighting(self, location: str, blob: Blob, of_content: bool) -> Sighting:
        place = f"{self._folders}\0{location}"
        if not of_content:
            return sighting(place, blob.head[:_HEADER_BYTES], blob.size)
        # Opening gives a whole remote file, or only its start, and the two cannot be compared.
        return sighting(f"{place}\0{len(blob.head) == blob.size}", blob.head, blob.size)


def rewritten() -> ChangedError:
    return ChangedError(
        "the file was written to during the run, so its rows may have moved. Start again, and it will be read as it "
        "now is"
    )
