"""Asks remote storage whether a file exists, what its version is and what a folder holds, and reads whole files."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from speech_datamodule.storage import web
from speech_datamodule.storage.credentials import server_of
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RangesIgnored, RemoteFiles, file_info
from speech_datamodule.storage.responses import has_responses
from speech_datamodule.storage.scratch import remove_abandoned, scratch_folder, writing_in
from speech_datamodule.storage.streams import BlockFile, Stream
from speech_datamodule.storage.versions import cut_short, stated_size, version_of
from speech_datamodule.util.errors import DeniedError, ManifestError, RowError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.urls import child_url, is_http

Details = dict[str, Any]
Result = TypeVar("Result")

# These list a whole tree in a few requests, and have no links.
OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "abfs://", "abfss://", "az://", "hf://")
# An index page does not distinguish links from folders, so only the depth can reveal a loop.
_MOST_DEPTH = 24


class Listings:
    """Each answer is remembered, so make a new one to see changes."""

    def __init__(self, files: RemoteFiles, retries: int) -> None:
        self.files = files.afresh()
        self.locator = Locator(["."], retries=retries, remote=self.files)
        self._details: dict[str, Details | None] = {}
        self._entries: dict[str, dict[str, Details] | None] = {}
        self._honours_ranges: dict[str, bool] = {}
        remove_abandoned(files.cache_folder)

    def each(self, work: Callable[[str], Result], urls: Iterable[str]) -> list[Result]:
        return list(map_in_order(work, urls, self.files.options.concurrency))

    def ask(self, url: str, question: Callable[[Any, str], Result]) -> Result | None:
        """`question` is given the file system and the path, and is retried. Returns None if there is no such file."""

        def attempt() -> Result | None:
            with contextlib.suppress(FileNotFoundError):
                return self.files.ask(url, question)
            return None

        return self.locator.retrying(url, attempt)

    def details(self, url: str) -> Details | None:
        if url not in self._details:
            self._details[url] = self.ask(url, web.file_details if is_http(url) else file_info)
        return self._details[url]

    def is_file(self, url: str) -> bool:
        return (details := self.details(url)) is not None and not is_folder(details)

    def denies_what_it_lacks(self, folder: str) -> bool:
        """Whether a file that surely does not exist is denied too. If not, a denial shows that a file exists."""
        try:
            self.details(f"{folder}/speech-datamodule-has-no-such-file")
        except DeniedError:
            return True
        return False

    def version(self, url: str) -> str | None:
        """Returns None if the storage cannot show that the file is unchanged."""
        return version_of(self.details(url) or {})

    def honours_ranges(self, url: str) -> bool:
        """Not every web server that does says so, so one that is silent is tried once."""
        if not is_http(url) or (self.details(url) or {}).get("Accept-Ranges") == "bytes":
            return True
        server = server_of(url)
        if server not in self._honours_ranges:
            try:
                self._honours_ranges[server] = bool(self.locator.retrying(url, lambda: self.files.read(url, 1, 1)))
            except RangesIgnored:
                self._honours_ranges[server] = False
        return self._honours_ranges[server]

    def forget(self, url: str) -> None:
        """Has a file's details asked for again."""
        self._details.pop(url, None)
        if not is_http(url):
            self.ask(url, lambda file_system, path: file_system.invalidate_cache(file_system._strip_protocol(path)))

    @contextlib.contextmanager
    def streamed(self, url: str) -> Iterator[BinaryIO]:
        """Yields a file to read from its start, with no seeking.

        If what was read is not of the version that `version` gave, leaving the block raises `Replaced`.
        """
        with contextlib.ExitStack() as stack:
            copy = self._kept_copy(url)
            file: BinaryIO | None = None
            if copy:
                with contextlib.suppress(FileNotFoundError):
                    file = stack.enter_context(copy.open("rb"))
            if not file:
                file = io.BufferedReader(BlockFile(stack.enter_context(self._blocks(url))))
            yield file

    @contextlib.contextmanager
    def whole(self, url: str) -> Iterator[Path]:
        """Yields a local copy, which must not be changed. FileNotFoundError means that the cache was deleted."""
        copy = self._kept_copy(url)
        if copy:
            yield copy
            return
        with scratch_folder(self.files.cache_folder) as folder:
            self.download(url, folder / "whole")
            yield folder / "whole"

    def download(self, url: str, target: Path, *, keeps_gzip: bool = False) -> None:
        """With `keeps_gzip`, a gzip Content-Encoding is not undone, and it is for the caller to check the size."""
        if has_responses(url):
            with self._blocks(url, keeps_gzip) as next_block, writing_in(target.parent), target.open("wb") as file:
                file.writelines(iter(next_block, b""))
            return
        stated = 0 if keeps_gzip else stated_size(self.details(url) or {})

        def get(file_system: Any, path: str) -> None:
            file_system.get_file(path, str(target))
            if stated not in (0, target.stat().st_size):
                raise cut_short(target.stat().st_size, stated)

        with self._unchanged(url):
            self.locator.retrying(url, lambda: self.files.ask(url, get))

    def _kept_copy(self, url: str) -> Path | None:
        return self.locator.retrying(url, lambda: self.files.kept_copy(url))

    @contextlib.contextmanager
    def _blocks(self, url: str, keeps_gzip: bool = False) -> Iterator[Callable[[], bytes]]:
        details = self._details.get(url) if has_responses(url) else self.details(url)
        size = 0 if keeps_gzip else stated_size(details or {})
        stream = self.files.stream(url, size, keeps_gzip=keeps_gzip)
        with self._unchanged(url, stream), stream:
            yield functools.partial(self.locator.retrying, url, stream.next_block)

    @contextlib.contextmanager
    def _unchanged(self, url: str, stream: Stream | None = None) -> Iterator[None]:
        """Checks the file against the version that it was seen to have, if any. A change may also explain a failure."""
        version = version_of(self._details.get(url) or {})

        def check() -> None:
            if version:
                self.locator.retrying(url, lambda: self.files.require_version(url, version, stream))

        try:
            yield
        except (RowError, ManifestError):
            with contextlib.suppress(RowError):
                check()
            raise
        check()

    def entries(self, folder: str) -> dict[str, Details] | None:
        """Returns a folder's visible entries by name, or None if it does not exist or cannot be listed."""
        if (folder := folder.rstrip("/")) not in self._entries:
            self._entries[folder] = None
            with contextlib.suppress(DeniedError):
                found = self.ask(f"{folder}/", web.index_entries) if is_http(folder) else self.ask(folder, _list)
                self._entries[folder] = self._noted(folder, found) if found else None
        return self._entries[folder]

    def entries_below(self, folder: str, subfolders: Iterable[str]) -> dict[str, Details]:
        """Returns the entries of subfolders that a listing showed, by their path below `folder`."""

        def listed(below: str) -> dict[str, Details]:
            url = child_url(folder, below).rstrip("/")
            # Skipping a folder to which access is denied would silently lose its rows.
            found = self.ask(f"{url}/", _index_page) if is_http(url) else self.ask(url, _list)
            return {f"{below}/{name}": details for name, details in self._noted(url, found or {}).items()}

        return {path: details for found in self.each(listed, subfolders) for path, details in found.items()}

    def files_below(self, folder: str) -> list[str]:
        """Returns the paths of the files at every depth."""
        if folder.startswith(OBJECT_STORES):
            return list(self._noted(folder, self.ask(folder.rstrip("/"), _tree) or {}))
        files, level = [], self.entries(folder) or {}
        while level:
            files += [path for path, details in level.items() if not is_folder(details)]
            subfolders = [path for path, details in level.items() if is_folder(details)]
            if link := next((path for path in subfolders if level[path].get("islink")), None):
                raise RowError(
                    f"{child_url(folder, link)} is a link to a folder, which could lead in a circle. "
                    "Name it as a source of its own, or use a pattern with * in place of **."
                )
            if subfolders and subfolders[0].count("/") >= _MOST_DEPTH:
                raise RowError(
                    f"{folder} is over {_MOST_DEPTH} folders deep, so a link there seems to lead in a circle. "
                    "Remove it, or use a pattern with * in place of **."
                )
            level = self.entries_below(folder, subfolders)
        return files

    def _noted(self, folder: str, found: dict[str, Details]) -> dict[str, Details]:
        """Leaves out hidden files. The details are remembered, which saves a request for each file's version."""
        shown = {path: details for path, details in found.items() if "/." not in f"/{path}"}
        if not is_http(folder):
            self._details |= {child_url(folder, path): details for path, details in shown.items()}
        return shown


def is_folder(details: Details) -> bool:
    return details["type"] == "directory"


def _index_page(file_system: Any, url: str) -> dict[str, Details]:
    return web.index_entries(file_system, url, must_exist=True)


def _list(file_system: Any, path: str) -> dict[str, Details]:
    try:
        found = _by_path_below(file_system, path, file_system.ls(path, detail=True))
    except NotImplementedError:
        return {}
    for name, details in found.items():
        # A link's own size and time say nothing of the file that it leads to.
        if details["type"] == "link" or details.get("islink"):
            with contextlib.suppress(FileNotFoundError):
                found[name] = file_system.info(details["name"]) | {"islink": True}
    return found


def _tree(file_system: Any, path: str) -> dict[str, Details]:
    return _by_path_below(file_system, path, file_system.find(path, detail=True).values())


def _by_path_below(file_system: Any, path: str, listed: Iterable[Details]) -> dict[str, Details]:
    """Leaves out the path itself, and the empty objects that some tools make to stand for folders."""
    start = f"{file_system._strip_protocol(path).strip('/')}/".lstrip("/")
    named = ((details["name"].lstrip("/"), details) for details in listed if details)
    return {
        name[len(start) :].rstrip("/"): details
        for name, details in named
        if name.startswith(start) and name != start and (is_folder(details) or not name.endswith("/"))
    }
