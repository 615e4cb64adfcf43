"""The token fields of a `ChatBatch`, padded or end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.plan.batching import Batching

IGNORED = -100


def padded_fields(
    ids: Sequence[np.ndarray], labels: Sequence[np.ndarray], pad_id: int, batching: Batching, *, on_left: bool
) -> dict[str, Any]:
    lengths = np.array(list(map(len, ids)))
    width = _rounded_up(int(lengths.max()), batching)
    is_token = np.arange(width) < lengths[:, None]
    if on_left:
        is_token = is_token[:, ::-1]
    fields = _filled(is_token, ids, labels, pad_id)
    return fields | {"attention_mask": torch.from_numpy(is_token.astype(np.int64))}


def packed_fields(
    ids: Sequence[np.ndarray], labels: Sequence[np.ndarray], pad_id: int, batching: Batching
) -> dict[str, Any]:
    offsets = np.cumsum([0, *map(len, ids)], dtype=np.int32)
    total = int(offsets[-1])
    width = _rounded_up(total, batching)
    if batching.fixed_length and batching.max_tokens:
        width = max(width, batching.max_tokens)
    return _filled(np.arange(width)[None] < total, ids, labels, pad_id) | {"offsets": torch.from_numpy(offsets)}


def _rounded_up(tokens: int, batching: Batching) -> int:
    return tokens + -tokens % (batching.pad_to_multiple or 1)


def _filled(
    is_token: np.ndarray, ids: Sequence[np.ndarray], labels: Sequence[np.ndarray], pad_id: int
) -> dict[str, Any]:
    """Puts the rows, in order, where `is_token` is true."""
    positions = [np.arange(len(row)) for row in ids]
    fields = {}
    for name, rows, padding in (
        ("input_ids", ids, pad_id),
        ("labels", labels, IGNORED),
        ("position_ids", positions, 0),
    ):
        values = np.full(is_token.shape, padding, dtype=np.int64)
        values[is_token] = np.concatenate(rows)
        fields[name] = torch.from_numpy(values)
    return fields
