"""A manifest as an Arrow table, for users to look at or to change."""

from typing import Any

import pyarrow as pa

from speech_datamodule.corpus.reader import ROLES
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.errors import SettingsError
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.manifests.arrow_export import as_arrow
from speech_datamodule.options import PathLike
from speech_datamodule.settings import Settings
from speech_datamodule.source import Splits

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*ROLES, "batching", "filter", "loader", "bad_rows", "manifest", "audio_root")),
    **dict.fromkeys(("handle_signals", "seed_model", "allow_commands"), False),
    "seed": 0,
    "extras": (),
    "on_error": "raise",
    "on_change": "raise",
    "n_frames_unit": "auto",
}


def read_manifest(path: Splits, *, root: PathLike | None = None, cache_dir: PathLike | None = None) -> pa.Table:
    """The rows of a manifest or a folder, under the standard column names. A `Source` accepts the result.

        table = read_manifest("cv/train.tsv")
        data = SpeechToTextDataModule(train=Source(table.filter(pc.field("up_votes") >= 2)))

    Args:
        path: Anything that names one split. Give a `Source` to select rows, or to say how the manifest is read.
        root: As a DataModule's.
        cache_dir: As a DataModule's.
    """
    reader = SpeechReader(Settings(_DEFAULTS, train=path, root=root, cache_dir=cache_dir), Fbank())
    if len(reader.splits["train"]) != 1:
        raise SettingsError(f"read_manifest was given {len(reader.splits['train'])} splits. Give it one.")
    # Repeated ids and commands are refused when the rows are used, so that they can be looked at and fixed here.
    table = reader.table(reader.splits["train"][0], is_for_use=False)
    return as_arrow(table, reader.locator(table))
