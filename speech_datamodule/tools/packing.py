"""Writes any speech corpus as a few uncompressed zips, with a fairseq TSV or PaddleSpeech's metadata for each split."""

import functools
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath

import numpy as np

from speech_datamodule.config.options import checked
from speech_datamodule.features.components import extractor_name
from speech_datamodule.formats.readers import fairseq
from speech_datamodule.formats.splits import short_name
from speech_datamodule.frontend.stored import maker_refusal, probed_widths
from speech_datamodule.native import warn_if_no_kernels
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.plan.batching import TICKS_PER_SECOND
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.storage.outputs import explained, move_into_place, staged
from speech_datamodule.table.facts import PARENT
from speech_datamodule.table.strings import earlier_uses
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tasks.text_to_speech.records import record_of
from speech_datamodule.tools.earlier_pack import files_beside, replaced_files
from speech_datamodule.tools.pack_files import Content, record_files, signal_file, with_files_of_task
from speech_datamodule.tools.pack_tsv import write_tsv
from speech_datamodule.tools.preparing import read_lengths, require_same, require_same_data, require_same_lengths
from speech_datamodule.tools.shards import Packed, Placed, ShardWriter, remove_receipts
from speech_datamodule.util.cache import atomic, checksum, digest
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.rng import Draw

# What a row with no audio of its own counts for in a shard. It may have clips, which are not known yet.
_TICKS_WITHOUT_AUDIO = 10 * TICKS_PER_SECOND


def pack(
    pipeline: Pipeline, output: Path, *, content: Content = "audio", shard_hours: float = 10, job: Job | None = None
) -> dict[str, Path]:
    """Returns the new manifest of each split. If run again after an interruption, it keeps the finished shards.

    An earlier pack stays as it is until every split is complete.
    """
    job = job or Job()
    content = checked("pack.content", content, Content)
    if checked("pack.shard_hours", shard_hours, float) <= 0:
        raise SettingsError(f"pack.shard_hours is {shard_hours}. Set it to more than 0.")
    if not pipeline.is_speech:
        raise SettingsError("pack is for speech. To turn text into a few large files, use binarize.")
    require_same_data(pipeline, job, {"the command": "pack", "pack.content": content, "pack.shard_hours": shard_hours})
    _require_shared(output, job)
    warn_if_no_kernels()
    read_lengths(pipeline, job)
    pipeline.reader.first_corpus()
    # A pack's rows are copies, so a leak could no longer be seen in it.
    pipeline.reader.require_no_leak()
    tables = {
        table.key: table
        for key in itertools.chain(*pipeline.reader.splits.values())
        for table in pipeline.reader.tables_of(key)
    }
    for table in tables.values():
        if pipeline.config.joins_rows or (table.has(PARENT) and earlier_uses(table.columns["id"]) is not None):
            raise SettingsError(
                f"A pack would hold the parts of {table.name}'s recordings as unrelated clips. Pack whole recordings "
                "with data=audio data.extras=[segments] and no UEM, and give the pack these settings."
            )
        if not table.facts.are_records and pipeline.config.reads_only_mono_audio(table) is False:
            raise SettingsError(
                "A pack holds one channel of each row's main audio, and this DataModule may read more than that. "
                "If it does not, pack the corpus with data=audio and no further columns, channels or frame labels."
            )
    manifests = {
        name: output / f"{stem}.{'jsonl' if tables[name].facts.are_records else 'tsv'}"
        for name, stem in zip(tables, _distinct_stems(list(tables)), strict=True)
    }
    with explained(f"in {output}"):
        output.mkdir(parents=True, exist_ok=True)
        replaced, beside = {}, []
        with job.together():
            if job.rank == 0:
                replaced = replaced_files(pipeline, {manifests[name]: table for name, table in tables.items()})
                beside = files_beside(pipeline, output, replaced)
        for name, table in tables.items():
            _pack_table(pipeline, table, staged(manifests[name]), content, shard_hours, job)
        for manifest, earlier in replaced.items():
            remove_receipts(staged(manifest).parent)
            move_into_place(manifest, earlier, beside)
    return manifests


def _require_shared(output: Path, job: Job) -> None:
    if others := job.firsts_in(output)[1:]:
        raise SettingsError(
            f"Rank {name_some(others)} cannot see what rank 0 writes in {output}, or cannot write there. Every rank "
            "writes a part of the pack, so set output to a folder that all machines share."
        )


def _distinct_stems(splits: Sequence[str]) -> list[str]:
    """Returns `train` for en/train.tsv, or `en_train` if another split would have the same name."""
    # The mark that distinguishes two sources of one manifest must not be read as part of its suffix.
    paths = [PurePath(re.sub(r"(\.[\w.]+)(#\d+| \(\w+\))$", r"\2\1", split)) for split in splits]
    for depth in range(max(len(path.parts) for path in paths) + 1):
        parts = ([*path.parent.parts[::-1][:depth][::-1], short_name(Path(path))] for path in paths)
        stems = [re.sub(r"[^\w.-]+", "_", "_".join(names)).strip("_.") or "data" for names in parts]
        if len(set(stems)) == len(stems):
            return stems
    raise SettingsError(f"Two of the splits {splits} differ only in their suffix. Pack them into separate outputs.")


def _pack_table(
    pipeline: Pipeline, table: Table, manifest: Path, content: Content, shard_hours: float, job: Job
) -> None:
    rows, is_metadata = pipeline.speech.rows(corpus := Corpus([table])), table.facts.are_records
    if not pipeline.front_end and content == "features" and not is_metadata:
        raise SettingsError(
            "Synthesis computes its spectrograms from the waveform that it serves. Set pack.content=audio."
        )
    kept = pipeline.speech.kept_rows(corpus)
    require_same_lengths(rows, job)
    require_same(job, {f"the rows that data.filter.exclude leaves of {table.name}": checksum(kept)})
    lengths = np.where(table.without_audio(), _TICKS_WITHOUT_AUDIO, rows.lengths())[kept]
    sizes = np.unique((np.cumsum(lengths) - lengths) // (shard_hours * 3600 * TICKS_PER_SECOND), return_counts=True)[1]
    has_further_files = pipeline.config.reads_only_mono_audio(table) is None
    settings = [content, pipeline.config.seed, describe(rows.extractor), own_settings(rows.extractor, "data.features")]
    if has_further_files:
        settings += [describe(pipeline.task), own_settings(pipeline.task, "task")]
    source = [*table.version, rows.locators[0].folders, rows.declared[0].unit]
    # Each node may have a copy of the manifest, which its cache knows by another name.
    key = job.broadcast(digest([fairseq.VERSIONS, source, settings]))
    context = pipeline.context(pipeline.evaluation_split(corpus))
    # A pack says what made its features, so that they are never served as another extractor's.
    maker = table.facts.features_from
    refusal = None
    if content == "features" and not is_metadata and not any(probed_widths(pipeline.speech, table)):
        maker = extractor_name(rows.extractor)
        refusal = maker_refusal(pipeline.speech, table)
    files: Callable[[int, Draw], Packed] = (
        functools.partial(record_files, table, rows.locators[0])
        if is_metadata
        else functools.partial(signal_file, rows, content, context.needs_text, refusal)
    )
    if has_further_files:
        files = functools.partial(with_files_of_task, pipeline.trial_builder(corpus), content, files)
    placed = ShardWriter(context, files, manifest.with_suffix(""), key).write_all(kept, sizes, pipeline.config, job)
    if job.rank > 0:
        deque(placed, maxlen=0)
    elif is_metadata:
        _write_metadata(manifest, table, placed)
    else:
        write_tsv(manifest, rows, placed, pipeline.columns_read(table), pipeline.config.cache, maker, has_further_files)


def _write_metadata(path: Path, table: Table, placed: Iterable[Placed]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for row, locations, _, _ in placed:
            moved = {ending.partition(".")[0]: location for ending, location in locations.items()}
            file.write(json.dumps(record_of(table, row, "auto") | moved, ensure_ascii=False) + "\n")
