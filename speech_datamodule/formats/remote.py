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
from speech_datamodule.formats.readers.kaldi_folder import FILES_BESIDE_SCP, is_scp, scp_names
from speech_datamodule.formats.readers.lhotse import name_of_other_half
from speech_datamodule.formats.readers.nemo import nemo_manifests, nemo_shards, read_nemo, tar_folder
from speech_datamodule.formats.readers.remote_audio import read_remote_audio
from speech_datamodule.formats.readers.side_files import LABEL_SUFFIXES
from speech_datamodule.formats.readers.tar_shards import Opener, read_webdataset
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.formats.recognising import recognise
from speech_datamodule.formats.remote_copies import Copies
from speech_datamodule.formats.remote_splits import Found, find_split, must_be_local
from speech_datamodule.storage.known_files import Sighting, Sightings, packed
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.storage.tar_headers import NotingHeaders
from speech_datamodule.table.caching import cached_table, table_hash
from speech_datamodule.table.facts import Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion, file_version, needing
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.textfile import filled_lines
from speech_datamodule.util.urls import is_url, name_in

# Takes a manifest and its folder, and returns the folder of its NeMo tars if that is another.
FindTars = Callable[[Path, str], str | None]
# The readers of these formats search the corpus's folders.
_LOCAL_FORMATS = {"mustc": "a MuST-C manifest", "mls": "an MLS manifest"}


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
            found = find_split(self._listings, url, scp_names("auto", True), "audio")
            return found.kind == "audio tree" or self._listings.is_file((found.files or [url])[0])
        return False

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
        found = find_split(self._listings, url, scp_names(options.kaldi_source, wants_audio), options.format)
        if found.kind == "audio tree":
            return read_remote_audio(self._cache, name, found.url, options, self._listings)
        if found.kind == "audio file":
            return None
        if found.kind == "tars":
            shards, key = list(found.files), [options.mapping, options.ignore]
            return self._indexed(name, found.url, shards, functools.partial(read_webdataset, shards, options), key)
        return despite_deletion(lambda: self._copied(name, found, options, wants_audio, label_file, find_tars))

    def _copied(
        self,
        name: str,
        found: Found,
        options: Manifest,
        wants_audio: bool,
        label_file: Callable[[str], Path | None],
        find_tars: FindTars,
    ) -> Table:
        url, (folder, last) = found.url, posixpath.split(found.url)
        beside = [posixpath.join(folder, other) for other in _companions(last) if other != last]
        local = self._copies.mirror([*found.files, *beside], found.subfolders)
        try:
            # A reader would take a side file that was deleted with the cache for one that does not exist.
            with needing(*local.iterdir()):
                path = local / name_in(url)
                kind = recognise(path, options) if options.format == "auto" else options.format
                _require_readable(url, path, kind)
                tars = find_tars(path, folder)
                if kind == "nemo" and is_url(tars or folder):
                    table = self.nemo_table(name, url, path, options, tars or folder)
                else:
                    if kind == "wav2vec":
                        labels = [posixpath.splitext(url)[0] + suffix for suffix in LABEL_SUFFIXES]
                        path = (local := self._copies.mirror([url, *labels])) / name_in(url)
                    table = read_speech_manifest(
                        self._cache, name, path, options, wants_audio, label_file(folder), tars
                    )
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(local), folder)) from error
        table = Table(name, url, table.cached)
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


def _companions(name: str) -> Sequence[str]:
    """Returns the files that a reader may look for beside this one."""
    return FILES_BESIDE_SCP if is_scp(name) else [name_of_other_half(name)]


def _require_readable(url: str, path: Path, kind: Any) -> None:
    if isinstance(kind, str) and kind in _LOCAL_FORMATS:
        raise must_be_local(url, _LOCAL_FORMATS[kind])
    if kind == "list" and next(filled_lines(path), (0, ""))[1].endswith(".tar"):
        raise ManifestError(f"{url} is a list of shards, which must be local. Name the shards, as in shards/*.tar.")
