"""Reads files by URL, through fsspec."""

import contextlib
import dataclasses
import errno
import functools
import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from speech_datamodule.config.options import Options
from speech_datamodule.storage import responses, web
from speech_datamodule.storage.blob import Blob, MemoryBlob, require_array_size, slice_size
from speech_datamodule.storage.connections import MOST_ANSWERS_KEPT, Connections
from speech_datamodule.storage.credentials import Access, server_of, texts_in, whose_credentials
from speech_datamodule.storage.opening_ahead import fetched, note_wait
from speech_datamodule.storage.remote_cache import RemoteCache, Shard
from speech_datamodule.storage.remote_parts import FIRST_BYTES, KeptBlob, RangedBlob, Retried
from speech_datamodule.storage.responses import Response, has_responses
from speech_datamodule.storage.streams import Replaced, Send, Stream, read_range, replaced
from speech_datamodule.storage.throttling import Busy, response_in
from speech_datamodule.storage.versions import cut_short, stated_size, version_of
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.limits import MAX_ARRAY_BYTES
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import is_http, is_url

_PAST_THE_END = 416


class _Seen(NamedTuple):
    """What the storage last said of a file. The size is None if it gave none."""

    version: str
    size: int | None


class RangesIgnored(RowError):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remote(Options):
    """Sets how files are read by URL.

    See docs/scale.md for the protocols and their limits. None of these options is saved in a checkpoint, so give them
    to `from_checkpoint` again.

    Args:
        storage_options: Keyword arguments for fsspec's file system, such as credentials or an endpoint. In a config,
            write `+data.remote.storage_options.endpoint_url=...`. With several protocols, key the options by protocol,
            as in `+data.remote.storage_options.s3.endpoint_url=...`. They are never logged.
        credentials_for: The servers that get the headers, cookies, token or login in `storage_options`, as in
            `["https://audio.example.org"]`. If empty, they go to the server that the other settings name. It is an
            error if those name several, or none.
        concurrency: How many requests for rows each worker has under way, each on a connection of its own. Remote data
            gets at least 4 workers, unless you set `data.loader.num_workers`.
        cache_gigabytes: Keeps up to this much fetched data under `data.cache_dir`. If all of a source's shards or
            archives fit, a node fetches each one whole, once. Other rows are kept one by one in the space that is
            left, and the least recently used are dropped. A changed file is fetched again. None keeps nothing.
        max_wait_seconds: How long a request waits in all for a server that throttles it. After that the run stops,
            even with `on_error="skip"`.

    Example:
        remote = Remote(storage_options={"anon": True}, cache_gigabytes=50)
        data = AudioDataModule(root="s3://bucket/corpus", train="shards/*.tar", remote=remote)
    """

    key = "data.remote"

    storage_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    credentials_for: Sequence[str] = ()
    concurrency: int = 32
    cache_gigabytes: float | None = None
    max_wait_seconds: float = 600.0

    def __post_init__(self) -> None:
        _require_mapping(f"{self.key}.storage_options", self.storage_options)
        super().__post_init__()

    def check(self) -> None:
        self.require_positive("concurrency", "cache_gigabytes")
        self.require_not_negative("max_wait_seconds")
        self.require("credentials_for", all(map(is_url, self.credentials_for)), "URLs, as in [https://example.org]")
        object.__setattr__(self, "credentials_for", tuple(map(server_of, self.credentials_for)))


def remote_of(arguments: Mapping[str, Any]) -> Remote:
    """Returns `arguments["remote"]`, with its credentials tied to the server that the other arguments name."""
    given = arguments.get("remote")
    if not isinstance(given, Remote | None):
        _require_mapping(Remote.key, given)
    remote = Remote.of(given)
    others = [value for name, value in arguments.items() if name != "remote"]
    named = {server_of(text) for text in texts_in(others) if is_url(text)} - {"file://"}
    access = Access(remote.storage_options, remote.credentials_for)
    servers = sorted(filter(access.is_untied, named))
    if len({id(access.options_of(server)) for server in servers}) < len(servers):
        raise whose_credentials(f"The settings name the servers {name_some(servers)}", servers[0])
    return dataclasses.replace(remote, credentials_for=[*remote.credentials_for, *servers])


def _require_mapping(key: str, value: Any) -> None:
    """The usual error would show the value."""
    if not isinstance(value, Mapping):
        raise SettingsError(f"{key} is a {type(value).__name__}. Give a mapping of its options.")


class RemoteFiles(Connections):
    def __init__(self, options: Remote, cache_folder: Path) -> None:
        access = Access(options.storage_options, options.credentials_for)
        super().__init__(access, options.concurrency, options.max_wait_seconds)
        self.options = options
        self.cache_folder = cache_folder
        self._cache = RemoteCache(cache_folder, int((options.cache_gigabytes or 0) * 1e9))
        self._shards: dict[str, Shard] = {}
        self._absent: set[str] = set()
        self._versions: dict[str, set[str]] = {}
        self._seen: dict[str, _Seen] = {}
        # Stands in for a version that the storage does not give, so that such a file is kept for one start only.
        self._start = uuid.uuid4().hex

    def afresh(self) -> "RemoteFiles":
        """Returns a copy with the same credentials and connections, which uses no cached listing, size or row."""
        fresh = RemoteFiles(dataclasses.replace(self.options, cache_gigabytes=None), self.cache_folder)
        fresh.use_afresh(self)
        fresh._versions = self._versions
        fresh._shards = self._shards
        fresh._cache = self._cache
        return fresh

    def note_version(self, url: str, version: str) -> None:
        """Records the version of a file or a whole folder, so that cached content of another version is not used."""
        self._versions.setdefault(url, set()).add(version)

    def note_shards(self, shards: Sequence[tuple[str, str, int]]) -> None:
        """Records the URL, version and size of all of a source's shards. If they fit the cache, each is kept whole."""
        noted = [Shard(*shard) for shard in shards]
        self._shards.update({shard.url: shard for shard in noted})
        self._cache.keep(noted)

    def forget_shards(self, urls: Sequence[str]) -> None:
        """For shards in which no row is read, since all that is needed of them is in the cache."""
        for url in urls:
            self._shards.pop(url, None)
        self._cache.drop(urls)

    def advice(self) -> str | None:
        """Returns what to do if the rows of some shards would meet the Hub's limit."""
        if not any(url.startswith("hf://") and not self._cache.keeps(url) for url in self._shards):
            return None
        gigabytes = math.ceil(sum(shard.size for shard in self._shards.values()) / 1e9)
        return (
            "Each row of a shard costs a request, and the Hub allows only a few thousand in five minutes. To fetch "
            f"each shard once, set data.remote.cache_gigabytes to {gigabytes} or more."
        )

    def is_shard(self, url: str) -> bool:
        return url in self._shards

    def note_absent(self, urls: Sequence[str]) -> None:
        """Records where a kept archive was looked for in vain, or each of its rows would ask there first."""
        self._absent.update(urls)

    def _noted_versions(self, url: str) -> list[str]:
        if url in self._shards:
            return [self._shards[url].version]
        found: list[str] = []
        while self._versions and url:
            found += sorted(self._versions.get(url, ()))
            url = url.rpartition("/")[0]
        return found

    def blob(self, url: str, offset: int, size: int | None, *, partly: bool, retried: Retried) -> Blob:
        """Uses one request, unless only a part is wanted or the end is unknown, as it is for a Kaldi matrix."""
        if url in self._absent:
            raise FileNotFoundError(errno.ENOENT, "there is no such file")
        copy = self.kept_copy(url)
        if copy:
            # The cache may have been deleted since.
            with contextlib.suppress(FileNotFoundError):
                return KeptBlob(copy, offset, size, [url, offset, *self._noted_versions(url)])
        if partly or (offset and size is None):
            try:
                return self._ranged_blob(url, offset, size, retried)
            except RangesIgnored:
                if offset:
                    raise
        require_array_size(size or 0)
        return MemoryBlob(self.read(url, offset, size))

    def _ranged_blob(self, url: str, offset: int, size: int | None, retried: Retried) -> Blob:
        def fetch(start: int, count: int) -> bytes:
            return self.read(url, offset + start, count)

        if size is None:
            # The first response gives the size too.
            head = self._read_up_to(url, offset, FIRST_BYTES)
            size = slice_size(self.size(url), offset, None)
        else:
            head = fetch(0, min(size, FIRST_BYTES))
        return RangedBlob(head, size, fetch, retried, [url, offset, *self._noted_versions(url)])

    def has_copy(self, urls: Iterable[str]) -> bool:
        """Whether the node has the first of these that may exist."""
        return self._cache.has_shard(next((url for url in urls if url not in self._absent), ""))

    def kept_copy(self, url: str) -> Path | None:
        """Returns the node's copy of a shard that is kept whole. The first process to ask for it fetches it."""

        def fetch(write: Callable[[bytes], object]) -> None:
            note_wait(self.options.concurrency)
            shard = self._shards[url]
            try:
                with self.stream(url, shard.size) as stream:
                    for block in iter(stream.next_block, b""):
                        write(block)
            except OSError:
                # A change would explain it, and makes no row bad.
                self.require_version(url, shard.version)
                raise
            self.require_version(url, shard.version, stream)

        return self._cache.shard(url, fetch)

    def stream(self, url: str, size: int = 0, *, keeps_gzip: bool = False, send: Send = responses.get) -> Stream:
        return Stream(url, functools.partial(self.ask, url), size, keeps_gzip=keeps_gzip, send=send)

    def require_version(self, url: str, version: str, stream: Stream | None = None) -> None:
        """Raises if what was just read is not of that version. It asks only if the stream cannot tell."""
        if stream and stream.shows(version):
            return
        now = version_of(self.ask(url, web.file_details if is_http(url) else _fresh_info))
        # Azure quotes an ETag, but not in a listing.
        if now and now.replace('"', "") != version.replace('"', ""):
            raise replaced()

    def size(self, url: str) -> int:
        if url in self._shards and self._shards[url].size:
            return self._shards[url].size
        size = self._look_at(url).size
        if size is None:
            raise RangesIgnored("the server does not report its size. Serve it with no Content-Encoding")
        return size

    def read(self, url: str, offset: int, size: int | None) -> bytes:
        """With no size, it reads the whole file."""
        content = self._read_up_to(url, offset, size) if size != 0 else b""
        if size is not None and len(content) < size:
            slice_size(self.size(url), offset, size)
        return content

    def request_ahead(self, url: str, offset: int, size: int | None) -> Future[Response] | None:
        """Starts the request that `read` will need, if it needs one and the client can. Only `read` raises."""
        if self._cache.keeps(url) or url in self._absent or not has_responses(url):
            return None
        if size is not None and not 0 < size <= MAX_ARRAY_BYTES:
            return None
        if self.options.cache_gigabytes and self._cache.has_row(_row_name(url, offset, size)):
            return None
        with contextlib.suppress(OSError, DataError, Busy), self.request(url) as (file_system, path):
            return responses.start(file_system, path, _range(offset, size), _most(size), self.turns(file_system))
        return None

    def _read_up_to(self, url: str, offset: int, size: int | None) -> bytes:
        """Gives less than `size` only where the file ends."""
        fetch = self._through_cache if self.options.cache_gigabytes else self._fetch
        return fetched((url, offset, size), functools.partial(fetch, url, offset, size))

    def _through_cache(self, url: str, offset: int, size: int | None, request: Future[Response] | None) -> bytes:
        def version() -> str:
            return " ".join(self._noted_versions(url)) or self._look_at(url).version

        name = _row_name(url, offset, size)
        kept = None if request else self._cache.row(name)
        if kept and kept[0] == version():
            return kept[1]
        # Only a response says which version it is of. Otherwise that must be known beforehand.
        before = None if has_responses(url) else version()
        content = self._fetch(url, offset, size, request)
        stated = self._look_at(url).size if size is None else None
        if stated not in (None, len(content)):
            # The file may have been replaced, so a retry asks again.
            self._seen.pop(url, None)
            raise cut_short(len(content), stated or 0)
        self._cache.keep_row(name, before or version(), content)
        return content

    def _look_at(self, url: str) -> _Seen:
        """Asks the storage, unless a response has already told us."""
        seen = self._seen.get(url)
        if seen:
            return seen
        if has_responses(url):
            response = self._fetch_range(url, 0, 1, None)[1]
            if not response:
                return self._note(url, None, 0)
            return self._note(url, response.version, response.file_size or None)
        note_wait(self.options.concurrency)
        # With a listing of the folder, fsspec would search that for each file.
        details = self.ask(url, _fresh_info)
        return self._note(url, version_of(details), stated_size(details) or (0 if details.get("size") == 0 else None))

    def _note(self, url: str, version: str | None, size: int | None) -> _Seen:
        if len(self._seen) >= MOST_ANSWERS_KEPT:
            self._seen.clear()
        seen = _Seen(version or self._start, size)
        self._seen[url] = seen
        return seen

    def _fetch(self, url: str, offset: int, size: int | None, request: Future[Response] | None) -> bytes:
        response = request.result() if request and not request.exception() else None
        if response and response.content is not None:
            content = response.content
        elif not has_responses(url):
            note_wait(self.options.concurrency)
            content = self.ask(url, functools.partial(_cat, url, offset, size))
        elif size is None:
            content, response = self._fetch_whole(url, request)
        else:
            content, response = self._fetch_range(url, offset, size, request)
        if response and response.file_size:
            self._note(url, response.version, response.file_size)
        elif response:
            self._seen.pop(url, None)
        if size is None:
            return content
        if len(content) > size or (offset and response and response.status != 206):
            raise RangesIgnored("the server ignores ranges. Use one that honours them, or copy the file here")
        if len(content) < size and offset + len(content) < self.size(url):
            raise OSError(errno.EIO, "the response was cut short")
        return content

    def _fetch_whole(self, url: str, request: Future[Response] | None) -> tuple[bytes, Response | None]:
        try:
            with self.stream(url, send=self._sender(None, request)) as stream:
                return b"".join(iter(stream.next_block, b"")), stream.origin
        except Replaced:
            # A retry reads the new version.
            raise OSError(errno.EIO, "it changed while it was being read") from None

    def _fetch_range(
        self, url: str, offset: int, size: int, request: Future[Response] | None
    ) -> tuple[bytes, Response | None]:
        """It stops once it has more than `size`. There is no response if the file ends before `offset`."""
        send = self._sender(size, request)

        def receive(file_system: Any, path: str) -> tuple[bytes, Response | None]:
            try:
                response = send(file_system, path, _range(offset, size))
            except Exception as error:
                if response_in(error.__cause__ or error)[0] != _PAST_THE_END:
                    raise
                return b"", None
            blocks = []
            received = 0
            with contextlib.closing(response):
                while received <= size and (block := response.read()):
                    blocks.append(block)
                    received += len(block)
            return b"".join(blocks), response

        return self.ask(url, receive)

    def _sender(self, size: int | None, request: Future[Response] | None) -> Send:
        """The first try is the request that was started ahead, so its failure is treated like any other."""
        waiting = [request] if request else []

        def send(file_system: Any, path: str, headers: Mapping[str, str]) -> Response:
            if waiting:
                return waiting.pop().result()
            note_wait(self.options.concurrency)
            started = responses.start(file_system, path, headers, _most(size), self.turns(file_system))
            return started.result() if started else responses.get(file_system, path, headers)

        return send


def _range(offset: int, size: int | None) -> dict[str, str]:
    if size is None:
        return {}
    return {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}


def _most(size: int | None) -> int:
    """One byte too many shows that a server ignores ranges."""
    return MAX_ARRAY_BYTES if size is None else size + 1


def _row_name(url: str, offset: int, size: int | None) -> str:
    return digest([url, offset, size])


def _cat(url: str, offset: int, size: int | None, file_system: Any, path: str) -> bytes:
    if size is None:
        return file_system.cat_file(path)
    return read_range(file_system, path, url, offset, offset + size)


def file_info(file_system: Any, path: str) -> dict[str, Any]:
    # Not with refresh=True, which makes the Hub's file system leave out the blob_id.
    return file_system.info(path)


def _fresh_info(file_system: Any, path: str) -> dict[str, Any]:
    file_system.invalidate_cache(file_system._strip_protocol(path))
    return file_info(file_system, path)
