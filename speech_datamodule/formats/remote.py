"""Manifests by URL. A manifest is copied into the cache, and then read like any other. Its shards are not."""

import contextlib
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import FORMATS, Site, must_be_local
from speech_datamodule.formats.places import Found, Place
from speech_datamodule.formats.readers.kaldi_folder import scp_names
from speech_datamodule.formats.readers.plain_audio import read_audio_tree
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.formats.recognising import recognise, recognise_folder
from speech_datamodule.formats.remote_copies import Copies
from speech_datamodule.formats.remote_places import RemotePlace
from speech_datamodule.formats.shards.store import ShardStore
from speech_datamodule.formats.splits import find_split
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion, needing
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.urls import name_in

# Takes a manifest and its folder, and returns the folder of its NeMo tars if that is another.
FindTars = Callable[[Path, str], str | None]


class RemoteManifests:
    """It remembers what the storage first answered, so make a new one for each look-up."""

    def __init__(self, files: RemoteFiles, cache: Cache, retries: int) -> None:
        self._cache, self._listings = cache, Listings(files, retries)
        self._copies = Copies(self._listings, cache)
        self.store = ShardStore(cache, self._listings)

    def file(self, url: str) -> Path | None:
        """Returns a local copy under the same name, or None if there is no such file."""
        path = despite_deletion(lambda: self._copies.mirror([url])) / name_in(url)
        return path if path.is_file() else None

    def place(self, url: str) -> Place:
        return RemotePlace(self._listings, url)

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
        kind = ""
        if not files and not place.is_pattern():
            url, files, kind = _in_folder(place, options)
            # LJSpeech's reader looks for these beside its table.
            subfolders = list(filter(place.has_folder, ("wav", "wavs")))
        if not files:
            return read_audio_tree(self._cache, name, url, place, options)
        if is_named_as_sound(url):
            return None
        folder = place.at(posixpath.dirname(url))
        kind = _sharded_format(kind, files[0], options)
        shards = [file for file in files if kind and file.endswith(FORMATS[kind].shard_suffix)]

        def read(path: Path) -> Table:
            site = Site(self.store, folder, find_tars(path, folder.where), url, shards, kind)
            return read_speech_manifest(self._cache, name, path, options, wants_audio, label_file(folder.where), site)

        if len(shards) == len(files):
            site = Site(self.store, folder, None, url, shards, kind)
            return read_speech_manifest(self._cache, name, Path(name_in(url)), options, wants_audio, None, site)
        others = sorted(set(files) - set(shards)) if shards else files
        return despite_deletion(lambda: self._copied(url, others, subfolders, options, kind, read))

    def _copied(
        self,
        url: str,
        files: Sequence[str],
        subfolders: Sequence[str],
        options: Manifest,
        kind: str | None,
        read: Callable[[Path], Table],
    ) -> Table:
        """`read` is given the local copy."""
        folder, last = posixpath.split(url)
        local = self._copies.mirror(files, subfolders)
        try:
            with needing(*local.iterdir()):
                kind = kind or _readable_format(url, local / name_in(url), options)
            place = RemotePlace(self._listings, folder)
            if kind and (beside := [other for other in FORMATS[kind].beside(last, place) if other != last]):
                local = self._copies.mirror([*files, *(posixpath.join(folder, other) for other in beside)], subfolders)
            # A reader would take a side file that was deleted with the cache for one that does not exist.
            with needing(*local.iterdir()):
                table = read(local / name_in(url))
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(local), folder)) from error
        table.manifest = url
        table.facts.repeated_ids = table.facts.repeated_ids and table.facts.repeated_ids.replace(str(local), folder)
        return table


def _sharded_format(of_folder: str, first_file: str, options: Manifest) -> str:
    """Returns the format if it has shards, which are not copied. Any other is told from its copy."""
    if of_folder:
        return of_folder if FORMATS[of_folder].shard_suffix else ""
    for kind in ("webdataset", "parquet", "arrow"):
        if first_file.endswith(FORMATS[kind].shard_suffix) and options.format in ("auto", kind):
            return kind
    return ""


def _in_folder(folder: Place, options: Manifest) -> tuple[str, list[str], str]:
    """Returns the URL that a folder's table goes by, the files to read, and their format. Plain audio has no files."""
    if options.format == "audio":
        return f"{folder.where}/", [], "audio"
    if callable(options.format):
        raise ManifestError(f"{folder.where} {must_be_local('a folder for a reader of your own')}")
    kind, names = recognise_folder(folder, options)
    if refusal := FORMATS[kind].folder_refusal:
        raise ManifestError(f"{folder.where} {refusal}")
    if not names and options.format != "auto":
        raise ManifestError(f"{folder.where} holds no {options.format} files. Check the URL, and data.manifest.format.")
    files = list(map(folder.below, names))
    if FORMATS[kind].is_one_file:
        return files[0], files, kind
    return f"{folder.where}/", files, kind


def _readable_format(url: str, copy: Path, options: Manifest) -> str | None:
    if callable(options.format):
        return None
    kind = recognise(copy, options) if options.format == "auto" else options.format
    if refusal := FORMATS[kind].file_refusal(copy):
        raise ManifestError(f"{url} {refusal}")
    return kind
