"""Fills the cache of every machine of a job, once their data is known to be the same."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import engine_of
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.util.cache import checksum, digest
from speech_datamodule.util.errors import CacheError, DataError, RanksDifferError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import name_some

# These say where the work is done, or where the data is. The data itself is compared instead.
_MAY_DIFFER_BY_NODE = ("cache_dir", "loader", "remote", "root", "audio_root", "train", "val", "test", "predict")
_REMEDY = "Give every rank the same command, settings and files."


def prepare(module: BaseDataModule, job: Job) -> str:
    """Returns the summary, on the first rank."""
    engine = engine_of(module)
    require_same_data(engine, job, {"the command": "prepare"})
    read_lengths(engine, job)
    # The rest is made once for each cache. The other ranks would only repeat it, each in memory of its own.
    with job.together():
        return module.summary() if job.rank in job.firsts_in(engine.store.cache.folder) else ""


def read_lengths(engine: Engine, job: Job) -> None:
    for key in itertools.chain(*engine.reader.splits.values()):
        read_lengths_of(engine, key, job)


def read_lengths_of(engine: Engine, key: str, job: Job) -> None:
    """A step of its own, because later code may ask for lengths under a cache lock, or on one rank only."""
    if job.size > 1 and engine.is_speech:
        engine.speech.read_lengths_together(key, job)


def require_same(job: Job, facts: Mapping[str, Any], remedy: str = _REMEDY) -> None:
    """`facts` are plain values, under names that a user would understand. Only the values are compared."""
    own = {name: digest(value) for name, value in facts.items()}
    first = job.broadcast(own)
    names = (name for (name, value), ours in zip(first.items(), own.values(), strict=False) if value != ours)
    found = job.gather(next(names, None if len(own) == len(first) else "the settings"))
    if name := next(filter(None, found), None):
        ranks = name_some(rank for rank, other in enumerate(found) if other == name)
        raise RanksDifferError(
            f"The ranks do not agree on the data: rank {ranks} and rank 0 differ in {name}. {remedy}"
        )


def require_same_data(engine: Engine, job: Job, command: Mapping[str, Any]) -> None:
    """Compares the settings and the manifests. It needs no lengths, so that a mistake shows before they are read."""
    if job.size == 1:
        return
    reader = engine.reader
    settings = {name: value for name, value in engine.settings.items() if name not in _MAY_DIFFER_BY_NODE}
    described = {f"data.{name}": value for name, value in describe(settings, with_files=False).items()}
    counts = {f"the number of sources in data.{role}": len(keys) for role, keys in reader.splits.items()}
    require_same(job, {**command, **counts, **described})
    for keys in reader.splits.values():
        for key in keys:
            _require_same_source(engine, key, job)


def require_same_lengths(rows: SpeechRows, job: Job) -> None:
    if job.size > 1:
        (table,), ((counts, unit),) = rows.corpus.tables, rows.declared
        require_same(
            job,
            {f"the lengths of the rows of {table.manifest}": [checksum(counts, "<f8"), unit]},
            "Give every machine the same audio files.",
        )


def _require_same_source(engine: Engine, key: str, job: Job) -> None:
    facts, failure = {}, None
    try:
        facts = _source_facts(engine, key)
    except CacheError:
        raise
    except DataError as error:
        failure = str(error)
    # A source that no rank can read is reported later, as it is with one process.
    if any(failures := job.gather(failure)) and not all(failures):
        rank = next(rank for rank, text in enumerate(failures) if text)
        raise RanksDifferError(
            f"The ranks do not agree on the data: rank {failures.index(None)} can read {key}, but rank {rank} cannot. "
            f"{failures[rank]} {_REMEDY}"
        )
    require_same(job, facts)


def _source_facts(engine: Engine, key: str) -> dict[str, Any]:
    if not engine.is_speech:
        return {f"the text of {key}": [[len(one), one.content_digests()] for one in engine.reader.tables_of(key)]}
    table, source = engine.speech.whole_table(key), engine.reader.sources[key]
    return {
        f"the selection from {table.manifest}": describe([source.where, source.part, source.by, source.constants]),
        f"the number of rows of {table.manifest}": len(table),
        f"the columns of {table.manifest}": sorted(table.columns),
        **{
            f"the column {name!r} of {table.manifest}": table.digest(name)
            or table.column_digest(name, engine.store.cache)
            for name in sorted(table.columns)
        },
    }


def exclude_files(engine: Engine) -> list[Path]:
    if engine.run.filter.exclude is None:
        return []
    return [engine.reader.paths.local(str(engine.run.filter.exclude))]
