import dataclasses
import functools
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from transformers.audio_utils import mel_filter_bank

from speech_datamodule import DataError, TextToSpeechDataModule, normalize
from tests.support.corpora import assert_same_batches, noise, only_batch, write_split, write_tsv
from tests.support.jobs import command, fit, run_ranks
from tests.support.resuming import SaveAt, assert_resumes_from_every_step

FILES = {"stats": "feats_stats.npy", "phones": "phone_id_map.txt", "speakers": "speaker_id_map.txt"}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tts(root, workers=0, **options):
    return TextToSpeechDataModule(root=root, loader={"num_workers": workers}, **{"train": "metadata.jsonl", **options})


def assert_equals_paddles(ours, theirs, root):
    for mine, expected in zip(records(ours), records(theirs), strict=True):
        assert list(mine) == list(expected)
        for field, value in expected.items():
            if field in ("feats", "wave", "spk_emb"):
                assert mine[field].startswith("/") and np.load(mine[field]).dtype == np.float32
                np.testing.assert_allclose(np.load(mine[field]), np.load(root / value), atol=1e-4)
            else:
                assert mine[field] == value
    written = sorted(path.name for path in ours.parent.glob("[!.]*"))
    assert written == sorted(path.name for path in theirs.parent.iterdir())


@pytest.mark.parametrize("by_flags", [False, True])
@pytest.mark.parametrize("name", ["blank", "no_blank"])
@pytest.mark.long
def test_the_command_gives_paddlespeechs_output(reference, tmp_path, name, by_flags):
    root = reference / "tts"
    keys = ["--metadata", "--feats-stats", "--phones-dict", "--speaker-dict"] if by_flags else ["metadata", *FILES]
    arguments = [f"{key}={root / file}" for key, file in zip(keys, ["metadata.jsonl", *FILES.values()], strict=True)]
    arguments += ["--dumpdir", "out"] if by_flags else ["output=out"]
    if name == "no_blank":
        arguments += ["--skip-wav-copy", "--add-blank", "False"] if by_flags else ["copy_waves=false", "blank=none"]
    result = command("normalize", *arguments)
    assert result.returncode == 0, result.stderr
    assert_equals_paddles(tmp_path / "out/metadata.jsonl", root / f"expected/{name}/metadata.jsonl", root)


def test_raw_metadata_gives_the_batches_of_normalised_metadata_however_it_was_saved(reference, tmp_path):
    root = reference / "tts"
    for file in ("metadata.jsonl", FILES["phones"], FILES["speakers"]):
        (tmp_path / file).write_text(
            "\n" + (root / file).read_text().replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n"
        )
    files = {"stats": FILES["stats"], "phones": tmp_path / FILES["phones"], "speakers": tmp_path / FILES["speakers"]}
    raw = tts(root, val=tmp_path / "metadata.jsonl", on_leak="keep", **files)
    ours, theirs = (
        only_batch(raw.val_dataloader()),
        only_batch(tts(root, train=None, val="expected/blank").val_dataloader()),
    )
    assert ours.ids == theirs.ids and (raw.feature_size, raw.hop_length, raw.num_speakers) == (129, 128, 2)
    for field in (
        "tokens",
        "token_lengths",
        "features",
        "waveforms",
        "waveform_lengths",
        "speaker_ids",
        "speaker_embeddings",
    ):
        torch.testing.assert_close(getattr(ours, field), getattr(theirs, field), atol=1e-4, rtol=0)
    np.testing.assert_allclose(
        raw.denormalize(ours.features[0]), np.load(root / f"raw/{ours.ids[0]}_feats.npy"), atol=1e-4
    )


@pytest.fixture
def write(tmp_path):
    """Writes raw metadata whose first record is changed as asked."""
    (root := tmp_path / "raw").mkdir()

    def write(count=3, **changes):
        lines = []
        for n in range(count):
            frames = 553 if n == 0 else 20 + n
            np.save(root / f"{n}.npy", np.random.default_rng(n).normal(3, 2, (frames, 4)) * [1, 1, 1, 0])
            np.save(root / f"{n}w.npy", np.arange(frames * 10, dtype=np.float32))
            record = {"utt_id": f"u{n}", "phones": ["n", "i3", "sp"], "feats": f"{n}.npy", "feats_lengths": frames}
            record |= {"wave": f"{n}w.npy", "speaker": "ab"[n % 4 == 1], "durations": [5, 5, frames - 10]}
            lines.append(
                json.dumps(record | {"pitch": [0, 0, 0], "energy": [1] * (frames + 1)} | (changes if n == 0 else {}))
            )
        (root / "metadata.jsonl").write_text("\n".join(lines))
        return root

    return write


@pytest.mark.parametrize(
    ("blank", "tokens", "durations"),
    [
        ("syllable", [0, 3, 2, 0, 4], [0, 5, 5, 0, 543]),
        ("phone", [0, 3, 0, 2, 0, 4, 0], [0, 5, 0, 5, 0, 543, 0]),
        ("none", [3, 2, 4], [5, 5, 543]),
    ],
)
def test_what_is_computed_is_saved_and_gives_the_same_batches(write, tmp_path, blank, tokens, durations):
    root = write(durations=[5, 5, 544])
    normalize(root / "metadata.jsonl", "out", blank=blank)
    frames = np.concatenate([np.load(root / f"{n}.npy") for n in range(3)])
    np.testing.assert_allclose(np.load("out/feats_stats.npy"), [frames.mean(0), [*frames.std(0)[:3], 1]], atol=1e-5)
    assert (tmp_path / "out/phone_id_map.txt").read_text() == "<pad> 0\n<unk> 1\ni3 2\nn 3\nsp 4\n"

    on_the_fly, stored = tts(root, blank=blank), tts(tmp_path / "out")
    assert_same_batches(
        *([dataclasses.replace(b, rows=None) for b in data.train_dataloader()] for data in (on_the_fly, stored))
    )
    batch = next(batch for batch in stored.train_dataloader() if batch.ids[0] == "u0")
    assert batch.tokens[0].tolist() == tokens and batch.durations[0].tolist() == durations
    assert (
        batch.pitch[0].tolist() == [0] * len(tokens)
        and batch.energy.shape[1] == 553
        and batch.features.isfinite().all()
    )
    assert stored.phones == on_the_fly.phones and torch.equal(
        stored.denormalize(batch.features), on_the_fly.denormalize(batch.features)
    )


@pytest.mark.parametrize(
    ("changes", "stats", "cause"),
    [
        ({"durations": [5, 5, 573]}, None, "durations sum to 583.* 553 frames"),
        ({"durations": [5, 548]}, None, "2 durations.* 3 phones"),
        ({"pitch": [1] * 40}, None, "pitch has 40 values"),
        ({"phones": ["n", "zz4", "sp"]}, None, "phone 'zz4'"),
        ({"phones": ["n", "i", "sp"]}, None, "final 'i' has no tone"),
        ({"pitch": ["high", 0, 0]}, None, "pitch is not a .npy file or a list of numbers"),
        ({"phones": []}, None, "no phones"),
        ({"speaker": "who"}, None, "speaker 'who'"),
        ({"feats_lengths": 100}, None, "feats_lengths is 100"),
        ({}, np.ones((2, 5)), "4 bins, but the statistics have 5"),
    ],
)
def test_a_fault_names_the_utterance_and_the_cause(write, tmp_path, changes, stats, cause):
    normalize(write(1) / "metadata.jsonl", "good")
    np.save("good/feats_stats.npy", np.ones((2, 4)) if stats is None else stats)
    root, files = write(1, **changes), {name: tmp_path / "good" / file for name, file in FILES.items()}
    for attempt in (
        lambda: normalize(root / "metadata.jsonl", "out", **files),
        lambda: list(tts(root, **files).train_dataloader()),
    ):
        with pytest.raises(DataError, match=f"'u0'.*{cause}"):
            attempt()
    assert not (tmp_path / "out/metadata.jsonl").exists()


@pytest.mark.parametrize(("blank", "rows"), [("syllable", 4), ("phone", 3), ("none", 7)])
def test_a_cap_on_tokens_counts_the_blanks(write, blank, rows):
    data = tts(write(count=30), val="metadata.jsonl", blank=blank, batching={"max_tokens": 21})
    for batches in (list(data.train_dataloader()), list(data.val_dataloader())):
        assert max(map(len, batches)) == rows and max(batch.tokens.numel() for batch in batches) <= 21


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spk_emb": [1, 2]}, r"'u\d' has no spk_emb, though other rows do"),
        ({"pitch": [1] * 553}, "pitch both by phone and by frame"),
        ({"feats": "wide.npy"}, "4 bins, but the corpus has 5"),
    ],
)
def test_rows_that_cannot_share_a_batch_are_named(write, changes, message):
    np.save((root := write(**changes)) / "wide.npy", np.ones((553, 5)))
    with pytest.raises(DataError, match=message):
        list(tts(root, val="metadata.jsonl", normalize=False).val_dataloader())


def test_a_wave_may_be_an_audio_file(write):
    soundfile.write((root := write(1, wave="a.flac")) / "a.flac", noise(5530), 22050)
    assert (only_batch(tts(root).train_dataloader()).waveforms[0] * 32768).tolist() == noise(5530).tolist()


def test_a_cap_on_tokens_counts_the_ids_of_normalised_metadata(write, tmp_path):
    normalize(write(count=6) / "metadata.jsonl", "out", blank="phone")
    batches = tts(tmp_path / "out", val="metadata.jsonl", batching={"max_tokens": 14}).val_dataloader()
    assert [batch.tokens.shape for batch in batches] == [(2, 7)] * 3


def test_statistics_of_another_shape_are_refused(write, tmp_path):
    np.save("columns.npy", np.ones((4, 2)))
    with pytest.raises(DataError, match=r"columns.npy is not a .npy of two rows"):
        list(tts(write(1), stats=tmp_path / "columns.npy").train_dataloader())


def test_a_zero_scale_only_centres(write, tmp_path):
    np.save("zero.npy", [[1, 1, 1, 1], [2, 2, 0, 0]])
    batch = only_batch(tts(root := write(1), stats=tmp_path / "zero.npy").train_dataloader())
    np.testing.assert_allclose(batch.features[0], (np.load(root / "0.npy") - 1) / [2, 2, 1, 1], atol=1e-5)


def test_nothing_is_written_outside_the_output_or_over_the_input(write, tmp_path):
    with pytest.raises(DataError, match=r"'\.\./x' cannot be a file's name"):
        normalize(write(utt_id="../x") / "metadata.jsonl", "out")
    with pytest.raises(DataError, match="'u1' is repeated"):
        normalize(write(utt_id="u1") / "metadata.jsonl", "out")
    with pytest.raises(DataError, match="overwritten"):
        normalize(write() / "metadata.jsonl", "raw")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/u0_feats.npy").symlink_to(tmp_path / "outside")
    normalize(tmp_path / "raw/metadata.jsonl", "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "raw"]


def test_the_hop_and_the_rate_are_checked(write):
    with pytest.raises(DataError, match=r"about 10 a frame, but data.hop_length is 12"):
        list(tts(write(), hop_length=12).train_dataloader())
    soundfile.write((root := write(1, wave="a.wav")) / "a.wav", noise(5530), 16000)
    with pytest.raises(DataError, match=r"16000 Hz, but data.sample_rate is 22050"):
        list(tts(root).train_dataloader())


@pytest.mark.parametrize(
    ("options", "theirs", "finish"),
    [
        (
            {"f_max": 7600, "f_min": 80},
            torchaudio.transforms.MelSpectrogram(
                16000, 1024, None, 200, 80, 7600, n_mels=80, power=1, norm="slaney", mel_scale="slaney"
            ),
            lambda x: x.clamp_min(1e-5).log(),
        ),
        (
            {"mel_scale": "htk", "power": 2, "log": "log10", "n_mels": 40},
            torchaudio.transforms.MelSpectrogram(16000, 1024, None, 200, n_mels=40),
            torch.log10,
        ),
        (
            {"kind": "linear", "n_fft": 512, "win_length": 400, "log": "none"},
            torchaudio.transforms.Spectrogram(512, 400, 200, power=1),
            lambda x: x,
        ),
    ],
)
def test_spectrograms_agree_with_torchaudio(tmp_path, options, theirs, finish):
    write_split(tmp_path / "corpus", "train", [0.5])
    batch = only_batch(
        tts(
            tmp_path / "corpus", train="train", sample_rate=16000, hop_length=200, spectrogram=options
        ).train_dataloader()
    )
    torch.testing.assert_close(
        batch.features[0], finish(theirs(torch.from_numpy(noise(8240)) / 32768)).T, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("samples", "hop", "n_fft"), [(8192, 256, 1024), (8191, 256, 1024), (5000, 275, 1024)])
def test_hifigans_framing(tmp_path, samples, hop, n_fft):
    """The expected values follow mel_spectrogram in HiFi-GAN's meldataset.py, frame by frame and in float64."""
    (root := tmp_path / "lj/wavs").mkdir(parents=True)
    wave = np.concatenate([noise(2000), noise(samples - 2000) // 4000])
    soundfile.write(root / "a.wav", wave, 22050)
    (tmp_path / "lj/metadata.csv").write_text("a|1 b|one b\n")
    options = {"framing": "hifigan", "f_max": 8000, "n_fft": n_fft, "floor": 1e-9}
    batch = only_batch(tts(tmp_path, train="lj", hop_length=hop, spectrogram=options).train_dataloader())
    padded = np.pad(wave / 32768, (n_fft - hop) // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, n_fft)[::hop] * np.hanning(n_fft + 1)[:-1]
    filters = mel_filter_bank(n_fft // 2 + 1, 80, 0, 8000, 22050, norm="slaney", mel_scale="slaney")
    expected = np.log(np.sqrt(np.abs(np.fft.rfft(frames)) ** 2 + 1e-9) @ filters)
    np.testing.assert_allclose(batch.features[0], expected, atol=1e-3)
    assert len(expected) == samples // hop
    np.testing.assert_array_equal(batch.waveforms[0] * 32768, wave[: samples // hop * hop])


def test_a_click_is_at_the_same_place_in_a_window_and_in_its_frames(tmp_path):
    (tmp_path / "lj/wavs").mkdir(parents=True)
    soundfile.write(tmp_path / "lj/wavs/a.wav", np.where(np.arange(8000) == 15 * 256, 0.9, 0), 22050)
    (tmp_path / "lj/metadata.csv").write_text('a|"1" b|"one" b\n')
    data, starts = tts(tmp_path, train="lj", window_frames=20), set()
    for batch in (only_batch(data.train_dataloader()) for _ in range(30)):
        frame = batch.windows(batch.features, 20)[0].sum(dim=1).argmax()
        assert batch.waveforms.shape == (1, 20 * 256) and batch.waveforms.argmax() == 256 * frame == 256 * (
            15 - batch.window_starts
        )
        starts.add(int(batch.window_starts))
    assert len(starts) > 5 and batch.tokens[0].tolist() == [data.phones[character] for character in '"one" b']


def test_tokens_from_a_column_or_a_function(tmp_path):
    write_tsv(
        tmp_path / "c/a.tsv",
        [row | {"arpabet": "HH AY"} for row in write_split(tmp_path / "c", "a", [0.3], texts=["hi you"])],
    )
    for tokens, expected in (("arpabet", [3, 2]), (str.split, [2, 3]), (lambda text: [9, len(text)], [9, 6])):
        data = tts(tmp_path / "c", train="a", tokens=tokens)
        assert (
            only_batch(data.train_dataloader()).tokens.tolist() == [expected] and data.vocab_size == max(expected) + 1
        )


def windowed(root, workers):
    return tts(
        root,
        workers,
        val="metadata.jsonl",
        window_frames=8,
        batching={"max_rows": 3},
        mixing={"alpha": 0, "by": "speaker"},
        filter={"max_seconds": 0.1},
    )


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_resume_from_any_step_gives_the_same_tensors(write, tmp_path, world_size):
    assert (
        min(run_ranks(world_size, assert_resumes_from_every_step, functools.partial(windowed, write(12)), tmp_path))
        >= 6
    )


def test_speakers_are_mixed_and_the_checkpoint_stands_alone(write, tmp_path):
    data = windowed(root := write(12), 0)
    batches = fit(data, max_epochs=1, callbacks=[SaveAt(tmp_path)]).batches()
    counts = Counter(speaker for batch in batches for speaker in batch.speaker_ids.tolist())
    assert abs(counts[0] - counts[1]) <= 1
    shutil.rmtree(root)
    alone = TextToSpeechDataModule.from_checkpoint(tmp_path / "1-on_train_batch_end.ckpt")
    assert (alone.phones, alone.speakers, alone.hop_length) == (data.phones, {"a": 0, "b": 1}, 10)
    assert torch.equal(alone.denormalize(batches[0].features), data.denormalize(batches[0].features))


@pytest.mark.long
def test_the_command_fits_the_demo():
    result = command(
        "train", "data=text_to_speech", "trainer.max_epochs=2", "model.width=32", "trainer.enable_progress_bar=false"
    )
    losses = [float(value) for value in re.findall(r"val_loss (\S+)", result.stdout)]
    assert losses and losses[-1] < losses[0], result.stdout + result.stderr
