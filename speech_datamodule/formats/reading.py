"""Reads a speech manifest of any format into a cached table."""

from pathlib import Path

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import FORMATS, Request, Site
from speech_datamodule.formats.guessing import require_no_annotation
from speech_datamodule.formats.parsers.json_records import is_json
from speech_datamodule.formats.parsers.records import from_records
from speech_datamodule.formats.places import LocalPlace
from speech_datamodule.formats.readers.kaldi_folder import is_scp
from speech_datamodule.formats.readers.ljspeech import has_positions
from speech_datamodule.formats.recognising import recognise, recognise_folder
from speech_datamodule.formats.shards.store import ShardStore
from speech_datamodule.formats.splits import SUFFIXES
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.remote import Remote, RemoteFiles
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, digest


def is_manifest(path: Path) -> bool:
    """Whether the path names a manifest or a corpus's folder, as opposed to plain text."""
    return path.is_dir() or path.name.endswith(SUFFIXES) or is_scp(path.name)


def read_speech_manifest(
    cache: Cache,
    name: str,
    path: Path,
    options: Manifest,
    wants_audio: bool,
    labels: Path | None,
    site: Site | None = None,
) -> Table:
    if callable(options.format):
        # Nothing says which files a user's reader opens, or whether it changed, so it is run at every start.
        records = [(f"row {number}", dict(row)) for number, row in enumerate(options.format(path), start=1)]
        is_optional = options.audio_is_optional
        key = [digest(repr(records)), is_optional]
        return cached_table(
            cache, name, path, lambda: from_records(path, records, audio_is_optional=is_optional), key, []
        )
    site = site or _local_site(cache, path)
    kind = site.format
    if not kind:
        path, kind = _manifest_and_format(path, options)
    if is_named_as_sound(path.name):
        kind = "audio"
    elif site.tars:
        kind = "nemo"
    return FORMATS[kind].read(Request(cache, name, path, kind, options, wants_audio, labels, site))


def _local_site(cache: Cache, path: Path) -> Site:
    store = ShardStore(cache, Listings(RemoteFiles(Remote(), cache.folder), retries=0))
    return Site(store, LocalPlace(path if path.is_dir() else path.parent))


def _manifest_and_format(path: Path, options: Manifest) -> tuple[Path, str]:
    named = str(options.format)
    if path.is_dir() and (named == "auto" or FORMATS[named].is_one_file):
        kind, files = recognise_folder(LocalPlace(path), options)
        if FORMATS[kind].is_one_file:
            path = path / files[0]
        elif named == "auto":
            return path, kind
    if named == "auto":
        require_no_annotation(path)
        return path, recognise(path, options)
    if named == "columns" and options.positions and not is_json(path) and has_positions(path, options):
        return path, "ljspeech"
    return path, named
