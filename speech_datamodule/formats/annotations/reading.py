"""Reads one local file of timed annotations, in the format that its name says."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from speech_datamodule.formats.annotations import nist, subtitles, textgrid
from speech_datamodule.formats.annotations.columns import SCHEMA
from speech_datamodule.table.blocks import spilled
from speech_datamodule.util.errors import ManifestError

SUFFIXES: tuple[str, ...] = (".rttm", ".ctm", ".stm", ".srt", ".vtt", ".textgrid")
REGIONS_SUFFIX = ".uem"

_READERS = {
    ".rttm": nist.read_rttm,
    ".ctm": nist.read_ctm,
    ".stm": nist.read_stm,
    ".uem": nist.read_uem,
    ".srt": subtitles.read_srt,
    ".vtt": subtitles.read_webvtt,
}


def format_of(name: str) -> str | None:
    """Returns the file's suffix in lower case, if it is one that is read here. A further .gz does not count."""
    name = name.removesuffix(".gz").lower()
    for suffix in (*SUFFIXES, REGIONS_SUFFIX):
        if name.endswith(suffix):
            return suffix
    return None


def read_annotations(path: Path, tiers: Sequence[str] = ()) -> pa.Table:
    """Returns the file's segments in its own order, with the columns of `SCHEMA`. `tiers` applies to a TextGrid."""
    suffix = format_of(path.name)
    if suffix is None:
        raise ManifestError(
            f"The name of {path} does not say what format it has. End it with one of {', '.join(SUFFIXES)}, "
            f"or with {REGIONS_SUFFIX} for regions."
        )
    if suffix == ".textgrid":
        parts = textgrid.read_textgrid(path, tiers)
    else:
        parts = _READERS[suffix](path)
    batches = [pa.RecordBatch.from_arrays(list(part.values()), schema=SCHEMA) for part in spilled(parts)]
    return pa.Table.from_batches(batches, SCHEMA)
