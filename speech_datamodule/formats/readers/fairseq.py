"""fairseq's speech-to-text TSV, and the columns that `pack` adds for what that format has no place for."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import override
from speech_datamodule.formats.parsers.cells import numbers
from speech_datamodule.formats.parsers.delimited import DelimitedFile, find_header
from speech_datamodule.formats.readers.columns import USUAL_NAMES, Lines, from_cells, with_users
from speech_datamodule.table.array_cells import is_cell
from speech_datamodule.table.blocks import blocks, first_true, gathered
from speech_datamodule.table.columns import Kind, extra_column
from speech_datamodule.table.facts import PACKED_FILES, Reading

REQUIRED = ("id", "audio", "n_frames")
# Our name for each optional column, and fairseq's.
OPTIONAL = {
    "text": "tgt_text",
    "speaker": "speaker",
    "label": "label",
    "source_text": "src_text",
    "source_language": "src_lang",
    "target_language": "tgt_lang",
}
_NAMES = {name: [name] for name in REQUIRED} | {name: [header] for name, header in OPTIONAL.items()}

VERSION_COLUMN = "pack_version"
# The second adds rows with no audio, FILES_COLUMN and ARRAY_PREFIX.
VERSIONS = ("1", "2")
FILES_COLUMN = "packed_files"
SECONDS_COLUMN, NUMBERED_LABEL_COLUMN, STATISTICS_COLUMN = "declared_seconds", "numbered_label", "cmvn_stats"
LABEL_FILE_COLUMN, FRAME_SECONDS_COLUMN = "label_file", "stored_frame_seconds"
# The prefix of an extra column whose cells are JSON.
JSON_PREFIX = "json:"
# The prefix of one whose cells are those of table/array_cells.py, in base 64.
ARRAY_PREFIX = "array:"

NAMES = {"duration": [SECONDS_COLUMN], "label": [NUMBERED_LABEL_COLUMN, "label"], "cmvn": [STATISTICS_COLUMN]}


def has_mistyped_header(lines: Lines) -> bool:
    """Such a file must not be taken for another format."""
    if lines.options.mapping:
        return False
    if lines.audio_header:
        return any(name.startswith(("tgt_", "n_frames")) for name in lines.audio_header)
    return lines.has_header("n_frames") and not lines.options.audio_is_optional


def read_fairseq_tsv(path: Path, options: Manifest) -> Reading:
    header = find_header(path, REQUIRED, _remedy)
    if VERSION_COLUMN not in header.names:
        file = DelimitedFile(path, REQUIRED, options.quoting)
        return from_cells(file, with_users(_NAMES, options), audio_is_optional=options.audio_is_optional)
    # The options describe the corpus that was packed. They apply only if another program has re-saved the pack with
    # ambiguous quotes.
    file = DelimitedFile(path, REQUIRED, "spreadsheet" if header.is_quoted else "none")
    if not header.is_quoted and file.first_doubtful_quote() is not None:
        file = DelimitedFile(path, REQUIRED, options.quoting)
    require_version(file)
    return with_packs_columns(file, from_cells(file, _NAMES | NAMES, audio_is_optional=options.audio_is_optional))


def _remedy(names: list[str]) -> str:
    """A table with a `tgt_*` column is detected as fairseq's, though it may be the user's own."""
    advice = f"It is read as fairseq's TSV, which needs the columns {', '.join(REQUIRED)}. Check their spelling."
    if "audio" not in names:
        return f"{advice} For any other table, name its audio column, as in {override({'audio': 'NAME'})}."
    # The `columns` format would silently leave these as extra columns.
    needed = {ours: name for ours, name in OPTIONAL.items() if name in names and name not in USUAL_NAMES[ours]}
    return (
        f"{advice} To read it as a plain table, which needs only audio, set: "
        f"{f'data.manifest.format=columns {override(needed)}'.strip()}\n"
        f"In Python, that is manifest=Manifest(format='columns'{f', columns={needed}' if needed else ''})."
    )


def require_version(file: DelimitedFile) -> None:
    versions = file.columns[VERSION_COLUMN]
    if (row := first_true(pc.invert(pc.is_in(versions, pa.array(VERSIONS, versions.type))))) is not None:
        raise file.error(
            row,
            f"the pack has format {versions[row].as_py()!r}, and this release reads up to {VERSIONS[-1]}. Upgrade "
            "speech_datamodule, or undo what was changed in this row.",
        )


def with_packs_columns(file: DelimitedFile, read: Reading) -> Reading:
    columns, facts = read
    del columns[facts.headers.pop(VERSION_COLUMN)]
    for header in file.columns:
        if header.startswith(JSON_PREFIX):
            _require_json(file, header)
            field = header.removeprefix(JSON_PREFIX)
            column = extra_column(field, Kind.JSON)
            columns[column] = columns.pop(facts.headers.pop(header))
            facts.headers[field] = column
    if file.columns[VERSION_COLUMN][0].as_py() != VERSIONS[0]:
        _take_files_and_arrays(file, read)
    is_numbered = NUMBERED_LABEL_COLUMN in file.columns
    if is_numbered and (row := first_true(pc.match_substring_regex(columns["label"], r"\D"))) is not None:
        raise file.error(row, f"{NUMBERED_LABEL_COLUMN} is not a whole number. Pack the corpus again.")
    if LABEL_FILE_COLUMN in file.columns:
        facts.label_file = columns.pop(facts.headers.pop(LABEL_FILE_COLUMN))[0].as_py()
    if FRAME_SECONDS_COLUMN in file.columns:
        shifts = columns.pop(facts.headers.pop(FRAME_SECONDS_COLUMN))
        facts.frame_seconds, facts.counts_frames = float(numbers(shifts[:1], FRAME_SECONDS_COLUMN, file.error)[0]), True
    facts.audio_folders = [""]
    facts.rows_are = "packed"
    facts.has_numbered_labels = is_numbered
    return columns, facts


def _take_files_and_arrays(file: DelimitedFile, read: Reading) -> None:
    columns, facts = read
    if FILES_COLUMN in file.columns:
        _require_json(file, FILES_COLUMN)
        columns[PACKED_FILES] = columns.pop(facts.headers.pop(FILES_COLUMN))
    for header in file.columns:
        if header.startswith(ARRAY_PREFIX):
            del columns[facts.headers.pop(header)]
            field = header.removeprefix(ARRAY_PREFIX)
            facts.headers[field] = extra_column(field, Kind.ARRAY)
            columns[facts.headers[field]] = gathered(_arrays(file, header))


def _arrays(file: DelimitedFile, header: str) -> Iterator[pa.Array]:
    row = 0
    for block in blocks(file.columns[header]):
        cells = []
        for text in block.to_pylist():
            try:
                cells.append(base64.b64decode(text, validate=True))
            except ValueError:
                cells.append(b"")
            if not is_cell(cells[-1]):
                raise file.error(row, f"{header} is not an array. Pack the corpus again.")
            row += 1
        yield pa.array(cells, pa.large_binary())


def _require_json(file: DelimitedFile, header: str) -> None:
    for cell in pc.unique(file.columns[header]):
        try:
            json.loads(cell.as_py())
        except ValueError:
            row = pc.index(file.columns[header], pa.scalar(cell.as_py(), cell.type)).as_py()
            raise file.error(row, f"{header} is not JSON. Pack the corpus again.") from None
