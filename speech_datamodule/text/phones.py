"""Adds blanks to phones and numbers them, as PaddleSpeech does."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.reporting import name_some

Blank = Literal["syllable", "phone", "none"]

BLANK, UNKNOWN = "<pad>", "<unk>"
_INITIALS = {*"bpmfdtnlgkhrzcsjqxyw", "zh", "ch", "sh"}
_PAUSES = {"sp", "spl", "spn", "sil"}
# Past this, the text is in another script or case than the training data, or is words where that was phones.
_MOST_UNKNOWN_SHARE = 0.75


def with_blanks(phones: Sequence[str | int], blank: Blank) -> list[int]:
    """Returns each token's position in `phones`, or -1 for a blank."""
    places = [] if blank == "none" else [-1]
    for place, phone in enumerate(phones):
        is_final = blank == "syllable" and phone not in _INITIALS and phone not in _PAUSES
        if is_final and not str(phone).endswith(tuple("12345")):
            raise RowError(
                f"the pinyin final {phone!r} has no tone from 1 to 5. Add the tone. "
                "If these phones are not pinyin, set blank to phone or none."
            )
        places += [place, -1] if is_final or blank == "phone" else [place]
    return places


def look_up(name: str, ids: Mapping[str, int], kind: str) -> int:
    if name not in ids:
        raise RowError(f"the {kind} {name!r} is not in the {kind} map. Add it there, or fix this row.")
    return ids[name]


def phone_ids(
    phones: Sequence[Any], places: Sequence[int], ids: Mapping[str, int], *, allows_unknown: bool
) -> list[int]:
    """`places` come from `with_blanks`. A phone that is already a number is used as its own id."""
    symbols = [BLANK if place < 0 else phones[place] for place in places]
    if allows_unknown and UNKNOWN in ids:
        symbols = [
            symbol if symbol in ids or symbol == BLANK or not isinstance(symbol, str) else UNKNOWN for symbol in symbols
        ]
    return [look_up(symbol, ids, "phone") if isinstance(symbol, str) else int(symbol) for symbol in symbols]


def unknown_phones(phones: Iterable[Any], ids: Mapping[str, int], place: object) -> str | None:
    """Returns a warning that lists the phones that will become <unk>, or None. It is an error if most of them will."""
    counts = Counter(phone for phone in phones if isinstance(phone, str))
    unknown = Counter({phone: count for phone, count in counts.items() if phone not in ids})
    if not unknown or UNKNOWN not in ids:
        return None
    listed = name_some(phone for phone, _ in unknown.most_common())
    found = f"{place} has {unknown.total()} symbol(s) that the model was not trained on"
    if unknown.total() > _MOST_UNKNOWN_SHARE * counts.total():
        raise SettingsError(
            f"{found}, out of {counts.total()}: {listed}. Write it as the training data is written, with symbols "
            f"such as {name_some(name for name in ids if name not in (BLANK, UNKNOWN))}, or set data.tokens."
        )
    return f"{found}, which become {UNKNOWN}: {listed}."


def blank_in(rows: Sequence[Sequence[int]], blank_id: int) -> Blank:
    """Detects which `blank` setting produced these rows of ids."""
    if not all(row and row[0] == blank_id for row in rows):
        return "none"
    return "phone" if all(len(row) % 2 and set(row[::2]) == {blank_id} for row in rows) else "syllable"


def number_phones(phones: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate([BLANK, UNKNOWN, *sorted({*phones} - {BLANK, UNKNOWN})])}
