"""A small speech LLM. It trains one layer between Whisper's encoder and a chat model, which both stay frozen."""

import torch
from finetuning import FineTuned, command_line, finetune, make_data
from transformers import AutoModelForCausalLM, WhisperModel

# Whisper's encoder gives 50 vectors a second, and we join each 5. SmolLM2 does not use <file_sep> in a chat.
SETTINGS = ["data=chat", "data.audio_tokens.token=<file_sep>", "data.audio_tokens.per_second=10"]
SETTINGS += ["data/features=whisper", "data.batching.pad_to_seconds=30", "data.batching.max_seconds=120"]


class SpeechLlm(FineTuned):
    learning_rate = 1e-3

    def __init__(self, name):
        super().__init__()
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.requires_grad_(False)
        self.llm = AutoModelForCausalLM.from_pretrained(name).float().requires_grad_(False)
        self.project = torch.nn.Conv1d(self.encoder.config.d_model, self.llm.config.hidden_size, 5, stride=5)

    def training_step(self, batch):
        # Whisper refuses a batch with no clip, so that gets a blank one, of which nothing is used.
        inputs = batch.inputs if len(batch.inputs) else batch.inputs.new_zeros(1, *batch.inputs.shape[1:])
        speech = self.project(self.encoder(inputs.mT).last_hidden_state.mT).mT[: len(batch.inputs)]
        is_speech = torch.arange(speech.shape[1], device=self.device) < batch.audio_token_counts[:, None]
        is_audio_token = batch.input_ids[..., None] == self.trainer.datamodule.audio_token_id
        embedded = self.llm.get_input_embeddings()(batch.input_ids).masked_scatter(is_audio_token, speech[is_speech])
        # Padding comes last, and the positions keep packed rows apart, so no mask is needed.
        output = self.llm(inputs_embeds=embedded, position_ids=batch.position_ids, labels=batch.labels, use_cache=False)
        return output.loss

    def validation_step(self, batch):
        self.log("validation loss", self.training_step(batch), batch_size=int((batch.labels != -100).sum()))


if __name__ == "__main__":
    given = command_line(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    finetune(SpeechLlm(given.model), make_data(given, SETTINGS), given.steps)
