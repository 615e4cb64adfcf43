"""One GET request, whose body is read block by block. HTTP, S3 and the Hub each send it with their own client."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote

from speech_datamodule.storage.clients import S3
from speech_datamodule.storage.web import request_options
from speech_datamodule.util.urls import is_http

_BLOCK_BYTES = 1 << 20
_HEADERS = (
    *("Content-Length", "Content-Range", "Content-Encoding"),
    *("ETag", "Content-MD5", "Digest", "Last-Modified", "Date"),
)


@dataclasses.dataclass
class Response:
    """`read` gives the next block, or nothing at the end. `mark` names the content, as its listing does."""

    status: int
    headers: dict[str, str]
    read: Callable[[], bytes]
    close: Callable[[], object]
    mark: str = ""


def has_responses(url: str) -> bool:
    return is_http(url) or url.partition("://")[0] in (*S3, "hf")


def get(file_system: Any, url: str, headers: Mapping[str, str]) -> Response:
    """A failure is raised as the client's own error. A Content-Encoding is undone, unless `headers` ask for gzip."""
    from fsspec.asyn import sync

    if url.startswith("hf://"):
        return _from_hub(file_system, url, headers)
    return sync(file_system.loop, _from_web if is_http(url) else _from_s3, file_system, url, headers)


def _chosen(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name.lower()] for name in _HEADERS if name.lower() in headers}


async def _from_web(file_system: Any, url: str, headers: Mapping[str, str]) -> Response:
    options = request_options(file_system, headers)
    if headers.get("Accept-Encoding") == "gzip":
        options["auto_decompress"] = False
    session = await file_system.set_session()
    answer = await session.get(file_system.encode_url(url), **options)
    answer.raise_for_status()
    body = _Body(file_system.loop, answer.content.readany, answer.close)
    await body.fill()
    return Response(answer.status, _chosen(answer.headers), body.read, body.close)


async def _from_s3(file_system: Any, url: str, headers: Mapping[str, str]) -> Response:
    bucket, key, version = file_system.split_path(url)
    given = {"Bucket": bucket, "Key": key, "VersionId": version, "Range": headers.get("Range"), **file_system.req_kw}
    answer = await file_system._call_s3("get_object", **{name: value for name, value in given.items() if value})
    body = _Body(file_system.loop, lambda: answer["Body"].read(_BLOCK_BYTES), answer["Body"].close)
    await body.fill()
    facts = answer["ResponseMetadata"]
    return Response(facts["HTTPStatusCode"], _chosen(facts["HTTPHeaders"]), body.read, body.close)


class _Body:
    """Gathers what arrives into large blocks, since each passage from the event loop's thread to ours is slow."""

    def __init__(self, loop: Any, receive: Callable[[], Awaitable[bytes]], close: Callable[[], object]) -> None:
        self._loop = loop
        self._receive = receive
        self._close = close
        self._block = b""
        self._is_over = False
        self._failure: Exception | None = None

    async def fill(self) -> None:
        pieces = []
        size = 0
        try:
            while size < _BLOCK_BYTES and not self._is_over:
                piece = await self._receive()
                pieces.append(piece)
                size += len(piece)
                self._is_over = not piece
        except Exception as error:
            # What came before it is still good.
            self._failure = error
            self._is_over = True
        if self._is_over:
            self._close()
        self._block = b"".join(pieces)

    def read(self) -> bytes:
        from fsspec.asyn import sync

        if not self._block and not self._is_over:
            sync(self._loop, self.fill)
        block = self._block
        self._block = b""
        if self._failure and not block:
            raise self._failure
        return block

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._loop.call_soon_threadsafe(self._close)


def _from_hub(file_system: Any, url: str, headers: Mapping[str, str]) -> Response:
    """Its file system would list the folder for each file, which spends the few calls that the Hub's API allows."""
    from huggingface_hub import constants, utils

    address = _hub_address(file_system, url)
    sent = {**utils.build_hf_headers(token=file_system.token), **headers, "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"headers": sent, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    session: Any = utils.get_session()
    with contextlib.ExitStack() as stack:
        if callable(session.stream):
            answer = stack.enter_context(session.stream("GET", address, follow_redirects=True, **options))
            blocks = answer.iter_bytes()
        else:
            # Before 1.0, it used `requests`.
            answer = stack.enter_context(session.get(address, stream=True, **options))
            blocks = answer.iter_content(_BLOCK_BYTES)
        utils.hf_raise_for_status(answer)
        # A large file is on another server, and only the redirect has its hash.
        marks = [step.headers.get("X-Linked-Etag", "") for step in (*answer.history, answer)]
        close = stack.pop_all().close
    return Response(answer.status_code, _chosen(answer.headers), lambda: next(blocks, b""), close, max(marks))


def _hub_address(file_system: Any, url: str) -> str:
    from huggingface_hub import hf_hub_url, utils

    endpoint = file_system.endpoint
    if not hasattr(utils, "parse_hf_uri"):
        # This asks, once in each process, whether the repository exists.
        old = file_system.resolve_path(url)
        if not hasattr(old, "repo_id"):
            return file_system.url(url)
        return hf_hub_url(
            old.repo_id, old.path_in_repo, repo_type=old.repo_type, revision=old.revision, endpoint=endpoint
        )
    place = utils.parse_hf_uri(url)
    if place.is_bucket:
        return f"{endpoint}/buckets/{place.id}/resolve/{quote(place.path_in_repo)}"
    return hf_hub_url(place.id, place.path_in_repo, repo_type=place.type, revision=place.revision, endpoint=endpoint)
