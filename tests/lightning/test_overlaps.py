"""Reading a window's cues, and merging those of windows that overlap."""

import numpy as np
import pytest

from speech_datamodule import DataError
from speech_datamodule.loader.predictions.cues import heard_in
from speech_datamodule.loader.predictions.overlaps import merge
from speech_datamodule.text.spacing import joined_texts


def cues_of(results, start=100, end=130):
    return [(round(cue.start, 3), round(cue.end, 3), cue.text) for cue in heard_in(results, start, end).cues]


@pytest.mark.parametrize(
    ("text", "cues"),
    [
        (" Good morning. ", [(100, 130, "Good morning.")]),
        ("", []),
        ("<|startoftranscript|><|en|><|transcribe|><|notimestamps|> a <b> c<|endoftext|>", [(100, 130, "a <b> c")]),
        ("<|1.20|> one<|3.40|><|5.00|> two<|6.00|><|endoftext|>", [(101.2, 103.4, "one"), (105, 106, "two")]),
        ("<|0.00|> one<|3.40|><|3.40|> open", [(100, 103.4, "one"), (103.4, 130, "open")]),
        ("<|0.00|> one<|25.00|><|25.00|>", [(100, 125, "one")]),
        (
            "early<|2.00|> late<|31.00|><|40.00|> on<|44.00|>",
            [(100, 102, "early"), (102, 130, "late"), (129.98, 130, "on")],
        ),
        ("<|9.00|> one<|10.00|><|2.00|> back<|3.00|>", [(109, 110, "one"), (109, 109.02, "back")]),
        ("<|startofprev|> before<|startoftranscript|><|en|><|0.00|> now<|1.00|>", [(100, 101, "now")]),
        ("<|startoftranscript|><|nospeech|><|endoftext|>", []),
    ],
)
def test_whispers_text_gives_cues(text, cues):
    assert cues_of({"prediction": text}) == cues


def test_segments_give_cues_and_keep_what_else_they_say():
    segments = [{"start": 4, "end": 99, "text": " b", "speaker": "x"}, {"start": -1, "end": None, "text": "a"}]
    for results in ({"prediction": segments}, {"segments": segments}, {"text": "a b", "segments": segments}):
        assert cues_of(results) == [(100, 104, "a"), (104, 130, "b")]
        heard = heard_in(results, 0, 30)
        assert heard.others == {} and heard.cues[1].others == {"speaker": "x"}
    assert heard_in({"text": "A, b!", "segments": segments}, 0, 30).others == {"text": "A, b!"}


@pytest.mark.parametrize(
    "results",
    [
        {"codes": [1]},
        {"prediction": None},
        {"prediction": 3},
        {"prediction": [1, 2]},
        {"segments": "a"},
        {"segments": [{"start": float("nan"), "end": 1, "text": "a"}]},
        {"segments": [{"start": 0, "end": 1}]},
    ],
)
def test_what_is_no_text_is_refused(results):
    with pytest.raises(DataError, match="For whole transcripts, return"):
        cues_of(results)


def merged(windows):
    """Takes each window's start, end and prediction."""
    cues = []
    before = None
    for start, end, prediction in windows:
        later = heard_in({"prediction": prediction}, start, end).cues
        if before is None:
            cues = later
        else:
            merge(cues, later, start, before)
        before = end
    assert all(cue.start < cue.end for cue in cues)
    assert [cue.start for cue in cues] == sorted(cue.start for cue in cues)
    return cues


@pytest.mark.parametrize(
    ("first", "second", "whole"),
    [
        ("we met on the second of May", "Second of May, in Rome.", "we met on the second of May, in Rome."),
        ("please enter your pass", "enter your password now", "please enter your password now"),
        ("it was a wonderful morning for", "full morning for a walk", "it was a wonderful morning for a walk"),
        ("take the next train too. Thanks", "Uh, next train to Paris", "take the next train to Paris"),
        ("and then tomorr", "tomorrow we go", "and then tomorrow we go"),
        ("set call-forward on busy", "call forward on busy now", "set call-forward on busy now"),
        ("so we said well-known", "well-known and went on", "so we said well-known and went on"),
        ("that was all of it", "a new day began", "that was all of it a new day began"),
        ("we saw the old house", "in the morning it rained", "we saw the old house in the morning it rained"),
        ("he said no, no, never", "no no never again", "he said no, no, never again"),
        ("", "only this", "only this"),
        ("only this", "", "only this"),
        ("今天天气很好，我们去公", "我们去公园散步。", "今天天气很好，我们去公园散步。"),
        ("วันนี้อากาศดีมาก", "กาศดีมากเลยครับ", "วันนี้อากาศดีมากเลยครับ"),
        ("Это очень ХОРОШИЙ день", "хороший день для нас", "Это очень ХОРОШИЙ день для нас"),
    ],
)
def test_repeated_words_are_kept_once(first, second, whole):
    assert joined_texts(cue.text for cue in merged([(0, 30, first), (28, 58, second)])) == whole


def test_a_phrase_that_is_too_long_for_the_overlap_was_said_twice():
    phrase = "to increase the audio volume from other participants"
    assert [cue.text for cue in merged([(0, 30, phrase), (29, 59, phrase)])] == [phrase, phrase]


def test_times_tell_words_that_were_said_twice_from_those_that_were_heard_twice():
    cues = merged([(0, 30, "<|20.00|> Thank you.<|22.00|>"), (28, 58, "<|5.00|> Thank you.<|7.00|>")])
    assert [(cue.start, cue.end, cue.text) for cue in cues] == [(20, 22, "Thank you."), (33, 35, "Thank you.")]

    def words(count):
        return [{"start": place * 0.4, "end": place * 0.4 + 0.3, "text": "no"} for place in range(count)]

    cues = merged([(0, 4, words(10)), (3.2, 7.2, words(10))])
    assert [cue.start for cue in cues] == pytest.approx(np.arange(18) * 0.4)


def test_a_word_that_the_windows_hear_differently_is_kept_once_if_its_time_is_known():
    first = [{"start": 1, "end": 2, "text": "go"}, {"start": 3.2, "end": 3.6, "text": "write"}]
    second = [{"start": 0.2, "end": 0.6, "text": "right"}, {"start": 2, "end": 3, "text": "now"}]
    assert [cue.text for cue in merged([(0, 4, first), (3, 7, second)])] == ["go", "write", "now"]


def speech(random, count, letters):
    """Words with their times. As in a language, the common ones are short."""
    sizes = [1] * 800 if letters[0] > "z" else [min(2 + rank // 12, random.integers(4, 10)) for rank in range(800)]
    vocabulary = ["".join(random.choice(letters, size)) for size in sizes]
    shares = 1 / np.arange(3, 803)
    words = []
    time = 0.0
    for word in random.choice(vocabulary, count, p=shares / shares.sum()):
        time += random.uniform(0.3, 2.5) if random.random() < 0.1 else 0.02
        words.append((time, time + 0.15 + 0.04 * len(word), str(word)))
        time = words[-1][1]
    return words, vocabulary


def heard(random, words, vocabulary, start, end, timing, space):
    """A word that an edge cuts is lost, cut short, misheard or heard whole. Case and punctuation vary."""
    found = []
    for first, last, word in words:
        if last <= start or first >= end:
            continue
        if first < start or last > end:
            part = word[len(word) // 2 :] if first < start else word[: len(word) // 2]
            word = random.choice(["", part, random.choice(vocabulary), word])
        if word:
            word = random.choice([word, word.title(), word + ","], p=[0.8, 0.1, 0.1])
            first, last = np.clip(np.array([first, last]) + random.normal(0, 0.04) - start, 0, end - start).tolist()
            found.append({"start": first, "end": last, "text": str(word)})
    if timing == "words":
        return found
    if timing == "none":
        return space.join(one["text"] for one in found)
    groups = [found[first : first + 7] for first in range(0, len(found), 7)]
    texts = [space.join(one["text"] for one in group) for group in groups]
    return "".join(
        f"<|{g[0]['start']:.2f}|>{text}<|{g[-1]['end']:.2f}|>" for g, text in zip(groups, texts, strict=True)
    )


def edits(first, second):
    row = np.arange(len(second) + 1)
    steps = np.arange(len(second) + 1)
    second = np.array(second)
    for number, word in enumerate(first, 1):
        row = np.append(number, np.minimum(row[1:] + 1, row[:-1] + (second != word)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


LATIN = list("abcdefghijklmnopqrstuvwxyz")
CHINESE = [chr(0x4E00 + number) for number in range(2000)]


def errors_at_each_seam(letters, timing, overlap, count=1500, size=10):
    """Returns those of merging, and those of joining the windows' texts as they are."""
    random = np.random.default_rng(0)
    words, vocabulary = speech(random, count, letters)
    space = " " if letters is LATIN else ""
    starts = np.arange(0, words[-1][1] - overlap, size - overlap).tolist()
    windows = [
        (start, start + size, heard(random, words, vocabulary, start, start + size, timing, space)) for start in starts
    ]

    def errors(cues):
        text = " ".join(cue.text for cue in cues).lower().replace(",", "")
        found = text.split() if space else list(text.replace(" ", ""))
        return edits([word for *_, word in words], found) / (len(windows) - 1)

    unmerged = [cue for start, end, one in windows for cue in heard_in({"text": one}, start, end).cues]
    return errors(merged(windows)), errors(unmerged)


@pytest.mark.parametrize("letters", [LATIN, CHINESE], ids=["latin", "chinese"])
@pytest.mark.parametrize("timing", ["none", "segments", "words"])
@pytest.mark.parametrize(("overlap", "most"), [(2, 0.1), (6, 0.02)])
def test_windows_with_damaged_edges_give_the_words_that_were_said(letters, timing, overlap, most):
    """An overlap that is mostly a pause may hold only a damaged word, which nothing can tell from a new one."""
    errors, unmerged = errors_at_each_seam(letters, timing, overlap, count=700)
    assert errors <= most and unmerged > 3
