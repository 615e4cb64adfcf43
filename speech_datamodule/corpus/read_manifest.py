"""Reads a manifest as an Arrow table, for users to look at or change."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.source import Splits
from speech_datamodule.corpus.arrow_export import as_arrow
from speech_datamodule.corpus.config import SpeechConfig
from speech_datamodule.corpus.speech_tables import SpeechTables
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.formats.mapping import missing_audio
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.remote import Remote
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import log


def read_manifest(
    path: Splits,
    *,
    root: PathLike | None = None,
    cache_dir: PathLike | None = None,
    remote: Remote | Mapping[str, Any] | None = None,
) -> pa.Table:
    """Reads any source as a `pyarrow.Table`, to look at or to change. The result can be used as a split.

    Bad rows stay in the table, with their faulty cells blank and the reason in `_problem` or `_text_problem`. They, and
    repeated ids, are refused only when the table is used as a split. Keep the table's metadata and the columns whose
    names start with `_`: they hold such things as a Lhotse cut's speed. See docs/sources.md. Saved as Parquet beside
    shards, the table is their index. See docs/scale.md.

    Args:
        path: Anything that names one split. Give a `Source` to select rows, or to say how the manifest is read.
        root: The folder or URL where a relative `path` starts. Paths inside the manifest are tried there, and
            beside the manifest. None means the launch folder.
        cache_dir: Where the parsed manifest is cached. None means the user's cache folder.
        remote: How files are read by URL, as for a DataModule.

    Returns:
        A table with the standard columns and the manifest's own. Its audio paths are absolute.

    Example:
        import pyarrow.compute as pc

        table = read_manifest("train_en", root="corpus")
        short = table.filter(pc.field("n_frames") < 200)
        data = SpeechToTextDataModule(train=Source(short, name="short"))
    """
    config = SpeechConfig(train=path, root=root, cache_dir=cache_dir, remote=remote)
    reader = SpeechTables(config, Fbank(), is_for_use=False, audio_is_optional=True, segments_as_rows="none")
    if len(reader.splits["train"]) != 1:
        raise SettingsError(f"read_manifest was given {len(reader.splits['train'])} splits. Give it one.")
    # Repeated ids and commands are refused when the rows are used, so that they can be looked at and fixed here.
    table = reader.table(reader.splits["train"][0])
    reader.require_found(table)
    if not table.has_audio and any(map(_is_sound, (table.value(column, 0) for column in table.columns))):
        raise missing_audio(table)
    if table.shards.copies:
        log.info("The audio of %s was unpacked into the cache, so its table serves only where that is.", table.manifest)
    return as_arrow(table, reader.locator(table))


def _is_sound(cell: object) -> bool:
    return isinstance(cell, str) and is_named_as_sound(cell.strip())
