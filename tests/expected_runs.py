"""What docs/guarantees.md says that a run does, as a short program that shares no code with the package."""

import itertools
import math

from tests.setups import BAD_VALIDATION_ROWS, LONGER_LOADER, VALIDATION_ROWS


class ExpectedRun:
    """`plans[e]` is all the rows of data epoch e, in order. `check` is given each launch in turn."""

    def __init__(self, setup, plans):
        self.setup, self.plans, self.options = setup, plans, setup.options
        self.epoch = self.index = self.batches_ever = self.optimizer_steps = self.skipped = 0
        self.next, self.ranks, self.have_ranks_changed = "start", None, False
        self.data_epoch, self.rows_left, self.batches_left, self.has_carried_rows = -1, [], 0, False

    def check(self, launch, events_by_rank, hook):
        assert len({tuple(event[:2] for event in events) for events in events_by_rank}) == 1, (
            "the ranks took other steps"
        )
        observed = [(*events[0][:2], [event[2] for event in events]) for events in zip(*events_by_rank, strict=True)]
        max_steps = self.options.get("max_steps", math.inf)
        if hook == "max_steps":
            max_steps = min(max_steps, self.optimizer_steps + launch.count)
        self._take_ranks(launch.ranks, steps_seen=sum(event[:2] == ("step", self.epoch) for event in observed))
        expected = self._events(max_steps)
        for number, (kind, epoch, rows) in enumerate(observed):
            assert (kind, epoch) == next(expected, None), f"event {number} of {[event[:2] for event in observed]}"
            if kind == "step":
                self._check_step(rows)
            elif kind == "validation":
                self._check_validation(rows)
        if hook in (None, "max_steps"):
            assert next(expected, None) is None, "the run ended too soon"
        self._stop_at(hook)

    @property
    def whole_steps(self):
        return math.ceil(math.ceil(self.setup.rows / self.setup.max_rows) / self.ranks)

    @property
    def length(self):
        if self.setup.way == "beside a longer loader":
            return LONGER_LOADER
        limit = self.options.get("overfit_batches") or self.options.get("limit_train_batches", 1.0)
        return min(limit, self.whole_steps) if isinstance(limit, int) else int(limit * self.whole_steps)

    def _take_ranks(self, ranks, steps_seen):
        before, self.ranks = self.ranks, ranks
        self.have_ranks_changed |= before not in (None, ranks)
        if self.next == "start":
            return
        if self.is_over:
            self.index = self.length
        elif self.batches_left is None or self.data_epoch_index == 0:
            self.batches_left = None
        elif before != ranks:
            steps = min(math.ceil(self.batches_left / ranks), self.whole_steps)
            # Rows that an earlier epoch handed on may have pushed as many of these into the next.
            is_short = len(self.rows_left) < steps * ranks or (self.has_carried_rows and steps_seen == steps - 1 == 0)
            self.pending_steps = steps - is_short
            self.index = (
                min(self.whole_steps - self.pending_steps, self.length - 1) if self.pending_steps else self.length
            )
            self.next = self.next if self.pending_steps else "validation"
        elif self.setup.way != "beside a longer loader":
            self.pending_steps = self.batches_left // ranks
            self.index = min(self.whole_steps - self.pending_steps, self.length - 1)

    def _events(self, max_steps):
        """Each event's changes to the state are made before it is yielded."""
        while self.optimizer_steps < max_steps and self.epoch < self.options.get("max_epochs", math.inf):
            if self.next == "start":
                yield "start", self.epoch
                self.index, self.data_epoch_index, self.is_over, self.next = 0, 0, False, "step"
                self.batches_left = None
            elif self.next == "validation" and self._is_validation_due():
                yield "validation", self.epoch
            while self.index < self.length and self.optimizer_steps < max_steps:
                self.index, self.batches_ever = self.index + 1, self.batches_ever + 1
                self.is_over = self.index == self.length
                self.optimizer_steps += self.index % self.options["accumulate_grad_batches"] == 0 or self.is_over
                yield "step", self.epoch
                if self._is_validation_due():
                    yield "validation", self.epoch
            epoch = self.epoch
            self.epoch, self.next = (epoch + 1, "start") if self.index == self.length else (epoch, "step")
            yield "end", epoch

    def _stop_at(self, hook):
        if hook == "on_train_batch_start" and self.next == "start":
            self.index, self.data_epoch_index, self.is_over, self.next, self.batches_left = 0, 0, False, "step", None
        elif hook == "on_train_batch_end" and self.is_over:
            self.epoch, self.next = self.epoch + 1, "start"
        elif hook == "on_validation_batch_end":
            self.next = "validation"
        elif hook in ("on_train_batch_start", "on_train_batch_end", "on_validation_end"):
            self.next = "step"

    def _is_validation_due(self):
        every, interval = self.options.get("check_val_every_n_epoch", 1), self.options.get("val_check_interval", 1.0)
        if every and (self.epoch + 1) % every:
            return False
        interval = interval if isinstance(interval, int) else max(1, int(interval * self.length))
        is_last_with_iterator = self.setup.step_takes_iterator and self.index == self.length
        return is_last_with_iterator or (self.index if every else self.batches_ever) % interval == 0

    def _check_step(self, batches):
        if self.batches_left is None or self.pending_steps == 0:
            self._begin_data_epoch(batches)
        for rows, skipped in batches:
            is_substitute = (
                set(self.rows_left[: len(skipped)]) == set(skipped) and rows != self.rows_left[len(skipped) :][:1]
            )
            count = len(skipped) + (0 if skipped and is_substitute and len(rows) == 1 else len(rows))
            drawn, self.rows_left = self.rows_left[:count], self.rows_left[count:]
            assert sorted(row for row in drawn if row in self.setup.bad_rows) == skipped
            assert [row for row in drawn if row not in skipped] in (rows, []) and 0 < count <= self.setup.max_rows
            self.skipped += len(skipped)
        self.pending_steps, self.data_epoch_index = self.pending_steps - 1, self.data_epoch_index + 1
        self.batches_left = self.pending_steps * self.ranks

    def _begin_data_epoch(self, batches):
        """Rows that were left over follow at once. Under a limit they are dropped, but for a few after a change."""
        self.data_epoch = 0 if "overfit_batches" in self.options else self.data_epoch + 1
        plan, carried = self.plans[self.data_epoch], self.rows_left
        if {"limit_train_batches", "overfit_batches"} & self.options.keys() or "longer" in self.setup.way:
            first = [row for rows, _ in batches for row in rows]
            starts = [carried[len(carried) - count :] for count in range(len(carried) * self.have_ranks_changed + 1)]
            fitting = (some for some in starts if self._good(some + plan)[: len(first)] == first)
            carried = next(fitting, [])
        assert self.have_ranks_changed or not carried, f"rows {carried} were lost"
        self.rows_left, self.pending_steps, self.has_carried_rows = carried + plan, self.whole_steps, bool(carried)

    def _good(self, rows):
        return [row for row in rows if row not in self.setup.bad_rows]

    def _check_validation(self, rows_by_rank):
        rows = sorted(itertools.chain(*rows_by_rank))
        good = [row for row in range(VALIDATION_ROWS) if not (self.setup.bad_rows and row in BAD_VALIDATION_ROWS)]
        if {"limit_val_batches", "overfit_batches"} & self.options.keys():
            assert all(rows_by_rank) and len(set(rows)) == len(rows) and set(rows) <= set(good)
        else:
            assert rows == good
