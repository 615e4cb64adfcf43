"""What speech to text tells `check` and `inspect`."""

from typing import Any

import torch

from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
from speech_datamodule.tasks.speech_to_text.whisper import whisper_refusal
from speech_datamodule.text.prompts import Prompt, PromptEncoder
from speech_datamodule.text.targets import TargetKind
from speech_datamodule.util.errors import DataError

_USUAL_CTC_SUBSAMPLING = 4


class SpeechToTextReport(Report):
    """A tokenizer that cannot be made is reported by `check` itself."""

    def __init__(self, split: Split, target_kind: TargetKind, prompt: Prompt | None) -> None:
        super().__init__(split)
        self._target_kind = target_kind
        self._prompt = prompt

    def problems(self) -> list[Any]:
        if not self._prompt and getattr(self.split.config.tokenizer, "trains", False):
            return []
        try:
            tokenizer = self.split.tokenizer
        except DataError:
            return []
        try:
            prompts = PromptEncoder(self._prompt, tokenizer) if self._prompt else None
            warnings = {"prompt": prompts and prompts.check(self.split.corpus.tables[0])}
        except DataError as refusal:
            return [("error", "prompt", str(refusal))]
        # Only a warning, since a filter may drop the row.
        warnings["Whisper's limits"] = whisper_refusal(self.split, self._target_kind, lambda: prompts)
        return [("warning", kind, message) for kind, message in warnings.items() if message]

    def problem_of_text(self, text: str, seconds: float) -> Any:
        config = self.split.config
        try:
            tokenizer = self.split.tokenizer
        except DataError as error:
            if not config.train:
                self.split.warn(f"Rows are not checked for CTC, as there is no tokenizer: {error}")
            return None
        subsampling = config.filter.ctc_subsampling or _USUAL_CTC_SUBSAMPLING
        steps = int(seconds / config.step_seconds / subsampling + 1e-6)
        needed = ctc_steps_needed(tokenizer.encode(text))
        if steps >= needed:
            return None
        is_fatal = self._target_kind == "ctc" and not config.filter.ctc_subsampling
        message = f"Its text needs {needed} outputs, but its audio gives {steps} at a subsampling of {subsampling}."
        return "error" if is_fatal else "warning", "too short for CTC", message

    def preview(self, batch: SpeechToTextBatch) -> tuple[torch.Tensor | None, str]:
        if batch.targets is None:
            return batch.inputs[0], ""
        pieces = getattr(self.split.tokenizer, "pieces", None)
        return batch.inputs[0], " ".join(pieces[token] if pieces else str(token) for token in batch.targets[0].tolist())
