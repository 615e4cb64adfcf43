"""The settings that every DataModule has, whatever its task."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from speech_datamodule.options import Options
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.sampling.filtering import Filter
from speech_datamodule.settings import Settings

OnError = Literal["raise", "skip"]
OnChange = Literal["raise", "new_epoch", "continue"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loader(Options):
    """How batches are fetched. None of this changes what is in them."""

    key = "data.loader"

    num_workers: int | None = None
    prefetch_factor: int = 2
    persistent_workers: bool = True
    pin_memory: bool | None = None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None

    def check(self) -> None:
        self.require_not_negative("num_workers")
        self.require_positive("prefetch_factor")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BadRows(Options):
    """A run stops once a set has over `always_allowed` bad rows, and over `max_share` of an epoch has been skipped."""

    key = "data.bad_rows"

    max_share: float = 0.05
    always_allowed: int = 20
    retries: int = 3

    def check(self) -> None:
        self.require_share("max_share")
        self.require_not_negative("always_allowed")
        self.require("retries", 0 <= self.retries <= 6, "a number from 0 to 6")


class RunSettings:
    def __init__(self, settings: Settings) -> None:
        self.seed: int = settings.check("seed", int)
        self.batching = settings.convert("batching", Batching.of)
        self.filter = settings.convert("filter", Filter.of)
        self.loader = settings.convert("loader", Loader.of)
        self.bad_rows = settings.convert("bad_rows", BadRows.of)
        self.extras: Sequence[str] = settings.check("extras", Sequence[str])
        self.on_error: OnError = settings.check("on_error", OnError)
        self.on_change: OnChange = settings.check("on_change", OnChange)
        self.handle_signals: bool = settings.check("handle_signals", bool)
        self.seed_model: bool = settings.check("seed_model", bool)
