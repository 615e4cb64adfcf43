"""Seeds for the model's own random draws, such as dropout."""

import random

import numpy as np
import torch

from speech_datamodule.rng import keyed_integer


def seed_model(*key: object) -> None:
    """Seeds the global generators of Python, NumPy and torch, on every device."""
    seed = keyed_integer("model", *key)
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    torch.manual_seed(seed)
