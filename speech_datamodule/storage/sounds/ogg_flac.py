"""FLAC in Ogg. The bodies of its audio pages, end to end, are the frames of an ordinary FLAC file."""

import numpy as np

from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.flac import FlacSound
from speech_datamodule.storage.sounds.ogg_pages import Page
from speech_datamodule.util.errors import RowError

MARK = b"\x7fFLAC"
# In the first packet, after the mark, the version, the number of headers, `fLaC` and the block's type.
_STREAM_INFO = slice(14, 51)
_FRAME_STARTS = (b"\xff\xf8", b"\xff\xf9")


def describe(pages: list[Page]) -> tuple[str, list[list[int]]]:
    """Returns the ordinary file's header in hex, and each page body's offset in the Ogg file and in the frames."""
    first = next((page for page in pages if page.starts_packet and page.body.startswith(_FRAME_STARTS)), None)
    if first is None:
        raise RowError("it is FLAC in Ogg, with no frames. Make the file again")
    rows, size = [], 0
    for page in pages[pages.index(first) :]:
        rows.append([page.stop - len(page.body), size])
        size += len(page.body)
    return (b"fLaC\x80" + pages[0].body[_STREAM_INFO]).hex(), [*rows, [pages[-1].stop, size]]


def open_flac(blob: Blob, head: str, rows: np.ndarray) -> FlacSound:
    return FlacSound(_Bodies(blob, bytes.fromhex(head), rows))


class _Bodies(Blob):
    def __init__(self, whole: Blob, head: bytes, rows: np.ndarray) -> None:
        self._whole = whole
        self._places = rows[:, 0]
        self._starts = rows[:, 1] + len(head)
        self.head = head
        self.size = int(self._starts[-1])

    def read_into(self, offset: int, values: np.ndarray) -> None:
        out = values.reshape(-1).view(np.uint8)
        parts = [self.head[offset:]]
        start = max(offset, len(self.head))
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        last = int(np.searchsorted(self._starts, offset + len(out)))
        if first < last:
            # One read, since each may be a request.
            places = (self._places[first:last] - self._places[first]).tolist()
            sizes = np.diff(self._starts[first : last + 1]).tolist()
            run = self._whole.bytes_at(int(self._places[first]), places[-1] + sizes[-1])
            bodies = b"".join(run[place : place + size] for place, size in zip(places, sizes, strict=True))
            parts.append(bodies[start - int(self._starts[first]) :])
        out[:] = np.frombuffer(b"".join(parts), np.uint8, len(out))
