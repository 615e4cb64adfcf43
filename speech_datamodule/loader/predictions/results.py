"""Turns what `predict_step` returned into Arrow's columns, which hold none of the batch's memory."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from speech_datamodule.util.errors import SettingsError

# The one column of results that will be lines of text. A cell is a JSON object.
AS_JSON = "_results"

_Tensor = torch.Tensor | np.ndarray
_encoded = json.JSONEncoder(ensure_ascii=False, default=lambda value: _listed(value)).encode


def typed_results(outputs: Any, count: int) -> dict[str, pa.Array]:
    _require_one_for_each_row(outputs, count)
    columns = outputs
    if not isinstance(outputs, Mapping):
        columns = {"prediction": outputs}
        if isinstance(outputs, list) and any(isinstance(item, Mapping) for item in outputs):
            records = list(map(_record, outputs))
            names = dict.fromkeys(name for record in records for name in record)
            columns = {name: [record.get(name) for record in records] for name in names}
    typed = {}
    for name, values in columns.items():
        try:
            typed[str(name)] = _column(values)
            if "struct<>" in str(typed[str(name)].type):
                raise ValueError("Parquet has no empty dict, so return None in its place")
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise SettingsError(
                f"predict_step returned values under {name!r} that PredictionWriter cannot write as one Parquet column "
                f"({error}). Give every row the same kind of value, or write a .jsonl file."
            ) from error
    return typed


def json_results(outputs: Any, count: int) -> tuple[dict[str, pa.Array], set[str]]:
    """Returns the column, and the names in it."""
    _require_one_for_each_row(outputs, count)
    if isinstance(outputs, Mapping):
        listed = {name: _as_list(values) for name, values in outputs.items()}
        records = [{name: values[place] for name, values in listed.items()} for place in range(count)]
    else:
        records = list(map(_record, _as_list(outputs)))
    try:
        return {AS_JSON: pa.array(map(_encoded, records), pa.large_string())}, set().union(*records)
    except UnicodeError as error:
        raise SettingsError(f"predict_step returned text that UTF-8 cannot hold ({error}). Replace it.") from error


def _require_one_for_each_row(outputs: Any, count: int) -> None:
    columns = outputs if isinstance(outputs, Mapping) else {None: outputs}
    for name, values in columns.items():
        is_list = isinstance(values, list | tuple) or (isinstance(values, _Tensor) and values.ndim > 0)
        # A pair of tensors must not be mistaken for the results of two rows.
        is_pair = name is None and isinstance(values, tuple)
        if is_list and len(values) == count and not is_pair:
            continue
        found = "None" if values is None else f"a {type(values).__name__}"
        if is_list:
            found += f" of {len(values)}"
        if name:
            found += f" under {name!r}"
        raise SettingsError(
            f"predict_step returned {found}, for a batch of {count} row(s). PredictionWriter needs a list or a tensor "
            "with one item for each row, or a dict of those."
        )


def _record(item: Any) -> dict[str, Any]:
    return dict(item) if isinstance(item, Mapping) else {"prediction": item}


def _as_list(values: Any) -> Sequence[Any]:
    return values.tolist() if isinstance(values, _Tensor) else values


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise SettingsError(
            f"predict_step returned a {type(value).__name__}, which PredictionWriter cannot write. Return text, "
            "numbers, tensors, lists or dicts."
        )
    return value.tolist()


def _column(values: Any) -> pa.Array:
    if isinstance(values, _Tensor) and _holds_numbers(values):
        numbers = _as_numpy(values)
        return _nested(numbers.flatten(), [numbers.shape[1:]] * len(numbers))
    present = [value for value in values if value is not None]
    if not present or not all(isinstance(value, _Tensor | np.generic) and _holds_numbers(value) for value in present):
        return pa.array(list(map(_plain, values)))
    arrays = list(map(_as_numpy, present))
    # An empty tensor is often made with no thought for its type or its axes.
    filled = [array for array in arrays if array.size]
    if not filled:
        return pa.array(list(map(_plain, values)))
    axes = filled[0].ndim
    shapes = [(0,) * axes if array.shape == (0,) else array.shape for array in arrays]
    if set(map(len, shapes)) != {axes}:
        raise ValueError("its tensors have different numbers of axes")
    column = _nested(np.concatenate(filled, axis=None), shapes)
    if len(present) == len(values):
        return column
    is_missing = np.array([value is None for value in values])
    return column.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or value.dtype.kind in "biuf"


def _as_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    # Parquet has no such type, and float32 holds its values exactly.
    if value.dtype == torch.bfloat16:
        value = value.float()
    return value.numpy(force=True)


def _nested(numbers: np.ndarray, shapes: list[tuple[int, ...]]) -> pa.Array:
    """Takes all the rows' numbers end to end."""
    levels = []
    counts: Any = 1
    for sizes in np.array(shapes, np.int32).T if shapes[0] else ():
        levels.append(np.cumsum(sizes.repeat(counts), dtype=np.int32))
        counts = counts * sizes
    column = pa.array(numbers)
    for ends in reversed(levels):
        edges = pa.py_buffer(b"\0\0\0\0" + ends.tobytes())
        column = pa.Array.from_buffers(pa.list_(column.type), len(ends), [None, edges], children=[column])
    return column


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _listed(value)
