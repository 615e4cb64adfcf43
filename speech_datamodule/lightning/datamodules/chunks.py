"""The DataModule for speaker and language identification."""

from collections.abc import Mapping
from typing import Any

from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.tasks.chunks.config import ChunksConfig
from speech_datamodule.tasks.chunks.task import label_numbers


class KaldiChunkDataModule(FrontEndDataModule):
    """Serves `ChunkBatch`: labelled chunks of utterances, for speaker and language identification.

    It reads Kaldi's folders and every other speech manifest. See docs/audio.md.

    Members: `feature_size`, `num_classes`, `labels`, `inputs_from`.

    Example:
        data = KaldiChunkDataModule(root="corpus", train="kaldi/train", chunks=Chunks(min_frames=80, max_frames=120))
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.labels, data.num_classes)
    """

    @takes(ChunksConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(ChunksConfig(**named))

    @property
    def labels(self) -> Mapping[str, int]:
        """The number that stands for each label in `batch.labels`."""
        return label_numbers(self._pipeline.first_split())

    @property
    def num_classes(self) -> int:
        """The number of outputs that a classifier needs."""
        return count_classes(self.labels)
