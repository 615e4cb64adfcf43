"""Reads the timed text in what `predict_step` returned for one window."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from speech_datamodule.util.errors import SettingsError

# One step of Whisper's clock. Players and readers drop a cue of no length.
SHORTEST_SECONDS = 0.02

_TIMESTAMP = re.compile(r"<\|(\d+\.\d+)\|>")
_CONTROL = re.compile(r"<\|[^\s<>|]*\|>")
# The text that Whisper was prompted with, which is not of this window.
_PROMPT = re.compile(r"<\|startofprev\|>.*?<\|startoftranscript\|>", re.DOTALL)
_WHAT_TO_RETURN = (
    'For whole transcripts, return each row\'s text, alone or under "text". Use "" for silence. To give times, keep '
    'Whisper\'s timestamps in it, or return a list of {"start", "end", "text"}, alone or under "segments".'
)


@dataclasses.dataclass
class Cue:
    start: float
    end: float
    # None for audio that has no prediction.
    text: str | None
    # Whatever else the model said of it, such as its speaker.
    others: dict[str, Any] = dataclasses.field(default_factory=dict)


class Heard(NamedTuple):
    """`name` is the column that had the text, and `others` are the columns that the cues do not stand for."""

    cues: list[Cue]
    name: str
    others: dict[str, Any]


def heard_in(results: Mapping[str, Any], start: float, end: float) -> Heard:
    """The window lasts from `start` to `end` in its row. The cues are counted in the row, and lie in the window."""
    others = dict(results)
    name = "prediction" if "prediction" in others and "text" not in others else "text"
    text = others.pop(name, None)
    segments = others.pop("segments", None)
    if isinstance(text, list) and segments is None:
        segments = text
        text = None
    if not isinstance(text, str) and (text is not None or segments is None):
        raise SettingsError(f"predict_step returned {_brief(results)} for a row, which is no text. {_WHAT_TO_RETURN}")
    cues = list(_in_text(text or ""))
    if segments:
        timed = _in_segments(segments)
        if text and _letters(cues) != _letters(timed):
            others[name] = text
        cues = timed
    latest = max(end - SHORTEST_SECONDS, start)
    for cue in cues:
        cue.start = min(start + max(cue.start, 0), latest)
        cue.end = min(max(start + cue.end, cue.start + SHORTEST_SECONDS), end)
    return Heard([cue for cue in cues if cue.text], name, others)


def _in_text(text: str) -> Iterator[Cue]:
    """Each stretch of words lasts from the timestamp before it to the one after it, or else to the window's edge."""
    parts = _TIMESTAMP.split(_PROMPT.sub("", text))
    times = [0.0, *map(float, parts[1::2]), math.inf]
    start = 0.0
    for number, words in enumerate(map(_plain, parts[::2])):
        if words:
            # A time that goes back must not change the order of the words.
            start = max(start, times[number])
            yield Cue(start, times[number + 1], words)


def _in_segments(segments: Any) -> list[Cue]:
    cues = []
    for segment in segments if isinstance(segments, list) else [segments]:
        others = dict(segment) if isinstance(segment, Mapping) else {}
        start = others.pop("start", None)
        end = others.pop("end", None)
        text = others.pop("text", None)
        if not (_is_time(start) and (end is None or _is_time(end)) and isinstance(text, str)):
            raise SettingsError(f"predict_step returned {_brief(segment)} as a segment. {_WHAT_TO_RETURN}")
        cues.append(Cue(start, math.inf if end is None else end, _plain(text), others))
    cues.sort(key=lambda cue: cue.start)
    following = math.inf
    for cue in reversed(cues):
        if cue.end == math.inf:
            cue.end = following
        following = cue.start
    return cues


def _is_time(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _plain(text: str) -> str:
    return _CONTROL.sub("", text).strip()


def _letters(cues: list[Cue]) -> str:
    return "".join("".join(cue.text or "" for cue in cues).split())


def _brief(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
