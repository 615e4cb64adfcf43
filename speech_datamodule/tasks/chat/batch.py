"""The batch of `ChatDataModule`."""

import dataclasses

from torch import Tensor

from speech_datamodule.workers.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class ChatBatch(SpeechBatch):
    """A batch of conversations, from `ChatDataModule`.

    The token fields are (B, U), and padded on the right. With `batching.packed` they are (1, total), with the rows end
    to end. In prediction they are the prompts, which are padded on the left and never packed. N is the number of clips,
    which may be 0.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        inputs: (N, T, F) features, or (N, samples) for waveforms: the clips in the order of their tokens. They are
            padded, even if the tokens are packed.
        input_lengths: (N,) each clip's number of frames or samples.
        start_seconds: 0 for each row, since conversations are not cut into windows.
        input_ids: The tokens. Each clip is a run of the audio token.
        labels: `input_ids`, not shifted, with -100 outside the answers and their end tokens.
        position_ids: Each token's place in its own row. It is 0 in padding.
        attention_mask: 1 for tokens and 0 for padding. It is None if the rows are packed.
        offsets: (B + 1,) as int32, where each packed row starts, and where the last one ends. Otherwise it is None.
        lengths: (B,) each row's number of tokens.
        audio_token_counts: (N,) each clip's number of tokens.
        clip_counts: (B,) each row's number of clips.
        texts: Each row's last answer as it was written, which in prediction is the reference. It is empty for a
            conversation that does not end with an answer.
        is_prompt: Whether the batch is for prediction.

    Example:
        def embeddings(batch, embed, encode, audio_id):
            vectors = encode(batch.inputs, batch.input_lengths)
            is_real = torch.arange(vectors.shape[1]) < batch.audio_token_counts[:, None]
            return embed(batch.input_ids).masked_scatter((batch.input_ids == audio_id)[..., None], vectors[is_real])
    """

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None = None
    offsets: Tensor | None = None
    lengths: Tensor
    audio_token_counts: Tensor
    clip_counts: Tensor
    texts: list[str]
    is_prompt: bool = False
