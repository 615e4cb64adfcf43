"""Fine-tunes Whisper's decoder on transcription and translation together. Rows need a source_language and a task."""

import tempfile
from pathlib import Path

import torch
from finetuning import Recogniser, command_line, finetune, is_answer, make_data
from toy_corpus import write_digit_translations
from transformers import WhisperForConditionalGeneration

SETTINGS = [
    "data/features=whisper",
    "data.batching.pad_to_seconds=30",
    "data.batching.max_seconds=120",
    "data.prompt=<|{source_language}|><|{task}|><|notimestamps|>",
    # Whisper was trained with a space before the first word.
    "data.tokenizer.normalizer=[{pattern: '^', replacement: ' '}]",
]


class Whisper(Recogniser):
    def training_step(self, batch, batch_index):
        scores = self.model(batch.inputs.mT, decoder_input_ids=batch.prev_output_tokens).logits
        return torch.nn.functional.cross_entropy(scores[is_answer(batch)], batch.targets[is_answer(batch)])

    def transcribe(self, batch):
        # Every row's prompt has the same length here. The decoder's start token comes before it.
        prompts = batch.targets[:, : batch.prompt_lengths[0]]
        starts = torch.cat([batch.prev_output_tokens[:, :1], prompts], dim=1)
        ids = self.model.generate(batch.inputs.mT, decoder_input_ids=starts, max_length=100)
        return [self.tokenizer.decode(row) for row in ids]


def main(folder):
    given = command_line(__doc__, "openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained(given.model)
    model.model.encoder.requires_grad_(False)
    transcribed, translated = "constants: {task: transcribe}", "constants: {task: translate}"
    demo = [
        f"data.train=[{{path: train_en, {transcribed}}}, {{path: '{write_digit_translations(folder)}', {translated}}}]",
        f"data.val=[{{path: dev, {transcribed}}}]",
    ]
    data = make_data(given, [*SETTINGS, f"data.features.num_mel_bins={model.config.num_mel_bins}"], demo)
    finetune(Whisper(model, data.tokenizer), data, given.steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
