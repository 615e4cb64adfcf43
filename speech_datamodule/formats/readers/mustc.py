"""MuST-C and mTEDx: `<pair>/data/<split>/`, with whole talks in `wav/`, and their segments and texts in `txt/`."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.label_files import row_lines
from speech_datamodule.formats.parsers.records import from_records, renamed
from speech_datamodule.formats.parsers.yaml_file import read_yaml
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.columns import with_users
from speech_datamodule.table.facts import Conventions, Reading, plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some

_NAMES = {
    "audio": ["wav"],
    "start": ["offset"],
    "duration": ["duration"],
    "speaker": ["speaker_id"],
    "text": ["translation"],
    "source_text": ["transcript"],
}
# What may follow a language's code, as in zh-CN or zh-Hans.
_REGION = "(?:[-_][A-Z][A-Za-z]{1,3})*"


def segments_in(folder: Place, options: Manifest) -> list[str]:
    if not (folder.has_folder("wav") and folder.has_folder("txt")):
        return []
    files = [f"txt/{name}" for name in folder.at(folder.below("txt")).names if name.endswith(".yaml")]
    return files if len(files) == 1 or folder.path is None else []


def mustc_files(path: Path) -> list[Path]:
    return [path, *map(path.with_suffix, (f".{language}" for language in _languages(path)))]


def has_flac_talks(path: Path) -> bool:
    """mTEDx's segments name .wav files, but its talks are .flac."""
    talks = path.absolute().parent.parent / "wav"
    return next(talks.glob("*.flac"), None) is not None and next(talks.glob("*.wav"), None) is None


def _languages(path: Path) -> list[str]:
    """Returns the source and target languages, from the name of the pair's folder or else from the text files."""
    beside = (file.suffix[1:] for file in path.parent.glob(f"{glob.escape(path.stem)}.*"))
    present = sorted(name for name in beside if re.fullmatch(f"[a-z]{{2,3}}{_REGION}", name) and name != "yml")
    for folder in path.absolute().parents:
        for source in present:
            target = folder.name.removeprefix(f"{source}-")
            if target != folder.name and target in present:
                return [source, target]
        pair = folder.name.split("-", 1)
        if len(pair) == 2 and pair[0] in present and re.fullmatch(f"[a-z]{{2}}{_REGION}", pair[1]):
            raise ManifestError(f"{path} has no {path.stem}.{pair[1]} beside it. Put that text there.")
    if len(present) == 2 and "en" in present:
        return sorted(present, key=lambda language: language != "en")
    if len(present) > 1:
        raise ManifestError(
            f"{path} has texts in {name_some(present)}, and the spoken one is not clear. Keep the split under a "
            "folder that is named for its pair, as in es-fr/data/train."
        )
    return present * 2


def read_mustc(path: Path, options: Manifest) -> Reading:
    # Every value stays text, since fairseq's ids depend on how the offsets are written.
    segments = read_yaml(path, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    if _is_input_cfg(segments):
        raise ManifestError(
            f"{path} is NeMo's input_cfg, which lists data sets and not rows, so it is not a manifest. Name the "
            "manifests that it lists in data.train, and give their weights in data.mixing.weights."
        )
    if not isinstance(segments, list) or not all(isinstance(one, dict) for one in segments):
        raise ManifestError(
            f"{path} is not a list of MuST-C segments, each with wav, offset and duration. Name a manifest."
        )
    names, languages, is_flac = with_users(_NAMES, options), _languages(path), has_flac_talks(path)
    texts = [row_lines(file, path, len(segments)).to_pylist() for file in mustc_files(path)[1:]]
    wants_transcript = plain_name(options.mapping.get("text", "")) == "transcript"

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for index, (segment, name) in enumerate(zip(segments, _ids(segments, by_value=is_flac), strict=True)):
            lines = {
                side: text[index].strip() for side, text in zip(("transcript", "translation"), texts, strict=False)
            }
            row = renamed(segment | lines, names) | {"id": name}
            if languages:
                row |= {"source_language": languages[0], "target_language": languages[not wants_transcript]}
            if is_flac and isinstance(row["audio"], str):
                row["audio"] = row["audio"].replace(".wav", ".flac")
            yield f"segment {index + 1}", row

    columns, facts = from_records(path, rows())
    facts.audio_folders = ["../wav"]
    facts.conventions = Conventions(truncates_times=True, overshoot_seconds=0.5)
    return columns, facts


def _is_input_cfg(content: Any) -> bool:
    first = content[0] if content and isinstance(content, list) else content
    return isinstance(first, dict) and bool(first.keys() & {"input_cfg", "manifest_filepath", "cuts_path", "shar_path"})


def _ids(segments: list[dict[str, Any]], *, by_value: bool) -> list[str]:
    """Returns fairseq's ids. It numbers a talk's segments by their offsets, which for MuST-C it sorts as text."""
    talks, ids = defaultdict(list), [""] * len(segments)
    for index, segment in enumerate(segments):
        offset = str(segment.get("offset"))
        is_number = by_value and re.fullmatch(r"\d+\.?\d*", offset)
        talks[str(segment.get("wav"))].append((float(offset) if is_number else 0.0, "" if is_number else offset, index))
    for talk, members in talks.items():
        for number, (*_, index) in enumerate(sorted(members)):
            ids[index] = f"{Path(talk).stem}_{number}"
    return ids
