"""A folder to write in, on a disk or by URL. A file appears whole or not at all."""

import contextlib
import os
import posixpath
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from speech_datamodule.storage.listing import OBJECT_STORES, Listings
from speech_datamodule.storage.outputs import explained
from speech_datamodule.util.cache import atomic
from speech_datamodule.util.errors import DataError, RowError
from speech_datamodule.util.urls import child_url

Result = TypeVar("Result")


class OutputFolder(Protocol):
    where: str

    def sizes(self) -> dict[str, int]:
        """Returns the size of each entry, by name. A folder that does not exist has none."""

    def read(self, name: str, start: int = 0) -> bytes | None:
        """Returns the file's bytes from that place on, or None if there is no such file."""

    def write(self, name: str, content: bytes) -> None: ...

    def remove(self, name: str) -> None: ...

    def remove_all(self) -> None:
        """Removes the folder itself."""


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.where = str(path)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        with explained(self._path):
            for name in os.listdir(self._path) if self._path.exists() else ():
                # Another process may be renaming it.
                with contextlib.suppress(FileNotFoundError):
                    sizes[name] = (self._path / name).stat().st_size
        return sizes

    def read(self, name: str, start: int = 0) -> bytes | None:
        with explained(self._path), contextlib.suppress(FileNotFoundError), (self._path / name).open("rb") as file:
            file.seek(start)
            return file.read()
        return None

    def write(self, name: str, content: bytes) -> None:
        with explained(self._path / name):
            self._path.mkdir(parents=True, exist_ok=True)
            with atomic(self._path / name) as partial, partial.open("wb") as file:
                file.write(content)
                file.flush()
                # Or a machine that fails could keep the name and lose the bytes.
                os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        with explained(self._path / name):
            (self._path / name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)


class RemoteFolder:
    def __init__(self, url: str, listings: Listings) -> None:
        self.where = url.rstrip("/")
        self._listings = listings

    def sizes(self) -> dict[str, int]:
        def listed(file_system: Any, path: str) -> dict[str, int]:
            own = file_system._strip_protocol(path).strip("/")
            entries = {one["name"].strip("/"): one["size"] or 0 for one in file_system.ls(path, detail=True)}
            return {posixpath.basename(name): size for name, size in entries.items() if name != own}

        return self._ask("", listed) or {}

    def read(self, name: str, start: int = 0) -> bytes | None:
        return self._ask(name, lambda file_system, path: file_system.cat_file(path, start=start or None))

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda file_system, path: file_system.pipe_file(path, content))

    def upload(self, file: Path) -> None:
        self._put(file.name, lambda file_system, path: file_system.put_file(str(file), path))

    def download(self, file: Path) -> None:
        """Fetches the file of that name, if there is one."""
        if self._ask(file.name, lambda file_system, path: file_system.isfile(path)):
            self._ask(file.name, lambda file_system, path: file_system.get_file(path, str(file)))

    def remove(self, name: str) -> None:
        self._ask(name, lambda file_system, path: file_system.rm_file(path))

    def remove_all(self) -> None:
        self._listings.each(self.remove, self.sizes())
        if not self.where.startswith(OBJECT_STORES):
            self._ask("", lambda file_system, path: file_system.rmdir(path))

    def _put(self, name: str, send: Callable[[Any, str], object]) -> None:
        def put(file_system: Any, path: str) -> bool:
            if self.where.startswith(OBJECT_STORES):
                send(file_system, path)
                return True
            path = file_system._strip_protocol(path)
            partial = f"{posixpath.dirname(path)}/.{name}.{uuid.uuid4().hex[:8]}.partial"
            file_system.makedirs(posixpath.dirname(path), exist_ok=True)
            send(file_system, partial)
            file_system.mv(partial, path)
            return True

        if not self._ask(name, put):
            raise DataError(
                f"Cannot write in {self.where}, since its bucket or its share does not exist. Make it first."
            )

    def _ask(self, name: str, question: Callable[[Any, str], Result]) -> Result | None:
        def afresh(file_system: Any, path: str) -> Result:
            # Other ranks write here too.
            file_system.invalidate_cache()
            return question(file_system, path)

        try:
            return self._listings.ask(child_url(self.where, name) if name else self.where, afresh)
        except RowError as error:
            raise DataError(f"Cannot write in {self.where}. {error}") from error
