"""Fine-tunes Whisper with Hugging Face's Seq2SeqTrainer. Give it data.root=corpus data.train=train data.val=dev."""

import re
import sys

from torchmetrics.functional.text import word_error_rate
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration

from speech_datamodule import TransformersMixin, compose_datamodule

MODEL = "openai/whisper-tiny"
DEMO = ["data=demo", "data.train=train_en", "data.val={path: dev, where: \"src_lang == 'en'\"}"]


class WhisperTrainer(TransformersMixin, Seq2SeqTrainer):
    pass


def score(found):
    def texts(rows):  # Case and punctuation are not scored.
        return [re.sub(r"[^\w']", " ", data.tokenizer.decode(ids[ids >= 0]).lower()) for ids in rows]

    return {"wer": word_error_rate(texts(found.predictions), texts(found.label_ids))}


if __name__ == "__main__":
    data = compose_datamodule(
        f"data.tokenizer.pretrained={MODEL}",
        "data.tokenizer.normalizer=[{pattern: '^', replacement: ' '}]",  # Whisper has a space before the first word.
        "data.prompt=<|en|><|transcribe|><|notimestamps|>",
        "data/features=whisper",
        "data.batching.pad_to_seconds=30",
        "data.batching.max_seconds=120",
        *(sys.argv[1:] or DEMO),
    )
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.freeze_encoder()
    args = Seq2SeqTrainingArguments("whisper-run", max_steps=20, predict_with_generate=True, generation_max_length=100)
    trainer = WhisperTrainer(model, args, data=data, compute_metrics=score)
    before = trainer.evaluate()["eval_wer"]
    trainer.train()
    print(f"The word error rate went from {before:.4f} to {trainer.evaluate()['eval_wer']:.4f} in 20 steps.")
