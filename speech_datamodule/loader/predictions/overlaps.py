"""Joins the cues of two windows that share some audio, so that each word of it is kept once."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from speech_datamodule.loader.predictions.cues import SHORTEST_SECONDS, Cue
from speech_datamodule.text.spacing import UNSPACED

# One window may write "call-forward" where the other has "call forward".
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}\-—]+")

# Hardly anybody speaks faster, so no more of a window's text can be in the overlap.
_MOST_LETTERS_PER_SECOND = 20
# How far a model's times may be out.
_SLACK_SECONDS = 0.5
# An alignment gains up to 1 for each pair of equal words, and pays these for the rest.
_OTHER_WORD = 0.5
_EXTRA_WORD = 0.6
# The word at a window's edge is often cut, and then lost, misheard or made up.
_AT_EDGE = 0.3
_OTHER_TIME = 0.8


class _Word(NamedTuple):
    # With no case or punctuation.
    key: str
    cue: int
    # Where it starts in its cue's text, and where the next word does.
    first: int
    stop: int
    # A guess at its middle, which is as vague as its cue is long.
    time: float
    cue_seconds: float


def merge(earlier: list[Cue], later: list[Cue], start: float, end: float) -> None:
    """Adds the later window's cues to the earlier ones. Both windows hold the audio from `start` to `end`."""
    first = len(earlier)
    while first and earlier[first - 1].end > start - _SLACK_SECONDS:
        first -= 1
    tail = earlier[first:]
    head_size = sum(cue.start < end + _SLACK_SECONDS for cue in later)
    letters = _MOST_LETTERS_PER_SECOND * (end - start)
    before = _within(_words(tail)[::-1], letters)[::-1]
    after = _within(_words(later[:head_size]), letters)
    pairs = _aligned(before, after)
    if pairs:
        # Each window hears best away from its own edge, so one takes over from the other in the middle.
        ours, theirs = pairs[(len(pairs) - 1) // 2]
        # Of a word that an edge has cut, the other window has more.
        if len(theirs.key) > len(ours.key):
            tail, later = _spliced(tail, ours.cue, ours.first, later, theirs.cue, theirs.first)
        else:
            tail, later = _spliced(tail, ours.cue, ours.stop, later, theirs.cue, theirs.stop)
        seam = (ours.time + theirs.time) / 2
    else:
        seam = (start + end) / 2
        tail, later = _split_by_time(tail, later, start, end)
    _part_at(tail, later, min(max(seam, start), end))
    earlier[first:] = tail + later


def _words(cues: Sequence[Cue]) -> list[_Word]:
    words = []
    for number, cue in enumerate(cues):
        text = cue.text or ""
        keyed = [(_key(found[0]), found.start()) for found in _WORD.finditer(text)]
        keyed = [one for one in keyed if one[0]]
        # Punctuation stays with the word before it.
        edges = [0, *(first for _, first in keyed[1:]), len(text)]
        seconds = cue.end - cue.start
        for (key, _), first, stop in zip(keyed, edges, edges[1:], strict=False):
            time = cue.start + seconds * (first + stop) / 2 / len(text)
            words.append(_Word(key, number, first, stop, time, seconds))
    return words


def _key(word: str) -> str:
    folded = unicodedata.normalize("NFKC", word).casefold()
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] in "LMN")


def _within(words: list[_Word], letters: float) -> list[_Word]:
    """Returns the first words, up to that many letters. The one at the edge may be made up, so it is not counted."""
    for count, word in enumerate(words[1:], 1):
        if letters <= 0:
            return words[:count]
        letters -= len(word.key)
    return words


def _aligned(before: list[_Word], after: list[_Word]) -> list[tuple[_Word, _Word]]:
    """Returns the like words in the best alignment of an end of `before` with a start of `after`, if any gains."""
    if not before or not after:
        return []
    # For each number of words of `after`: the best score so far, and its pairs as a linked list.
    best: list[tuple[float, tuple]] = [(0.0, ())]
    for place in range(len(after)):
        best.append((best[-1][0] - (_EXTRA_WORD if place else _AT_EDGE), ()))
    for number, ours in enumerate(before):
        is_last = number == len(before) - 1
        above = best
        best = [(0.0, ())]
        for place, theirs in enumerate(after):
            gain = _gain(ours, theirs, is_last=is_last, is_first=place == 0)
            score, pairs = above[place]
            choices = [
                (score + gain, (pairs, ours, theirs) if gain > 0 else pairs),
                (above[place + 1][0] - (_AT_EDGE if is_last else _EXTRA_WORD), above[place + 1][1]),
                (best[place][0] - (_EXTRA_WORD if place else _AT_EDGE), best[place][1]),
            ]
            best.append(max(choices, key=_score))
    found = []
    pairs = max(best, key=_score)[1]
    while pairs:
        pairs, ours, theirs = pairs
        found.append((ours, theirs))
    return found[::-1]


def _score(choice: tuple[float, tuple]) -> float:
    return choice[0]


def _gain(ours: _Word, theirs: _Word, *, is_last: bool, is_first: bool) -> float:
    shorter = min(len(ours.key), len(theirs.key))
    is_cut = (is_last and theirs.key.startswith(ours.key)) or (is_first and ours.key.endswith(theirs.key))
    if ours.key == theirs.key:
        # Short words are often alike by chance.
        gain = min(0.55 + 0.1 * shorter, 1)
    elif shorter > 1 and (is_cut or _are_alike(ours.key, theirs.key)):
        gain = min(0.1 * shorter, 0.5)
    else:
        return -_AT_EDGE if is_last or is_first else -_OTHER_WORD
    # Within a long cue, a guessed time says next to nothing.
    seconds = (ours.cue_seconds + theirs.cue_seconds) / 2
    return gain - _OTHER_TIME * abs(ours.time - theirs.time) / (0.1 + seconds + seconds**2 / 4)


def _are_alike(first: str, second: str) -> bool:
    letters = len(first) + len(second)
    # The first test is only for speed.
    is_possible = letters >= 8 and len(set(first) ^ set(second)) <= letters / 4
    return is_possible and difflib.SequenceMatcher(None, first, second).ratio() >= 0.75


def _spliced(
    tail: list[Cue], last: int, stop: int, later: list[Cue], first: int, start: int
) -> tuple[list[Cue], list[Cue]]:
    """Keeps `tail` up to a place in the text of its cue `last`, and `later` from a place in that of `first`."""
    kept = (tail[last].text or "")[:stop]
    rest = (later[first].text or "")[start:]
    # A word with a hyphen stays in one cue.
    if kept.endswith(("-", "—")):
        word, _, rest = rest.partition(" ")
        kept += word
    tail[last].text = kept.strip()
    later[first].text = rest.strip()
    return [cue for cue in tail[: last + 1] if cue.text], [cue for cue in later[first:] if cue.text]


def _split_by_time(tail: list[Cue], later: list[Cue], start: float, end: float) -> tuple[list[Cue], list[Cue]]:
    """With no word in common, a cue goes only if it lies in the overlap, and the other window has text for its time."""

    def is_repeat(cue: Cue, others: list[Cue]) -> bool:
        middle = (cue.start + cue.end) / 2
        return start <= cue.start and cue.end <= end and any(other.start < middle < other.end for other in others)

    tail = [cue for cue in tail if cue.start + cue.end <= start + end or not is_repeat(cue, later)]
    return tail, [cue for cue in later if not is_repeat(cue, tail)]


def _part_at(tail: list[Cue], later: list[Cue], seam: float) -> None:
    """Moves the cues' edges as little as it takes for the earlier ones to end before the later ones start."""
    if not tail or not later or tail[-1].end <= later[0].start:
        return
    seam = min(max(seam, later[0].start, tail[-1].start + SHORTEST_SECONDS), tail[-1].end)
    seam = min(seam, later[0].end - SHORTEST_SECONDS)
    for cue in tail:
        cue.end = min(cue.end, seam)
        cue.start = max(min(cue.start, seam - SHORTEST_SECONDS), 0)
    for cue in later:
        cue.start = max(cue.start, seam)
        cue.end = max(cue.end, seam + SHORTEST_SECONDS)
