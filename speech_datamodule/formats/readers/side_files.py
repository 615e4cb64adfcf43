"""The further columns that some layouts keep in files beside their manifest."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.delimited import DelimitedFile, header_names
from speech_datamodule.formats.parsers.label_files import row_lines
from speech_datamodule.table.strings import trimmed
from speech_datamodule.util.textfile import filled_lines

LABEL_SUFFIXES = (".wrd", ".ltr", ".phn")


def validated_clips(path: Path) -> list[Path]:
    """CoVoST is released without transcripts and speakers, which are in Common Voice's own table."""
    validated = path.with_name("validated.tsv")
    return [validated] if validated.is_file() and not header_names(path, ["path", "sentence"]) else []


def add_validated_clips(file: DelimitedFile) -> list[str]:
    for path in validated_clips(file.path):
        clips = DelimitedFile(path, ["path", "sentence"], published="backslash").columns
        places = pc.index_in(trimmed(file.columns["path"]), trimmed(clips["path"]).combine_chunks())
        file.columns = {name: cells.take(places).fill_null("") for name, cells in clips.items()} | file.columns
        if places.null_count:
            return [
                f"has {places.null_count} clip(s) that {path.name} lacks, so they have no transcript and no speaker. "
                "To leave them out, as fairseq does, give a source with where=\"sentence != ''\"."
            ]
    return []


def label_files(path: Path) -> list[Path]:
    """Returns the files beside a wav2vec manifest, such as train.wrd, that have a line for each row."""
    return [file for suffix in LABEL_SUFFIXES if (file := path.with_suffix(suffix)).is_file()]


def add_label_files(file: DelimitedFile) -> list[str]:
    for path in label_files(file.path):
        file.columns[path.suffix[1:]] = trimmed(row_lines(path, file.path, len(file.columns["path"])))
    if "ltr" in file.columns:
        # `H I | Y O U |`
        letters = pc.replace_substring(file.columns["ltr"], " ", "")
        file.columns["ltr_as_words"] = trimmed(pc.replace_substring(letters, "|", " "))
    return []


def mls_subsets(path: Path) -> list[Path]:
    return sorted(path.parent.glob("limited_supervision/**/handles.txt"))


def mls_suffix(path: Path) -> str:
    """MLS is released as FLAC and as Opus, with the same tables."""
    first = next(itertools.chain(path.parent.glob("audio/*/*/[0-9]*.*"), [Path("absent.flac")]))
    return ".opus" if first.suffix == ".opus" and not first.with_suffix(".flac").exists() else ".flac"


def add_mls_columns(file: DelimitedFile) -> list[str]:
    ids = trimmed(file.columns["id"])
    file.columns["file"] = pc.replace_substring_regex(
        ids, r"^(\d+)_(\d+)_.*", rf"audio/\1/\2/\0{mls_suffix(file.path)}"
    )
    for path in mls_subsets(file.path):
        subset = path.relative_to(file.path.parent).parts[1]
        is_listed = pc.is_in(ids, pa.array([line for _, line in filled_lines(path)], pa.large_string()))
        others = file.columns.get("limited_supervision", pa.scalar("", pa.large_string()))
        file.columns["limited_supervision"] = pc.if_else(is_listed, subset, others)
    return []
