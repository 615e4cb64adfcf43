"""What a checkpoint records of a pipeline, and how it differs from the pipeline that is to resume it."""

from typing import Any

import numpy as np

from speech_datamodule.config.settings import Mark
from speech_datamodule.corpus.stages import stage
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.plan.training import OLDEST_PLAN_VERSION, PLAN_VERSION
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.fingerprint import differences, of_evaluation, of_training, table_fingerprint
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.state.served import pack_counts
from speech_datamodule.state.upgrade import as_compared_under, with_wide_lengths
from speech_datamodule.table.table import ARRAY_DIGEST, CLIP_DIGEST, Corpus, Table
from speech_datamodule.util.errors import CheckpointError
from speech_datamodule.util.memo import Memo

# The one change that needs no data.on_change, since the user cannot undo it.
REMOVED_PLAN = "the checkpoint has the first release's plan, which missed data.mixing.epoch_hours and is now corrected"


class Record:
    """A setting is saved and compared unless it is marked otherwise, so a new one is safe by default."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.stages = pipeline.stages
        self._pipeline = pipeline
        self._config = pipeline.config
        # Read now, before any component is called, so that their counters and caches are as they will be at a resume.
        self.components_at_first = self._components()

    def saved_settings(self) -> dict[str, Any]:
        return describe(self._config.values(without=Mark.UNSAVED))

    def to_state(self) -> dict[str, Any]:
        fingerprint = excluded = None
        if self._pipeline.has_planned:
            self._pipeline.make_assets()
            fingerprint, at_first, now = self.fingerprint("train"), self.components_at_first, self._components()
            # A value that has changed inside a user's component since we were given it, such as a counter, is not a
            # setting.
            moved = {key for key, value in at_first.items() if now.get(key) != value}
            kept = {key: value for key, value in fingerprint["components"].items() if key not in moved}
            fingerprint = fingerprint | {"components": kept}
            excluded = self._excluded()
        # Sorted, so that the state's text does not depend on which asset was made first.
        assets = dict(sorted(self._pipeline.assets.values.items()))
        state = {"settings": self.saved_settings(), "assets": assets, "fingerprint": fingerprint, "excluded": excluded}
        # The saved settings spell out every default, so they do not show whether the user chose the cap.
        return state | {
            "has_default_cap": self._config.has_default_cap,
            "input_version": self._pipeline.assets.input_version,
        }

    def changes_since(self, saved: dict[str, Any] | None) -> str:
        """Describes what has changed since the saved fingerprint, or returns "" if nothing has.

        A run that has not changed keeps the version of the plan that it began with.
        """
        if saved is None:
            return ""
        version = saved["plan"]["version"]
        if version > PLAN_VERSION:
            raise CheckpointError(
                "This checkpoint was made by a later release of speech_datamodule, whose batches this one cannot "
                "reproduce. Upgrade speech_datamodule."
            )
        saved = with_wide_lengths(saved, self._pipeline.training().lengths)
        now = self.fingerprint("train")
        saved = self._with_array_digests(saved, now)
        # Another version of the plan can explain these, and nothing else.
        sizes = {name: now["plan"][name] for name in ("kept", "draws", "batches")}
        is_removed = False
        if version != now["plan"]["version"] and not differences(saved | {"plan": saved["plan"] | sizes}, now):
            self._use_plan_version(max(version, OLDEST_PLAN_VERSION))
            is_removed = self._pipeline.training().version > version
        changes = REMOVED_PLAN if is_removed else "; ".join(differences(saved, self.fingerprint("train")))
        if changes:
            self._use_plan_version(PLAN_VERSION)
        self._pipeline.resumes_unchanged = is_removed or not changes
        return changes

    def _with_array_digests(self, saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
        """Arrays that were hashed as JSON are unchanged if they still give that JSON."""
        tables = [table for corpus in self._pipeline.reader.served_sets("train") for table in corpus.tables]
        if len(tables) != len(saved["data"]):
            return saved
        data = []
        for table, before, after in zip(tables, saved["data"], now["data"], strict=True):
            columns = dict(before["columns"])
            for key, digest in after["columns"].items():
                earlier = columns.get(key)
                if digest and earlier and digest.startswith(ARRAY_DIGEST) and not earlier.startswith(ARRAY_DIGEST):
                    column = table.column_for(key) or table.require_column(key.removeprefix("original "))
                    if earlier == table.digest_as_json(column, self._config.cache):
                        columns[key] = digest
                # Release 0.1.0 hashed places in its cache, which say nothing now.
                if digest and earlier and digest.startswith(CLIP_DIGEST) and not earlier.startswith(CLIP_DIGEST):
                    columns[key] = digest
            data.append(before | {"columns": columns})
        return saved | {"data": data}

    @stage
    def _excluded(self) -> list[str] | None:
        """Returns which rows are excluded. `replay` needs this, since the file that lists them may be edited."""
        reader = self._pipeline.reader
        excluded = reader.excluded(reader.training_corpus().uncut)
        return None if excluded is None else pack_counts(excluded.astype(np.int8))

    def compared_settings(self) -> dict[str, Any]:
        kept = self._config.values(without=Mark.UNSAVED | Mark.FREE | Mark.ASSET_SOURCE)
        return as_compared_under(self._pipeline.assets.input_version, describe(kept, with_files=False))

    def _components(self) -> dict[str, Any]:
        components = self._config.values(only=Mark.COMPONENT)
        found = (own_settings(component, f"data.{name}") for name, component in components.items())
        return {key: value for values in found for key, value in values.items()}

    def table_fingerprint(self, table: Table) -> dict[str, Any]:
        read = self._pipeline.columns_read(table.uncut)
        fingerprint = table_fingerprint(table, self._pipeline.reader.column_digests(table.uncut, read))
        # A task with text serves no labels, and the first release did not read NeMo's.
        if self._pipeline.task.needs_text and "label" not in map(table.column_for, read):
            fingerprint["columns"].pop("label", None)
        return fingerprint

    @stage
    def fingerprint(self, role: str) -> dict[str, Any]:
        """Returns a summary of everything that this role's batches are made from."""
        pipeline, reader = self._pipeline, self._pipeline.reader
        sets = reader.served_sets(role)
        tables = [table for corpus in sets for table in corpus.tables]
        data = list(map(self.table_fingerprint, tables))
        if role != "train":
            plan = of_evaluation(pipeline.evaluation(corpus, role) for corpus in sets)
            plan |= reader.plan_facts(Corpus(tables))
            settings = describe({"batching": pipeline.config.batching})
            return {"settings": settings, "data": data, "plan": plan, "components": {}, "sounds": {}}
        # Done now, since it needs the same digests, and saving a checkpoint must not depend on the cache.
        pipeline.served_rows()
        memo = Memo.for_rows(self._config.cache, len(reader.training_corpus()))
        sounds = pipeline.front_end.other_sounds() if pipeline.front_end else {}
        return {
            "settings": self.compared_settings(),
            "data": data,
            "plan": of_training(pipeline.training(), memo) | reader.plan_facts(Corpus(tables)),
            "components": self.components_at_first
            | (pipeline.tokenizers.unsaved_settings() if pipeline.tokenizers else {}),
            "sounds": {key: [table_fingerprint(table, {}) for table in found] for key, found in sounds.items()},
        }

    def _use_plan_version(self, version: int) -> None:
        if self._pipeline.use_plan_version(version):
            self.stages.forget(self.fingerprint)
