"""Reads a whole batch of stored features through native/stored.c, with no Python for each row."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speech_datamodule import native
from speech_datamodule.storage.blob import FileBlob
from speech_datamodule.storage.locations import Locator
from speech_datamodule.util.errors import ChangedError, RowError

NPY_HEADER_BYTES = 128
_MOST_OPEN_ARCHIVES = 32


class Finishing(NamedTuple):
    """What the C reader does to each row after reading it.

    It normalises, unless `least_variance` is 0. Then it applies `masks`, each a (start, stop), frequency masks first.
    """

    least_variance: float = 0.0
    masks: np.ndarray | None = None
    bin_masks: int = 0
    mask_value: float = 0.0


def read_chunks(
    archives: Sequence[tuple[Locator, str]], chunks: np.ndarray, out: np.ndarray, finishing: Finishing
) -> bool:
    """Fills `out`. Each chunk is (index in `archives`, offset, the matrix's rows, first row, rows to read).

    Returns False if anything does not match what was declared. The caller must then read the rows one by one.
    """
    library = native.kernels_for(out)
    if library is None or not all(locator.is_on_disk(path) for locator, path in archives):
        return False
    assert len(chunks) == len(out) and chunks[:, 4].max() <= out.shape[1] and chunks.min() >= 0
    assert (chunks[:, 3] + chunks[:, 4] <= chunks[:, 2]).all()
    masks = np.zeros((len(chunks), 0, 2), np.int64) if finishing.masks is None else finishing.masks
    assert len(masks) == len(chunks) and masks.dtype == np.int64 and masks.flags.c_contiguous
    step = len(chunks) if len(archives) <= _MOST_OPEN_ARCHIVES else _MOST_OPEN_ARCHIVES
    for first in range(0, len(chunks), step):
        part = np.array(chunks[first : first + step], dtype=np.int64, order="C")
        descriptors = np.zeros(len(archives), dtype=np.int64)
        with contextlib.ExitStack() as opened:
            for index in set(part[:, 0].tolist()):
                locator, path = archives[index]
                try:
                    blob = opened.enter_context(locator.blob(path))
                    locator.known.check(path, blob)
                except (OSError, RowError, ChangedError):
                    return False
                if not isinstance(blob, FileBlob):
                    return False
                descriptors[index] = blob.descriptor
            part[:, 0] = descriptors[part[:, 0]]
            masking = masks[first:].ctypes.data, masks.shape[1], finishing.bin_masks, finishing.mask_value
            sizes = len(part), *out.shape[1:]
            if not library.read_stored(
                part.ctypes.data, *sizes, finishing.least_variance, *masking, out[first:].ctypes.data
            ):
                return False
    return True
