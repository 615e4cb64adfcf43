"""The columns that say which row a line is for, and where its audio is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.arrow_export import absolute_locations, with_whole_paths
from speech_datamodule.corpus.spans import starts_in_files
from speech_datamodule.formats.pieces import CHANNEL, WHOLE
from speech_datamodule.frontend.stored import probed_widths
from speech_datamodule.loader.samplers import EvaluationSampler
from speech_datamodule.table.facts import ALTERATIONS, INNER_SECONDS, VIEW_START, WINDOW_START
from speech_datamodule.table.strings import unsigned
from speech_datamodule.table.table import Table


class Served(NamedTuple):
    """Some lines' rows. If the batch says so, it has where each input starts in its row, and where it ends."""

    rows: np.ndarray
    starts: np.ndarray | None
    # NaN for an input that is all of its row.
    ends: np.ndarray

    @classmethod
    def joined(cls, some: Sequence["Served"]) -> "Served":
        starts = [one.starts for one in some if one.starts is not None]
        rows = np.concatenate([one.rows for one in some])
        return cls(rows, np.concatenate(starts) if starts else None, np.concatenate([one.ends for one in some]))

    def take(self, places: np.ndarray | slice) -> "Served":
        return Served(self.rows[places], None if self.starts is None else self.starts[places], self.ends[places])


class Places:
    def __init__(self, sampler: EvaluationSampler, *, is_one_of_several: bool) -> None:
        builder = sampler.builder()
        self._pipeline = sampler.run.pipeline
        self._corpus = builder.corpus
        self._is_one_of_several = is_one_of_several
        self._has_audio = any(_has_own_audio(table) for table in self._corpus.tables)

    def names(self, *, has_starts: bool) -> list[str]:
        """Those whose names start with an underscore are left out."""
        names = ["id"]
        if self._is_one_of_several or len(self._corpus.tables) > 1:
            names.insert(0, "source")
        if has_starts:
            names += ["start_seconds", "end_seconds"]
        if self._has_audio:
            names += ["audio", "start", "end"]
        return names

    def columns(self, served: Served) -> pa.Table:
        parts = []
        order = []
        for number, places, indices in sorted(self._corpus.by_table(served.rows), key=lambda found: found[0]):
            parts.append(self._of_table(number, indices, served.take(places)))
            order.append(np.arange(len(served.rows))[places])
        return pa.concat_tables(parts, promote_options="default").take(np.argsort(np.concatenate(order)))

    def source(self, number: int) -> str:
        # The manifests of one set have its name, and may have the same ids.
        table = self._corpus.tables[number]
        return table.uncut.key if len(self._corpus.tables) > 1 else table.name

    def spans(self, number: int, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where a table's rows start and end in those that they were cut from. With no audio, none ends."""
        table = self._corpus.tables[number]
        starts = np.nan_to_num(table.numbers(WINDOW_START, indices))
        if not _has_own_audio(table):
            return starts, np.full(len(indices), np.nan)
        counts, unit = self._pipeline.speech.rows(self._corpus).declared[number]
        return starts, starts + counts[indices] * float(unit)

    def _of_table(self, number: int, indices: np.ndarray, served: Served) -> pa.Table:
        table = self._corpus.tables[number]
        columns = {}
        if "source" in self.names(has_starts=False):
            columns["source"] = pa.repeat(self.source(number), len(indices))
        if "id" in table.columns:
            columns["id"] = table.columns["id"].take(indices).cast(pa.string())
        else:
            columns["id"] = pa.array([table.value("id", index) for index in indices.tolist()], pa.string())
        if served.starts is not None:
            columns["start_seconds"] = pa.array(served.starts)
            ends = np.where(np.isnan(served.ends), self.spans(number, indices)[1], served.ends)
            columns["end_seconds"] = pa.array(np.round(ends, 9), from_pandas=True)
        if self._has_audio:
            columns |= self._audio(number, indices, served)
        return pa.table(columns)

    def _audio(self, number: int, indices: np.ndarray, served: Served) -> dict[str, pa.Array]:
        reader = self._pipeline.speech
        table = self._corpus.tables[number]
        uncut = table.uncut
        counts, unit = reader.rows(self._corpus).declared[number]
        seconds = counts[indices] * float(unit)
        starts = starts_in_files(table, indices, reader.locator(table), seconds)
        altered = {name: table.numbers(name, indices) for name in ALTERATIONS}
        views = altered[VIEW_START]
        if served.starts is not None:
            is_part = ~np.isnan(served.ends)
            offsets = served.starts - np.nan_to_num(table.numbers(WINDOW_START, indices))
            is_new = is_part & np.isnan(altered[INNER_SECONDS])
            altered[INNER_SECONDS][is_new] = seconds[is_new]
            views[is_part] = (np.nan_to_num(views) + offsets)[is_part]
            seconds[is_part] = (served.ends - served.starts)[is_part]
        is_cut = ~np.isnan(views)
        # A part of plain audio is a span of its file. Stored features have no spans.
        if not any(map(uncut.has, ALTERATIONS)) and not (is_cut.any() and any(probed_widths(reader, table))):
            starts[is_cut] = (np.nan_to_num(starts) + views)[is_cut]
            altered = {}
        cells = unsigned(with_whole_paths(table, "audio", table.columns["audio"].take(indices)))
        lacks_audio = pc.equal(cells, "").to_numpy(False)
        locations = absolute_locations(cells, reader.locator(table)).cast(pa.string())
        columns = {
            "audio": pc.if_else(lacks_audio, None, locations),
            "start": pa.array(np.round(np.nan_to_num(starts), 9), mask=lacks_audio),
            "end": pa.array(np.round(np.nan_to_num(starts) + seconds, 9), mask=lacks_audio),
        }
        # A length that a manifest states is often rounded, so as a span the file would lose its last samples.
        is_rounded = (uncut.has("duration") or uncut.has("n_frames")) and _may_be_whole(uncut)
        # A line with no `start_seconds` needs this to be known as ours.
        if is_rounded or served.starts is None:
            columns[WHOLE] = pa.array(np.isnan(starts))
        usual = table.facts.conventions.channel
        if table.has("channel") or usual is not None:
            channels = table.numbers("channel", indices)
            columns[CHANNEL] = pa.array(channels, mask=channels < 0).fill_null(pa.scalar(usual, pa.int64()))
        for name, values in altered.items():
            if table.has(name) or name in (INNER_SECONDS, VIEW_START):
                columns[name] = pa.array(values, from_pandas=True)
        return columns


def _has_own_audio(table: Table) -> bool:
    return table.has_audio and not (table.facts.are_records or table.facts.is_text_only)


def _may_be_whole(table: Table) -> bool:
    return not table.has("start") or bool(np.isnan(table.columns["start"].to_numpy().min()))
