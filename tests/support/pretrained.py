"""Small Hugging Face tokenizers, made on the spot."""

import json

import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import MarianTokenizer, PreTrainedTokenizerFast, Wav2Vec2CTCTokenizer

from tests.support.corpora import WORDS

CONTROL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|fr|>", "<|transcribe|>", "<|translate|>"]
CONTROL += ["<|he|>", "<|it|>", "<|startofprev|>", "<|notimestamps|>"]


def save_byte_pairs(folder):
    """Like Whisper's: one token is its start, end and padding, and a timestamp is not marked as special."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(WORDS, trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet))
    inner.add_special_tokens(CONTROL)
    inner.add_tokens(["<|0.00|>", "<|2.40|>"])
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


def save_first_marked(folder, scheme="first"):
    """Like Llama's: a space is put before the start of a text. Its older form also puts one after a control token."""
    pieces = ["<unk>", "<s>", "</s>", *"▁\n:<>/|abcdefghijklmnopqrstuvwxyz", "▁r"]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "r")], unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    inner.add_special_tokens(["<|user|>", AddedToken("<|bot|>", rstrip=True, special=True), "<|en|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_marian(folder, source, target, *, separate_vocabs):
    """Each side's model knows the words of its own sentence only."""
    folder.mkdir()
    vocabularies = []
    for side, sentence in (("source", source), ("target", target)):
        options = {"model_type": "bpe", "vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2}
        lines = iter([sentence] * 50 + list(source + target))
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=folder / side, **options)
        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / f"{side}.model"))
        vocabularies.append(model.id_to_piece(list(range(len(model)))))
    if not separate_vocabs:
        vocabularies = [vocabularies[0] + vocabularies[1]] * 2
    for side, pieces in zip(("source", "target"), vocabularies, strict=True):
        listed = dict.fromkeys(["</s>", "<unk>", "<pad>", *pieces])
        (folder / f"{side}.json").write_text(json.dumps({piece: n for n, piece in enumerate(listed)}))
    files = [str(folder / name) for name in ("source.model", "target.model", "source.json", "target.json")]
    tokenizer = MarianTokenizer(*files[: 3 + separate_vocabs], separate_vocabs=separate_vocabs)
    tokenizer.save_pretrained(folder)
    return tokenizer


# A source and a target language of each kind of tokenizer that adds a language's token.
TRANSLATORS = {
    "Nllb": ("eng_Latn", "fra_Latn"),
    "SeamlessM4T": ("eng", "fra"),
    "M2M100": ("en", "fr"),
    "MBart": ("en_XX", "fr_XX"),
    "MBart50": ("en_XX", "fr_XX"),
    "Speech2Text": ("de", "fr"),
}


def save_translator(folder, kind):
    """It can spell "red" and "deer"."""
    folder.mkdir()
    source, target = TRANSLATORS[kind]
    options = {"src_lang": source, "tgt_lang": target}
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁red"]
    if kind in ("M2M100", "Speech2Text"):
        tags = [f"<lang:{code}>" for code in ("pt", "fr", "ru", "nl", "ro", "it", "es", "de")]
        trained = {"model_type": "char", "user_defined_symbols": tags, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["red"]), model_prefix=folder / "a", **trained)
        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "a.model"))
        pieces = [*model.id_to_piece(list(range(len(model)))), "<pad>"]
        (folder / "a.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
        options |= {"vocab_file": str(folder / "a.json"), "spm_file": str(folder / "a.model")}
        if kind == "Speech2Text":
            options["lang_codes"] = "mustc"
    elif kind in ("MBart", "MBart50"):
        options["vocab"] = [(piece, 0.0) for piece in pieces]
    else:
        tags = [f"__{code}__" if kind == "SeamlessM4T" else code for code in (source, target)]
        options |= {"vocab": {piece: n for n, piece in enumerate(pieces + tags)}, "merges": []}
        options["additional_special_tokens"] = tags
    getattr(transformers, f"{kind}Tokenizer")(**options).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def rows_of(batch):
    """The targets of each id, without padding."""
    rows = zip(batch.ids, batch.targets.tolist(), batch.target_lengths, strict=True)
    return {name: row[:length] for name, row, length in rows}


def save_timed_whisper(folder):
    """A small vocabulary with Whisper's control tokens in their own order, and all its timestamps."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(WORDS, trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet))
    control = ["endoftext", "startoftranscript", "en", "fr", "zh", "transcribe", "startofprev", "notimestamps"]
    inner.add_special_tokens([f"<|{name}|>" for name in control])
    inner.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>", bos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return tokenizer
