"""Reads every row of a corpus, and reports what is wrong with it."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from speech_datamodule.config.settings import Mark
from speech_datamodule.corpus.config import ROLES
from speech_datamodule.corpus.exclude_file import exclusion_line
from speech_datamodule.native import warn_if_no_kernels
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.report import checked_problem
from speech_datamodule.state.agreement import summarize_assets
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.storage.outputs import (
    Kind,
    Output,
    explained,
    is_among,
    require_replaceable,
    starts_with,
    write_outputs,
)
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tools.examining import FAILURES, Examination, Examined, RowProblems
from speech_datamodule.tools.preparing import (
    exclude_files,
    read_lengths_of,
    require_same,
    require_same_data,
    require_same_lengths,
)
from speech_datamodule.tools.repeats import find_repeats
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import CacheError, DataError, RanksDifferError, ThrottledError, WorkerError
from speech_datamodule.util.job import Job, Receipts
from speech_datamodule.util.reporting import format_table, name_some
from speech_datamodule.util.textfile import filled_lines

# Part of each receipt file's name. Raise it when a row's result changes.
_RECEIPT_VERSION = 2
_REPORT = Kind("a report that check wrote", starts_with(rb'\{\n "rows": \d+,\n "errors": '))
_EXCLUSIONS = Kind("a list that check wrote", is_signed=True)


class Finding(NamedTuple):
    severity: str
    kind: str
    split: str
    id: str | None
    message: str
    # The line of the exclude file that leaves the row out, if that is the remedy.
    exclusion: str | None = None


class _Check:
    """Every rank examines rows, and rank 0 collects the findings."""

    def __init__(self, pipeline: Pipeline, output: Path, job: Job) -> None:
        self._pipeline, self._output, self._job = pipeline, output, job
        # In the report's order.
        self._parts: list[Examined | Finding] = []
        self._training_speakers: set[str] = set()
        # Described before any row is loaded, which may change counters and caches inside a user's components.
        no_effect = pipeline.config.values(only=Mark.UNSAVED | Mark.BY_NODE)
        settings = {name: value for name, value in pipeline.config.values().items() if name not in no_effect}
        self._settings = [describe(settings), own_settings(settings, "data")]

    def run(self) -> None:
        reader = self._pipeline.reader
        for role, keys in reader.splits.items():
            for key in keys:
                try:
                    with self._job.together():
                        read_lengths_of(self._pipeline, key, self._job)
                        for table in reader.tables_of(key):
                            self._examine(table, role)
                except (CacheError, RanksDifferError, ThrottledError, WorkerError):
                    # These say nothing about the data, and the receipts must stay for the next run.
                    raise
                except DataError as error:
                    self._parts.append(Finding("error", "manifest", key, None, str(error)))

    def examined(self) -> list[Examined]:
        return [part for part in self._parts if isinstance(part, Examined)]

    def findings(self) -> Iterator[Finding]:
        repeats_of_tables = iter(find_repeats(self.examined(), self._pipeline))
        for part in self._parts:
            if isinstance(part, Finding):
                yield part
                continue
            table, repeats = part.table, next(repeats_of_tables)
            for row in sorted(part.problems.keys() | repeats.keys()):
                name, own = table.value("id", row), part.problems.get(row, RowProblems([], []))
                for severity, kind, message in (*own.of_loading, *repeats.get(row, ()), *own.of_fit):
                    is_remedy = severity == "error" and self._may_exclude(table, row, kind)
                    line = exclusion_line(part.role, table, name) if is_remedy else None
                    yield Finding(severity, kind, table.name, name, message, line)

    def _may_exclude(self, table: Table, row: int, kind: str) -> bool:
        """A score is comparable only over the whole set, so evaluation loses no row that can be served."""
        pipeline, reader = self._pipeline, self._pipeline.reader
        if not pipeline.is_speech:
            return False
        if kind in FAILURES or not any(table.key in reader.splits[role] for role in ROLES[1:]):
            return True
        needs_text = pipeline.task.needs_text and not reader.is_only_predicted(table)
        return Corpus([table]).problem(row, needs_text=needs_text) is not None

    def _examine(self, table: Table, role: str) -> None:
        examination, assets = Examination(self._pipeline, table, self._job), self._assets(table)
        if examination.rows:
            require_same_lengths(examination.rows, self._job)
        require_same(self._job, {"the tokenizer or the labels": assets})
        if self._job.rank == 0:
            key = [_RECEIPT_VERSION, table.key, self._version(table), examination.piece_size, self._settings, assets]
            self._parts.append(found := Examined(table, role))
            examination.run(found, Receipts(self._output / f".check-{digest(key)}.receipts"))
        else:
            examination.run(None, None)
        # On every rank, since it can make assets, which are compared again at the next table.
        self._parts += self._of_whole_table(table, role == "train")

    def _version(self, table: Table) -> object:
        if not self._pipeline.is_speech:
            return table.content_digests()
        return [table.version, self._pipeline.speech.locator(table).folders]

    def _assets(self, table: Table) -> dict[str, str]:
        """Returns digests of the assets used in the check. A tokenizer's file can change while its name stays."""
        pipeline = self._pipeline
        if table.has("text") and pipeline.tokenizers:
            # A tokenizer that cannot be made is one of the findings.
            with contextlib.suppress(DataError):
                pipeline.tokenizers.tokenizer("tokenizer")
        return {name: summary["digest"] for name, summary in summarize_assets(pipeline.assets.values).items()}

    def _of_whole_table(self, table: Table, is_training: bool) -> Iterator[Finding]:
        pipeline = self._pipeline
        problems = pipeline.task.make_report(pipeline.evaluation_split(Corpus([table]))).problems()
        if pipeline.tokenizers:
            problems = [*problems, *pipeline.tokenizers.problems(table)]
        for severity, kind, message in map(checked_problem, problems):
            yield Finding(severity, kind, table.name, None, message)
        speakers = set(Corpus([table]).distinct("speaker"))
        if is_training:
            self._training_speakers |= speakers
        elif shared := sorted(speakers & self._training_speakers):
            message = f"These speakers are also in the training data: {name_some(shared)}."
            yield Finding("warning", "shared speakers", table.name, None, message)


def check(pipeline: Pipeline, output: Path, *, job: Job | None = None) -> tuple[str, int]:
    """Writes report.json and exclude.txt in `output`. Returns a summary, and the number of errors.

    If it is run again after an interruption, it continues where it stopped.
    """
    job = job or Job()
    if not any(pipeline.reader.splits.values()):
        pipeline.reader.require("train")
    if pipeline.is_speech:
        warn_if_no_kernels()
    pipeline.reader.is_lenient = True
    require_same_data(pipeline, job, {"the command": "check"})
    with job.together():
        if job.rank == 0:
            require_replaceable(output / "report.json", _REPORT)
            if not _is_users_list(pipeline, output):
                require_replaceable(output / "exclude.txt", _EXCLUSIONS)
    (run := _Check(pipeline, output, job)).run()
    return job.broadcast(_report(run, pipeline, output) if job.rank == 0 else ("", 0))


def _is_users_list(pipeline: Pipeline, output: Path) -> bool:
    """Whether exclude.txt is this run's input, or has been edited since an earlier check."""
    path = output / "exclude.txt"
    if is_among(path, exclude_files(pipeline)):
        return True
    return path.is_file() and _REPORT.is_ours(output / "report.json") and not _EXCLUSIONS.is_ours(path)


def _add_lines(path: Path, lines: list[str]) -> None:
    """Only appends, so that the user's lines stay as they are, and so does a link."""
    present = {line for _, line in filled_lines(path)}
    new = [line for line in lines if line not in present]
    if new:
        with explained(path), path.open("a", encoding="utf-8") as file:
            if present and not path.read_bytes().endswith(b"\n"):
                file.write("\n")
            file.writelines(f"{line}\n" for line in new)


def _report(run: _Check, pipeline: Pipeline, output: Path) -> tuple[str, int]:
    findings, rows = list(run.findings()), sum(found.count for found in run.examined())
    errors = [finding for finding in findings if finding.severity == "error"]
    report = {"rows": rows, "errors": len(errors), "findings": [finding._asdict() for finding in findings]}
    lines = list(dict.fromkeys(finding.exclusion for finding in errors if finding.exclusion))
    outputs = [Output(output / "report.json", _REPORT, json.dumps(report, ensure_ascii=False, indent=1).encode())]
    if _is_users_list(pipeline, output):
        _add_lines(output / "exclude.txt", lines)
    else:
        outputs.append(Output(output / "exclude.txt", _EXCLUSIONS, "".join(f"{line}\n" for line in lines).encode()))
    write_outputs(*outputs)
    # We cannot detect an audio file that was changed in place, so only an interrupted run keeps its results.
    for path in output.glob(".check-*.receipts"):
        Receipts(path).remove()
    is_in_use = is_among(output / "exclude.txt", exclude_files(pipeline))
    return _summary(findings, rows, output, is_list_in_use=is_in_use), len(errors)


def _summary(findings: list[Finding], rows: int, output: Path, *, is_list_in_use: bool) -> str:
    kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: (finding.severity, finding.kind)):
        kinds[finding.severity, finding.kind].append(finding)
    lines = []
    if kinds:
        lines.append(format_table(["found", "rows"], [[": ".join(key), len(found)] for key, found in kinds.items()]))
    for first, *_ in kinds.values():
        lines.append(f"{first.kind}, such as {first.id or first.split!r}: {first.message}")
    counts = Counter(finding.severity for finding in findings)
    totals = ", ".join(f"{counts[kind]} {kind}{'s' * (counts[kind] != 1)}" for kind in ("error", "warning"))
    lines.append(f"{rows} rows: {totals}. See {output / 'report.json'}.")
    if any(finding.exclusion for finding in findings) and is_list_in_use:
        lines.append("Excluded rows are checked too. data.filter.exclude leaves out the rows with errors.")
    elif any(finding.exclusion for finding in findings):
        lines.append(f"To leave out the rows with errors, set data.filter.exclude={output / 'exclude.txt'}")
    if kept := {(one.split, one.id) for one in findings if one.severity == "error" and one.id and not one.exclusion}:
        lines.append(f"{len(kept)} row(s) with errors are not in exclude.txt, so that evaluation stays whole.")
    return "\n".join(lines)
