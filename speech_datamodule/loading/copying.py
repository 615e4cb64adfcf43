"""Copies tensors to a GPU while it is still computing the previous step."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def copying_to(device: torch.device, non_blocking: bool) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields a function that moves a tensor. Only work that is queued after the block waits for the copies."""
    copies: list[torch.Tensor] = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (device.type == "cuda" and non_blocking and tensor.is_pinned()):
            return tensor.to(device, non_blocking=non_blocking)
        # On the model's own stream, a copy would queue behind the model's kernels.
        with torch.cuda.stream(_copy_stream(torch.cuda.current_stream(device).device_index)):
            copies.append(tensor.to(device, non_blocking=True))
        return copies[-1]

    yield copy
    if copies:
        model_stream = torch.cuda.current_stream(device)
        model_stream.wait_stream(_copy_stream(model_stream.device_index))
        for tensor in copies:
            # Otherwise the next copy could reuse this memory while the model is still reading it.
            tensor.record_stream(model_stream)
