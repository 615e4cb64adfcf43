"""Finds the audio that a row names besides its main audio, for the commands that must have it all."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from speech_datamodule.corpus.clip import Clip, clip_of
from speech_datamodule.corpus.references import Reference, reference_of, with_list_parsed
from speech_datamodule.pipeline.row import Trace
from speech_datamodule.storage.locations import Locator, is_named_as_sound
from speech_datamodule.table.columns import Kind, Owner
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import RowError

_MEMBER = r".*\.[A-Za-z]+(:\d+){1,2}"


def clips_used(traces: Iterable[Trace]) -> list[Clip]:
    """Returns each clip that `load` asked for, once."""
    return list({clip.named: clip for trace in traces for clip in trace.clips}.values())


def other_clips(table: Table, index: int, locator: Locator, used: list[Clip]) -> list[Clip]:
    """Returns the rest of the audio in the row's lists, which `load` may choose on another draw."""
    known = {clip.named for clip in used}
    found = {}
    for column in table.columns_of(Owner.MANIFEST):
        if table.kind(column) is not Kind.ARRAY:
            for reference in _listed_in(with_list_parsed(table.value(column, index))):
                if reference not in known and _is_sound(reference):
                    found[reference] = clip_of(reference, table, index, locator)
    return list(found.values())


def _listed_in(value: Any) -> Iterator[Reference]:
    """Yields what could be audio among the items of lists, at any depth."""
    if isinstance(value, dict):
        for item in value.values():
            yield from _listed_in(item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str | dict):
                with contextlib.suppress(RowError):
                    yield reference_of(item)
            yield from _listed_in(item)


def _is_sound(reference: Reference) -> bool:
    """Goes by its name. A member of an archive has none."""
    source = reference.source
    return isinstance(source, str) and (is_named_as_sound(source) or re.fullmatch(_MEMBER, source) is not None)
