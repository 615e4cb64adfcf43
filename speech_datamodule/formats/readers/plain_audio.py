"""Audio with no manifest: a file, a list of files, a pattern or a folder tree. Transcripts may be beside it."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import Cells
from speech_datamodule.formats.readers.columns import from_cells, with_users
from speech_datamodule.formats.splits import fixed_part, mixed_splits
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.sounds.opening import starts_as_sound
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import TEXT_PROBLEM, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import filled_lines, reading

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


class Storage:
    """Looks up versions and transcripts on the local disk. A subclass does so for remote storage."""

    def versions(self, paths: Sequence[str]) -> Iterable[object]:
        return map(_status, paths)

    def transcripts(self, paths: Sequence[str]) -> Iterable[tuple[str, str]]:
        return map(read_transcript, paths)


def read_audio_tree(cache: Cache, name: str, path: Path, options: Manifest) -> Table:
    """Reads a file, a pattern or a folder. A row's id is its path below the folder."""
    listed = None
    with reading(path):
        if path.is_dir():
            folder, found = path, list(_files_below(path))
            listed = {os.path.join(path, file) for file in found}
        elif path.exists():
            return read_audio_files(cache, name, path, [(path.name, str(path))], options)
        else:
            folder = fixed_part(path)
            matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)
            found = [match for match in matches if os.path.isfile(os.path.join(folder, match))]
    ids, notes = audio_among(path, found, is_folder=bool(listed), is_sound=functools.partial(_is_sound, folder))
    files = [(file, os.path.join(folder, file)) for file in ids]
    return read_audio_files(cache, name, path, files, options, listed=listed, notes=notes, has_folders=True)


def audio_among(
    path: Path | str, found: Sequence[str], *, is_folder: bool, is_sound: Callable[[str], bool] = is_named_as_sound
) -> tuple[list[str], list[str]]:
    """Returns the audio among the files of a folder or a pattern, and warnings about the other files."""
    ids, notes, last = sorted(set(filter(is_sound, found))), [], Path(path).name
    if not ids:
        raise ManifestError(
            f"{path} holds no audio files, and has none of the layouts that docs/formats.md lists. "
            "Check the path, or name a manifest inside it."
        )
    if is_folder and (splits := mixed_splits(dict.fromkeys(file.partition("/")[0] for file in ids if "/" in file))):
        raise ManifestError(
            f"{path} holds several splits: {name_some(splits)}. Name one, as in {last}/{splits[0]}, "
            f"or take them all with {last}/**/*."
        )
    if is_folder and (manifests := sorted(file for file in found if file.lower().endswith(_MANIFESTS))):
        notes.append(f"is read as plain audio, without {name_some(manifests, most=3)}. To use a manifest, name it.")
    if others := sorted(file for file in found if file.lower().endswith(_NOT_DECODED)):
        notes.append(f"is read without {name_some(others, most=3)}, which we cannot decode. Convert them to FLAC.")
    return ids, notes


def _is_sound(folder: Path, file: str) -> bool:
    if is_named_as_sound(file):
        return True
    path = os.path.join(folder, file)
    if file.lower().endswith(_NOT_OPENED) or not os.path.isfile(path):
        return False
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
    listed: set[str] | None = None,
    notes: Sequence[str] = (),
    has_folders: bool = False,
    storage: Storage | None = None,
) -> Table:
    """`files` are ids and their absolute paths or URLs. `listed` are the files that exist, if that is known."""
    exists = os.path.isfile if listed is None else listed.__contains__
    stems = (os.path.splitext(audio)[0] for _, audio in files)
    transcripts = [next(filter(exists, (stem + suffix for suffix in _TRANSCRIPTS)), None) for stem in stems]
    present, storage = list(filter(None, transcripts)), storage or Storage()

    def read() -> Reading:
        ids, audio = (pa.array(column, pa.large_string()) for column in zip(*files, strict=True))
        cells, problems = {"id": ids, "audio": audio}, []
        if has_folders:
            cells |= _folder_columns([one for one, _ in files])
        if present:
            found = iter(storage.transcripts(present))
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
        return cached_table(cache, name, origin, lambda _: read(), key, [])
    except ManifestError as error:
        # A Path drops one of a URL's two slashes.
        raise ManifestError(str(error).replace(str(Path(origin)), str(origin))) from error
    except UnicodeEncodeError as error:
        raise ManifestError(f"{origin}: the file name {error.object!r} is not UTF-8. Rename it.") from None


def _files_below(folder: Path) -> Iterator[str]:
    """Follows links, unless they lead back up. Skips hidden files and folders."""
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(folder),))]
    while waiting:
        below, above = waiting.pop()
        with os.scandir(folder / below) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if not entry.is_dir():
                    yield below + entry.name
                    continue
                real = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(above[-1], entry.name)
                if not any(Path(visited).is_relative_to(real) for visited in above):
                    waiting.append((f"{below}{entry.name}/", (*above, real)))


def _status(path: str) -> tuple[int, int, int] | None:
    """Returns None for a URL or a missing file. A missing file is reported when its row is read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _folder_columns(ids: Sequence[str]) -> dict[str, pa.Array]:
    """`folder1` is the outermost folder of each file, and `folder` is the innermost."""
    folders = [name.split("/")[:-1] for name in ids]
    depth = max(map(len, folders))
    columns = {f"folder{level + 1}": [(one[level:] or [""])[0] for one in folders] for level in range(depth)}
    columns |= {"folder": [(one or [""])[-1] for one in folders]} if depth else {}
    return {name: pa.array(cells, pa.large_string()) for name, cells in columns.items()}


def read_transcript(path: str) -> tuple[str, str]:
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
