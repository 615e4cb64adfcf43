"""Reads Lhotse's cuts, its Shar folders, or its supervisions with the recordings file beside them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import (
    require,
)
from speech_datamodule.formats.parsers.json_blocks import Block, json_parts
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.parsers.parts import from_parts
from speech_datamodule.formats.parsers.records import Records, renamed
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.columns import with_users
from speech_datamodule.formats.readers.lhotse_columns import plain_cuts
from speech_datamodule.formats.readers.lhotse_cuts import Cut, Record, Refusal, field
from speech_datamodule.formats.readers.lhotse_shar import SharFields, Tar, indexed_tars, shar_files
from speech_datamodule.formats.shards.store import Rows, Sharded, ShardStore, with_digest
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table import segment_cells
from speech_datamodule.table.blocks import Part, first_where
from speech_datamodule.table.facts import PROBLEM, TEXT_PROBLEM, Facts, Reading
from speech_datamodule.util.cache import file_version
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import reading

_NAMES = {
    **{name: [name] for name in ("text", "source_text", "speaker", "label")},
    "source_language": ["language"],
    "target_language": ["language"],
}


def _pair(path: Path) -> tuple[Path, Path] | None:
    """Returns the supervisions and the recordings if `path` is either of them, and otherwise None."""
    if path.is_dir():
        return None
    first = next((record for _, record in json_records(path)), {})
    if "storage_type" in first:
        raise ManifestError(
            f"{path} is a Lhotse manifest of features alone, with no utterances or text. Name the cuts that use "
            "them, which CutSet.from_manifests(features=..., supervisions=...) makes."
        )
    if "sources" in first:
        return _beside(path, "recordings", "supervisions"), path
    if "recording_id" in first:
        return path, _beside(path, "supervisions", "recordings")
    return None


def name_of_other_half(name: str) -> str:
    """Returns the name of the recordings file that goes with a supervisions file, or the reverse."""
    ours, other = ("supervisions", "recordings") if "supervisions" in name else ("recordings", "supervisions")
    return name.replace(ours, other)


def _beside(path: Path, ours: str, other: str) -> Path:
    beside = path.with_name(name_of_other_half(path.name))
    if beside == path or not beside.exists():
        raise ManifestError(
            f"{path} holds Lhotse {ours}. Put the {other} beside it, under the same name with "
            f"{other!r} in place of {ours!r}."
        )
    return beside


def manifests(path: Path, store: ShardStore, folder: Place, options: Manifest) -> tuple[list[Path], Sharded]:
    """Returns the files that are read whole, and what reads them. `folder` has the tars, also if `path` is a copy."""
    pair = _pair(path)
    files = {pair[0]: {}} if pair else shar_files(path, folder)
    tars = indexed_tars(store, files, folder)
    whole = [file for cuts, fields in files.items() for file in (cuts, *fields.values()) if file not in tars]
    described = dict(zip(whole, store.manifests(whole, folder), strict=True)) if tars else {}

    def read() -> Reading:
        recordings = {str(record.get("id")): record for _, record in json_records(pair[1])} if pair else None
        shards = []
        for cuts, fields in files.items():
            own = [with_digest(described[file], file) for file in (cuts, *fields.values()) if file in described]
            shards.append(_Cuts(cuts, path.is_dir(), fields, store, tars, own, recordings, options))
        uses_features = {"features": True, "recording": False}.get(options.lhotse_source)
        if uses_features is None:
            # The first cut decides for all.
            uses_features = next((one for shard in shards for one in shard.lack_recordings()), False)
        summaries: list[dict[str, Any]] = []
        parts = store.parts([shard.rows(uses_features) for shard in shards], summaries)
        columns, facts = from_parts(pair[0] if pair else path, parts)
        _add_summaries(path, facts, summaries, options)
        _complete_segments(columns, facts)
        facts.audio_folders = [""] if tars else []
        facts.format = "lhotse"
        return columns, facts

    key = [[[tar.shard, tar.entry.key] for tar in tars.values()], list(described.values())]
    return list(pair or whole), Sharded(key, read)


def _complete_segments(columns: dict[str, Any], facts: Facts) -> None:
    """A cut that is all one supervision lists no segments, which is enough unless other cuts do."""
    cells = columns.get(segment_cells.COLUMN)
    if cells is None:
        return
    if first_where(cells, lambda some: pc.not_equal(some, "[]")) is None:
        del columns[segment_cells.COLUMN], facts.headers[segment_cells.FIELD]
        return
    rows = np.flatnonzero(pc.equal(cells, "null"))
    if not len(rows):
        return
    if "duration" in columns:
        seconds = columns["duration"].take(rows).to_numpy()
    else:
        seconds = columns["n_frames"].take(rows).to_numpy() * (facts.frame_seconds or 0)
    words = [columns[name].take(rows) if name in columns else pa.repeat("", len(rows)) for name in ("speaker", "text")]
    fields = [rows, np.zeros(len(rows)), np.nan_to_num(seconds).clip(0), *words, np.full(len(rows), -1)]
    own = pa.table(fields, segment_cells.SCHEMA.names).cast(segment_cells.SCHEMA)
    columns[segment_cells.COLUMN] = pc.if_else(
        pc.equal(cells, "null"), segment_cells.as_cells(own, np.ones(len(cells), bool)), cells
    )


def _add_summaries(path: Path, facts: Facts, summaries: list[dict[str, Any]], options: Manifest) -> None:
    shifts = sorted({shift for summary in summaries for shift in summary["shifts"]})
    if len(shifts) > 1:
        raise ManifestError(f"{path} has features with the frame shifts {shifts}. Keep one kind in a manifest.")
    facts.counts_frames = bool(shifts)
    facts.frame_seconds = min(shifts, default=None)
    facts.features_from = " and ".join(sorted({maker for one in summaries for maker in one["makers"] if maker}))
    if any(summary["ignores_features"] for summary in summaries) and options.lhotse_source == "auto":
        facts.notes.append(
            "has stored features, which are ignored: its recordings are read. To use the features, set "
            "data.manifest.lhotse_source=features. To silence this warning, set it to recording."
        )


@dataclasses.dataclass
class _Cuts:
    """One file of cuts with its Shar fields, or of supervisions with their `recordings`."""

    file: Path
    is_one_of_several: bool
    fields: dict[str, Path]
    store: ShardStore
    tars: dict[Path, Tar]
    manifests: list[Shard]
    recordings: dict[str, Record] | None
    options: Manifest

    def lack_recordings(self) -> Iterator[bool]:
        """Yields that for each usable cut."""
        apart = SharFields(self.store, self.fields, self.tars, self.manifests)
        for _, record in json_records(self.file):
            with contextlib.suppress(Refusal):
                yield not self._cut(record, apart).has("recording")

    def rows(self, uses_features: bool) -> Rows:
        shifts: set[float] = set()
        makers: set[str] = set()
        ignores_features = False
        names = with_users(_NAMES, self.options)

        def row(place: str, record: Mapping[str, Any], apart: SharFields) -> dict[str, Any]:
            nonlocal ignores_features
            cut = self._cut(record, apart)
            if cut.has("features") and not uses_features:
                ignores_features = True
            signal = cut.stored_features() if uses_features else cut.audio()
            if uses_features:
                shifts.add(cut.frame_shift)
                makers.add(cut.features_from)
            cells = renamed(cut.annotations(), names) | signal | apart.cells(record)
            if cut.text_problem:
                cells[TEXT_PROBLEM] = f"{place}, id {record.get('id')!r}: {cut.text_problem}"
            return cells

        def rows(apart: SharFields, records: Records) -> Records:
            for place, record in records:
                try:
                    yield place, row(place, record, apart) | {"id": field(record, "id", str | int)}
                except Refusal as refusal:
                    yield f"{place}, id {record.get('id')!r}", {"id": record.get("id"), PROBLEM: str(refusal)}

        def from_block(block: Block) -> Part:
            nonlocal ignores_features
            require(self.recordings is None and not self.fields and not uses_features)
            part = plain_cuts(block, names)
            if "features" in block.fields and block.fields["features"].null_count < len(block):
                ignores_features = True
            return part

        def parts() -> Iterator[Part]:
            apart = SharFields(self.store, self.fields, self.tars, self.manifests)
            prefix = f"{self.file.name}, " if self.is_one_of_several else ""
            return json_parts(self.file, from_block, functools.partial(rows, apart), prefix)

        def summary() -> dict[str, Any]:
            return {"shifts": list(shifts), "makers": list(makers), "ignores_features": ignores_features}

        versions = [self._version(file) for file in (self.file, *self.fields.values())]
        return Rows(
            ["lhotse", versions, self.manifests, uses_features, self.options.mapping, self.options.ignore],
            parts,
            summary,
        )

    def _version(self, file: Path) -> list[Any]:
        if file in self.tars:
            return [self.tars[file].shard, self.tars[file].entry.key]
        with reading(file):
            return [file.name, file_version(file)]

    def _cut(self, record: Mapping[str, Any], apart: SharFields) -> Cut:
        if self.recordings is None:
            return Cut(apart.added_to(dict(record)))
        name = field(record, "recording_id", str)
        if name not in self.recordings:
            raise Refusal(f"its recording {name!r} is unknown. Add it to the recordings")
        return Cut({**record, "recording": self.recordings[name], "supervisions": [{**record, "start": 0}]})
