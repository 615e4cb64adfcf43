"""Decodes MPEG audio frames with the system's libmpg123, which saves libsndfile's two reads for each frame.

libsndfile decodes with libmpg123 too, so the samples are the same.
"""

import contextlib
import ctypes
import functools

import numpy as np

from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.util.memory import recycled

_POINTER, _INT, _LONG, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_long, ctypes.c_size_t
_SIGNATURES = {
    "mpg123_new": (_POINTER, [_POINTER, _POINTER]),
    "mpg123_delete": (None, [_POINTER]),
    "mpg123_param": (_INT, [_POINTER, _INT, _LONG, ctypes.c_double]),
    "mpg123_format_none": (_INT, [_POINTER]),
    "mpg123_format": (_INT, [_POINTER, _LONG, _INT, _INT]),
    "mpg123_open_feed": (_INT, [_POINTER]),
    "mpg123_decode": (_INT, [_POINTER, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER]),
}
# From mpg123.h. The flags are set whole, which also turns off resampling and gapless trimming.
_FLAGS, _QUIET = 1, 0x20
_FLOAT_32 = 0x200
_NEW_FORMAT = -11


@functools.cache
def library() -> ctypes.CDLL | None:
    for name in ("libmpg123.so.0", "libmpg123.0.dylib"):
        with contextlib.suppress(OSError, AttributeError):
            found = ctypes.CDLL(name)
            for function, (result, arguments) in _SIGNATURES.items():
                getattr(found, function).restype = result
                getattr(found, function).argtypes = arguments
            # Only releases before 1.27 need this.
            if found.mpg123_init() == 0:
                return found
    return None


def decoded(frames: bytes, count: int, sample_rate: int, channel_count: int) -> np.ndarray | None:
    """Returns the first `count` samples as (samples, channels). None leaves it to libsndfile to decode or explain."""
    mpg123 = library()
    if mpg123 is None:
        return None
    require_array_size(4 * count * channel_count)
    samples = recycled((count, channel_count), np.float32)
    done = _SIZE()
    decoder = mpg123.mpg123_new(None, None)
    if not decoder:
        return None
    try:
        is_ready = not (
            mpg123.mpg123_param(decoder, _FLAGS, _QUIET, 0)
            or mpg123.mpg123_format_none(decoder)
            or mpg123.mpg123_format(decoder, sample_rate, channel_count, _FLOAT_32)
            or mpg123.mpg123_open_feed(decoder)
        )
        # The first call stops to announce the format.
        if is_ready and mpg123.mpg123_decode(decoder, frames, len(frames), None, 0, ctypes.byref(done)) == _NEW_FORMAT:
            mpg123.mpg123_decode(decoder, None, 0, samples.ctypes.data, samples.nbytes, ctypes.byref(done))
    finally:
        mpg123.mpg123_delete(decoder)
    return samples if done.value == samples.nbytes else None
