"""The DataModule for audio that needs no text."""

from collections.abc import Mapping
from typing import Any

from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.tasks.audio.config import AudioConfig


class AudioDataModule(FrontEndDataModule):
    """Serves `AudioBatch`, for self-supervised models, vocoders, codecs, enhancement, separation and classification.

    See docs/audio.md.

    Members: `feature_size`, `num_classes`, `labels`, `inputs_from`.

    Example:
        data = AudioDataModule(root="corpus", train="audio", crop=Crop(seconds=0.5), batching=Batching(max_rows=8))
        batch = next(iter(data.train_dataloader()))  # batch.inputs is (8, 8000)
    """

    @takes(AudioConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(AudioConfig(**named))

    @property
    def labels(self) -> Mapping[str, int]:
        """The number that stands for each label. It is empty if the training rows have none."""
        return self._pipeline.task_assets()["labels"]

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        return len(self.labels)
