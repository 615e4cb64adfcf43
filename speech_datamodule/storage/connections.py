"""Gives each URL its file system and its credentials, and turns a client's failures into plain errors."""

import asyncio
import contextlib
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from speech_datamodule.storage import web
from speech_datamodule.storage.clients import ONE_CONNECTION, make_client, named_by
from speech_datamodule.storage.credentials import Access, server_of, whose_credentials
from speech_datamodule.storage.remote_errors import plain_error, route_to, without_escaped_query
from speech_datamodule.storage.throttling import Busy, busy_in, patiently
from speech_datamodule.util.errors import ChangedError, RowError, SettingsError
from speech_datamodule.util.urls import as_sent, child_url, is_http, may_be_relative_url, without_secrets

Result = TypeVar("Result")

MOST_ANSWERS_KEPT = 100_000
# How S3, Azure and Google name one version of one file.
_VERSION_IN_QUERY = re.compile(r"(^|&)(versionId|versionid|generation)=")
# What follows a ? that was meant as a wildcard: no `key=`, and either nothing, another wildcard or a file's suffix.
_REST_OF_PATTERN = re.compile(r"(?:|[^=?]*\*[^=?]*|[^=?]*\.\w{1,8})(?:\?.*)?")


class Connections:
    def __init__(self, access: Access, concurrency: int, max_wait_seconds: float) -> None:
        self._access = access
        self._concurrency = concurrency
        self._max_wait_seconds = max_wait_seconds
        self._secrets: dict[str, tuple[str, str]] = {}
        self._are_names: dict[tuple[str, ...], bool] = {}
        self._named: dict[tuple[str, str], dict[str, Any]] = {}
        self._file_systems: dict[tuple[int, str], Any] = {}
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self._turns: dict[Any, asyncio.Semaphore] = {}
        # The file systems whose listings have been dropped. None if fsspec's cached listings are acceptable.
        self._refreshed: set[tuple[int, str]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file_systems": {}, "_locks": {}, "_turns": {}}

    def use_afresh(self, other: "Connections") -> None:
        """Shares the other's credentials and connections, but none of the listings that fsspec has cached."""
        self._secrets = other._secrets
        self._file_systems = other._file_systems
        self._locks = other._locks
        self._turns = other._turns
        self._refreshed = set()

    def turns(self, file_system: Any) -> asyncio.Semaphore:
        """Limits the requests for rows that this process has under way."""
        loop = getattr(file_system, "loop", None)
        if loop not in self._turns:
            self._turns.setdefault(loop, asyncio.Semaphore(self._concurrency))
        return self._turns[loop]

    def below(
        self, folder: str, name: str, others: Sequence[str] = (), exists: Callable[[str], bool] | None = None
    ) -> str:
        """Returns a relative path's URL. A path like `a%20b.wav` may be literal or escaped, so the server is asked.

        `others` are the further folders in which the path is looked for. It has one meaning in all of them.
        """
        if is_http(folder) and may_be_relative_url(name):
            folders = sorted({folder, *filter(is_http, others)})
            if (is_name := self._are_names.get(key := (name, *folders))) is None:
                if len(self._are_names) >= MOST_ANSWERS_KEPT:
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

        return patiently(once, url, self._max_wait_seconds)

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
                named = self._named_by(protocol, user + host, query or "".join(path.partition("?")[1:]))
                yield self._file_system(url, named), f"{protocol}://{user}{rest}{query}"
        except (SettingsError, ChangedError, RowError):
            raise
        except Exception as error:
            server = server_of(url)
            busy = busy_in(error)
            if busy:
                raise Busy(f"{busy}{route_to(server)}", busy.seconds) from None
            raise plain_error(error, self._access, server) from None

    def _named_by(self, protocol: str, host: str, query: str) -> dict[str, Any]:
        """Remembers the answer for a host, since this is asked for every row."""
        if query:
            return named_by(protocol, host, query)
        if (protocol, host) not in self._named:
            self._named[protocol, host] = named_by(protocol, host, "")
        return self._named[protocol, host]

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
                    self._file_systems[key] = make_client(protocol, named, given)
        if self._refreshed is not None and key not in self._refreshed:
            # fsspec keeps listings for as long as the process lives, and answers from them about single files too.
            with self._locks.setdefault((key[0], ""), threading.Lock()):
                if key not in self._refreshed:
                    self._file_systems[key].invalidate_cache()
                    self._refreshed.add(key)
        return self._file_systems[key]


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
