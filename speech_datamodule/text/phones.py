"""Phones, their blanks and their ids, as PaddleSpeech has them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from speech_datamodule.errors import RowError

Blank = Literal["syllable", "phone", "none"]

BLANK = "<pad>"
_INITIALS = {*"bpmfdtnlgkhrzcsjqxyw", "zh", "ch", "sh"}
_PAUSES = {"sp", "spl", "spn", "sil"}


def with_blanks(phones: Sequence[str | int], blank: Blank) -> list[int]:
    """For each token, its place in `phones`, or -1 for a blank."""
    places = [] if blank == "none" else [-1]
    for place, phone in enumerate(phones):
        is_final = blank == "syllable" and phone not in _INITIALS and phone not in _PAUSES
        if is_final and not str(phone).endswith(tuple("12345")):
            raise RowError(f"the final {phone!r} has no tone from 1 to 5. Add it, or set blank to phone or none.")
        places += [place, -1] if is_final or blank == "phone" else [place]
    return places


def look_up(name: str, ids: Mapping[str, int], kind: str) -> int:
    if name not in ids:
        raise RowError(f"the {kind} {name!r} is not in the {kind} map. Add it there, or fix this row.")
    return ids[name]


def number_phones(phones: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate([BLANK, "<unk>", *sorted({*phones} - {BLANK, "<unk>"})])}
