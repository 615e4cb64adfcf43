"""Manifests and shards by URL. A manifest is copied into the cache, and then read like any other."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import FORMATS, must_be_local
from speech_datamodule.formats.places import Found, Place
from speech_datamodule.formats.readers.kaldi_folder import scp_names
from speech_datamodule.formats.readers.nemo import nemo_manifests, nemo_shards, read_nemo, tar_folder
from speech_datamodule.formats.readers.plain_audio import read_audio_tree
from speech_datamodule.formats.readers.tar_shards import Opener, read_webdataset
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.formats.recognising import recognise, recognise_folder
from speech_datamodule.formats.remote_copies import Copies
from speech_datamodule.formats.remote_places import RemotePlace
from speech_datamodule.formats.splits import find_split
from speech_datamodule.storage.known_files import Sighting, Sightings, packed
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.storage.tar_headers import NotingHeaders
from speech_datamodule.table.caching import cached_table, table_hash
from speech_datamodule.table.facts import Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion, file_version, needing
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import is_url, name_in

# Takes a manifest and its folder, and returns the folder of its NeMo tars if that is another.
FindTars = Callable[[Path, str], str | None]


class RemoteManifests:
    """It remembers what the storage first answered, so make a new one for each look-up."""

    def __init__(self, files: RemoteFiles, cache: Cache, retries: int) -> None:
        self._cache, self._listings = cache, Listings(files, retries)
        self._copies = Copies(self._listings, cache)

    def file(self, url: str) -> Path | None:
        """Returns a local copy under the same name, or None if there is no such file."""
        path = despite_deletion(lambda: self._copies.mirror([url])) / name_in(url)
        return path if path.is_file() else None

    def exists(self, url: str) -> bool:
        """Whether the URL is that of a file, a split, or a folder that can be listed."""
        with contextlib.suppress(ManifestError, DeniedError):
            found = self._find(url, scp_names("auto", True))
            return not found.files or self._listings.is_file(found.files[0])
        return False

    def _find(self, url: str, scps: Sequence[str]) -> Found:
        """A folder, or a pattern of audio, is found with no files."""
        place = RemotePlace(self._listings, url)
        if found := find_split(place, scps):
            return found
        raise place.not_found()

    def table(
        self,
        name: str,
        url: str,
        options: Manifest,
        wants_audio: bool,
        label_file: Callable[[str], Path | None],
        find_tars: FindTars,
    ) -> Table | None:
        """Returns None for a single audio file. `label_file` is given the manifest's folder."""
        place, files = self._find(url, scp_names(options.kaldi_source, wants_audio))
        url = place.where
        subfolders: list[str] = []
        if not files and not place.is_pattern():
            url, files = _in_folder(place, options)
            # LJSpeech's reader looks for these beside its table.
            subfolders = list(filter(place.has_folder, ("wav", "wavs")))
        if not files:
            return read_audio_tree(self._cache, name, url, place, options)
        if is_named_as_sound(url):
            return None
        if files[0].endswith(".tar"):
            read = functools.partial(read_webdataset, list(files), options)
            return self._indexed(name, url, list(files), read, [options.mapping, options.ignore])

        def read_copy(path: Path, kind: str | None) -> Table:
            folder = posixpath.dirname(url)
            tars = find_tars(path, folder)
            if kind == "nemo" and is_url(tars or folder):
                return self.nemo_table(name, url, path, options, tars or folder)
            return read_speech_manifest(self._cache, name, path, options, wants_audio, label_file(folder), tars)

        return despite_deletion(lambda: self._copied(url, files, subfolders, options, read_copy))

    def _copied(
        self,
        url: str,
        files: Sequence[str],
        subfolders: Sequence[str],
        options: Manifest,
        read: Callable[[Path, str | None], Table],
    ) -> Table:
        """`read` is given the local copy, and its format unless that is a function of the user's."""
        folder, last = posixpath.split(url)
        local = self._copies.mirror(files, subfolders)
        try:
            with needing(*local.iterdir()):
                kind = _readable_format(url, local / name_in(url), options)
            if kind and (beside := [other for other in FORMATS[kind].beside(last) if other != last]):
                local = self._copies.mirror([*files, *(posixpath.join(folder, other) for other in beside)], subfolders)
            # A reader would take a side file that was deleted with the cache for one that does not exist.
            with needing(*local.iterdir()):
                table = read(local / name_in(url), kind)
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(local), folder)) from error
        table = Table(table.name, url, table.cached)
        table.facts.repeated_ids = table.facts.repeated_ids and table.facts.repeated_ids.replace(str(local), folder)
        return table

    def nemo_table(self, name: str, url: str, path: Path, options: Manifest, folder: str) -> Table:
        """Reads a NeMo manifest, and indexes its tars without downloading them."""

        def read(opener: Opener) -> Reading:
            return read_nemo(path, options, folder, opener)

        # In sharded_manifests, a manifest's name says which tar it describes.
        version = [path.parent.name, *([file.name, file_version(file)] for file in nemo_manifests(path))]
        shards = self._cache.value("shards", version, lambda: nemo_shards(path))
        urls = [posixpath.join(tar_folder(folder), shard) for shard in shards]
        return self._indexed(name, url, urls, read, [url, version, options.mapping, options.ignore])

    def _indexed(self, name: str, url: str, tars: Sequence[str], read: Callable[[Opener], Reading], key: Any) -> Table:
        """Caches an index of tars by their versions. Size is not enough, since reordered members leave it the same.

        Such a table embeds no audio, so that file of its entry holds the sightings of the members' headers.
        """
        locator = self._listings.locator
        seen: list[Sighting] = []

        @contextlib.contextmanager
        def opener(tar: str) -> Iterator[NotingHeaders]:
            with locator.retrying(tar, lambda: locator.blob(tar, partly=True)) as blob:
                yield NotingHeaders(blob.as_file(), tar, seen)

        index = functools.cache(lambda: read(opener))

        def write(embedded: BinaryIO) -> Reading:
            reading = index()
            embedded.write(packed(seen))
            return reading

        def version_of(tar: str) -> str | None:
            if self._listings.details(tar) is None:
                raise ManifestError(
                    f"{tar}: there is no such file. Check the URL, and the numbers of the shards. "
                    "For NeMo's tars in another folder, set data.audio_root."
                )
            return self._listings.version(tar)

        versions = self._listings.each(version_of, tars)
        content: Any = versions
        if not all(versions):
            content = [table_hash(pa.table(index()[0])), xxhash.xxh3_128_hexdigest(packed(seen))]
            log.warning(
                "The server gives no ETag or usable time for %s, so the tars of %s are indexed at every start. "
                "To start quickly, have it send one.",
                tars[versions.index(None)],
                name,
            )

        def opened() -> tuple[Table, Sightings]:
            table = cached_table(self._cache, name, url, write, ["with headers", tars, content, key], [])
            return table, Sightings(table.embedded.path)

        table, headers = despite_deletion(opened)
        for tar, version in zip(tars, versions, strict=True):
            self._listings.files.note_headers(tar, headers)
            if version:
                self._listings.files.note_version(tar, version)
        return table


def _in_folder(folder: Place, options: Manifest) -> tuple[str, list[str]]:
    """Returns the URL that a folder's table goes by, and the files to read. Plain audio has none."""
    if options.format == "audio":
        return f"{folder.where}/", []
    if callable(options.format):
        raise ManifestError(f"{folder.where} {must_be_local('a folder for a reader of your own')}")
    kind, names = recognise_folder(folder, options)
    if refusal := FORMATS[kind].folder_refusal:
        raise ManifestError(f"{folder.where} {refusal}")
    if not names and options.format != "auto":
        raise ManifestError(f"{folder.where} holds no {options.format} files. Check the URL, and data.manifest.format.")
    files = list(map(folder.below, names))
    if FORMATS[kind].is_one_file:
        return files[0], files
    return f"{folder.where}/", files


def _readable_format(url: str, copy: Path, options: Manifest) -> str | None:
    if callable(options.format):
        return None
    kind = recognise(copy, options) if options.format == "auto" else options.format
    if refusal := FORMATS[kind].file_refusal(copy):
        raise ManifestError(f"{url} {refusal}")
    return kind
