"""A small speech LLM. It trains one layer between Whisper's encoder and a chat model, which both stay frozen."""

import torch
from finetuning import FineTuned, command_line, finetune, is_answer, make_data
from transformers import AutoModelForCausalLM, WhisperModel

INSTRUCTION = "Write down this speech in the language {target_language}."
SETTINGS = [
    "data/features=whisper",
    "data.batching.pad_to_seconds=30",
    "data.batching.max_seconds=120",
    f"data.prompt=<|im_start|>user\n{INSTRUCTION}<|im_end|>\n<|im_start|>assistant\n",
]
# Whisper's encoder gives 50 vectors a second, and the language model gets 10.
JOINED = 5


class SpeechLlm(FineTuned):
    learning_rate = 1e-3

    def __init__(self, name):
        super().__init__()
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.requires_grad_(False)
        self.llm = AutoModelForCausalLM.from_pretrained(name).float().requires_grad_(False)
        self.project = torch.nn.Linear(JOINED * self.encoder.config.d_model, self.llm.config.hidden_size)

    def loss(self, batch):
        """The model reads the speech, the instruction and the answer. Only the answer is scored."""
        counts = -(-batch.input_lengths // (2 * JOINED))
        encoded = self.encoder(batch.inputs.mT).last_hidden_state[:, : JOINED * counts.max()]
        speech = self.project(encoded.reshape(len(batch), counts.max(), -1))
        is_speech = torch.arange(speech.shape[1], device=self.device) < counts[:, None]
        mask = torch.cat([is_speech, torch.ones_like(batch.targets)], dim=1)
        scores = self.llm(
            inputs_embeds=torch.cat([speech, self.llm.get_input_embeddings()(batch.targets)], dim=1),
            attention_mask=mask,
            position_ids=mask.cumsum(dim=1) - 1,
        ).logits[:, speech.shape[1] - 1 : -1]
        return torch.nn.functional.cross_entropy(scores[is_answer(batch)], batch.targets[is_answer(batch)])

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("validation loss", self.loss(batch), batch_size=int(is_answer(batch).sum()))


if __name__ == "__main__":
    given = command_line(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    finetune(SpeechLlm(given.model), make_data(given, SETTINGS), given.steps)
