"""Answers the look-up of a split for a URL. It lists a folder only if it must, since many servers do not allow that."""

import fnmatch
import functools
import glob
import posixpath
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

import xxhash

from speech_datamodule.formats.places import Found, Place, Transcript, Tree
from speech_datamodule.formats.readers.kaldi_folder import is_scp
from speech_datamodule.formats.splits import SUFFIXES, expand_braces
from speech_datamodule.storage.listing import Listings, is_folder
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import child_url, is_http, name_in


class RemotePlace:
    path = None

    def __init__(self, listings: Listings, url: str) -> None:
        self._listings = listings
        self.where = url
        # A host or a bucket has no name in a folder.
        self.name = name_in(url) if url.count("/") > 2 else ""
        self._denial: DeniedError | None = None

    def at(self, where: str) -> Place:
        return RemotePlace(self._listings, where)

    def below(self, name: str) -> str:
        return child_url(self.where, name)

    @functools.cached_property
    def names(self) -> list[str]:
        entries = self._listings.entries(self.where) or {}
        return sorted(name for name, details in entries.items() if not is_folder(details))

    def has_file(self, name: str) -> bool:
        return name in self.names

    def has_folder(self, name: str) -> bool:
        return name in (self._listings.entries(self.where) or {}) and not self.has_file(name)

    def first_present(self, candidates: Sequence[str]) -> Found | None:
        url = self.where
        if "*" in url:
            return None
        # These are asked for when they are read.
        if not _has_wildcard(url) and (url.endswith(".tar") or is_named_as_sound(url)):
            return Found(self, expand_braces(url) if url.endswith(".tar") else [url])
        if url.endswith((*SUFFIXES, ".tar")) or is_scp(url) or is_named_as_sound(url):
            candidates = [url]
        elif not self.name:
            # Adding a suffix to the name of a host or a bucket would name a different one.
            as_files = [url + suffix for suffix in ("", *SUFFIXES)]
            candidates = [one for one in candidates if one not in as_files]
        for candidate in candidates:
            try:
                if found := self._present(candidate):
                    return found
            except DeniedError as error:
                if candidate != url and not self._listings.denies_what_it_lacks(posixpath.dirname(candidate)):
                    raise
                # A web server denies a folder that has no index page.
                if candidate != url or len(candidates) == 1:
                    self._denial = self._denial or error
        return Found(self.at(url.rstrip("/"))) if self._listings.entries(url) else None

    def _present(self, url: str) -> Found | None:
        files = expand_braces(url)
        details = self._listings.details(files[0])
        if details is None:
            return None
        # Asked for a folder, a web server gives its index page.
        may_be_folder = is_folder(details) or details.get("is_page")
        # Spark and Dask write a folder of shards under the name of one file.
        if may_be_folder and url.endswith(".parquet") and self._listings.entries(url):
            return Found(self.at(url))
        is_named_as_manifest = files[0].endswith(SUFFIXES) or is_scp(files[0])
        if is_folder(details) or (may_be_folder and not is_named_as_manifest):
            return None
        return Found(self.at(url), files)

    def is_pattern(self) -> bool:
        folder, parts = self._pattern
        if parts and not self._listings.entries(folder):
            raise self.not_found()
        return bool(parts)

    @functools.cached_property
    def _pattern(self) -> tuple[str, list[str]]:
        """The folder that a pattern starts from, and its parts below that. A plain URL has no parts."""
        folder = self.where.rstrip("/")
        parts: list[str] = []
        # A folder may have a ? or a [ in its own name.
        while _has_wildcard(folder) and ("*" in folder or not self._listings.entries(folder)):
            parts.insert(0, name_in(folder))
            folder = posixpath.dirname(folder)
        return folder, parts if any(map(glob.has_magic, parts)) else []

    def not_found(self) -> Exception:
        if self._denial:
            return self._denial
        url = self.where
        start, pattern = self._pattern
        folder = start if pattern else posixpath.dirname(url)
        entries = self._listings.entries(folder) if url.count("/") > 2 else None
        if entries is None or self.name in entries:
            return ManifestError(
                f"There is no manifest at {url}, and the folder is missing, empty or cannot be listed. Check the URL "
                "and the credentials. Without a listing, shards must be named, as in s-{000..009}.tar, and loose files "
                "need a manifest or a pack."
            )
        if pattern:
            return ManifestError(
                f"No file matches {url}. Check the URL. For shards, only its last part can be a pattern."
            )
        present = [name for name in self.at(folder).names if name.endswith(SUFFIXES)]
        hint = f" That folder has {name_some(present, most=12)}." if present else ""
        return ManifestError(f"There is no manifest at {url}.{hint} Check data.root and the split's name.")

    @functools.cached_property
    def tree(self) -> Tree:
        folder, pattern = self._pattern
        seen = _files_near(self._listings, folder, pattern or ["**"])
        files = [path for path in seen if not pattern or _fits(path.split("/"), pattern)]
        if pattern and not files:
            raise ManifestError(f"No file matches {self.where}. Check the URL. To search subfolders, use **/.")
        return Tree(self.at(folder), files, {child_url(folder, path) for path in seen}, is_whole_folder=not pattern)

    def versions(self, files: Sequence[str]) -> Sequence[object]:
        versions = self._listings.each(self._version, files)
        if self.tree.is_whole_folder and all(map(self._listings.version, files)):
            self._listings.files.note_version(self.tree.folder.where, digest([files, versions]))
        return versions

    def _version(self, url: str) -> str:
        if version := self._listings.version(url):
            return version
        # What is worked out from audio is checked whenever the row is read.
        if is_named_as_sound(url):
            return str((self._listings.details(url) or {}).get("size"))
        return xxhash.xxh3_64_hexdigest(self._content(url))

    def transcripts(self, files: Sequence[str], read: Callable[[str], Transcript]) -> Sequence[Transcript]:
        def read_copy(url: str) -> Transcript:
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, name_in(url))
                copy.write_bytes(self._content(url))
                text, problem = read(str(copy))
            return text, problem.replace(folder, posixpath.dirname(url))

        return self._listings.each(read_copy, files)

    def _content(self, url: str) -> bytes:
        return self._listings.locator.retrying(url, lambda: self._listings.files.read(url, 0, None))


def _has_wildcard(url: str) -> bool:
    path = url.split("/", 3)[3:] or [""]
    return glob.has_magic(unquote(path[0]) if is_http(url) else path[0])


def _files_near(listings: Listings, folder: str, pattern: Sequence[str]) -> list[str]:
    """Lists every file in the folders that the pattern can reach, including transcripts."""
    if pattern[0] == "**":
        return listings.files_below(folder)
    level = listings.entries(folder) or {}
    for depth in range(1, len(pattern)):
        reached = [path for path in level if is_folder(level[path]) and _fits(path.split("/"), pattern[:depth])]
        if pattern[depth] == "**":
            return [f"{path}/{file}" for path in reached for file in listings.files_below(child_url(folder, path))]
        level = listings.entries_below(folder, reached)
    return [path for path, details in level.items() if not is_folder(details)]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As in `glob`, `**` stands for any number of folders."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_fits(parts[start:], pattern[1:]) for start in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])
