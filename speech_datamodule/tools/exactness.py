"""A check for users' own tests: that a DataModule's batches depend only on its data and its settings."""

import copy
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.util.errors import SettingsError

_ADVICE = "A task or transform must keep no state between rows, and take its random numbers from draw.generator."


def assert_exact(make: Callable[[], Any], *, batches: int = 20, workers: int = 2) -> None:
    """Raises an AssertionError unless the DataModule resumes exactly and does not depend on the number of workers.

    Use it in your own tests. It compares a first run with a second run, a run with workers, and two resumes. It works
    for every DataModule, and needs no model and no Trainer.

    Args:
        make: Makes a new DataModule each time that it is called, such as `lambda: TaskDataModule(...)`.
        batches: How many training batches to compare, and at most how many of each evaluation set. Training continues
            into further epochs if needed. It must be 2 or more.
        workers: How many workers to try. It must be 1 or more.

    Raises:
        AssertionError: It names the first batch and field that differ.

    Example:
        assert_exact(lambda: AudioDataModule(root="corpus", train="train_de", crop=Crop(seconds=0.5)), batches=2)
    """
    if batches < 2 or workers < 1:
        raise SettingsError(
            f"assert_exact was given {batches=} and {workers=}. It needs 2 batches and 1 worker or more."
        )

    def made(worker_count: int) -> BaseDataModule:
        data = make() if callable(make) else copy.deepcopy(make)
        data.loader = dataclasses.replace(data.loader, num_workers=worker_count)
        return data

    first, expected, states = made(0), [], {}
    for batch in itertools.islice(_training(first), batches):
        expected.append(copy.deepcopy(batch))
        if len(expected) in (1, batches // 2):
            states[len(expected)] = _as_saved(first.state_dict())
    _require_same(expected, _training(made(0)), "training", "in a second run")
    _require_same(expected, _training(made(workers)), "training", f"with {workers} workers")
    for done, state in states.items():
        (resumed := made(0)).load_state_dict(state)
        _require_same(expected[done:], _training(resumed), "training", f"after a resume at batch {done}", done)

    alone, shared = _evaluation_loaders(made(0)), _evaluation_loaders(made(workers))
    for name, loader in alone.items():
        expected = [copy.deepcopy(batch) for batch in itertools.islice(loader, batches)]
        _require_same(expected, iter(loader), name, "in a second pass")
        _require_same(expected, iter(shared[name]), name, f"with {workers} workers")


def _training(data: BaseDataModule) -> Iterator[Any]:
    loader = data.train_dataloader()
    while True:
        yield from loader


def _evaluation_loaders(data: BaseDataModule) -> dict[str, Any]:
    found = {}
    for role in ("val", "test", "predict"):
        loaders, names = getattr(data, f"{role}_dataloader")(), data.split_names(role)
        for name, loader in zip(names, loaders if isinstance(loaders, list) else [loaders], strict=True):
            found[f"{role} ({name})"] = loader
    return found


def _as_saved(state: dict[str, Any]) -> dict[str, Any]:
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _require_same(expected: list[Any], served: Iterator[Any], name: str, when: str, first_number: int = 0) -> None:
    for number, batch in enumerate(expected, start=first_number):
        if difference := next(_differences(batch, next(served, None), "batch"), None):
            raise AssertionError(f"Batch {number} of {name} is not the same {when}: {difference}. {_ADVICE}")


def _differences(first: Any, second: Any, place: str) -> Iterator[str]:
    if type(first) is not type(second):
        yield f"{place} was a {type(first).__name__} and is a {type(second).__name__}"
    elif isinstance(first, torch.Tensor | np.ndarray):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            yield f"{place} was {first.dtype} {tuple(first.shape)} and is {second.dtype} {tuple(second.shape)}"
        # NaN differs from itself.
        elif count := int(((first != second) & ((first == first) | (second == second))).sum()):
            yield f"{place} differs in {count} value(s)"
    elif isinstance(first, list | tuple) and len(first) == len(second):
        for index, (one, other) in enumerate(zip(first, second, strict=True)):
            yield from _differences(one, other, f"{place}[{index}]")
    elif isinstance(first, Mapping) and first.keys() == second.keys():
        for name in first:
            yield from _differences(first[name], second[name], f"{place}[{name!r}]")
    elif isinstance(first, list | tuple | Mapping):
        yield f"{place} had {len(first)} items and has {len(second)}, or has other keys"
    elif dataclasses.is_dataclass(first) or hasattr(first, "__dict__"):
        names = [field.name for field in dataclasses.fields(first)] if dataclasses.is_dataclass(first) else vars(first)
        for name in names:
            yield from _differences(getattr(first, name), getattr(second, name, None), f"{place}.{name}")
    elif first != second and repr(first) != repr(second):
        yield f"{place} was {first!r} and is {second!r}"
