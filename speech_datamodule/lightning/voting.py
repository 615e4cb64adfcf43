"""Lets the ranks decide something before each step, without waiting for the device."""

import contextlib
import uuid

from lightning.pytorch import Trainer

from speech_datamodule.util.errors import DataError
from speech_datamodule.workers.ranks import job_store

_YES, _NO = "yes", "no"


class Voting:
    """The ranks meet in the process group's store. A collective call's result would queue behind the model's kernels.

    Every rank must make one at the same point.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._strategy = trainer.strategy
        self._world_size = trainer.world_size
        self._name = trainer.strategy.broadcast(uuid.uuid4().hex)
        self._round = 0

    def on_any_rank(self, holds: bool) -> bool:
        """Waits until every rank has called it."""
        store = job_store() if self._world_size > 1 else None
        if store is None:
            return self._strategy.reduce_boolean_decision(holds, all=False)
        number = self._round
        self._round += 1
        # One sum counts both the ranks that have come and those for which it holds.
        base = self._world_size + 1
        in_favour, arrived = divmod(store.add(self._key("votes", number), 1 + base * holds), base)
        if arrived == self._world_size:
            store.set(self._key("result", number), _YES if in_favour else _NO)
            # Every rank has read the previous result by now.
            store.delete_key(self._key("votes", number - 1))
            store.delete_key(self._key("result", number - 1))
            return in_favour > 0
        result = store.get(self._key("result", number)).decode()
        if result not in (_YES, _NO):
            raise DataError(f"Training has stopped, since another rank failed with {result}")
        return result == _YES

    def leave(self, error: BaseException) -> None:
        """Tells the other ranks not to wait for this one in the next round."""
        store = job_store() if self._world_size > 1 else None
        if store is not None:
            cause = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            # The rank that holds the store may be gone.
            with contextlib.suppress(RuntimeError):
                store.set(self._key("result", self._round), cause)

    def _key(self, name: str, number: int) -> str:
        return f"voting {self._name}/{name} {number}"
