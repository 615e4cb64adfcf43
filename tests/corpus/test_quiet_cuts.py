import itertools
import json
import os

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, Windows
from speech_datamodule.corpus.quiet_cuts import quietest
from speech_datamodule.storage.clips import SoundClip
from tests.corpus.test_windows import windows_of
from tests.support.corpora import module, noise, write_split
from tests.support.extraction import Extractor, extract
from tests.support.jobs import run_ranks

RATE = 16000
SEARCH = {"seconds": 10, "search_seconds": 4}


@pytest.fixture
def root(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.3, 0.4])
    (root / "talks").mkdir()
    return root


def with_pauses(seconds, pauses, rate=RATE):
    sound = noise(round(seconds * rate))
    for start, end in pauses:
        sound[round(start * rate) : round(end * rate)] //= 200
    return sound


def starts_of(root, **options):
    return [start for _, start, _ in windows_of(root, **{"windows": SEARCH} | options)]


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_each_cut_is_in_the_pause_that_is_within_reach(root, rate):
    pauses = [(7, 7.4), (15.5, 15.8), (22, 24)]
    soundfile.write(root / "talks/a.flac", with_pauses(30, [(3, 5), *pauses], rate), rate)
    for cut, (start, end) in zip(starts_of(root)[1:], pauses, strict=True):
        assert start + 0.05 < cut < end - 0.05


@pytest.mark.parametrize("seed", range(8))
def test_windows_cover_the_row_and_keep_their_limits(root, seed):
    random = np.random.default_rng(seed)
    size = [0.5, 2, 3, 5][seed % 4]
    overlap = 0 if seed < 4 else round(random.uniform(0.1, 0.7) * size, 2)
    sounds = {}
    for number in range(12):
        seconds = size * random.uniform(0.8, 4)
        sounds[f"{number}.wav"] = with_pauses(seconds, [(at, at + 0.2) for at in random.uniform(0, seconds, 4)])
        soundfile.write(root / f"talks/{number}.wav", sounds[f"{number}.wav"], RATE)
    windows = Windows(seconds=size, overlap_seconds=overlap, search_seconds=(size - overlap) / 2)
    by_name = itertools.groupby(windows_of(root, windows=windows), lambda window: window[0])
    found = {name: [(round(start * RATE), inputs) for _, start, inputs in own] for name, own in by_name}
    assert found.keys() == sounds.keys()
    for name, own in found.items():
        ends = [start + len(inputs) for start, inputs in own]
        assert [start for start, _ in own] == [0, *(end - round(overlap * RATE) for end in ends[:-1])]
        assert ends[-1] == len(sounds[name])
        for start, inputs in own:
            assert min(1, size / 2) * RATE <= len(inputs) <= size * RATE
            assert np.array_equal(inputs * 32768, sounds[name][start : start + len(inputs)])


@pytest.mark.parametrize("spoil", ["nothing", "offset", "hum", "hiss", "quiet"])
def test_a_long_pause_wins_over_deeper_dips(spoil):
    sound = with_pauses(5, [(1, 1.5)]) / 32768
    for start in (0.4, 2.5, 4):
        sound[int(start * RATE) : int((start + 0.08) * RATE)] = 0
    if spoil == "offset":
        sound += 0.5
    elif spoil == "hum":
        sound += 0.5 * np.sin(np.arange(len(sound)) * 2 * np.pi * 50 / RATE)
    elif spoil == "hiss":
        sound += noise(len(sound), 1) / 32768
    elif spoil == "quiet":
        sound /= 1000
    assert 1.1 < quietest(sound.astype(np.float32), RATE, 0, len(sound)) / RATE < 1.4


def test_the_silence_of_a_splice_wins_over_a_longer_pause_in_a_room():
    sound = with_pauses(5, [(1, 1.5)]) / 32768
    sound[3 * RATE : int(3.2 * RATE)] = 0
    assert 3.05 < quietest(sound.astype(np.float32), RATE, 0, len(sound)) / RATE < 3.15


def test_with_no_pause_windows_stay_full(root):
    soundfile.write(root / "talks/a.wav", np.zeros(int(20.5 * RATE)), RATE)
    assert starts_of(root) == [0, 10, 19.5]


def test_only_the_searched_stretches_are_decoded_and_only_until_the_file_changes(root, monkeypatch):
    decoded = []
    part = SoundClip.part
    monkeypatch.setattr(SoundClip, "part", lambda clip, start, count: decoded.append(count) or part(clip, start, count))

    def seconds_decoded():
        decoded.clear()
        module(root, predict="talks", features="waveform", normalize=None, windows=SEARCH).predict_dataloader()
        return sum(decoded) / RATE

    soundfile.write(root / "talks/a.wav", with_pauses(15, [(7, 7.4)]), RATE)
    assert 4 <= seconds_decoded() <= 5 and seconds_decoded() == 0
    soundfile.write(root / "talks/a.wav", with_pauses(15, [(9, 9.4)]), RATE)
    assert 9 < starts_of(root)[1] < 9.4


def test_a_span_is_searched_from_its_own_start(root):
    soundfile.write(root / "a.wav", with_pauses(30, [(7, 7.4), (13, 13.4)]), RATE)
    (root / "m.csv").write_text("id,audio,start,duration\na,a.wav,5,15\n")
    assert 8 < starts_of(root, predict="m.csv")[1] < 8.4


def test_a_row_that_cannot_be_read_stays_bad_until_it_is_mended(root, caplog):
    sound = with_pauses(15, [(7, 7.4)])
    soundfile.write(root / "a.wav", sound, RATE)
    (root / "m.csv").write_text("id,audio,duration\na,a.wav,15\nb,b.wav,15\n")
    with pytest.raises(DataError, match=r"b\.wav"):
        starts_of(root, predict="m.csv")
    assert len(starts_of(root, predict="m.csv", on_error="skip")) == 2
    assert "1 row(s), such as b.wav, could not be searched" in caplog.text
    soundfile.write(root / "b.wav", sound, RATE)
    starts = starts_of(root, predict="m.csv")
    assert starts[2:] == starts[:2] and 7 < starts[1] < 7.4


def test_stored_features_are_refused(root):
    np.save(root / "a.npy", np.zeros((1500, 80), np.float32))
    (root / "m.tsv").write_text("id\taudio\tn_frames\na\ta.npy\t1500\n")
    with pytest.raises(DataError, match=r"stored features.*search_seconds to 0"):
        starts_of(root, predict="m", features="fbank", normalize="none")


@pytest.mark.parametrize("options", [{"seconds": None}, {"seconds": 5}, {"seconds": 7, "overlap_seconds": 2}])
def test_a_search_that_a_window_has_no_room_for_is_refused(options):
    with pytest.raises(DataError, match=r"data\.windows\.search_seconds"):
        Windows(search_seconds=3, **options)


def test_an_output_that_says_nothing_of_a_search_was_cut_at_fixed_times(root, tmp_path):
    soundfile.write(root / "talks/a.wav", with_pauses(45, [(7, 7.4)]), RATE)
    with pytest.raises(KeyError):
        extract(root, "out", Extractor(stop=(0, 1, None)), "talks", windows={"seconds": 10})
    saved = json.loads((tmp_path / "out/UNFINISHED").read_text())
    del saved["origin"]["sets"][0]["settings"]["windows"]["search_seconds"]
    (tmp_path / "out/UNFINISHED").write_text(json.dumps(saved))
    with pytest.raises(DataError, match=r"another run: data\.windows\.search_seconds was 0"):
        extract(root, "out", None, "talks", windows=SEARCH)
    extract(root, "out", Extractor(tmp_path / "log"), "talks", windows={"seconds": 10})
    assert len((tmp_path / "log").read_text().split()) < 5 and not (tmp_path / "out/UNFINISHED").exists()


def predict_with_own_cache(root):
    cache = root.parent / f"cache{os.environ['RANK']}"
    output = extract(root, root.parent / "out.jsonl", None, "talks", windows=SEARCH, cache_dir=cache)
    return [(line["start"], line["end"]) for line in map(json.loads, output.read_text().splitlines())]


@pytest.mark.long
def test_ranks_with_their_own_caches_make_the_same_cuts(root):
    soundfile.write(root / "talks/a.flac", with_pauses(90, [(at, at + 0.3) for at in range(1, 90, 3)], 44100), 44100)
    starts = starts_of(root)
    assert run_ranks(2, predict_with_own_cache, root) == [list(itertools.pairwise([*starts, 90]))] * 2


@pytest.mark.parametrize("decibels", [None, 10])
def test_few_cuts_fall_inside_real_utterances(root, reference, decibels):
    random = np.random.default_rng(0)
    parts = []
    for path in sorted((reference / "prompts/audio/en").iterdir())[::2]:
        speech = soundfile.read(path, dtype="float32")[0]
        loud = np.flatnonzero(abs(speech) > abs(speech).max() / 100)
        # So that a pause is always within reach.
        if loud[-1] - loud[0] < 3.9 * RATE:
            parts += [speech[loud[0] : loud[-1]], np.zeros(int(random.uniform(0.3, 1) * RATE), np.float32)]
    sound = np.concatenate(parts)
    if decibels:
        sound = sound + random.normal(0, sound.std() / 10 ** (decibels / 20), len(sound))
    soundfile.write(root / "talks/a.wav", sound / 2, RATE)
    edges = np.cumsum(list(map(len, parts))) / RATE

    def share_inside(search):
        cuts = starts_of(root, windows={"seconds": 8, "search_seconds": search})[1:]
        assert len(cuts) > 30
        return np.mean(np.searchsorted(edges, cuts) % 2 == 0)

    assert share_inside(4) < 0.05 and share_inside(0) > 0.4
