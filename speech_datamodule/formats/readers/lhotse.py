"""Reads Lhotse's cuts, its Shar folders, or its supervisions with the recordings file beside them."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import (
    require,
)
from speech_datamodule.formats.parsers.json_blocks import Block, json_parts
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.parsers.parts import from_parts
from speech_datamodule.formats.parsers.records import Records, renamed
from speech_datamodule.formats.readers.columns import with_users
from speech_datamodule.formats.readers.lhotse_columns import plain_cuts
from speech_datamodule.formats.readers.lhotse_cuts import Cut, Record, Refusal, field
from speech_datamodule.formats.readers.lhotse_shar import SharFields, shar_files
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.facts import PROBLEM, Reading
from speech_datamodule.util.errors import ManifestError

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


def lhotse_files(path: Path) -> list[Path]:
    if pair := _pair(path):
        return list(pair)
    return [file for cuts, fields in shar_files(path).items() for file in (cuts, *fields.values())]


def read_lhotse(path: Path, options: Manifest) -> Reading:
    names, pair = with_users(_NAMES, options), _pair(path)
    recordings = {str(record.get("id")): record for _, record in json_records(pair[1])} if pair else {}
    # With "auto", the first cut decides for all.
    uses_features = {"features": True, "recording": False}.get(options.lhotse_source)
    shifts, ignores_features = set[float](), False
    makers = set[str]()

    def as_cut(supervision: Record) -> Record:
        if (recording := recordings.get(name := field(supervision, "recording_id", str))) is None:
            raise Refusal(f"its recording {name!r} is unknown. Add it to the recordings")
        return supervision | {"recording": recording, "supervisions": [supervision | {"start": 0}]}

    def row(record: Record) -> dict[str, Any]:
        nonlocal uses_features, ignores_features
        cut = Cut(as_cut(record) if pair else record)
        uses_features = not cut.has("recording") if uses_features is None else uses_features
        if cut.has("features") and not uses_features:
            ignores_features = True
        signal = cut.stored_features() if uses_features else cut.audio()
        if uses_features:
            shifts.add(cut.frame_shift)
            makers.add(cut.features_from)
        return renamed(cut.annotations(), names) | signal

    def rows(apart: SharFields, records: Records) -> Records:
        for place, record in records:
            try:
                yield place, row(apart.added_to(dict(record))) | {"id": field(record, "id", str | int)}
            except Refusal as refusal:
                yield f"{place}, id {record.get('id')!r}", {"id": record.get("id"), PROBLEM: str(refusal)}

    def from_block(apart: SharFields, block: Block) -> Part:
        nonlocal ignores_features
        require(not pair and not apart.files and uses_features is False)
        part = plain_cuts(block, names)
        if "features" in block.fields and block.fields["features"].null_count < len(block):
            ignores_features = True
        return part

    def parts(file: Path) -> Iterator[Part]:
        apart = SharFields(files[file])
        # The first cut must have decided before blocks are read in parallel.
        list(rows(apart, itertools.islice(json_records(file), 1)))
        prefix = f"{file.name}, " if path.is_dir() else ""
        return json_parts(file, functools.partial(from_block, apart), functools.partial(rows, apart), prefix)

    files = {pair[0]: {}} if pair else shar_files(path)
    columns, facts = from_parts(pair[0] if pair else path, itertools.chain.from_iterable(map(parts, files)))
    if len(shifts) > 1:
        raise ManifestError(f"{path} has features with the frame shifts {sorted(shifts)}. Keep one kind in a manifest.")
    facts.counts_frames, facts.frame_seconds = bool(shifts), min(shifts, default=None)
    facts.features_from = " and ".join(sorted(makers - {""}))
    facts.audio_folders = (
        [""] if any(file.suffix == ".tar" for fields in files.values() for file in fields.values()) else []
    )
    if ignores_features and options.lhotse_source == "auto":
        facts.notes.append(
            "has stored features, which are ignored: its recordings are read. To use the features, set "
            "data.manifest.lhotse_source=features. To silence this warning, set it to recording."
        )
    return columns, facts
