"""Holds what a DataModule has made so far: its assets, and the values derived from them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from speech_datamodule.config.options import absolute, local_path
from speech_datamodule.config.settings import Settings
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.reporting import log
from speech_datamodule.util.shared_arrays import shared

Value = TypeVar("Value")

# Raised when a correction changes what a model is given. A model keeps the version that its training began with.
# 2: waveforms are normalised as in transformers, and only Kaldi's fbank is taken from feats.scp in place of wav.scp.
INPUT_VERSION = 2


def _first_rank() -> int:
    return 0


class Store:
    """Everything is made when it is first needed, on any rank, so the order of Lightning's calls does not matter.

    Assets are what a model depends on and a checkpoint holds: the tokenizer, statistics and label maps.
    """

    def __init__(self, settings: Settings) -> None:
        folder = settings["cache_dir"]
        self.cache = Cache(None if folder is None else absolute(local_path("data.cache_dir", folder)))
        self.assets: dict[str, Any] = {}
        self.are_assets_restored = False
        self.input_version = INPUT_VERSION
        # The fingerprint of the training that restored assets come from.
        self.restored_training: dict[str, Any] | None = None
        self.rank: Callable[[], int] = _first_rank
        self.is_fitting: Callable[[], bool] = bool
        self._derived: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # ddp_spawn pickles this. Derived values are quicker to rebuild from the cache than to send.
        return vars(self) | {"_derived": {}}

    def asset(self, name: str, make: Callable[[], Value]) -> Value:
        if name not in self.assets:
            self.assets[name] = make()
        return self.assets[name]

    def once(self, name: Any, make: Callable[[], Value]) -> Value:
        """Keeps a value derived from the settings and the assets. It is dropped if a checkpoint brings other assets."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]

    def share(self, array: np.ndarray) -> np.ndarray:
        """Shares a long-lived array with a value for each row, so that a node's ranks and workers hold it once."""
        return shared(self.cache, array)

    def has_made(self, name: Any) -> bool:
        return name in self._derived

    def forget(self, *names: Any) -> None:
        for name in names:
            self._derived.pop(name, None)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes a checkpoint's assets, and its version of the inputs, in place of our own."""
        assets = state["assets"]
        version = state.get("input_version", 1)
        if replaced := [name for name, asset in assets.items() if self.assets.get(name, asset) != asset]:
            self.tell(
                f"Using the checkpoint's {' and '.join(replaced)} in place of what the data and settings give. If the "
                "model takes its sizes from the DataModule, call its use_checkpoint before the model is made."
            )
        if version != self.input_version or any(self.assets.get(name) != asset for name, asset in assets.items()):
            self._derived.clear()
        self.assets |= assets
        self.input_version = version
        self.restored_training = state["fingerprint"]
        self.are_assets_restored = True

    def refusals(self) -> list[str]:
        """Why no run may start on the training data. They wait, since a checkpoint that was trained on it may come."""
        return self.once("refusals", list)

    def tell(self, message: str | None, *, is_warning: bool = True) -> None:
        """Logs a message once, on the first rank."""
        if message and self.rank() == 0:
            self.once(("told", message), lambda: (log.warning if is_warning else log.info)("%s", message))
