"""Keeps Hugging Face's Trainer and our position in step, on whatever ranks and data a run resumes."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback

from speech_datamodule.loader.cursor import Accumulation
from speech_datamodule.loader.frameworks.accelerate import shards_model
from speech_datamodule.loader.frameworks.base import Framework, is_sharding, replica_of, require_accumulation
from speech_datamodule.loader.run import Run
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state.checkpoint_files import FILE_IN_FOLDER, read_own_file
from speech_datamodule.util.errors import CheckpointError
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer

# The Trainer writes this last.
_TRAINER_STATE = "trainer_state.json"


class TrainerFramework(Framework):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def ranks(self) -> Ranks:
        trainer = self._trainer
        process = Ranks(trainer.args.process_index, trainer.args.world_size, ranks_without_trainer().local_size)
        return replica_of(process, trainer.get_tp_size() * trainer.get_cp_size())

    @property
    def shards_model(self) -> bool:
        kinds = set(map(type, self._trainer.model.modules()))
        return shards_model(self._trainer.accelerator) or any(map(is_sharding, kinds))

    def accumulation(self, needed: Accumulation | None) -> Accumulation:
        batches = self._trainer.args.gradient_accumulation_steps
        if needed:
            require_accumulation("gradient_accumulation_steps", batches, needed.batches, self.ranks().world_size)
        return Accumulation(batches)


class Length(NamedTuple):
    """How far the Trainer must count, so that it trains on all that was asked for and no more."""

    first_epoch: int
    epochs: int
    steps: int


class Progress(TrainerCallback):
    """The Trainer would work out its place from `global_step`, which is wrong once an epoch has another length.

    So it is told to begin our epoch, and that the epoch has only the batches that are left.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_step = 0
        self._batches_in_step = 0

    def start(self, folder: str | None, accumulation: int) -> None:
        """Takes the position from a checkpoint, or goes to the very beginning."""
        run = self._run
        run.start_over()
        self._first_step = 0
        if folder is None:
            return
        self._first_step = _saved_step(folder)
        if Path(folder, FILE_IN_FOLDER).exists():
            run.owner.load_state_dict(read_own_file(folder)["states"][0])
        else:
            run.pipeline.notices.tell(
                f"{folder} holds no position in this data. Training goes on from the Trainer's own epoch and step."
            )
            epoch, steps = divmod(self._first_step, math.ceil(run.steps() / accumulation))
            run.loop.restore(Position(epoch).after(steps * accumulation, run.loop.ranks().world_size), {"trainer": {}})
        run.loop.history.next_step = self._first_step
        run.loop.history.knows_step = True

    def batches_left(self) -> int:
        """Returns how many batches each rank takes in the next pass."""
        loop = self._run.loop
        world_size = loop.ranks().world_size
        return len(self._run.pipeline.schedule().rest(loop.next_start(), world_size).orders) // world_size

    def length(self, args: Any) -> Length:
        run = self._run
        start = run.loop.next_start()
        steps_left = math.ceil(self.batches_left() / args.gradient_accumulation_steps)
        per_epoch = math.ceil(run.steps() / args.gradient_accumulation_steps)
        steps = args.max_steps
        if steps <= 0:
            in_later_epochs = math.ceil(args.num_train_epochs * per_epoch) - (start.epoch + 1) * per_epoch
            steps = self._first_step + max(steps_left + in_later_epochs, 0)
        if steps <= self._first_step:
            # The Trainer looks at its limit only after a step.
            return Length(start.epoch, start.epoch, steps)
        later_epochs = math.ceil(max(steps - self._first_step - steps_left, 0) / per_epoch)
        return Length(start.epoch, start.epoch + 1 + later_epochs, steps)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # The Trainer fetches a whole step's batches first, so seeding as they are handed over is not enough.
        self._batches_in_step = 0
        self._run.loop.seed_for_next_batch()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._batches_in_step += 1
        self._run.loop.seed_for_next_batch(self._batches_in_step)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        cursor = self._run.loop.cursor
        cursor.trained = cursor.handed_over
        state.epoch = cursor.start.epoch + 1 - (cursor.steps_left - cursor.trained) / self._run.steps()


def last_checkpoint(output_dir: str) -> str:
    """Unlike the Trainer's own search, this passes over a folder that a killed run did not finish."""
    finished = {}
    for file in Path(output_dir).glob(f"checkpoint-*/{_TRAINER_STATE}"):
        found = re.fullmatch(r"checkpoint-(\d+)", file.parent.name)
        if found and file.read_bytes().rstrip().endswith(b"\n}"):
            finished[int(found[1])] = str(file.parent)
    if not finished:
        raise CheckpointError(f"{output_dir} has no finished checkpoint. Train without resume_from_checkpoint.")
    return finished[max(finished)]


def _saved_step(folder: str) -> int:
    try:
        return json.loads(Path(folder, _TRAINER_STATE).read_bytes())["global_step"]
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"Training cannot resume from {folder}, since its {_TRAINER_STATE} cannot be read: {error}. Name a "
            "finished checkpoint-N folder, or give resume_from_checkpoint=True for the last one."
        ) from error
