"""The global generators, from which the model takes its own random draws, such as dropout."""

import json
import random
from typing import Any

import numpy as np
import torch

from speech_datamodule.rng import keyed_integer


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
