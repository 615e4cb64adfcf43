"""What a speaker or language classifier receives."""

import dataclasses

from torch import Tensor

from speech_datamodule.frontend.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class ChunkBatch(SpeechBatch):
    """`inputs` is (B, T, F), (B, F, T) or (B, samples), padded with 0. `starts` is each chunk's first frame."""

    starts: Tensor
    labels: Tensor | None = None
    speakers: list[str] | None = None
    channels_first: bool = False

    @property
    def relative_lengths(self) -> Tensor:
        """Computed when asked for, so that training in low precision cannot round it."""
        return self.input_lengths.float() / self.inputs.shape[2 if self.channels_first else 1]

    def finish_on_device(self) -> None:
        if self._pending:
            super().finish_on_device()
            self.inputs = self.inputs.mT.contiguous() if self.channels_first else self.inputs
