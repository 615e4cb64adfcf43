"""The batch of `SpeechToTextDataModule`."""

import dataclasses
from typing import Any

from torch import Tensor

from speech_datamodule.workers.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class SpeechToTextBatch(SpeechBatch):
    """A batch of speech and its text, from `SpeechToTextDataModule`.

    The rows are sorted longest first. A field is None if the corpus has no such column. Take masks from the lengths,
    and never from `pad_id`.

    Members: `as_fairseq`.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        inputs: (B, T, F) features, or (B, samples) for waveforms. It is padded with 0. With `data.batching.packed`, the
            rows are end to end, as (total, F) or (total,).
        input_lengths: (B,) each row's number of frames or samples.
        start_seconds: Where each window starts in its row, in seconds, as a list. It is 0 for a whole row. With
            `data.long_form`, it is counted from the start of the recording.
        targets: (B, U) token ids, padded with the tokenizer's `pad_id`. With `data.targets=seq2seq` they include the
            end token, and any language tag or prompt. In prediction with a prompt, they are the prompt alone.
        target_lengths: (B,) each row's number of tokens in `targets`.
        prev_output_tokens: (B, U) the decoder's input: its start token, and then `targets` without their last token.
            A prompt's `<|startofprev|>` is that start token, and is then not in `targets`. It is None with
            `data.targets=ctc`.
        texts: Each row's target text as it was written, before the normalizer.
        source_texts: Each row's text in the spoken language, for translation.
        source_languages: Each row's spoken language.
        target_languages: The language of each row's target text.
        speaker_ids: (B,) each row's speaker, numbered as in `data.speakers`. A speaker that the training data lacks
            is -100.
        prompt_lengths: (B,) how many of each row's `targets` are its prompt, or None without `data.prompt`. The
            previous text and `<|notimestamps|>` of `data.long_form` are a prompt too.
        offsets: (B + 1,) where each row starts in packed `inputs`, and where the last one ends, as int32. It is None
            without `data.batching.packed`.

    Example:
        data = SpeechToTextDataModule.from_checkpoint("last.ckpt", loader={"num_workers": 0})
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, data.tokenizer.decode(batch.targets[0, : batch.target_lengths[0]]))
    """

    targets: Tensor | None = None
    target_lengths: Tensor | None = None
    prev_output_tokens: Tensor | None = None
    texts: list[str] | None = None
    source_texts: list[str] | None = None
    source_languages: list[str] | None = None
    target_languages: list[str] | None = None
    speaker_ids: Tensor | None = None
    prompt_lengths: Tensor | None = None
    offsets: Tensor | None = None

    def as_fairseq(self) -> dict[str, Any]:
        """Returns the batch as the dict that fairseq's speech-to-text models and criteria take."""
        return {
            "id": self.rows,
            "net_input": {
                "src_tokens": self.inputs,
                "src_lengths": self.input_lengths,
                "prev_output_tokens": self.prev_output_tokens,
            },
            "speaker": None if self.speaker_ids is None else self.speaker_ids[:, None],
            "target": self.targets,
            "target_lengths": self.target_lengths,
            "ntokens": None if self.target_lengths is None else int(self.target_lengths.sum()),
            "nsentences": len(self),
        }
