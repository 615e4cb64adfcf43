"""Random numbers that are keyed by (seed, epoch, draw, purpose). Nothing here has state."""

import hashlib
from typing import Any, NamedTuple

import numpy as np


def _key(*parts: object) -> bytes:
    return hashlib.blake2b(":".join(map(str, parts)).encode()).digest()


def keyed_integer(*parts: object) -> int:
    """Returns 64 random bits that depend only on the parts."""
    return int.from_bytes(_key(*parts)[:8], "little")


class _Seed(np.random.bit_generator.ISeedSequence):
    """Skips NumPy's own seed mixing, which takes longer than masking a whole utterance. A key is already a hash."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._key, dtype, n_words)


class Draw(NamedTuple):
    """One use of one row in an epoch, and the source of that use's random numbers. `Task.load` is given one.

    A row that is used twice in an epoch has two draws, which give different random numbers.

    Members: `generator`, `is_training`, `number`.

    Attributes:
        number: The draw's place in its epoch, or in its pass over an evaluation set.
        is_training: False in validation, test and prediction, where every pass gets the same random numbers.

    Example:
        def load(self, row, draw):
            gain = draw.generator("gain").uniform(0.5, 1) if draw.is_training else 1
            return gain * row.audio()
    """

    seed: int
    epoch: int
    number: int
    is_training: bool = False

    def generator(self, purpose: str) -> np.random.Generator:
        """Returns a NumPy generator that depends only on the seed, the epoch, the draw's place in it and `purpose`.

        Args:
            purpose: Any name, such as `"crop"`. Asking twice with one name gives the same numbers twice, so use a
                different name for each purpose, or keep the generator.
        """
        key = _key(self.seed, self.epoch, self.number, purpose)
        return np.random.Generator(np.random.PCG64(_Seed(key)))  # type: ignore[arg-type]


def hashed(counters: np.ndarray, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    """Returns a random uint64 for each counter, by SplitMix64. Different counters give different values.

    Plans use this instead of NumPy's generators, whose streams may change from one release to the next.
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
    """Returns a random float for each counter, from 0 up to but not including 1."""
    return (hashed(counters, seed=seed, epoch=epoch, purpose=purpose) >> np.uint64(11)) / 2.0**53


def below(limits: np.ndarray | int, counters: np.ndarray, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    """Returns a random integer for each counter, from 0 up to but not including its limit."""
    if np.max(limits) == 1:
        return np.zeros(len(counters), dtype=np.int64)
    return (uniform(counters, seed=seed, epoch=epoch, purpose=purpose) * limits).astype(np.int64)


def permutation(size: int, *, seed: int, epoch: int, purpose: str) -> np.ndarray:
    return np.argsort(hashed(np.arange(size), seed=seed, epoch=epoch, purpose=purpose))
