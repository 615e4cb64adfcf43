"""Reads every row of a corpus, and reports what is wrong with it."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speech_datamodule.cache import write_whole
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.engine.engine import Engine
from speech_datamodule.engine.task_builder import TaskBuilder
from speech_datamodule.engine.tool_support import Problem
from speech_datamodule.errors import DataError, LengthError, RowError
from speech_datamodule.lightning.datamodule import BaseDataModule
from speech_datamodule.lightning.settings import engine_of
from speech_datamodule.loading.builder import BatchBuilder, BuildContext
from speech_datamodule.loading.one_pass import each_row
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.reporting import format_table, name_some
from speech_datamodule.rng import Draw
from speech_datamodule.storage.sources import as_float
from speech_datamodule.storage.views import AlteredSound, Clip, ResampledSound

_SILENT_PEAK = 10 ** (-60 / 20)
_CLIPPED_LEVEL, _CLIPPED_SHARE = 0.999, 0.01
_CHARACTERS_PER_SECOND = (0.5, 40)


class Finding(NamedTuple):
    severity: str
    kind: str
    split: str
    id: str | None
    message: str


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
        try:
            if problem := self.corpus.problem(row, needs_text=False):
                raise RowError(problem)
            found = self._rows.use(row, self._examine) if self._rows else _Row([])
            if self._builder:
                self._builder.load(row, draw)
            return row, found
        except RowError as error:
            kind = "wrong length" if isinstance(error, LengthError) else "unreadable"
            return row, _Row([Problem("error", kind, str(error))])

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
        return _Row(problems, clip.seconds, hashlib.blake2b(values.tobytes(), digest_size=12).digest())


class _Check:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.rows = engine, 0
        self._training_audio: dict[bytes, str] = {}
        self._training_speakers: set[str] = set()
        self._split_of_id: dict[str, str] = {}

    def findings(self) -> Iterator[Finding]:
        reader = self._engine.reader
        for role, keys in reader.splits.items():
            for key in keys:
                try:
                    for table in reader.tables_of(key):
                        yield from self._of_table(table, role == "train")
                except DataError as error:
                    yield Finding("error", "manifest", key, None, str(error))

    def _of_table(self, table: Table, is_training: bool) -> Iterator[Finding]:
        engine, corpus, seen = self._engine, Corpus([table]), set[str]()
        examiner = _Examiner(
            BuildContext.of(engine.reader, corpus),
            engine.speech.rows(corpus) if engine.is_speech and not table.facts.synthesis_stage else None,
            None if engine.task.reads_only_mono_audio(table) else engine.evaluation_builder(table),
        )
        for built in each_row(examiner, np.arange(len(table)), engine.run.loader, f"Checking {table.name}"):
            for index, (problems, seconds, content) in built.batch:
                name, self.rows = table.value("id", index), self.rows + 1
                if name in seen:
                    problems.append(Problem("error", "repeated id", "An earlier row has this id."))
                elif self._split_of_id.setdefault(name, table.name) != table.name:
                    problems.append(Problem("warning", "repeated id", f"{self._split_of_id[name]} has this id too."))
                seen.add(name)
                if content and is_training:
                    self._training_audio[content] = name
                elif content in self._training_audio:
                    problems.append(
                        Problem("error", "shared audio", f"It is the training row {self._training_audio[content]!r}.")
                    )
                if seconds > (most := engine.run.batching.pad_to_seconds or seconds):
                    problems.append(
                        Problem("warning", "too long", f"It is over data.batching.pad_to_seconds={most:g}.")
                    )
                problems += self._text_problems(table.value("text", index), seconds)
                yield from (Finding(severity, kind, table.name, name, message) for severity, kind, message in problems)

        for severity, kind, message in engine.task.check_split(engine.evaluation_split(table)):
            yield Finding(severity, kind, table.name, None, message)
        speakers = set(corpus.distinct("speaker"))
        if is_training:
            self._training_speakers |= speakers
        elif shared := sorted(speakers & self._training_speakers):
            yield Finding("warning", "shared speakers", table.name, None, f"Training has {name_some(shared)} too.")

    def _text_problems(self, text: str | None, seconds: float) -> Iterator[Problem]:
        if text is not None and not text.strip():
            yield Problem("error", "empty text", "Its transcript is empty.")
        if not (text and text.strip() and seconds):
            return
        if not _CHARACTERS_PER_SECOND[0] <= (pace := len(text) / seconds) <= _CHARACTERS_PER_SECOND[1]:
            yield Problem("warning", "characters per second", f"It has {pace:.1f} characters a second.")
        if problem := self._engine.task.check_transcript(self._engine.first_split(), text, seconds):
            yield problem


def check(module: BaseDataModule, output: Path) -> tuple[str, int]:
    """Writes report.json and exclude.txt in `output`. Returns a summary, and the number of errors."""
    engine = engine_of(module)
    if not any(engine.reader.splits.values()):
        engine.reader.require("train")
    engine.reader.is_lenient = True
    findings = list((run := _Check(engine)).findings())
    errors = [finding for finding in findings if finding.severity == "error"]
    report = {"rows": run.rows, "errors": len(errors), "findings": [finding._asdict() for finding in findings]}
    write_whole(output / "report.json", json.dumps(report, ensure_ascii=False, indent=1).encode())
    write_whole(
        output / "exclude.txt", "".join(f"{name}\n" for name in dict.fromkeys(f.id for f in errors if f.id)).encode()
    )

    return _summary(findings, run.rows, output), len(errors)


def _summary(findings: list[Finding], rows: int, output: Path) -> str:
    kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: (finding.severity, finding.kind)):
        kinds[finding.severity, finding.kind].append(finding)
    lines = []
    if kinds:
        lines.append(format_table(["found", "rows"], [[": ".join(key), len(found)] for key, found in kinds.items()]))
    for first, *_ in kinds.values():
        lines.append(f"{first.kind}, such as {first.id or first.split!r}: {first.message}")
    counts = Counter(finding.severity for finding in findings)
    lines.append(f"{rows} rows: {counts['error']} errors, {counts['warning']} warnings. See {output / 'report.json'}.")
    if any(finding.severity == "error" and finding.id for finding in findings):
        lines.append(f"To leave out the rows with errors, set data.filter.exclude={output / 'exclude.txt'}")
    return "\n".join(lines)
