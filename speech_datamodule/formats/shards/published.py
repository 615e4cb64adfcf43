"""Finds the shards of a table that `read_manifest` made earlier, and shows that they are still the ones it indexed."""

import copy
import functools
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from speech_datamodule.formats.places import Place
from speech_datamodule.formats.shards.store import Entry, ShardStore
from speech_datamodule.formats.shards.tars import TarIndex, index_tars, tar_entry
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.clip_columns import paths_in, shards_cell, shards_in, with_paths
from speech_datamodule.table.facts import SHARDS, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log, name_some
from speech_datamodule.util.urls import is_http, is_url, name_in

# How far below a moved index its shards are looked for.
_MOST_FOLDERS_BELOW = 3
_THREADS = 8
_MOST_LOOK_UPS = 32
_REMEDY = "Save the table of read_manifest again from the shards, or name the shards themselves as the split."


def with_present_shards(cache: Cache, store: ShardStore, table: Table, folder: Place | None) -> Table:
    """`folder` holds the table's file, if it has one. Any other table is returned as it is."""
    if not table.facts.has_earlier_index:
        return table
    earlier = [Shard(*shard) for shard in cache.value("named", table.cached.name, lambda: _shards_named(table))]
    _require_copies(table, store, [shard for shard in earlier if shard.kind == "copy"])
    present = _present(table, store, [shard for shard in earlier if shard.kind not in ("copy", "manifest")], folder)
    store.in_use(list(present.values()), needs_versions=False)
    if folder:
        has_moved = any(before.where != now.where for before, now in present.items())
        present |= _manifests(store, [shard for shard in earlier if shard.kind == "manifest"], folder, has_moved)
    if changed := _changed(store, present):
        raise ManifestError(f"{name_some(changed)} changed after {table.manifest} was made. {_REMEDY}")
    if all(before == now for before, now in present.items()):
        return table
    key = [table.version, list(present.values())]
    return cached_table(cache, table.name, table.manifest, lambda: _moved(table, present), key, [])


def _shards_named(table: Table) -> list[Shard]:
    """A user may have dropped some shards' rows, or pointed them elsewhere. A manifest goes with its tars."""
    paths = {path for column in table.clip_columns for path in paths_in(column, table.columns[column])}
    named: dict[Shard, None] = {}
    for shards in map(shards_in, table.categories(SHARDS)[1]):
        if any(shard.where in paths for shard in shards):
            named |= dict.fromkeys(shard for shard in shards if shard.where in paths or shard.kind == "manifest")
    return list(named)


def _present(table: Table, store: ShardStore, shards: Sequence[Shard], folder: Place | None) -> dict[Shard, Shard]:
    """Returns each shard as it is now."""
    places = _places(store, shards, folder)
    present = {}
    for before, found in zip(shards, store.find_each(places[shard] for shard in shards), strict=True):
        if found is None:
            raise ManifestError(
                f"{table.manifest} has rows in {places[before]}, but there is no such file. Copy that shard there, "
                "or keep the table's file in the folder of its shards."
            )
        present[before] = _as_found(before, found)
    return present


def _manifests(store: ShardStore, earlier: Sequence[Shard], folder: Place, has_moved: bool) -> dict[Shard, Shard]:
    """Returns those that are still with their tars. The table has all that they held, so they need not be."""
    places = _places(store, earlier, folder, may_stay=not has_moved)
    found = map_in_order(functools.partial(_found, store), places.values(), store.threads(_MOST_LOOK_UPS))
    return {before: _as_found(before, now) for before, now in zip(places, found, strict=True) if now}


def _as_found(before: Shard, found: Shard) -> Shard:
    return before._replace(where=found.where, size=found.size or before.size, version=found.version)


def _require_copies(table: Table, store: ShardStore, copies: Sequence[Shard]) -> None:
    for shard, found in zip(copies, store.find_each(shard.where for shard in copies), strict=True):
        if found is None or found.size != shard.size:
            raise ManifestError(
                f"{table.manifest} has audio that was unpacked into a cache, and {shard.where} is not here. Name its "
                "Parquet files as the split, or write them again with compression='none' and index those."
            )


def _places(
    store: ShardStore, shards: Sequence[Shard], folder: Place | None, *, may_stay: bool = True
) -> dict[Shard, str]:
    """Returns where each shard should be now. Those of one folder are taken to have moved together."""
    by_folder: dict[str, list[Shard]] = defaultdict(list)
    for shard in shards:
        by_folder[posixpath.dirname(shard.where)].append(shard)
    places = {shard: shard.where for shard in shards if may_stay}
    for old, some in by_folder.items():
        if folder and (new := _new_folder(store, old, some[0], folder, may_stay)):
            places |= {shard: new.below(_name_of(shard.where)) for shard in some}
    return places


def _new_folder(store: ShardStore, old: str, first: Shard, folder: Place, may_stay: bool) -> Place | None:
    """The shards beside or below the table come first, since a copy of the corpus should not read the original."""
    if f"{old}/".startswith(f"{folder.where.rstrip('/')}/"):
        return None
    names = (unquote(old) if is_http(old) else old).rpartition("://")[2].split("/")[1:]
    unlike = None
    for count in range(min(len(names), _MOST_FOLDERS_BELOW) + 1):
        place = folder.at(folder.below("/".join(names[-count:]))) if count else folder
        found = _found(store, place.below(_name_of(first.where)))
        if found and found.size in (0, first.size):
            return place
        if found:
            unlike = unlike or place
    # Either this is the shard, changed, or another corpus has the same names.
    return None if unlike and may_stay and _found(store, first.where) else unlike


def _found(store: ShardStore, place: str) -> Shard | None:
    try:
        return store.find(place)
    except DeniedError:
        return None


def _name_of(where: str) -> str:
    return name_in(where) if is_http(where) else posixpath.basename(where)


def _changed(store: ShardStore, present: Mapping[Shard, Shard]) -> list[str]:
    """A new version may also come from a copy or a move, so such a shard is read again and compared.

    After a move that kept no version, every machine would read every byte. Then rows are only checked when read.
    """
    if resized := [now.where for before, now in present.items() if now.size != before.size]:
        return resized
    are_versions_kept = any(before.version == now.version for before, now in present.items())
    doubtful = []
    for before, now in present.items():
        is_moved = now.where != before.where
        if now.version in (before.version, ""):
            continue
        if is_moved and (now.kind == "samples" or (is_url(now.where) and not are_versions_kept)):
            continue
        doubtful.append(now)
    if doubtful:
        log.info("%d shard(s) have a new version, and are compared with their index.", len(doubtful))
    index_tars(store, [tar_entry(store, shard) for shard in doubtful if shard.kind == "tar"])
    tables = [_digest_entry(store, shard) for shard in doubtful if shard.kind in ("table", "manifest")]
    store.fill(tables, threads=store.threads(_THREADS))
    return [shard.where for shard in doubtful if _digest(store, shard) != shard.digest]


def _digest(store: ShardStore, shard: Shard) -> str | None:
    """A tar that was known only by its .idx has none, so any new version counts as a change."""
    if shard.kind == "tar":
        return TarIndex(store, shard).shard.digest
    if shard.kind in ("table", "manifest"):
        return store.files(_digest_entry(store, shard))[0].read_text()
    return None


def _digest_entry(store: ShardStore, shard: Shard) -> Entry:
    return Entry(
        "digest",
        [shard.where, shard.version],
        (".txt",),
        lambda stem: stem.with_suffix(".txt").write_text(store.hashed(shard).digest),
    )


def _moved(table: Table, present: Mapping[Shard, Shard]) -> Reading:
    columns = dict(table.columns)
    if table.facts.are_labels_speakers:
        del columns["label"]
    paths = {before.where: now.where for before, now in present.items()}
    for name in table.clip_columns:
        columns[name] = with_paths(name, pa.chunked_array([columns[name]]), paths)

    def cell_now(cell: str) -> str:
        # Manifests come last, so leaving one out moves no clip's shard.
        kept = [shard for shard in shards_in(cell) if shard in present or shard.kind != "manifest"]
        return cell and shards_cell([present.get(shard, shard) for shard in kept])

    codes, earlier = table.categories(SHARDS)
    cells = list(map(cell_now, earlier))
    columns[SHARDS] = pa.DictionaryArray.from_arrays(np.asarray(codes), pa.array(cells, pa.large_string()))
    return columns, copy.deepcopy(table.facts)
