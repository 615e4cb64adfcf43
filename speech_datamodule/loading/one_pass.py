"""One pass over some rows, in order, on the loader's workers."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.loading.builder import BatchBuilder, BatchResult
from speech_datamodule.loading.workers import fetched, loader_arguments
from speech_datamodule.parallel import usable_cores
from speech_datamodule.reporting import progress
from speech_datamodule.run_settings import Loader
from speech_datamodule.sampling.buckets import Bucket
from speech_datamodule.sampling.orders import WorkOrder, cut


def each_row(
    builder: BatchBuilder, rows: np.ndarray, loader: Loader, description: str, at_once: int = 32
) -> Iterator[BatchResult]:
    return each_order(
        builder, cut(rows, np.array(Bucket(len(rows), at_once).batch_sizes()), epoch=0), loader, description
    )


def each_order(
    builder: BatchBuilder, orders: Sequence[WorkOrder], loader: Loader, description: str, cores: int | None = None
) -> Iterator[BatchResult]:
    """`cores` is this process's share, where other ranks are reading too."""
    if not orders:
        return
    if loader.num_workers is None:
        # No model is running, so every core may read.
        workers = min(cores or usable_cores(), len(orders))
        loader = dataclasses.replace(loader, num_workers=workers if len(orders) > 1 else 0)
    arguments: dict[str, Any] = loader_arguments(loader, len(orders), 1, feeds_gpu=False) | {"pin_memory": False}
    answers = torch.utils.data.DataLoader(
        builder, sampler=orders, collate_fn=operator.itemgetter(0), generator=torch.Generator(), **arguments
    )
    for built in progress(fetched(answers.__iter__), description, total=len(orders)):
        if built.error:
            raise built.error
        yield built
