"""Tells a speech manifest's format from its content, and reads it into a cached table."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow.compute as pc

from speech_datamodule.cache import Cache, digest
from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import read_columns
from speech_datamodule.manifests.common_voice import read_common_voice
from speech_datamodule.manifests.delimited import find_header, first_true, plain_name
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.fairseq_tsv import REQUIRED, read_fairseq_tsv
from speech_datamodule.manifests.json_records import is_json, json_records
from speech_datamodule.manifests.kaldi_folder import KaldiData, is_kaldi_data
from speech_datamodule.manifests.lhotse import lhotse_files, read_lhotse
from speech_datamodule.manifests.lhotse_shar import shar_cuts
from speech_datamodule.manifests.librispeech import librispeech_files, read_librispeech
from speech_datamodule.manifests.ljspeech import is_ljspeech, ljspeech_files, read_ljspeech
from speech_datamodule.manifests.nemo import nemo_files, read_nemo
from speech_datamodule.manifests.paddle_tts import read_paddle_tts
from speech_datamodule.manifests.parquet import parquet_files, read_parquet
from speech_datamodule.manifests.records import from_records
from speech_datamodule.manifests.speechbrain import read_speechbrain
from speech_datamodule.manifests.table import Table, cached_table
from speech_datamodule.manifests.tar_shards import read_webdataset, tar_files
from speech_datamodule.source import Manifest
from speech_datamodule.textfile import reading

SUFFIXES = (".tsv", ".csv", ".json", ".jsonl", ".jsonl.gz", ".parquet")

_READERS: dict[str, Callable[[Path, Manifest], Reading]] = {
    "fairseq": read_fairseq_tsv,
    "nemo": read_nemo,
    "lhotse": read_lhotse,
    "speechbrain": read_speechbrain,
    "common_voice": read_common_voice,
    "librispeech": read_librispeech,
    "ljspeech": read_ljspeech,
    "paddlespeech": lambda path, _: read_paddle_tts(path),
    "webdataset": lambda path, options: read_webdataset(list(map(str, tar_files(path))), options),
    "columns": read_columns,
}
_FILES = {
    "nemo": nemo_files,
    "webdataset": tar_files,
    "lhotse": lhotse_files,
    "parquet": parquet_files,
    "librispeech": librispeech_files,
    "ljspeech": ljspeech_files,
}
_TELLING_FIELDS = {
    "nemo": {"audio_filepath", "audio_file", "audio_filename"},
    "paddlespeech": {"feats_lengths", "speech_lengths"},
    "speechbrain": {"wav"},
    "columns": {"audio"},
    "lhotse": {"supervisions", "tracks", "sources", "recording_id"},
}
_TELLING_COLUMNS = {
    "fairseq": REQUIRED,
    "common_voice": ("client_id", "path", "sentence"),
    "speechbrain": ("id", "wav"),
}


def is_manifest(path: Path) -> bool:
    """As opposed to plain text."""
    return path.is_dir() or path.name.endswith((*SUFFIXES, ".scp"))


def recognise(path: Path, options: Manifest) -> str:
    if is_kaldi_data(path):
        return "kaldi"
    if is_ljspeech(path, options):
        return "ljspeech"
    if path.is_dir():
        return _recognise_folder(path)
    if path.name.endswith((".tar", ".tar.gz", ".tgz")):
        return "webdataset"
    if path.suffix == ".parquet":
        return "parquet"
    with reading(path), path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return "parquet"
    return _recognise_json(path, options) if is_json(path) else _recognise_header(path, options)


def _recognise_folder(folder: Path) -> str:
    if shar_cuts(folder):
        return "lhotse"
    for name in ("parquet", "webdataset", "librispeech"):
        if _FILES[name](folder):
            return name
    raise ManifestError(
        f"{folder} is not a Kaldi, LibriSpeech, LJSpeech, Lhotse Shar, Parquet or WebDataset folder. "
        "Name a manifest or a split inside it."
    )


def _recognise_json(path: Path, options: Manifest) -> str:
    fields = {plain_name(field) for _, record in itertools.islice(json_records(path), 1) for field in record}
    if plain_name(options.columns.get("audio", "")) in fields:
        return "columns"
    return next((name for name, telling in _TELLING_FIELDS.items() if telling & fields), "columns")


def _recognise_header(path: Path, options: Manifest) -> str:
    if "audio" in options.columns and _header(path, [plain_name(options.columns["audio"])]):
        return "columns"
    for name, columns in _TELLING_COLUMNS.items():
        if _header(path, columns):
            return name
    names = _header(path, ["audio"])
    if not names and not options.columns and _header(path, ["client_id", "path"]):
        return "common_voice"
    # A fairseq header with one name mistyped must not pass for something else.
    is_like_fairseq = any(name.startswith(("tgt_", "n_frames")) for name in names)
    return "columns" if options.columns or (names and not is_like_fairseq) else "fairseq"


def _header(path: Path, required: Sequence[str]) -> list[str]:
    """The names in the header that has the required ones, if there is such a header."""
    with contextlib.suppress(ManifestError):
        return find_header(path, required).names
    return []


def read_speech_manifest(
    cache: Cache, name: str, path: Path, options: Manifest, wants_audio: bool, labels: Path | None
) -> Table:
    if callable(options.format):
        # Nothing says which files a user's reader opens, or whether it changed, so it is run at every start.
        records = [(f"row {number}", dict(row)) for number, row in enumerate(options.format(path), start=1)]
        return cached_table(
            cache, name, path, lambda _: completed(from_records(path, records)), digest(repr(records)), []
        )
    kind = recognise(path, options) if options.format == "auto" else options.format
    key = [kind, options.quoting, dict(options.columns)]
    if kind == "kaldi":
        kaldi = KaldiData.at(path, source=options.kaldi_source, wants_audio=wants_audio, labels=labels)
        return cached_table(cache, name, path, lambda _: completed(kaldi.read()), key, kaldi.files())

    def read(embedded: BinaryIO) -> Reading:
        if kind == "parquet":
            return completed(read_parquet(path, options, embedded))
        return completed(_READERS[kind](path, options))

    files = _FILES[kind](path) if kind in _FILES else [path]
    if not files:
        raise ManifestError(f"{path} holds no {kind} files. Check the path, and data.manifest.format.")
    return cached_table(cache, name, path, read, key, files)


def completed(read: Reading) -> Reading:
    """Adds what is found the same way for every format."""
    columns, facts = read
    if "label" not in columns and "speaker" in columns:
        columns["label"], facts.are_labels_speakers = columns["speaker"], True
    facts.first_command = first_true(pc.ends_with(columns["audio"], "|"))
    return columns, facts
