"""What an output is made from, so that a later run adds to it only if it would give the same lines."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
import xxhash

from speech_datamodule.corpus.arrow_export import absolute_locations
from speech_datamodule.loader.samplers import EvaluationSampler
from speech_datamodule.state.agreement import summarize_assets
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.fingerprint import SINCE_CHECKPOINT, setting_differences
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.state.upgrade import with_later_options
from speech_datamodule.storage.commands import is_command
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.table.strings import unsigned
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.workers.containers import map_tensors

# The content of this many files stands for all. Their times would change with every copy.
_FILES_SAMPLED = 256
_BYTES_SAMPLED = 1 << 12
_THREADS = 16


def origin_of(samplers: Sequence[EvaluationSampler], weights: Sequence[str], settings: Mapping[str, Any]) -> Any:
    """`weights` has each rank's `weights_digest`, and `settings` are the model's."""
    flat = own_settings(SimpleNamespace(**settings), "model")
    flat.pop("model", None)
    sets = list(map(_of_set, samplers))
    tables = [table for one in sets for table in one["tables"]]
    # Only the lines of several sources hold their names.
    if len(tables) == 1:
        tables[0]["name"] = ""
    return {"sets": sets, "weights": sorted(set(weights)), "model": flat}


def _of_set(sampler: EvaluationSampler) -> dict[str, Any]:
    pipeline = sampler.run.pipeline
    record = sampler.run.record
    corpus = sampler.builder().corpus
    batches = xxhash.xxh3_64()
    for order in sampler.all_orders:
        batches.update(order.rows.astype("<i8").tobytes() + b";")
    paths = []
    contents: list[str] = []
    for table, locator in zip(corpus.tables, pipeline.reader.locators(corpus), strict=False):
        if table.has_audio and not table.facts.is_text_only:
            cells = pc.unique(table.columns["audio"].take(np.arange(0, len(table), -(-len(table) // _FILES_SAMPLED))))
            # The lines hold absolute paths, so those must stay the same too.
            paths += [table.column_digest("audio", pipeline.config.cache)]
            paths += absolute_locations(unsigned(cells), locator).to_pylist()
            contents += map_in_order(functools.partial(_hash_of, locator), cells.to_pylist(), _THREADS)
    assets = summarize_assets(pipeline.assets.values)
    settings = record.compared_settings() | describe({"windows": getattr(pipeline.config, "windows", None)})
    return {
        "name": corpus.tables[0].name,
        "tables": list(map(record.table_fingerprint, corpus.tables)),
        "paths": digest(paths),
        "contents": contents,
        "settings": settings | {key.removeprefix("data."): value for key, value in record.components_at_first.items()},
        "assets": {name: [one["digest"], math.fsum(map(abs, one["floats"]))] for name, one in assets.items()},
        "batches": batches.hexdigest(),
    }


def _hash_of(locator: Locator, location: str) -> str:
    """Returns empty text for a file that cannot be read."""

    def attempt() -> str:
        path, offset, size, _ = parse_location(location)
        with locator.blob(path, offset, size, partly=True) as blob:
            count = min(blob.size, _BYTES_SAMPLED)
            start = (blob.size - count) // 2 if blob.has_own_end else 0
            return xxhash.xxh3_64_hexdigest(blob.bytes_at(start, count), seed=blob.size)

    with contextlib.suppress(RowError):
        if location and not is_command(location):
            return locator.retrying(location, attempt)
    return ""


def weights_digest(model: torch.nn.Module, *, is_sharded: bool) -> str:
    """It is of this rank's part, if the model is sharded."""
    content = xxhash.xxh3_128()

    def add(tensor: torch.Tensor) -> None:
        # DeepSpeed and torch each keep a shard in their own way.
        tensor = getattr(tensor, "ds_tensor", tensor)
        if hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return
        if tensor.is_quantized or type(tensor.detach()) is not torch.Tensor:
            tensor = tensor.dequantize()
        content.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        content.update(tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    # A sharded model would gather its state.
    held = [*model.parameters(), *model.buffers()] if is_sharded else list(model.state_dict().values())
    map_tensors([*held, *model.buffers(recurse=False)], add)
    # Such as the centres of k-means, which are often not registered.
    for value in vars(model).values():
        if isinstance(value, torch.Tensor):
            add(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content.update(value.tobytes())
    return content.hexdigest()


def differences(before: Any, now: Any) -> list[str]:
    if len(before["sets"]) != len(now["sets"]):
        return [f"it was made from {len(before['sets'])} set(s), and there are {len(now['sets'])}"]
    found = [text for pair in zip(before["sets"], now["sets"], strict=True) for text in _of_sets(*pair)]
    if before["weights"] != now["weights"]:
        found.append("the model has other weights, or is sharded in another way")
    for key in sorted(before["model"].keys() | now["model"].keys()):
        values = before["model"].get(key), now["model"].get(key)
        if values[0] != values[1]:
            found.append(SINCE_CHECKPOINT.value.format(key=key, before=repr(values[0]), now=repr(values[1])))
    return list(dict.fromkeys(found))


def _of_sets(before: Any, now: Any) -> Iterator[str]:
    name = now["name"]
    settings = setting_differences(with_later_options(before["settings"]), now["settings"])
    yield from settings
    for asset in sorted(before["assets"].keys() & now["assets"].keys()):
        first, second = before["assets"][asset], now["assets"][asset]
        # Another CPU may round statistics differently.
        if first[0] != second[0] or not math.isclose(first[1], second[1], rel_tol=1e-6):
            yield f"the DataModule's {asset.replace('_', ' ')} is not the same"
    if before["tables"] != now["tables"]:
        if not settings:
            yield f"it was made from {before['name']}, whose rows, cells or names were not those that {name} has now"
    elif before["paths"] != now["paths"]:
        yield f"the audio of {name} is in another place"
    elif any(old and new and old != new for old, new in zip(before["contents"], now["contents"], strict=True)):
        yield f"the audio of {name} has changed"
    elif before["batches"] != now["batches"] and not settings:
        yield f"{name} has other lengths, or other rows are left out of it"
