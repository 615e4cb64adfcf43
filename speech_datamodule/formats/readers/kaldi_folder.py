"""Reads Kaldi data folders, and a bare scp with a label file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.cells import counts, numbers, require_unique_ids
from speech_datamodule.formats.parsers.keyed_file import KeyedFile, looked_up
from speech_datamodule.table.blocks import Column, converted, first_true, first_where
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import Conventions, Facts, Reading
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import filled_lines

RECORDING_ID = extra_column("recording_id")
_LABEL_FILES = ("utt2spk", "spk2utt", "label2utt", "utt2lang")
# For each scp, the files that Kaldi's recipes apply to it and that we cannot.
_UNAPPLIED = {"feats.scp": ("vad.scp",), "wav.scp": ("spk2warp", "utt2warp")}
FILES_BESIDE_SCP = (
    *(*_LABEL_FILES, "segments", "utt2num_frames", "utt2dur", "text", "cmvn.scp", "frame_shift"),
    *(name for names in _UNAPPLIED.values() for name in names),
)
# As in Kaldi's extract-segments.
_OVERSHOOT_SECONDS = 0.5
_SEVERAL_FILES = re.compile(r".*\.(wav|flac|sph) +\S+\.(wav|flac|sph)")


def is_scp(name: str) -> bool:
    return name.lower().endswith(".scp")


def scp_names(source: str, wants_audio: bool) -> list[str]:
    """Returns the names of the scp files to look for in a folder, in order."""
    if source != "auto":
        return [f"{source}.scp"]
    return ["wav.scp", "feats.scp"] if wants_audio else ["feats.scp", "wav.scp"]


@dataclasses.dataclass(frozen=True)
class KaldiData:
    """`scp` lists the rows or their recordings. The other files are looked for beside it."""

    scp: Path
    labels: Path | None

    @classmethod
    def at(cls, path: Path, names: list[str], labels: Path | None) -> "KaldiData":
        if not path.is_dir():
            return cls(path, labels)
        for name in names:
            if (path / name).is_file():
                return cls(path / name, labels)
        raise ManifestError(f"{path} has no {' and no '.join(names)}. Name a Kaldi data folder, or an scp file.")

    def files(self) -> list[Path]:
        beside = (self.scp.parent / name for name in FILES_BESIDE_SCP)
        return [self.scp, *filter(Path.is_file, beside), *filter(None, [self.labels])]

    def read(self) -> Reading:
        entries = KeyedFile(self.scp)
        is_audio = self._name.startswith("wav") or not entries.values[0].as_py().rstrip("]")[-1:].isdigit()
        columns = self._audio_columns(entries) if is_audio else self._feature_columns(entries)
        ids = columns["id"]
        if text := self._file("text", allow_empty_values=True):
            columns["text"] = text.for_keys(ids)
        if languages := self._file("utt2lang"):
            columns["source_language"] = columns["target_language"] = _direct(languages, ids)

        speaker_file, label_file = self._first_of(_LABEL_FILES[:2]), self.labels or self._first_of(_LABEL_FILES)
        has_numbered_labels = False
        if label_file:
            columns["label"], has_numbered_labels = _read_labels(label_file, ids)
            is_same = speaker_file in (None, label_file)
            columns["speaker"] = (
                _read_labels(speaker_file, ids)[0] if speaker_file and not is_same else columns["label"]
            )
        if self._name == "feats.scp" and (statistics := self._file("cmvn.scp")):
            # compute_cmvn_stats.sh keys them by speaker, unless it was asked for each utterance's own.
            by_utterance = statistics.for_keys(ids, required=False) if len(statistics.keys) >= len(ids) else None
            if "speaker" in columns and (by_utterance is None or by_utterance.null_count):
                columns["cmvn"] = statistics.for_keys(columns["speaker"], required=False).fill_null("")
            elif by_utterance is not None:
                columns["cmvn"] = by_utterance.fill_null("")
        name = label_file.name if label_file else None
        facts = Facts(counts_frames=True, label_file=name, has_numbered_labels=has_numbered_labels)
        if RECORDING_ID in columns:
            facts.headers["recording_id"] = RECORDING_ID
        facts.conventions = Conventions(channel=0, overshoot_seconds=_OVERSHOOT_SECONDS if "start" in columns else 0)
        facts.frame_seconds = None if is_audio else self._frame_shift()
        facts.unapplied_files = [name for name in _UNAPPLIED.get(self._name, ()) if self._first_of((name,))]
        return columns, facts

    @property
    def _name(self) -> str:
        return self.scp.name.lower()

    def _frame_shift(self) -> float | None:
        """Returns the frame shift that the folder states, or else the one that its durations and frame counts imply."""
        if (path := self._first_of(("frame_shift",))) and (lines := list(filled_lines(path))):
            if not re.fullmatch(r"0?\.\d*[1-9]\d*", lines[0][1]):
                raise ManifestError(
                    f"{path}, line {lines[0][0]}: this is not a frame shift. Write seconds, as in 0.01."
                )
            return float(lines[0][1])
        paths = [self._first_of((name,)) for name in ("utt2dur", "utt2num_frames")]
        firsts = [next(filled_lines(path), (0, ""))[1].split() for path in paths if path]
        if self._name != "feats.scp" or list(map(len, firsts)) != [2, 2] or firsts[0][0] != firsts[1][0]:
            return None
        if not all(re.fullmatch(r"\d+\.?\d*", value) and float(value) for _, value in firsts):
            return None
        # Any other ratio comes from dropping pauses, and says nothing about the shift.
        seconds, frames = (float(value) for _, value in firsts)
        return next((shift for shift in (0.02, 0.03, 0.04) if frames > 50 and abs(seconds / shift - frames) < 3), None)

    def _first_of(self, names: tuple[str, ...]) -> Path | None:
        return next(filter(Path.is_file, (self.scp.parent / name for name in names)), None)

    def _file(self, name: str, **options: bool) -> KeyedFile | None:
        path = self._first_of((name,))
        return KeyedFile(path, **options) if path else None

    def _feature_columns(self, entries: KeyedFile) -> dict[str, Any]:
        ids, locations = entries.unique_keys(), entries.values
        columns = {"id": ids, "audio": locations}
        # Another scp in the folder may hold other matrices, such as ranges of these.
        if self._name == "feats.scp" and (frames := self._file("utt2num_frames")):
            columns["n_frames"] = frames.for_keys(ids, counts(frames.values, "the number of frames", frames.error))
        parts = converted(locations, lambda some: pc.split_pattern(some, ":", max_splits=1, reverse=True))
        if first_where(parts, lambda some: pc.less(pc.list_value_length(some), 2)) is None:
            offsets = converted(parts, lambda some: pc.list_element(some, 1))
            if first_where(offsets, lambda some: pc.invert(pc.ascii_is_decimal(some))) is None:
                columns["archive"] = converted(parts, lambda some: pc.list_element(some, 0))
                columns["offset"] = counts(offsets, "the offset", entries.error)
        return columns

    def _audio_columns(self, recordings: KeyedFile) -> dict[str, Any]:
        if _SEVERAL_FILES.fullmatch(recordings.values[0].as_py()):
            raise recordings.error(0, "it names several files, one for each channel. Keep one, or join them in one.")
        segments = self._file("segments")
        if segments is None:
            columns = {"id": recordings.unique_keys(), "audio": recordings.values}
            if durations := self._file("utt2dur"):
                seconds = numbers(durations.values, "the duration", durations.error)
                columns["duration"] = durations.for_keys(columns["id"], pa.array(seconds))
            return columns

        fields = segments.fields(3, 4)
        start = numbers(fields[1], "the start", segments.error)
        end = numbers(fields[2], "the end", segments.error, least=-1)
        if (row := first_true(pa.array((end <= start) & (end != -1)))) is not None:
            raise segments.error(row, "the end is not after the start. Fix it; -1 is the recording's end.")
        columns = {
            "id": segments.unique_keys(),
            "audio": looked_up(fields[0], recordings.unique_keys(), recordings.values, self.scp),
            RECORDING_ID: fields[0],
            "start": start,
            "duration": np.where(end == -1, np.nan, end - start),
        }
        if len(fields) == 4:
            columns["channel"] = counts(fields[3], "the channel", segments.error)
        return columns


def _direct(file: KeyedFile, ids: Column, *, required: bool = True) -> Column:
    values = file.for_keys(ids, file.only_field(), required=required)
    return values.fill_null("") if values.null_count else values


def _read_labels(path: Path, ids: Column) -> tuple[Column, bool]:
    """Returns each id's label (empty if it has none), and whether the labels are numbers to keep as they are."""
    file = KeyedFile(path, holds_lists=not path.name.startswith("utt2"))
    # A Kaldi folder must label every utterance. A label file of its own may pick some of an scp's.
    required = path.name in ("utt2spk", "spk2utt", "utt2lang")
    if path.name.startswith("utt2") or ("2utt" not in path.name and pc.is_in(file.keys[:1], ids)[0].as_py()):
        return _direct(file, ids, required=required), False

    lists, labels = pc.ascii_split_whitespace(file.values.combine_chunks()), file.keys
    is_numbered = path.name.startswith("label") or (
        "2utt" not in path.name and pc.all(pc.ascii_is_decimal(labels)).as_py()
    )
    if is_numbered:
        labels = counts(labels, "the label", file.error).cast(pa.large_string())
    lines, members = pc.list_parent_indices(lists), lists.flatten()
    require_unique_ids(members, lambda place, problem: file.error(lines[place].as_py(), problem))
    return looked_up(ids, members, labels.take(lines), path if required else None).fill_null(""), is_numbered
