"""The batch of `TextToSpeechDataModule`."""

import dataclasses

import torch
from torch import Tensor

from speech_datamodule.workers.batch import Batch


@dataclasses.dataclass(kw_only=True, eq=False)
class TextToSpeechBatch(Batch):
    """A batch of tokens, spectrograms and waveforms, from `TextToSpeechDataModule`. See docs/text-to-speech.md.

    The rows are sorted longest first. A field is None if the corpus lacks it. When you predict from text with no
    audio, a batch has only its tokens, `texts` and `speaker_ids`.

    Members: `windows`.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        tokens: (B, U) the ids of the phones or characters, with any blanks.
        token_lengths: (B,) each row's number of tokens.
        features: (B, T, F) the spectrograms, padded with 0.
        feature_lengths: (B,) each row's number of frames.
        waveforms: (B, samples) the waveforms, padded with 0, or None with `data.waveforms=false`. In training with
            `data.window_frames`, each is a random window of its row.
        waveform_lengths: (B,) each row's number of samples in `waveforms`.
        window_starts: (B,) the frame at which each waveform window starts, or None if the waveforms are whole.
        durations: (B, U) each token's number of frames. A blank has 0.
        pitch: (B, U) by token or (B, T) by frame, as the corpus has it. A blank has 0.
        energy: (B, U) by token or (B, T) by frame, as the corpus has it. A blank has 0.
        speaker_ids: (B,) each row's speaker, numbered as in `data.speakers`.
        speaker_embeddings: (B, D) each record's `spk_emb`.
        texts: Each row's text as it was written. It is None for PaddleSpeech's metadata, which has only phones or ids.
        prompt: With `data.partners`, a batch of this kind that has each row's voice prompt, in the rows' order. Its
            waveforms are whole.

    Example:
        data = TextToSpeechDataModule(root="corpus", train="train_de", window_frames=32, loader={"num_workers": 0})
        batch = next(iter(data.train_dataloader()))
        frames = batch.windows(batch.features, 32)  # (B, 32, 80), to go with batch.waveforms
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
    prompt: "TextToSpeechBatch | None" = None

    def windows(self, frames: Tensor, size: int) -> Tensor:
        """Cuts out the frames that go with each waveform window.

        Args:
            frames: (B, T, F) frames of the whole rows: `features`, or a model's own.
            size: The number of frames in a window, which is usually `data.window_frames`.

        Returns:
            (B, size, F) frames from each row's `window_starts` on, or from its start if that is None.
        """
        starts = torch.zeros_like(self.token_lengths) if self.window_starts is None else self.window_starts
        places = starts[:, None] + torch.arange(size, device=starts.device)
        return torch.nn.functional.pad(frames, (0, 0, 0, size)).take_along_dim(places[..., None], dim=1)
