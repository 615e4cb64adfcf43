"""Finds a SentencePiece model's start, padding, end and blank ids. An id past its last piece is one that we add."""

import itertools
from typing import Any, NamedTuple

from speech_datamodule.util.errors import SettingsError

# icefall's name, and that of ESPnet and WeNet.
_BLANK_PIECES = ("<blk>", "<blank>")
_START_AND_END_PIECE = "<sos/eos>"


class SpecialIds(NamedTuple):
    bos_id: int
    pad_id: int
    eos_id: int
    blank_id: int


def declared_ids(processor: Any) -> SpecialIds:
    """Looks at no piece's name. A saved tokenizer that states no ids has these."""
    added = itertools.count(processor.get_piece_size())
    declared = (processor.bos_id(), processor.pad_id(), processor.eos_id())
    bos, pad, eos = (next(added) if found < 0 else found for found in declared)
    return SpecialIds(bos, pad, eos, blank_id=bos)


def own_ids(processor: Any, *, blank_id: int | None = None, for_ctc: bool = False) -> SpecialIds:
    """Follows the toolkit that made the model. CTC targets have no start or end token, so `for_ctc` adds none."""
    size = processor.get_piece_size()
    bos = _first_of(processor, processor.bos_id(), _START_AND_END_PIECE)
    eos = _first_of(processor, processor.eos_id(), _START_AND_END_PIECE)
    pad = processor.pad_id()
    named_blank = _first_of(processor, -1, *_BLANK_PIECES)
    if blank_id is not None:
        _require_blank(processor, blank_id)
    # With <s> first, the model is fairseq's or ours, and that is its blank.
    elif named_blank >= 0 and processor.bos_id() != 0:
        blank_id = named_blank
    elif processor.bos_id() < 0 and (for_ctc or bos >= 0):
        blank_id = size
    else:
        return declared_ids(processor)
    if eos < 0 and not for_ctc:
        eos = max(size, blank_id + 1)
    bos, pad, eos = (blank_id if found < 0 else found for found in (bos, pad, eos))
    return SpecialIds(bos, pad, eos, blank_id)


def added_pieces(ids: SpecialIds, size: int) -> list[str]:
    """Returns the names of the ids past a model's last piece. One that has several roles is named for the first."""
    roles = [(ids.bos_id, "<s>"), (ids.blank_id, "<blk>"), (ids.pad_id, "<pad>"), (ids.eos_id, "</s>")]
    names = dict(reversed(roles))
    return [names[index] for index in range(size, max(ids) + 1)]


def _first_of(processor: Any, declared: int, *pieces: str) -> int:
    """Returns the declared id, or else that of the first piece that the model has, or else -1."""
    if declared >= 0:
        return declared
    for piece in pieces:
        found = processor.piece_to_id(piece)
        if processor.id_to_piece(found) == piece:
            return found
    return -1


def _require_blank(processor: Any, blank_id: int) -> None:
    size = processor.get_piece_size()
    if blank_id == size:
        return
    if 0 <= blank_id < size and not processor.is_byte(blank_id):
        piece = processor.id_to_piece(blank_id)
        if len(piece) > 2 and piece[0] + piece[-1] in ("<>", "[]"):
            return
    raise SettingsError(
        f"data.tokenizer.blank_id is {blank_id}, which is not a special piece of the model. Give the id of a piece "
        f"such as <unk>, or {size} for a blank after the last piece."
    )
