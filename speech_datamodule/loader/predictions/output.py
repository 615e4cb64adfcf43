"""One run's work on an output, on all ranks: what is left to do, and making it whole at the end."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from speech_datamodule.formats.pieces import UNFINISHED, Piece
from speech_datamodule.loader.predictions.ledger import Ledger, Start, is_current
from speech_datamodule.loader.predictions.origin import origin_of
from speech_datamodule.loader.predictions.rank_writer import PredictedSet, RankWriter
from speech_datamodule.loader.predictions.subtitles import SUBTITLE_SUFFIXES, Subtitles
from speech_datamodule.loader.predictions.text_file import SUFFIXES, TextFile, lines_in_order
from speech_datamodule.loader.predictions.transcripts import Transcripts
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.output_folders import LocalFolder, OutputFolder, RemoteFolder
from speech_datamodule.storage.scratch import scratch_folder
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.reporting import log, name_some
from speech_datamodule.util.urls import is_url

Value = TypeVar("Value")


class Group(Protocol):
    """The job's processes. Every one must make the same calls."""

    rank: int

    def gather(self, value: Value) -> list[Value]: ...

    def broadcast(self, value: Value, source: int = 0) -> Value: ...


class Output:
    def __init__(self, where: str, sets: Sequence[PredictedSet], group: Group, *, whole: bool) -> None:
        config = sets[0].sampler.run.pipeline.config
        remote = config.paths.remote
        self.where = remote.hide(where) if is_url(where) else where
        self._sets = sets
        self._group = group
        self._cache_folder = config.cache.folder
        self._scratch = contextlib.ExitStack()
        listings = Listings(remote, config.bad_rows.retries)
        # What is made of the pieces, unless they are the output themselves.
        self._files: TextFile | Subtitles | None = None
        self._check: Callable[[Mapping[str, Any]], None] | None = None
        if self.where.endswith(SUBTITLE_SUFFIXES):
            self._files = Subtitles(self.where, listings, Transcripts(sets))
            self._check = self._files.check
        elif whole:
            transcripts = Transcripts(sets)
            self._files = TextFile(self.where, listings, transcripts.lines)
            self._check = transcripts.check
        elif self.where.endswith(SUFFIXES):
            self._files = TextFile(self.where, listings, functools.partial(lines_in_order, sets[-1].end_row))
        folder = self._files.pieces_at if self._files else self.where
        self._folder: OutputFolder = RemoteFolder(folder, listings) if is_url(folder) else LocalFolder(Path(folder))
        self._ledger = Ledger(self._folder, sets[-1].draws.stop)
        # The ranks that cannot see the first one's folder.
        self._apart: list[int] = []
        self._was_finished = False
        self.run = ""

    def begin(self, weights: str, settings: Mapping[str, Any]) -> RankWriter:
        """Has each loader serve only what is not written yet. `weights` and `settings` are the model's."""
        shares, all_weights = zip(*self._group.gather((self._sets[0].sampler.rank, weights)), strict=True)
        start: Start = self._on_first_rank(lambda: self._start(all_weights, settings))
        self.run = start.run
        self._was_finished = start.is_finished
        folder = self._folder if start.is_finished else self._folder_to_write_in()
        done = np.unpackbits(start.done, count=self._sets[-1].draws.stop).view(bool)
        if done.any() and self._group.rank == 0:
            log.info("%s has %s of its %s lines already.", self.where, f"{done.sum():,}", f"{len(done):,}")
        is_wanted = ~done
        for one in self._sets:
            one.sampler.serve_only(is_wanted[one.draws])
        # Ranks that share a model's layers have the same batches, which the first of them writes.
        if shares.index(shares[self._group.rank]) != self._group.rank:
            is_wanted = np.broadcast_to(False, len(done))
        options = {"as_json": self._files is not None, "is_shared": folder is self._folder}
        return RankWriter(folder, start, self._group.rank, is_wanted, self._check, **options)

    def finish(self, writer: RankWriter) -> None:
        is_through = all(one.sampler.has_served_all for one in self._sets)
        are_through, written = zip(*self._group.gather((is_through, writer.written)), strict=True)
        for rank in self._apart:
            for piece in written[rank]:
                content = writer.folder.read(piece.name) if rank == self._group.rank else None
                self._take(piece, self._group.broadcast(content, rank))
        if not all(are_through):
            if self._group.rank == 0:
                log.warning(
                    "%s is unfinished, since prediction ended before its last batch. Run it again with no "
                    "limit_predict_batches to finish it. For a small output, select rows with Source(part=...).",
                    self.where,
                )
        elif not self._was_finished:
            self._on_first_rank(lambda: self._make_whole([piece for some in written for piece in some]))

    def close(self) -> None:
        self._scratch.close()
        for one in self._sets:
            one.sampler.serve_all()

    def _start(self, weights: Sequence[str], settings: Mapping[str, Any]) -> Start:
        samplers = [one.sampler for one in self._sets]
        if self._files:
            self._files.require_replaceable(self._inputs(), is_begun=self._folder.read(UNFINISHED) is not None)
        return self._ledger.begin(origin_of(samplers, weights, settings), is_scratch=self._files is not None)

    def _inputs(self) -> list[str | Path]:
        inputs: list[str | Path] = []
        for one in self._sets:
            sources = one.sampler.run.pipeline.reader.sources.values()
            inputs += [join.path for source in sources for join in source.joins if isinstance(join.path, str)]
            inputs += [table.manifest for table in one.sampler.builder().corpus.tables]
        return inputs

    def _folder_to_write_in(self) -> OutputFolder:
        seen = self._group.gather(is_current(self._folder, self.run))
        self._apart = [rank for rank, is_seen in enumerate(seen) if not is_seen]
        if not self._apart:
            return self._folder
        problem = f"Rank {name_some(self._apart)} cannot see what rank 0 writes in {self._folder.where}"
        if not self._files:
            raise SettingsError(f"{problem}. Give PredictionWriter a folder that all machines share, or a URL.")
        if self._group.rank == 0:
            log.warning("%s, so its lines are sent at the end, and a stop would lose them.", problem)
        if self._group.rank not in self._apart:
            return self._folder
        return LocalFolder(self._scratch.enter_context(scratch_folder(self._cache_folder)))

    def _take(self, piece: Piece, content: bytes | None) -> None:
        if self._group.rank == 0 and content is not None:
            self._folder.write(piece.name, content)

    def _make_whole(self, written: list[Piece]) -> None:
        if not is_current(self._folder, self.run):
            raise DataError(f"Another run has taken over {self.where}, or it was removed. Run one job at a time there.")
        held = self._ledger.all_pieces(written)
        if not self._files:
            self._ledger.finish(held)
            return
        self._files.write((self._ledger.table_of(one.piece) for one in held), self._inputs())
        self._folder.remove_all()

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        """Every rank gets the result, or the error."""
        result = None
        if self._group.rank == 0:
            try:
                result = work()
            except DataError as error:
                result = error
        result = self._group.broadcast(result)
        if isinstance(result, DataError):
            raise result
        return result
