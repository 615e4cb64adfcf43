"""One GET request, whose body is read block by block. HTTP, S3 and the Hub each send it with their own client."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from speech_datamodule.storage import hub, s3
from speech_datamodule.storage.versions import stated_size, validator_of
from speech_datamodule.storage.web import Answer, answer_from_web

BLOCK_BYTES = 1 << 20
_HEADERS = (
    *("Content-Length", "Content-Range", "Content-Encoding"),
    *("ETag", "Content-MD5", "Digest", "Last-Modified", "Date"),
)
# By what we use of each file system, since another package may have taken over its protocol.
_SENDERS = {"encode_url": answer_from_web, "_call_s3": s3.answer_from_s3}
_HUB_METHOD = "resolve_path"
_PROTOCOLS = ("http", "https", "s3", "s3a", "hf")


@dataclasses.dataclass
class Response:
    """`read` gives the next block, or nothing at the end. `mark` names the content, as its listing does."""

    status: int
    headers: dict[str, str]
    read: Callable[[], bytes]
    close: Callable[[], object]
    mark: str = ""
    # The body, if all of it has arrived.
    content: bytes | None = None

    @property
    def file_size(self) -> int:
        """The size of the whole file, or 0 if that is not known."""
        if self.status == 206:
            return stated_size({"size": self.headers.get("Content-Range", "").rpartition("/")[2]})
        return stated_size(self.headers | {"size": self.headers.get("Content-Length")})

    @property
    def version(self) -> str | None:
        """Comparable only with another response's. None if it could stay the same when the file changes."""
        mark = self.mark or validator_of(self.headers)
        return mark and f"{self.file_size} {mark}"


def has_responses(url: str) -> bool:
    import fsspec

    protocol = url.partition("://")[0]
    if protocol not in _PROTOCOLS:
        return False
    try:
        file_system = fsspec.get_filesystem_class(protocol)
    except ImportError:
        # That is reported when the file system is made.
        return False
    return any(hasattr(file_system, name) for name in (*_SENDERS, _HUB_METHOD))


def get(file_system: Any, url: str, headers: Mapping[str, str]) -> Response:
    """A failure is raised as the client's own error. A Content-Encoding is undone, unless `headers` ask for gzip."""
    started = start(file_system, url, headers, BLOCK_BYTES)
    if started:
        return started.result()
    answer, blocks, close, mark = hub.send(file_system, url, headers)
    return Response(answer.status_code, _chosen(answer.headers), lambda: next(blocks, b""), close, mark)


def start(
    file_system: Any, url: str, headers: Mapping[str, str], most: int, turns: asyncio.Semaphore | None = None
) -> Future[Response] | None:
    """Sends the request from fsspec's event loop, and receives `most` bytes there. None if the client has no loop."""
    send = next((send for name, send in _SENDERS.items() if hasattr(file_system, name)), None)
    if send is None:
        return None

    async def receive() -> Response:
        async with turns or contextlib.nullcontext():
            answer = await send(file_system, url, headers)
            body = _Body(file_system.loop, answer)
            await body.fill(most)
        return Response(answer.status, _chosen(answer.headers), body.read, body.close, content=body.content)

    return asyncio.run_coroutine_threadsafe(receive(), file_system.loop)


def _chosen(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name.lower()] for name in _HEADERS if name.lower() in headers}


class _Body:
    """Gathers what arrives into large blocks, since each passage from the event loop's thread to ours is slow."""

    def __init__(self, loop: asyncio.AbstractEventLoop, answer: Answer) -> None:
        self._loop = loop
        self._answer = answer
        self._block = b""
        self._is_over = False
        self._failure: Exception | None = None

    @property
    def content(self) -> bytes | None:
        return self._block if self._is_over and not self._failure else None

    async def fill(self, most: int) -> None:
        pieces = []
        size = 0
        try:
            while size < most and not self._is_over:
                piece = await self._answer.receive()
                self._is_over = not piece
                if piece:
                    pieces.append(piece)
                    size += len(piece)
        except asyncio.CancelledError:
            self._answer.close()
            raise
        except Exception as error:
            self._failure = error
            self._is_over = True
        if self._is_over:
            self._answer.close()
        # What came before a break is still good.
        if not isinstance(self._failure, s3.DamagedError):
            self._block = b"".join(pieces)

    def read(self) -> bytes:
        if not self._block and not self._is_over:
            asyncio.run_coroutine_threadsafe(self.fill(BLOCK_BYTES), self._loop).result()
        block = self._block
        self._block = b""
        if self._failure and not block:
            raise self._failure
        return block

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._loop.call_soon_threadsafe(self._answer.close)
