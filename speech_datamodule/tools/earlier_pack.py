"""What a new pack replaces in its folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.readers import fairseq
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.storage.outputs import Kind, Output, require_replaceable, starts_with
from speech_datamodule.table.facts import PACKED_FILES
from speech_datamodule.table.table import Table
from speech_datamodule.tools.normalizing import BESIDE_METADATA
from speech_datamodule.util.errors import SettingsError

# A zip whose first member is dated 1980 and named for a row, or an empty one.
_SHARD = Kind("a shard of a pack", starts_with(rb"(?s)PK\x03\x04.{6}\0\0!\0.{16}\d+\.|PK\x05\x06"))
_STATISTICS = Kind("the statistics of a pack", starts_with(rb"0 \0BDM "))


def replaced_files(pipeline: Pipeline, tables: dict[Path, Table]) -> dict[Path, list[Path]]:
    """Returns the files of the earlier pack at each new manifest's path. Raises if any other file is in the way."""
    found = {manifest: _files_in_the_way(manifest, table) for manifest, table in tables.items()}
    kinds = {path: kind for files in found.values() for path, kind in files.items()}
    if kinds:
        read = {os.path.realpath(path) for table in tables.values() for path in _files_read(pipeline, table)}
        for path, kind in kinds.items():
            if os.path.realpath(path) in read:
                raise SettingsError(f"The pack would overwrite its sources, such as {path}. Choose another output.")
            require_replaceable(path, kind)
    return {manifest: list(files) for manifest, files in found.items()}


def files_beside(pipeline: Pipeline, output: Path, manifests: Iterable[Path]) -> list[Output]:
    """Returns the maps and statistics of synthesis, which all the splits in the folder share."""
    kind = BESIDE_METADATA
    if others := sorted(set(output.glob("*.jsonl")) - set(manifests)):
        kind = Kind(f"this pack's alone: {others[0].name} may need it")
    beside = []
    for name, source in pipeline.config.files_beside_pack(pipeline).items():
        content = source.read_bytes()
        require_replaceable(output / name, kind, content=content)
        beside.append(Output(output / name, kind, content))
    return beside


def _files_in_the_way(manifest: Path, table: Table) -> dict[Path, Kind]:
    stem = re.escape(manifest.stem)
    kinds = {}
    if table.has("cmvn"):
        kinds[manifest.with_suffix(".cmvn.ark")] = _STATISTICS
    for suffix in (".tsv", ".jsonl"):
        kind = _manifest_kind(stem, suffix)
        path = manifest.with_suffix(suffix)
        # A pack in the other format has shards of the same names.
        if path == manifest or (path.is_file() and kind.recognises(path)):
            kinds[path] = kind
    for path in manifest.parent.iterdir():
        if re.fullmatch(rf"{stem}-\d{{9}}\.zip", path.name):
            kinds[path] = _SHARD
    return {path: kind for path, kind in kinds.items() if path.exists()}


def _manifest_kind(stem: str, suffix: str) -> Kind:
    """Its first row, if it has one, has no audio or is in a shard of its own name."""
    shard = rf"{stem}-\d{{9}}\.zip:"
    pattern = rf'\{{.*"feats": "{shard}'
    if suffix == ".tsv":
        pattern = rf'"?id"?\t.*\t"?{fairseq.VERSION_COLUMN}"?\n(\Z|[^\t]*\t("?{shard}|("")?\t))'
    return Kind("the manifest of a pack as it was written", starts_with(pattern.encode()), is_signed=True)


def _files_read(pipeline: Pipeline, table: Table) -> Iterator[Path]:
    """Yields the table's manifest, and every shard that a row may be read from."""
    yield Path(table.manifest)
    audio = getattr(table.columns["audio"], "dictionary", table.columns["audio"])
    shards = pc.extract_regex(audio, r"^(?P<shard>.*-\d{9}\.zip)").drop_null().field("shard")
    if table.has(PACKED_FILES):
        # A row's files are all in one shard.
        further = pc.extract_regex(table.columns[PACKED_FILES], r'"(?P<shard>[^"]*-\d{9}\.zip)')
        shards = pa.concat_arrays([shards, further.drop_null().field("shard")])
    for shard in pc.unique(shards).to_pylist():
        for folder in pipeline.speech.locator(table).folders:
            yield Path(folder, shard)
