"""Writes each recording's transcript as a file of SRT or WebVTT."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from speech_datamodule.config.options import PathLike
from speech_datamodule.loader.predictions.cues import Cue, heard_in
from speech_datamodule.loader.predictions.text_file import OutputFile
from speech_datamodule.loader.predictions.transcripts import MISSING, Transcript, Transcripts
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.outputs import Kind
from speech_datamodule.storage.scratch import scratch_folder
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import is_url

SUBTITLE_SUFFIXES = (".srt", ".vtt")
# People correct subtitles by hand, so only a checksum shows that a file is still ours.
_SUBTITLES = Kind("a file as PredictionWriter wrote it", is_signed=True)
_FIELD = re.compile(r"\{(id|source)\}")
# What some file system refuses, a dot that would hide a file or leave the folder, and one that would let a folder
# take a file's name.
_UNSAFE = r'[%\\/:*?"<>|\x00-\x1f\x7f]|^\.|\.(?=(srt|vtt)$)'
_UNSAFE_ON_DISK = re.compile(_UNSAFE, re.IGNORECASE)
_UNSAFE_IN_URL = re.compile(rf"{_UNSAFE}|[\[\]#]", re.IGNORECASE)
# File systems allow 255, and the names of a signature and of a file that is being written are longer.
_LONGEST_NAME_BYTES = 180
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x1f]")


def require_known_fields(path: str) -> None:
    name = path.rpartition("/")[2]
    if re.search(r"\{\w*\}", _FIELD.sub("", name)):
        raise SettingsError(f"PredictionWriter was given {path!r}, but it can fill in only {{id}} and {{source}}.")


class Subtitles:
    def __init__(self, pattern: str, listings: Listings, transcripts: Transcripts) -> None:
        self._pattern = pattern
        self._listings = listings
        self._transcripts = transcripts
        self._threads = listings.files.options.concurrency if is_url(pattern) else 1
        self._unwritten: set[str] = set()
        folder = _FIELD.split(pattern)[0].rpartition("/")[0]
        self.pieces_at = f"{folder}/.{re.sub('[{}/]', '_', pattern[len(folder) + 1 :])}.pieces"

    def check(self, results: Mapping[str, Any]) -> None:
        names = heard_in(results, 0, 1).others.keys() - self._unwritten
        if names:
            self._unwritten |= names
            log.warning(
                "Subtitles have no place for %s, which predict_step returned. To keep that, add a PredictionWriter "
                "for a .jsonl file.",
                ", ".join(map(repr, sorted(names))),
            )

    def require_replaceable(self, inputs: Sequence[PathLike], *, is_begun: bool) -> None:
        """A run that `is_begun` may have stopped between a file and its signature, so `write` compares its files."""
        rows = self._transcripts.recordings()
        self._require_own_names(rows)
        if not is_begun:
            for _ in map_in_order(lambda row: self._file(row).require_replaceable(inputs), rows, self._threads):
                pass

    def write(self, tables: Iterable[pa.Table], inputs: Sequence[PathLike]) -> None:
        as_blocks = _as_srt if self._pattern.endswith(".srt") else _as_vtt

        def write(transcript: Transcript) -> None:
            content = "".join(as_blocks(transcript.cues))
            output = self._file(transcript.row)
            output.require_replaceable(inputs, content.encode())
            with output.writing() as file:
                file.write(content)

        with scratch_folder(self._listings.files.cache_folder) as scratch:
            for _ in map_in_order(write, self._transcripts.read(tables, scratch), self._threads):
                pass

    def _file(self, row: int) -> OutputFile:
        return OutputFile(self._path(row), _SUBTITLES, self._listings)

    def _path(self, row: int) -> str:
        source, name = self._transcripts.source_and_id(int(row))
        unsafe = _UNSAFE_IN_URL if is_url(self._pattern) else _UNSAFE_ON_DISK
        return _FIELD.sub(lambda field: _as_path(name if field[1] == "id" else source, unsafe), self._pattern)

    def _require_own_names(self, rows: np.ndarray) -> None:
        if len(rows) > 1 and not _FIELD.search(self._pattern):
            raise SettingsError(
                f"{self._pattern} can hold the subtitles of one recording, but there are {len(rows):,}. Put {{id}} in "
                f"the path, as in 'subtitles/{{id}}{self._pattern[-4:]}'."
            )
        # Many disks tell neither cases nor Unicode's forms apart, and the files may be copied to one.
        folded = (unicodedata.normalize("NFC", self._path(row)).casefold() for row in rows)
        hashes = np.fromiter((xxhash.xxh3_64_intdigest(path.encode()) for path in folded), np.uint64, len(rows))
        order = np.argsort(hashes, kind="stable")
        repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
        if len(repeats) == 0:
            return
        pair = rows[order[repeats[0] :][:2]].tolist()
        (source, name), (other_source, other_name) = map(self._transcripts.source_and_id, pair)
        remedy = "Give them ids that differ in more than case, or write a .jsonl file with whole=True."
        if "{id}" not in self._pattern or (source != other_source and "{source}" not in self._pattern):
            remedy = f"Use a path such as 'subtitles/{{source}}/{{id}}{self._pattern[-4:]}'."
        raise SettingsError(
            f"The subtitles of {name!r} in {source} and of {other_name!r} in {other_source} would both be "
            f"{self._path(pair[0])}. {remedy}"
        )


def _as_path(text: str, unsafe: re.Pattern[str]) -> str:
    """An id such as `calls/a.wav` keeps its folders. What is unsafe is escaped as in a URL, so no two ids meet."""
    parts = text.split("/")
    if {"", ".", ".."} & set(parts):
        parts = [text]
    names = []
    for part in parts:
        name = unsafe.sub(lambda found: f"%{ord(found[0]):02X}", part) or "%"
        if len(name.encode()) > _LONGEST_NAME_BYTES:
            kept = name.encode()[: _LONGEST_NAME_BYTES - 17].decode(errors="ignore")
            name = f"{kept}~{xxhash.xxh3_64_hexdigest(part.encode())}"
        names.append(name)
    return "/".join(names)


def _as_srt(cues: list[Cue]) -> Iterator[str]:
    for number, cue in enumerate(cues, 1):
        # SRT has no escapes, and a reader takes a line with an arrow, or that starts with a time, for the next cue's.
        text = re.sub(r"-[ -]+>", "->", _text_of(cue))
        text = re.sub(r"\n(?=\d+[:.,]\d+[:.,]\d)", " ", text)
        yield f"{number}\n{_times_of(cue, ',')}\n{text}\n\n"


def _as_vtt(cues: list[Cue]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in cues:
        text = html.escape(_text_of(cue), quote=False)
        speaker = cue.others.get("speaker")
        if speaker not in (None, ""):
            text = f"<v {html.escape(' '.join(str(speaker).split()), quote=False)}>{text}"
        yield f"{_times_of(cue, '.')}\n{text}\n\n"


def _text_of(cue: Cue) -> str:
    """A blank line would end the cue."""
    lines = _CONTROL.sub("\ufffd", cue.text or MISSING).splitlines()
    return "\n".join(filter(None, map(str.strip, lines)))


def _times_of(cue: Cue, point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
