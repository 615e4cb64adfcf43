"""Rebuilds a DataModule as it was in an earlier part of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.engine.engine import Engine
from speech_datamodule.errors import DataError
from speech_datamodule.lightning.settings import ConfiguredDataModule, is_defined_in_package
from speech_datamodule.resume import checkpoint
from speech_datamodule.resume.counts import unpack_counts

# These say where the data is and how to reach it. They may differ today, and change no batch.
_PLACES = ("root", "audio_root", "cache_dir", "remote", "allow_commands")


def places_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _PLACES if name in settings}


def past_engine(
    cls: type, period: Mapping[str, Any], state: Mapping[str, Any], choices: Sequence[Mapping[str, Any]]
) -> tuple[Engine, str]:
    """Returns the engine of an earlier period, and a description of how its data differs from that period's.

    It takes the first of the `choices` of overrides that gives the same data, and the description is then empty. If
    none does, it takes the first that works at all.
    """
    ours = next(parent for parent in cls.__mro__ if is_defined_in_package(parent))
    found, errors = list[tuple[Engine, str]](), list[DataError]()
    for overrides in choices:
        try:
            found.append(_rebuilt(ours, period, state, overrides))
        except DataError as error:
            errors.append(error)
            continue
        if not found[-1][1]:
            return found[-1]
    if not found:
        raise errors[0]
    return found[0]


def _rebuilt(
    cls: type[ConfiguredDataModule], period: Mapping[str, Any], state: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Engine, str]:
    header = {name: state[name] for name in (checkpoint.FORMAT_KEY, "kind")}
    unused = dict.fromkeys(("val", "test", "predict"))
    module = cls._from_settings(header | {"settings": period["settings"]}, {**overrides, **unused})
    engine = module._engine
    # This silences it, since its messages were logged when that period ran.
    engine.store.rank = lambda: -1
    engine.store.restore(state)
    if period["excluded"]:
        corpus, size = engine.reader.training_corpus(), sum(one["rows"] for one in period["fingerprint"]["data"])
        is_excluded = np.zeros(len(corpus), dtype=bool)
        is_excluded[:size] = unpack_counts(period["excluded"], size)[: len(corpus)]
        engine.speech.left_out.fix(corpus, is_excluded)
    return engine, module._record.changes_since(period["fingerprint"])
