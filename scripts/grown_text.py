"""Text of any size for the tokenizer's benchmark, grown from the real transcripts in the reference data.

A language's word forms are its real words, the commonest first, and then made-up ones from a chain that draws each
letter given the two before it, as they follow each other in the real words. A row's words are drawn independently by
Zipf's law: the form of rank r has odds of 1 / (r + 2.7). Case and punctuation stay on the words.
"""

import csv
import functools
import random
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from timing import REFERENCE_DATA

FORMS, WORDS_IN_ROW, LONGEST_WORD = 200_000, 33, 14


@functools.cache
def word_forms(language):
    real = Counter()
    for path in sorted((REFERENCE_DATA / "prompts").glob(f"*_{language}.tsv")):
        with path.open() as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                real.update(row["tgt_text"].split())
    if not real:
        raise SystemExit(f"{REFERENCE_DATA}/prompts has no text in {language}. Set SPEECH_REFERENCE_DATA.")
    following = defaultdict(list)
    for word in real:
        for place, letter in enumerate(f"{word} "):
            following[f"  {word}"[place : place + 2]].append(letter)
    forms, choose = dict.fromkeys(word for word, _ in real.most_common()), random.Random(0).choice
    while len(forms) < FORMS:
        word = "  "
        while (letter := choose(following[word[-2:]])) != " ":
            word += letter
        if len(word) <= LONGEST_WORD + 2:
            forms[word[2:]] = None
    return pa.array(list(forms))


def rows_of(language, count, seed, separator=" "):
    odds = 1 / (np.arange(1, FORMS + 1) + 2.7)
    ranks = np.random.default_rng(seed).choice(FORMS, count * WORDS_IN_ROW, p=odds / odds.sum())
    words = pa.ListArray.from_arrays(np.arange(count + 1) * WORDS_IN_ROW, word_forms(language).take(ranks))
    return pc.binary_join(words, separator).to_pylist()


def write_manifest(path, rows, languages):
    """Each language has a third of the rows of the one before it."""
    shares = 3.0 ** -np.arange(len(languages))
    with path.open("w") as file:
        file.write("id\taudio\tn_frames\ttgt_text\ttgt_lang\n")
        for language, count in zip(languages, np.rint(rows * shares / shares.sum()).astype(int), strict=True):
            for start in range(0, count, 50_000):
                texts = enumerate(rows_of(language, min(50_000, count - start), seed=1 + start), start)
                file.writelines(f"{language}{row:09d}\ta.wav\t1000\t{text}\t{language}\n" for row, text in texts)
