"""Sees that a contender delivers the audio that it is timed for."""

import numpy as np
import torch

from peers.corpora import SAMPLE_RATE
from peers.loaders import BINS, SPEEDS, log_mel, normalized

HOP = 160
# A lossy format's decoders differ in how much of the encoder's delay and padding they cut off.
LOSSY_SLACK = 1200


class WrongBatchError(Exception):
    pass


def require(holds, fault):
    if not holds:
        raise WrongBatchError(fault)


def check_epoch(work, epoch):
    """Checks every row. Returns the rows of each batch, and the least correlation of a row with its reference."""
    plan = []
    least = 1.0
    for rows, values, lengths in epoch:
        plan.append([int(row) for row in rows])
        shape = (len(rows), int(lengths.max()))
        if work.features:
            shape += (BINS,)
        require(values.dtype == torch.float32 and values.shape == shape, f"a batch is {values.dtype}, {values.shape}")
        for row, padded, length in zip(plan[-1], values.numpy(), lengths.tolist(), strict=True):
            require(length == len(padded) or np.ptp(padded[length:]) == 0, f"row {row} is not padded with one value")
            least = min(least, check_row(work, row, padded[:length]))
    served = sorted(row for rows in plan for row in rows)
    require(served == list(range(len(work.corpus.paths))), "the epoch does not hold each row once")
    return plan, least


def check_row(work, row, values):
    reference = work.corpus.reference(row)
    is_lossy = bool(work.corpus.format.encoding)
    slack = LOSSY_SLACK if is_lossy else 0
    length = len(values)
    if work.features:
        length *= HOP
        slack += 3 * HOP
    if work.augmented:
        # Reverberation and noise leave nothing to compare, but the length shows the change of speed.
        miss = min(abs(length - len(reference) / speed) for speed in SPEEDS)
        require(miss <= slack + SAMPLE_RATE // 100, f"row {row} has not changed its speed")
        require(np.isfinite(values).all() and values.std() > 0, f"row {row} is empty")
        return 1.0
    require(abs(length - len(reference)) <= slack, f"row {row} has {length} samples for {len(reference)}")
    if work.features:
        # The extractors differ in their windows, filters and floors.
        match = feature_correlation(values, log_mel(reference), slack // HOP)
        require(match > 0.7, f"the features of row {row} have a correlation of {match:.2f} with the reference")
        return match
    if not is_lossy:
        require(np.allclose(values, reference, rtol=0, atol=1e-4), f"row {row} has other samples than its file")
        return 1.0
    match = correlation(values, reference, slack)
    require(match > 0.95, f"row {row} has a correlation of {match:.2f} with the reference")
    require(0.95 < np.linalg.norm(values) / np.linalg.norm(reference) < 1.05, f"row {row} has another level")
    return match


def feature_correlation(values, reference, most_shift):
    """Leaves out the bands and frames that SpecAugment made flat."""
    bands = np.ptp(values, axis=0) > 0
    frames = np.flatnonzero(np.ptp(values[: len(reference)], axis=1) > 0)
    require(bands.any() and len(frames) > 0, "a row's features are flat")
    return correlation(normalized(values[frames][:, bands]), normalized(reference[frames][:, bands]), most_shift)


def correlation(one, other, most_shift):
    """The best over shifts in time of up to `most_shift`."""
    one = torch.from_numpy(one).reshape(len(one), -1).T
    other = torch.from_numpy(other).reshape(len(other), -1).T
    size = 1 << (max(one.shape[1], other.shape[1]) + most_shift).bit_length()
    products = torch.fft.irfft((torch.fft.rfft(one, size) * torch.fft.rfft(other, size).conj()).sum(0))
    return float(products.roll(most_shift)[: 2 * most_shift + 1].max() / (one.norm() * other.norm()))
