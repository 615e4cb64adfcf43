"""Finds what is spoken in a subtitle, and who speaks it."""

import html
import re

# Only the tags that the formats have are markup. Others, such as <unk> or <laugh>, are a transcript's own.
_STYLE = re.compile(r"</?[ibus]>|</?font(\s[^<>]*)?>|\{\\[^{}]*\}|\{/?[ibu]\}", re.IGNORECASE)
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_SPAN = re.compile(r"</?([cibu]|ruby)(\.[^\s<>]*)?>|</?lang([.\s][^<>]*)?>|<(\d+:)?\d+:\d+\.\d+>")
# It spells the word before it. Its end tag may be left out.
_RUBY_TEXT = re.compile(r"<rt(\.[^\s<>]*)?>.*?(</rt>|(?=</ruby>)|$)")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?(?:\s([^<>]*))?>|</v>")
_ENTITY = re.compile(r"&#?\w+;")
# They only say in which direction to draw the text.
_DIRECTION = re.compile("[\u200e\u200f\u202a-\u202e]")


def srt_voices(text: str) -> dict[str, str]:
    """As `webvtt_voices`. SRT names no speaker."""
    spoken = _tidied(_without_styles(text))
    return {"": spoken} if spoken else {}


def webvtt_voices(text: str) -> dict[str, str]:
    """Returns what each speaker of a cue says. Text outside any voice has the speaker ""."""
    text = _SPAN.sub("", _RUBY_TEXT.sub("", _without_styles(text)))
    first, *others = _VOICE.split(text)
    voices: dict[str, str] = {}
    for name, piece in zip([None, *others[::2]], [first, *others[1::2]], strict=True):
        speaker = _tidied(_unescaped(name or ""))
        spoken = _tidied(_unescaped(piece))
        is_dash_between_voices = others and not speaker and not spoken.strip("-–— ")
        if spoken and not is_dash_between_voices:
            voices[speaker] = f"{voices.get(speaker, '')} {spoken}".lstrip()
    return voices


def _without_styles(text: str) -> str:
    return _STYLE.sub("", _BREAK.sub(" ", text))


def _unescaped(text: str) -> str:
    # Alone, `unescape` also takes names with no semicolon, as in "cut&copy".
    return _ENTITY.sub(lambda found: html.unescape(found[0]), text)


def _tidied(text: str) -> str:
    return " ".join(_DIRECTION.sub("", text).split())
