"""The HTTP requests that fsspec has no call for. They use its session, and so the user's storage options."""

import asyncio
import contextlib
import html.parser
from collections.abc import Mapping
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin, urlsplit

from speech_datamodule.storage.throttling import require_not_busy
from speech_datamodule.storage.versions import stated_size, validator_of

_MARKS = ("ETag", "Content-MD5", "Digest", "Last-Modified", "Date", "Content-Encoding")
_FIRST_BYTE = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}

_RANGE_REFUSED = (400, 412, 416, 501)


def file_details(file_system: Any, url: str) -> dict[str, Any]:
    """Replaces fsspec's `info`, which starts a download whenever a file has a Content-Encoding."""
    answer, _ = _ask(file_system, "HEAD", url, {"Accept-Encoding": "identity"})
    if not answer.ok:
        # A signature is often valid only for GET.
        answer, _ = _ask(file_system, "GET", url, _FIRST_BYTE)
    return _details_in(answer)


def _details_in(answer: Any) -> dict[str, Any]:
    # An empty file has no first byte.
    if answer.status != 416:
        answer.raise_for_status()
    headers = answer.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length")
    if answer.status == 416:
        size = "0"
    marks = {name: headers[name] for name in _MARKS if name in headers}
    return marks | {"type": "file", "size": size, "is_page": answer.content_type == "text/html"}


def file_size(file_system: Any, url: str) -> int | None:
    """Replaces fsspec's `size`, which calls every failure a missing file. None if the server does not say."""
    details = file_details(file_system, url)
    if not stated_size(details):
        details = _details_in(_ask(file_system, "GET", url, _FIRST_BYTE)[0])
    if details["size"] == "0":
        return 0
    return stated_size(details) or None


def has_file(file_system: Any, url: str) -> bool:
    """A web page does not count, since some servers give one for any URL."""
    answer, _ = _ask(file_system, "GET", url, _FIRST_BYTE)
    return not _is_refused(answer) and answer.content_type != "text/html"


def index_entries(file_system: Any, url: str, *, must_exist: bool = False) -> dict[str, dict[str, Any]]:
    """Returns the files and folders that a folder's index page links to, by name, or nothing if it has no such page."""
    answer, page = _ask(file_system, "GET", url, {}, reads_page=True)
    if _is_refused(answer):
        if must_exist:
            raise OSError(f"its index page is refused, with status {answer.status}")
        return {}
    (links := _Links()).feed(page)
    folder, entries = urlsplit(str(answer.url)), {}
    for link in links.found:
        with contextlib.suppress(ValueError):
            target = urlsplit(urljoin(str(answer.url), link))
            parent, _, name = unquote(target.path).removesuffix("/").rpartition("/")
            is_inside = target.netloc == folder.netloc and parent == unquote(folder.path).removesuffix("/")
            if is_inside and name not in ("", ".", ".."):
                entries[name] = {"type": "directory" if target.path.endswith("/") else "file"}
    return entries


def request_options(file_system: Any, headers: Mapping[str, str]) -> dict[str, Any]:
    return {**file_system.kwargs, "headers": {**file_system.kwargs.get("headers", {}), **headers}}


class _Links(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if tag == "a" and name == "href" and value]


def _is_refused(answer: Any) -> bool:
    """Whether the server refused the request. A failing server raises instead, so that it is retried."""
    if answer.status in (407, 408) or answer.status >= 500:
        answer.raise_for_status()
    return not answer.ok


def _ask(
    file_system: Any, method: str, url: str, headers: Mapping[str, str], *, reads_page: bool = False
) -> tuple[Any, str]:
    """Returns the response and, with `reads_page`, its HTML."""
    from fsspec.asyn import sync

    async def ask() -> tuple[Any, str]:
        session = await file_system.set_session()
        options = {"auto_decompress": reads_page, **request_options(file_system, headers)}
        async with session.request(method, file_system.encode_url(url), **options) as answer:
            require_not_busy(answer.status, answer.headers)
            is_page = answer.content_type == "text/html" or "Content-Type" not in answer.headers
            return answer, await answer.text(errors="replace") if reads_page and is_page else ""

    return sync(file_system.loop, ask)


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
