"""The part of `check` that looks at each row by itself, and so can be done on any rank."""

import hashlib
import itertools
import json
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from speech_datamodule.corpus.references import shown
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.report import Problem, checked_problem
from speech_datamodule.pipeline.row import Trace
from speech_datamodule.pipeline.task_builder import TaskBuilder
from speech_datamodule.plan.orders import Lazy, WorkOrder
from speech_datamodule.storage.clips import AlteredSound, Clip, ResampledSound
from speech_datamodule.storage.sources import as_float
from speech_datamodule.table.facts import PARENT, TEXT_PROBLEM
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tools.row_clips import clips_used, other_clips
from speech_datamodule.util.errors import LengthError, RowError
from speech_datamodule.util.job import Job, Receipts, rows_per_piece
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.urls import safe_to_show
from speech_datamodule.workers.builder import BatchBuilder, BuildContext
from speech_datamodule.workers.processes import each_order

_SILENT_PEAK = 10 ** (-60 / 20)
_CLIPPED_LEVEL, _CLIPPED_SHARE = 0.999, 0.01
_CHARACTERS_PER_SECOND = (0.5, 40)
_ROWS_PER_ORDER = 32
FAILURES = _UNREADABLE, _WRONG_LENGTH = "unreadable", "wrong length"

# All that is kept of a good row: a hash of its id, and 12 bytes of a hash of its samples, or zeros if it has none.
HASHES = np.dtype([("id", "<u8"), ("audio", "<u8"), ("more_audio", "<u4")])
_AUDIO_HASH_BYTES = 12


class RowProblems(NamedTuple):
    of_loading: list[Problem]
    of_fit: list[Problem]


class Examined:
    """What was found in the first `count` rows of a table."""

    def __init__(self, table: Table, role: str) -> None:
        self.table, self.role, self.count = table, role, 0
        self.hashes = np.zeros(len(table), HASHES)
        self.problems: dict[int, RowProblems] = {}

    def add(self, result: bytes, rows: np.ndarray | None = None) -> None:
        """Adds a piece's result: for the next rows, or for `rows` if they were examined again."""
        text, _, content = result.partition(b"\n")
        hashes = np.frombuffer(content, HASHES)
        if rows is None:
            self.hashes[self.count : self.count + len(hashes)] = hashes
            self.count += len(hashes)
        else:
            self.hashes[rows] = hashes
            for row in rows.tolist():
                del self.problems[row]
        for row, *groups in json.loads(text):
            self.problems[row] = RowProblems(*([Problem(*fields) for fields in group] for group in groups))

    def failed_rows(self, before: int) -> np.ndarray:
        rows = (
            row
            for row, found in self.problems.items()
            if row < before and any(problem.kind in FAILURES for problem in found.of_loading)
        )
        return np.fromiter(rows, np.int64)


class _Row(NamedTuple):
    problems: list[Problem]
    seconds: float = 0
    content: bytes | None = None


class _Examiner(BatchBuilder[tuple[int, _Row]]):
    """Looks at the row's audio if there are `rows`, and loads it as the task would if there is a `builder`."""

    def __init__(self, context: BuildContext, rows: SpeechRows | None, builder: TaskBuilder | None) -> None:
        super().__init__(context)
        self._rows, self._builder = rows, builder

    def load(self, row: int, draw: Draw) -> tuple[int, _Row]:
        found = self._found_in(row, draw)
        if not self.corpus.has(PARENT):
            return row, found
        # It has the id of its whole recording.
        place = f"At {self.corpus.value('start', row):g} s"
        problems = [problem._replace(message=f"{place}: {problem.message}") for problem in found.problems]
        return row, found._replace(problems=problems)

    def _found_in(self, row: int, draw: Draw) -> _Row:
        try:
            if problem := self.corpus.problem(row, needs_text=False):
                raise RowError(problem)
            trace = None
            # A task may read only joined columns, and the audio need not exist then.
            if self._builder and self.corpus.tables[0].facts.joined:
                trace = self._builder.load(row, draw)[0].trace
            found = _Row([])
            if self._rows and self.corpus.value("audio", row) and (trace is None or trace.seconds):
                found = self._rows.use(row, self._examine)
            if self._builder:
                found = self._with_clips(found, row, trace or self._builder.load(row, draw)[0].trace)
            return found
        except RowError as error:
            kind = _WRONG_LENGTH if isinstance(error, LengthError) else _UNREADABLE
            return _Row([Problem("error", kind, str(error))])

    def _with_clips(self, found: _Row, row: int, trace: Trace) -> _Row:
        """A row with no audio of its own is known by its clips' samples."""
        if not (self._rows and trace.clips):
            return found
        used = clips_used([trace])
        problems = list(found.problems)
        contents = []
        for clip in (*used, *other_clips(self.corpus.tables[0], row, self._rows.locators[0], used)):
            examined = clip.use(self._examine, self._rows.extractor.sample_rate)
            name = safe_to_show(shown(clip.named))
            problems += [problem._replace(message=f"{name}: {problem.message}") for problem in examined.problems]
            contents.append(examined.content or b"")
        content = found.content
        if not found.seconds and all(contents):
            content = contents[0] if len(contents) == 1 else _hash(b"".join(contents))
        return _Row(problems, found.seconds, content)

    def _examine(self, clip: Clip) -> _Row:
        assert self._rows
        values, problems, rate = clip.whole(), [], self._rows.extractor.sample_rate
        if clip.sound:
            levels = np.abs(values := as_float(values))
            if clip.sound.sample_rate != rate and not isinstance(clip.sound, AlteredSound | ResampledSound):
                problems.append(
                    Problem(
                        "warning", "wrong rate", f"It is at {clip.sound.sample_rate} Hz, and is resampled to {rate}."
                    )
                )
            if levels.max(initial=0) < _SILENT_PEAK:
                return _Row([*problems, Problem("error", "silent", "Its peak is below -60 dB.")], clip.seconds)
            if (share := np.mean(levels >= _CLIPPED_LEVEL)) > _CLIPPED_SHARE:
                problems.append(Problem("warning", "clipped", f"{share:.0%} of its samples are at full scale."))
        return _Row(problems, clip.seconds, _hash(values.tobytes()))


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_AUDIO_HASH_BYTES).digest()


class Examination:
    """One pass of a job over a table."""

    def __init__(self, pipeline: Pipeline, table: Table, job: Job) -> None:
        corpus = Corpus([table])
        self._pipeline, self._table, self._job = pipeline, table, job
        self.rows = pipeline.speech.rows(corpus) if pipeline.is_speech and not table.facts.are_records else None
        builder = None if pipeline.config.reads_only_mono_audio(table) else pipeline.trial_builder(corpus)
        self._examiner = _Examiner(BuildContext.of(pipeline.reader, corpus), self.rows, builder)
        self._report = pipeline.task.make_report(pipeline.first_split())
        self._cores = job.cores()
        self.piece_size = rows_per_piece(len(table), _ROWS_PER_ORDER)

    def run(self, found: Examined | None, receipts: Receipts | None) -> None:
        """Only the first rank gives `found` and `receipts`. After an error, `found` has the rows before it."""
        earlier = receipts.recover() * self.piece_size if receipts else 0
        for result in self._piece_results(range(len(self._table)), receipts):
            if found:
                found.add(result)
        # What an earlier run could not read may have been fixed, or have failed for the reason that ended that run.
        again = self._job.broadcast(found.failed_rows(earlier) if found else np.zeros(0))
        for number, result in enumerate(self._piece_results(again, None)):
            if found:
                found.add(result, again[number * self.piece_size : (number + 1) * self.piece_size])

    def _piece_results(self, rows: range | np.ndarray, receipts: Receipts | None) -> Iterator[bytes]:
        orders_per_piece, order_count = self.piece_size // _ROWS_PER_ORDER, -(-len(rows) // _ROWS_PER_ORDER)

        def work(numbers: range) -> Generator[bytes, None, None]:
            def order_at(place: int) -> WorkOrder:
                piece, within = divmod(place, orders_per_piece)
                first = numbers[piece] * self.piece_size + within * _ROWS_PER_ORDER
                return WorkOrder(some := np.asarray(rows[first : first + _ROWS_PER_ORDER]), 0, int(some[0]))

            count = sum(min(orders_per_piece, order_count - number * orders_per_piece) for number in numbers)
            orders, description = Lazy(range(count), order_at), f"Checking {self._table.name}"
            answers = each_order(self._examiner, orders, self._pipeline.config.loader, description, self._cores)
            while piece := [row for built in itertools.islice(answers, orders_per_piece) for row in built.batch]:
                yield self._result(piece)

        return self._job.spread(-(-len(rows) // self.piece_size), work, receipts)

    def _result(self, piece: list[tuple[int, _Row]]) -> bytes:
        """Returns a line of JSON with the problems, and then every row's hashes."""
        listed, hashes = [], bytearray()
        for index, (problems, seconds, content) in piece:
            name = self._table.value("id", index)
            hashes += xxhash.xxh3_64_digest(name.encode()) + (content or bytes(_AUDIO_HASH_BYTES))
            if (of_fit := list(self._problems_of_fit(index, seconds))) or problems:
                listed.append([index, problems, of_fit])
        return json.dumps(listed).encode() + b"\n" + hashes

    def _problems_of_fit(self, index: int, seconds: float) -> Iterator[Problem]:
        """Checks the row's length against the batch settings and against its text."""
        if seconds > (most := self._pipeline.config.batching.pad_to_seconds or seconds):
            yield Problem("warning", "too long", f"It is longer than data.batching.pad_to_seconds={most:g}.")
        text = self._table.value("text", index)
        # A conversation may share a manifest with rows that have transcripts.
        needs_text = self._pipeline.task.needs_text or self._table.value("audio", index) != ""
        if needs_text and text is not None and not text.strip():
            cause = self._table.has(TEXT_PROBLEM) and self._table.value(TEXT_PROBLEM, index)
            yield Problem("error", "empty text", f"{cause}." if cause else "Its transcript is empty.")
        if not (text and text.strip() and seconds):
            return
        if not _CHARACTERS_PER_SECOND[0] <= (pace := len(text) / seconds) <= _CHARACTERS_PER_SECOND[1]:
            yield Problem("warning", "characters per second", f"It has {pace:.1f} characters a second.")
        if problem := self._report.problem_of_text(text, seconds):
            yield checked_problem(problem)
