"""The padded tensors of a batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import get_worker_info

from speech_datamodule.datamodules.transport import shared, tensor_over
from speech_datamodule.memory import recycled


def allocate(shape: Sequence[int], dtype: npt.DTypeLike = np.float32) -> torch.Tensor:
    """Unset memory. In a worker it is shared from the start, so that the batch is never copied on its way out."""
    return tensor_over(recycled(shape, dtype)) if get_worker_info() is None else torch.from_numpy(shared(shape, dtype))


def long_tensor(values: Iterable[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(list(values), dtype=np.int64))


def pad_ids(sequences: Sequence[Sequence[int] | np.ndarray], pad_id: int, multiple: int = 1) -> torch.Tensor:
    longest = max(map(len, sequences))
    padded = np.full((len(sequences), longest + -longest % multiple), pad_id, dtype=np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(padded)


def decoder_inputs(
    targets: torch.Tensor, lengths: torch.Tensor, first: int | Sequence[int], pad_id: int
) -> torch.Tensor:
    """Padded targets moved one step to the right, after `first`."""
    moved = np.empty_like(targets.numpy())
    moved[:, 1:], moved[:, :1] = targets.numpy()[:, :-1], np.reshape(first, (-1, 1))
    moved[np.arange(moved.shape[1]) >= lengths.numpy()[:, None]] = pad_id
    return torch.from_numpy(moved)


def pad_rows(rows: Sequence[np.ndarray], least_steps: int = 0) -> torch.Tensor:
    padded = allocate((len(rows), max(least_steps, *map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for out, row in zip(padded.numpy(), rows, strict=True):
        out[: len(row)], out[len(row) :] = row, 0
    return padded
