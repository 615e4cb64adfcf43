"""What a checkpoint records of an engine, and how it differs from the engine that is to resume it."""

from typing import Any

import numpy as np

from speech_datamodule.features.normalize import FAIRSEQ_EPSILON
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.training import PLAN_VERSION
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.fingerprint import (
    differences,
    of_evaluation,
    of_training,
    table_fingerprint,
    upgraded,
)
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.state.served import pack_counts
from speech_datamodule.table.table import Corpus, Table

# These settings change where and how the work is done, but not its result. allow_commands is here because a checkpoint
# must never turn it on.
_UNSAVED = ("cache_dir", "loader", "on_change", "handle_signals", "allow_commands", "remote", "features_on_device")
# These are saved, but may change at a resume. The data that they point to is compared instead.
_FREE_TO_CHANGE = (
    *("root", "train", "val", "test", "predict", "audio_root", "n_frames_unit", "manifest"),
    *("extras", "on_error", "bad_rows", "seed_model", "windows", "on_leak"),
)
# These can hold a user's own object. A tokenizer is compared by its behaviour instead.
_COMPONENTS = ("task", "features", "transforms", "split_transforms", "augment", "tokens")


class Record:
    """Any setting that is not listed above is saved and compared, so a new one is safe by default."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store
        # Read now, before any component is called, so that their counters and caches are as they will be at a resume.
        self.components_at_first = self._components()

    def saved_settings(self) -> dict[str, Any]:
        return describe({name: value for name, value in self._engine.settings.items() if name not in _UNSAVED})

    def to_state(self) -> dict[str, Any]:
        fingerprint = excluded = None
        if self._store.has_made("training"):
            self._engine.make_assets()
            fingerprint, at_first, now = self.fingerprint("train"), self.components_at_first, self._components()
            # A value that has changed inside a user's component since we were given it, such as a counter, is not a
            # setting.
            moved = {key for key, value in at_first.items() if now.get(key) != value}
            kept = {key: value for key, value in fingerprint["components"].items() if key not in moved}
            fingerprint = fingerprint | {"components": kept}
            excluded = self._excluded()
        settings, assets = self.saved_settings(), dict(self._store.assets)
        state = {"settings": settings, "assets": assets, "fingerprint": fingerprint, "excluded": excluded}
        # The saved settings spell out every default, so they do not show whether the user chose the cap.
        return state | {"has_default_cap": self._engine.run.has_default_cap, "input_version": self._store.input_version}

    def fingerprint(self, role: str) -> dict[str, Any]:
        """Returns a summary of everything that this role's batches are made from."""
        return self._store.once(("fingerprint", role), lambda: self._fingerprint(role))

    def changes_since(self, saved: dict[str, Any] | None) -> str:
        """Describes what has changed since the saved fingerprint, or returns "" if nothing has.

        A run that has not changed keeps the version of the plan that it began with.
        """
        if saved is None:
            return ""
        saved = upgraded(saved, self._engine.training())
        now = self.fingerprint("train")
        # Another version of the plan can explain these, and nothing else.
        sizes = {name: now["plan"][name] for name in ("kept", "draws", "batches")}
        if (
            not differences(saved | {"plan": saved["plan"] | sizes}, now)
            and saved["plan"]["version"] != now["plan"]["version"]
        ):
            self._use_plan_version(saved["plan"]["version"])
        if changes := "; ".join(differences(saved, self.fingerprint("train"))):
            self._use_plan_version(PLAN_VERSION)
        self._engine.resumes_unchanged = not changes
        return changes

    def _excluded(self) -> list[str] | None:
        """Returns which rows are excluded. `replay` needs this, since the file that lists them may be edited."""

        def pack() -> list[str] | None:
            reader = self._engine.reader
            excluded = reader.excluded(reader.training_corpus())
            return None if excluded is None else pack_counts(excluded.astype(np.int8))

        return self._store.once("exclusions", pack)

    def compared_settings(self) -> dict[str, Any]:
        left_out = (*_UNSAVED, *_FREE_TO_CHANGE, *self._engine.asset_sources)
        kept = {name: value for name, value in self._engine.settings.items() if name not in left_out}
        described = describe(kept, with_files=False)
        # Before there was such an option, every run had the value that from_fairseq now states.
        is_earlier = self._engine.front_end is not None and self._store.input_version == 1
        if is_earlier and described["normalize"].get("epsilon") == FAIRSEQ_EPSILON:
            described["normalize"]["epsilon"] = None
        return described

    def _components(self) -> dict[str, Any]:
        settings = self._engine.settings
        found = (own_settings(settings[name], f"data.{name}") for name in _COMPONENTS if name in settings)
        return {key: value for values in found for key, value in values.items()}

    def _table_fingerprint(self, table: Table) -> dict[str, Any]:
        read = self._engine.columns_read(table)
        fingerprint = table_fingerprint(table, self._engine.reader.column_digests(table, read))
        # A task with text serves no labels, and the first release did not read NeMo's.
        if self._engine.task.needs_text and "label" not in map(table.column_for, read):
            fingerprint["columns"].pop("label", None)
        return fingerprint

    def _fingerprint(self, role: str) -> dict[str, Any]:
        engine, reader = self._engine, self._engine.reader
        sets = reader.served_sets(role)
        tables = [table for corpus in sets for table in corpus.tables]
        data = list(map(self._table_fingerprint, tables))
        if role != "train":
            plan = of_evaluation(map(engine.evaluation, sets)) | reader.plan_facts(Corpus(tables))
            return {"settings": describe({"batching": engine.run.batching}), "data": data, "plan": plan}
        # Done now, since it needs the same digests, and saving a checkpoint must not depend on the cache.
        engine.served_rows()
        sounds = engine.front_end.other_sounds() if engine.front_end else {}
        return {
            "settings": self.compared_settings(),
            "data": data,
            "plan": of_training(engine.training()) | reader.plan_facts(Corpus(tables)),
            "components": self.components_at_first | engine.task.unsaved_settings(engine.first_split()),
            "sounds": {key: [table_fingerprint(table, {}) for table in found] for key, found in sounds.items()},
        }

    def _use_plan_version(self, version: int) -> None:
        if version != self._engine.plan_version:
            self._engine.plan_version = version
            self._store.forget("training", "schedule", "builder", ("fingerprint", "train"))
