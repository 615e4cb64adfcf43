"""Damaged files and odd sizes through the C kernels, each of which must refuse or agree with its twin.

SPEECH_MUTATION_TRIALS sets the number of trials. scripts/check_kernels.py raises it, and adds the sanitizers.
"""

import collections
import io
import os
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import native
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.features.fbank_kernels import is_supported
from speech_datamodule.features.normalize import FEATURE_VARIANCE_FLOOR, Normalize, normalize_utterance
from speech_datamodule.features.specaugment import Masks, SpecAugment
from speech_datamodule.storage.kaldi import PAGE_BYTES
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sources import require_finite
from speech_datamodule.storage.stored_batch import Finishing, read_chunks
from speech_datamodule.util.errors import RowError
from tests.native.test_flac_kernel import decoded
from tests.support.flac_streams import as_bytes, field, random_stream, resealed
from tests.support.kaldi_data import encode

TRIALS = int(os.environ.get("SPEECH_MUTATION_TRIALS", 120))
# On both sides of the sizes at which the kernels' loops change step.
ODD_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 80, 127, 128, 129, 257)

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.timeout(240 + TRIALS // 5)]


def run_trials(trial, *arguments, share=1.0):
    """The share of the trials that had each outcome. A trial depends on its number alone."""
    count, outcomes = max(1, int(share * TRIALS)), collections.Counter()
    for number in range(count):
        try:
            outcomes[trial(np.random.default_rng(number), *arguments)] += 1
        except AssertionError as error:
            raise AssertionError(f"Trial {number}: {error}") from error
    print(dict(outcomes))
    return collections.Counter({outcome: times / count for outcome, times in outcomes.items()})


def without_kernels():
    return mock.patch.object(native, "kernels", lambda: None)


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def damaged(rng, content, start, header_bytes):
    """Half of the damage falls in the header, which starts at `start`."""
    content = bytearray(content)
    at = int(rng.integers(start, min(len(content), one_of(rng, start + header_bytes, len(content)))))
    count, kind = int(one_of(rng, 1, 1, 2, 4, rng.integers(1, 40))), rng.integers(6)
    if kind == 0:
        del content[at:]
    elif kind == 1:
        del content[at : at + count]
    elif kind == 2:
        content[at:at] = rng.bytes(count)
    elif kind == 3:
        content[at] ^= 1 << int(rng.integers(8))
    else:
        content[at : at + count] = one_of(rng, bytes(count), b"\xff" * count, b"\x7f" * count, rng.bytes(count))
    return bytes(content)


def damaged_bits(rng, bits):
    at = int(rng.integers(min(len(bits), one_of(rng, 64, 200, len(bits), len(bits)))))
    count = int(one_of(rng, 1, 1, 4, 5, rng.integers(1, 130)))
    flipped = "".join("10"[int(bit)] for bit in bits[at : at + count])
    new = one_of(rng, flipped, flipped, "0" * count, "1" * count, field(int(rng.integers(2**62)), count))
    return (bits[:at] + new)[: len(bits)] + bits[at + len(new) :]


def decoded_both_ways(folder, content):
    """By the kernel and by libsndfile, with None for a refusal. What the kernel refuses goes to libsndfile anyway."""
    (folder / "a.flac").write_bytes(content)
    if (ours := decoded(folder / "a.flac")) is None:
        return None, None
    try:
        with without_kernels():
            return ours, Locator([folder]).read("a.flac", lambda sound: sound.read(0, sound.sample_count))
    except RowError:
        return ours, None


def test_flac_frames_of_every_kind(tmp_path):
    def trial(rng):
        samples, head, frames = random_stream(rng)
        ours, theirs = decoded_both_ways(tmp_path, head + as_bytes("".join(frames)))
        np.testing.assert_array_equal(ours, samples)
        np.testing.assert_array_equal(theirs, samples)
        return "equal"

    run_trials(trial)


def test_damaged_flac_frames_with_right_checksums(tmp_path):
    def trial(rng):
        samples, head, frames = random_stream(rng)
        which = rng.integers(len(frames))
        for _ in range(one_of(rng, 1, 1, 2, 5)):
            frames[which] = damaged_bits(rng, frames[which])
        frames[which] = resealed(frames[which], rng)
        ours, theirs = decoded_both_ways(tmp_path, head + as_bytes("".join(frames)))
        if ours is None:
            return "refused"
        assert theirs is not None, "Only libsndfile refuses it."
        np.testing.assert_array_equal(ours, theirs)
        return "unchanged" if np.array_equal(ours, samples) else "changed"

    outcomes = run_trials(trial, share=5)
    # Changed samples show that the damage does get past the checksums.
    assert outcomes["changed"] > 0.1 and outcomes["refused"] > 0.1


@pytest.mark.parametrize("writer", ["ours", "libsndfile"])
def test_damaged_and_cut_flac_files(tmp_path, writer):
    def trial(rng):
        samples, head, frames = random_stream(rng)
        file = io.BytesIO()
        if writer == "ours":
            file.write(head + as_bytes("".join(frames)))
        else:
            samples = (np.cumsum(np.resize(samples, rng.integers(1, 10_000)) >> 6) % 30_000).astype(np.int16)
            soundfile.write(file, samples, 16000, format="FLAC")
        ours, theirs = decoded_both_ways(tmp_path, damaged(rng, file.getvalue(), 0, 64))
        if ours is None:
            return "refused"
        # The judge is what was encoded. Damage to metadata that the kernel has no use for can make libsndfile
        # refuse, or put silence between the frames.
        np.testing.assert_array_equal(ours, samples[: len(ours)])
        return "equal" if np.array_equal(ours, theirs) else "only the kernel gets it right"

    outcomes = run_trials(trial)
    assert outcomes["equal"] > 0.03 and outcomes["refused"] > 0.3


def random_matrix(rng, rows, width):
    return (rng.standard_normal((rows, width)) * one_of(rng, 1, 1, 1e-3, 1e3, 0) + one_of(rng, 0, 10)).astype("f4")


def stored(matrix, encoding):
    if encoding != "npy":
        return encode(matrix, encoding)
    np.save(file := io.BytesIO(), matrix)
    return file.getvalue()


def random_spans(rng, count, size):
    """Some are backwards, or far outside."""
    spans = np.sort(rng.integers(size + 1, size=(count, 2)))
    wild = rng.choice([-1, 0, size + 1, 2**31, 2**62, 2**63 - 1, -(2**63)], spans.shape)
    return np.where(rng.random(spans.shape) < 0.1, wild, spans)


def normalized_by_torch(values, options=None):
    out = np.empty_like(values)
    with without_kernels():
        normalize_utterance(values, out, options or Normalize())
    return out


def assert_normalized_alike(ours, theirs, values):
    # Past this, squares overflow, and neither result means anything.
    usable = np.abs(values).max(axis=0) < 1e17
    # The kernel's one pass loses digits as the first frame gets further from the others.
    tolerance = 1e-4 + 2e-6 * len(values)
    np.testing.assert_allclose(ours[:, usable], theirs[:, usable], rtol=tolerance, atol=tolerance)


def stored_trial(rng, folder, encoding, is_damaged):
    # Past a page, the columns of a compressed matrix are read one by one.
    is_long = rng.random() < 0.1
    width = one_of(rng, *ODD_SIZES[: 8 if is_long else None])
    content, chunks = b"", []
    for _ in range(one_of(rng, 1, 1, 2, 3)):
        # Enough for the 22 bytes that the kernel wants of any entry.
        count = one_of(rng, *ODD_SIZES[width == 1 :])
        rows = count + (PAGE_BYTES + one_of(rng, -1, 0, 1) if is_long else one_of(rng, 0, 0, 1, 50))
        content += b"" if encoding == "npy" else b"key "
        chunks.append([0, len(content), rows, one_of(rng, rows - count, rng.integers(rows - count + 1)), count])
        content += stored(random_matrix(rng, rows, width), encoding)
    chunks = np.array(chunks, np.int64)
    if is_damaged and rng.random() < 0.8:
        content = damaged(rng, content, one_of(rng, *chunks[:, 1]), 128 if encoding == "npy" else 22)
    elif is_damaged:
        # It is the manifest that is wrong, about the offset or the rows.
        chunks[-1, one_of(rng, 1, 2)] += one_of(rng, 1, 4, len(content), 2**32, 2**62)
    (folder / "a.ark").write_bytes(content)

    finishing, bin_masks = Finishing(), int(rng.integers(3))
    if rng.random() < 0.5:
        masks = [[*random_spans(rng, bin_masks, width), *random_spans(rng, 2, count)] for count in chunks[:, 4]]
        finishing = Finishing(FEATURE_VARIANCE_FLOOR, np.array(masks, np.int64), bin_masks, -2.5)
    locator = Locator([folder])
    batch = np.full((len(chunks), chunks[:, 4].max() + one_of(rng, 0, 0, 3), width), np.nan, np.float32)
    if not read_chunks([(locator, "a.ark")], chunks, batch, finishing):
        return "refused"

    for index, (_, offset, rows, start, count) in enumerate(chunks.tolist()):

        def read(matrix, rows=rows, start=start, count=count):
            assert (matrix.row_count, matrix.width) == (rows, width)
            return require_finite(matrix.read(start, start + count))

        try:
            with without_kernels():
                values = locator.read(f"a.ark:{offset}", read)
        except RowError as error:
            raise AssertionError(f"Only NumPy refuses it: {error}") from error
        assert not batch[index, count:].any()
        if finishing.masks is None:
            np.testing.assert_array_equal(batch[index, :count], values)
            continue
        expected = normalized_by_torch(values)
        for which, (first, stop) in enumerate(finishing.masks[index].tolist()):
            along = expected.T if which < bin_masks else expected
            if 0 <= first <= stop <= len(along):
                along[first:stop] = finishing.mask_value
        assert_normalized_alike(batch[index, :count], expected, values)
    return "equal"


@pytest.mark.parametrize("encoding", ["npy", "FM", "CM", "CM2", "CM3"])
def test_stored_features_of_odd_sizes(tmp_path, encoding):
    assert run_trials(stored_trial, tmp_path, encoding, False, share=0.25)["equal"] == 1


@pytest.mark.parametrize("encoding", ["npy", "FM", "CM", "CM2", "CM3"])
def test_damaged_and_cut_stored_features(tmp_path, encoding):
    outcomes = run_trials(stored_trial, tmp_path, encoding, True)
    assert outcomes["equal"] > 0.1 and outcomes["refused"] > 0.1


def test_a_cut_archive_is_found_among_many_whole_ones(tmp_path):
    whole, locator = encode(np.ones((9, 4), np.float32)), Locator([tmp_path])
    archives = [(locator, f"{number}.ark") for number in range(20)]
    chunks, batch = np.array([[number, 0, 9, 0, 2] for number in range(20)]), np.empty((20, 2, 4), np.float32)
    for cut in (None, 0, 19):
        for number, (_, name) in enumerate(archives):
            (tmp_path / name).write_bytes(whole[:-1] if number == cut else whole)
        assert read_chunks(archives, chunks, batch, Finishing()) == (cut is None)


def test_an_npy_header_and_a_manifest_that_agree_on_too_many_rows(tmp_path):
    """The first row wanted is 2**64 bytes in, which a careless product takes for the start."""
    rows = 2**60 + 2
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, 4), }}".ljust(117) + "\n"
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0\x76\0" + header.encode() + bytes(32))
    chunks, batch = np.array([[0, 0, rows, rows - 2, 2]]), np.empty((1, 2, 4), np.float32)
    assert not read_chunks([(Locator([tmp_path]), "a.npy")], chunks, batch, Finishing())


def test_fbank_of_odd_sizes():
    def trial(rng):
        # At this rate a millisecond is two samples.
        window, shift = one_of(rng, *ODD_SIZES[4:], 400, 512, 1025), one_of(rng, *ODD_SIZES, 160)
        # An FFT whose size has fives in it takes other steps.
        has_fives = rng.random() < 0.4
        window = one_of(rng, 40, 80, 160, 200, 400, 1000) if has_fives else window
        fbank = Fbank(
            sample_rate=2000,
            frame_length_ms=window / 2,
            frame_shift_ms=shift / 2,
            num_mel_bins=one_of(rng, *ODD_SIZES),
            window_type=one_of(rng, "povey", "hamming", "hanning", "blackman", "sine", "rectangular"),
            preemphasis_coefficient=one_of(rng, 0.0, 0.97, 1.0),
            remove_dc_offset=one_of(rng, True, False),
            snip_edges=one_of(rng, True, False),
            low_freq=one_of(rng, 0.0, 20.0, 300.0),
            high_freq=one_of(rng, 0.0, -100.0),
            round_to_power_of_two=not has_fives,
        )
        assert is_supported(fbank.spec())
        count = max(1, window + shift * (one_of(rng, *ODD_SIZES[:11]) - 1) + one_of(rng, 0, 0, -1, 1, -window))
        samples = rng.integers(-32768, 32768, count).astype(np.int16)
        waveform = torch.from_numpy(one_of(rng, samples, samples / np.float32(32768)))
        ours = fbank(waveform).numpy()
        with without_kernels():
            theirs = fbank(waveform).numpy()
        # As amplitudes, since the logarithm of a nearly empty bin magnifies rounding.
        np.testing.assert_allclose(np.exp(ours / 2), np.exp(theirs / 2), rtol=1e-4, atol=0.05 * window**0.5)
        return "equal" if len(ours) else "no frames"

    assert run_trials(trial, share=0.5)["equal"] > 0.7


def test_normalising_odd_sizes():
    def trial(rng):
        values = random_matrix(rng, one_of(rng, *ODD_SIZES), one_of(rng, *ODD_SIZES))
        source = values.copy()
        out = one_of(rng, source, np.empty_like(source))
        normalize_utterance(source, out, options := Normalize(mode="utterance", unbiased=one_of(rng, False, True)))
        assert_normalized_alike(out, normalized_by_torch(values, options), values)
        return "equal"

    run_trials(trial)


def test_masking_odd_sizes():
    def trial(rng):
        ours = random_matrix(rng, one_of(rng, *ODD_SIZES), one_of(rng, *ODD_SIZES))
        theirs, augment = ours.copy(), SpecAugment(mask_value=one_of(rng, None, -2.5))
        masks = Masks(random_spans(rng, 2, ours.shape[1]).tolist(), random_spans(rng, 1, len(ours)).tolist(), None)
        augment.mask(ours, masks)
        with without_kernels():
            augment.mask(theirs, masks)
        np.testing.assert_array_equal(ours, theirs)
        return "equal"

    run_trials(trial)


def test_finding_one_value_that_is_not_finite():
    def trial(rng):
        values = random_matrix(rng, 1, rng.integers(1, 300))[0]
        largest = np.finfo(np.float32).max
        values[one_of(rng, 0, -1, rng.integers(len(values)))] = one_of(rng, np.nan, np.inf, largest) * one_of(
            rng, 1, -1
        )
        is_finite = bool(np.isfinite(values).all())
        assert native.all_finite(values) == is_finite
        return "finite" if is_finite else "not finite"

    assert len(run_trials(trial)) == 2


def test_spans_of_whole_and_damaged_flac_files(tmp_path):
    def trial(rng):
        samples, head, frames = random_stream(rng)
        content = head + as_bytes("".join(frames))
        if rng.integers(2):
            samples = (np.cumsum(np.resize(samples, rng.integers(1, 150_000)) >> 6) % 30_000).astype(np.int16)
            soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
            content = file.getvalue()
        is_damaged, start = rng.integers(3) > 0, int(rng.integers(len(samples)))
        stop = int(rng.integers(start, len(samples))) + 1
        (tmp_path / "a.flac").write_bytes(damaged(rng, content, 0, 64) if is_damaged else content)
        if (ours := decoded(tmp_path / "a.flac", start, stop)) is None:
            return "refused" if is_damaged else "whole, and left to libsndfile"
        np.testing.assert_array_equal(ours, samples[start:stop])
        return "equal"

    outcomes = run_trials(trial, share=3)
    assert outcomes["equal"] > 0.4 and outcomes["refused"] > 0.1 and outcomes["whole, and left to libsndfile"] < 0.1
