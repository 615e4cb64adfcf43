"""Works out a remote file's size, and the version that shows whether it has changed, from its file system's report."""

import datetime
import email.utils
import errno
import time
from collections.abc import Mapping
from typing import Any

# Each of these changes at every write. In order: the Hub's repositories and buckets, Google Cloud Storage, S3 and
# HTTP, Azure, and two more of HTTP's.
_MARKS = ("blob_id", "xet_hash", "generation", "ETag", "etag", "Content-MD5", "Digest")
# HTTP, SFTP and local files, FTP, and others.
_TIMES = ("Last-Modified", "mtime", "modify", "LastModified", "last_modified")
# As HTTP and Google Cloud Storage name it.
_ENCODINGS = ("Content-Encoding", "contentEncoding")
# How far a server's clock may be from ours, when it does not report its own time.
_CLOCK_ERROR_SECONDS = 1
_FINE_TICK_SECONDS = 0.02


def version_of(details: Mapping[str, Any]) -> str | None:
    """Returns a version from fsspec's details of a file, or None if they cannot show a change that keeps the size.

    A modification time is only accurate to the second, so for a file that was just written this waits until that second
    is over. Any later change to the file then has a different time.
    """
    mark = next((str(details[name]) for name in _MARKS if details.get(name)), "")
    if details.get("lfs"):
        # The Hub's answer for a large file holds this hash, and not the blob_id.
        mark = details["lfs"]["sha256"]
    written = next(filter(None, (_timestamp(details.get(name)) for name in _TIMES)), None)
    if mark and not (written and _is_only_a_time(mark, written)):
        return f"{details.get('size')} {mark} {details.get('Last-Modified', '')}"
    if written is None:
        return None
    now, tick = _timestamp(details.get("Date")), 1.0
    if now is None:
        now, tick = time.time(), _FINE_TICK_SECONDS if written % 1 else 1 + _CLOCK_ERROR_SECONDS
    if written > now + _CLOCK_ERROR_SECONDS:
        return None
    time.sleep(max(0, written + tick - now))
    return f"{details.get('size')} {mark} {written}"


def validator_of(headers: Mapping[str, str]) -> str | None:
    """Returns the value for If-Range, or None if a response's headers cannot show that a later part fits this one."""
    if headers.get("Content-Encoding", "") not in ("", "identity"):
        return None
    mark = headers.get("ETag", "")
    written = _timestamp(headers.get("Last-Modified"))
    if mark and not _is_only_a_time(mark, written or 0):
        return mark
    now = _timestamp(headers.get("Date"))
    # A second change within the same second would keep the time.
    return headers["Last-Modified"] if written and now and now > written else None


def _is_only_a_time(mark: str, written: float) -> bool:
    """A weak ETag, or one of nginx's, holds no more than the time and the size."""
    return mark.startswith(("W/", f'"{int(written):x}-'))


def stated_size(details: Mapping[str, Any]) -> int:
    """Returns 0 if the size is unknown, or is that of an encoding which the client may undo."""
    size = str(details.get("size"))
    if not size.isdecimal() or any(details.get(name) not in (None, "", "identity") for name in _ENCODINGS):
        return 0
    return int(size)


def cut_short(size: int, stated: int) -> OSError:
    return OSError(errno.EIO, f"the download has {size:,} bytes, but the server states {stated:,}")


def _timestamp(value: Any) -> float | None:
    if isinstance(value, datetime.datetime):
        return value.timestamp()
    if isinstance(value, int | float):
        return value
    try:
        if str(value)[:14].isdecimal():
            # FTP's MLSD. The time in its older LIST has no seconds, and is not understood here.
            return datetime.datetime.strptime(f"{value[:14]}Z", "%Y%m%d%H%M%S%z").timestamp()
        return email.utils.parsedate_to_datetime(str(value)).timestamp() if str(value).endswith("GMT") else None
    except ValueError:
        return None
