"""Decides where each path in the settings and in a manifest is looked for. No other file does."""

import contextlib
import copy
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from speech_datamodule.config.options import PathLike, absolute, checked
from speech_datamodule.formats.places import LocalPlace, Place
from speech_datamodule.formats.remote import RemoteManifests
from speech_datamodule.formats.splits import find_manifest
from speech_datamodule.storage.remote import Remote, RemoteFiles
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError, RowError
from speech_datamodule.util.urls import is_http, is_url, without_signature


class Paths:
    """A relative path starts at `data.root`, which may be a URL, or else where the job was launched."""

    def __init__(self, root: PathLike | None, cache: Cache, remote: Remote, retries: int) -> None:
        self._cache, self._retries = cache, retries
        self.remote = RemoteFiles(remote, cache.folder)
        self._look_up: RemoteManifests | None = None
        self._launch_folder = absolute(".")
        self.root_url = self.remote.hide(str(root)) if is_url(root) else None
        is_local = root is not None and not self.root_url
        self._given_root = absolute(str(checked("data.root", root, PathLike | int))) if is_local else None
        # Always a local folder.
        self.root = self._given_root or self._launch_folder

    @property
    def given_root(self) -> Path | str | None:
        """`data.root` in the form that a checkpoint saves."""
        return self.root_url or self._given_root

    def under(self, root: str) -> "Paths":
        """Returns the paths for a source with its own root. A relative root is looked for like any other file."""
        paths = copy.copy(self)
        paths.root_url = None if os.path.isabs(root) else self.url(root)
        paths._given_root = None if paths.root_url else absolute(self.local(root))
        paths.root = paths._given_root or self._launch_folder
        return paths

    def without_credentials(self, name: str) -> str:
        """Returns a name that is safe to log and to save. The credentials are added back for requests."""
        if is_url(name):
            return self.remote.hide(name)
        path, mark, query = name.partition("?")
        is_signed = mark and without_signature(name) == path
        url = self.url(path) if is_signed else None
        if url and is_http(url):
            self.remote.hide(f"{url}?{query}")
            return path
        return name

    def url(self, name: str) -> str | None:
        """Returns the URL of a split or a file, or None if it is local."""
        if is_url(name):
            return name
        return self._join(self.root_url, name) if self.root_url and not os.path.isabs(name) else None

    def _join(self, folder: Path | str, name: str) -> str:
        if is_url(name):
            return name
        if not is_url(folder) or os.path.isabs(name):
            return os.path.join(folder, name)
        try:
            # Object stores do not understand "./".
            return self.remote.below(str(folder), re.sub(r"^(\.(/+|$))+", "", name), exists=self._exists)
        except RowError as error:
            raise ManifestError(f"{without_signature(name)}: {str(error).rstrip('.')}.") from error

    def _exists(self, url: str) -> bool:
        return self.remote_manifests().exists(url)

    def remote_manifests(self) -> RemoteManifests:
        return self._look_up or RemoteManifests(self.remote, self._cache, self._retries)

    @contextlib.contextmanager
    def one_look_up(self) -> Iterator[None]:
        """A source that is opened several times in the block asks the storage once."""
        self._look_up = self.remote_manifests()
        try:
            yield
        finally:
            self._look_up = None

    def manifest(self, split: str) -> Path:
        """Returns the file or folder that a local split's name refers to."""
        return find_manifest(split, self.root)

    def under_root(self, name: PathLike) -> str:
        return self._join(self.root_url or self.root, os.fspath(name))

    def file(self, path: PathLike) -> Path:
        """Returns the file that an option names, or a local copy if it is remote."""
        name = self.without_credentials(os.fspath(path))
        if (url := self.url(name)) and (fetched := self.remote_manifests().file(url)):
            return fetched
        if url and not self.local(name).exists():
            raise ManifestError(f"There is no file at {url}. Check the URL.")
        return self.local(name)

    def places_of(self, name: str) -> list[Place]:
        """Returns where a file or a folder that an option names may be, in order."""
        url = self.url(name)
        places = [self.remote_manifests().place(url)] if url else []
        if not is_url(name):
            path = Path(name).expanduser()
            places += map(LocalPlace, dict.fromkeys([self.root / path, self._launch_folder / path]))
        return places

    def file_in(self, folder: Path | str, name: str) -> Path | None:
        """Returns the file, a local copy if the folder is remote, or None if there is no such file."""
        if is_url(path := self._join(folder, name)):
            return self.remote_manifests().file(path)
        return Path(path) if os.path.exists(path) else None

    def file_beside(self, folder: Path | str, name: str) -> Path:
        """Finds a file that belongs to one manifest, trying the manifest's folder first. The file need not exist."""
        if is_url(name):
            return self.file(name)
        name = os.path.expanduser(name)
        return self.file_in(folder, name) or self.file_in("", self.under_root(name)) or self._launch_folder / name

    def other_split(self, manifest: PathLike) -> str:
        """Returns the split name for a manifest that an option names, such as a list of noises."""
        name = self.without_credentials(os.fspath(manifest))
        is_local_file = not is_url(name) and not self.root_url and self.local(name).exists()
        return str(self.local(name)) if is_local_file else name

    def audio_folders(self, table: Table, audio_root: str | None) -> list[Path | str]:
        """Returns the folders in which a manifest's relative paths are looked for, in order."""
        first: list[Path | str] = []
        # Another corpus under data.root may have files of the same names.
        if audio_root and table.root is None:
            first = [self.url(audio_root) or self.local(audio_root)]
        usual = self._usual_folders(table)
        names = table.facts.audio_folders
        stated = [self._below(folder, name) for folder in (table.folder, *usual) for name in names]
        return [*first, *stated, *usual]

    def likely_folders(self, table: Table, audio_root: str | None) -> list[str]:
        """Returns those of `audio_folders` that neither the user nor the format has put first."""
        folders = list(map(str, self.audio_folders(table, audio_root)))
        count = len(folders) - len(self._usual_folders(table))
        return [folder for folder in dict.fromkeys(folders[count:]) if folder not in folders[:count]]

    def _usual_folders(self, table: Table) -> list[Path | str]:
        if table.root is not None:
            return [table.root, table.folder]
        if is_url(table.manifest):
            return [*filter(None, [self.root_url]), table.folder]
        if self._given_root:
            return [self._given_root, table.folder]
        return [*filter(None, [self.root_url]), table.folder, self._launch_folder]

    def local(self, name: str) -> Path:
        """Returns the path under the root if it exists there, and otherwise under the launch folder."""
        path = Path(name).expanduser()
        return self.root / path if (self.root / path).exists() else self._launch_folder / path

    def _below(self, folder: Path | str, name: str) -> str:
        """Joins the two and resolves `..`, which servers do not understand."""
        if is_url(name) or os.path.isabs(name):
            return name
        scheme, separator, rest = self._join(folder, name).rpartition("://")
        return scheme + separator + posixpath.normpath(rest)
