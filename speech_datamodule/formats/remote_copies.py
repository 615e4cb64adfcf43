"""Copies of remote manifests in the cache. A file is downloaded again only if it may have changed."""

import contextlib
import functools
import gzip
import os
import posixpath
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from speech_datamodule.formats.readers.nemo import SHARDED
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.scratch import scratch_folder, writing_in
from speech_datamodule.storage.streams import Replaced
from speech_datamodule.storage.versions import cut_short, stated_size
from speech_datamodule.util.cache import Cache, digest, file_version, needing, write_whole
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import name_in

# Part of every copy's key. Raise it when older copies cannot be trusted.
_COPY_VERSION = 2
_DOWNLOADS_AT_ONCE = 8
_BLOCK_BYTES = 1 << 20
_GZIP_START = b"\x1f\x8b"


class Copies:
    def __init__(self, listings: Listings, cache: Cache) -> None:
        self._listings, self._cache = listings, cache
        self._fetched: dict[str, Path] = {}

    def mirror(self, urls: Sequence[str], subfolders: Sequence[str] = ()) -> Path:
        """Returns a local folder with links to those files of one remote folder that exist.

        Readers depend on a file's name and on its neighbours.
        """
        denied, folder = [], posixpath.dirname(urls[0])

        def exists(url: str) -> bool:
            try:
                return self._listings.is_file(url)
            except DeniedError:
                denied.append(name_in(url))
                return False

        urls = list(dict.fromkeys(urls))
        present = [url for url, is_there in zip(urls, self._listings.each(exists, urls), strict=True) if is_there]
        if denied:
            self._accept_as_absent(folder, ", ".join(sorted(denied)), present)
        fetched = map_in_order(self._copy, present, min(_DOWNLOADS_AT_ONCE, self._listings.files.options.concurrency))
        copies = dict(zip(map(name_in, present), fetched, strict=True))
        content = {name: copy.name for name, copy in copies.items()} | dict.fromkeys(subfolders, "")
        mirror = self._cache.folder / f"mirror-{digest(content)}"
        # NeMo's reader goes by the name of this folder too.
        mirror = mirror / SHARDED if name_in(folder) == SHARDED else mirror
        mirror.mkdir(parents=True, exist_ok=True)
        for name in subfolders:
            (mirror / name).mkdir(exist_ok=True)
        for name, copy in copies.items():
            with contextlib.suppress(FileExistsError):
                (mirror / name).symlink_to(os.path.relpath(copy, mirror))
        return mirror

    def _accept_as_absent(self, folder: str, names: str, present: Sequence[str]) -> None:
        """Some servers deny a file that they lack. Otherwise it may exist, and reading on would give other rows."""
        if not self._listings.denies_what_it_lacks(folder):
            raise ManifestError(f"Access to {names} in {folder} is denied. Get permission to read them.")
        if len(present) == 1 and self._listings.files.is_signed(present[0]):
            raise ManifestError(
                f"{present[0]} is read with {names}, if they exist, but its signature does not open them. Give a "
                "signature for the whole folder, or copy the files here and set data.audio_root."
            )
        log.warning("%s denies access to files that it lacks, so %s are taken to be absent.", folder, names)

    def _copy(self, url: str) -> Path:
        if url not in self._fetched or not self._fetched[url].exists():
            self._fetched[url] = self._fetch(url)
        return self._fetched[url]

    def _fetch(self, url: str) -> Path:
        with contextlib.suppress(Replaced):
            return self._fetch_as_it_is(url)
        self._listings.forget(url)
        return self._fetch_as_it_is(url)

    def _fetch_as_it_is(self, url: str) -> Path:
        version = self._listings.version(url)
        if version:
            return self._kept([_COPY_VERSION, url, version], functools.partial(self._download, url))
        # Nothing shows that the file is unchanged, so it is fetched to see.
        with scratch_folder(self._cache.folder) as folder, needing(folder), writing_in(self._cache.folder):
            fresh = folder / "entry"
            self._download(url, fresh)
            return self._kept([url, _content_hash(fresh)], fresh.replace)

    def _kept(self, key: list[Any], write: Callable[[Path], object]) -> Path:
        """The cache reads a whole entry to check it.

        This skips that for a copy that is untouched since the last check.
        """
        note = self._cache.folder / f"copy-{digest(key)}.checked"
        with contextlib.suppress(OSError, ValueError):
            name, version = note.read_text().split()
            if file_version(self._cache.folder / name) == version:
                return self._cache.folder / name
        copy = self._cache.file("copy", key, ".bytes", write)
        write_whole(note, f"{copy.name} {file_version(copy)}".encode())
        return copy

    def _download(self, url: str, target: Path) -> None:
        if not url.endswith(".gz"):
            self._listings.download(url, target)
            return
        stated = stated_size(self._listings.details(url) or {})
        self._listings.download(url, target, keeps_gzip=True)
        received = target.stat().st_size
        _make_gzip_once(target)
        if stated not in (0, received, target.stat().st_size):
            raise ManifestError(f"{url}: {cut_short(received, stated).strerror}. Check the storage, and start again.")


def _content_hash(path: Path) -> str:
    value = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value.update(block)
    return value.hexdigest()


def _make_gzip_once(path: Path) -> None:
    """Leaves exactly one layer of gzip. A server may have decompressed a .gz file, or compressed it again."""
    other = path.with_name("repacked")
    with path.open("rb") as file:
        is_packed = file.read(2) == _GZIP_START
        file.seek(0)
        if not is_packed:
            with gzip.GzipFile(other, "wb", compresslevel=1, mtime=0) as packed:
                shutil.copyfileobj(file, packed, _BLOCK_BYTES)
            other.replace(path)
            return
        # The manifest's reader reports a damaged file.
        with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(file) as inner:
            if inner.peek(2).startswith(_GZIP_START):
                with other.open("wb") as unpacked:
                    shutil.copyfileobj(inner, unpacked, _BLOCK_BYTES)
                other.replace(path)
