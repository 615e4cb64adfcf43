"""Reads a speech manifest of any format into a cached table."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import require_no_annotation
from speech_datamodule.formats.parsers.json_records import is_json
from speech_datamodule.formats.parsers.records import from_records
from speech_datamodule.formats.readers.columns import read_columns
from speech_datamodule.formats.readers.datasets import parquet_files, read_parquet, read_saved, saved_files
from speech_datamodule.formats.readers.fairseq import read_fairseq_tsv
from speech_datamodule.formats.readers.kaldi_folder import KaldiData, is_scp
from speech_datamodule.formats.readers.layouts import LAYOUTS, Layout, read_layout
from speech_datamodule.formats.readers.lhotse import lhotse_files, read_lhotse
from speech_datamodule.formats.readers.librispeech import librispeech_files, read_librispeech
from speech_datamodule.formats.readers.ljspeech import has_positions, ljspeech_files, read_ljspeech, wav_folder
from speech_datamodule.formats.readers.mustc import has_flac_talks, mustc_files, read_mustc
from speech_datamodule.formats.readers.nemo import SHARDED, nemo_files, read_nemo
from speech_datamodule.formats.readers.paddle_tts import read_paddle_tts
from speech_datamodule.formats.readers.path_list import listed_shards, read_path_list
from speech_datamodule.formats.readers.plain_audio import read_audio_tree
from speech_datamodule.formats.readers.side_files import mls_suffix
from speech_datamodule.formats.readers.speechbrain import read_speechbrain, without_path_variable
from speech_datamodule.formats.readers.tar_shards import read_webdataset, tar_files
from speech_datamodule.formats.recognising import manifest_in, recognise
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, digest
from speech_datamodule.util.errors import ManifestError

SUFFIXES = (".tsv", ".csv", ".json", ".jsonl", ".jsonl.gz", ".parquet", ".tsv.gz", ".csv.gz", ".json.gz")


@dataclasses.dataclass(frozen=True)
class _Format:
    read: Callable[[Path, Manifest], Reading]
    # The table is made again when any of these files changes, or when the result of `surroundings` does.
    files: Callable[[Path], list[Path]] = lambda path: [path]
    surroundings: Callable[[Path], Any] = lambda path: None
    # Whether its paths may start with a variable, as SpeechBrain's do.
    has_variables: bool = True


def _of_layout(layout: Layout) -> _Format:
    return _Format(
        functools.partial(read_layout, layout),
        lambda path: [path, *layout.beside(path)],
        lambda path: [path.absolute().parts[-3:], layout is LAYOUTS["mls"] and mls_suffix(path)],
    )


_FORMATS = {
    **{name: _of_layout(layout) for name, layout in LAYOUTS.items()},
    "columns": _Format(read_columns),
    "fairseq": _Format(read_fairseq_tsv),
    "lhotse": _Format(read_lhotse, lhotse_files, has_variables=False),
    "librispeech": _Format(read_librispeech, librispeech_files),
    "list": _Format(
        read_path_list,
        lambda path: [path, *listed_shards(path)],
        lambda path: list(map(str, listed_shards(path))),
        has_variables=False,
    ),
    "ljspeech": _Format(read_ljspeech, ljspeech_files, wav_folder),
    "mustc": _Format(read_mustc, mustc_files, has_flac_talks),
    "nemo": _Format(read_nemo, nemo_files, lambda path: [path.is_dir(), path.parent.name == SHARDED]),
    "paddlespeech": _Format(lambda path, _: read_paddle_tts(path), has_variables=False),
    "speechbrain": _Format(read_speechbrain),
    "webdataset": _Format(
        lambda path, options: read_webdataset(list(map(str, tar_files(path))), options),
        tar_files,
        has_variables=False,
    ),
}


def is_manifest(path: Path) -> bool:
    """Whether the path names a manifest or a corpus's folder, as opposed to plain text."""
    return path.is_dir() or path.name.endswith(SUFFIXES) or is_scp(path.name)


def read_speech_manifest(
    cache: Cache,
    name: str,
    path: Path,
    options: Manifest,
    wants_audio: bool,
    labels: Path | None,
    tars: str | None = None,
) -> Table:
    """`tars` is the folder of NeMo's tars, if they are apart from their manifest."""
    if callable(options.format):
        # Nothing says which files a user's reader opens, or whether it changed, so it is run at every start.
        records = [(f"row {number}", dict(row)) for number, row in enumerate(options.format(path), start=1)]
        return cached_table(cache, name, path, lambda _: from_records(path, records), digest(repr(records)), [])
    if path.is_dir() and options.format in ("auto", "mustc", *LAYOUTS):
        path = manifest_in(path)
    if options.format == "auto":
        require_no_annotation(path)
    kind = recognise(path, options) if options.format == "auto" else options.format
    if options.format == "columns" and options.positions and not is_json(path) and has_positions(path, options):
        kind = "ljspeech"
    key = [kind, options.quoting, options.mapping, options.positions, options.ignore, options.lhotse_source]
    if kind == "audio" or is_named_as_sound(path.name):
        return read_audio_tree(cache, name, path, options)
    if kind == "kaldi":
        kaldi = KaldiData.at(path, source=options.kaldi_source, wants_audio=wants_audio, labels=labels)
        return cached_table(cache, name, path, lambda _: kaldi.read(), key, kaldi.files())
    if tars:
        read_apart = functools.partial(read_nemo, path, options, tars)
        return cached_table(cache, name, path, lambda _: read_apart(), [key, "apart"], nemo_files(path, tars))
    if kind == "arrow":
        return cached_table(cache, name, path, functools.partial(read_saved, path, options), key, saved_files(path))

    def read(embedded: BinaryIO) -> Reading:
        if kind == "parquet":
            return read_parquet(path, options, embedded)
        columns, facts = _FORMATS[kind].read(path, options)
        if _FORMATS[kind].has_variables and facts.rows_are != "packed":
            columns["audio"] = without_path_variable(columns["audio"])
        facts.format = kind
        return columns, facts

    files = parquet_files(path) if kind == "parquet" else _FORMATS[kind].files(path)
    if not files:
        raise ManifestError(f"{path} holds no {kind} files. Check the path, and data.manifest.format.")
    return cached_table(cache, name, path, read, [key, kind in _FORMATS and _FORMATS[kind].surroundings(path)], files)
