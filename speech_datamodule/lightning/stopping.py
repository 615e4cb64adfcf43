"""Stops prediction on all ranks when one gets SIGTERM or fails, once each has saved its finished batches.

Lightning itself goes on predicting after SIGTERM, and kills the other ranks soon after one has failed.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.util.errors import DataError
from speech_datamodule.workers.ranks import job_store

_SECONDS_BETWEEN_LOOKS = 0.25
# Schedulers usually kill after 30 s.
_MOST_SECONDS_WAITED = 20
_SIGNALLED, _FAILED, _ERROR, _SAVED, _STOPPED = "signalled", "failed", "error", "saved", "stopped"


class Stopping:
    """The ranks signal each other through the process group's store, since they are not at the same step."""

    def __init__(self, name: str, world_size: int, save: Callable[[], None]) -> None:
        self._name = name
        self._world_size = world_size
        self._save = save
        self._store = job_store() if world_size > 1 else None
        self._cause = ""
        self._has_said_saved = False
        self._is_over = threading.Event()
        self._is_in_main_thread = threading.current_thread() is threading.main_thread()
        # Lightning puts the program's own handler back when predict ends.
        self._earlier_handler = signal.signal(signal.SIGTERM, self._note) if self._is_in_main_thread else None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        if self._store:
            self._watcher.start()

    @staticmethod
    def is_on() -> bool:
        return isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Stopping)

    @property
    def is_signalled(self) -> bool:
        return self._cause == _SIGNALLED

    def raise_if_asked(self) -> None:
        if self._cause == _SIGNALLED:
            raise SIGTERMException(128 + signal.SIGTERM)
        if self._cause:
            raise DataError(f"Prediction has stopped, since another rank {self._failure_elsewhere()}")

    def save(self) -> None:
        with self._undisturbed():
            self._save()

    def wait_for_others(self) -> None:
        """For a rank that has done all its batches. In a collective call, it could not be told to stop."""
        self.save()
        self._say_saved()
        pause = 0.001
        while self._store and self._count(_SAVED) < self._world_size and not self._cause:
            time.sleep(pause)
            pause = min(2 * pause, _SECONDS_BETWEEN_LOOKS)
        self._stop_watching()
        if self._store:
            self._cause = self._cause or self._cause_elsewhere()
        self.raise_if_asked()

    def after_exception(self, error: BaseException) -> None:
        try:
            self.save()
        finally:
            self._stop_watching()
            # The rank that holds the store may be gone.
            with contextlib.suppress(RuntimeError):
                self._stop_the_others(error)

    def close(self) -> None:
        self._stop_watching()
        if self._earlier_handler is not None and self.is_on():
            signal.signal(signal.SIGTERM, self._earlier_handler)

    def _failure_elsewhere(self) -> str:
        """A launcher may show only the error of the rank that ends first."""
        with contextlib.suppress(RuntimeError):
            if self._store and self._count(_FAILED):
                return f"failed with {self._store.get(self._key(_ERROR)).decode()}"
        return "has gone."

    def _stop_the_others(self, error: BaseException) -> None:
        if not self._store:
            return
        if not self._cause:
            self._store.set(self._key(_ERROR), f"{type(error).__name__}: {error}".encode(errors="replace").decode())
            self._count(_FAILED, 1)
        elif self.is_signalled:
            self._count(_SIGNALLED, 1)
        self._say_saved()
        # A rank that had saved all its batches must still learn why, before the store goes with the first rank.
        self._count(_STOPPED, 1)
        deadline = time.monotonic() + _MOST_SECONDS_WAITED
        while self._count(_STOPPED) < self._world_size and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS / 5)

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Saves at once, since the batch that is under way may outlast the time that is left."""
        self._cause = self._cause or _SIGNALLED
        self.save()

    def _watch(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                cause = self._cause_elsewhere()
            except RuntimeError:
                cause = _FAILED
            if cause:
                self._cause = self._cause or cause
                if self._is_in_main_thread:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                return

    def _stop_watching(self) -> None:
        self._is_over.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _cause_elsewhere(self) -> str:
        return next((cause for cause in (_FAILED, _SIGNALLED) if self._count(cause)), "")

    def _say_saved(self) -> None:
        if self._store and not self._has_said_saved:
            self._has_said_saved = True
            self._count(_SAVED, 1)

    def _count(self, key: str, more: int = 0) -> int:
        assert self._store
        return self._store.add(self._key(key), more)

    def _key(self, name: str) -> str:
        return f"predictions {self._name}/{name}"

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Holds back the signals whose handlers raise or save. torch raises on SIGCHLD if a worker has died."""
        held: list[int] = []
        handlers: dict[int, Any] = {}
        number: int
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD) if self._is_in_main_thread else ():
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda received, _: held.append(received))
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        for number in dict.fromkeys(held):
            handlers[number](number, None)
