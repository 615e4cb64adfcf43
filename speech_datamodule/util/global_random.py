"""Seeds, saves and restores the global generators, which a user's code and the model draw from."""

import contextlib
import json
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from speech_datamodule.util.rng import keyed_integer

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


def seed_model(*key: object) -> None:
    """Seeds the global generators of Python, NumPy and torch, on every device."""
    seed = keyed_integer("model", *key)
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def as_text(state: dict[str, Any]) -> str:
    """Text loads with `weights_only`, which arrays do not, and with `read_plain`, which tensors do not."""
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))


def restore_random_state(text: str, device: torch.device) -> None:
    state = json.loads(text)
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words), next_gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(torch.tensor(state[device.type], dtype=torch.uint8), device)
