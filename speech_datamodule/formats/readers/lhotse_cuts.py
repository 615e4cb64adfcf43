"""Turns one Lhotse cut into a row: its annotations, and its audio or its stored features."""

import itertools
import math
import os
from typing import Any

from speech_datamodule.formats.parsers.cells import decimal_problem
from speech_datamodule.table.facts import FILE_SECONDS, FILL, GAIN, INNER_SECONDS, LOWEST_RATE, SPEED, VIEW_START
from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS

Record = dict[str, Any]

# Neighbouring words whose times were marked loosely may overlap by this much.
_LOOSE_SECONDS = 0.2
_CHUNK_FRAMES = 500
_KINDS: dict[Any, str] = {
    str: "text",
    float: "a number",
    list: "a list",
    dict: "an object",
    str | int: "text or a whole number",
    int | list: "a whole number or a list",
}
# Lhotse's names for the extractors that data/features has too.
_EXTRACTORS = dict.fromkeys(("kaldi-fbank", "kaldifeat-fbank", "fbank"), "lhotse") | {"whisper-fbank": "whisper"}


class Refusal(Exception):
    """Why a cut cannot be used, and the remedy."""


def _unsupported(what: str, remedy: str = "Write it out first, as with CutSet.save_audios") -> Refusal:
    return Refusal(f"it uses {what}, which is not supported. {remedy}")


def field(record: Any, name: str, kind: Any, default: Any = None) -> Any:
    """With no default, the field is required."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is not None:
        return default
    is_number = type(value) in (int, float) and abs(value) < 1e12  # type: ignore[arg-type]
    if not (is_number if kind is float else isinstance(value, kind)):
        found = "missing or null" if value is None else f"{str(value)[:40]!r}, which is not {_KINDS[kind]}"
        is_decimal_name = type(value) is float and kind == str | int
        problem = decimal_problem(name, value) if is_decimal_name else f"{name} is {found}"  # type: ignore[arg-type]
        raise Refusal(f"its {problem}. Fix that field, or export the manifest again")
    return value


def _positive(record: Any, name: str) -> float:
    if (value := field(record, name, float)) <= 0:
        raise Refusal(f"its {name} is {value}. Make it more than 0, or export the manifest again")
    return value


class Cut:
    """A plain cut, or one that is padded."""

    def __init__(self, record: Record) -> None:
        self._paddings: list[Record] = []
        # Set by `annotations`.
        self.text_problem: str | None = None
        self._custom = field(record, "custom", dict, {})
        self._cut, self._before, self._seconds = self._without_padding(record, record.get("type"))

    def has(self, name: str) -> bool:
        return bool(self._cut.get(name))

    def _without_padding(self, cut: Record, kind: Any) -> tuple[Record, float, float]:
        """Returns the inner cut, the seconds of padding before it, and the seconds of the whole."""
        if kind in (None, "MonoCut", "MultiCut", "Cut") and "tracks" not in cut:
            return cut, 0, field(cut, "duration", float)
        if kind not in (None, "MixedCut"):
            raise _unsupported(f"the type {kind}")
        found, ends = [], []
        for track in field(cut, "tracks", list, []):
            inner, offset = field(track, "cut", dict), field(track, "offset", float, 0)
            if (inner_kind := track.get("type", inner.get("type"))) == "PaddingCut":
                self._paddings.append(inner)
                seconds = field(inner, "duration", float)
            else:
                inner, before, seconds = self._without_padding(inner, inner_kind)
                found.append((inner, offset + before, track.get("snr") is not None or track.get("mute")))
            ends.append(offset + seconds)
        if len(found) != 1 or found[0][2] or cut.get("transforms"):
            raise _unsupported("a MixedCut that is more than one padded cut")
        return found[0][0], found[0][1], round(max(ends), 8)

    # Text, speaker and the rest

    def annotations(self) -> Record:
        supervisions = sorted(field(self._cut, "supervisions", list, []), key=lambda one: field(one, "start", float))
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
        if isinstance(recording := self._cut.get("recording"), dict) and isinstance(recording.get("id"), str):
            fields.setdefault("recording_id", recording["id"])
        if not self._is_one_segment(supervisions):
            fields.setdefault("segments", list(map(self._as_segment, supervisions)))
        self.text_problem = self._problem_of_joining([one for one in supervisions if one.get("text")])
        if texts := [field(one, "text", str) for one in supervisions if one.get("text") is not None]:
            fields["text"] = "" if self.text_problem else " ".join(filter(None, texts))
        return fields

    def _is_one_segment(self, supervisions: list[Record]) -> bool:
        if len(supervisions) != 1:
            return False
        start = self._before + supervisions[0]["start"]
        end = start + field(supervisions[0], "duration", float)
        return max(abs(start), abs(end - self._seconds)) <= TOLERANCE_SECONDS

    def _as_segment(self, supervision: Record) -> Record:
        start = round(self._before + supervision["start"], 8)
        segment = {"start": start, "end": round(start + field(supervision, "duration", float), 8)}
        if supervision.get("speaker") is not None:
            segment["speaker"] = str(field(supervision, "speaker", str | int))
        if supervision.get("text") is not None:
            segment["text"] = field(supervision, "text", str)
        channels = _channels(self._cut, [0])
        own = _channels(supervision, channels)
        if len(channels) > 1 and len(own) == 1 and own[0] in channels:
            segment["channel"] = sorted(channels, key=lambda name: (len(name), name)).index(own[0])
        return segment

    def _problem_of_joining(self, supervisions: list[Record]) -> str | None:
        """Says why these texts are not the transcript of the whole cut. Its timed segments are good all the same."""
        for supervision in supervisions:
            overrun = supervision["start"] + field(supervision, "duration", float) - self._cut["duration"]
            if max(-supervision["start"], overrun) > TOLERANCE_SECONDS:
                return (
                    "it has a supervision that runs outside the cut, so its text does not match its audio. Set "
                    "data.long_form.seconds=30, or cut with trim_to_supervisions(keep_overlapping=False)"
                )
        return _two_texts_at_a_time(supervisions)

    # Audio

    def audio(self) -> Record:
        if not self.has("recording"):
            raise Refusal("it has no recording. Set data.manifest.lhotse_source=features, if every cut has features")
        recording = field(self._cut, "recording", dict)
        start, transforms = field(self._cut, "start", float), _transforms(recording)
        row = {"start": start, "duration": self._seconds} | self._source(recording)
        # A video's duration is that of its pictures.
        if recording.get("duration") is not None and not any(
            one.get("video") for one in recording["sources"] if isinstance(one, dict)
        ):
            speeds = (_positive(arguments, "factor") for name, arguments in transforms if name == "Speed")
            row[FILE_SECONDS] = field(recording, "duration", float) * math.prod(speeds)
        if not (transforms or self._paddings or "sampling_rate" in recording):
            return row
        rate = _positive(recording, "sampling_rate")
        row["duration"] = on_sample(self._seconds, rate)
        row |= _altered(transforms, rate, start) if transforms else {"start": on_sample(start, rate)}
        # A view has exactly the number of samples that Lhotse gives, however resampling rounds it.
        if transforms or self._paddings:
            row |= {INNER_SECONDS: on_sample(self._cut["duration"], rate), VIEW_START: -on_sample(self._before, rate)}
        return row

    def _source(self, recording: Record) -> Record:
        channels = _channels(self._cut, [0])
        for supervision in field(self._cut, "supervisions", list, []):
            if set(channels).isdisjoint(_channels(supervision, channels)):
                raise _unsupported("a supervision of another channel", "Drop it with CutSet.filter_supervisions")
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
            raise _unsupported("Shar audio that is not beside it", "Put the recording tar of the same number there")
        if kind not in ("file", "url", "command"):
            raise _unsupported(f"an audio source of the type {kind!r}")
        return field(source, "source", str) + (" |" if kind == "command" else "")

    # Stored features

    @property
    def frame_shift(self) -> float:
        return _positive(self._cut["features"], "frame_shift")

    @property
    def features_from(self) -> str:
        return _EXTRACTORS.get(str(self._cut["features"].get("type")), "")

    def stored_features(self) -> Record:
        if not self.has("features"):
            raise Refusal("it has no stored features. Compute them, or set data.manifest.lhotse_source=recording")
        features = field(self._cut, "features", dict)
        first = self._frames(field(self._cut, "start", float) - field(features, "start", float, 0))
        count = self._frames(self._cut["duration"])
        if first < 0 or count < 1:
            raise Refusal("it starts before its features do, or is shorter than a frame. Compute the features again")
        before, total = self._frames(self._before), self._frames(self._seconds)
        # Where rounding leaves a cut that is padded on the left one frame short, Lhotse repeats the last.
        repeats = before + count + 1 == total and self._seconds - self._before - self._cut["duration"] < 1e-6
        row: Record = {"audio": self._place_of(features, first, count, "+" * repeats), "n_frames": total}
        if self._paddings:
            fills = {field(padding, "feat_value", float) for padding in self._paddings}
            if len(fills) > 1:
                raise _unsupported(f"padding with the different values {sorted(fills)}", "Pad with one pad_feat_value")
            row |= {INNER_SECONDS: count * self.frame_shift, VIEW_START: -before * self.frame_shift, FILL: fills.pop()}
        return row

    def _frames(self, seconds: float) -> int:
        """Counts frames as Lhotse does."""
        rate = _positive(self._cut["features"], "sampling_rate")
        hop = max(1, round(self.frame_shift * rate))
        return (round(seconds * rate) + hop // 2) // hop

    def _place_of(self, features: Record, first: int, count: int, repeat: str) -> str:
        kind = field(features, "storage_type", str)
        if kind == "shar":
            if not features.get("storage_path"):
                raise _unsupported(
                    "Shar features that are not beside it", "Put the features tar of the same number there"
                )
            return features["storage_path"]
        if kind not in ("numpy_files", "lilcom_files", "lilcom_url", "lilcom_chunky", "kaldiio"):
            raise _unsupported(f"features stored as {kind}", "Copy them to lilcom_chunky with CutSet.copy_feats")
        path, key = field(features, "storage_path", str), field(features, "storage_key", str)
        if kind == "kaldiio" and path.endswith(".scp"):
            raise _unsupported("features that are listed in a Kaldi scp", "Name the Kaldi folder itself")
        if kind != "lilcom_chunky":
            path = path if kind == "kaldiio" else os.path.join(path, key.lstrip("/"))
            is_whole = (first, count) == (0, features.get("num_frames")) and not kind.startswith("lilcom")
            return path if is_whole and not repeat else f"{path}[{first}:{first + count - 1}{repeat}]"
        if not all(map(str.isdecimal, cells := key.split(","))):
            raise Refusal(f"its storage_key is {key[:40]!r}, which is not a list of sizes. Export the manifest again")
        offset, *sizes = map(int, cells)
        passed, first = divmod(first, _CHUNK_FRAMES)
        needed = ",".join(map(str, sizes[passed : passed + math.ceil((first + count) / _CHUNK_FRAMES)]))
        return f"{path}:{offset + sum(sizes[:passed])}[{first}:{first + count - 1};{needed}{repeat}]"


def _channels(record: Record, default: list[Any]) -> list[str]:
    channel = field(record, "channel", int | list, default)
    return sorted(set(map(str, channel if isinstance(channel, list) else [channel])))


def _two_texts_at_a_time(supervisions: list[Record]) -> str | None:
    """Texts of the same speech, such as a transcript and its translation, must not be joined. Takes them in order."""
    for place, first in enumerate(supervisions):
        end = first["start"] + first["duration"]
        for second in itertools.islice(supervisions, place + 1, None):
            if second["start"] >= end:
                break
            shared = min(end - second["start"], second["duration"])
            shorter, longer = sorted([first["duration"], second["duration"]])
            speakers = [first.get("speaker"), second.get("speaker")]
            are_two_voices = None not in speakers and speakers[0] != speakers[1]
            if shared > longer - TOLERANCE_SECONDS or (
                shared > max(shorter / 2, _LOOSE_SECONDS) and not are_two_voices
            ):
                return (
                    f"its supervisions {first.get('id')!r} and {second.get('id')!r} give two texts for the same time. "
                    "Keep one with CutSet.filter_supervisions, and put a translation in its custom fields"
                )
    return None


def _samples(seconds: float, rate: float) -> int:
    """Counts samples as Lhotse does, which rounds a half up."""
    return math.floor(round(seconds * rate, 8) + 0.5)


def on_sample(seconds: float, rate: float, sample: int | None = None) -> float:
    """Returns the time as written, unless our reader could round it to a different sample than Lhotse does."""
    sample = _samples(seconds, rate) if sample is None else sample
    return seconds if abs(seconds * rate - sample) < 0.499 else sample / rate


def _transforms(recording: Record) -> list[tuple[str, Record]]:
    """Returns the name and the arguments of each of the recording's transforms."""
    transforms = field(recording, "transforms", list, [])
    names = [field(transform, "name", str) for transform in transforms]
    if unknown := [name for name in names if name not in ("Resample", "Speed", "Volume")]:
        raise _unsupported(f"the transforms {unknown}")
    return [(name, field(transform, "kwargs", dict)) for name, transform in zip(names, transforms, strict=True)]


def _altered(transforms: list[tuple[str, Record]], rate: float, start: float) -> Record:
    """Reduces a chain of transforms to one speed, one gain, and the lowest rate that the audio passes through."""
    resamplings = (arguments for name, arguments in transforms if name == "Resample")
    file_rate = _positive(first, "source_sampling_rate") if (first := next(resamplings, None)) is not None else rate
    speed, gain, lowest, current = 1.0, 1.0, file_rate, file_rate
    for name, arguments in transforms:
        if name == "Resample":
            current = _positive(arguments, "target_sampling_rate")
        elif name == "Speed":
            factor = max(1, round(rate * _positive(arguments, "factor"))) / rate
            speed, lowest = speed * factor, lowest * factor
        else:
            gain *= field(arguments, "factor", float)
        lowest = min(lowest, current)
    start = on_sample(start, file_rate * speed, _samples(_start_in_file(transforms, rate, start), file_rate))
    return {"start": start, SPEED: speed, GAIN: gain, LOWEST_RATE: lowest}


def _start_in_file(transforms: list[tuple[str, Record]], rate: float, start: float) -> float:
    """Lhotse rounds to a sample at each step back, which can end a few samples away from rounding once."""
    for name, arguments in reversed(transforms):
        if name == "Speed":
            exact = round(_samples(start, rate) * arguments["factor"], 8)
            start = (math.ceil(exact - 0.5) if arguments["factor"] > 1 else math.floor(exact + 0.5)) / rate
        elif name == "Resample":
            source_rate = _positive(arguments, "source_sampling_rate")
            if source_rate != arguments["target_sampling_rate"]:
                start = _samples(start, source_rate) / source_rate
    return start
