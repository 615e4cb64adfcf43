"""Opens a source as a table of all its rows, whether it is local, remote or in memory."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from speech_datamodule.cache import Cache
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.arrow_tables import read_arrow
from speech_datamodule.manifests.formats import read_speech_manifest
from speech_datamodule.manifests.plain_audio import read_audio_files
from speech_datamodule.manifests.table import Table
from speech_datamodule.source import Manifest, Source
from speech_datamodule.storage.locations import is_named_as_sound

LabelFile = Callable[[Path | str], Path | None]


def open_source(
    source: Source, paths: Paths, cache: Cache, options: Manifest, wants_audio: bool, label_file: LabelFile
) -> Table:
    """`label_file` returns the file that labels the Kaldi data in a folder, or None to use the folder's own."""
    name, path, paths = str(source.name), source.path, paths if source.root is None else paths.under(str(source.root))
    if isinstance(path, pa.Table):
        table = read_arrow(cache, name, path, options)
    elif not isinstance(path, str):
        table = _files(name, list(map(str, path)), paths, cache, options)  # type: ignore[arg-type]
    elif url := paths.url(path):
        remote = paths.remote_manifests().table(name, url, options, wants_audio, label_file)
        table = _files(name, [path], paths, cache, options) if remote is None else remote
    else:
        found = paths.manifest(path)
        labels = label_file(found if found.is_dir() else found.parent)
        table = read_speech_manifest(cache, name, found, options, wants_audio, labels)
    table.root = None if source.root is None else paths.given_root
    return table


def _files(name: str, files: list[str], paths: Paths, cache: Cache, options: Manifest) -> Table:
    if other := next((file for file in files if not is_named_as_sound(file)), None):
        raise SettingsError(
            f"The source {name} is a list with {other!r} in it, which has no audio extension. A Source takes a list "
            "of audio files or a list of manifests, but not both. Make a Source for each kind."
        )
    located = [(file, paths.url(file) or str(paths.local(file))) for file in files]
    return read_audio_files(cache, name, Path(f"the list {name!r}"), located, options)
