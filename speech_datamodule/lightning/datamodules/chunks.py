"""The DataModule for speaker and language identification."""

from collections.abc import Mapping, Sequence
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Manifest, Splits
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.features.components import extractor_from
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.features.waveform_augment import OnWaveform
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.chunks import Chunks
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.storage.remote import Remote
from speech_datamodule.tasks.chunks.reader import LabelledReader
from speech_datamodule.tasks.chunks.task import Chunking
from speech_datamodule.util.errors import SettingsError

_CHUNKS_PER_BATCH = 128


@describes_shared_arguments
class KaldiChunkDataModule(FrontEndDataModule):
    """Serves `ChunkBatch`: labelled chunks of utterances, for speaker and language identification.

    It reads Kaldi's folders and every other speech manifest. See docs/audio.md.

    Members: `feature_size`, `num_classes`, `labels`, `inputs_from`.

    Args:
        chunks: How chunks are drawn: a `Chunks`, or a mapping of its options.
        labels: A label file, which is looked for beside each scp file and then under the root. None is the first of
            `utt2spk`, `spk2utt`, `label2utt` and `utt2lang` that exists. Other manifests use their `label` column, or
            else their speakers.
        batching: As for the other DataModules, but `max_rows` counts chunks. Unless you set them, it is 128 and there
            is no cap in seconds.

    Example:
        data = KaldiChunkDataModule(root="corpus", train="kaldi/train", chunks=Chunks(min_frames=80, max_frames=120))
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.labels, data.num_classes)
    """

    _kind = "KaldiChunkDataModule"

    @suggests_arguments
    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        chunks: Chunks | Group = None,
        labels: PathLike | None = None,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        features: Any = None,
        normalize: Normalize | Group | str = None,
        transforms: Any = None,
        split_transforms: Group = None,
        augment: Any = None,
        features_on_device: bool = False,
        manifest: Manifest | Group = None,
        n_frames_unit: FramesUnit = "auto",
        audio_root: PathLike | None = None,
        allow_commands: bool = False,
        remote: Remote | Group = None,
        seed: int = 0,
        seed_model: bool = False,
        extras: Sequence[str] = (),
        on_error: OnError = "raise",
        bad_rows: BadRows | Group = None,
        on_change: OnChange = "raise",
        on_leak: OnLeak = "raise",
        handle_signals: bool = True,
        loader: Loader | Group = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._configure(_make_engine, locals())

    @property
    def labels(self) -> Mapping[str, int]:
        """The number that stands for each label in `batch.labels`."""
        return Chunking.labels(self._engine)

    @property
    def num_classes(self) -> int:
        """The number of outputs that a classifier needs."""
        return count_classes(self.labels)


def _make_engine(settings: Settings) -> Engine:
    batching = settings.convert("batching", lambda given: Batching.of(given).capped_by_rows(_CHUNKS_PER_BATCH))
    reader = LabelledReader(settings, settings.convert("features", extractor_from))
    front_end = FrontEnd(settings, reader)
    batching.require("max_rows", bool(batching.max_rows or batching.max_seconds), "a number of chunks")
    batching.require("order", batching.order != "sorted", "bucketed; chunks are always shuffled")
    batching.require_unset("chunks are drawn at random lengths", "quadratic_seconds")
    batching.require_no_tokens("chunks have no text")
    for name in ("balance_ranks", "costliest_first"):
        batching.require(name, not getattr(batching, name), "false; chunks are drawn at random lengths")
    if any(isinstance(step, OnWaveform) and step.stretch != (1, 1) for step in front_end.augment):
        raise SettingsError("An OnWaveform with a stretch would change a chunk's length. Remove it, or use speed.")
    reader.run.filter.require_unset("chunks have no text", "max_tokens", "ctc_subsampling")
    chunks = settings.convert("chunks", Chunks.of)
    return Engine(settings, reader, Chunking(chunks), front_end, asset_sources=("labels",))
