"""Cuts that Lhotse itself made and saved, against what it loads from them."""

import json
import re

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.shar import SharWriter

from speech_datamodule import DataError, SpeechToTextDataModule, Waveform, read_manifest
from tests.support.corpora import assert_same_batches, module
from tests.support.pairs import audio_module
from tests.support.tools import pack

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__", "ignore:Found cut with")

# Lhotse resamples with a short filter and we with a long one, so sound that is resampled is close but not equal.
LEAST_DB = 55
# The filters ring differently where a span was cut off, and one may end a sample before the other.
EDGE_SECONDS, LEAST_DB_WITH_EDGES = 0.01, 27
# Chosen to fall between samples and between frames, at one rate or another.
SPANS = [(0, 0.3), (0.01, 0.25), (0.1234, 0.33331), (0.25003, 0.41), (0.30719, 0.2001), (0.4501, 0.35006)]

PROGRAMS = {
    "down": (44100, lambda cut: cut.resample(16000)),
    "down by half": (16000, lambda cut: cut.resample(8000)),
    "up": (8000, lambda cut: cut.resample(16000)),
    "down, up": (16000, lambda cut: cut.resample(8000).resample(16000)),
    "slower": (16000, lambda cut: cut.perturb_speed(0.9)),
    "faster": (16000, lambda cut: cut.perturb_speed(1.1)),
    "slower, between rates": (22050, lambda cut: cut.perturb_speed(0.90002)),
    "slower, faster": (16000, lambda cut: cut.perturb_speed(0.9).perturb_speed(1.1)),
    "down, slower": (44100, lambda cut: cut.resample(16000).perturb_speed(0.9)),
    "faster, down": (22050, lambda cut: cut.perturb_speed(1.1).resample(16000)),
    "faster, up": (8000, lambda cut: cut.perturb_speed(1.1).resample(16000)),
    "up, faster, quieter": (8000, lambda cut: cut.resample(16000).perturb_speed(1.1).perturb_volume(0.3)),
}
WRITERS = [lhotse.LilcomChunkyWriter, lhotse.LilcomFilesWriter, lhotse.NumpyFilesWriter]


def tones(folder, rate=16000, samples=None, pitches=None):
    """By default they are low enough for every rate here, and there is an odd number of samples."""
    samples, random = samples or rate + 101, np.random.default_rng(rate)
    pitches = random.uniform(100, 1500, 12) if pitches is None else np.array(pitches)
    phases = 2 * np.pi * (np.outer(np.arange(samples) / rate, pitches) + random.random(len(pitches)))
    # The slow swell keeps one frame from being like the next.
    swell = 0.6 + 0.3 * np.sin(np.arange(samples) / rate * 17)
    soundfile.write(path := folder / f"tones-{rate}-{samples}.wav", np.sin(phases).mean(axis=1) * swell, rate)
    return Recording.from_file(path)


def supervisions(recording, spans=SPANS):
    return [SupervisionSegment(f"s{n}", recording.id, *span, text=f"span {n}") for n, span in enumerate(spans)]


def spoken(cut):
    cut.supervisions = supervisions(cut.recording, [(0, cut.duration)])
    return cut


def whole(folder, *arguments, **options):
    return spoken(tones(folder, *arguments, **options).to_cut())


def truncated(cut, spans=SPANS):
    return [spoken(cut.truncate(offset=start, duration=seconds)) for start, seconds in spans]


def trimmed(cut):
    return list(cut.trim_to_supervisions(keep_overlapping=False))


def with_features(cut, folder, writer=lhotse.LilcomChunkyWriter, **options):
    with writer(folder / f"{writer.name}-{cut.id}") as storage:
        return cut.compute_and_store_features(lhotse.Fbank(lhotse.FbankConfig(**options)), storage)


def save(folder, cuts):
    """Returns the cuts as Lhotse reads them back."""
    CutSet.from_cuts(cut.with_id(f"c{n}") for n, cut in enumerate(cuts)).to_file(folder / "cuts.jsonl.gz")
    return list(CutSet.from_file(folder / "cuts.jsonl.gz"))


def data(folder, name="cuts.jsonl.gz", source="auto", **options):
    options = {"normalize": "none", "manifest": {"lhotse_source": source}, "cache_dir": folder / "cache"} | options
    return module(folder, train=name, val=name, **options)


def rows_in(loader):
    return {
        name: values[:length].numpy().copy()
        for batch in loader
        for name, values, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True)
    }


def served(folder, *arguments, **options):
    return rows_in(data(folder, *arguments, **options).val_dataloader())


def pairs_of_audio(folder, cuts, name="cuts.jsonl.gz", **options):
    """Our samples and Lhotse's for each cut, which must be as many."""
    ours = served(folder, name, features=Waveform(sample_rate=cuts[0].sampling_rate), **options)
    theirs = {cut.id: cut.load_audio()[0] for cut in cuts}
    assert {name: len(row) for name, row in ours.items()} == {name: len(row) for name, row in theirs.items()}
    return [(ours[name], theirs[name]) for name in theirs]


def decibels(ours, theirs):
    return 10 * np.log10(np.sum(theirs**2) / max(np.sum((ours - theirs) ** 2), 1e-30))


def assert_equal_audio(folder, cuts, *arguments, **options):
    for ours, theirs in pairs_of_audio(folder, cuts, *arguments, **options):
        np.testing.assert_array_equal(ours, theirs)


def assert_close_audio(folder, cuts, *arguments):
    edge = round(EDGE_SECONDS * cuts[0].sampling_rate)
    for ours, theirs in pairs_of_audio(folder, cuts, *arguments):
        first, last = np.flatnonzero(theirs)[[0, -1]]
        inside = slice(first + edge, last - edge)
        assert decibels(ours[inside], theirs[inside]) > LEAST_DB
        assert decibels(ours, theirs) > LEAST_DB_WITH_EDGES


def assert_equal_features(folder, cuts, *arguments, tolerance=0, **options):
    ours = served(folder, *arguments, **options)
    assert ours.keys() == {cut.id for cut in cuts}
    for cut in cuts:
        theirs = cut.load_features().astype(np.float32)
        torch.testing.assert_close(ours[cut.id], theirs, rtol=0, atol=tolerance)


# Audio


@pytest.mark.parametrize("rate", [16000, 22050])
def test_cuts_with_no_transform_are_equal(tmp_path, rate):
    cut = whole(tmp_path, rate)
    long = lhotse.fastcopy(cut, supervisions=supervisions(cut.recording))
    assert_equal_audio(tmp_path, save(tmp_path, [cut, *truncated(cut), *trimmed(long)]))


def test_volume_is_equal_and_is_not_clipped(tmp_path):
    cuts = [cut := whole(tmp_path), *truncated(cut)]
    cuts = save(tmp_path, [cut.perturb_volume(factor) for cut in cuts for factor in (0.125, 1.7, 8)])
    assert cuts[2].load_audio().max() > 1
    assert_equal_audio(tmp_path, cuts)


@pytest.mark.parametrize("program", PROGRAMS)
def test_transforms_give_lhotses_lengths_and_sound(tmp_path, program):
    rate, alter = PROGRAMS[program]
    cut = whole(tmp_path, rate)
    long = lhotse.fastcopy(cut, supervisions=supervisions(cut.recording))
    cut_first = map(alter, [*truncated(cut), *trimmed(long)])
    altered_first = [*truncated(alter(cut)), *trimmed(alter(long))]
    assert_close_audio(tmp_path, save(tmp_path, [alter(cut), *cut_first, *altered_first]))


@pytest.mark.parametrize(
    ("rate", "lost", "alter"),
    [
        (16000, 6000, lambda cut: cut.resample(8000).resample(16000)),
        (8000, 3950, lambda cut: cut.perturb_speed(1.25).resample(16000)),
        (16000, 7900, lambda cut: cut.perturb_speed(1.25).perturb_speed(0.8)),
    ],
)
def test_what_a_lower_rate_on_the_way_loses_stays_lost(tmp_path, rate, lost, alter):
    cuts = save(tmp_path, [alter(whole(tmp_path, rate, pitches=[500, lost * 0.95]))])
    ((ours, theirs),) = pairs_of_audio(tmp_path, cuts)
    for samples in (ours, theirs):
        power = np.abs(np.fft.rfft(samples * np.hanning(len(samples)))) ** 2
        assert power[len(power) // 4 :].sum() < 0.01 * power.sum()


@pytest.mark.parametrize("speed", [None, 0.9])
def test_supervisions_beside_their_recordings(tmp_path, speed):
    recording = tones(tmp_path, 22050)
    recording = recording.perturb_speed(speed) if speed else recording
    # At this rate, an odd number of hundredths of a second is half way between two samples.
    segments = supervisions(recording, [(0.01, 0.25), (0.03, 0.29), (0.05, 0.31), (0.2, 0.4)])
    RecordingSet.from_recordings([recording]).to_file(tmp_path / "recordings.jsonl.gz")
    SupervisionSet.from_segments(segments).to_file(tmp_path / "supervisions.jsonl.gz")
    cuts = [lhotse.MonoCut(one.id, one.start, one.duration, 0, recording=recording) for one in segments]
    (assert_close_audio if speed else assert_equal_audio)(tmp_path, cuts, "supervisions.jsonl.gz")


def test_a_transformed_cut_is_served_at_the_rate_that_is_asked_for(tmp_path):
    (cut,) = save(tmp_path, [whole(tmp_path, 22050, 22050).perturb_speed(0.9)])
    ours, theirs = served(tmp_path, features="waveform")["c0"], cut.resample(16000).load_audio()[0]
    assert len(ours) == len(theirs) and decibels(ours[160:-160], theirs[160:-160]) > LEAST_DB


@pytest.mark.parametrize("rate", [16000, 22050])
@pytest.mark.parametrize("direction", ["left", "right", "both"])
def test_padded_audio_is_equal(tmp_path, direction, rate):
    spans = truncated(whole(tmp_path, rate))
    cuts = [cut.pad(duration=seconds, direction=direction) for cut in spans for seconds in (0.5, 0.61)]
    twice = spans[1].pad(num_samples=rate // 2 + 1, direction=direction).pad(duration=0.8, direction="left")
    for ours, theirs in pairs_of_audio(tmp_path, save(tmp_path, [*cuts, twice])):
        np.testing.assert_array_equal(ours[:-1], theirs[:-1])
        # Where rounding leaves the whole one sample short, Lhotse mirrors the sound and we add silence.
        may_be_short = (direction, rate) == ("left", 22050)
        assert ours[-1] == theirs[-1] or (may_be_short and (ours[-1], theirs[-1]) == (0, theirs[-3]))


@pytest.mark.parametrize("direction", ["left", "right", "both"])
def test_padding_before_or_after_a_transform(tmp_path, direction):
    spans = truncated(whole(tmp_path))
    altered_first = [cut.perturb_speed(0.9).perturb_volume(2).pad(duration=0.6, direction=direction) for cut in spans]
    padded_first = [cut.pad(duration=0.6, direction=direction).perturb_speed(1.1) for cut in spans]
    assert_close_audio(tmp_path, save(tmp_path, [*altered_first, *padded_first]))


def test_a_padded_cut_keeps_its_text_and_speaker(tmp_path):
    cut = whole(tmp_path)
    cut.supervisions[0].speaker = "ann"
    save(tmp_path, [cut.pad(duration=2, direction="both")])
    (batch,) = data(tmp_path, features="waveform", extras=["speaker"]).val_dataloader()
    assert (batch.texts, batch.extras) == (["span 0"], {"speaker": ["ann"]})


# Stored features


@pytest.mark.parametrize("writer", WRITERS)
def test_stored_features_are_equal(tmp_path, writer):
    long = with_features(whole(tmp_path, 16000, 179_779), tmp_path, writer)
    assert long.num_frames > 1000
    # Lhotse's chunks hold 500 frames.
    across_chunks = [(4.9, 0.3), (4.5, 0.5), (5, 0.5), (4.995, 5.2), (9.99, 1.2), (10.5, None), (0.005, None)]
    of_a_span = with_features(truncated(long.drop_features())[3], tmp_path, writer)
    of_slower = with_features(whole(tmp_path).perturb_speed(0.9), tmp_path, writer)
    cuts = [long, *truncated(long, SPANS + across_chunks), of_a_span, *truncated(of_a_span, [(0.105, 0.2)]), of_slower]
    assert_equal_features(tmp_path, save(tmp_path, cuts), source="features")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_that_rounds_to_one_frame_past_its_features_repeats_the_last(tmp_path, writer):
    cut = with_features(whole(tmp_path, 16000, 8064), tmp_path, writer)
    (cut,) = save(tmp_path, truncated(cut, [(0.007, None)]))
    np.testing.assert_array_equal(*cut.load_features()[-2:])
    assert_equal_features(tmp_path, [cut], source="features")


def test_features_keep_their_own_frame_shift_and_width(tmp_path):
    cut = with_features(whole(tmp_path), tmp_path, frame_shift=0.02, num_filters=23)
    cuts = save(tmp_path, [cut, *truncated(cut), cut.pad(duration=1.5)])
    assert_equal_features(tmp_path, cuts, source="features", features={"num_mel_bins": 23})


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("direction", ["left", "right"])
def test_padded_features_are_equal(tmp_path, direction, writer):
    spans = truncated(with_features(whole(tmp_path), tmp_path, writer), [*SPANS, (0.1, 0.304)])
    cuts = [cut.pad(duration=seconds, direction=direction) for cut in spans for seconds in (0.5, 0.607)]
    cuts = save(tmp_path, [*cuts, spans[0].pad(num_frames=70, direction=direction, pad_feat_value=-3.0)])
    # Lhotse pads on the left by adding energies, which moves the quietest bins a little.
    assert_equal_features(tmp_path, cuts, source="features", tolerance=2e-3 if direction == "left" else 0)


def test_features_padded_on_both_sides_differ_only_in_the_paddings_value(tmp_path):
    spans = truncated(with_features(whole(tmp_path), tmp_path))
    cuts = save(tmp_path, [cut.pad(duration=0.6, direction="both") for cut in spans])
    rows, stated = served(tmp_path, source="features"), np.float32(cuts[0].tracks[0].cut.feat_value)
    for cut, span in zip(cuts, spans, strict=True):
        ours, theirs = rows[cut.id], cut.load_features()
        assert ours.shape == theirs.shape
        # Lhotse adds the energy of one side's padding to the other's, which raises it by up to log 2.
        is_padding = (theirs < stated + np.log(2) + 1e-4).all(axis=1)
        assert is_padding[0] and is_padding[-1] and (ours[is_padding] == stated).all()
        np.testing.assert_array_equal(ours[~is_padding], span.load_features())
        np.testing.assert_allclose(ours[~is_padding], theirs[~is_padding], rtol=0, atol=4e-3)


def test_features_are_read_where_there_is_no_recording(tmp_path):
    cut = with_features(whole(tmp_path), tmp_path)
    cuts = save(tmp_path, [one.drop_recording() for one in (cut, *truncated(cut), cut.pad(duration=1.5))])
    next(tmp_path.glob("*.wav")).unlink()
    assert_equal_features(tmp_path, cuts)


@pytest.mark.parametrize(("source", "notes"), [("auto", 1), ("recording", 0)])
def test_the_recording_comes_before_features_and_the_log_says_so_unless_that_was_asked_for(
    tmp_path, caplog, source, notes
):
    cuts = save(tmp_path, truncated(with_features(whole(tmp_path), tmp_path)))
    # The second time, the manifest comes from the cache.
    for _ in range(2):
        caplog.clear()
        assert_equal_audio(tmp_path, cuts, source=source)
        assert len(re.findall("cuts.jsonl.gz has stored features, which are ignored", caplog.text)) == notes


def test_one_cache_serves_both_sources_of_a_manifest(tmp_path, caplog):
    cuts = save(tmp_path, [with_features(whole(tmp_path), tmp_path)])
    assert_equal_features(tmp_path, cuts, source="features")
    assert_equal_audio(tmp_path, cuts, source="recording")
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(
    ("drop", "options", "message"),
    [
        ("drop_features", {"source": "features"}, "id 'c0': it has no stored features.*lhotse_source=recording"),
        ("drop_recording", {"source": "recording"}, "id 'c0': it has no recording.*lhotse_source=features"),
        ("drop_recording", {"features": "waveform"}, "stored features, but the input is set to the waveform"),
    ],
)
def test_asking_for_what_the_cuts_lack(tmp_path, drop, options, message):
    save(tmp_path, [getattr(with_features(whole(tmp_path), tmp_path), drop)()])
    with pytest.raises(DataError, match=message):
        served(tmp_path, **options)


@pytest.mark.parametrize("fields", [{"features": "lilcom"}, {"features": "numpy", "recording": "flac"}])
def test_shar_with_features(tmp_path, fields):
    cut = with_features(whole(tmp_path), tmp_path)
    cuts = save(tmp_path, [cut, *truncated(cut)])
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", fields=fields, shard_size=4)
    cuts = list(CutSet.from_shar(in_dir=tmp_path / "shar"))
    for file in (*tmp_path.glob("*.wav"), *tmp_path.glob("*.lca")):
        file.unlink()
    assert_equal_features(tmp_path, cuts, "shar", source="features")
    if "recording" in fields:
        assert_equal_audio(tmp_path, cuts, "shar")


def test_shar_holds_audio_that_is_transformed_already(tmp_path):
    cuts = save(tmp_path, [cut.perturb_speed(0.9).perturb_volume(0.5) for cut in truncated(whole(tmp_path))])
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", fields={"recording": "flac"})
    assert_equal_audio(tmp_path, list(CutSet.from_shar(in_dir=tmp_path / "shar")), "shar")


# Crops, packs and workers


def assorted_audio(folder):
    span = truncated(whole(folder))[3]
    return [
        span,
        span.pad(duration=1, direction="both"),
        span.perturb_volume(0.5).pad(duration=0.7, direction="left"),
        span.perturb_speed(1.1),
        span.perturb_speed(0.9).pad(duration=0.7),
        span.resample(8000).resample(16000),
        whole(folder, 44100).resample(16000).perturb_speed(0.9),
    ]


def assorted_features(folder):
    cut = with_features(whole(folder, 16000, 90_000), folder)
    span, across = truncated(cut, [(0.1, 0.304), (4.8, 0.5)])
    in_numpy = with_features(whole(folder), folder, lhotse.NumpyFilesWriter)
    padded = [span.pad(duration=0.607, direction=direction) for direction in ("left", "right")]
    return [span, across, *padded, in_numpy, *truncated(in_numpy)[2:4]]


def test_a_random_crop_is_that_part_of_the_whole_row(tmp_path):
    cuts = {cut.id: cut.load_audio()[0] for cut in save(tmp_path, assorted_audio(tmp_path))}
    rows = served(tmp_path, features="waveform")
    starts = {name: set() for name in cuts}
    for seed in range(6):
        crops = audio_module(tmp_path, train="cuts.jsonl.gz", crop={"samples": 3000}, seed=seed)
        for batch in crops.train_dataloader():
            for name, start, crop in zip(batch.ids, batch.starts.tolist(), batch.inputs.numpy(), strict=True):
                starts[name].add(start)
                torch.testing.assert_close(crop, rows[name][start : start + 3000], rtol=0, atol=1e-5)
                if name in ("c0", "c1", "c2"):
                    np.testing.assert_array_equal(crop, cuts[name][start : start + 3000])
                elif (theirs := cuts[name][start : start + 3000]).any():
                    assert decibels(crop, theirs) > LEAST_DB_WITH_EDGES
    assert all(len(seen) > 3 for seen in starts.values())


@pytest.mark.parametrize(
    ("make", "options", "content"),
    [
        (assorted_audio, {"features": "waveform"}, "audio"),
        (assorted_audio, {}, "features"),
        (assorted_features, {"source": "features"}, "features"),
    ],
)
def test_a_pack_gives_the_same_rows(tmp_path, make, options, content):
    save(tmp_path, make(tmp_path))
    (manifest,) = pack(data(tmp_path, **options), tmp_path / "packed", content=content).values()
    assert_same_batches(
        data(manifest.parent, manifest.name, **options).val_dataloader(), data(tmp_path, **options).val_dataloader()
    )


@pytest.mark.parametrize(("make", "source"), [(assorted_audio, "recording"), (assorted_features, "features")])
def test_a_worker_gives_the_same_batches(tmp_path, make, source):
    cuts = save(tmp_path, make(tmp_path))
    in_worker, here = (
        list(data(tmp_path, source=source, batching={"max_rows": 3}, loader={"num_workers": n}).train_dataloader())
        for n in (1, 0)
    )
    assert sum(map(len, in_worker)) == len(cuts)
    assert_same_batches(in_worker, here)


# What is refused


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda cut: cut.mix(cut, snr=10), "a MixedCut that is more than one padded cut"),
        (lambda cut: cut.append(cut), "a MixedCut that is more than one padded cut"),
        (lambda cut: cut.pad(duration=2).mix(cut, offset_other_by=0.5), "a MixedCut that is more than one padded cut"),
        (lambda cut: cut.reverb_rir(cut.recording), r"the transforms \['ReverbWithImpulseResponse'\]"),
        (lambda cut: cut.perturb_speed(0.9).perturb_tempo(1.1), r"the transforms \['Tempo'\]"),
        (lambda cut: cut.normalize_loudness(-20), r"the transforms \['LoudnessNormalization'\]"),
        (lambda cut: cut.perturb_tempo(1.1).pad(duration=2), r"the transforms \['Tempo'\]"),
    ],
)
def test_mixes_and_other_transforms_are_refused_by_name(tmp_path, alter, message):
    save(tmp_path, [cut := whole(tmp_path), alter(cut)])
    with pytest.raises(DataError, match=f"cuts.jsonl.gz.*id 'c1': it uses {message}.*save_audios"):
        served(tmp_path, features="waveform")


def test_features_padded_with_two_values_are_refused(tmp_path):
    cut = with_features(whole(tmp_path), tmp_path)
    save(tmp_path, [cut.pad(duration=1.5, pad_feat_value=-3.0).pad(duration=2, direction="left", pad_feat_value=-5.0)])
    with pytest.raises(DataError, match=r"padding with the different values \[-5.0, -3.0\]"):
        served(tmp_path, source="features")


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("source", ["recording", "features"])
@pytest.mark.parametrize(("duration", "found"), [(None, "missing or null"), ("0.3", "'0.3', which is not a number")])
def test_a_duration_that_is_no_number_is_named_and_costs_only_its_row(tmp_path, duration, found, source, place):
    cuts = save(tmp_path, truncated(with_features(whole(tmp_path), tmp_path))[:3])
    records = [cut.to_dict() for cut in cuts]
    records[place]["duration"] = duration
    (tmp_path / "bad.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"source": source} | ({"features": "waveform"} if source == "recording" else {})

    with pytest.raises(DataError) as raised:
        served(tmp_path, "bad.jsonl", **options)
    message = str(raised.value).replace(str(tmp_path), "")
    assert "bad.jsonl" in message and f"line {place + 1}, id 'c{place}': its duration is {found}. Fix" in message
    assert not re.search(r"Error|NoneType|operand|'str'|'float'", message)

    del cuts[place]
    check = assert_equal_audio if source == "recording" else assert_equal_features
    check(tmp_path, cuts, "bad.jsonl", source=source, on_error="skip")


@pytest.mark.parametrize("alter", [lambda cut: cut, lambda cut: cut.perturb_speed(1.1), lambda cut: truncated(cut)[1]])
@pytest.mark.parametrize(("seconds", "is_refused"), [(1.4, False), (3, True), (0.4, True)])
def test_a_file_that_is_not_as_long_as_its_recording_is_refused(tmp_path, alter, seconds, is_refused):
    (cut,) = save(tmp_path, [alter(whole(tmp_path, 16000, 16000))])
    soundfile.write(cut.recording.sources[0].source, np.full(round(seconds * 16000), 0.1), 16000)
    if is_refused:
        with pytest.raises(DataError, match=f"id 'c0'.* is {seconds:.2f} s long.* recording is 1.00 s"):
            served(tmp_path, features="waveform")
    else:
        assert len(served(tmp_path, features="waveform")["c0"]) == cut.load_audio().shape[1]


@pytest.mark.parametrize(
    ("second", "text"),
    [
        ({"start": 0, "duration": 0.6, "speaker": "ann"}, None),
        ({"start": 0, "duration": 0.6, "speaker": "bo"}, None),
        ({"start": 0.1, "duration": 0.6}, None),
        ({"start": 0.2, "duration": 0.3, "speaker": "ann"}, None),
        ({"start": 0.2, "duration": 0.3, "speaker": "bo"}, "one two"),
        ({"start": 0.5, "duration": 0.15, "speaker": "ann"}, "one two"),
        ({"start": 0, "duration": 0.6, "text": None}, "one"),
    ],
)
def test_two_texts_of_the_same_speech_are_not_joined(tmp_path, second, text):
    cut = tones(tmp_path).to_cut()
    first = SupervisionSegment("s", cut.recording_id, 0, 0.6, text="one", speaker="ann")
    cut.supervisions = [first, SupervisionSegment("t", cut.recording_id, **{"text": "two"} | second)]
    save(tmp_path, [cut])
    if text is None:
        assert read_manifest(tmp_path / "cuts.jsonl.gz")["text"].to_pylist() == [None]
        with pytest.raises(DataError, match="id 'c0': its supervisions 's' and 't'"):
            SpeechToTextDataModule(train=tmp_path / "cuts.jsonl.gz").train_dataloader()
    else:
        assert read_manifest(tmp_path / "cuts.jsonl.gz")["text"].to_pylist() == [text]


def add_to_shar(folder, cuts, fields, shard_size=2):
    with SharWriter(folder / "shar", fields=fields, shard_size=shard_size, include_cuts=False) as writer:
        for cut in cuts:
            writer.write(cut)
    return list(CutSet.from_shar(in_dir=folder / "shar"))


@pytest.mark.parametrize("shard_size", [2, None])
def test_fields_that_are_added_to_a_shar_folder_are_those_that_lhotse_reads(tmp_path, shard_size):
    cuts = [cut.with_id(f"c.{n}") for n, cut in enumerate(truncated(whole(tmp_path))[:3])]
    for cut in cuts:
        cut.translation = "draft"
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", fields={"recording": "flac"}, shard_size=shard_size)
    cuts = [with_features(cut, tmp_path) for cut in cuts]
    for number, cut in enumerate(cuts):
        cut.custom = {"clean": tones(tmp_path, 8000)} | ({"translation": "new"} if number else {})
    cuts = add_to_shar(tmp_path, cuts, {"translation": "jsonl", "features": "numpy", "clean": "wav"}, shard_size)
    table = read_manifest(tmp_path / "shar")
    assert table["translation"].to_pylist() == [cut.translation for cut in cuts] == ["draft", "new", "new"]
    assert all(re.fullmatch(r"/.*/clean[.\d]*tar:\d+:\d+", place) for place in table["clean"].to_pylist())
    assert_equal_features(tmp_path, cuts, "shar", source="features")


def test_a_shar_field_must_cover_every_cut(tmp_path):
    cuts = [cut.with_id(f"c{n}") for n, cut in enumerate(truncated(whole(tmp_path))[:3])]
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", fields={"recording": "wav"}, shard_size=2)
    (tmp_path / "shar/note.000000.jsonl").write_text('{"cut_id": "c0", "note": "a"}\n')
    with pytest.raises(DataError, match=r"cuts\.000001\.jsonl\.gz has no file of the Shar field 'note'"):
        read_manifest(tmp_path / "shar")
    (tmp_path / "shar/note.000001.jsonl").write_text('{"cut_id": "c2"}\n')
    problems = read_manifest(tmp_path / "shar")["_problem"].to_pylist()
    assert ["it is not in note.000000.jsonl" in problem for problem in problems] == [False, True, False]
