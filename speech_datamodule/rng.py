"""Randomness keyed by (seed, epoch, draw, purpose). Nothing here has state."""

import hashlib
from typing import Any, NamedTuple

import numpy as np


def _key(*parts: object) -> bytes:
    return hashlib.blake2b(":".join(map(str, parts)).encode()).digest()


def keyed_integer(*parts: object) -> int:
    """64 random bits that follow from the parts."""
    return int.from_bytes(_key(*parts)[:8], "little")


class _Seed(np.random.bit_generator.ISeedSequence):
    """A key is well mixed already, and NumPy's own mixing would cost more than masking a whole utterance."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._key, dtype, n_words)


class Draw(NamedTuple):
    """One use of one row in a batch. A row that is used twice in an epoch has two draws, with different numbers."""

    seed: int
    epoch: int
    number: int
    is_training: bool = False

    def generator(self, purpose: str) -> np.random.Generator:
        """A random generator that depends only on this draw and on `purpose`, which is any name, such as "crop".

        Asking twice with one name gives the same numbers twice. In evaluation, every pass gets the same numbers.
        """
        key = _key(self.seed, self.epoch, self.number, purpose)
        return np.random.Generator(np.random.PCG64(_Seed(key)))  # type: ignore[arg-type]


def hashed(counters: np.ndarray, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    """A random uint64 for each counter, by SplitMix64. Distinct counters give distinct values.

    Plans use this in place of NumPy's generators, whose streams may change from one release to the next.
    """
    mixed = counters.astype(np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(keyed_integer(seed, epoch, purpose))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(counters: np.ndarray, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    """From 0 up to 1."""
    return (hashed(counters, seed=seed, epoch=epoch, purpose=purpose) >> np.uint64(11)) / 2.0**53


def below(limits: np.ndarray | int, counters: np.ndarray, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    if np.max(limits) == 1:
        return np.zeros(len(counters), dtype=np.int64)
    return (uniform(counters, seed=seed, epoch=epoch, purpose=purpose) * limits).astype(np.int64)


def permutation(size: int, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    return np.argsort(hashed(np.arange(size), seed=seed, epoch=epoch, purpose=purpose))
