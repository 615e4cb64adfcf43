"""Does to a whole block what lhotse_cuts.py does to each cut, for the most common kind of cut.

That is a cut with one supervision of all of it, whose recording is one file with one channel and no transforms.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.cells import (
    RULES,
    require,
)
from speech_datamodule.formats.parsers.json_blocks import Block
from speech_datamodule.formats.parsers.json_columns import Field, finished, renamed_columns
from speech_datamodule.formats.readers.lhotse_cuts import on_sample
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.facts import FILE_SECONDS
from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS

Fields = Mapping[str, pa.Array]


def plain_cuts(block: Block, names: Mapping[str, Sequence[str]]) -> Part:
    cut = block.fields
    require("tracks" not in cut and ("type" not in cut or _is_one_of(cut["type"], "MonoCut", "Cut")))
    recording, supervision = _members(_whole(cut, "recording")), _members(_only(cut, "supervisions"))
    source = _members(_only(recording, "sources"))
    require(_is_one_of(_whole(source, "type"), "file", "url") and _is_unused(recording, "transforms"))
    held, channel = _only(source, "channels"), cut.get("channel", pa.repeat(0, len(block)))
    require(held.type == channel.type == pa.int64() and held.equals(channel.fill_null(0)))
    require(_is_unused(supervision, "channel") or held.equals(supervision["channel"]))
    start, duration, rate = _numbers(cut, "start"), _numbers(cut, "duration"), _numbers(recording, "sampling_rate")
    begins = _numbers(supervision, "start")
    overrun = begins + _numbers(supervision, "duration") - duration
    require((rate > 0).all() and (np.maximum(abs(begins), abs(overrun)) <= TOLERANCE_SECONDS).all())
    require(_whole(source, "source").type == pa.string())
    signal = {"id": _whole(cut, "id"), "audio": source["source"]}
    signal |= {"start": _on_samples(start, rate), "duration": _on_samples(duration, rate)}
    part = renamed_columns(block, _annotations(cut, supervision, recording), names)
    if not _is_unused(recording, "duration"):
        require(_is_unused(source, "video"))
        part[FILE_SECONDS] = pa.array(_numbers(recording, "duration"))
    return finished(block, part | {name: RULES[name].of_parsed(cells) for name, cells in signal.items()})


def _annotations(cut: Fields, supervision: Fields, recording: Fields) -> dict[str, Field]:
    found: list[tuple[str, Field]] = []
    for holder, path in ((supervision, ("supervisions", 0)), (cut, ())):
        if not _is_unused(holder, "custom"):
            found += [(name, (cells, (*path, "custom", name))) for name, cells in _members(holder["custom"]).items()]
    for name in ("speaker", "language", "gender", "text"):
        if not _is_unused(supervision, name):
            require(supervision[name].type in ((pa.string(),) if name == "text" else (pa.string(), pa.int64())))
            found.append((name, (supervision[name], ("supervisions", 0, name))))
    require(len(fields := dict(found)) == len(found))
    if "id" in recording and recording["id"].type == pa.string():
        require("recording_id" not in fields)
        fields["recording_id"] = recording["id"], ("recording", "id")
    return fields


def _is_unused(fields: Fields, name: str) -> bool:
    return name not in fields or fields[name].null_count == len(fields[name])


def _whole(fields: Fields, name: str) -> pa.Array:
    require(name in fields and not fields[name].null_count)
    return fields[name]


def _only(fields: Fields, name: str) -> pa.Array:
    """Returns the single item of each row's list."""
    lists = _whole(fields, name)
    require(pa.types.is_list(lists.type) and (np.diff(lists.offsets) == 1).all() and not lists.values.null_count)
    return lists.flatten()


def _members(objects: pa.Array) -> Fields:
    require(pa.types.is_struct(objects.type))
    return {field.name: cells for field, cells in zip(objects.type, objects.flatten(), strict=True)}


def _is_one_of(cells: pa.Array, *values: str) -> bool:
    return cells.type == pa.string() and set(pc.unique(cells).to_pylist()) <= set(values)


def _numbers(fields: Fields, name: str) -> np.ndarray:
    require(_whole(fields, name).type in (pa.int64(), pa.float64()))
    numbers = fields[name].to_numpy().astype(np.float64)
    require((abs(numbers) < 1e12).all())
    return numbers


def _on_samples(seconds: np.ndarray, rates: np.ndarray) -> pa.Array:
    is_near_half = abs(seconds * rates - np.rint(seconds * rates)) > 0.498
    seconds = seconds.copy()
    seconds[is_near_half] = list(map(on_sample, seconds[is_near_half].tolist(), rates[is_near_half].tolist()))
    return pa.array(seconds)
