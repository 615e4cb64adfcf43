"""Finds the corpus that ships with the package. scripts/make_demo_corpus.py made it."""

from pathlib import Path


def demo_corpus() -> Path:
    """Returns the folder of a small corpus that ships with the package, for trying things out.

    It has 444 short clips of digits in English, Spanish and German, spoken by a synthesiser. Its splits are `train_en`,
    `train_es`, `train_de` and `dev`. `kaldi/train` and `kaldi/dev` are Kaldi folders, and `text/` has parallel text.

    Example:
        data = SpeechToTextDataModule(root=demo_corpus(), train="train_en", val="dev", tokenizer={"vocab_size": 30})
        print(data.summary())
    """
    return Path(__file__).parent / "demo_corpus"
