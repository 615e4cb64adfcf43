"""Detects a manifest's format from its content."""

import itertools
from pathlib import Path

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.delimited import header_names
from speech_datamodule.formats.parsers.headless import first_row
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.readers.datasets import is_saved_dataset, parquet_files
from speech_datamodule.formats.readers.fairseq import REQUIRED
from speech_datamodule.formats.readers.kaldi_folder import is_kaldi_data
from speech_datamodule.formats.readers.layouts import LAYOUTS
from speech_datamodule.formats.readers.lhotse_shar import is_shar
from speech_datamodule.formats.readers.librispeech import librispeech_files
from speech_datamodule.formats.readers.ljspeech import has_positions, is_ljspeech
from speech_datamodule.formats.readers.nemo import nemo_manifests
from speech_datamodule.formats.readers.path_list import is_path_list
from speech_datamodule.formats.readers.tar_shards import tar_files
from speech_datamodule.formats.splits import TABLES_INSIDE
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.sounds.opening import starts_as_sound
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import filled_lines, reading

# Files that are mistaken for a manifest, by their suffix, and what to name in their place.
_NOT_MANIFESTS = {
    ".ark": "Name the scp file that points into it",
    ".npy": "Name a manifest that has its path in an audio column",
    ".zip": "Unpack it, or name a manifest that points into it",
    ".xlsx": "Save it as CSV",
}
# A JSON record is of the format if it has all the fields of one of these.
_SIGNATURES = {
    "nemo": [["audio_filepath"], ["audio_file"], ["audio_filename"]],
    "paddlespeech": [["feats_lengths"], ["speech_lengths"]],
    "wenet": LAYOUTS["wenet"].signatures,
    "speechbrain": [["wav"]],
    "columns": [["audio"]],
    "audiofolder": LAYOUTS["audiofolder"].signatures,
    "lhotse": [["supervisions"], ["tracks"], ["sources"], ["recording_id", "start", "duration"], ["storage_type"]],
}


def manifest_in(folder: Path) -> Path:
    """Returns the one file that describes a corpus's folder, or the folder itself if there is none."""
    if is_kaldi_data(folder):
        return folder
    segments = sorted(folder.glob("txt/*.yaml")) if (folder / "wav").is_dir() else []
    if len(segments) == 1:
        return segments[0]
    if (transcripts := folder / "transcripts.txt").is_file() and LAYOUTS["mls"].header_of(transcripts):
        return transcripts
    if is_ljspeech(folder, Manifest()) or is_shar(folder):
        return folder
    inside = [file for name in TABLES_INSIDE if (file := folder / name).is_file()]
    if inside and not (parquet_files(folder) or tar_files(folder) or librispeech_files(folder)):
        return inside[0]
    return folder


def recognise(path: Path, options: Manifest) -> str:
    if is_kaldi_data(path):
        return "kaldi"
    if path.suffix == ".arrow" or is_saved_dataset(path):
        return "arrow"
    if path.is_dir():
        return _recognise_folder(path, options)
    if path.name.endswith((".tar", ".tar.gz", ".tgz")):
        return "webdataset"
    if path.suffix == ".parquet":
        return "parquet"
    if path.suffix in (".yaml", ".yml"):
        return "mustc"
    if not path.exists():
        return "nemo" if path.suffix in (".json", ".jsonl") else "audio"
    if remedy := _NOT_MANIFESTS.get(path.suffix):
        raise ManifestError(f"{path} is not a manifest. {remedy}.")
    with reading(path), path.open("rb") as file:
        start = file.read(512)
    if is_named_as_sound(path.name) or starts_as_sound(start):
        return "audio"
    if start.startswith(b"PAR1"):
        return "parquet"
    return _recognise_json(path, options) if is_json(path) else _recognise_lines(path, options)


def _recognise_folder(folder: Path, options: Manifest) -> str:
    if is_ljspeech(folder, options):
        return "ljspeech"
    kinds = {
        "lhotse": is_shar,
        "parquet": parquet_files,
        "webdataset": tar_files,
        "nemo": nemo_manifests,
        "librispeech": librispeech_files,
    }
    return next((kind for kind, files in kinds.items() if files(folder)), "audio")


def _recognise_json(path: Path, options: Manifest) -> str:
    fields = {plain_name(field) for _, record in itertools.islice(json_records(path), 1) for field in record}
    if (audio := plain_name(options.mapping.get("audio", ""))) in fields:
        return _kind_with_mapped_audio(audio, fields)
    kinds = (kind for kind, signatures in _SIGNATURES.items() if any(fields.issuperset(one) for one in signatures))
    return next(kinds, "columns")


def _recognise_lines(path: Path, options: Manifest) -> str:
    if has_positions(path, options) and not (len(first_row(path).cells) == 1 and is_path_list(path)):
        return "ljspeech"
    audio = plain_name(options.mapping.get("audio", ""))
    if audio and (names := header_names(path, [audio])):
        return _kind_with_mapped_audio(audio, set(names))
    if header_names(path, REQUIRED):
        return "fairseq"
    if is_ljspeech(path, options):
        return "ljspeech"
    if header_names(path, ["id", "wav"]):
        return "speechbrain"
    names = header_names(path, ["audio"])
    for kind, layout in LAYOUTS.items():
        # A table of the user's own may have any of these columns besides its audio.
        may_be = not names or kind in ("covost", "common_voice")
        if may_be and layout.header_of(path) and (not layout.skips or "\t" not in next(filled_lines(path))[1]):
            return kind
    if not names and not options.mapping and header_names(path, ["client_id", "path"]):
        return "common_voice"
    if is_path_list(path):
        return "list"
    # A fairseq header with one name mistyped must not be taken for another format.
    is_like_fairseq = any(name.startswith(("tgt_", "n_frames")) for name in names) or (
        not names and header_names(path, ["n_frames"])
    )
    return "fairseq" if is_like_fairseq and not options.mapping else "columns"


def _kind_with_mapped_audio(audio: str, names: set[str]) -> str:
    """SpeechBrain's recipes for separation and enhancement have mix_wav or noisy_wav, and no wav."""
    if audio.endswith("_wav") and "id" in names and not names & {"start", "end"}:
        return "speechbrain"
    return "audiofolder" if audio.endswith("_file_name") and "start" not in names else "columns"
