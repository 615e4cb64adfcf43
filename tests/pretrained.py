"""Small Hugging Face tokenizers, made on the spot."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Wav2Vec2CTCTokenizer

from tests.corpora import WORDS

CONTROL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|fr|>", "<|transcribe|>", "<|translate|>"]


def save_byte_pairs(folder):
    """Like Whisper's: one token is its start, end and padding, and a timestamp is not marked as special."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(WORDS, trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet))
    inner.add_special_tokens(CONTROL)
    inner.add_tokens(["<|0.00|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=CONTROL[0], bos_token=CONTROL[0])
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_ctc_vocabulary(folder):
    folder.mkdir()
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
    (folder / "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    tokenizer = Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    tokenizer.save_pretrained(folder)
    return tokenizer


def rows_of(batch):
    """The targets of each id, without padding."""
    rows = zip(batch.ids, batch.targets.tolist(), batch.target_lengths, strict=True)
    return {name: row[:length] for name, row, length in rows}
