"""What a recognition or translation model receives."""

import dataclasses
from typing import Any

from torch import Tensor

from speech_datamodule.frontend.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class SpeechToTextBatch(SpeechBatch):
    """Rows are longest first. `inputs` is (B, T, F) or (B, samples), padded with 0.

    With `data.prompt`, the first `prompt_lengths` of a row's `targets` are its prompt. In prediction that is all.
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

    def as_fairseq(self) -> dict[str, Any]:
        """The dict that fairseq's speech-to-text models and criteria take."""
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
