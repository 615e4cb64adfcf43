"""Samplers that hand one rank its work orders."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from speech_datamodule.loader.cursor import Pass
from speech_datamodule.loader.frameworks.base import Framework
from speech_datamodule.loader.run import Run
from speech_datamodule.loader.skips import SetPass
from speech_datamodule.plan.dealing import deal_evaluation
from speech_datamodule.plan.orders import WorkOrder, joined, with_only
from speech_datamodule.plan.schedule import Position
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.reporting import log
from speech_datamodule.workers.builder import BatchBuilder
from speech_datamodule.workers.ranks import Ranks


class RankSampler(DistributedSampler):
    """Looks up the orders and the ranks on each use, since a loader may be made before its Trainer or checkpoint.

    It is a DistributedSampler in name only: Lightning and Fabric shard every other sampler a second time.
    """

    is_training = False

    def __init__(self, run: Run, builder: Callable[[], BatchBuilder]) -> None:
        self.run = run
        self.builder = builder
        self.shuffle = self.drop_last = False
        # This rank's part of the latest pass.
        self.orders: Sequence[WorkOrder] = ()

    def __getstate__(self) -> dict[str, Any]:
        # For ddp_spawn. Lazy orders cannot be pickled, and each pass sets its own.
        return vars(self) | {"orders": ()}

    @property
    def ranks(self) -> Ranks:
        return self.run.loop.ranks()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.ranks.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.ranks.world_size

    @property
    def keeps_steps_equal(self) -> bool:
        """Whether the ranks may wait for each other at a step."""
        return True

    @property
    def set_name(self) -> str:
        """The name of its first source, as in `split_names`."""
        return str(self.run.pipeline.reader.sources[self.builder().corpus.tables[0].uncut.key].name)

    def __len__(self) -> int:
        self._notice_loop()
        return self.steps()

    def __iter__(self) -> Iterator[Any]:
        raise DataError(
            "This loader has been rebuilt from its dataset and sampler, as skip_first_batches does, and the copy "
            "cannot serve its batches. No batch needs skipping: after Accelerate's load_state, or load_state_dict, "
            "the loader itself goes on from the saved batch. For Hugging Face's Trainer, use "
            "speech_datamodule.TransformersMixin. See docs/loops.md."
        )

    def steps(self) -> int:
        """Returns the number of batches in a whole pass on this rank."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Ignored: Lightning calls it only after workers have begun to fetch, and Fabric counts from 0 at a resume."""

    def join(self, framework: Framework) -> None:
        self.run.loop.framework = framework

    def require_equal_steps(self, reason: str) -> None:
        """Raises if the ranks take different numbers of steps in a pass."""

    def begin(self) -> tuple[Pass, SetPass]:
        """Starts a pass, and returns this rank's part of it."""
        whole, counted_as = self._next_pass()
        self.orders = whole.orders[self.rank :: self.num_replicas]
        return dataclasses.replace(whole, orders=self.orders), counted_as

    def unchanging(self) -> "RankSampler":
        """Returns a sampler that serves the same batches in every epoch."""
        return self

    def _notice_loop(self) -> None:
        raise NotImplementedError

    def _next_pass(self) -> tuple[Pass, SetPass]:
        raise NotImplementedError


class _Choice(NamedTuple):
    is_wanted: np.ndarray
    orders: Sequence[WorkOrder]


class EvaluationSampler(RankSampler):
    """The same orders in every pass."""

    def __init__(
        self, run: Run, builder: Callable[[], BatchBuilder], role: str, name: str, orders: Sequence[WorkOrder]
    ) -> None:
        super().__init__(run, builder)
        self._role = role
        self._name = name
        self.all_orders = orders
        self._choice: _Choice | None = None
        # Whether the latest pass came to its end.
        self.has_served_all = False
        self._ranks_when_made, self._is_used_by_framework = run.loop.ranks(), False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"all_orders": list(self.all_orders)}

    @property
    def ranks(self) -> Ranks:
        """A loader that was made before there were ranks stays whole, unless a Trainer or a framework is given it."""
        is_sharded_now = self._is_used_by_framework and self.run.loop.is_running
        return self.run.loop.ranks() if is_sharded_now else self._ranks_when_made

    @property
    def draw_count(self) -> int:
        last = self.all_orders[-1]
        return last.first_draw + len(last.rows)

    @property
    def keeps_steps_equal(self) -> bool:
        return self._choice is None or self.run.loop.shards_model

    def serve_only(self, is_wanted: np.ndarray) -> None:
        """Leaves out the batches that have none of these draws, nor any that an earlier call wants.

        No batch is then split, so the number of ranks changes no result.
        """
        if self._choice:
            is_wanted = is_wanted | self._choice.is_wanted
        self._choice = _Choice(is_wanted, with_only(self.all_orders, is_wanted))
        self.has_served_all = self.steps() == 0

    def serve_all(self) -> None:
        self._choice = None

    def is_repeat(self, order: WorkOrder) -> bool:
        """Whether it is another rank's batch, which this one takes only to keep in step."""
        assert self._choice
        orders = self._choice.orders
        return order.first_draw >= orders[-1].first_draw and (len(orders) - 1) % self.num_replicas != self.rank

    def join(self, framework: Framework) -> None:
        super().join(framework)
        self._ranks_when_made = self.run.loop.ranks()

    def require_equal_steps(self, reason: str) -> None:
        if len(self._dealt()) % self.num_replicas:
            raise self._unequal_steps(reason)

    def steps(self) -> int:
        return len(self._dealt()[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        # With a length of 0, Lightning would skip this rank's hooks while the other ranks wait in theirs.
        return max(super().__len__(), int(self._is_used_by_framework))

    def _dealt(self) -> Sequence[WorkOrder]:
        is_sharded = self.run.loop.shards_model
        if self._choice:
            orders = self._choice.orders
            # A sharded model needs every rank at every step, so those with no batch left repeat the last.
            return joined(orders, list(orders[-1:]) * (-len(orders) % self.num_replicas)) if is_sharded else orders
        dealt = deal_evaluation(self.all_orders, self.num_replicas)
        if len(dealt) >= self.num_replicas:
            if is_sharded and self._are_steps_unequal(len(dealt)):
                raise self._unequal_steps("The model is sharded over the ranks")
            return dealt
        if self._role == "predict" and not is_sharded:
            return dealt
        # A rank with no batch would never join the others' metrics. Equal copies leave a mean as it is.
        self.run.pipeline.notices.tell(
            f"The evaluation set {self._name} has {len(dealt)} row(s), fewer than the {self.num_replicas} ranks, so "
            "every rank gets all of it. Means and rates are exact. Do not add up counts over the ranks."
        )
        return [order for order in self.all_orders for _ in range(self.num_replicas)]

    def _are_steps_unequal(self, batches: int) -> bool:
        steps, left_over = divmod(batches, self.num_replicas)
        limit = self.run.loop.step_limit(self._role)
        return left_over > 0 and (limit is None or limit > steps)

    def _unequal_steps(self, reason: str) -> SettingsError:
        rows = sum(len(order.rows) for order in self.all_orders)
        return SettingsError(
            f"{reason}, so they must take equally many steps, or they would hang. But the evaluation set {self._name} "
            f"has {rows} rows in {len(self.all_orders)} batches, which cannot be split evenly among "
            f"{self.num_replicas} ranks without repeating a row. Raise the caps in data.batching so that more rows "
            f"share a batch, or use a number of ranks that divides {rows}."
        )

    def _check_logging(self) -> None:
        """Every rank calls this after its first step, so all of them stop together."""
        batches = len(deal_evaluation(self.all_orders, self.num_replicas))
        if batches < self.num_replicas:
            if name := self.run.loop.summed_over_ranks():
                raise SettingsError(
                    f"The model logs {name!r} as a sum over the ranks, which would count each row of the evaluation "
                    f"set {self._name} {self.num_replicas} times. The set has only {batches} row(s), so every rank "
                    f"gets all of it. Log a mean, add rows, or use at most {batches} rank(s)."
                )
        elif self._are_steps_unequal(batches) and (name := self.run.loop.synced_at_each_step()):
            raise self._unequal_steps(f"The ranks sync {name!r} at each step (on_step=True)")

    def report_missing_steps(self, steps: int) -> None:
        problem = (
            f"Rank {self.rank} has {steps} step(s) fewer than planned in the evaluation set {self._name}, because it "
            "has too few good rows to make up for the bad ones."
        )
        remedy = "Leave the bad rows out with data.filter.exclude; `speech-datamodule check` lists them."
        if self.run.loop.shards_model or self.run.loop.synced_at_each_step():
            raise DataError(f"{problem} This model needs all the ranks at each step, so they would hang. {remedy}")
        log.warning("%s Results are right, but a step that waits for other ranks will hang. %s", problem, remedy)

    def _notice_loop(self) -> None:
        self._is_used_by_framework |= self.run.loop.notice(self._role)

    def _next_pass(self) -> tuple[Pass, SetPass]:
        self._notice_loop()
        if self.num_replicas > 1 and self._role != "predict":
            self.run.loop.after_first_evaluation_step(self._check_logging)
        orders = self._dealt()
        steps = len(orders[self.rank :: self.num_replicas])

        def reached(batch_number: int) -> None:
            self.has_served_all = batch_number >= steps

        reached(0)
        whole = Pass(orders, reached=reached, finished=lambda: reached(steps))
        return whole, self.run.ledger.next_pass(self._name, self.draw_count)


class TrainingSampler(RankSampler):
    is_training = True

    def steps(self) -> int:
        return self.run.steps()

    def _notice_loop(self) -> None:
        self.run.loop.notice("train")

    def unchanging(self) -> RankSampler:
        return _OverfittingSampler(self.run, self.builder)

    def _next_pass(self) -> tuple[Pass, SetPass]:
        whole = self.run.begin_training_pass()
        return whole, SetPass(None, whole.epoch, self.run.pipeline.schedule().plan.draw_count)


class _OverfittingSampler(TrainingSampler):
    """The first epoch's batches in every epoch."""

    def _next_pass(self) -> tuple[Pass, SetPass]:
        whole, counted_as = super()._next_pass()
        orders = self.run.pipeline.schedule().rest(Position(), self.num_replicas).orders
        return dataclasses.replace(whole, orders=orders[max(0, len(orders) - len(whole.orders)) :]), counted_as
