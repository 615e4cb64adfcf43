"""What a synthesis model receives."""

import dataclasses

import torch
from torch import Tensor

from speech_datamodule.loading.batch import Batch


@dataclasses.dataclass(kw_only=True, eq=False)
class TextToSpeechBatch(Batch):
    """Rows are longest first. With `window_starts`, each waveform is a window that starts at that frame.

    Text that is predicted with no audio has only its `tokens`, `texts` and `speaker_ids`.
    """

    tokens: Tensor
    token_lengths: Tensor
    features: Tensor | None
    feature_lengths: Tensor | None
    waveforms: Tensor | None = None
    waveform_lengths: Tensor | None = None
    window_starts: Tensor | None = None
    durations: Tensor | None = None
    pitch: Tensor | None = None
    energy: Tensor | None = None
    speaker_ids: Tensor | None = None
    speaker_embeddings: Tensor | None = None
    texts: list[str] | None = None

    def windows(self, frames: Tensor, size: int) -> Tensor:
        """The `size` frames of (B, T, F) that go with each waveform window: `features`, or a model's own."""
        starts = torch.zeros_like(self.token_lengths) if self.window_starts is None else self.window_starts
        places = starts[:, None] + torch.arange(size, device=starts.device)
        return torch.nn.functional.pad(frames, (0, 0, 0, size)).take_along_dim(places[..., None], dim=1)
