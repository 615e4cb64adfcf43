"""The columns that `pack` adds to a fairseq TSV, for what that format has no place for."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.manifests.cells import numbers
from speech_datamodule.manifests.delimited import DelimitedFile, first_true
from speech_datamodule.manifests.facts import Reading

VERSION_COLUMN, VERSION = "pack_version", "1"
SECONDS_COLUMN, NUMBERED_LABEL_COLUMN, STATISTICS_COLUMN = "declared_seconds", "numbered_label", "cmvn_stats"
LABEL_FILE_COLUMN, FRAME_SECONDS_COLUMN = "label_file", "stored_frame_seconds"
# The prefix of an extra column whose cells are JSON.
JSON_PREFIX = "json:"

NAMES = {"duration": [SECONDS_COLUMN], "label": [NUMBERED_LABEL_COLUMN, "label"], "cmvn": [STATISTICS_COLUMN]}


def require_version(file: DelimitedFile) -> None:
    versions = file.columns[VERSION_COLUMN]
    if (row := first_true(pc.not_equal(versions, VERSION))) is not None:
        raise file.error(
            row,
            f"the pack has format {versions[row].as_py()!r}, and this release reads {VERSION}. Upgrade "
            "speech_datamodule, or undo what was changed in this row.",
        )


def with_packs_columns(file: DelimitedFile, read: Reading) -> Reading:
    columns, facts = read
    del columns[facts.headers.pop(VERSION_COLUMN)]
    for header in file.columns:
        if header.startswith(JSON_PREFIX):
            _require_json(file, header)
            columns[header] = columns.pop(facts.headers.pop(header))
            facts.headers[header.removeprefix(JSON_PREFIX)] = header
    is_numbered = NUMBERED_LABEL_COLUMN in file.columns
    if is_numbered and (row := first_true(pc.match_substring_regex(columns["label"], r"\D"))) is not None:
        raise file.error(row, f"{NUMBERED_LABEL_COLUMN} is not a whole number. Pack the corpus again.")
    if LABEL_FILE_COLUMN in file.columns:
        facts.label_file = columns.pop(facts.headers.pop(LABEL_FILE_COLUMN))[0].as_py()
    if FRAME_SECONDS_COLUMN in file.columns:
        shifts = columns.pop(facts.headers.pop(FRAME_SECONDS_COLUMN))
        facts.frame_seconds, facts.counts_frames = float(numbers(shifts[:1], FRAME_SECONDS_COLUMN, file.error)[0]), True
    facts.audio_folders = [""]
    facts.is_pack, facts.has_numbered_labels = True, is_numbered
    return columns, facts


def _require_json(file: DelimitedFile, header: str) -> None:
    for cell in pc.unique(file.columns[header]):
        try:
            json.loads(cell.as_py())
        except ValueError:
            row = pc.index(file.columns[header], pa.scalar(cell.as_py(), cell.type)).as_py()
            raise file.error(row, f"{header} is not JSON. Pack the corpus again.") from None
