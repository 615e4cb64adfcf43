"""What docs/guarantees.md says that a run does, as a short program that shares no code with the package."""

import itertools
import math

from tests.support.setups import BAD_VALIDATION_ROWS, LONGER_LOADER, VALIDATION_ROWS


def queues_after(setup, queue, rows, skipped):
    """What is left of the queue, if the batch is its start. A batch of only bad rows has one substitute."""
    for good in [rows, []] if skipped and len(rows) == 1 else [rows]:
        drawn = queue[: (count := len(good) + len(skipped))]
        is_bad = setup.bad_rows.__contains__
        found = list(itertools.filterfalse(is_bad, drawn)), sorted(filter(is_bad, drawn))
        if found == (good, skipped) and 0 < count <= setup.max_rows:
            yield queue[count:]


class ExpectedRun:
    """`plans[e]` is all the rows of data epoch e, in order. `check` is given each launch in turn."""

    def __init__(self, setup, plans):
        self.setup, self.plans, self.options = setup, plans, setup.options
        self.epoch = self.index = self.batches_ever = self.optimizer_steps = self.skipped = 0
        self.next, self.ranks, self.have_ranks_changed, self.is_over = "start", None, False, False
        # `steps_left` is of the data's epoch, and None until its first step.
        self.data_epoch, self.steps_left, self.has_carried_rows = -1, None, False
        # The rows that should come next. A substitute can look like one of them, so for a moment there may be two ways.
        self.queues = {()}

    def check(self, launch, events_by_rank, hook):
        assert len({tuple(event[:2] for event in events) for events in events_by_rank}) == 1, "the ranks' steps differ"
        observed = [(*events[0][:2], [event[2] for event in events]) for events in zip(*events_by_rank, strict=True)]
        max_steps = self.options.get("max_steps", math.inf)
        if hook == "max_steps":
            max_steps = min(max_steps, self.optimizer_steps + launch.count)
        self._resume_on(launch.ranks, steps_seen=sum(event[:2] == ("step", self.epoch) for event in observed))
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

    def _resume_on(self, ranks, steps_seen):
        before, self.ranks = self.ranks, ranks
        self.have_ranks_changed |= before not in (None, ranks)
        if self.next == "start" or self.steps_left is None or self.setup.way == "beside a longer loader":
            return
        if self.is_over:
            self.index = self.length
            return
        if before != ranks:
            steps = min(math.ceil(self.steps_left * before / ranks), self.whole_steps)
            # Rows that an earlier epoch handed on may have pushed some of this epoch's into the next.
            is_short = max(map(len, self.queues)) < steps * ranks or (
                self.has_carried_rows and (steps, steps_seen) == (1, 0)
            )
            self.steps_left = steps - is_short
        self.index = min(self.whole_steps - self.steps_left, self.length - 1)
        if not self.steps_left:
            self.index, self.is_over = self.length, True
            if self._is_validation_due():
                self.next = "validation"

    def _events(self, max_steps):
        while self.next == "validation" or (
            self.optimizer_steps < max_steps and self.epoch < self.options.get("max_epochs", math.inf)
        ):
            if self.next == "start":
                yield "start", self.epoch
                self._start_epoch()
            elif self.next == "validation":
                self.next = "step"
                yield "validation", self.epoch
            while self.index < self.length and self.optimizer_steps < max_steps:
                self.index, self.batches_ever = self.index + 1, self.batches_ever + 1
                self.is_over = self.index == self.length
                self.optimizer_steps += self.index % self.options["accumulate_grad_batches"] == 0 or self.is_over
                yield "step", self.epoch
                if self._is_validation_due():
                    yield "validation", self.epoch
            epoch = self.epoch
            self.epoch, self.next = (epoch + 1, "start") if self.is_over else (epoch, "step")
            yield "end", epoch

    def _start_epoch(self):
        self.index, self.is_over, self.next, self.steps_left = 0, False, "step", None

    def _stop_at(self, hook):
        if hook == "on_train_batch_start" and self.next == "start":
            self._start_epoch()
        elif hook == "on_validation_batch_end" or (hook == "on_train_batch_end" and self._is_validation_due()):
            self.next = "validation"
        elif hook in ("on_train_batch_start", "on_train_batch_end", "on_validation_end"):
            self.next = "step"

    def _is_validation_due(self):
        every, interval = self.options.get("check_val_every_n_epoch", 1), self.options.get("val_check_interval", 1.0)
        if every and (self.epoch + 1) % every:
            return False
        interval = interval if isinstance(interval, int) else max(1, int(interval * self.length))
        is_last_with_iterator = self.setup.step_takes_iterator and self.is_over
        return is_last_with_iterator or (self.index if every else self.batches_ever) % interval == 0

    def _check_step(self, batches):
        if not self.steps_left:
            self._begin_data_epoch()
        for rows, skipped in batches:
            fitting = {rest for queue in self.queues for rest in queues_after(self.setup, queue, rows, skipped)}
            assert fitting, f"{rows} and the bad rows {skipped} are not the start of {self.queues}"
            self.queues, self.skipped = fitting, self.skipped + len(skipped)
        self.steps_left -= 1

    def _begin_data_epoch(self):
        """Rows are left over only after a change of ranks, and come first. A limit drops all but a last few."""
        self.data_epoch = 0 if "overfit_batches" in self.options else self.data_epoch + 1
        if {"limit_train_batches", "overfit_batches"} & self.options.keys() or "longer" in self.setup.way:
            self.queues = {queue[start:] for queue in self.queues for start in range(len(queue) + 1)}
        if not self.have_ranks_changed:
            assert () in self.queues, f"the rows {self.queues} were lost"
            self.queues = {()}
        self.has_carried_rows, self.steps_left = self.queues != {()}, self.whole_steps
        self.queues = {(*queue, *self.plans[self.data_epoch]) for queue in self.queues}

    def _check_validation(self, rows_by_rank):
        rows = sorted(itertools.chain(*rows_by_rank))
        good = [row for row in range(VALIDATION_ROWS) if not (self.setup.bad_rows and row in BAD_VALIDATION_ROWS)]
        if {"limit_val_batches", "overfit_batches"} & self.options.keys():
            assert all(rows_by_rank) and len(set(rows)) == len(rows) and set(rows) <= set(good)
        else:
            assert rows == good
