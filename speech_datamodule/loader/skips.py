"""The count of bad rows, and the limit on it."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from speech_datamodule.config.loading import BadRows
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.util.errors import DataError
from speech_datamodule.util.reporting import log
from speech_datamodule.workers.builder import BatchResult
from speech_datamodule.workers.ranks import job_store

_TOTALS = ("training", "evaluation", "substitutes")
_ledger_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class SetPass:
    """A training epoch, whose `name` is None, or a pass over an evaluation set. `draws` is for all ranks."""

    name: str | None
    number: int
    draws: int


class SkipLedger:
    """Counts skipped rows over all ranks. The counts are in the process group's store, so no rank ever waits."""

    def __init__(self, state: Mapping[str, Any] | None = None, epoch: int = 0) -> None:
        self.name, self._counts, self._passes = next(_ledger_numbers), Counter[str](), Counter[str]()
        self._restored, self._run = Counter[str](state["skipped"] if state else {}), 0
        self._restored_in_epoch = {epoch: state["skipped_in_epoch"]} if state else {}

    def start_run(self) -> None:
        """Another Trainer may go through the same epochs again."""
        self._run += 1

    def next_pass(self, name: str, draws: int) -> SetPass:
        self._passes[name] += 1
        return SetPass(name, self._passes[name], draws)

    def record(self, built: BatchResult, order: WorkOrder, during: SetPass, batch_number: int, limit: BadRows) -> None:
        """Counts a batch's bad rows, logs each the first time, and raises over the limit.

        Rows of similar length share a batch, so bad rows often come together. That is why the share is of the whole
        epoch, and not of one rank's rows or of the part served so far.
        """
        key = self._key(during.name, during.number)
        for row, problem in built.problems:
            if self._add(f"seen/{problem}", 1) == 1:
                log.warning("Skipping %s", problem)
            if self._add(f"{during.name!r}/row {row}", 1) == 1:
                self._add(f"{during.name!r}/rows", 1)
        # Under tensor parallelism, several ranks meet the same batch.
        if self._add(f"{key}/batch {order.epoch} {order.first_draw}", 1) > 1:
            return
        counts = {
            "evaluation" if during.name else "training": len(built.problems),
            "substitutes": int(built.substituted),
        }
        for name, count in counts.items():
            self._add(name, count)
            self._add(f"{key}/{name} at {batch_number}", count)
        before_resume = 0 if during.name else self._restored_in_epoch.get(during.number, 0)
        skipped = before_resume + self._add(key, len(built.problems))
        if skipped > limit.max_share * during.draws and self._add(f"{during.name!r}/rows", 0) > limit.always_allowed:
            whole = f"the {during.draws} rows of {during.name or 'this epoch'}"
            raise DataError(
                f"{skipped} of {whole} have been skipped, more than data.bad_rows.max_share={limit.max_share:g}. "
                f"Fix the data or raise that limit. The latest bad row was {built.problems[-1][1]}"
            )

    def totals(self) -> dict[str, int]:
        return {name: self._restored[name] + self._add(name, 0) for name in _TOTALS}

    def to_state(self, epoch: int, untrained_batches: Iterable[tuple[int, int]]) -> dict[str, Any]:
        """Leaves out the batches that were fetched but not trained on, since a resume serves them again."""
        totals = self.totals()
        in_epoch = self._restored_in_epoch.get(epoch, 0) + self._add(self._key(None, epoch), 0)
        for number, batch_number in untrained_batches if totals["training"] else ():
            for name in ("training", "substitutes"):
                totals[name] -= (count := self._add(f"{self._key(None, number)}/{name} at {batch_number}", 0))
                in_epoch -= count if (name, number) == ("training", epoch) else 0
        return {"skipped": totals, "skipped_in_epoch": in_epoch}

    def log_totals(self) -> None:
        log.warning(
            "Rows skipped so far: %(training)d in training and %(evaluation)d in evaluation; "
            "%(substitutes)d batch(es) took a substitute row.",
            self.totals(),
        )

    def _key(self, name: str | None, number: int) -> str:
        return f"run {self._run}/{name!r}/{number}"

    def _add(self, name: str, count: int) -> int:
        store = job_store()
        self._counts[name] = store.add(f"skips {self.name}/{name}", count) if store else self._counts[name] + count
        return self._counts[name]
