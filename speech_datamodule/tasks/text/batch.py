"""What a language model or a text translation model receives."""

import dataclasses

from torch import Tensor

from speech_datamodule.loading.batch import Batch


@dataclasses.dataclass(kw_only=True, eq=False)
class TextBatch(Batch):
    """Rows are longest first. `alignments` is (N, 3): a row of the batch, a source position and a target position."""

    targets: Tensor
    target_lengths: Tensor
    prev_output_tokens: Tensor
    sources: Tensor | None = None
    source_lengths: Tensor | None = None
    alignments: Tensor | None = None
    source_languages: list[str] | None = None
    target_languages: list[str] | None = None
