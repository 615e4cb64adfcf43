"""Fills the cache of every machine of a job, once their data is known to be the same."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speech_datamodule.config.settings import Mark
from speech_datamodule.corpus.config import ROLES
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.formats.shards.sharing import index_together
from speech_datamodule.loader.record import Record
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.summary import summary
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.table.facts import CLIPS, SHARDS
from speech_datamodule.util.cache import checksum, digest
from speech_datamodule.util.errors import CacheError, DataError, RanksDifferError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import name_some

_REMEDY = "Give every rank the same command, settings and files."


def prepare(pipeline: Pipeline, job: Job) -> str:
    """Returns the summary, on the first rank."""
    require_same_data(pipeline, job, {"the command": "prepare"})
    read_lengths(pipeline, job)
    # The rest is made once for each cache. The other ranks would only repeat it, each in memory of its own.
    with job.together():
        if job.rank not in job.firsts_in(pipeline.config.cache.folder):
            return ""
        pipeline.prepare(ROLES)
        if pipeline.reader.splits["train"]:
            # Its digests are cached too.
            Record(pipeline).fingerprint("train")
        return summary(pipeline)


def read_lengths(pipeline: Pipeline, job: Job) -> None:
    for key in itertools.chain(*pipeline.reader.splits.values()):
        read_lengths_of(pipeline, key, job)


def read_lengths_of(pipeline: Pipeline, key: str, job: Job) -> None:
    """A step of its own, because later code may ask for lengths under a cache lock, or on one rank only."""
    if job.size > 1 and pipeline.is_speech:
        pipeline.speech.read_lengths_together(key, job)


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


def require_same_data(pipeline: Pipeline, job: Job, command: Mapping[str, Any]) -> None:
    """Compares the settings and the manifests. It needs no lengths, so that a mistake shows before they are read."""
    if job.size == 1:
        return
    reader = pipeline.reader
    settings = pipeline.config.values(without=Mark.BY_NODE)
    described = {f"data.{name}": value for name, value in describe(settings, with_files=False).items()}
    counts = {f"the number of sources in data.{role}": len(keys) for role, keys in reader.splits.items()}
    require_same(job, {**command, **counts, **described})
    with reader.paths.one_look_up():
        for key in itertools.chain(*reader.splits.values()):
            if pipeline.is_speech:
                index_together(functools.partial(pipeline.speech.whole_table, key), pipeline.config.cache.folder, job)
            _require_same_source(pipeline, key, job)


def require_same_lengths(rows: SpeechRows, job: Job) -> None:
    if job.size > 1:
        (table,), ((counts, unit),) = rows.corpus.tables, rows.declared
        require_same(
            job,
            {f"the lengths of the rows of {table.manifest}": [checksum(counts, "<f8"), unit]},
            "Give every machine the same audio files.",
        )


def _require_same_source(pipeline: Pipeline, key: str, job: Job) -> None:
    facts, failure = {}, None
    try:
        facts = _source_facts(pipeline, key)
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


def _source_facts(pipeline: Pipeline, key: str) -> dict[str, Any]:
    if not pipeline.is_speech:
        return {f"the text of {key}": [[len(one), one.content_digests()] for one in pipeline.reader.tables_of(key)]}
    table, source = pipeline.speech.whole_table(key), pipeline.reader.sources[key]
    return {
        f"the selection from {table.manifest}": describe([source.where, source.part, source.by, source.constants]),
        f"the number of rows of {table.manifest}": len(table),
        f"the columns of {table.manifest}": sorted(table.columns),
        **{
            f"the column {name!r} of {table.manifest}": table.digest(name)
            or table.column_digest(name, pipeline.config.cache)
            # These say where each machine has the shards.
            for name in sorted(table.columns.keys() - {SHARDS, CLIPS})
        },
    }


def exclude_files(pipeline: Pipeline) -> list[Path]:
    if pipeline.config.filter.exclude is None:
        return []
    return [pipeline.reader.paths.local(str(pipeline.config.filter.exclude))]
