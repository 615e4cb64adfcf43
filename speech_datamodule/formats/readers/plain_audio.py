"""Audio with no manifest: a file, a list of files, a pattern or a folder tree. Transcripts may be beside it."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import Cells
from speech_datamodule.formats.places import LocalPlace, Place, Transcript
from speech_datamodule.formats.readers.columns import from_cells, with_users
from speech_datamodule.formats.splits import mixed_splits
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.sounds.opening import starts_as_sound
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import TEXT_PROBLEM, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import filled_lines

_NAMES = {"id": ["id"], "audio": ["audio"], "text": ["text"], "speaker": ["folder1"]}
# The first that exists is the transcript.
_TRANSCRIPTS = (".normalized.txt", ".txt", ".lab", ".TXT", ".LAB")
_NO_TRANSCRIPT = "it has no .txt or .lab beside it, though other files do. Add one"
_MANIFESTS = (".csv", ".tsv", ".json", ".jsonl", ".scp", ".parquet", ".stm", "transcripts.txt")
_NOT_DECODED = (".ac3", ".ape", ".avi", ".flv", ".gsm", ".mpc", ".mpg", ".pcm", ".shn", ".spx", ".tta", ".wv")
# Corpora have one of these for each clip, and opening them all would slow a start. The last are copies of audio.
_NOT_OPENED = (
    *(*_MANIFESTS, *_NOT_DECODED, ".txt", ".lab", ".textgrid", ".phn", ".wrd", ".npy", ".npz", ".pt", ".jpg", ".png"),
    *(".bak", ".orig", ".part", ".crdownload", ".tmp", "~"),
)
_LASTING_ERRORS = (FileNotFoundError, IsADirectoryError)
_TIMED_LINE = re.compile(r"\d+(\.\d+)?\s+\d+(\.\d+)?\s+\S.*")
# TIMIT starts each transcript with its first and last sample.
_SAMPLE_RANGE = re.compile(r"^0 \d{4,} (?=\D)")


def read_audio_tree(cache: Cache, name: str, origin: Path | str, place: Place, options: Manifest) -> Table:
    """Reads a local or remote pattern or folder. A row's id is its path below the folder."""
    tree = place.tree
    ids = sorted({file for file in tree.files if is_named_as_sound(file) or _starts_as_sound(tree.folder, file)})
    if not ids:
        raise ManifestError(
            f"{place.where} holds no audio files, and has none of the layouts that docs/formats.md lists. "
            "Check the path, or name a manifest inside it."
        )
    notes = []
    if tree.is_whole_folder:
        _require_one_split(place.where, ids)
        if manifests := sorted(file for file in tree.files if file.lower().endswith(_MANIFESTS)):
            notes.append(f"is read as plain audio, without {name_some(manifests, most=3)}. To use a manifest, name it.")
    if others := sorted(file for file in tree.files if file.lower().endswith(_NOT_DECODED)):
        notes.append(f"is read without {name_some(others, most=3)}, which we cannot decode. Convert them to FLAC.")
    files = [(file, tree.folder.below(file)) for file in ids]
    return read_audio_files(cache, name, origin, files, options, place=place, listed=tree.listed, notes=notes)


def _require_one_split(folder: str, ids: Sequence[str]) -> None:
    if splits := mixed_splits(dict.fromkeys(file.partition("/")[0] for file in ids if "/" in file)):
        last = Path(folder).name
        raise ManifestError(
            f"{folder} holds several splits: {name_some(splits)}. Name one, as in {last}/{splits[0]}, "
            f"or take them all with {last}/**/*."
        )


def _starts_as_sound(folder: Place, file: str) -> bool:
    if folder.path is None or file.lower().endswith(_NOT_OPENED):
        return False
    path = folder.below(file)
    if os.path.isfile(path):
        with contextlib.suppress(PermissionError), open(path, "rb") as opened:
            return starts_as_sound(opened.read(64))
    return False


def read_audio_files(
    cache: Cache,
    name: str,
    origin: Path | str,
    files: Sequence[tuple[str, str]],
    options: Manifest,
    *,
    place: Place | None = None,
    listed: set[str] | None = None,
    notes: Sequence[str] = (),
) -> Table:
    """`files` are ids and their absolute paths or URLs.

    `place` is the folder or pattern that they came from, if any. `listed` are the files that exist, if that is known.
    """
    exists = os.path.isfile if listed is None else listed.__contains__
    stems = (os.path.splitext(audio)[0] for _, audio in files)
    transcripts = [next(filter(exists, (stem + suffix for suffix in _TRANSCRIPTS)), None) for stem in stems]
    present = list(filter(None, transcripts))
    has_folders = place is not None
    storage = place or LocalPlace(Path())

    def read() -> Reading:
        ids, audio = (pa.array(column, pa.large_string()) for column in zip(*files, strict=True))
        cells, problems = {"id": ids, "audio": audio}, []
        if has_folders:
            cells |= _folder_columns([one for one, _ in files])
        if present:
            found = iter(storage.transcripts(present, _read_transcript))
            pairs = (next(found) if transcript else ("", _NO_TRANSCRIPT) for transcript in transcripts)
            texts, problems = map(list, zip(*pairs, strict=True))
            problems = [problem and f"{one}: {problem}" for (one, _), problem in zip(files, problems, strict=True)]
            cells["text"] = pa.array(texts, pa.large_string())
        columns, facts = from_cells(Cells(Path(origin), cells, lambda row: files[row][0]), with_users(_NAMES, options))
        facts.notes += notes
        facts.rows_are = "files"
        return columns | ({TEXT_PROBLEM: problems} if any(problems) else {}), facts

    # Lengths are cached under the table's name, so it must change when any file does.
    listing = xxhash.xxh3_128()
    rows = zip(files, transcripts, strict=True)
    versions = iter(storage.versions([path for (_, audio), text in rows for path in (audio, text) if path]))
    for (one, audio), transcript in zip(files, transcripts, strict=True):
        listing.update(repr((one, audio, next(versions), transcript, transcript and next(versions))).encode())
    key = ["audio", listing.hexdigest(), options.mapping, options.ignore, list(notes), has_folders]
    try:
        return cached_table(cache, name, origin, read, key, [])
    except ManifestError as error:
        # A Path drops one of a URL's two slashes.
        raise ManifestError(str(error).replace(str(Path(origin)), str(origin))) from error
    except UnicodeEncodeError as error:
        raise ManifestError(f"{origin}: the file name {error.object!r} is not UTF-8. Rename it.") from None


def _folder_columns(ids: Sequence[str]) -> dict[str, pa.Array]:
    """`folder1` is the outermost folder of each file, and `folder` is the innermost."""
    folders = [name.split("/")[:-1] for name in ids]
    depth = max(map(len, folders))
    columns = {f"folder{level + 1}": [(one[level:] or [""])[0] for one in folders] for level in range(depth)}
    columns |= {"folder": [(one or [""])[-1] for one in folders]} if depth else {}
    return {name: pa.array(cells, pa.large_string()) for name, cells in columns.items()}


def _read_transcript(path: str) -> Transcript:
    """Returns the text and the problem with it, which is empty if there is none."""
    try:
        lines = [line for _, line in filled_lines(Path(path))]
    except ManifestError as error:
        # A failed read may pass, so it must not be cached as the row's problem.
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, _LASTING_ERRORS):
            raise
        return "", str(error).rstrip(".")
    if len(lines) > 1 and all(map(_TIMED_LINE.fullmatch, lines)):
        return "", f"{os.path.basename(path)} holds times and labels. Replace it with the plain transcript"
    return _SAMPLE_RANGE.sub("", " ".join(lines)), ""
