"""Fine-tunes wav2vec 2.0 with CTC."""

import torch
from finetuning import Recogniser, command_line, finetune, make_data
from transformers import Wav2Vec2ForCTC

SETTINGS = [
    "data/features=waveform",
    "data/normalize=utterance",
    "data.targets=ctc",
    "data.batching.max_seconds=10",
    # Its vocabulary has capitals and the apostrophe.
    "data.tokenizer.normalizer=[remove_punctuation,upper]",
]


class Wav2Vec2(Recogniser):
    def forward(self, batch):
        scores = self.model(batch.inputs).logits.log_softmax(dim=-1)
        return scores, self.model._get_feat_extract_output_lengths(batch.input_lengths)

    def training_step(self, batch, batch_index):
        scores, lengths = self(batch)
        arguments = (scores.transpose(0, 1), batch.targets, lengths, batch.target_lengths)
        return torch.nn.functional.ctc_loss(*arguments, blank=self.tokenizer.blank_id, zero_infinity=True)

    def transcribe(self, batch):
        best = (scores[:length].argmax(dim=-1) for scores, length in zip(*self(batch), strict=True))
        return [self.tokenizer.decode(ids.unique_consecutive()) for ids in best]


if __name__ == "__main__":
    given = command_line(__doc__, "facebook/wav2vec2-base-960h")
    # The checkpoint lacks the vector that time masking would use.
    model = Wav2Vec2ForCTC.from_pretrained(given.model, mask_time_prob=0.0)
    model.freeze_feature_encoder()
    data = make_data(given, SETTINGS)
    finetune(Wav2Vec2(model, data.tokenizer), data, given.steps)
