"""Turns what a user wrote for a split into named sources, and opens each as a table of all its rows."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from speech_datamodule.config.source import Manifest, Source
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.selection import needs_seconds
from speech_datamodule.formats.catalogue import Site
from speech_datamodule.formats.places import LocalPlace
from speech_datamodule.formats.readers.arrow_tables import read_arrow
from speech_datamodule.formats.readers.nemo import first_shard, nemo_manifests, tar_folder
from speech_datamodule.formats.readers.plain_audio import read_audio_files
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.formats.splits import split_names
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.urls import is_url, without_signature

LabelFile = Callable[[Path | str], Path | None]
_JSON_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def sources_of(role: str, given: Any, paths: Paths) -> list[Source]:
    """Several audio files become one source, not one each. Credentials are removed from every source."""
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    items = list(given) if is_list else [given]
    if not any(isinstance(item, Source | Mapping | pa.Table) for item in items):
        items = list(split_names(role, given, paths.root))
    sources = [_without_credentials(Source.of(item), paths) for item in items]
    files = [one for one in sources if one.is_only_a_name and is_named_as_sound(str(one.path))]
    if len(files) > 1:
        place = sources.index(files[0])
        sources = [one for one in sources if not (one.is_only_a_name and is_named_as_sound(str(one.path)))]
        sources.insert(place, Source([str(one.path) for one in files]))
    for source in sources:
        # Parse the condition now, so that a mistake in it is reported before any manifest is read.
        needs_seconds(source)
    return sources


def named(role: str, sources: Sequence[Source]) -> list[Source]:
    """Names each source. If different sources would get the same default name, the later ones are numbered: a, a#2."""
    by_name: dict[str, Source] = {}
    result = []
    for source in sources:
        number = 1
        name = first = str(source.name or _default_name(source))
        while by_name.setdefault(name, source) != source:
            if source.name:
                raise SettingsError(f"Two different sources in data.{role} are named {name!r}. Rename one.")
            name = f"{first}#{(number := number + 1)}"
        result.append(dataclasses.replace(source, name=name))
    return result


def members(source: Source) -> dict[str, Source]:
    """Returns a source for each manifest in a named source, by a key that tells them apart."""
    if not (manifests := _manifests_in(source)):
        return {str(source.name): source}
    return {f"{source.name}: {path}": dataclasses.replace(source, path=path) for path in manifests}


def _manifests_in(source: Source) -> list[str]:
    """Returns the items of a list of manifests. Any other source has none."""
    paths = source.path
    if not isinstance(paths, list | tuple) or any(is_named_as_sound(without_signature(str(one))) for one in paths):
        return []
    return list(map(str, paths))


def _default_name(source: Source) -> str:
    if isinstance(source.path, str):
        return source.path
    return "table" if is_table(source) else "+".join(_manifests_in(source)) or "files"


def is_table(source: Source) -> bool:
    return isinstance(source.path, pa.Table)


def _without_credentials(source: Source, paths: Paths) -> Source:
    path: Any = source.path
    if not is_table(source):
        path = paths.without_credentials(path) if isinstance(path, str) else list(map(paths.without_credentials, path))
    joins = []
    for join in source.joins:
        if isinstance(join.path, str):
            join = dataclasses.replace(join, path=paths.without_credentials(join.path))
        joins.append(join)
    segments = source.segment_options
    if segments:
        segments = dataclasses.replace(segments, path=list(map(paths.without_credentials, segments.paths)))
    root = source.root and paths.without_credentials(str(source.root))
    return dataclasses.replace(source, path=path, join=joins, segments=segments, root=root)


def open_source(
    source: Source,
    paths: Paths,
    cache: Cache,
    options: Manifest,
    wants_audio: bool,
    label_file: LabelFile,
    audio_root: str | None = None,
) -> Table:
    """`label_file` returns the file that labels the Kaldi data in a folder, or None to use the folder's own."""
    name, path, paths = str(source.name), source.path, paths if source.root is None else paths.under(str(source.root))
    find_tars = functools.partial(_tars_apart, paths, options, audio_root if source.root is None else None)
    remote = paths.remote_manifests()
    if isinstance(path, pa.Table):
        table = read_arrow(cache, remote.store, name, path, options)
    elif not isinstance(path, str):
        table = _files(name, list(map(str, path)), paths, cache, options)  # type: ignore[arg-type]
    elif url := paths.url(path):
        listed = remote.table(name, url, options, wants_audio, label_file, find_tars)
        table = _files(name, [path], paths, cache, options) if listed is None else listed
    else:
        found = paths.manifest(path)
        folder = found if found.is_dir() else found.parent
        site = Site(remote.store, LocalPlace(folder), find_tars(found, str(folder)))
        table = read_speech_manifest(cache, name, found, options, wants_audio, label_file(folder), site)
    table.root = None if source.root is None else paths.given_root
    return table


def _tars_apart(paths: Paths, options: Manifest, audio_root: str | None, manifest: Path, folder: str) -> str | None:
    """Returns the folder of a NeMo manifest's tars, unless it is the usual one. It looks where a row would."""
    if options.format not in ("auto", "nemo") or not (manifest.is_dir() or manifest.name.endswith(_JSON_SUFFIXES)):
        return None
    shard = next(map(first_shard, nemo_manifests(manifest)), None)
    if shard is None:
        return None
    usual = tar_folder(folder)
    places = [usual, paths.given_root]
    if audio_root:
        places.insert(0, paths.url(audio_root) or paths.local(audio_root))
    folders = list(dict.fromkeys(str(place).rstrip("/") for place in places if place))
    for place in folders:
        tar = os.path.join(place, shard)
        if paths.remote_manifests().exists(tar) if is_url(tar) else os.path.exists(tar):
            return None if place == usual else place
    # Its reader can tell a tar that is missing from one that is denied.
    if is_url(usual):
        return None
    raise ManifestError(
        f"{manifest} has its audio in {shard}, but there is no such file in {' or '.join(folders)}. "
        "Set data.audio_root to the folder of its tars."
    )


def _files(name: str, files: list[str], paths: Paths, cache: Cache, options: Manifest) -> Table:
    if other := next((file for file in files if not is_named_as_sound(file)), None):
        raise SettingsError(
            f"The source {name} is a list with {other!r} in it, which has no audio extension. A Source takes a list "
            "of audio files or a list of manifests, but not both. Make a Source for each kind."
        )
    located = [(file, paths.url(file) or str(paths.local(file))) for file in files]
    return read_audio_files(cache, name, Path(f"the list {name!r}"), located, options)
