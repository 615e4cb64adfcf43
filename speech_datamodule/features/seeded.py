"""Keyed randomness for a user's code that draws from the global generators."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# Remote rows are loaded on threads, which all share the global generators.
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def seeded_globals(generator: np.random.Generator) -> Iterator[None]:
    """Seeds Python, NumPy and torch for the block."""
    with _ONE_AT_A_TIME, globals_put_back():
        seed_globals(generator)
        yield


def seed_globals(generator: np.random.Generator) -> None:
    python_seed, numpy_seed, torch_seed = generator.integers(2**32, size=3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)


@contextlib.contextmanager
def globals_put_back() -> Iterator[None]:
    """Restores the global generators after the block, so that it does not affect the model's own random numbers."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def globals_state() -> Any:
    """Returns a value that changes whenever Python's, NumPy's or torch's global generator is used."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch.get_rng_state().numpy().tobytes()
