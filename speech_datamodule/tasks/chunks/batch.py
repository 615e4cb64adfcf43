"""The batch of `KaldiChunkDataModule`."""

import dataclasses

from torch import Tensor

from speech_datamodule.workers.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class ChunkBatch(SpeechBatch):
    """A batch of chunks of utterances and their labels, from `KaldiChunkDataModule`.

    Members: `relative_lengths`.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        inputs: (B, T, F), or (B, F, T) with `chunks.channels_first`, or (B, samples) for waveforms. It is padded
            with 0.
        input_lengths: (B,) each chunk's number of frames or samples.
        start_seconds: Where each chunk starts in its utterance, in seconds, as a list.
        end_seconds: Where each window's frames end, if evaluation is in windows. Otherwise it is None.
        starts: (B,) each chunk's first frame in its utterance.
        labels: (B,) each chunk's class, or None if there are no labels. A label that the training data lacks is -100.
        speakers: Each chunk's speaker as the corpus names it, or None if it names none.
        channels_first: Whether `inputs` is (B, F, T).

    Example:
        chunks = Chunks(min_frames=50, max_frames=80)
        data = KaldiChunkDataModule(root="corpus", train="kaldi/dev", chunks=chunks, loader={"num_workers": 0})
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.relative_lengths, batch.labels)
    """

    starts: Tensor
    end_seconds: list[float] | None = None
    labels: Tensor | None = None
    speakers: list[str] | None = None
    channels_first: bool = False

    @property
    def relative_lengths(self) -> Tensor:
        """(B,) each chunk's length as a share of the padded length."""
        # It is not a field, so that training in low precision cannot round it.
        return self.input_lengths.float() / self.inputs.shape[2 if self.channels_first else 1]

    def finish_on_device(self) -> None:
        if self._pending:
            super().finish_on_device()
            self.inputs = self.inputs.mT.contiguous() if self.channels_first else self.inputs
