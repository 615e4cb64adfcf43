"""Asks remote storage whether a file exists, what its version is, and what a folder holds."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from speech_datamodule.storage import web
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RemoteFiles, file_info
from speech_datamodule.storage.versions import version_of
from speech_datamodule.util.errors import DeniedError, RowError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.urls import child_url, is_http

Details = dict[str, Any]
Result = TypeVar("Result")

# These list a whole tree in a few requests, and have no links.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "abfs://", "abfss://", "az://", "hf://")
# An index page does not distinguish links from folders, so only the depth can reveal a loop.
_MOST_DEPTH = 24


class Listings:
    """Each answer is remembered, so make a new one to see changes."""

    def __init__(self, files: RemoteFiles, retries: int) -> None:
        self.files = files.afresh()
        self.locator = Locator(["."], retries=retries, remote=self.files)
        self._details: dict[str, Details | None] = {}
        self._entries: dict[str, dict[str, Details] | None] = {}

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

    def has_changed(self, url: str) -> bool:
        """Asks for a file's version again."""
        before = self.version(url)
        if not is_http(url):
            self.ask(url, lambda file_system, path: file_system.invalidate_cache(file_system._strip_protocol(path)))
        del self._details[url]
        # Azure quotes an ETag, but not in a listing.
        return str(self.version(url)).replace('"', "") != str(before).replace('"', "")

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
        if folder.startswith(_OBJECT_STORES):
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
