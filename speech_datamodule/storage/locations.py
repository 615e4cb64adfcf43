"""Opens the sound or matrix that a location, the text in a manifest's audio column, refers to."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from speech_datamodule.storage.arrays import LilcomMatrix, NpyMatrix, SomeRows, is_lilcom, is_npy, parse_range
from speech_datamodule.storage.blob import Blob, FileBlob, MemoryBlob, PartBlob, narrowed
from speech_datamodule.storage.commands import command_output, is_command
from speech_datamodule.storage.kaldi import KaldiMatrix, is_kaldi
from speech_datamodule.storage.known_files import KnownFiles
from speech_datamodule.storage.opening_ahead import Expected, Opening, opened
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.storage.remote_parts import KeptBlob
from speech_datamodule.storage.shards import (
    BYTES_BEFORE,
    KnownClip,
    ShardMap,
    first_member,
    is_sample,
    require_unchanged,
)
from speech_datamodule.storage.sounds.opening import open_sound
from speech_datamodule.storage.sounds.seek_index import SeekIndexes
from speech_datamodule.storage.sources import Matrix, Sound
from speech_datamodule.storage.throttling import wait_to_retry
from speech_datamodule.util.errors import ChangedError, DeniedError, LengthError, RowError, SettingsError
from speech_datamodule.util.reporting import watched
from speech_datamodule.util.urls import child_url, is_http, is_url, without_secrets, without_signature

Result = TypeVar("Result")
Opened = TypeVar("Opened")

_LOCATION = re.compile(r"(.+?)(?::(\d{1,18}))?(?:\[([^\[\]/]*:[^\[\]/]*)\])?", re.DOTALL)
# Some of these need the ffmpeg extra. A folder's files are rows even without it, so that none is silently lost.
_SOUND_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".aiff", ".aif", ".au"),
    *(".oga", ".caf", ".w64", ".rf64", ".nist", ".wv1", ".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr"),
    *(".wave", ".bwf", ".aifc", ".snd", ".wv2", ".mp2", ".mpga", ".ogv", ".adts", ".awb", ".voc", ".ircam", ".paf"),
    *(".mka", ".mkv", ".weba", ".mov", ".m4b", ".m4r", ".m4v", ".3gp", ".3g2", ".3gpp", ".3ga", ".asf", ".wmv"),
    *(".avr", ".pvf", ".svx", ".8svx"),
)
# The same as a pattern, for whole columns.
SOUND_NAME = f"({'|'.join(map(re.escape, _SOUND_SUFFIXES))})" + r"(\?\S*)?$"
_SOUND_MARKS = (b"RIFF", b"fLaC", b"OggS", b"NIST")
_LASTING_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def is_named_as_sound(location: str) -> bool:
    # After a separator, a line has further cells.
    if "?" in location and not re.search(r"\?.*[\s,;|]", location):
        location = without_signature(location)
    return location.lower().endswith(_SOUND_SUFFIXES)


def parse_location(location: str) -> tuple[str, int, int | None, str | None]:
    """Splits `path`, `path:offset:size` or `path:offset[ranges]` into the path, offset, size and ranges."""
    if ":" not in location:
        return location, 0, None, None
    path, _, size = location.rpartition(":")
    archive, _, offset = path.rpartition(":")
    if size.isdecimal() and offset.isdecimal():
        return archive, int(offset), int(size), None
    parts = _LOCATION.fullmatch(location)
    assert parts
    return parts[1], int(parts[2] or 0), None, parts[3]


def _recognise(blob: Blob, ranges: str | None, indexes: SeekIndexes) -> Sound | Matrix:
    """Opens a blob as a sound or a matrix. Its kind is detected from its first bytes, never from its name."""
    # A range that ends in "+" has its last row twice.
    if ranges and ranges.endswith("+"):
        once = _recognise(blob, ranges.rstrip("+"), indexes)
        assert isinstance(once, Matrix)
        return SomeRows(once, range(once.row_count + 1))
    if is_kaldi(blob):
        return KaldiMatrix(blob, ranges)
    if is_npy(blob) or is_lilcom(blob):
        rows, chunk_sizes = parse_range(ranges)
        matrix = NpyMatrix(blob) if is_npy(blob) else LilcomMatrix(blob, chunk_sizes)
        return matrix if rows is None else SomeRows(matrix, rows)
    if ranges is not None:
        raise RowError("it has a range, but is not a Kaldi matrix or other features. Check the offset in the scp")
    if not blob.has_own_end and not blob.head.startswith(_SOUND_MARKS):
        raise RowError("no Kaldi matrix or sound starts there. Check the offset in the scp, or copy the archive again")
    return open_sound(blob, indexes)


def _wrapped_file(head: bytes) -> tuple[int, int] | None:
    """ESPnet's archives hold whole files, each after a word and its size. Returns the file's offset and size."""
    word = next((word for word in (b"AUDIO", b"NPY") if head.startswith(word) and len(head) > len(word)), None)
    if word is None:
        return None
    start = len(word) + 1 + head[len(word)]
    return start, int.from_bytes(head[len(word) + 1 : start], "little")


class Locator:
    """Opens locations. A relative path is looked for in each of `folders` in turn."""

    def __init__(
        self,
        folders: Sequence[os.PathLike | str],
        *,
        retries: int = 0,
        allow_commands: bool = False,
        shards: ShardMap | None = None,
        remote: RemoteFiles | None = None,
        cache_folder: Path | None = None,
        known: KnownFiles | None = None,
        always_resamples: bool = False,
    ) -> None:
        """With `always_resamples`, a sound is decoded at its own rate, even if its decoder offers the wanted one."""
        self.folders = list(dict.fromkeys(map(str, folders)))
        self._retries, self._allow_commands = retries, allow_commands
        self._shards = shards if shards and shards.shards else None
        self._remote = remote
        self._indexes = SeekIndexes(cache_folder)
        self.known = known or KnownFiles()
        self._always_resamples = always_resamples

    def read(self, location: str, use: Callable[[Sound | Matrix], Result], *, partly: bool = False) -> Result:
        """Calls `use` on the open source. A transient read error is retried. Every error names the location.

        With `partly`, a remote file is fetched as it is read, and not all at once.
        """

        def used(blob: Blob, ranges: str | None) -> Result:
            source = self._source(blob, ranges)
            try:
                return self.checked(location, blob, use, source)
            finally:
                source.close()

        return self.read_blob(location, used, partly=partly)

    def read_blob(self, location: str, used: Callable[[Blob, str | None], Result], *, partly: bool = False) -> Result:
        """Like `read`, but `used` is given the bytes, and the text between the location's brackets."""

        def attempt() -> Result:
            path, offset, size, ranges = parse_location(location)
            with self._run(location) if is_command(location) else self.blob(path, offset, size, partly) as blob:
                blob.has_own_end = offset == 0 or size is not None
                if blob.has_own_end or not (wrapped := _wrapped_file(blob.head)):
                    return used(blob, ranges)
            with self.blob(path, offset + wrapped[0], wrapped[1], partly) as blob:
                return used(blob, ranges)

        return self.retrying(location, attempt)

    def read_bytes(self, content: bytes, use: Callable[[Sound | Matrix], Result]) -> Result:
        """Like `read`, for a file that is in memory."""

        def attempt() -> Result:
            with MemoryBlob(content) as blob, contextlib.closing(self._source(blob, None)) as source:
                return use(source)

        return self.retrying(f"a file of {len(content):,} bytes", attempt)

    def _source(self, blob: Blob, ranges: str | None) -> Sound | Matrix:
        source = _recognise(blob, ranges, self._indexes)
        if self._always_resamples and isinstance(source, Sound):
            source.lower_rates = ()
        return source

    def checked(self, location: str, blob: Blob, use: Callable[[Opened], Result], opened: Opened) -> Result:
        """Returns `use(opened)`, if the file is the one that cached values came from. A damaged one is only bad."""
        if self.known.is_idle():
            return use(opened)
        if is_command(location):
            # A command may dither, so only its output's size stays the same.
            blob = PartBlob(blob, 0, blob.size, head=b"")
        self.known.record(location, blob)
        try:
            result = use(opened)
        except LengthError:
            self.known.check(location, blob)
            raise
        self.known.check(location, blob)
        return result

    def retrying(self, location: str, attempt: Callable[[], Result]) -> Result:
        try:
            return self._watched(location, attempt)
        except (RowError, ChangedError) as error:
            raise type(error)(f"{self._shown(location)}: {error}." if location else f"{error}.") from error

    def _shown(self, location: str) -> str:
        return without_secrets(without_signature(location) if any(map(is_http, self.folders)) else location)

    def join(self, folder: str, path: str) -> str:
        """Returns the full path or URL of a manifest's path, taken as relative to `folder`."""
        if is_url(path):
            return path
        if self._remote and is_url(folder) and not os.path.isabs(path):
            return self._remote.below(folder, path, self.folders)
        return os.path.join(folder, path)

    def blob(self, path: str, offset: int = 0, size: int | None = None, partly: bool = False) -> Blob:
        if not path:
            raise RowError("the row names no audio. Fill it in")
        if "\0" in path:
            raise RowError("a path cannot hold a NUL character. Fix the manifest")
        if self._shards and path in self._shards.copies:
            return self._shards.copies[path].blob(offset, size)
        blob = opened(self._opening(path, offset, size, partly))
        try:
            if isinstance(blob, FileBlob):
                self.known.check_archive(path, offset, blob.file_size_and_time)
            return blob if size is None else self._clip_in(blob, path, offset, size, partly)
        except BaseException as error:
            if isinstance(blob, KeptBlob) and isinstance(error, ChangedError):
                blob.discard_copy()
            blob.__exit__()
            raise

    def known_clip(self, location: str) -> KnownClip | None:
        """Returns what a shard's index holds of the clip, if it has its length."""
        if not self._shards:
            return None
        path, offset, size, _ = parse_location(location)
        clip = None if size is None else self._shards.clip(path, offset)
        return clip if clip and any(clip.header) else None

    def _bytes_before(self, path: str, offset: int, size: int | None) -> int:
        """Returns how much more than the clip is fetched, to check it."""
        if self._shards and size is not None and path in self._shards.checked:
            return min(BYTES_BEFORE, offset)
        return 0

    def _clip_in(self, blob: Blob, path: str, offset: int, size: int, partly: bool) -> Blob:
        if before := self._bytes_before(path, offset, size):
            assert self._shards
            require_unchanged(blob, before, self._shards.clip(path, offset), partly=partly)
            return narrowed(blob, before, size)
        named = self._shards.sample(path, offset) if self._shards else None
        if named or is_sample(blob):
            return narrowed(blob, *first_member(blob, named))
        return blob

    def status(self, path: str) -> os.stat_result | None:
        """Returns the status of a local file, or None if there is none. It makes no request."""
        for folder in self.folders:
            if os.path.isabs(path) or not (is_url(folder) or is_url(path)):
                with contextlib.suppress(OSError, ValueError):
                    return os.stat(os.path.join(folder, path))
        return None

    def expected(self, location: str, partly: bool) -> list[Expected]:
        """Returns what `read` will open or fetch, as far as that can be known with no request."""
        path, offset, size, _ = parse_location(location)
        is_copy = self._shards and path in self._shards.copies
        if not path or "\0" in path or is_copy or is_command(location):
            return []
        key, open_now = self._opening(path, offset, size, False)
        urls = self._urls(path)
        if not urls:
            return [Expected(key, open=open_now)]
        if partly or (offset and size is None):
            return []
        assert self._remote
        found = []
        for folder, url in urls.items():
            place = url, key[1], key[2]
            request = functools.partial(self._remote.request_ahead, *place)
            found.append(Expected(place, request=request, folder=folder))
        return found

    def is_on_disk(self, path: str) -> bool:
        """Whether opening the whole file costs no request."""
        urls = self._urls(path)
        return not urls or bool(self._remote and self._remote.has_copy(urls.values()))

    def _urls(self, path: str) -> dict[int, str]:
        """Returns the URLs at which a path is looked for, by the folder's number. Its escapes are not tried."""
        if not self._remote or os.path.isabs(path):
            return {}
        if is_url(path):
            return {0: path}
        return {number: child_url(folder, path) for number, folder in enumerate(self.folders) if is_url(folder)}

    def _opening(self, path: str, offset: int, size: int | None, partly: bool) -> Opening:
        if size is not None and (before := self._bytes_before(path, offset, size)):
            offset -= before
            size += before
        return (path, offset, size, *self.folders), functools.partial(self._find, path, offset, size, partly)

    def _find(self, path: str, offset: int, size: int | None, partly: bool) -> Blob:
        for folder in self.folders[:-1]:
            try:
                return self._open(folder, path, offset, size, partly)
            except FileNotFoundError:
                continue
        return self._open(self.folders[-1], path, offset, size, partly)

    def _watched(self, location: str, attempt: Callable[[], Result]) -> Result:
        return watched(functools.partial(self._retried, location, attempt), self._shown, location)

    def _retried(self, location: str, attempt: Callable[[], Result]) -> Result:
        failures = 0
        while True:
            try:
                return attempt()
            except OSError as error:
                if isinstance(error, _LASTING_ERRORS) or failures == self._retries:
                    kind = DeniedError if isinstance(error, PermissionError) else RowError
                    raise kind(self._explain(location, error, failures + 1)) from error
            wait_to_retry(failures)
            failures += 1

    def _open(self, folder: str, path: str, offset: int, size: int | None, partly: bool) -> Blob:
        path = self.join(folder, path)
        if self._remote and is_url(path):
            return self._remote.blob(path, offset, size, partly=partly, retried=functools.partial(self._watched, path))
        return FileBlob(path, offset, size)

    def _run(self, location: str) -> Blob:
        if not self._allow_commands:
            raise SettingsError(f"{location} is a command. If you trust it, set data.allow_commands=true.")
        return command_output(location, self.folders[0])

    def _explain(self, location: str, error: OSError, attempts: int) -> str:
        if isinstance(error, FileNotFoundError):
            where = "" if os.path.isabs(location) or is_url(location) else f" in {' or '.join(self.folders)}"
            return f"there is no such file{where}. Check data.root and the path in the manifest"
        tries = f", {attempts} times in a row" if attempts > 1 else ""
        return f"{error.strerror or error}{tries}. Check the file and the storage that holds it"
