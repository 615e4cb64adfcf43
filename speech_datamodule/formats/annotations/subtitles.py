"""Reads SRT and WebVTT.

Both libraries are as forgiving as a player: they skip a damaged cue, or take it for the text of the one before. So the
lines of times, and the lines around them, are checked first.
"""

import importlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from speech_datamodule.formats.annotations.columns import Entry, error_at, from_entries
from speech_datamodule.formats.annotations.markup import srt_voices, webvtt_voices
from speech_datamodule.table.blocks import Part
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.textfile import numbered_lines

# A shorter fraction is refused: some programs read ",5" as 5 ms and others as 500.
_SRT_TIME = r"[0-9]{1,4}:[0-5]?[0-9]:[0-5]?[0-9][,.][0-9]{3}"
_WEBVTT_TIME = r"(?:[0-9]{1,4}:)?[0-5]?[0-9]:[0-5]?[0-9]\.[0-9]{3}"
# A clock time and any kind of arrow, or the start of a line of times.
_LIKE_TIMES = re.compile(
    r"-?\d+[:.,：．，。]\d+[:.,：．，。]\S*\s*([-–— ]+>|→)|.*-->\s*-?\d+:\d|\d+:\d+:\d+[,.]\d+\s*([-–—]|$)"
)
_SRT_CUE_START = re.compile(r"\d+$|\d+:\d+:")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
# YouTube shows each finished line again for 10 ms.
_FLASH_SECONDS = 0.02


class _Cue(NamedTuple):
    line: int
    start: float
    end: float
    texts: list[str]


def read_srt(path: Path) -> Iterator[Part]:
    srt = _imported("srt", path)
    lines = [line.strip() for line in _lines(path)]
    places = _find_times(path, lines, _SRT_TIME, "00:01:02,500 --> 00:01:04,000")
    firsts = [_first_of_srt_cue(path, lines, place) for place in places]
    edges = [*firsts, len(lines)]
    if any(lines[: edges[0]]):
        raise _in_no_cue(path, lines, 0)
    cues = []
    for place, stop in zip(places, edges[1:], strict=True):
        for index in range(place + 2, stop):
            if not lines[index - 1] and _SRT_CUE_START.match(lines[index]):
                raise _in_no_cue(path, lines, index)
        # Given the whole file, the library may take the cue after an empty one for its text.
        try:
            [cue] = srt.parse("\n".join(filter(None, lines[place:stop])))
        except (srt.SRTParseError, ValueError):
            raise error_at(
                path, place + 1, "this cue's text has another cue's times. Correct or remove them."
            ) from None
        cues.append(_Cue(place + 1, cue.start.total_seconds(), cue.end.total_seconds(), cue.content.split("\n")))
    yield _segments(path, cues, srt_voices)


def read_webvtt(path: Path) -> Iterator[Part]:
    webvtt = _imported("webvtt", path)
    lines = _webvtt_lines(path)
    places = _find_times(path, lines, _WEBVTT_TIME, "00:01:02.500 --> 00:01:04.000")
    _check_blocks(path, lines, set(places))
    cues = []
    for place, cue in zip(places, webvtt.from_string("\n".join(lines).lstrip()), strict=True):
        start = cue.start_time.in_milliseconds() / 1000
        end = cue.end_time.in_milliseconds() / 1000
        cues.append(_Cue(place + 1, start, end, cue.lines))
    yield _segments(path, cues, webvtt_voices)


def _imported(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SettingsError(
            f"Reading {path} needs the module {name}. Install the extra: pip install 'speech-datamodule[segments]'."
        ) from error


def _lines(path: Path) -> list[str]:
    # Files that were joined by `cat` have a BOM each.
    return [line.removeprefix("\ufeff") for _, line in numbered_lines(path)]


def _first_of_srt_cue(path: Path, lines: list[str], place: int) -> int:
    """A cue begins with its number, or with its times if it has none."""
    if place == 0 or not lines[place - 1]:
        return place
    if not lines[place - 1].isdecimal():
        raise error_at(path, place, f"{lines[place - 1][:60]!r} is not a cue's number. Put one before the times.")
    return place - 1


def _in_no_cue(path: Path, lines: list[str], index: int) -> ManifestError:
    while not lines[index]:
        index += 1
    return error_at(
        path,
        index + 1,
        f"{lines[index][:60]!r} is in no cue. Give it times or remove it, or copy the file again if it is cut short.",
    )


def _find_times(path: Path, lines: list[str], time: str, example: str) -> list[int]:
    """Returns the indexes of the lines of times, and leaves only the two times in each."""
    pattern = re.compile(rf"({time})\s*-->\s*({time})(\s+\w+:\S+)*")
    places = [index for index, line in enumerate(lines) if _LIKE_TIMES.match(line)]
    for place in places:
        found = pattern.fullmatch(lines[place])
        if not found:
            raise error_at(path, place + 1, f"{lines[place][:80]!r} is not a cue's times. Write them as in {example}.")
        lines[place] = f"{found[1]} --> {found[2]}"
    if places and places[-1] == len(lines) - 1:
        raise error_at(path, len(lines), "the file stops before this cue's text. Copy it again, or remove the cue.")
    return places


def _webvtt_lines(path: Path) -> list[str]:
    """Returns the trimmed lines. A line of spaces is " " inside a cue, where YouTube has them, and "" between cues."""
    raw = _lines(path)
    lines = [line.strip() for line in raw]
    for index, line in enumerate(raw):
        if line.isspace() and index and lines[index - 1]:
            ahead = lines[index + 1 : index + 3]
            if ahead and not _NO_CUE.match(ahead[0]) and not any("-->" in other for other in ahead):
                lines[index] = " "
    if not next(filter(None, lines), "").startswith("WEBVTT"):
        raise error_at(
            path, 1, "a WebVTT file begins with the line WEBVTT. Add it, or name the file .srt if it is SRT."
        )
    return lines


def _check_blocks(path: Path, lines: list[str], places: set[int]) -> None:
    """Each run of lines must be one cue, or a header, a comment, a style or a region."""
    for is_filled, run in itertools.groupby(range(len(lines)), lambda index: bool(lines[index])):
        if not is_filled:
            continue
        indexes = list(run)
        is_header = lines[indexes[0]].startswith("WEBVTT")
        arrows = [index for index in indexes if "-->" in lines[index]]
        if not places.intersection(indexes):
            if not is_header and not _NO_CUE.match(lines[indexes[0]]):
                raise _in_no_cue(path, lines, indexes[0])
            continue
        for index in arrows:
            if index not in places:
                raise error_at(path, index + 1, "WebVTT allows --> only between a cue's times. Write it as --&gt;.")
            if index != arrows[0] or (index > indexes[0] + 1 and not is_header):
                raise error_at(path, index + 1, "nothing separates this cue from the lines before. Add a blank line.")


def _segments(path: Path, cues: list[_Cue], voices: Callable[[str], dict[str, str]]) -> Part:
    _refuse_rolling(path, cues, voices)
    entries = [
        Entry(cue.line, cue.start, cue.end, speaker, text)
        for cue in cues
        for speaker, text in voices(" ".join(cue.texts)).items()
    ]
    return from_entries(path, entries)


def _refuse_rolling(path: Path, cues: list[_Cue], voices: Callable[[str], dict[str, str]]) -> None:
    """Captions that scroll keep a line on the screen during the next cue, when it is no longer being said."""
    repeats = []
    before: list[dict[str, str]] = []
    for cue in cues:
        shown = list(filter(None, map(voices, cue.texts)))
        is_flash = bool(shown) and shown == before[-1:] and 0 < cue.end - cue.start < _FLASH_SECONDS
        # With three rows on the screen, two are carried over.
        is_scrolled = len(shown) > 1 and shown != before and shown[:-1] == before[1 - len(shown) :]
        if is_flash or is_scrolled:
            repeats.append(cue)
        before = shown
    # A song may repeat a line now and then.
    if len(repeats) > 1 and len(repeats) > len(cues) / 3:
        raise error_at(
            path,
            repeats[0].line,
            "these are rolling captions, such as YouTube's automatic ones, which show each line in several cues. "
            "Use subtitles that have each line once, at the time when it is said.",
        )
