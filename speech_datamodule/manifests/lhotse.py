"""Lhotse's cuts, its Shar folders, or its supervisions with the recordings file beside them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import Names, with_users
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.json_records import json_records
from speech_datamodule.manifests.lhotse_shar import cut_files, shar_audio, shar_members
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.source import Manifest

Record = dict[str, Any]

_TOLERANCE_SECONDS = 0.02
_NAMES = {
    **{name: [name] for name in ("text", "source_text", "speaker", "label")},
    "source_language": ["language"],
    "target_language": ["language"],
}


class _Refusal(Exception):
    def __init__(self, what: str, remedy: str = "Write it out first, as with CutSet.save_audios") -> None:
        super().__init__(f"it uses {what}, which cannot be honoured here. {remedy}.")


def _pair(path: Path) -> tuple[Path, Path] | None:
    """The supervisions and the recordings, if either was named."""
    if path.is_dir():
        return None
    first = next((record for _, record in json_records(path)), {})
    if "sources" in first:
        return _beside(path, "recordings", "supervisions"), path
    if "recording_id" in first:
        return path, _beside(path, "supervisions", "recordings")
    return None


def name_of_other_half(name: str) -> str:
    """Of the recordings that go with these supervisions, or the reverse."""
    ours, other = ("supervisions", "recordings") if "supervisions" in name else ("recordings", "supervisions")
    return name.replace(ours, other)


def _beside(path: Path, ours: str, other: str) -> Path:
    beside = path.with_name(name_of_other_half(path.name))
    if beside == path or not beside.exists():
        raise ManifestError(f"{path} holds Lhotse {ours}. Put the {other} beside it, named alike but for that word.")
    return beside


def lhotse_files(path: Path) -> list[Path]:
    if pair := _pair(path):
        return list(pair)
    cuts = cut_files(path)
    return [*cuts, *filter(None, map(shar_audio, cuts))]


def read_lhotse(path: Path, options: Manifest) -> Reading:
    names = with_users(_NAMES, options)
    pair = _pair(path)
    recordings = {record.get("id"): record for _, record in json_records(pair[1])} if pair else {}

    def as_cut(supervision: Record) -> Record:
        if (recording := recordings.get(supervision["recording_id"])) is None:
            raise _Refusal(f"the unknown recording {supervision['recording_id']!r}", "Add it to the recordings")
        return supervision | {"recording": recording, "supervisions": [supervision | {"start": 0}]}

    def rows(file: Path) -> Iterator[tuple[str, Record]]:
        in_tar = shar_members(file)
        for place, record in json_records(file):
            try:
                row = _row(as_cut(record) if pair else record, names, in_tar)
            except _Refusal as refusal:
                raise ManifestError(f"{file}, {place}, id {record.get('id')!r}: {refusal}") from None
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise ManifestError(
                    f"{file}, {place}: a field is missing or wrong ({error}). Export it again."
                ) from None
            yield (f"{file.name}, {place}" if path.is_dir() else place), row

    if pair:
        return from_records(pair[0], rows(pair[0]))
    return from_records(path, (row for file in cut_files(path) for row in rows(file)))


def _row(cut: Record, names: Names, in_tar: dict[str, str]) -> Record:
    _refuse_processing(cut)
    supervisions = sorted(cut.get("supervisions", []), key=lambda supervision: supervision["start"])
    for supervision in supervisions:
        overrun = supervision["start"] + supervision["duration"] - cut["duration"]
        if max(-supervision["start"], overrun) > _TOLERANCE_SECONDS:
            raise _Refusal(
                "a supervision that runs outside the cut", "Cut with trim_to_supervisions(keep_overlapping=False)"
            )
    fields = _custom_fields(supervisions) | (cut.get("custom") or {})
    for name in ("speaker", "language", "gender"):
        values = {supervision.get(name) for supervision in supervisions} - {None}
        if len(values) == 1:
            fields[name] = values.pop()
    if texts := [supervision["text"] for supervision in supervisions if supervision.get("text") is not None]:
        fields["text"] = " ".join(filter(None, texts))
    span = {"id": cut["id"], "start": float(cut["start"]), "duration": cut["duration"]}
    return renamed(fields, names) | span | _audio(cut, in_tar)


def _refuse_processing(cut: Record) -> None:
    if cut.get("type", "MonoCut") not in ("MonoCut", "MultiCut", "Cut"):
        raise _Refusal(f"the type {cut['type']}")
    if not cut.get("recording"):
        raise _Refusal("stored features with no recording", "Use cuts that still have their recordings")
    transforms = [transform["name"] for transform in cut["recording"].get("transforms") or []]
    if "Speed" in transforms:
        raise _Refusal(f"the transforms {transforms}", "Use the unperturbed cuts, with data/augment=speed")
    if transforms == ["Resample"]:
        raise _Refusal(f"the transforms {transforms}", "Use the cuts from before it, and set data.features.sample_rate")
    if transforms:
        raise _Refusal(f"the transforms {transforms}")


def _custom_fields(supervisions: list[Record]) -> Record:
    """A field on which the supervisions differ is a list, with a value for each."""
    customs = [supervision.get("custom") or {} for supervision in supervisions]
    fields = {}
    for name in {name for custom in customs for name in custom}:
        values = [custom.get(name) for custom in customs]
        fields[name] = values[0] if values.count(values[0]) == len(values) else values
    return fields


def _audio(cut: Record, in_tar: dict[str, str]) -> Record:
    channel = cut.get("channel", 0)
    channels = set(channel) if isinstance(channel, list) else {channel}
    for source in cut["recording"]["sources"]:
        if channels == set(source["channels"]):
            return {"audio": _location(source, in_tar.get(cut["id"]))}
        if len(channels) == 1 and channels < set(source["channels"]):
            index = source["channels"].index(channels.pop())
            return {"audio": _location(source, in_tar.get(cut["id"])), "channel": index}
    raise _Refusal(f"the channels {sorted(channels)}, neither one channel nor all of one file", "Use MultiCut.to_mono")


def _location(source: Record, in_tar: str | None) -> str:
    if source["type"] in ("file", "url"):
        return source["source"]
    if source["type"] == "command":
        return f"{source['source']} |"
    if source["type"] != "shar":
        raise _Refusal(f"an audio source of the type {source['type']!r}")
    if in_tar is None:
        raise _Refusal("Shar audio that is not beside it", "Put the recording tar of the same number there")
    return in_tar
