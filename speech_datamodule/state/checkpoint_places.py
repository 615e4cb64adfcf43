"""Opens the files of a checkpoint, here or by URL. Of a remote one, only the bytes that are read are fetched."""

import contextlib
import fnmatch
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.storage.listing import Listings, is_folder
from speech_datamodule.storage.remote import Remote, RemoteFiles, remote_of
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import DeniedError
from speech_datamodule.util.urls import child_url

_RETRIES = 3


class LocalCheckpoint:
    """A name is a path inside the checkpoint's folder. The empty name is the checkpoint itself."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)

    def find(self, pattern: str) -> str | None:
        """Returns the first name that fits."""
        return min((str(file.relative_to(self._path)) for file in self._path.glob(pattern)), default=None)

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return (self._path / name).open("rb")

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        with self.open(name) as file:
            file.seek(offset)
            return file.read(-1 if size is None else size)


class RemoteCheckpoint:
    """It has the methods of `LocalCheckpoint`."""

    def __init__(self, url: str, remote: Remote | Mapping[str, Any] | None) -> None:
        files = RemoteFiles(remote_of({"checkpoint": url, "remote": remote}), Cache(None).folder)
        self._url = files.hide(url)
        self._listings = Listings(files, _RETRIES)
        self._locator = self._listings.locator

    def find(self, pattern: str) -> str | None:
        if self._is_file(self._url):
            return None
        if "*" not in pattern:
            return pattern if self._is_file(self._url_of(pattern)) else None
        folder, last = posixpath.split(pattern)
        names = fnmatch.filter(self._listings.entries(self._url_of(folder)) or {}, last)
        return posixpath.join(folder, min(names)) if names else None

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        url = self._url_of(name)
        with self._locator.retrying(url, lambda: self._locator.blob(url, partly=True)) as blob:
            yield blob.as_file()

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        url = self._url_of(name)
        return self._locator.retrying(url, lambda: self._listings.files.read(url, offset, size))

    def _url_of(self, name: str) -> str:
        return child_url(self._url, name) if name else self._url

    def _is_file(self, url: str) -> bool:
        """Many servers deny a folder, or a file that they lack. A denial that matters comes again at the reading."""
        with contextlib.suppress(DeniedError):
            details = self._listings.details(url)
            return bool(details and not is_folder(details) and not details.get("is_page"))
        return False
