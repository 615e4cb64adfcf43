"""One Kaldi matrix by its location, for use outside a DataModule."""

import contextlib
import os
import re

import numpy as np

from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.storage.kaldi import KaldiMatrix
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.sources import Matrix, Sound
from speech_datamodule.util.errors import RowError

_LONGEST_KEY = 256


def whole_matrix(source: Sound | Matrix, *, exact: bool = False) -> np.ndarray:
    """Reads all of a Kaldi matrix. `exact` returns float64, which sums of squares need."""
    if not isinstance(source, KaldiMatrix):
        raise RowError("it is not a Kaldi matrix. Give an scp entry, as in feats.ark:5")
    require_array_size(4 * source.row_count * source.width)
    values = np.empty((source.row_count, source.width), np.float64 if exact else np.float32)
    source.read_into(0, values)
    return values[:, 0] if source.is_vector else values


def read_kaldi_matrix(location: str | os.PathLike, *, root: str | os.PathLike = ".") -> np.ndarray:
    """Reads one Kaldi matrix or vector, which may be binary, compressed or text.

    Args:
        location: An scp entry without its key, such as `feats.ark:5`, or a file that holds one matrix. A range may
            follow, with both ends included: `feats.ark:5[3:5]` takes rows 3 to 5, and `feats.ark:5[3:5,0:9]` also takes
            only columns 0 to 9.
        root: The folder in which a relative path starts.

    Returns:
        A float32 array of shape (rows, columns). A vector has one axis.

    Raises:
        RowError: The file is missing or damaged, or the range does not fit the matrix.

    Example:
        from pathlib import Path
        Path("feats.ark").write_text("utt1 [\\n 1 2 3\\n 4 5 6\\n 7 8 9 ]\\n")
        matrix = read_kaldi_matrix("feats.ark:5[1:2]")  # [[4, 5, 6], [7, 8, 9]]
    """
    locator, location = Locator([root]), os.fspath(location)
    try:
        return locator.read(location, whole_matrix)
    except RowError as error:
        raise RowError(f"{_key_before(locator, location)}{error}") from error


def _key_before(locator: Locator, location: str) -> str:
    path, offset, _, _ = parse_location(location)
    with contextlib.suppress(OSError, RowError), locator.blob(path, max(0, offset - _LONGEST_KEY)) as blob:
        if key := re.search(rb"([!-~]+) \Z", blob.bytes_at(0, min(offset, _LONGEST_KEY))):
            return f"Key {key[1].decode()!r}, at "
    return ""
