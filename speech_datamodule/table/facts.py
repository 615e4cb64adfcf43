"""What a reader learns about a manifest, besides its columns."""

import dataclasses
import re
from typing import Any, Literal

# Columns for our own use. Their names start with an underscore, and users are not shown them.

# Why a row cannot be used, or why its text cannot. Empty for a good row.
PROBLEM, TEXT_PROBLEM = "_problem", "_text_problem"
# What `Source.part` hashes in place of an id that we made up.
IDENTITY = "_identity"
# The speed factor, the gain, and the lowest sample rate that the audio has been resampled to on the way.
SPEED, GAIN, LOWEST_RATE = "_speed", "_gain", "_lowest_rate"
# The row is a window on a clip of INNER_SECONDS, starting at VIEW_START seconds. Outside the clip it holds FILL.
INNER_SECONDS, VIEW_START, FILL = "_inner_seconds", "_view_start", "_fill"
# How long the manifest says that the row's whole file is.
FILE_SECONDS = "_file_seconds"
# Where a window, a region or a segment starts in the row that it was cut from.
WINDOW_START = "_window_start"
# That row's index, and for a window its true length.
PARENT, PARENT_SECONDS = "_parent", "_parent_seconds"
# Which of its row's windows a training window is, or -1 for a row that is whole. Such windows move with the epoch.
WINDOW_PLACE = "_window_place"
# A selected row's index in its manifest.
MANIFEST_ROW = "_manifest_row"
# In a pack, JSON that says where the row's clips and arrays are stored. The cells that name them stay as they were.
PACKED_FILES = "_packed_files"
# The shards that the row's audio is in, and what their indexes hold of it. See clip_columns.py.
SHARDS, CLIPS = "_shards", "_clips"
ALTERATIONS = (SPEED, GAIN, LOWEST_RATE, INNER_SECONDS, VIEW_START, FILL)
# Those that a reader may fill.
INTERNAL = (PROBLEM, TEXT_PROBLEM, IDENTITY, *ALTERATIONS, FILE_SECONDS, PACKED_FILES, SHARDS, CLIPS)


@dataclasses.dataclass(kw_only=True)
class Conventions:
    """How the format's own loader reads audio."""

    # The channel of rows that name none.
    channel: int | None = None
    # How far a span may run past the end of its file.
    overshoot_seconds: float = 0
    # Whether times are cut down to a whole sample, rather than rounded.
    truncates_times: bool = False


@dataclasses.dataclass(kw_only=True)
class Facts:
    """The facts are stored as JSON with the cached table, and with the table that `read_manifest` returns."""

    format: str = "columns"
    # "files" are whole files that no manifest has cut into utterances. "text" has no audio, and is to be spoken.
    rows_are: Literal["utterances", "packed", "files", "text"] = "utterances"
    conventions: Conventions = dataclasses.field(default_factory=Conventions)
    # For each of the manifest's own column names, the table's column that holds it.
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    # For each field of JSON records that filled one of our columns, that column.
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    # The error to raise if ids repeat. The reader does not raise it, so that `check` can keep reading.
    repeated_ids: str | None = None
    # Warnings about what was ignored. Each is the rest of a sentence that starts with the manifest's path.
    notes: list[str] = dataclasses.field(default_factory=list)
    # "made" if the rows had no ids, and "numbered" if repeated ones were told apart as a, a#2, a#3.
    ids: Literal["given", "made", "numbered"] = "given"
    # Where the format says that relative paths start, from the manifest's folder. These are tried before data.root.
    audio_folders: list[str] = dataclasses.field(default_factory=list)
    # The names that we gave the cells of a list with no header.
    implied_header: list[str] = dataclasses.field(default_factory=list)
    # The first row whose audio is a command.
    first_command: int | None = None
    # The first row that has audio, and whether any has none. Such a row's cell is empty.
    first_audio: int | None = 0
    lacks_audio: bool = False
    # The columns that a join has added. They are not the manifest's, so its options and checks do not apply to them.
    joined: list[str] = dataclasses.field(default_factory=list)
    # Whether its shards were indexed when `read_manifest` made the table, so that they may have moved or changed.
    has_earlier_index: bool = False

    # In a table of windows, the seconds that their starts are a multiple of.
    window_step: float | None = None

    # Whether n_frames is known to count frames, and not samples.
    counts_frames: bool = False
    # The seconds in one frame of stored features, if the manifest states it.
    frame_seconds: float | None = None
    # The name in data/features of what made the stored features, if the format states it.
    features_from: str = ""

    # Whether the manifest has no labels, so that its speakers stand in for them.
    are_labels_speakers: bool = False
    # The name of the Kaldi file that the labels came from, and whether it gave them numbers.
    label_file: str | None = None
    has_numbered_labels: bool = False
    # The files of a Kaldi folder that would change its features.
    unapplied_files: list[str] = dataclasses.field(default_factory=list)
    # Set for PaddleSpeech's text-to-speech metadata, and read only by synthesis. Other code asks `are_records`.
    synthesis_stage: Literal["raw", "normalised"] | None = None
    largest_token: int = 0

    @property
    def is_text_only(self) -> bool:
        return self.rows_are == "text"

    @property
    def are_records(self) -> bool:
        """Whether each row is a whole record that names its own arrays, so that it cannot be read as audio."""
        return self.synthesis_stage is not None

    @classmethod
    def of_saved(cls, saved: dict[str, Any]) -> "Facts":
        """Takes what `dataclasses.asdict` gave, in this release or an earlier one."""
        if "conventions" not in saved:
            saved = _grouped(saved)
        return dataclasses.replace(cls(**saved), conventions=Conventions(**saved["conventions"]))


def _grouped(flags: dict[str, Any]) -> dict[str, Any]:
    """Migrates the facts that `read_manifest` saved when each was a flag of its own."""
    saved = {name: value for name, value in flags.items() if name != "digests"}
    names = [field.name for field in dataclasses.fields(Conventions)]
    saved["conventions"] = {name: saved.pop(name) for name in names if name in saved}
    for flag, rows_are in (("is_pack", "packed"), ("is_plain_audio", "files"), ("is_text_only", "text")):
        if saved.pop(flag, False):
            saved["rows_are"] = rows_are
    return saved


# What a reader returns: the columns by our names, and the facts.
Reading = tuple[dict[str, Any], Facts]


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())
