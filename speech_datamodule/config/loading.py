"""The options for fetching batches, and for rows that cannot be read."""

import dataclasses
from typing import Literal

from speech_datamodule.config.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loader(Options):
    """Sets how batches are fetched, and which process takes which. None of these options changes the plan.

    Unlike the other settings, `data.loader` may be assigned after the DataModule is made. It may also change at a
    resume.

    Args:
        num_workers: The number of worker processes for each rank. 0 loads batches in the trainer's own process. None
            chooses the rank's share of the cores less one, at most 8, counting only those that SLURM or a container's
            CPU quota allows. For remote data it chooses at least 4. It never chooses more workers than the loader has
            batches.
        prefetch_factor: The number of batches that each worker loads in advance, as in torch.
        persistent_workers: Keeps the workers alive between epochs, as in torch. Forked evaluation workers never
            persist.
        pin_memory: Puts batches in pinned memory, for a faster copy to the GPU. None is true when feeding a GPU.
        multiprocessing_context: How workers are started: `fork`, `spawn` or `forkserver`. None is Python's default,
            but `spawn` in place of `fork` once `gcsfs` is in use, since it can hang in a forked process.
        rank: Which of `world_size` shares of the batches this process takes, counted from 0. Processes that hold parts
            of one model give the same number. None follows the training loop, or else the default process group. See
            docs/loops.md.
        world_size: The number of shares, which is the number of replicas of the model. Give it with `rank`.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", loader=Loader(num_workers=4))
    """

    key = "data.loader"

    num_workers: int | None = None
    prefetch_factor: int = 2
    persistent_workers: bool = True
    pin_memory: bool | None = None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None
    rank: int | None = None
    world_size: int | None = None

    def check(self) -> None:
        self.require_not_negative("num_workers")
        self.require_positive("prefetch_factor", "world_size")
        if self.world_size is None:
            self.require_unset("it needs data.loader.world_size too", "rank")
        else:
            self.require("rank", self.rank in range(self.world_size), f"a number from 0 to {self.world_size - 1}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BadRows(Options):
    """Sets how often a failed read is retried, and how many bad rows `on_error="skip"` may skip.

    With `skip`, a run stops once it exceeds both `max_share` and `always_allowed`. The counts cover all ranks together.

    Args:
        max_share: The largest share of a whole training epoch or evaluation set that may be skipped, from 0 to 1. An
            epoch's count is kept across resumes.
        always_allowed: The number of different bad rows that the training data, or an evaluation set, may have whatever
            their share.
        retries: The number of further tries after a transient read error or a failed remote request, from 0 to 6. The
            first waits about 0.05 s, and each later one four times as long. Throttling is not counted here: see
            `data.remote.max_wait_seconds`.

    Example:
        bad_rows = BadRows(max_share=0.01, always_allowed=0)
        data = SpeechToTextDataModule(root="corpus", train="train_en", on_error="skip", bad_rows=bad_rows)
    """

    key = "data.bad_rows"

    max_share: float = 0.05
    always_allowed: int = 20
    retries: int = 3

    def check(self) -> None:
        self.require_share("max_share")
        self.require_not_negative("always_allowed")
        self.require("retries", 0 <= self.retries <= 6, "a number from 0 to 6")
