"""The padded tensors of a batch."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import get_worker_info

from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.limits import MAX_BATCH_BYTES
from speech_datamodule.util.memory import recycled
from speech_datamodule.util.reporting import name_some
from speech_datamodule.workers.containers import LazyInput
from speech_datamodule.workers.transport import shared, storage_type, tensor_over

_LEAST_SAMPLES_PER_CHANNEL = 100


def allocate(shape: Sequence[int], dtype: npt.DTypeLike = np.float32) -> torch.Tensor:
    """Like `torch.empty`. In a worker the memory is shared from the start, so the batch is sent without a copy."""
    if math.prod(shape) * np.dtype(dtype).itemsize > MAX_BATCH_BYTES:
        raise SettingsError(
            f"A batch of the shape {tuple(shape)} would take over {MAX_BATCH_BYTES >> 30} GiB. Lower the caps or the "
            "padding in data.batching."
        )
    return tensor_over(recycled(shape, dtype)) if get_worker_info() is None else torch.from_numpy(shared(shape, dtype))


def pad(
    tensors: Iterable[Any], *, dim: int | None = None, value: float = 0, multiple: int = 1
) -> tuple[Any, torch.Tensor]:
    """Pads tensors of different lengths, and stacks them into a batch.

    In a worker, the batch is made in shared memory, so it reaches the trainer without being copied.

    Args:
        tensors: Tensors, arrays or lists of numbers. They may differ in length along one axis. They may also be
            what `row.inputs` returned. Those are padded as `data.batching` says, and take none of the other arguments.
        dim: That axis. None is the first, as in (frames, bins). Give -1 for (channels, samples). Without it, 2-D
            tensors that are 100 times as wide as they are long could be either, and are refused if all have one shape.
        value: What fills the padding, such as -100 for labels.
        multiple: The padded length is rounded up to a multiple of this.

    Returns:
        The padded batch, and a tensor of the lengths before padding. With `data.features_on_device`, a batch of
        `row.inputs` becomes a tensor only when it is moved: by the Trainer, or by its `to(device)`.

    Example:
        labels, lengths = pad([torch.tensor([4, 5, 6]), torch.tensor([7])], value=-100)
        assert labels.tolist() == [[4, 5, 6], [7, -100, -100]] and lengths.tolist() == [3, 1]
    """
    given = list(tensors)
    if _are_lazy(given, "pad", has_options=(dim, value, multiple) != (None, 0, 1)):
        return given[0].padded(given), long_tensor(map(len, given))
    if multiple < 1:
        raise DataError(f"pad was given multiple={multiple}. Give 1 or more.")
    rows, axis, dtype = _alike(given, dim, "pad")
    lengths, shape = [row.shape[axis] for row in rows], list(rows[0].shape)
    shape[axis] = max(lengths) + -max(lengths) % multiple
    padded = allocate((len(rows), *shape), storage_type(dtype)).view(dtype)
    for out, row, length in zip(padded, rows, lengths, strict=True):
        if length < shape[axis]:
            out.narrow(axis, length, shape[axis] - length).fill_(value)
            out = out.narrow(axis, 0, length)
        out.copy_(row)
    return padded, long_tensor(lengths)


def concatenate(
    tensors: Iterable[Any], *, dim: int | None = None, value: float = 0, length: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Puts tensors of different lengths end to end, for `data.batching.packed`. It takes what `pad` takes.

    Args:
        tensors: Tensors, arrays or lists of numbers, which may differ in length along one axis. They may also be what
            `row.inputs` returned. Those follow `data.batching.fixed_length`, and take none of the other arguments.
        dim: That axis, as for `pad`.
        value: What fills the end, up to `length`.
        length: The least length of the result. Give the cap here to have one length for `torch.compile`.

    Returns:
        The values, and int32 offsets with one more item than there are tensors. Tensor `i` is from `offsets[i]` to
        `offsets[i + 1]`. Attention kernels call these `cu_seqlens`.

    Example:
        ids, offsets = concatenate([torch.tensor([4, 5, 6]), torch.tensor([7])])
        assert ids.tolist() == [4, 5, 6, 7] and offsets.tolist() == [0, 3, 4]
    """
    given = list(tensors)
    if _are_lazy(given, "concatenate", has_options=(dim, value, length) != (None, 0, 0)):
        return given[0].concatenated(given), offsets_of(map(len, given))
    rows, axis, dtype = _alike(given, dim, "concatenate")
    offsets = offsets_of(row.shape[axis] for row in rows)
    total = int(offsets[-1])
    shape = list(rows[0].shape)
    shape[axis] = max(total, length)
    values = allocate(shape, storage_type(dtype)).view(dtype)
    torch.cat([row.to(dtype) for row in rows], axis, out=values.narrow(axis, 0, total))
    values.narrow(axis, total, shape[axis] - total).fill_(value)
    return values, offsets


def offsets_of(lengths: Iterable[int]) -> torch.Tensor:
    return torch.from_numpy(np.array([0, *itertools.accumulate(lengths)], dtype=np.int32))


def _are_lazy(given: list[Any], name: str, *, has_options: bool) -> bool:
    are_lazy = {issubclass(kind, LazyInput) for kind in set(map(type, given))}
    if True in are_lazy and (has_options or False in are_lazy):
        raise DataError(
            f"{name} was given the results of row.inputs with something else. Give them alone, and choose their "
            "padding in data.batching."
        )
    return True in are_lazy


def _alike(given: list[Any], dim: int | None, name: str) -> tuple[list[torch.Tensor], int, torch.dtype]:
    """Returns the rows as tensors, the axis on which they may differ, and a type that holds them all."""
    rows = [torch.as_tensor(tensor).detach() for tensor in given]
    if not rows or any(row.ndim == 0 or row.ndim != rows[0].ndim for row in rows):
        raise DataError(
            f"{name} was given the shapes {_shapes(rows)}. Give one or more tensors with the same number of axes. For "
            "single numbers, use torch.tensor."
        )
    if dim is not None and not -rows[0].ndim <= dim < rows[0].ndim:
        raise DataError(
            f"{name} was given dim={dim}, but the shapes are {_shapes(rows)}. Give an axis that each tensor has."
        )
    axis = _time_axis(rows, name) if dim is None else range(rows[0].ndim)[dim]
    if len({row.shape[:axis] + row.shape[axis + 1 :] for row in rows}) > 1:
        raise DataError(
            f"The tensors given to {name} may differ only along axis {axis}, but their shapes are {_shapes(rows)}. "
            "If another axis is time, name it in dim=."
        )
    # An empty list has no type of its own, and must not turn a batch of ids into floats.
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in rows if row.numel()} or {rows[0].dtype})
    return rows, axis, dtype


def _time_axis(rows: Sequence[torch.Tensor], name: str) -> int:
    """Returns the first axis, unless the rows may be (channels, samples). Then only an axis that varies is certain."""
    if rows[0].ndim != 2:
        return 0
    firsts, lasts = (set(sizes) for sizes in zip(*(row.shape for row in rows), strict=True))
    if len(firsts) > 1 or max(lasts) < _LEAST_SAMPLES_PER_CHANNEL * max(firsts):
        return 0
    if len(lasts) > 1:
        return 1
    raise DataError(
        f"{name} cannot tell which axis of {_shapes(rows)} is time. Give dim=0 for (frames, features), or dim=-1 for "
        "(channels, samples)."
    )


def _shapes(rows: Sequence[torch.Tensor]) -> str:
    return name_some(dict.fromkeys(tuple(row.shape) for row in rows)) or "[]"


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
    """Returns the padded targets shifted one step to the right, with `first` in front."""
    moved = np.empty_like(targets.numpy())
    moved[:, 1:], moved[:, :1] = targets.numpy()[:, :-1], np.reshape(first, (-1, 1))
    moved[np.arange(moved.shape[1]) >= lengths.numpy()[:, None]] = pad_id
    return torch.from_numpy(moved)


def pad_rows(rows: Sequence[np.ndarray], least_steps: int = 0) -> torch.Tensor:
    padded = allocate((len(rows), max(least_steps, *map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for out, row in zip(padded.numpy(), rows, strict=True):
        out[: len(row)], out[len(row) :] = row, 0
    return padded
