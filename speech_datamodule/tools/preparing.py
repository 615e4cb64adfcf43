"""Fills the cache of every machine of a job."""

import itertools

from speech_datamodule.engine.engine import Engine
from speech_datamodule.job import Job
from speech_datamodule.lightning.datamodule import BaseDataModule
from speech_datamodule.lightning.settings import engine_of
from speech_datamodule.tools.same_data import require_same_data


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
