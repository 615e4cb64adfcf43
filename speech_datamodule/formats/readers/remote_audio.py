"""A remote folder or pattern of plain audio."""

import fnmatch
import posixpath
import tempfile
from collections.abc import Sequence
from pathlib import Path

import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.readers.plain_audio import Storage, audio_among, read_audio_files, read_transcript
from speech_datamodule.formats.remote_splits import must_be_local, split_pattern
from speech_datamodule.storage.listing import Listings, is_folder
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, digest
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.urls import child_url, name_in


def read_remote_audio(cache: Cache, name: str, url: str, options: Manifest, listings: Listings) -> Table:
    """`url` is a pattern, or a folder with a slash at its end. The rows are those that a local copy would give."""
    folder, pattern = split_pattern(listings, url)
    seen = _files_near(listings, folder, pattern or ["**"])
    found = [path for path in seen if not pattern or _fits(path.split("/"), pattern)]
    if not found and pattern:
        raise ManifestError(f"No file matches {url}. Check the URL. To search subfolders, use **/.")
    if not pattern and options.format == "auto" and any(path.endswith(".trans.txt") for path in found):
        raise must_be_local(folder, "a LibriSpeech folder")
    ids, notes = audio_among(url if pattern else folder, found, is_folder=not pattern)
    files = [(path, child_url(folder, path)) for path in ids]
    listed = {child_url(folder, path) for path in seen}
    storage = _RemoteStorage(listings, None if pattern else folder)
    return read_audio_files(
        cache, name, url, files, options, listed=listed, notes=notes, has_folders=True, storage=storage
    )


class _RemoteStorage(Storage):
    """`whole_folder` is None if the rows are only some of its files."""

    def __init__(self, listings: Listings, whole_folder: str | None) -> None:
        self._listings, self._whole_folder = listings, whole_folder
        self._has_all_versions = True

    def versions(self, paths: Sequence[str]) -> Sequence[object]:
        versions = self._listings.each(self._version, paths)
        if self._whole_folder and self._has_all_versions:
            self._listings.files.note_version(self._whole_folder, digest([paths, versions]))
        return versions

    def transcripts(self, paths: Sequence[str]) -> Sequence[tuple[str, str]]:
        return self._listings.each(self._transcript, paths)

    def _version(self, url: str) -> str:
        if version := self._listings.version(url):
            return version
        self._has_all_versions = False
        # What is worked out from audio is checked whenever the row is read.
        if is_named_as_sound(url):
            return str((self._listings.details(url) or {}).get("size"))
        return xxhash.xxh3_64_hexdigest(self._content(url))

    def _content(self, url: str) -> bytes:
        return self._listings.locator.retrying(url, lambda: self._listings.files.read(url, 0, None))

    def _transcript(self, url: str) -> tuple[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, name_in(url))).write_bytes(self._content(url))
            text, problem = read_transcript(str(copy))
        return text, problem.replace(folder, posixpath.dirname(url))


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
