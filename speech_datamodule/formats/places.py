"""What the look-up of a split asks of storage, and the local disk's answers. remote_places.py has those for URLs."""

import contextlib
import functools
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from speech_datamodule.util.textfile import reading

# A transcript's text, and the problem with it.
Transcript = tuple[str, str]


class Found(NamedTuple):
    """What a split's name refers to. `files` are its manifests or shards, where the look-up has come upon them."""

    place: "Place"
    files: Sequence[str] = ()


class Tree(NamedTuple):
    """The files of a folder or a pattern, by their paths below `folder`."""

    folder: "Place"
    files: list[str]
    # The paths or URLs of these and of the files beside them, if they are known.
    listed: set[str] | None
    is_whole_folder: bool


class Place(Protocol):
    """A file, a folder or a pattern. It remembers its listings, so make a new one for each look-up."""

    # Its path or URL, and the last part of that.
    where: str
    name: str

    @property
    def path(self) -> Path | None:
        """None for a URL, where a format must be told from its files' names alone."""

    def at(self, where: str) -> "Place":
        """Returns another place in the same storage."""

    def below(self, name: str) -> str:
        """Returns the path or URL of a file in this folder."""

    @property
    def names(self) -> list[str]:
        """The sorted names of this folder's files. There are none if it is missing or cannot be listed."""

    def has_file(self, name: str) -> bool: ...

    def has_folder(self, name: str) -> bool: ...

    def first_present(self, candidates: Sequence[str]) -> Found | None:
        """Returns the first that exists, of the files and folders that this name may stand for."""

    def is_pattern(self) -> bool:
        """Whether it is a pattern that may match files."""

    @property
    def tree(self) -> Tree: ...

    def versions(self, files: Sequence[str]) -> Iterable[object]:
        """Returns a value for each file that changes when the file does."""

    def transcripts(self, files: Sequence[str], read: Callable[[str], Transcript]) -> Iterable[Transcript]:
        """`read` takes a local path."""


class LocalPlace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.where = str(path)
        self.name = path.name

    def at(self, where: str) -> Place:
        return LocalPlace(Path(where))

    def below(self, name: str) -> str:
        return os.path.join(self.where, name)

    @functools.cached_property
    def names(self) -> list[str]:
        with contextlib.suppress(OSError):
            return sorted(os.listdir(self.path))
        return []

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def first_present(self, candidates: Sequence[str]) -> Found | None:
        return next((Found(self.at(one)) for one in candidates if Path(one).exists()), None)

    def is_pattern(self) -> bool:
        return glob.has_magic(self.where) and any(self._matches()[1])

    @property
    def tree(self) -> Tree:
        with reading(self.path):
            if self.path.is_dir():
                files = list(_files_below(self.path))
                return Tree(self, files, set(map(self.below, files)), is_whole_folder=True)
            folder, matches = self._matches()
            files = [match for match in matches if os.path.isfile(os.path.join(folder, match))]
            return Tree(LocalPlace(folder), files, None, is_whole_folder=False)

    def versions(self, files: Sequence[str]) -> Iterable[object]:
        return map(_status, files)

    def transcripts(self, files: Sequence[str], read: Callable[[str], Transcript]) -> Iterable[Transcript]:
        return map(read, files)

    def _matches(self) -> tuple[Path, Iterable[str]]:
        """Returns the folder that the pattern starts from, and its matches below that."""
        folder = next(folder for folder in self.path.parents if folder.is_dir())
        pattern = str(self.path.relative_to(folder))
        return folder, glob.iglob(pattern, root_dir=folder, recursive=True) if glob.has_magic(pattern) else ()


def _files_below(folder: Path) -> Iterator[str]:
    """Follows links, unless they lead back up. Skips hidden files and folders."""
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(folder),))]
    while waiting:
        below, above = waiting.pop()
        with os.scandir(folder / below) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if not entry.is_dir():
                    yield below + entry.name
                    continue
                real = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(above[-1], entry.name)
                if not any(Path(visited).is_relative_to(real) for visited in above):
                    waiting.append((f"{below}{entry.name}/", (*above, real)))


def _status(path: str) -> tuple[int, int, int] | None:
    """Returns None for a URL or a missing file. A missing file is reported when its row is read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
