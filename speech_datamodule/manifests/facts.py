"""What a reader learns about a manifest, besides its columns."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(kw_only=True)
class Facts:
    """They are stored with the cached table, as JSON."""

    # For each of the manifest's own column names, the table's column that holds it.
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    # The digest of each column that decides what is trained on.
    digests: dict[str, str | None] = dataclasses.field(default_factory=dict)
    # The error to raise if ids repeat. It is not raised by the reader, so that `check` can read on.
    repeated_ids: str | None = None
    # The first row whose audio is a command.
    first_command: int | None = None
    is_pack: bool = False
    # Whether the manifest has no labels, so that its speakers stand in for them.
    are_labels_speakers: bool = False
    # Whether n_frames is known to count frames, and not samples.
    counts_frames: bool = False
    # The name of the Kaldi file that the labels came from, and whether it gave them numbers.
    label_file: str | None = None
    has_numbered_labels: bool = False
    # Set for PaddleSpeech's text-to-speech metadata, whose rows are whole records.
    synthesis_stage: Literal["raw", "normalised"] | None = None
    largest_token: int = 0


# What a reader returns: the columns by our names, and the facts.
Reading = tuple[dict[str, Any], Facts]
