"""Finds the training rows that an evaluation set has too, in this run or in the one that wrote a checkpoint."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.corpus.clip_table import clip_table
from speech_datamodule.corpus.from_files import files_key
from speech_datamodule.corpus.same_audio import MOST_FILES_LOOKED_AT
from speech_datamodule.corpus.same_clips import Sides, rows_with_same_audio
from speech_datamodule.corpus.shared_speech import rows_sharing_speech
from speech_datamodule.corpus.speech_tables import SpeechTables
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.errors import DataError, ManifestError

_EVALUATION = ("val", "test")


class Period(NamedTuple):
    """A part of a checkpoint's run that had one set of settings."""

    # Gives the mask of the rows that it left out, or None if it had another training corpus.
    left_out: Callable[[Corpus], np.ndarray | None]
    # The settings that named its training data, or None if they are this run's or cannot be used.
    sources: Mapping[str, Any] | None


class _Training(NamedTuple):
    """Rows that are trained on, or with `is_past` that a checkpoint was."""

    reader: SpeechTables
    corpus: Corpus
    left_out: np.ndarray
    is_past: bool


class Leaks:
    """`listed` gives the mask of a table's rows in data.filter.exclude, which are not evaluated."""

    def __init__(self, reader: SpeechTables, listed: Callable[[Table], np.ndarray]) -> None:
        self._reader = reader
        self.on_leak = reader.config.on_leak
        self._listed = listed
        self._periods: list[Period] = []

    def follow(self, periods: list[Period]) -> None:
        """Holds evaluation to what the run of a checkpoint has trained on too."""
        self._periods = periods

    def require_none(self, evaluation: Corpus | None = None) -> None:
        """Refuses training rows that this evaluation set has too. None stands for every set, before training."""
        reader = self._reader
        if self.on_leak == "keep" or reader.is_lenient:
            return
        for training in self._trainings(self._periods if evaluation else []):
            for held_out in evaluation.tables if evaluation else [one.table for one in reader.readable(_EVALUATION)]:
                for table, start in zip(training.corpus.tables, training.corpus.starts, strict=False):
                    rows = self.shared_rows(table, held_out, training.reader)
                    rows = rows[~training.left_out[start + rows]]
                    if len(rows):
                        raise self._leak_error(training, table, rows, held_out)

    def is_trained_on_whole(self, table: Table, trainer: SpeechTables | None = None) -> bool:
        """Whether the table's sets are the very sources that are trained on, as in a test that a model can learn.

        One manifest of a source that has several is not that source.
        """
        trained = _source_identities(trainer or self._reader, ["train"]).values()
        sets = [one for keys, one in _source_identities(self._reader, _EVALUATION).items() if table.key in keys]
        if self.on_leak == "drop":
            # Its rows are dropped, unless nothing would be left.
            return all(frozenset().union(*trained) == one for one in sets)
        return all(frozenset().union(*(source for source in trained if source <= one)) == one for one in sets)

    def shared_rows(self, trained: Table, held_out: Table, trainer: SpeechTables | None = None) -> np.ndarray:
        """Returns the rows of `trained` that have just the files and the spans of a row that is evaluated.

        `trainer` is the reader of `trained`, if that is not this run's.
        """
        trainer = trainer or self._reader
        none = np.zeros(0, dtype=np.int64)

        def find() -> np.ndarray:
            if self.is_trained_on_whole(held_out, trainer):
                return none
            theirs = self._sides(self._reader, held_out)
            if not theirs.has_audio:
                return none
            ours = self._sides(trainer, trained)
            if not ours.has_audio:
                return none
            evaluated = np.flatnonzero(~self._listed(held_out))

            are_long = trainer.serves_recordings(trained) or self._reader.serves_recordings(held_out)
            compare = functools.cache(lambda: _shared(ours, theirs, evaluated, are_long=are_long))
            key = _versions(ours), _versions(theirs), checksum(evaluated), are_long
            # Only the absence of a leak is cached, since a leak can be mended by moving files.
            return compare() if trainer.config.cache.value("leak", key, lambda: len(compare()) > 0) else none

        return trainer.stages.once(("shared rows", trained.key, held_out.key), find)

    def _sides(self, reader: SpeechTables, table: Table) -> Sides:
        def find_clips() -> Table | None:
            return clip_table(table, self._reader.clip_finder, reader.config.cache)

        def make() -> Sides:
            peers = reader.tables("train") if is_trained else [table]
            follows_links = sum(map(len, peers)) <= MOST_FILES_LOOKED_AT
            side = functools.partial(reader.side, follows_links=follows_links)
            clips = reader.stages.once(("clips", table.key), find_clips)
            return Sides(side(table), side(clips) if clips else None)

        # A training table is compared with few sets, and its names are too large to keep.
        is_trained = table.key in reader.splits["train"]
        return make() if is_trained else reader.stages.once(("sides", table.key), make)

    def _trainings(self, periods: Sequence[Period]) -> Iterator[_Training]:
        """Yields the checkpoint's training data, wherever it can still be read, and then this run's."""
        reader = self._reader
        ended_on_this_corpus = False
        for period in periods:
            ended_on_this_corpus = False
            for trainer in (reader, reader.with_sources(period.sources)) if period.sources else (reader,):
                corpus = _readable_training(trainer)
                left_out = period.left_out(corpus) if corpus else None
                if corpus and left_out is not None:
                    ended_on_this_corpus |= trainer is reader
                    yield _Training(trainer, corpus, left_out, is_past=True)
        corpus = _readable_training(reader)
        if corpus and not ended_on_this_corpus:
            yield _Training(reader, corpus, self._left_out(corpus), is_past=False)

    def _left_out(self, corpus: Corpus) -> np.ndarray:
        masks = list(map(self._listed, corpus.tables))
        if self.on_leak == "drop":
            masks = [mask | self.dropped(table) for mask, table in zip(masks, corpus.tables, strict=True)]
        return np.concatenate(masks)

    def _leak_error(self, training: _Training, trained: Table, rows: np.ndarray, held_out: Table) -> DataError:
        are_long = training.reader.serves_recordings(trained) or self._reader.serves_recordings(held_out)
        own = _shared(
            self._sides(self._reader, held_out), self._sides(training.reader, trained), rows, are_long=are_long
        )
        relation = "have the same audio and span as, or overlap," if are_long else "have the same audio and span as"
        own = own[~self._listed(held_out)[own]]
        remedy = "Set data.on_leak=drop to leave them out of training, or data.on_leak=keep to train on them."
        if training.is_past:
            remedy = "The checkpoint was trained on them. Evaluate other rows, or set data.on_leak=keep."
        return ManifestError(
            f"{len(own)} of the {len(held_out)} row(s) of the evaluation set {held_out.name} {relation} "
            f"{len(rows)} row(s) of the training source {trained.name}, such as "
            f"{trained.describe(int(rows[0]))}. {remedy}"
        )

    def dropped(self, table: Table) -> np.ndarray:
        is_shared = np.zeros(len(table), dtype=bool)
        for role in _EVALUATION if table.key in self._reader.splits["train"] else ():
            for held_out in self._reader.tables(role):
                is_shared[self.shared_rows(table, held_out)] = True
        return is_shared


def _shared(sides: Sides, other: Sides, other_rows: np.ndarray, *, are_long: bool) -> np.ndarray:
    """A long recording that is trained on holds any span of it. Utterances may overlap their neighbours."""
    rows = rows_with_same_audio(sides, other, other_rows)
    if are_long and sides.main.table.has_audio and other.main.table.has_audio:
        rows = np.union1d(rows, rows_sharing_speech(sides.main, other.main, other_rows))
    return rows


def _readable_training(reader: SpeechTables) -> Corpus | None:
    """A checkpoint is often evaluated where its training data is not. Training itself stops at its own error."""
    tables = [one.table for one in reader.readable(["train"])]
    if not tables or len(tables) < len(reader.splits["train"]):
        return None
    return Corpus(tables)


def _source_identities(reader: SpeechTables, roles: Sequence[str]) -> dict[tuple[str, ...], frozenset[str]]:
    """Returns what tells each source's manifests from any other, by the keys of those manifests."""

    def make() -> dict[tuple[str, ...], frozenset[str]]:
        tables = [one.table for one in reader.readable(roles)]
        identities = {one.key: repr([one.manifest, one.version, reader.locator(one).folders]) for one in tables}
        sets = [keys for role in roles for keys in reader.sets[role]]
        return {tuple(keys): frozenset(identities.get(key, key) for key in keys) for keys in sets}

    return reader.stages.once(("identities", *roles), make)


def _versions(sides: Sides) -> list[object]:
    return [_version(side.table, side.locator) for side in (sides.main, sides.clips) if side]


def _version(table: Table, locator: Locator) -> object:
    if len(table) > MOST_FILES_LOOKED_AT:
        return table.version, locator.folders
    # Its links are followed, and one may have been pointed at another file.
    return table.version, files_key(table, locator, np.arange(len(table)))
