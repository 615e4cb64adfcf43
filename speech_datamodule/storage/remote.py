"""Reads files by URL, through fsspec."""

import contextlib
import dataclasses
import errno
import functools
import os
import posixpath
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from speech_datamodule.config.options import Options
from speech_datamodule.storage import web
from speech_datamodule.storage.blob import Blob, MemoryBlob, require_array_size, slice_size
from speech_datamodule.storage.clients import ONE_CONNECTION, make_client, named_by
from speech_datamodule.storage.credentials import Access, server_of, texts_in, whose_credentials
from speech_datamodule.storage.remote_cache import RemoteCache, Shard
from speech_datamodule.storage.remote_errors import plain_error, route_to, without_escaped_query
from speech_datamodule.storage.remote_parts import KeptBlob, RangedBlob, Retried
from speech_datamodule.storage.responses import has_responses
from speech_datamodule.storage.streams import Replaced, Stream, read_range, replaced
from speech_datamodule.storage.throttling import Busy, busy_in, patiently
from speech_datamodule.storage.versions import cut_short, stated_size, version_of
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import as_sent, child_url, is_http, is_url, may_be_relative_url, without_secrets

Result = TypeVar("Result")

_MOST_ANSWERS_KEPT = 100_000
# How S3, Azure and Google name one version of one file.
_VERSION_IN_QUERY = re.compile(r"(^|&)(versionId|versionid|generation)=")
# What follows a ? that was meant as a wildcard: no `key=`, and either nothing, another wildcard or a file's suffix.
_REST_OF_PATTERN = re.compile(r"(?:|[^=?]*\*[^=?]*|[^=?]*\.\w{1,8})(?:\?.*)?")


class _RangesIgnored(RowError):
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
        concurrency: How many rows of a batch each worker fetches at once. Remote data gets at least 4 workers, unless
            you set `data.loader.num_workers`.
        cache_gigabytes: Keeps up to this much fetched data under `data.cache_dir`, dropping the least recently used.
            Each worker asks once for a file's version, unless the start already has, so a changed file is fetched
            again. None keeps nothing.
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


class RemoteFiles:
    def __init__(self, options: Remote, cache_folder: Path) -> None:
        self.options = options
        self.cache_folder = cache_folder
        self._cache = RemoteCache(cache_folder, int((options.cache_gigabytes or 0) * 1e9))
        self._shards: dict[str, Shard] = {}
        self._access = Access(options.storage_options, options.credentials_for)
        self._secrets: dict[str, tuple[str, str]] = {}
        self._file_systems: dict[tuple[int, str], Any] = {}
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self._sizes: dict[str, int] = {}
        self._are_names: dict[tuple[str, ...], bool] = {}
        self._versions: dict[str, set[str]] = {}
        self._details: dict[str, tuple[str, int]] = {}
        # Stands in for a version that the storage does not give, so that such a file is kept for one start only.
        self._start = uuid.uuid4().hex
        # The file systems whose listings have been dropped. None if fsspec's cached listings are acceptable.
        self._refreshed: set[tuple[int, str]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file_systems": {}, "_locks": {}}

    def afresh(self) -> "RemoteFiles":
        """Returns a copy with the same credentials and connections, which uses no cached listing, size or row."""
        fresh = RemoteFiles(dataclasses.replace(self.options, cache_gigabytes=None), self.cache_folder)
        fresh._secrets, fresh._file_systems = self._secrets, self._file_systems
        fresh._locks, fresh._versions, fresh._refreshed = self._locks, self._versions, set()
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

    def _noted_versions(self, url: str) -> list[str]:
        if url in self._shards:
            return [self._shards[url].version]
        found: list[str] = []
        while self._versions and url:
            found += sorted(self._versions.get(url, ()))
            url = url.rpartition("/")[0]
        return found

    def below(
        self, folder: str, name: str, others: Sequence[str] = (), exists: Callable[[str], bool] | None = None
    ) -> str:
        """Returns a relative path's URL. A path like `a%20b.wav` may be literal or escaped, so the server is asked.

        `others` are the further folders in which the path is looked for. It has one meaning in all of them.
        """
        if is_http(folder) and may_be_relative_url(name):
            folders = sorted({folder, *filter(is_http, others)})
            if (is_name := self._are_names.get(key := (name, *folders))) is None:
                if len(self._are_names) >= _MOST_ANSWERS_KEPT:
                    self._are_names.clear()
                is_name = self._are_names[key] = _is_name(name, folders, exists or self._has_file)
            if not is_name:
                return posixpath.join(folder, name)
        return child_url(folder, name)

    def _has_file(self, url: str) -> bool:
        return self.ask(url, web.has_file)

    def hide(self, url: str) -> str:
        """Returns the URL without its credentials. Requests to it, beside it or under it get them back."""
        parts, public = urlsplit(url), without_secrets(url)
        if public != url:
            if "?" in url and "?" not in public:
                _refuse_wildcard(public, parts.query)
            scope = public.rpartition("/")[0] if "." in parts.path.rpartition("/")[2] else public.rstrip("/")
            # A pattern's credentials apply to everything under the folder that it starts in.
            scope = re.sub(r"/[^/]*\*.*", "", scope)
            user = "".join(parts.netloc.rpartition("@")[:2]) if "@" not in urlsplit(public).netloc else ""
            secret = user, f"?{parts.query}" if parts.query and "?" not in public else ""
            # A signature is valid for one file only, so each URL also keeps its own, whatever its neighbours have.
            self._secrets[f"{scope}/"] = secret
            if not is_http(url) and _VERSION_IN_QUERY.search(parts.query):
                self._secrets[f"{scope}/"] = user, ""
            self._secrets[f"{public}/"] = secret
        return public

    def is_signed(self, url: str) -> bool:
        """Whether this very URL was given with a query, which may be valid for no other file."""
        return bool(self._secrets.get(f"{url}/", ("", ""))[1])

    def ask(self, url: str, question: Callable[[Any, str], Result]) -> Result:
        """`question` is given the file system and the path. It is asked again while the server throttles it."""

        def once() -> Result:
            with self.request(url) as (file_system, path):
                return question(file_system, path)

        return patiently(once, url, self.options.max_wait_seconds)

    @contextlib.contextmanager
    def request(self, url: str) -> Iterator[tuple[Any, str]]:
        """Yields the file system and the path. A failure becomes `Busy`, or an OSError that holds no credentials."""
        scope = url
        while scope and f"{scope}/" not in self._secrets:
            scope = scope.rpartition("/")[0]
        user, query = self._secrets.get(f"{scope}/", ("", ""))
        protocol, _, rest = url.partition("://")
        host, _, path = rest.partition("/")
        try:
            if protocol in ONE_CONNECTION:
                with self._connection(url, named_by(protocol, user + host, "")) as file_system:
                    yield file_system, f"/{path}"
            elif is_http(url):
                if self._access.is_untied(url):
                    raise whose_credentials(f"{url} is on a server that no setting names", server_of(url))
                yield self._file_system(url, {}), as_sent(f"{protocol}://{user}{rest}{'' if '?' in url else query}")
            else:
                named = named_by(protocol, user + host, query or "".join(path.partition("?")[1:]))
                yield self._file_system(url, named), f"{protocol}://{user}{rest}{query}"
        except (SettingsError, Replaced):
            raise
        except Exception as error:
            server = server_of(url)
            busy = busy_in(error)
            if busy:
                raise Busy(f"{busy}{route_to(server)}", busy.seconds) from None
            raise plain_error(error, self._access, server) from None

    @contextlib.contextmanager
    def _connection(self, url: str, named: Mapping[str, Any]) -> Iterator[Any]:
        key = _client_key(url, named)
        with self._locks.setdefault(key, threading.Lock()):
            try:
                yield self._file_system(url, named)
            except FileNotFoundError:
                raise
            except Exception:
                # The server may have closed it, so a retry logs in again.
                self._file_systems.pop(key, None)
                raise

    def _file_system(self, url: str, named: Mapping[str, Any]) -> Any:
        key = _client_key(url, named)
        if key not in self._file_systems:
            protocol = url.partition("://")[0]
            given = self._access.options_to_send(server_of(url))
            # Making a client is slow, so other threads wait for this one.
            with self._locks.setdefault((key[0], protocol), threading.Lock()):
                if key not in self._file_systems:
                    self._file_systems[key] = make_client(protocol, named, given, self.options.concurrency)
        if self._refreshed is not None and key not in self._refreshed:
            # fsspec keeps listings for as long as the process lives, and answers from them about single files too.
            with self._locks.setdefault((key[0], ""), threading.Lock()):
                if key not in self._refreshed:
                    self._file_systems[key].invalidate_cache()
                    self._refreshed.add(key)
        return self._file_systems[key]

    def blob(self, url: str, offset: int, size: int | None, *, partly: bool, retried: Retried) -> Blob:
        """Uses one request, unless only a part is wanted or the end is unknown, as it is for a Kaldi matrix."""
        copy = self.kept_copy(url)
        if copy:
            # The cache may have been deleted since.
            with contextlib.suppress(FileNotFoundError):
                return KeptBlob(copy, offset, size, [url, offset, *self._noted_versions(url)])
        if partly or (offset and size is None):
            try:
                return RangedBlob(
                    lambda start, count: self.read(url, offset + start, count),
                    slice_size(self.size(url), offset, None) if size is None else size,
                    retried,
                    [url, offset, *self._noted_versions(url)],
                )
            except _RangesIgnored:
                if offset:
                    raise
        require_array_size(size or 0)
        return MemoryBlob(self.read(url, offset, size))

    def kept_copy(self, url: str) -> Path | None:
        """Returns the node's copy of a shard that is kept whole. The first process to ask for it fetches it."""

        def fetch(write: Callable[[bytes], object]) -> None:
            shard = self._shards[url]
            with self.stream(url, shard.size) as stream:
                received = 0
                for block in iter(stream.next_block, b""):
                    received += len(block)
                    if received > shard.size:
                        raise replaced()
                    write(block)
            if received != shard.size:
                raise replaced()
            self.require_version(url, shard.version, stream)

        return self._cache.shard(url, fetch)

    def stream(self, url: str, size: int = 0, *, keeps_gzip: bool = False) -> Stream:
        return Stream(url, functools.partial(self.ask, url), size, keeps_gzip=keeps_gzip)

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
        if (size := self._sizes.get(url)) is None:
            if len(self._sizes) >= _MOST_ANSWERS_KEPT:
                self._sizes.clear()
            size = self.ask(url, web.file_size if is_http(url) else lambda file_system, path: file_system.size(path))
            if size is None:
                raise _RangesIgnored("the server does not report its size. Serve it with no Content-Encoding")
            size = self._sizes[url] = int(size)
        return size

    def read(self, url: str, offset: int, size: int | None) -> bytes:
        if not self.options.cache_gigabytes:
            return self._fetch(url, offset, size)
        name = digest([url, offset, size, self._noted_versions(url) or self._version_and_size(url)[0]])

        def fetch() -> bytes:
            content = self._fetch(url, offset, size)
            stated = size or self._version_and_size(url)[1]
            if stated not in (0, len(content)):
                # The file may have been replaced, so a retry asks again.
                self._details.pop(url, None)
                raise cut_short(len(content), stated)
            return content

        return self._cache.row(name, fetch)

    def _version_and_size(self, url: str) -> tuple[str, int]:
        known = self._details.get(url)
        if known is None:
            if len(self._details) >= _MOST_ANSWERS_KEPT:
                self._details.clear()
            details = self.ask(url, web.file_details if is_http(url) else file_info)
            known = version_of(details) or self._start, stated_size(details)
            self._details[url] = known
        return known

    def _fetch(self, url: str, offset: int, size: int | None) -> bytes:
        if size is None:
            return self._fetch_whole(url)
        content = self.ask(url, lambda file_system, path: read_range(file_system, path, url, offset, offset + size))
        if len(content) == size:
            return content
        if len(content) > size:
            raise _RangesIgnored("the server ignores ranges. Use one that honours them, or copy the file here")
        slice_size(self.size(url), offset, size)
        raise OSError(errno.EIO, "the response was cut short")

    def _fetch_whole(self, url: str) -> bytes:
        if not has_responses(url):
            return self.ask(url, lambda file_system, path: file_system.cat_file(path))
        try:
            with self.stream(url) as stream:
                return b"".join(iter(stream.next_block, b""))
        except Replaced:
            # A retry reads the new version.
            raise OSError(errno.EIO, "it changed while it was being read") from None


def file_info(file_system: Any, path: str) -> dict[str, Any]:
    # Not with refresh=True, which makes the Hub's file system leave out the blob_id.
    return file_system.info(path)


def _fresh_info(file_system: Any, path: str) -> dict[str, Any]:
    file_system.invalidate_cache(file_system._strip_protocol(path))
    return file_info(file_system, path)


def _client_key(url: str, named: Mapping[str, Any]) -> tuple[int, str]:
    return os.getpid(), f"{url.partition('://')[0]} {named}"


def _refuse_wildcard(public: str, query: str) -> None:
    """Read as a query, it would name another file or folder. It may still be a secret, so it is not shown."""
    if _REST_OF_PATTERN.fullmatch(query):
        escape = "write %3F in its place, or " if is_http(public) else ""
        raise SettingsError(
            f"The ? after {public} starts the URL's query, but seems to be meant as a wildcard. To match one "
            f"character, {escape}give the folder as data.root and the pattern as a relative path."
        )


def _is_name(name: str, folders: Sequence[str], exists: Callable[[str], bool]) -> bool:
    """Whether a file has exactly that name. It is an error if the name, read as a URL, finds a file too."""
    named = next(filter(exists, (child_url(folder, name) for folder in folders)), None)
    if named and (other := next(filter(exists, (posixpath.join(folder, name) for folder in folders)), None)):
        both = f"{without_escaped_query(named)} and {without_secrets(other)}"
        raise RowError(f"it could mean both {both}. Write the full URL of the one that you mean")
    return named is not None
