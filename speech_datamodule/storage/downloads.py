"""Downloads a whole file over HTTP, and continues where a connection broke."""

import asyncio
from typing import Any, BinaryIO

from speech_datamodule.storage.versions import validator_of
from speech_datamodule.storage.web import request_options

_RANGE_REFUSED = (400, 412, 416, 501)


class Download:
    """With `keeps_gzip`, a gzip Content-Encoding is not undone."""

    def __init__(self, *, keeps_gzip: bool = False) -> None:
        self._keeps_gzip = keeps_gzip
        # What the rest must have, to belong to the bytes that are here. None if nothing can show that.
        self._validator: str | None = None
        self._size: int | None = None
        self.starts = 0

    def finish(self, file: BinaryIO, file_system: Any, url: str) -> None:
        """Raises only if a request brings nothing new. After that, it may be called again with the same file."""
        import aiohttp
        from fsspec.asyn import sync

        furthest = file.tell()
        while True:
            try:
                if sync(file_system.loop, self._receive, file, file_system, url):
                    return
            except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError, asyncio.TimeoutError):
                if not self._validator or file.tell() <= furthest:
                    raise
                furthest = file.tell()

    async def _receive(self, file: BinaryIO, file_system: Any, url: str) -> bool:
        """Makes one request. Returns False if the download must start again."""
        start = file.tell()
        validator = self._validator if start else None
        if validator:
            headers = {"Range": f"bytes={start}-", "If-Range": validator, "Accept-Encoding": "identity"}
        else:
            headers = {"Accept-Encoding": "gzip"} if self._keeps_gzip else {}
        options = request_options(file_system, headers)
        if self._keeps_gzip:
            options["auto_decompress"] = False
        session = await file_system.set_session()
        async with session.get(file_system.encode_url(url), **options) as answer:
            if validator and answer.status in (206, *_RANGE_REFUSED):
                if not self._is_the_rest(answer, start):
                    self._validator = None
                    return False
            else:
                answer.raise_for_status()
                self._start_again(file, answer)
            async for block in answer.content.iter_any():
                file.write(block)
        if validator and answer.status == 206 and self._size and file.tell() < self._size:
            # A server may send less of a range than was asked for.
            if file.tell() == start:
                self._validator = None
            return False
        self._validator = None
        return True

    def _start_again(self, file: BinaryIO, answer: Any) -> None:
        file.seek(0)
        file.truncate()
        self._size = answer.content_length
        self._validator = validator_of(answer.headers)
        self.starts += 1

    def _is_the_rest(self, answer: Any, start: int) -> bool:
        """Some servers, such as S3, ignore If-Range."""
        span, _, size = answer.headers.get("Content-Range", "").partition("/")
        if answer.status != 206 or not span.startswith(f"bytes {start}-") or not size.isdecimal():
            return False
        if self._size not in (None, int(size)) or validator_of(answer.headers) != self._validator:
            return False
        self._size = int(size)
        return True
