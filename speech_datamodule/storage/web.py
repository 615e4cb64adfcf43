"""The HTTP requests that fsspec has no call for. They use its session, and so the user's storage options."""

import contextlib
import html.parser
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from speech_datamodule.storage.throttling import require_not_busy

_MARKS = ("ETag", "Content-MD5", "Digest", "Last-Modified", "Date", "Content-Encoding", "Accept-Ranges")
_FIRST_BYTE = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}


class Answer(NamedTuple):
    """A response on the event loop. `receive` gives the next piece of its body, or nothing at the end."""

    status: int
    headers: Mapping[str, str]
    receive: Callable[[], Awaitable[bytes]]
    close: Callable[[], object]


async def answer_from_web(file_system: Any, url: str, headers: Mapping[str, str]) -> Answer:
    options = request_options(file_system, headers)
    if headers.get("Accept-Encoding") == "gzip":
        options["auto_decompress"] = False
    session = await file_system.set_session()
    answer = await session.get(file_system.encode_url(url), **options)
    answer.raise_for_status()
    return Answer(answer.status, answer.headers, answer.content.readany, answer.close)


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
