"""The batch of `TextDataModule`."""

import dataclasses

from torch import Tensor

from speech_datamodule.workers.batch import Batch


@dataclasses.dataclass(kw_only=True, eq=False)
class TextBatch(Batch):
    """A batch of sentences or of sentence pairs, from `TextDataModule`. See docs/text.md.

    The rows are sorted longest first, by their source if they have one. Take masks from the lengths, and never from
    `pad_id`.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        targets: (B, U) token ids with any language tag first, padded with the tokenizer's `pad_id`.
        target_lengths: (B,) each row's number of tokens in `targets`.
        prev_output_tokens: (B, U) the decoder's input: its start token, and then `targets` without their last token.
        sources: (B, S) the source side's token ids, padded in the same way, or None for a single language.
        source_lengths: (B,) each row's number of tokens in `sources`, or None.
        alignments: (N, 3) the batch row, source position and target position of each aligned pair of tokens, or None
            without `data.alignments`.
        source_languages: Each row's source language, or None.
        target_languages: Each row's target language, or None if the files name none.

    Example:
        options = {"tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}}
        data = TextDataModule(root="corpus/text", train="train", pairs="en-de", **options)
        batch = next(iter(data.train_dataloader()))
        print(data.tokenizer.decode(batch.sources[0]), "->", data.tokenizer.decode(batch.targets[0]))
    """

    targets: Tensor
    target_lengths: Tensor
    prev_output_tokens: Tensor
    sources: Tensor | None = None
    source_lengths: Tensor | None = None
    alignments: Tensor | None = None
    source_languages: list[str] | None = None
    target_languages: list[str] | None = None
