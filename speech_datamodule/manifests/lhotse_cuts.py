"""One Lhotse cut as a row: its annotations, and its audio or its stored features."""

import math
import os
from collections.abc import Mapping
from typing import Any

from speech_datamodule.manifests.facts import FILL, GAIN, INNER_SECONDS, LOWEST_RATE, SPEED, VIEW_START

Record = dict[str, Any]

_TOLERANCE_SECONDS = 0.02
_CHUNK_FRAMES = 500
_KINDS: dict[Any, str] = {str: "text", list: "a list", dict: "an object"}


class Refusal(Exception):
    """Why a cut cannot be used, and the remedy."""


def _unsupported(what: str, remedy: str = "Write it out first, as with CutSet.save_audios") -> Refusal:
    return Refusal(f"it uses {what}, which cannot be honoured here. {remedy}")


def field(record: Any, name: str, kind: Any, default: Any = None) -> Any:
    """With no default, the field is required."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is not None:
        return default
    is_number = type(value) in (int, float) and abs(value) < 1e12  # type: ignore[arg-type]
    if not (is_number if kind is float else isinstance(value, kind)):
        found = (
            "missing or null" if value is None else f"{str(value)[:40]!r}, which is not {_KINDS.get(kind, 'a number')}"
        )
        raise Refusal(f"its {name} is {found}. Fix that field, or export the manifest again")
    return value


def _positive(record: Any, name: str) -> float:
    if (value := field(record, name, float)) <= 0:
        raise Refusal(f"its {name} is {value}. Make it more than 0, or export the manifest again")
    return value


class Cut:
    """A plain cut, or one that is padded. `in_tars` is where a Shar folder has each cut's recording and features."""

    def __init__(self, record: Record, in_tars: Mapping[str, Mapping[str, str]]) -> None:
        self._in_tars = {kind: places.get(str(record.get("id"))) for kind, places in in_tars.items()}
        self._padding: Record | None = None
        self._custom = field(record, "custom", dict, {})
        self._cut, self._before, self._seconds = self._without_padding(record, record.get("type"))

    def has(self, name: str) -> bool:
        return bool(self._cut.get(name))

    def _without_padding(self, cut: Record, kind: Any) -> tuple[Record, float, float]:
        """The cut inside, the seconds before it, and the seconds of the whole."""
        if kind in (None, "MonoCut", "MultiCut", "Cut") and "tracks" not in cut:
            return cut, 0, field(cut, "duration", float)
        if kind not in (None, "MixedCut"):
            raise _unsupported(f"the type {kind}")
        found, ends = [], []
        for track in field(cut, "tracks", list, []):
            inner, offset = field(track, "cut", dict), field(track, "offset", float, 0)
            if (inner_kind := track.get("type", inner.get("type"))) == "PaddingCut":
                self._padding, seconds = inner, field(inner, "duration", float)
            else:
                inner, before, seconds = self._without_padding(inner, inner_kind)
                found.append((inner, offset + before, track.get("snr") is not None or track.get("mute")))
            ends.append(offset + seconds)
        if len(found) != 1 or found[0][2] or cut.get("transforms"):
            raise _unsupported("a MixedCut that is more than one padded cut")
        return found[0][0], found[0][1], max(ends)

    # Text, speaker and the rest

    def annotations(self) -> Record:
        supervisions = sorted(field(self._cut, "supervisions", list, []), key=lambda one: field(one, "start", float))
        for supervision in supervisions:
            overrun = supervision["start"] + field(supervision, "duration", float) - self._cut["duration"]
            if max(-supervision["start"], overrun) > _TOLERANCE_SECONDS:
                raise _unsupported(
                    "a supervision that runs outside the cut", "Cut with trim_to_supervisions(keep_overlapping=False)"
                )
        customs, fields = [field(one, "custom", dict, {}) for one in supervisions], {}
        # A field on which the supervisions differ is a list, with a value for each.
        for name in {name for custom in customs for name in custom}:
            values = [custom.get(name) for custom in customs]
            fields[name] = values[0] if values.count(values[0]) == len(values) else values
        fields |= field(self._cut, "custom", dict, {}) | self._custom
        for name in ("speaker", "language", "gender"):
            stated = {field(one, name, str | int) for one in supervisions if one.get(name) is not None}
            if len(stated) == 1:
                fields[name] = stated.pop()
        if texts := [field(one, "text", str) for one in supervisions if one.get("text") is not None]:
            fields["text"] = " ".join(filter(None, texts))
        return fields

    # Audio

    def audio(self) -> Record:
        if not self.has("recording"):
            raise Refusal("it has no recording. Set data.manifest.lhotse_source=features, if every cut has features")
        recording = field(self._cut, "recording", dict)
        row = {"start": field(self._cut, "start", float), "duration": self._seconds} | self._source(recording)
        transforms = _transforms(recording)
        # A view has exactly the number of samples that Lhotse gives, however resampling rounds it.
        if transforms or self._padding:
            row |= transforms | {INNER_SECONDS: self._cut["duration"], VIEW_START: -self._before}
        return row

    def _source(self, recording: Record) -> Record:
        channel = field(self._cut, "channel", int | list, 0)
        channels = sorted(set(map(str, channel if isinstance(channel, list) else [channel])))
        for source in field(recording, "sources", list):
            held = list(map(str, field(source, "channels", list)))
            if channels == sorted(held):
                return {"audio": self._location(source)}
            if len(channels) == 1 and channels[0] in held:
                return {"audio": self._location(source), "channel": held.index(channels[0])}
        raise _unsupported(
            f"the channels [{', '.join(channels)}], neither one channel nor all of one file", "Use MultiCut.to_mono"
        )

    def _location(self, source: Record) -> str:
        kind = field(source, "type", str)
        if kind == "shar":
            return self._in_tar("recording")
        if kind not in ("file", "url", "command"):
            raise _unsupported(f"an audio source of the type {kind!r}")
        return field(source, "source", str) + (" |" if kind == "command" else "")

    def _in_tar(self, kind: str) -> str:
        if not (location := self._in_tars.get(kind)):
            what = "audio" if kind == "recording" else kind
            raise _unsupported(f"Shar {what} that is not beside it", f"Put the {kind} tar of the same number there")
        return location

    # Stored features

    @property
    def frame_shift(self) -> float:
        return _positive(self._cut["features"], "frame_shift")

    def stored_features(self) -> Record:
        if not self.has("features"):
            raise Refusal("it has no stored features. Compute them, or set data.manifest.lhotse_source=recording")
        features = field(self._cut, "features", dict)
        first = self._frames(field(self._cut, "start", float) - field(features, "start", float, 0))
        count = self._frames(self._cut["duration"])
        if first < 0 or count < 1:
            raise Refusal("it starts before its features do, or is shorter than a frame. Compute the features again")
        row: Record = {"audio": self._place_of(features, first, count), "n_frames": self._frames(self._seconds)}
        if self._padding:
            row |= {INNER_SECONDS: count * self.frame_shift, VIEW_START: -self._frames(self._before) * self.frame_shift}
            row[FILL] = field(self._padding, "feat_value", float)
        return row

    def _frames(self, seconds: float) -> int:
        """As Lhotse counts them."""
        rate = _positive(self._cut["features"], "sampling_rate")
        hop = max(1, round(self.frame_shift * rate))
        return (round(seconds * rate) + hop // 2) // hop

    def _place_of(self, features: Record, first: int, count: int) -> str:
        kind = field(features, "storage_type", str)
        if kind == "shar":
            return self._in_tar("features")
        if kind not in ("numpy_files", "lilcom_files", "lilcom_url", "lilcom_chunky", "kaldiio"):
            raise _unsupported(f"features stored as {kind}", "Copy them to lilcom_chunky with CutSet.copy_feats")
        path, key = field(features, "storage_path", str), field(features, "storage_key", str)
        if kind == "kaldiio" and path.endswith(".scp"):
            raise _unsupported("features that are listed in a Kaldi scp", "Name the Kaldi folder itself")
        if kind != "lilcom_chunky":
            path = path if kind == "kaldiio" else os.path.join(path, key.lstrip("/"))
            is_whole = (first, count) == (0, features.get("num_frames")) and not kind.startswith("lilcom")
            return path if is_whole else f"{path}[{first}:{first + count - 1}]"
        if not all(map(str.isdecimal, cells := key.split(","))):
            raise Refusal(f"its storage_key is {key[:40]!r}, which is not a list of sizes. Export the manifest again")
        offset, *sizes = map(int, cells)
        passed, first = divmod(first, _CHUNK_FRAMES)
        needed = ",".join(map(str, sizes[passed : passed + math.ceil((first + count) / _CHUNK_FRAMES)]))
        return f"{path}:{offset + sum(sizes[:passed])}[{first}:{first + count - 1};{needed}]"


def _transforms(recording: Record) -> Record:
    """Any chain of them comes down to one speed, one gain, and the lowest rate that the sound has passed through."""
    transforms = field(recording, "transforms", list, [])
    names = [field(transform, "name", str) for transform in transforms]
    if unknown := [name for name in names if name not in ("Resample", "Speed", "Volume")]:
        raise _unsupported(f"the transforms {unknown}")
    if not transforms:
        return {}
    rate, speed, gain, lowest = _positive(recording, "sampling_rate"), 1.0, 1.0, math.inf
    for name, transform in zip(names, transforms, strict=True):
        arguments = field(transform, "kwargs", dict)
        if name == "Resample":
            lowest = min(lowest, _positive(arguments, "target_sampling_rate"))
        elif name == "Speed":
            factor = max(1, round(rate * _positive(arguments, "factor"))) / rate
            speed, lowest = speed * factor, lowest * factor
        else:
            gain *= field(arguments, "factor", float)
    return {SPEED: speed, GAIN: gain, LOWEST_RATE: min(lowest, rate)}
