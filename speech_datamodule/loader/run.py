"""One run over a pipeline: how far training has come, what was skipped, and the state that holds all that."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from speech_datamodule.loader.as_trained import AsTrained
from speech_datamodule.loader.cursor import Cursor, Pass
from speech_datamodule.loader.loop import Loop
from speech_datamodule.loader.past import position_to_continue_from
from speech_datamodule.loader.record import REMOVED_PLAN, Record
from speech_datamodule.loader.skips import SkipLedger
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state import agreement, checkpoint
from speech_datamodule.state.history import History, period_of
from speech_datamodule.state.upgrade import upgraded
from speech_datamodule.util.errors import CheckpointError

FIT_ROLES = ("train", "val")


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Run:
    """It starts in a plain loop. The adapter for Lightning replaces `loop`."""

    def __init__(self, pipeline: Pipeline, owner: Stateful | None = None) -> None:
        """A loader saves and loads the state through `owner`, which may add to it."""
        self.pipeline = pipeline
        self.owner: Stateful = owner or self
        self.loop = Loop(pipeline)
        self.record = Record(pipeline)
        self.as_trained = AsTrained(pipeline, self.record)
        self.ledger = SkipLedger()
        # The position to save, while that is not the loop's own.
        self._to_save: tuple[Cursor, History] | None = None
        # A state whose position was restored before the corpus was read, and is still to be checked against it.
        self.unchecked_state: dict[str, Any] | None = None
        # The changes that the latest resume found, and whether it continued in the saved epoch despite them.
        self.changes = ""
        self.has_continued = False
        pipeline.notices.is_speaker = self._is_first_rank
        pipeline.reader.awaits_checkpoint = self._is_fitting

    def prepare(self, roles: Sequence[str]) -> None:
        if roles == FIT_ROLES:
            self.as_trained.forget()
        self.pipeline.prepare(roles)
        if "train" in roles and self.pipeline.reader.splits["train"]:
            # Now, so that saving a checkpoint needs nothing from the cache.
            self.record.fingerprint("train")

    def steps(self) -> int:
        """Returns the number of batches that each rank takes in a whole epoch."""
        return self.pipeline.schedule().steps(self.loop.ranks().world_size)

    def position(self) -> Position:
        return self.loop.cursor.position()

    def begin_training_pass(self) -> Pass:
        is_own = self.loop.notice("train")
        self._check_state()
        # The builder checks the data against the assets, which may now be a checkpoint's.
        self.pipeline.training_builder()
        self.pipeline.require_sound_plan()
        return self.loop.begin_training_pass(is_own)

    def set_epoch(self, epoch: int) -> None:
        self._check_state()
        self.loop.set_epoch(epoch)

    def start_over(self) -> None:
        """Forgets the position and the steps, and keeps the assets."""
        self.unchecked_state = None
        self.ledger.start_run()
        self.loop.history = History()
        self.loop.restore(Position(), {"trainer": {}})

    # Ranks

    def summary_for_ranks(self, role: str, *, is_early: bool = False) -> dict[str, Any]:
        """Returns what all ranks must agree on. An early one comes before a checkpoint is loaded, so it has less."""
        summary: dict[str, Any] = {"role": role, "fingerprint": self.record.fingerprint(role)}
        if not is_early:
            summary["assets"] = agreement.summarize_assets(self.pipeline.assets.values)
            summary["place"] = self.position().to_state() if role == "train" else None
        return summary

    def compare_ranks_in_plain_loop(self) -> None:
        if not self.loop.is_fitting and self.loop.ranks().world_size > 1:
            self.require_share_of_its_own()
            agreement.require_same_as_first_rank_here(self.summary_for_ranks("train"))

    def require_share_of_its_own(self) -> None:
        if self.pipeline.config.loader.rank is not None:
            agreement.require_share_is_free(self.loop.ranks())

    # The state

    def state_dict(self) -> dict[str, Any]:
        state = self.record.to_state()
        cursor, history = self._to_save or (self.loop.cursor, self.loop.history)
        position = cursor.position()
        state["place"] = position.to_state()
        state |= self.ledger.to_state(position.epoch, cursor.maybe_fetched())
        state["history"] = cursor.added_to(history).to_state()
        if self.pipeline.has_planned:
            state["served"] = self.pipeline.served_rows().to_state(self.pipeline.schedule(), position)
        header = {checkpoint.FORMAT_KEY: 2 if "earlier" in state["place"] else 1, "kind": self.pipeline.config.kind}
        return header | state | self.loop.to_state()

    @contextlib.contextmanager
    def saving_after(self, batches: int) -> Iterator[None]:
        """In the block, the state is that after this many batches of the present pass."""
        self._to_save = self.loop.after_batches(batches)
        try:
            yield
        finally:
            self._to_save = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = upgraded(state_dict)
        self.use_assets(state)
        self.unchecked_state = None
        # Evaluating a checkpoint needs its assets, and neither its training data nor its position in them.
        if self.loop.is_evaluating or not self.pipeline.reader.splits["train"]:
            self.as_trained.load(state)
        else:
            self.as_trained.resume(state)
            self._restore(state, self.record.changes_since(state["fingerprint"]))

    def load_to_evaluate(self, state: dict[str, Any]) -> None:
        """Takes the assets. The position is checked and used only if a training pass follows."""
        self.use_assets(state)
        self.as_trained.load(state)
        self._restore(state, changes="")
        self.unchecked_state = state

    def use_assets(self, state: dict[str, Any]) -> None:
        checkpoint.require_kind(state, self.pipeline.config.kind)
        self.pipeline.assets.restore(state)

    def adopt(self, state: dict[str, Any], overrides: Mapping[str, Any], *, with_position: bool) -> None:
        """Takes the assets of the checkpoint that the settings came from, and perhaps its position. Reads no corpus."""
        self.as_trained.adopt(state, overrides)
        if with_position:
            self._restore(state, changes="")
            self.unchecked_state = state

    def allow_new_epoch(self, reason: str, *, can_continue: bool = False) -> None:
        """Raises unless data.on_change allows a new epoch to start for this reason."""
        if self.pipeline.config.on_change != "new_epoch" and reason != REMOVED_PLAN:
            offer = ""
            if can_continue:
                offer = "data.on_change=continue to finish the saved epoch under the new settings, or set "
            raise CheckpointError(
                f"Training cannot resume exactly, because {reason}. Undo that, or set {offer}"
                "data.on_change=new_epoch to skip the rest of the saved epoch and start the next."
            )
        self.pipeline.notices.tell(f"Starting a new epoch, because {reason}.")

    def _check_state(self) -> None:
        if self.unchecked_state and not self.loop.is_fitting:
            self.owner.load_state_dict(self.unchecked_state)

    def _restore(self, state: dict[str, Any], changes: str) -> None:
        position = Position.from_state(state["place"])
        self.ledger = SkipLedger(state, position.epoch)
        self.loop.history = History(state["history"])
        self.changes = changes
        self.has_continued = changes not in ("", REMOVED_PLAN) and self.pipeline.config.on_change == "continue"
        if self.has_continued:
            position = position_to_continue_from(self.pipeline, state, changes)
        elif changes:
            self.allow_new_epoch(changes, can_continue=True)
            position = Position(position.next_whole_epoch)
        if changes:
            self.loop.history.past_periods.append(period_of(state))
        self.loop.restore(position, state)

    def _is_first_rank(self) -> bool:
        return self.loop.ranks().rank == 0

    def _is_fitting(self) -> bool:
        return self.loop.is_fitting
