"""The containers that FFmpeg reads for us: how each starts, and how it shows that it is whole."""

from speech_datamodule.errors import RowError
from speech_datamodule.storage.blob import Blob

_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_FILE_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MOST_BOXES = 1_000_000


def demuxer_for(head: bytes) -> str | None:
    """FFmpeg is always told the format. If it could guess, a playlist could make it open other files and URLs."""
    if head[4:8] in (b"ftyp", b"styp", b"moov", b"mdat", b"wide"):
        return "mp4"
    if head[:1] == b"\xff" and head[1:2] in (b"\xf0", b"\xf1", b"\xf8", b"\xf9"):
        return "aac"
    marks = {_MATROSKA: "matroska", _ASF: "asf", b"#!AMR": "amr"}
    return next((name for mark, name in marks.items() if head.startswith(mark)), None)


def require_whole(blob: Blob, demuxer: str) -> bool:
    """Raises if the file is cut short or has a second one appended. FFmpeg would silently stop there.

    Returns whether the file states its size. One that does was finished, so its stated duration is right too.
    """
    find_end = {"mp4": _mp4_end, "matroska": _matroska_end, "asf": _asf_end}.get(demuxer)
    blob.require(end := find_end(blob) if find_end else 0)
    if end and blob.up_to(end, 8) == blob.head[:8]:
        raise RowError("it is several files joined end to end. Join them with ffmpeg's concat instead")
    return end > 0


def _mp4_end(blob: Blob) -> int:
    at = 0
    for _ in range(_MOST_BOXES):
        box = blob.up_to(at, 16)
        size = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        # A size of 0 means all the rest.
        if size < 8 or not box[4:8].isalnum() or box.startswith(b"TAG") or (at and box[4:8] == b"ftyp"):
            break
        at += size
    return at


def _matroska_end(blob: Blob) -> int:
    """Returns the size that the file states, or 0 if it states none."""
    field = blob.head.partition(_MATROSKA_SEGMENT)[2][:8]
    if len(field) < 8 or field[0] == 0:
        return 0
    width = 9 - field[0].bit_length()
    size, unknown = int.from_bytes(field[:width], "big") % 2 ** (7 * width), 2 ** (7 * width) - 1
    return 0 if size in (0, unknown) else blob.head.index(_MATROSKA_SEGMENT) + 4 + width + size


def _asf_end(blob: Blob) -> int:
    """Returns the size that the file states, or 0 if it states none."""
    fields = blob.up_to(0, min(int.from_bytes(blob.head[16:24], "little"), 1 << 22)).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = len(fields) < 76 or fields[72] & 1
    return 0 if is_broadcast else int.from_bytes(fields[24:32], "little")
