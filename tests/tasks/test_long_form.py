import itertools
import random
import re
from collections import Counter

import numpy as np
import pytest
from transformers import AutoTokenizer

from speech_datamodule import Source, SpeechToTextDataModule, replay
from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.plan.joining import CUT_SETS, Limits, cuts_between
from speech_datamodule.util.errors import CheckpointError, SettingsError
from tests.support.corpora import assert_same_batches, module
from tests.support.jobs import fit
from tests.support.pairs import write_jsonl
from tests.support.pretrained import save_timed_whisper
from tests.support.recordings import epoch_of, time_of, write_recording, write_talks
from tests.support.resuming import SaveAt, assert_resumes_from_every_step
from tests.support.tools import check, inspect, pack

PROMPT = "<|en|><|transcribe|><|notimestamps|>"


def joining(root, seconds=30, long_form=None, **options):
    defaults = {"features": "waveform", "normalize": None, "long_form": {"seconds": seconds, **(long_form or {})}}
    return module(root, **defaults | options)


def windows_of(batches):
    return [text.split() for batch in batches for text in batch.texts]


def write_spans(root, spans, name="train", **columns):
    """Takes (text, start, end), all in one recording."""
    write_recording(root / "talk.wav", max(60, *(end for _, _, end in spans)))
    rows = [
        {"id": f"{name}{place}", "audio": "talk.wav", "start": start, "duration": end - start, "text": text}
        | {column: cells[place] for column, cells in columns.items()}
        for place, (text, start, end) in enumerate(spans)
    ]
    write_jsonl(root / f"{name}.jsonl", rows)


def in_turn(letters):
    return [(letter, 1.2 * place, 1.2 * place + 1) for place, letter in enumerate(letters)]


def served(data):
    return sorted("".join(window) for window in windows_of(epoch_of(data, 0)))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def whisper(tmp_path):
    return save_timed_whisper(tmp_path / "whisper")


def whisper_options(root):
    return {"tokenizer": {"pretrained": str(root.parent / "whisper")}, "prompt": PROMPT}


def test_each_segment_is_served_once_an_epoch_with_its_audio_and_the_cuts_move(root):
    rows = write_talks(root, "train", [130, 90, 1])
    data = joining(root)
    cuts = []
    for epoch in range(3):
        batches = epoch_of(data, epoch)
        assert Counter(itertools.chain(*windows_of(batches))) == Counter(list(rows))
        for batch in batches:
            for place, ids in enumerate(windows_of([batch])):
                first, last = rows[ids[0]], rows[ids[-1]]
                assert ids == list(rows)[list(rows).index(ids[0]) :][: len(ids)] and first["audio"] == last["audio"]
                assert (batch.ids[place], batch.start_seconds[place]) == (ids[0], first["start"])
                assert time_of(batch.inputs[place, 0]) == pytest.approx(first["start"] % 32, abs=0.002)
                seconds = int(batch.input_lengths[place]) / 16000
                assert seconds == pytest.approx(last["start"] + last["duration"] - first["start"]) and seconds <= 30
                speakers = {rows[name]["speaker"] for name in ids}
                assert batch.speaker_ids[place] == (data.speakers[first["speaker"]] if len(speakers) == 1 else -100)
                assert data.tokenizer.decode(batch.targets[place, : batch.target_lengths[place]]) == " ".join(ids)
        cuts.append({ids[0] for ids in windows_of(batches)})
    assert len(set(map(len, cuts))) == 1 and len(cuts[0] - cuts[1]) > len(cuts[0]) / 3 and cuts[0] != cuts[2]
    assert sum(row["duration"] for row in rows.values()) / (30 * len(cuts[0])) >= 0.8


@pytest.mark.parametrize("seed", range(40))
def test_any_segments_take_the_fewest_windows_within_the_limits(seed):
    rng = random.Random(seed)
    count, length, most = rng.randint(1, 60), rng.randint(8, 30), rng.choice([12, 1000])
    sizes = np.array([rng.randint(1, 8) for _ in range(count)])
    starts = np.cumsum(sizes + [rng.randint(0, 2) for _ in range(count)]) - sizes
    tokens = np.array([rng.randint(1, 6) for _ in range(count)])
    is_break = np.array([place == 0 or rng.random() < 0.05 for place in range(count)])
    segments = Intervals(starts + 1, starts + sizes + 1)
    cuts, is_drawn = cuts_between(segments, is_break, Limits(length, tokens, np.full(count, most), 0), seed)

    def fits(first, stop):
        is_small = segments.ends[stop - 1] - segments.starts[first] <= length and tokens[first:stop].sum() <= most
        return is_small and not is_break[first + 1 : stop].any()

    fewest = [0]
    for stop in range(1, count + 1):
        fewest.append(1 + min(fewest[first] for first in range(stop) if fits(first, stop)))
    for number in range(CUT_SETS):
        edges = [*np.flatnonzero(cuts >> number & 1), count]
        assert edges[0] == 0 and len(edges) - 1 == fewest[-1]
        assert all(fits(*pair) and is_drawn[slice(*pair)].sum() == 1 for pair in itertools.pairwise(edges))


def test_a_window_never_covers_a_row_that_is_left_out(root):
    write_spans(root, in_turn("abcdefg"))
    (root / "bad.txt").write_text("train2\n")
    assert served(joining(root)) == ["abcdefg"]
    assert served(joining(root, filter={"exclude": "bad.txt"})) == ["ab", "defg"]
    assert served(joining(root, train=Source("train", where="text != 'e'"))) == ["abcd", "fg"]
    write_spans(root, [("a", 0, 1), ("b", 1.1, 1.3), ("c", 1.4, 3), ("", 3, 4), ("d", 4, 5), ("e", 5, 6)])
    assert served(joining(root, filter={"min_seconds": 0.5})) == ["", "a", "c", "de"]


def test_a_window_never_covers_a_span_of_another_manifest(root, tmp_path):
    spans = in_turn("abcdefg")
    write_spans(root, spans[:2] + spans[3:5] + spans[6:])
    write_spans(root, [spans[2], spans[5]], "dev")
    (root / "dev.jsonl").write_text((root / "dev.jsonl").read_text().replace("talk.wav", str(root / "talk.wav")))
    data = joining(root, val="dev", long_form={"max_pause_seconds": 10}, batching={"max_rows": 1})
    assert served(data) == ["ab", "de", "g"]
    assert sorted(windows_of(data.val_dataloader())) == [["c"], ["f"]]
    saver = SaveAt(tmp_path)
    model = fit(data, max_epochs=1, callbacks=[saver])
    assert_same_batches(replay(list(saver.saved)[-1], step=1)[0], model.batches()[1:2])


def test_a_long_pause_ends_a_window(root):
    write_spans(root, [("a", 0, 1), ("b", 2.9, 4), ("c", 6.1, 7)])
    assert served(joining(root)) == ["ab", "c"]
    assert served(joining(root, long_form={"max_pause_seconds": 3})) == ["abc"]


def test_only_rows_of_one_language_and_channel_are_joined(root):
    write_spans(root, in_turn("abc") + in_turn("xyz"), target_language=["en"] * 3 + ["fr"] * 3)
    assert served(joining(root)) == ["abc", "xyz"]
    assert served(joining(root, train=Source("train", where="target_language == 'fr'"))) == ["xyz"]
    write_spans(root, in_turn("abcde"), target_language=["en", "en", "fr", "en", "en"])
    assert served(joining(root)) == ["ab", "c", "de"]


def test_overlapping_speech_stays_together_but_two_texts_for_it_do_not(root):
    spans = [("a", 0, 4), ("b", 4, 8), ("c", 6, 7), ("d", 7.5, 11), ("e", 11, 14)]
    write_spans(root, spans, speaker=list("PPQQP"))
    data = joining(root, seconds=10)
    assert {tuple(window) for epoch in range(4) for window in windows_of(epoch_of(data, epoch))} == {
        ("a",),
        ("b", "c", "d", "e"),
    }
    assert served(joining(root, seconds=4)) == ["a", "bc", "d", "e"]
    assert served(joining(root, train=Source("train", where="text != 'c'"))) == ["a", "b", "de"]
    write_spans(root, [("a", 0, 1), ("b", 1, 2), ("c", 2, 3), ("k", 2, 3), ("d", 3, 4), ("e", 4, 5)])
    assert served(joining(root)) == ["ab", "c", "de", "k"]


def test_separate_files_are_served_as_they_are_with_a_warning(root, caplog):
    rows = [{"audio": write_recording(root / f"{name}.wav", 1), "text": name} for name in "ab"]
    write_jsonl(root / "train.jsonl", rows)
    assert served(joining(root)) == ["a", "b"]
    assert "joins no rows" in caplog.text


def expected_text(rows, ids):
    start = rows[ids[0]]["start"]
    stamps = [(rows[name]["start"] - start, rows[name]["start"] + rows[name]["duration"] - start) for name in ids]
    return list(zip(ids, stamps, strict=True))


def assert_is_whispers_target(tokenizer, batch, place, rows, previous):
    ids = [int(batch.prev_output_tokens[place, 0]), *batch.targets[place, : batch.target_lengths[place]].tolist()]
    assert batch.prev_output_tokens[place, : len(ids) - 1].tolist() == ids[:-1]
    written = "".join(tokenizer.convert_ids_to_tokens(ids)).replace("Ġ", " ")
    assert tokenizer.encode(written, add_special_tokens=False) == ids
    head = "<|startoftranscript|><|en|><|transcribe|>"
    if previous:
        head = f"<|startofprev|> {' '.join(previous)}{head}"
    assert written.startswith(head)
    assert batch.prompt_lengths[place] == len(tokenizer.encode(head, add_special_tokens=False)) - 1
    timed = re.findall(r"<\|([\d.]+)\|> (\w+)<\|([\d.]+)\|>", written)
    assert written == head + "".join(f"<|{a}|> {name}<|{b}|>" for a, name, b in timed) + "<|endoftext|>"
    expected = expected_text(rows, batch.texts[place].split())
    assert [(name, (float(a), float(b))) for a, name, b in timed] == [
        (name, pytest.approx(times, abs=0.0101)) for name, times in expected
    ]
    return ids, expected


@pytest.mark.parametrize("model", [None, pytest.param("openai/whisper-tiny", marks=pytest.mark.long)])
def test_targets_have_timestamps_and_the_previous_windows_text(root, whisper, model):
    rows = write_talks(root, "train", [25, 12])
    options = whisper_options(root) | ({"tokenizer": {"pretrained": model}} if model else {})
    tokenizer = AutoTokenizer.from_pretrained(model) if model else whisper
    data = joining(root, long_form={"timestamps": 1, "previous_text": 1}, val="train", **options)
    for batches in (epoch_of(data, 1), list(data.val_dataloader())):
        by_last = {ids[-1]: ids for ids in windows_of(batches)}
        for batch in batches:
            for place, first in enumerate(batch.ids):
                recording, number = first.split("x")
                previous = by_last.get(f"{recording}x{int(number) - 1}")
                ids, expected = assert_is_whispers_target(tokenizer, batch, place, rows, previous)
                if model:
                    answer = ids[batch.prompt_lengths[place] + 1 :]
                    found = tokenizer.decode(answer, output_offsets=True, skip_special_tokens=True)["offsets"]
                    assert [(one["text"], one["timestamp"]) for one in found] == [
                        (f" {name}", pytest.approx(times, abs=0.0101)) for name, times in expected
                    ]


def written_targets(data, whisper, batches=None):
    return [
        whisper.decode([batch.prev_output_tokens[place, 0], *batch.targets[place, :length]])
        for batch in batches or epoch_of(data, 0)
        for place, length in enumerate(batch.target_lengths)
    ]


@pytest.mark.parametrize("prompt", [PROMPT, "<|en|><|transcribe|>"])
def test_each_is_used_with_its_probability_and_the_prompt_says_so(root, whisper, prompt):
    write_talks(root, "train", [200], lengths=(0.1, 0.2), pauses=(0, 0.05))
    options = whisper_options(root) | {"prompt": prompt, "val": "train"}
    data = joining(root, 0.3, {"timestamps": 0.7, "previous_text": 0.2}, **options)
    targets = [one for epoch in range(3) for one in written_targets(data, whisper, epoch_of(data, epoch))]
    assert all(("<|transcribe|><|0.00|> t" in one) != ("<|transcribe|><|notimestamps|> t" in one) for one in targets)
    assert np.mean(["<|0.00|>" in one for one in targets]) == pytest.approx(0.7, abs=0.07)
    assert np.mean([one.startswith("<|startofprev|>") for one in targets]) == pytest.approx(0.2, abs=0.07)
    plain = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> t"
    assert all(one.startswith(plain) for one in written_targets(data, whisper, list(data.val_dataloader())))


def test_overlaps_share_their_timestamps_and_chinese_has_no_spaces(root, whisper):
    write_spans(root, [("你好", 1, 3), ("再见", 2.5, 4), ("a", 4.004, 5)], speaker=list("PQP"))
    data = joining(root, long_form={"timestamps": 1}, **whisper_options(root))
    assert written_targets(data, whisper)[0].endswith("<|0.00|>你好再见<|3.00|><|3.00|> a<|4.00|><|endoftext|>")
    assert data.batch_at(index=0).texts == ["你好再见 a"]


def test_a_target_keeps_to_whispers_448_tokens_and_to_the_caps(root, whisper):
    texts = ["q" * count for count in (100, 100, 100, 100, 100, 300, 442, 50, 50)]
    write_spans(root, in_turn(texts))
    options = whisper_options(root) | {"batching": {"max_tokens": 900}}
    data = joining(root, long_form={"timestamps": 1, "previous_text": 1}, **options)
    for epoch in range(3):
        batches = epoch_of(data, epoch)
        assert sorted(itertools.chain(*windows_of(batches))) == sorted(texts)
        assert all(batch.targets.shape[1] < 448 and batch.targets.numel() <= 900 for batch in batches)
        assert max(int(batch.prompt_lengths.max()) for batch in batches) <= 223 + 3
        assert any(one.startswith("<|startofprev|>qqq") for one in written_targets(data, whisper, batches))


def test_text_that_is_left_out_is_never_the_previous_text(root, whisper):
    write_spans(root, [*in_turn("abc"), ("d", 9, 10)])
    source = Source("train", where="text != 'b'")
    data = joining(root, long_form={"previous_text": 1}, train=source, **whisper_options(root))
    assert sorted(one.partition("<|startoft")[0] for one in written_targets(data, whisper)) == [
        "",
        "",
        "<|startofprev|> c",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"targets": "ctc", "batching": {"max_tokens": 150}},
        {"batching": {"packed": True, "max_seconds": 70}},
        {
            "features": "whisper",
            "batching": {"pad_to_seconds": 30},
            "augment": [{"_target_": "speech_datamodule.Speed"}],
        },
    ],
)
def test_other_models_get_every_segment_within_their_caps(root, options):
    rows = write_talks(root, "train", [30, 11])
    batches = epoch_of(joining(root, **options), 1)
    assert sorted(itertools.chain(*windows_of(batches))) == sorted(rows)
    assert max(batch.targets.numel() for batch in batches) <= options["batching"].get("max_tokens", 10_000)


def test_prediction_is_not_joined(root):
    write_spans(root, in_turn("abc"))
    assert sorted(windows_of(joining(root, predict="train").predict_dataloader())) == [["a"], ["b"], ["c"]]


def test_it_resumes_from_every_step(root, whisper, tmp_path):
    write_talks(root, "train", [22, 9], lengths=(0.2, 0.8))

    def make(workers):
        options = whisper_options(root) | {"batching": {"max_rows": 3}, "loader": {"num_workers": workers}}
        return joining(root, 3, {"timestamps": 0.5, "previous_text": 0.5}, **options)

    assert assert_resumes_from_every_step(make, tmp_path) >= 8


def test_an_epoch_goes_on_after_a_change_only_if_its_windows_are_the_same(root, tmp_path):
    rows = write_talks(root, "train", [40], lengths=(0.2, 0.8))
    saver = SaveAt(tmp_path, most=2)
    before = fit(joining(root, 3, batching={"max_rows": 2}), max_steps=2, callbacks=[saver])
    path = list(saver.saved)[-1]
    after = fit(joining(root, 3, batching={"max_rows": 3}, on_change="continue"), path, max_epochs=1)
    assert sorted(itertools.chain(*windows_of(before.batches() + after.batches()))) == sorted(rows)
    (root / "bad.txt").write_text("train0x20\n")
    for changes in ({"filter": {"exclude": "bad.txt"}}, {"long_form": {"seconds": None}}):
        with pytest.raises(CheckpointError, match="in another way"):
            fit(joining(root, 3, on_change="continue", **changes), path, max_epochs=1)
    restored = SpeechToTextDataModule.from_checkpoint(path, loader={"num_workers": 0})
    assert_same_batches(epoch_of(restored, 0)[:2], before.batches())


def test_the_commands_work_or_refuse(root, tmp_path):
    write_talks(root, "train", [12], lengths=(0.5, 0.8))
    data = joining(root, 3)
    assert not check(data, tmp_path / "found")[1]
    inspect(data, tmp_path / "page.html")
    assert "train0x" in (tmp_path / "page.html").read_text()
    with pytest.raises(SettingsError, match="unrelated clips"):
        pack(data, tmp_path / "pack")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"long_form": {"timestamps": 0.5}}, "Whisper's tokenizer"),
        ({"long_form": {"timestamps": 0.5, "seconds": 40}}, "30 or less"),
        ({"long_form": {"timestamps": 1}, "augment": [{"_target_": "speech_datamodule.Speed"}]}, "shift the audio"),
        ({"batching": {"pad_to_seconds": 20}}, "20 or less"),
        ({"batching": {"max_tokens": 8}}, "with more tokens than"),
        ({"features": "fbank", "normalize": "speaker"}, "several speakers"),
    ],
)
def test_settings_that_cannot_work_are_refused(root, options, message):
    write_spans(root, in_turn("abcdefg"))
    with pytest.raises(SettingsError, match=message):
        joining(root, **options).train_dataloader()


def test_text_that_has_timestamps_is_refused(root, whisper):
    write_spans(root, in_turn(["a", "<|0.00|> b<|1.00|>"]))
    with pytest.raises(SettingsError, match=r"train1.*writes its own"):
        joining(root, **whisper_options(root) | {"prompt": "<|en|>"}).train_dataloader()
