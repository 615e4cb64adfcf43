"""Finds the remote archives that a manifest points into, such as packs and arks, so that a node can keep them whole."""

import contextlib
import os

import pyarrow.compute as pc

from speech_datamodule.corpus.from_files import paths_in_cells
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.storage.versions import stated_size
from speech_datamodule.table.blocks import blocks
from speech_datamodule.table.columns import Owner
from speech_datamodule.table.facts import PACKED_FILES
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.urls import is_url

# What follows an archive's name in `a.zip:12:345` and `a.ark:12[0:9]`.
_PLACE = r"(:\d{1,18}){1,2}(\[[^\[\]/]*\])?$"
# Beyond this, asking for their versions would hold up every start.
_MOST_ARCHIVES = 100_000
_ROWS_SAMPLED = 5_000
_SUFFIXES = (".zip", ".ark", ".tar")


def keep_archives(table: Table, locator: Locator, files: RemoteFiles, cache: Cache, retries: int) -> None:
    """Asks for their sizes and versions, until it is clear that they do not fit."""
    if not files.options.cache_gigabytes:
        return
    named = cache.value("all archives", table.version, lambda: _archives_of(table))
    paths = [path for path in named if path not in table.shards.numbers]
    listings = Listings(files, retries)

    def look_up(path: str) -> tuple[list[str], tuple[str, str, int] | None]:
        """Returns the URLs that are tried in vain, and then the archive."""
        absent: list[str] = []
        # A row that needs a file reports what is wrong with it.
        with contextlib.suppress(RowError, OSError):
            for url in dict.fromkeys(locator.join(folder, path) for folder in locator.folders):
                if files.is_shard(url) or os.path.exists(url):
                    break
                if not is_url(url):
                    continue
                details = listings.details(url)
                if details:
                    version = listings.version(url)
                    return absent, (url, version, stated_size(details)) if version else None
                absent.append(url)
        return [], None

    archives = []
    room = files.options.cache_gigabytes * 1e9
    for start in range(0, len(paths), files.options.concurrency):
        for absent, archive in listings.each(look_up, paths[start : start + files.options.concurrency]):
            if archive:
                files.note_absent(absent)
                archives.append(archive)
                room -= archive[2]
        if room < 0:
            return
    files.note_shards(archives)


def _archives_of(table: Table) -> list[str]:
    """Those of further columns and of clips come from a sample of the rows."""
    sampled = paths_in_cells(table, [*table.columns_of(Owner.MANIFEST), PACKED_FILES], _ROWS_SAMPLED)
    found = {path for _, path in sampled if path.endswith(_SUFFIXES)}
    for locations in blocks(table.columns["audio"]) if table.has_audio else ():
        members = locations.filter(pc.match_substring_regex(locations, _PLACE))
        found.update(pc.unique(pc.replace_substring_regex(members, _PLACE, "")).to_pylist())
        if len(found) > _MOST_ARCHIVES:
            return []
    return sorted(found)
