"""Decodes a stream of ids chunk by chunk."""

import re
from collections.abc import Callable, Iterable, Sequence

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class StreamDecoder:
    """Joining the results of every `decode`, and then of `finish`, gives the same text as decoding all the ids."""

    def __init__(
        self,
        text_ids: Callable[[Iterable[int]], list[int]],
        join: Callable[[list[int]], str],
        pieces: Sequence[str],
        unk_id: int,
    ) -> None:
        self._text_ids, self._join, self._pieces, self._unk_id = text_ids, join, pieces, unk_id
        self._held: list[int] = []
        # Ids that stand in for the text so far. Without them, each chunk would lose its leading space.
        self._before: list[int] = []

    def decode(self, ids: Iterable[int]) -> str:
        waiting = self._held + self._text_ids(ids)
        ready = len(waiting) - self._unfinished_bytes(waiting)
        self._held = waiting[ready:]
        return self._emit(waiting[:ready])

    def finish(self) -> str:
        """Returns what is left, which is empty unless the stream stopped in the middle of a character."""
        held, self._held = self._held, []
        return self._emit(held)

    def _emit(self, ids: list[int]) -> str:
        text = self._join(self._before + ids)[len(self._join(self._before)) :]
        if text:
            self._before = [self._unk_id]
        elif self._before != [self._unk_id]:
            self._before += ids
        return text

    def _unfinished_bytes(self, ids: list[int]) -> int:
        for count, token in enumerate(reversed(ids[-3:]), start=1):
            piece = _BYTE_PIECE.fullmatch(self._pieces[token])
            byte = int(piece[1], 16) if piece else 0
            if not 0x80 <= byte < 0xC0:
                needed = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
                return count if count < needed else 0
        return 0
