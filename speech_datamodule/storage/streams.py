"""Reads a remote file once, from start to end. It goes on after a break, but never joins two versions."""

import contextlib
import errno
import io
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from speech_datamodule.storage.responses import Response, get, has_responses
from speech_datamodule.storage.s3 import DamagedError
from speech_datamodule.storage.throttling import response_in
from speech_datamodule.storage.versions import cut_short, validator_of, version_of
from speech_datamodule.util.errors import ChangedError, RowError

# Calls a function with the file system and the path, as `RemoteFiles.ask` does for one URL.
Ask = Callable[[Callable[[Any, str], Any]], Any]
# Makes a request, as `get` does.
Send = Callable[[Any, str, Mapping[str, str]], Response]

_RANGE_BYTES = 1 << 24
_RANGE_REFUSED = (400, 412, 416, 501)


class Replaced(ChangedError):
    """A file changed while it was being read, or since its version was asked for."""


def replaced() -> Replaced:
    return Replaced("it changed while it was being read. Check what else writes there, and start again")


def read_range(file_system: Any, path: str, url: str, start: int, end: int) -> bytes:
    # Asked for a range, it would fetch megabytes more.
    if url.startswith("ftp://"):
        return file_system.cat_file(path, start=start, end=end, cache_type="none")
    return file_system.cat_file(path, start=start, end=end)


class Stream:
    """`size` is what the file should have, or 0. With `keeps_gzip`, a gzip Content-Encoding is not undone."""

    def __init__(self, url: str, ask: Ask, size: int = 0, *, keeps_gzip: bool = False, send: Send = get) -> None:
        self._url = url
        self._ask = ask
        self._send = send
        self._size = size
        self._keeps_gzip = keeps_gzip
        self._position = 0
        self._is_over = False
        self._given = xxhash.xxh3_128()
        self._response: Response | None = None
        self._response_start = 0
        # The latest response that began at the file's start. All that has been given is of its version.
        self.origin: Response | None = None
        # What the rest must have, to belong to the bytes that were given. None if nothing can show that.
        self._validator: str | None = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def next_block(self) -> bytes:
        """Returns nothing at the end. It raises only if a request brings nothing new, and may then be called again."""
        if self._is_over:
            return b""
        block = self._ask(self._receive if has_responses(self._url) else self._next_range)
        self._position += len(block)
        self._is_over = not block
        self._given.update(block)
        return block

    def shows(self, version: str) -> bool:
        """Whether the response itself proved to be of that version. If not, it may still be."""
        if not self.origin:
            return False
        headers = self.origin.headers
        mark = (self.origin.mark or validator_of(headers) or "").strip('"')
        if mark and mark in version.replace('"', "").split():
            return True
        return version_of(headers | {"size": headers.get("Content-Length")}) == version

    def _next_range(self, file_system: Any, path: str) -> bytes:
        end = self._position + _RANGE_BYTES
        if self._size:
            end = min(end, self._size)
        if end == self._position:
            return b""
        block = read_range(file_system, path, self._url, self._position, end)
        if len(block) > end - self._position:
            raise OSError(errno.EIO, "the server ignores ranges")
        if self._size and not block:
            raise cut_short(self._position, self._size)
        return block

    def _receive(self, file_system: Any, path: str) -> bytes:
        while True:
            try:
                block = b"" if self._response else self._connect(file_system, path)
                assert self._response
                block = block or self._response.read()
                if not block and self._size not in (0, self._position):
                    raise cut_short(self._position, self._size)
                return block
            except Exception as error:
                has_advanced = self._response and self._position > self._response_start
                if isinstance(error, DamagedError) and self._position:
                    # Some of the damage may have been given already, so no retry can mend it.
                    raise RowError(f"{error}. Check the storage that holds it") from None
                self._hang_up()
                if not has_advanced:
                    raise

    def _connect(self, file_system: Any, path: str) -> bytes:
        """Makes `_response` go on from our position. Returns any new bytes that had to be taken from it."""
        self._response_start = self._position
        if self._position and self._validator:
            rest = {"Range": f"bytes={self._position}-", "If-Range": self._validator, "Accept-Encoding": "identity"}
            try:
                self._response = self._send(file_system, path, rest)
            except Exception as error:
                if response_in(error.__cause__ or error)[0] not in _RANGE_REFUSED:
                    raise
            if self._response and self._response.status == 206:
                if self._is_the_rest(self._response):
                    return b""
                self._hang_up()
        if not self._response:
            self._response = self._send(file_system, path, {"Accept-Encoding": "gzip"} if self._keeps_gzip else {})
        self._validator = None
        stated = self._response.file_size
        if stated and self._size not in (0, stated):
            raise replaced() if self._position else cut_short(stated, self._size)
        beyond = self._skip_given(self._response)
        self.origin = self._response
        self._validator = validator_of(self._response.headers)
        self._size = stated or self._size
        return beyond

    def _is_the_rest(self, response: Response) -> bool:
        """Some servers, such as S3, ignore If-Range."""
        span, _, size = response.headers.get("Content-Range", "").partition("/")
        if not span.startswith(f"bytes {self._position}-") or not size.isdecimal():
            return False
        if self._size not in (0, int(size)) or validator_of(response.headers) != self._validator:
            return False
        self._size = int(size)
        return True

    def _skip_given(self, response: Response) -> bytes:
        """If a new response begins with the very bytes that were given, its rest belongs to them."""
        again = xxhash.xxh3_128()
        left = self._position
        beyond = b""
        while left:
            block = response.read()
            if not block:
                if "Content-Length" in response.headers:
                    raise replaced()
                raise cut_short(self._position - left, self._size or self._position)
            again.update(block[:left])
            beyond = block[left:]
            left -= len(block) - len(beyond)
        if again.digest() != self._given.digest():
            raise replaced()
        return beyond

    def _hang_up(self) -> None:
        if self._response:
            with contextlib.suppress(Exception):
                self._response.close()
        self._response = None


class BlockFile(io.RawIOBase):
    """A file that cannot seek, made of the blocks that a function gives."""

    def __init__(self, next_block: Callable[[], bytes]) -> None:
        self._next_block = next_block
        self._left = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            self._left = memoryview(self._next_block())
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        self._position += count
        return count
