"""Opens a source as a table of all its rows, whether it is local, remote or in memory."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from speech_datamodule.cache import Cache
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.manifests.arrow_tables import read_arrow
from speech_datamodule.manifests.formats import read_speech_manifest
from speech_datamodule.manifests.nemo import first_shard, nemo_manifests, tar_folder
from speech_datamodule.manifests.plain_audio import read_audio_files
from speech_datamodule.manifests.table import Table
from speech_datamodule.source import Manifest, Source
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.urls import is_url

LabelFile = Callable[[Path | str], Path | None]
_JSON_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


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
    if isinstance(path, pa.Table):
        table = read_arrow(cache, name, path, options)
    elif not isinstance(path, str):
        table = _files(name, list(map(str, path)), paths, cache, options)  # type: ignore[arg-type]
    elif url := paths.url(path):
        remote = paths.remote_manifests().table(name, url, options, wants_audio, label_file, find_tars)
        table = _files(name, [path], paths, cache, options) if remote is None else remote
    else:
        found = paths.manifest(path)
        folder = found if found.is_dir() else found.parent
        tars = find_tars(found, str(folder))
        if tars and is_url(tars):
            table = Table(
                name, found, paths.remote_manifests().nemo_table(name, str(found), found, options, tars).cached
            )
        else:
            table = read_speech_manifest(cache, name, found, options, wants_audio, label_file(folder), tars)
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
