"""Mono 16-bit FLAC (RFC 9639) with frames of every kind, most of which libsndfile's encoder never writes.

Frames are strings of 0 and 1, so that a test can damage any bit and then make the checksums right again.
"""

import functools

import numpy as np

_FIXED_WEIGHTS = ([], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1])
_SIZE_CODES = {192: 1, 576: 2, 1152: 3, 256: 8, 512: 9, 4096: 12}
# 16 kHz in each of the ways to say it: the code, and what follows the frame's size.
_RATES = ((0, ""), (5, ""), (12, f"{16:08b}"), (13, f"{16000:016b}"), (14, f"{1600:016b}"))


def field(value, width):
    return f"{value % (1 << width):0{width}b}" if width else ""


def as_bytes(bits):
    return int(bits, 2).to_bytes(len(bits) // 8, "big") if bits else b""


@functools.cache
def _crc_table(polynomial, width):
    table = [byte << width - 8 for byte in range(256)]
    for _ in range(8):
        table = [(crc << 1 ^ polynomial * (crc >> width - 1)) % (1 << width) for crc in table]
    return table


def _with_crc(bits, polynomial, width):
    crc, table = 0, _crc_table(polynomial, width)
    for byte in as_bytes(bits):
        crc = (crc << 8 ^ table[crc >> width - 8 ^ byte]) % (1 << width)
    return bits + field(crc, width)


def _residual(rng, values, order):
    size, parameter_bits = len(values) + order, int(rng.choice([4, 5]))
    splits = int(rng.choice([n for n in range(6) if size % (1 << n) == 0 and size >> n >= order]))
    parts = [field(parameter_bits - 4, 2), field(splits, 4)]
    for stop in range((size >> splits) - order, len(values) + 1, size >> splits):
        part = values[max(0, stop - (size >> splits)) : stop]
        folded = [2 * value if value >= 0 else -2 * value - 1 for value in part]
        width = max(folded, default=0).bit_length()
        # Far below the width, a parameter gives runs of zeros that are longer than a word.
        parameter = max(0, width - int(rng.choice([0, 1, 2, 3, 8])))
        if parameter >= 2**parameter_bits - 1 or rng.random() < 0.2:
            parts += ["1" * parameter_bits, field(width, 5), *(field(value, width) for value in part)]
        else:
            parts.append(field(parameter, parameter_bits))
            parts += ["0" * (value >> parameter) + "1" + field(value, parameter) for value in folded]
    return "".join(parts)


def _subframe(rng, size):
    """Its samples, and its bits."""
    wasted, kind = int(rng.choice([0, 0, 0, 1, rng.integers(16)])), rng.choice(4, p=[0.1, 0.1, 0.3, 0.5])
    width = 16 - wasted
    reach = 1 << int(rng.integers(width))
    samples = np.resize(rng.integers(-reach, reach, 1 if kind == 0 else size), size)
    mark = "1" + "0" * (wasted - 1) + "1" if wasted else "0"
    if kind < 2:
        written = samples.tolist()[: size if kind else 1]
        return samples << wasted, field(kind, 7) + mark + "".join(field(value, width) for value in written)
    if kind == 2:
        weights, shift, predictor = _FIXED_WEIGHTS[rng.integers(min(4, size - 1) + 1)], 0, ""
        code = 8 + len(weights)
    else:
        precision, order = int(rng.integers(1, 16)), min(size - 1, int(rng.integers(1, rng.choice([13, 33]))))
        if order == 0:
            return _subframe(rng, size)
        weights = rng.integers(-(1 << precision - 1), 1 << precision - 1, order).tolist()
        shift, code = int(rng.integers(max(0, precision - 3), 16)), 31 + order
        predictor = field(precision - 1, 4) + field(shift, 5) + "".join(field(w, precision) for w in weights)
    order = len(weights)
    errors = (samples - (np.convolve(samples, [0, *weights])[:size] >> shift))[order:].tolist()
    first = "".join(field(value, width) for value in samples[:order].tolist())
    return samples << wasted, field(code, 7) + mark + first + predictor + _residual(rng, errors, order)


def _frame_header(rng, size, place, counts_samples):
    code = _SIZE_CODES.get(size, 6 if size <= 256 and rng.random() < 0.5 else 7)
    rate_code, rate = _RATES[rng.integers(len(_RATES))]
    codes = "".join(field(each, 4) for each in (code, rate_code, 0, rng.choice([0, 8])))
    place = "".join(field(byte, 8) for byte in chr(place).encode("utf-8", "surrogatepass"))
    return f"{0x7FFC:015b}{counts_samples:d}{codes}{place}{field(size - 1, {6: 8, 7: 16}.get(code, 0))}{rate}"


def random_stream(rng):
    """The samples, the bytes before the first frame, and the frames."""
    counts_samples = bool(rng.random() < 0.5)
    block = int(rng.choice([16, 17, 32, 64, 96, 192, 256] * 12 + [*_SIZE_CODES]))
    sizes = [int(rng.integers(16, block + 1)) if counts_samples else block for _ in range(rng.integers(3))]
    sizes.append(int(rng.choice([block, rng.integers(1, block + 1)])))
    samples, frames = [], []
    for index, size in enumerate(sizes):
        values, bits = _subframe(rng, size)
        header = _frame_header(rng, size, sum(sizes[:index]) if counts_samples else index, counts_samples)
        frames.append(_with_crc(_with_crc(header, 0x07, 8) + bits + "0" * (-len(bits) % 8), 0x8005, 16))
        samples.append(values)
    info = [(16 if counts_samples else block, 16), (block, 16), (0, 48), (16000, 20), (0, 3), (15, 5), (sum(sizes), 36)]
    padding = b"\x81\0\0\x05" + bytes(5)
    head = b"fLaC\0\0\0\x22" + as_bytes("".join(field(*each) for each in info)) + bytes(16) + padding
    return np.concatenate(samples).astype(np.int16), head, frames


class _Cursor:
    def __init__(self, bits, at):
        self.bits, self.at = bits, at

    def take(self, width):
        self.at += width
        return int(self.bits[self.at - width : self.at] or "0", 2)

    def unary(self):
        start, self.at = self.at, self.bits.index("1", self.at) + 1
        return self.at - start


def _subframe_end(bits, start, size):
    cursor = _Cursor(bits, start)
    kind = cursor.take(7) % 64
    width = max(1, 16 - (cursor.unary() if cursor.take(1) else 0))
    if kind < 8:
        return cursor.at + width * (size if kind else 1)
    order = kind - (8 if kind < 32 else 31)
    cursor.at += order * width
    if kind >= 32:
        precision = cursor.take(4) + 1
        cursor.at += 5 + order * precision
    parameter_bits, splits = 4 + cursor.take(2) % 2, cursor.take(4)
    for index in range(min(size, 1 << splits)):
        count, parameter = max(0, (size >> splits) - order * (index == 0)), cursor.take(parameter_bits)
        if parameter == 2**parameter_bits - 1:
            width = cursor.take(5)
            cursor.at += count * width
            continue
        for _ in range(count):
            cursor.unary()
            cursor.at += parameter
    return cursor.at


def resealed(damaged, rng):
    """The frame with right checksums, in the places where a decoder of its damaged fields will look for them."""
    # Damage moves the end. These bits stand in for what a longer frame needs.
    bits = damaged + field(int.from_bytes(rng.bytes(2048), "big"), 8 * 2048)
    cursor = _Cursor(bits, 16)
    size_code, rate_code = cursor.take(4), cursor.take(4)
    cursor.at = 32 + 8 * max(1, (bits[32:40] + "0").index("0"))
    size = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
    if size_code in (6, 7):
        size = cursor.take(8 if size_code == 6 else 16) + 1
    cursor.at += {12: 8, 13: 16, 14: 16}.get(rate_code, 0)
    try:
        end = min(len(bits), _subframe_end(bits, cursor.at + 8, size))
    except ValueError:
        return damaged
    # One frame in ten keeps a wrong header checksum, and one in ten whatever pads its last byte.
    header = _with_crc(bits[: cursor.at], 0x07, 8) if rng.random() < 0.9 else bits[: cursor.at + 8]
    padding = "" if rng.random() < 0.9 else bits[end : end + -end % 8]
    return _with_crc(header + bits[cursor.at + 8 : end] + padding.ljust(-end % 8, "0"), 0x8005, 16)
