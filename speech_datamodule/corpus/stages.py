"""What a pipeline has made so far: the results of its stages, its assets, and what it has to tell the user."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from speech_datamodule.util.reporting import log

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])

# Raised when a correction changes what a model is given. A model keeps the version that its training began with.
# 2: waveforms are normalised as in transformers, only Kaldi's fbank is taken from feats.scp in place of wav.scp, and
# Opus is decoded straight to a lower rate.
INPUT_VERSION = 2


class Stages:
    """Results that follow from the settings and the assets. They are dropped if a checkpoint brings other assets.

    Each is made when it is first needed, on any rank, so the order of a training loop's calls does not matter.
    """

    def __init__(self) -> None:
        self.results: dict[tuple[Any, ...], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # ddp_spawn pickles this. Results are quicker to rebuild from the cache than to send.
        return {"results": {}}

    def once(self, key: tuple[Any, ...], make: Callable[[], Value]) -> Value:
        if key not in self.results:
            self.results[key] = make()
        return self.results[key]

    def has_run(self, method: Callable[..., Any]) -> bool:
        return any(key[0] == method.__qualname__ for key in self.results)

    def forget(self, *methods: Callable[..., Any]) -> None:
        names = [method.__qualname__ for method in methods]
        self.results = {key: result for key, result in self.results.items() if key[0] not in names}


def stage(method: Method) -> Method:
    """Keeps the result of a method in its object's `stages`. A table or a corpus among the arguments is its `key`."""

    @functools.wraps(method)
    def cached(self: Any, *arguments: Any) -> Any:
        key = (method.__qualname__, *(getattr(argument, "key", argument) for argument in arguments))
        if key not in self.stages.results:
            result = method(self, *arguments)
            self.stages.results[key] = result
        return self.stages.results[key]

    return cast(Method, cached)


class Notices:
    """Messages for the user, and refusals that wait until a loader is made, since a checkpoint may come first."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        # Whether this process speaks for the job. A training loop decides that.
        self.is_speaker: Callable[[], bool] = _always

    def silence(self) -> None:
        self.is_speaker = _never

    def tell(self, message: str | None, *, is_warning: bool = True) -> None:
        """Logs a message once."""
        if message and self.is_speaker():
            self._log(message, is_warning)

    @stage
    def refusals(self, evaluation_set: str | None) -> list[str]:
        """Why no new run may use the evaluation set of that key. None stands for the training data."""
        return []

    @stage
    def _log(self, message: str, is_warning: bool) -> None:
        if is_warning:
            log.warning("%s", message)
        else:
            log.info("%s", message)


class Assets:
    """What a model depends on, and a checkpoint holds: the tokenizer, statistics and label maps, as plain values."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self.values: dict[str, Any] = {}
        self.are_restored = False
        self.input_version = INPUT_VERSION
        # The fingerprint of the training that restored assets come from.
        self.restored_training: dict[str, Any] | None = None

    def get(self, name: str, make: Callable[[], Value]) -> Value:
        if name not in self.values:
            self.values[name] = make()
        return self.values[name]

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes a checkpoint's assets, and its version of the inputs, in place of our own."""
        saved = state["assets"]
        version = state["input_version"]
        replaced = [name for name, asset in saved.items() if self.values.get(name, asset) != asset]
        if replaced:
            self._notices.tell(
                f"Using the checkpoint's {' and '.join(replaced)} in place of what the data and settings give. If the "
                "model takes its sizes from the DataModule, call its use_checkpoint before the model is made."
            )
        if version != self.input_version or any(self.values.get(name) != asset for name, asset in saved.items()):
            self._notices.stages.results.clear()
        self.values |= saved
        self.input_version = version
        self.restored_training = state["fingerprint"]
        self.are_restored = True


def _always() -> bool:
    return True


def _never() -> bool:
    return False
