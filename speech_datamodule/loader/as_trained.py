"""Checks that a checkpoint's model is given what it was trained on, and that no argument is ignored for that."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.settings import Mark
from speech_datamodule.corpus.leaks import Period
from speech_datamodule.loader.record import Record
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.state.checkpoint import describe, rebuild
from speech_datamodule.state.fingerprint import setting_differences
from speech_datamodule.state.history import period_of
from speech_datamodule.state.served import unpack_counts
from speech_datamodule.storage.credentials import texts_in
from speech_datamodule.table.table import Corpus
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.util.errors import CheckpointError, DataError
from speech_datamodule.util.urls import is_url


class AsTrained:
    """Holds evaluation to a checkpoint's training, until the model is trained further."""

    def __init__(self, pipeline: Pipeline, record: Record) -> None:
        self._pipeline = pipeline
        self._config = pipeline.config
        self._record = record
        # The names of the arguments that were given to from_checkpoint.
        self._chosen: list[str] = []
        self._differences: list[str] = []
        self._is_resumed = False

    def adopt(self, state: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """Takes the assets for from_checkpoint. Other inputs are refused only at evaluation, since a fit may follow."""
        self._chosen = list(overrides)
        if self._pipeline.is_speech:
            self._pipeline.speech.left_out.is_inherited = "filter" not in overrides
        replaced = self._replaced_assets(state)
        for name, value in overrides.items():
            # The settings do not show which tokenizer an object is.
            is_tokenizer = hasattr(value, "decode") and self._assets().get(name) in state["assets"]
            if name in replaced or is_tokenizer:
                self._require_same_asset(name, state)
        self._pipeline.assets.restore(state)
        self._follow(state)

    def load(self, state: Mapping[str, Any]) -> None:
        """Checks a DataModule that was given a checkpoint to evaluate."""
        self._follow(state)
        self.require_same_inputs()
        for name in self._replaced_assets(state):
            if name not in self._chosen:
                self._pipeline.notices.tell(f"data.{name} is not used, since the model needs the checkpoint's own.")

    def resume(self, state: Mapping[str, Any]) -> None:
        """What the run trained on before stays trained on, even if it is left out from now on."""
        self._is_resumed = True
        self._follow_periods(state)

    def forget(self) -> None:
        self._differences = []
        if self._pipeline.is_speech and not self._is_resumed:
            self._pipeline.speech.left_out.leaks.follow([])

    def require_same_inputs(self) -> None:
        if self._differences:
            raise CheckpointError(
                f"The model would get other inputs than it was trained on: {'; '.join(self._differences)}. Use the "
                "checkpoint's settings, which from_checkpoint does unless you replace them."
            )

    def _follow(self, state: Mapping[str, Any]) -> None:
        trained = state["fingerprint"]
        if trained is None:
            self.forget()
            return
        before = self._of_inputs(trained["settings"])
        self._differences = setting_differences(before, self._of_inputs(self._record.compared_settings()))
        if not self._differences:
            self._differences = self._differences_inside(trained["components"])
        self._follow_periods(state)

    def _follow_periods(self, state: Mapping[str, Any]) -> None:
        if not self._pipeline.is_speech:
            return
        periods = []
        for period in [*state["history"]["past_periods"], period_of(state)]:
            if period["fingerprint"]:
                left_out = functools.partial(_left_out_of, period["fingerprint"]["data"], period["excluded"])
                periods.append(Period(left_out, self._other_sources(period["settings"])))
        self._pipeline.speech.left_out.leaks.follow(periods)

    def _other_sources(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        saved = {name: settings[name] for name in self._config.names(Mark.SOURCE) if name in settings}
        # No request goes to a server that only a checkpoint names.
        if any(map(is_url, texts_in(saved))):
            return None
        if all(describe(self._config.values()[name]) == value for name, value in saved.items()):
            return None
        try:
            return {name: rebuild(value, name) for name, value in saved.items()}
        except CheckpointError:
            # It trained on a table in memory.
            return None

    def _of_inputs(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        requests = [name for name in self._config.names(Mark.REQUEST) if name not in self._chosen]
        found = {name: settings[name] for name in (*self._config.names(Mark.SIGNAL), *requests) if name in settings}
        for name, declared in self._config.settings.items():
            for key in declared.signal_keys:
                found[f"{name}.{key}"] = (settings.get(name) or {}).get(key) or None
        return found

    def _differences_inside(self, before: Mapping[str, Any]) -> list[str]:
        """Compares the settings inside a user's own extractor or transform."""
        now = self._record.components_at_first
        keys = [key for key in now if key in before and key.startswith(("data.features", "data.transforms"))]
        return setting_differences(
            {key.removeprefix("data."): before[key] for key in keys},
            {key.removeprefix("data."): now[key] for key in keys},
        )

    def _assets(self) -> dict[str, str]:
        """Returns the asset that each argument would be made into."""
        return {name: declared.asset for name, declared in self._config.settings.items() if declared.asset}

    def _replaced_assets(self, state: Mapping[str, Any]) -> list[str]:
        """Returns the arguments that ask for another tokenizer, statistics or label map than the checkpoint's did."""
        settings = self._config.values()
        names = [name for name, asset in self._assets().items() if asset in state["assets"]]
        return [
            name for name in names if _asks_for_another(name, describe(settings[name]), state["settings"].get(name))
        ]

    def _require_same_asset(self, name: str, state: Mapping[str, Any]) -> None:
        """Makes the asset that the argument asks for, since a file that has only moved gives the same one."""
        asset, assets = self._assets()[name], self._pipeline.assets.values
        assets.update(state["assets"])
        del assets[asset]
        cause = ""
        try:
            self._pipeline.make_assets()
        except DataError as error:
            cause = f" It could not be compared with the checkpoint's: {error}"
        if assets.get(asset) != state["assets"][asset]:
            raise CheckpointError(
                f"from_checkpoint was given `{name}`, but the model works only with the {asset.replace('_', ' ')} that "
                f"its checkpoint holds. Leave that argument out.{cause}"
            )


def _asks_for_another(name: str, now: Any, saved: Any) -> bool:
    if name == "normalize":
        now, saved = (one.get("stats") if isinstance(one, dict) else None for one in (now, saved))
    if not isinstance(now, dict) or not isinstance(saved, dict):
        return isinstance(now, str) and now != saved
    usual = describe(TokenizerOptions())
    # A function must be given again, and is compared by what it does. These two are not part of the tokenizer.
    apart = ("sampling", "max_positions")
    options = {key: value for key, value in now.items() if key not in apart and not isinstance(value, dict)}
    return any(value not in (usual.get(key), saved.get(key)) for key, value in options.items())


def _left_out_of(trained: Sequence[Mapping[str, Any]], excluded: list[str] | None, corpus: Corpus) -> np.ndarray | None:
    """Returns the mask of the rows that a checkpoint's run left out, or None if it had another training corpus."""
    if [one["columns"].get("id") for one in trained] != [one.content_digests().get("id") for one in corpus.tables]:
        return None
    if excluded is None:
        return np.zeros(len(corpus), dtype=bool)
    return unpack_counts(excluded, len(corpus)) > 0
