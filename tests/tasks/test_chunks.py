import functools
import re
import resource
import struct
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import soundfile
import soxr
import torch

from speech_datamodule import Batching, DataError, Fbank, KaldiChunkDataModule, read_kaldi_matrix
from tests.support.corpora import assert_same_batches, noise, only_batch
from tests.support.jobs import command, fit, ids_of, run_ranks
from tests.support.kaldi_data import chunk_module, numbered, write_archive, write_folder, write_table
from tests.support.pairs import write_jsonl
from tests.support.resuming import SaveAt, assert_resumes_from_every_step

SHORT = {"min_frames": 20, "max_frames": 30}


@pytest.fixture
def root(tmp_path):
    """Speaker a has one utterance, b has two, and so on."""
    keys = [f"{speaker}-{n}" for count, speaker in enumerate("abcde", 1) for n in range(count)]
    write_folder(tmp_path / "corpus/train", {key: numbered(40 + n, base=100 * n) for n, key in enumerate(keys)})
    write_folder(tmp_path / "corpus/dev", {"b-9": numbered(25), "e-9": numbered(7), "z-9": numbered(20)})
    return tmp_path / "corpus"


def served(data, field):
    return [value for batch in data.train_dataloader() for value in np.array(getattr(batch, field)).tolist()]


def test_by_speaker_every_speaker_is_drawn_alike_and_utterances_uniformly(root):
    assert Counter(served(chunk_module(root), "speakers")) == dict.fromkeys("abcde", 50)
    data = chunk_module(root, chunks=SHORT | {"repeat": 2000})
    counts = Counter(served(data, "ids"))
    assert all(330 < counts[f"e-{n}"] < 470 for n in range(5))
    lengths = Counter(served(data, "input_lengths"))
    assert sorted(lengths) == list(range(20, 31)) and max(lengths.values()) < 1.25 * min(lengths.values())


def test_by_utterance_every_utterance_is_drawn_alike(root):
    assert set(Counter(served(chunk_module(root, chunks={"by": "utterance"}), "ids")).values()) == {1}
    counts = Counter(served(chunk_module(root, chunks={"by": "utterance", "repeat": 30}), "ids"))
    assert len(counts) == 15 and set(counts.values()) == {30}


def test_chunks_per_item_vary_under_the_cap_in_a_fixed_number_of_batches(root):
    data = chunk_module(root, chunks={"min_per_item": 2, "max_per_item": 4}, batching={"max_rows": 4})
    plans = [list(data.plan(epoch, 3)) for epoch in range(3)]
    assert {len(plan) for plan in plans} == {252} and set(map(len, plans[0][:240])) == {2, 3, 4}


@pytest.mark.parametrize(("chunks", "batching"), [({}, {"max_rows": 12}), ({"min_per_item": 4, "max_per_item": 4}, {})])
def test_p_speakers_by_k_chunks(root, chunks, batching):
    batches = list(chunk_module(root, chunks={"speakers_per_batch": 3, **chunks}, batching=batching).train_dataloader())
    assert all(list(Counter(batch.labels.tolist()).values()) == [4] * 3 for batch in batches)
    assert len({frozenset(batch.speakers) for batch in batches}) == 10


def test_the_default_cap_is_in_rows(root):
    def largest(batching):
        return max(map(len, chunk_module(root, batching=batching).plan()))

    assert [largest(b) for b in (None, Batching(max_rows=64), Batching(max_seconds=200.0))] == [128, 64, 50]


@pytest.mark.parametrize("short", ["auto", "drop"])
def test_one_length_for_a_batch_pads_nothing(root, short):
    data = chunk_module(
        root, chunks={"min_frames": 30, "max_frames": 50, "same_length": True, "short": short}, batching={"max_rows": 8}
    )
    batches = list(data.train_dataloader())
    assert (
        all((batch.relative_lengths == 1).all() for batch in batches) and len({b.inputs.shape[1] for b in batches}) > 3
    )


def test_a_large_repeat_costs_no_memory(root):
    data = chunk_module(root, chunks={"repeat": 10**11})
    data.setup("fit")
    tracemalloc.start()
    plan = data.plan(epoch=3, world_size=7)
    assert (
        len(plan) % 7 == 0
        and len(plan) >= 5 * 10**11 / 128
        and len(plan[-1])
        and len(next(iter(data.train_dataloader()))) == 128
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("short", ["whole", "repeat", "drop"])
def test_chunks_of_200_from_50_200_and_201_frames(tmp_path, either_arithmetic, short):
    write_folder(tmp_path / "train", {f"{frames}-0": numbered(frames) for frames in (50, 200, 201)})
    data = chunk_module(tmp_path, chunks={"min_frames": 200, "max_frames": 200, "short": short})
    seen = {
        (speaker, tuple(chunk[:length, 0].tolist()))
        for batch in data.train_dataloader()
        for speaker, chunk, length in zip(batch.speakers, batch.inputs, batch.input_lengths, strict=True)
    }
    of_short = {"whole": {("50", (*range(50),))}, "repeat": {("50", (*range(50),) * 4)}, "drop": set()}[short]
    assert seen == {("200", (*range(200),)), ("201", (*range(200),)), ("201", (*range(1, 201),))} | of_short


def test_an_utterance_of_no_frames_is_refused(tmp_path):
    write_folder(tmp_path / "train", {"a-0": numbered(9), "a-empty": numbered(0)})
    with pytest.raises(DataError, match=r"'a-empty' has no frames"):
        chunk_module(tmp_path).setup("fit")
    assert set(served(chunk_module(tmp_path, on_error="skip"), "ids")) == {"a-0"}


def test_channels_first_and_relative_lengths_under_half_precision(root):
    plain = only_batch(chunk_module(root, val="dev").val_dataloader())
    batch = fit(
        chunk_module(root, val="dev", chunks={"channels_first": True}), max_epochs=1, precision="bf16-true"
    ).batches("val")[0]
    assert torch.equal(batch.inputs.float(), plain.inputs.mT) and batch.inputs.is_contiguous()
    assert torch.equal(batch.relative_lengths, torch.tensor([25, 20, 7]) / 25)


def test_an_unknown_speaker_is_said_at_set_up_and_gets_no_ones_label(root, caplog):
    data = chunk_module(root, val="dev")
    data.setup("fit")
    assert "'z'" in caplog.text and data.num_classes == 5
    batch = only_batch(data.val_dataloader())
    assert dict(zip(batch.speakers, batch.labels.tolist(), strict=True)) == {"b": 1, "e": 4, "z": -100}


def test_windows_cover_each_utterance_once(root, either_arithmetic):
    data = chunk_module(root, val="dev", chunks={"window_frames": 10}, batching={"max_rows": 4})
    windows = [
        (name, int(start), int(chunk[0, 0]), int(length))
        for batch in data.val_dataloader()
        for name, start, chunk, length in zip(batch.ids, batch.starts, batch.inputs, batch.input_lengths, strict=True)
    ]
    starts = [("b-9", 0), ("b-9", 10), ("b-9", 15), ("e-9", 0), ("z-9", 0), ("z-9", 10)]
    assert windows == [(name, start, start, 7 if name == "e-9" else 10) for name, start in starts]


@pytest.mark.parametrize(
    ("name", "content", "labels", "classes"),
    [
        ("spk2utt", "y u1 u3\r\n\r\nx\tu2 \n", [1, 0, 1], 2),
        ("utt2lang", "\ufeffu3 no\nu2  nan\nu1 no", [1, 0, 1], 2),
        ("label2utt", "10 u1\n2 u2 u3 gone\n", [10, 2, 2], 11),
        ("classes.txt", "10 u1\n2 u2 u3\n", [10, 2, 2], 11),
        ("classes.txt", "u1 b\nu2 a\nu3 a\n", [1, 0, 0], 2),
    ],
)
def test_a_bare_scp_with_any_kind_of_label_file(tmp_path, name, content, labels, classes):
    write_table(tmp_path / "all.scp", write_archive(tmp_path / "a.ark", {f"u{n}": numbered(9) for n in (1, 2, 3)}))
    (tmp_path / name).write_bytes(content.encode())
    data = chunk_module(tmp_path, train="all.scp", val="all.scp", labels=name if "." in name else None)
    assert only_batch(data.val_dataloader()).labels.tolist() == labels and data.num_classes == classes


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("utt2spk", lambda text: text.replace("b-1 b\n", ""), "utt2spk lacks 1 key.*'b-1'"),
        ("utt2spk", lambda text: text.replace("b-1 b", "\nb-1 b c"), "utt2spk, line 4: 2 field"),
        ("feats.scp", lambda text: text + "a-0 x.ark:1\n", "feats.scp, line 16: the id 'a-0' is repeated"),
        ("feats.scp", lambda text: text + "lonely\n", "line 16: 'lonely' is a key alone"),
        ("feats.scp", lambda text: "", "feats.scp is empty"),
        ("feats.scp", lambda text: text.replace("feats.ark", "gone.ark"), "gone.ark.*no such file"),
    ],
)
def test_a_fault_in_a_folder_is_named(root, name, change, message):
    (root / "train" / name).write_text(change((root / "train" / name).read_text()))
    with pytest.raises(DataError, match=message):
        chunk_module(root).setup("fit")


def test_training_needs_labels(root):
    (root / "train/utt2spk").unlink()
    with pytest.raises(DataError, match=r"has no labels. Add utt2spk"):
        chunk_module(root).setup("fit")


def test_a_corpus_whose_speed_is_already_perturbed_gets_no_clashing_classes(recorded, tmp_path):
    data = recorded({"u": "0 1", "v": "1 2"}, augment="speed", chunks={"new_speaker_per_speed": True})
    write_table(tmp_path / "train/utt2spk", {"u": "ann", "v": "sp0.9-ann"})
    with pytest.raises(DataError, match=r"'sp0.9-ann', so its speed has been perturbed already"):
        data.setup("fit")


def test_utterance_normalisation_uses_the_chunks_own_frames(root, either_arithmetic):
    batch = next(iter(chunk_module(root, chunks=SHORT, normalize="utterance").train_dataloader()))
    for chunk, length in zip(batch.inputs, batch.input_lengths.tolist(), strict=True):
        np.testing.assert_allclose(
            chunk[:length, 0], (np.arange(length) - (length - 1) / 2) / np.arange(length).std(), atol=1e-5
        )


def cmvn_statistics(frames):
    """As compute-cmvn-stats writes them: the sums and the count, then the sums of squares."""
    return np.array([[*frames.sum(0), len(frames)], [*(frames**2).sum(0), 0]])


@pytest.mark.parametrize("source", ["cmvn.scp", "computed by speaker", "global file", "computed globally"])
def test_chunks_are_normalised_by_the_statistics_of_whole_utterances(tmp_path, either_arithmetic, source):
    rng, keys = np.random.default_rng(0), ["a-0", "a-1", "b-0"]
    matrices = {key: rng.normal(3 * n, 1 + n, (40 + n, 3)).astype(np.float32) for n, key in enumerate(keys)}
    write_folder(tmp_path / "train", matrices)
    mode, stats = "global" if "global" in source else "speaker", None
    frames = {
        speaker: np.concatenate([one for key, one in matrices.items() if mode == "global" or key[0] == speaker])
        for speaker in "ab"
    }
    if "computed" not in source:
        # Statistics of other frames, so that the result shows whether the file was read.
        frames = {speaker: 2 * some.astype(float) + 1 for speaker, some in frames.items()}
        written = {speaker: cmvn_statistics(some) for speaker, some in frames.items()}
        locations = write_archive(tmp_path / "train/cmvn.ark", written, "DM")
        if mode == "speaker":
            write_table(tmp_path / "train/cmvn.scp", locations)
        else:
            stats = f"train/{locations['a']}"
    data = chunk_module(tmp_path, chunks=SHORT | {"repeat": 5}, normalize={"mode": mode, "stats": stats})
    batch = only_batch(data.train_dataloader())
    for key, chunk, start, length in zip(batch.ids, batch.inputs, batch.starts, batch.input_lengths, strict=True):
        expected = (matrices[key] - frames[key[0]].mean(0)) / frames[key[0]].std(0)
        np.testing.assert_allclose(chunk[:length], expected[start : start + length], atol=1e-4)
        assert not chunk[length:].any()


def test_speaker_normalisation_equals_kaldis(reference, either_arithmetic):
    expected, compared = np.load(reference / "digits/expected/speaker_cmvn.npz"), 0
    batch = only_batch(chunk_module(reference / "digits", test="test", normalize="speaker").test_dataloader())
    for key, row, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True):
        if key in expected:
            np.testing.assert_allclose(row[:length], expected[key], atol=1e-4)
            compared += 1
    assert compared == len(expected)


@pytest.mark.parametrize("stats", ["train/global_cmvn.mat", "train/global_cmvn.txt", None])
def test_global_normalisation_from_kaldis_statistics(reference, stats):
    root = reference / "digits"
    frames = np.concatenate(
        [read_kaldi_matrix(line.split()[1], root=root) for line in (root / "train/feats.scp").open()]
    ).astype(float)
    raw, ours = (
        only_batch(chunk_module(root, test="test", normalize=n).test_dataloader())
        for n in ("none", {"mode": "global", "stats": stats})
    )
    np.testing.assert_allclose(ours.inputs[0], (raw.inputs[0].numpy() - frames.mean(0)) / frames.std(0), atol=1e-4)


@pytest.fixture
def recorded(tmp_path):
    """A folder over one recording of 3 s."""
    soundfile.write(tmp_path / "long.flac", noise(48000), 16000)

    def make(segments, entry="long.flac", **options):
        write_table(tmp_path / "train/wav.scp", {"rec": entry})
        write_table(tmp_path / "train/segments", {key: f"rec {span}" for key, span in segments.items()})
        write_table(tmp_path / "train/utt2spk", dict.fromkeys(segments, "s"))
        return chunk_module(tmp_path, **{"val": "train", "features": "waveform", **options})

    return make


def test_segments_run_to_the_end_are_clamped_or_are_refused(recorded):
    batch = only_batch(recorded({"open": "1 -1", "over": "2.5 3.005"}).val_dataloader())
    assert (
        batch.input_lengths.tolist() == [32000, 8000]
        and (batch.inputs[0] * 32768).tolist() == noise(48000)[16000:].tolist()
    )
    with pytest.raises(DataError, match=r"'late'.*starts at 3.5 s"):
        list(recorded({"late": "3.5 4"}).val_dataloader())
    with pytest.raises(DataError, match=r"segments, line 1: the end is not after"):
        recorded({"backwards": "2 1"}).setup("fit")


@pytest.mark.parametrize("rate", [16000, 22050])
def test_a_chunk_of_audio_is_that_slice_of_its_segment(recorded, rate):
    whole = soxr.resample(noise(48000)[8000:40000] / np.float32(32768), 16000, rate)
    chunks = SHORT | {"repeat": 10}
    batch = only_batch(
        recorded(
            {"u": "0.5 2.5"}, chunks=chunks, features={"sample_rate": rate, "num_mel_bins": 20, "high_freq": 7000}
        ).train_dataloader()
    )
    features = Fbank(sample_rate=rate, num_mel_bins=20, high_freq=7000)(torch.from_numpy(whole))
    for chunk, start, length in zip(batch.inputs, batch.starts, batch.input_lengths, strict=True):
        assert 20 <= length <= 30
        torch.testing.assert_close(chunk[:length], features[start : start + length], atol=1e-3, rtol=0)
    batch = only_batch(recorded({"u": "0.5 2.5"}, chunks=chunks).train_dataloader())
    first, length = 8000 + 160 * batch.starts[0], batch.input_lengths[0]
    assert (batch.inputs[0, :length] * 32768).tolist() == noise(48000)[
        first : first + length
    ].tolist() and length % 160 == 0


def test_commands_run_only_when_allowed(recorded, tmp_path):
    with pytest.raises(DataError, match=r"data.allow_commands"):
        recorded({"u": "0 1"}, "touch ran; cat long.flac |").setup("fit")
    assert not (tmp_path / "ran").exists()
    batch = only_batch(recorded({"u": "0 1"}, "cat long.flac |", allow_commands=True).val_dataloader())
    assert (batch.inputs[0] * 32768).tolist() == noise(48000)[:16000].tolist()
    with pytest.raises(DataError, match=r"'u'.*status 3: 'it broke'"):
        list(recorded({"u": "0 1"}, "echo it broke >&2; exit 3 |", allow_commands=True).val_dataloader())


@pytest.mark.parametrize("size", [0x7FFFFFFF, 0xFFFFFFFF])
def test_a_command_may_write_a_wav_whose_header_has_no_true_length(recorded, tmp_path, size):
    """A program that writes to a pipe cannot go back to fill in the sizes."""
    header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", size, b"WAVEfmt ", 16, 1, 1, 16000, 32000, 2, 16, b"data", size)
    (tmp_path / "streamed.wav").write_bytes(header + noise(4000).astype("<i2").tobytes())
    batch = only_batch(recorded({"u": "0 -1"}, "cat streamed.wav |", allow_commands=True).val_dataloader())
    assert (batch.inputs[0] * 32768).tolist() == noise(4000).tolist()


def test_a_streamed_wav_from_a_command(reference, recorded):
    data = recorded({"u": "0 -1"}, f"cat '{reference}/awkward/streamed.wav' |", allow_commands=True)
    assert only_batch(data.val_dataloader()).input_lengths.tolist() == [16000]


def augmented(root, workers):
    chunks = SHORT | {"repeat": 3, "max_per_item": 2}
    options = {"augment": "specaugment", "normalize": "utterance", "batching": {"max_rows": 6}}
    return chunk_module(root, val="dev", chunks=chunks, loader={"num_workers": workers}, **options)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.long
def test_a_resume_from_any_step_gives_the_same_tensors(root, tmp_path, world_size):
    assert min(run_ranks(world_size, assert_resumes_from_every_step, functools.partial(augmented, root), tmp_path)) >= 8


def test_labels_keep_their_numbers_when_speakers_leave(root, tmp_path):
    fit(augmented(root, 0), max_epochs=1, callbacks=[SaveAt(tmp_path)])
    path = tmp_path / "1-on_train_batch_end.ckpt"
    write_folder(root / "train", {"b-0": numbered(30), "e-0": numbered(30)})
    batches = fit(chunk_module(root, on_change="new_epoch"), path, max_epochs=1).batches()
    assert {pair for b in batches for pair in zip(b.speakers, b.labels.tolist(), strict=True)} == {("b", 1), ("e", 4)}
    assert KaldiChunkDataModule.from_checkpoint(path).num_classes == 5


def read_many_archives(root):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    return [
        list(
            chunk_module(
                root, chunks={"by": "utterance"}, batching={"max_rows": 200}, loader={"num_workers": n}
            ).train_dataloader()
        )
        for n in (0, 2)
    ]


def test_hundreds_of_archives_need_few_descriptors(tmp_path):
    locations = {
        f"u{n}": write_archive(tmp_path / f"train/{n}.ark", {"u": numbered(2, base=n)})["u"] for n in range(300)
    }
    write_table(tmp_path / "train/feats.scp", locations)
    write_table(tmp_path / "train/utt2spk", dict.fromkeys(locations, "s"))
    ((alone, with_workers),) = run_ranks(1, read_many_archives, tmp_path)
    assert_same_batches(alone, with_workers)
    assert ids_of(alone) == [f"u{int(value)}" for batch in alone for value in batch.inputs[:, 0, 0]]


@pytest.mark.long
def test_the_command_learns_the_digits_speakers(reference):
    data = [
        "data=kaldi_chunks",
        f"data.root={reference / 'digits'}",
        "data.train=train",
        "data.val=test",
        "data.batching.max_rows=16",
    ]
    result = command("train", *data, "trainer.max_epochs=4", "model.width=48", "trainer.enable_progress_bar=false")
    assert float(re.findall(r"val_accuracy (\S+)", result.stdout)[-1]) > 0.9, result.stdout + result.stderr


def test_training_refuses_a_speaker_that_the_checkpoint_has_no_class_for(root):
    next(iter((first := chunk_module(root)).train_dataloader()))
    (later := chunk_module(root, train=["train", "dev"], on_change="continue")).load_state_dict(first.state_dict())
    with pytest.raises(DataError, match=r"dev has 1 label.*'z'.*no class"):
        next(iter(later.train_dataloader()))


def test_only_a_few_rows_may_lack_a_label(tmp_path):
    def labelled_rows(unlabelled, **options):
        rows = [{"id": f"r{n}", "audio": "a.wav", "duration": 3, "speaker": "s" * (n >= unlabelled)} for n in range(40)]
        write_jsonl(tmp_path / "train.jsonl", rows)
        data = KaldiChunkDataModule(root=tmp_path, train="train", chunks={"by": "utterance"}, **options)
        return len(np.concatenate(data.plan()))

    assert labelled_rows(2) == 38
    with pytest.raises(DataError, match=r"4 training row.*10% of the hours, have no label.*'r0'"):
        labelled_rows(4)
    (tmp_path / "bad.txt").write_text("r0\nr1\nr2\nr3\n")
    assert labelled_rows(4, filter={"exclude": "bad.txt"}) == 36
