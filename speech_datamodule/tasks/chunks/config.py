"""The settings of `KaldiChunkDataModule`, and its pipeline."""

import os
from pathlib import Path
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Mark, Setting, fixed, setting
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.waveform_augment import OnWaveform
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.chunks import Chunks
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.chunks.task import Chunking, label_numbers
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import without_secrets

_CHUNKS_PER_BATCH = 128


def _batching(given: Any) -> Batching:
    return Batching.of(given).capped_by_rows(_CHUNKS_PER_BATCH)


class ChunksConfig(FrontEndConfig, PipelineConfig):
    kind = "KaldiChunkDataModule"

    chunks: Setting[Chunks | Group, Chunks] = setting(
        "How chunks are drawn: a `Chunks`, or a mapping of its options.",
        default=None,
        convert=Chunks.of,
        signal_keys=("channels_first",),
    )
    labels: Setting[PathLike | None, str | None] = setting(
        "A label file, which is looked for beside each scp file and then under the root. None is the first of "
        "`utt2spk`, `spk2utt`, `label2utt` and `utt2lang` that exists. Other manifests use their `label` column, or "
        "else their speakers.",
        default=None,
        marks=Mark.ASSET_SOURCE,
    )
    batching: Setting[Batching | Group, Batching] = setting(
        "As for the other DataModules, but `max_rows` counts chunks. Unless you set them, it is 128 and there is no "
        "cap in seconds.",
        default=None,
        convert=_batching,
    )
    mixing: Setting[Mixing | Group, Mixing] = fixed(default=Mixing())

    def resolve(self) -> None:
        super().resolve()
        # No chunk is dropped for the cap.
        self.has_default_cap = False
        batching = self.batching
        batching.require("max_rows", bool(batching.max_rows or batching.max_seconds), "a number of chunks")
        batching.require("order", batching.order != "sorted", "bucketed; chunks are always shuffled")
        batching.require_unset("chunks are drawn at random lengths", "quadratic_seconds")
        batching.require_no_tokens("chunks have no text")
        for name in ("balance_ranks", "costliest_first"):
            batching.require(name, not getattr(batching, name), "false; chunks are drawn at random lengths")
        if any(isinstance(step, OnWaveform) and step.stretch != (1, 1) for step in self.augment):
            raise SettingsError("An OnWaveform with a stretch would change a chunk's length. Remove it, or use speed.")
        self.filter.require_unset("chunks have no text", "max_tokens", "ctc_subsampling")

    def make_pipeline(self) -> Pipeline:
        return Pipeline(self, LabelledReader(self), Chunking(self.chunks))

    def make_assets(self, pipeline: Pipeline) -> None:
        label_numbers(pipeline.first_split())

    def costliest(self) -> dict[str, dict[str, Any]]:
        return {"chunks": {"min_frames": self.chunks.max_frames, "min_per_item": self.chunks.max_per_item}}

    def reads_only_mono_audio(self, table: Table) -> bool:
        return True


class LabelledReader(SpeechReader):
    """Reads Kaldi folders whose labels are in a file of the user's choice."""

    def __init__(self, config: ChunksConfig) -> None:
        super().__init__(config, config.features)
        self._labels = config.labels

    def label_file(self, folder: Path | str) -> Path | None:
        """Returns where the label file would be. It need not exist, since a pack holds its own labels."""
        return self.paths.file_beside(folder, self._labels) if self._labels else None

    def tables_of(self, key: str) -> list[Table]:
        table = self.table(key)
        used, wanted = table.facts.label_file, os.path.basename(without_secrets(self._labels or ""))
        has_own_column = used is None and "label" in table.facts.headers.values()
        if wanted and used != wanted and not has_own_column:
            raise SettingsError(
                f"data.labels is {wanted}, but {table.manifest} is not a Kaldi folder, and its labels are "
                f"{f'those of {used}' if used else 'its speakers'}. Pack it again with data.labels set, or name "
                "a column in data.manifest.columns.label."
            )
        return [table]
