"""Checks the C kernels for other platforms, from an x86-64 Linux machine.

python scripts/check_platforms.py

Arm Linux: the kernels are cross-compiled with GCC and with Clang, run under QEMU, and compared with this machine's.
macOS: they are cross-compiled and linked, but not run. A step whose tools are missing is skipped, and says so.

apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
pip install ziglang
"""

import ctypes
import importlib.util
import io
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from speech_datamodule import Fbank, NemoLogMel, WhisperLogMel, native
from speech_datamodule.native import build

DRIVER = Path(__file__).with_name("kernel_driver.c")
ARM_GCC, QEMU, ARM_LIBRARIES = "aarch64-linux-gnu-gcc", "qemu-aarch64", "/usr/aarch64-linux-gnu"
MACHO_CPU_TYPES = {"arm64": 0x0100000C, "x86_64": 0x01000007}
# Compilers fuse multiplications and additions in different places. The values are log energies and z-scores.
ROUNDING = 1e-3
SAMPLE_ROUNDING = 1e-6
RANDOM = np.random.default_rng(0)


class Call:
    """One call of a kernel, in the form that kernel_driver.c reads."""

    def __init__(self, name, *, tolerance=0.0):
        self.name, self.tolerance, self.memory = name, tolerance, b""

    def put(self, content):
        """Returns the offset. The padding aligns the next one, and is the spare bytes that the FLAC kernels need."""
        offset, self.memory = len(self.memory), self.memory + bytes(content) + bytes(16 - len(bytes(content)) % 8)
        return offset

    def of(self, *arguments, out=None, succeeds=True):
        """`out` is the argument whose content is compared afterwards."""
        self.out, self.out_offset, self.succeeds, words = np.zeros(0) if out is None else out, 0, succeeds, b""
        for argument in arguments:
            value = self.put(argument.tobytes()) if isinstance(argument, np.ndarray) else argument
            self.out_offset = value if argument is out else self.out_offset
            words += struct.pack("<d" if isinstance(value, float) else "<q", value)
        self.request = struct.pack("<16sq80s", self.name.encode(), len(self.memory), words) + self.memory
        return self

    def answer(self, stream):
        (result,), memory = struct.unpack("<q", stream.read(8)), stream.read(len(self.memory))
        return result, np.frombuffer(memory, self.out.dtype, self.out.size, self.out_offset)


def speech_like(count):
    time = np.arange(count)
    return (sum(3000 * np.sin(time * step) for step in (0.02, 0.3, 1.3)) + RANDOM.normal(0, 200, count)).astype("<i2")


class FbankRecorder:
    """Stands in for the library, to get the filterbank's tables as the extractors make them."""

    def __init__(self):
        self.calls = []

    def fbank(self, reference, samples, are_int16, frames, features):
        bank = bytes(reference._obj)
        window, shift, size, filters, *_, first, second, third, spans, weights = struct.unpack("<5q3d5Q", bank)
        weight_count = int(np.frombuffer(ctypes.string_at(spans, 8 * filters), "<i4")[1::2].sum())
        sizes = {first: 4 * window, second: 8 * size, third: 2 * size, spans: 8 * filters, weights: 4 * weight_count}
        call = Call("fbank", tolerance=ROUNDING)
        offsets = [call.put(ctypes.string_at(address, count)) for address, count in sizes.items()]
        content = ctypes.string_at(samples, ((frames - 1) * shift + window) * (2 if are_int16 else 4))
        moved, out = call.put(bank[:64] + struct.pack("<5q", *offsets)), np.zeros((frames, filters), "<f4")
        self.calls.append(call.of(moved, call.put(content), int(are_int16), frames, out, out=out))
        ctypes.memset(features, 0, out.nbytes)
        return 1


def fbank_calls():
    import torch

    extractors = [Fbank(), Fbank(sample_rate=8000, num_mel_bins=23), WhisperLogMel(), NemoLogMel()]
    with mock.patch.object(native, "kernels", return_value=(recorder := FbankRecorder())):
        for extractor in extractors:
            samples = torch.from_numpy(speech_like(16_123))
            extractor(samples)
            extractor(samples / 32768)
    assert len(recorder.calls) == 2 * len(extractors)
    return recorder.calls


def flac_calls():
    signals = [speech_like(20_011), speech_like(9000) // 64 * 64, np.zeros(9000), RANDOM.integers(-32768, 32768, 9000)]
    for samples in signals:
        soundfile.write(file := io.BytesIO(), samples.astype("<i2"), 16000, format="FLAC")
        content, start, is_last = np.frombuffer(file.getvalue(), "u1"), 4, False
        while not is_last:
            is_last, start = content[start] >= 128, start + 4 + int.from_bytes(content[start + 1 : start + 4], "big")
        frames, count, out, found = content[start:], len(samples), np.zeros(len(samples), "<i2"), np.zeros(3, "<i8")
        yield Call("decode_flac").of(frames, len(frames), 0, 0, out, count, count, out=out)
        yield Call("find_flac_frame").of(
            frames, len(frames), int.from_bytes(content[8:10], "big"), 8500, found, out=found
        )
        (damaged := frames.copy())[len(frames) // 2] ^= 16
        yield Call("decode_flac").of(damaged, len(frames), 0, 0, out, count, count, succeeds=False)


def opus_calls():
    content = np.array([3, 1, 4, 1, 5, 0, 2, 6], "u1")
    out = np.zeros((8, 2), "<f4")
    # After a good packet come an empty one, a bad one, one past the end, and one that there is no room for.
    for bounds, room in (([0, 2, 2, 8], 8), ([0, 5, 8], 8), ([0, 3, 9], 8), ([0, 3, 8], 7)):
        yield Call("decode_opus").of(content, 8, np.array(bounds, "<i8"), len(bounds) - 1, out, room, out=out)
    yield Call("decode_opus").of(content, 8, np.array([-1, 4], "<i8"), 1, out, 8, succeeds=False)


def matrix_calls():
    for rows, width in ((1, 1), (37, 23), (300, 80), (65, 257)):
        values, out = RANDOM.normal(5, 3, (rows, width)).astype("<f4"), np.zeros((rows, width), "<f4")
        for offset in (0.0, 1e-5):
            yield Call("normalize", tolerance=ROUNDING).of(values, out, rows, width, 1e-10, offset, out=out)
        yield Call("fill_columns").of(values, rows, width, width // 3, width, -1.5, out=values)
        yield Call("all_finite").of(values, values.size)
        yield Call("all_finite").of(np.append(values, np.float32("nan")), values.size + 1, succeeds=False)


def augmentation_calls():
    for count in (1, 700, 20_011):
        whole = speech_like(count)
        signal = whole / np.float32(32768)
        out = np.zeros(count, "<f4")
        total = np.zeros(1, "<f8")
        yield Call("from_int16").of(whole, count, out, out=out)
        yield Call("energy", tolerance=SAMPLE_ROUNDING * count).of(signal, count, total, out=total)
        yield Call("add_scaled", tolerance=SAMPLE_ROUNDING).of(signal, signal[::-1], 0.3, count, out, out=out)
        for length in (1, 641, 9000):
            response = RANDOM.normal(0, length**-0.5, length).astype("<f4")
            call = Call("convolve", tolerance=SAMPLE_ROUNDING)
            yield call.of(signal, count, response, length, length // 2, out, out=out)
        # Any weights will do to compare the arithmetic.
        weights = RANDOM.normal(0, 0.1, (257, 16)).astype("<f4")
        gains = RANDOM.normal(0, 0.002, (128, 2, 11, 5, 2)).astype("<f4")
        call = Call("polyphase", tolerance=SAMPLE_ROUNDING)
        yield call.of(signal, count, gains, 11, 9, 20, -100, out, count, out=out)
        call = Call("interpolate", tolerance=SAMPLE_ROUNDING)
        yield call.of(np.resize(signal, 2 * count + 16), 1.87654321, weights, out, count, out=out)
    out = np.zeros(1_000_000, "<f4")
    yield Call("normal_numbers", tolerance=SAMPLE_ROUNDING).of(
        np.array([1, 2, 3, 4, 1, 5], "<u8"), len(out), out, out=out
    )


def stored_calls(file):
    """Writes a matrix to the file in each of Kaldi's encodings, and as .npy."""
    for rows, width in ((50, 23), (5000, 80)):
        values, header = RANDOM.normal(size=(rows, width)).astype("<f4"), struct.pack("<ffii", -7, 19, rows, width)
        percentiles = np.sort(RANDOM.integers(0, 65536, (width, 4))).astype("<u2").tobytes()
        np.save(npy := io.BytesIO(), values)
        for content in (
            npy.getvalue(),
            b"\0BFM " + struct.pack("<bibi", 4, rows, 4, width) + values.tobytes(),
            b"\0BCM " + header + percentiles + RANDOM.bytes(rows * width),
            b"\0BCM2 " + header + RANDOM.bytes(2 * rows * width),
            b"\0BCM3 " + header + RANDOM.bytes(rows * width),
        ):
            chunks = np.array([[file.fileno(), file.tell(), rows, *span] for span in ((0, 41), (11, 30))], "<i8")
            file.write(content)
            masks, out = np.array([[2, 13, 5, 9]] * 2, "<i8"), np.ones((2, 41, width), "<f4")
            # Without normalising, every bit must be the same.
            for variance, tolerance in ((0.0, 0.0), (1e-10, ROUNDING)):
                call = Call("read_stored", tolerance=tolerance)
                yield call.of(chunks, 2, 41, width, variance, masks, 2, 1, 0.5, out, out=out)
    file.flush()


def wav_calls(folder):
    samples, out = speech_like(1003), np.zeros(900, "<i2")
    soundfile.write(folder / "a.wav", samples, 16000)
    texts = (np.frombuffer(text, np.uint8) for text in (bytes(folder) + b"\0\0", b"a.wav"))
    wavs = np.array([0, 5, 7, len(out), 0, 0, 0, 0], "<i8")
    yield Call("read_wavs").of(*texts, wavs, 1, 16000, 60.0, np.zeros(512, np.uint8), out, out=out)
    widened = np.ones((2, 701), "<f4")
    yield Call("widen_rows").of(samples, np.array([1, 701, 300, 33], "<i8"), 2, 701, widened, out=widened)


def compiled(compiler, system, machine, library):
    subprocess.run([*compiler, *build.flags(system, machine), *build.sources(), "-o", library, "-lm"], check=True)
    return library


def answers(calls, file, library, compiler, runner=()):
    subprocess.run([*compiler, DRIVER, library, "-o", driver := library.with_suffix(".driver")], check=True)
    requests = b"".join(call.request for call in calls)
    ran = subprocess.run(
        [*runner, driver], input=requests, stdout=subprocess.PIPE, pass_fds=[file.fileno()], check=True
    )
    stream = io.BytesIO(ran.stdout)
    return [call.answer(stream) for call in calls]


def check_arm(name, compiler, folder):
    with tempfile.TemporaryFile() as file:
        calls = [*fbank_calls(), *flac_calls(), *opus_calls(), *matrix_calls(), *stored_calls(file)]
        calls += wav_calls(folder)
        calls += augmentation_calls()
        expected = answers(calls, file, build.compile_to(folder / "x86.so"), build.compiler())
        library = compiled(compiler, "Linux", "aarch64", folder / f"{name}.so")
        found = answers(calls, file, library, [ARM_GCC], [QEMU, "-L", ARM_LIBRARIES])
    largest = 0.0
    for call, (x86_result, x86_values), (result, values) in zip(calls, expected, found, strict=True):
        difference = np.abs(values.astype(float) - x86_values).max(initial=0)
        if result != x86_result or bool(result) != call.succeeds or not difference <= call.tolerance:
            sys.exit(
                f"{name}: {call.name} returned {result} on Arm and {x86_result} here. Values differ by {difference}."
            )
        largest = max(largest, difference)
    print(f"Arm Linux, {name}: {len(calls)} calls agree with x86-64. Rounding differs by at most {largest:.1e}.")


def check_macos(machine, zig, folder):
    target = f"{machine.replace('arm64', 'aarch64')}-macos.11.0"
    library = compiled([*zig, "-target", target], "Darwin", machine, folder / f"macos-{machine}.so")
    # Linking the driver shows that every kernel is exported.
    subprocess.run([*zig, "-target", target, DRIVER, library, "-o", library.with_suffix(".driver")], check=True)
    if struct.unpack("<II", library.read_bytes()[:8]) != (0xFEEDFACF, MACHO_CPU_TYPES[machine]):
        sys.exit(f"The library for macOS is not a Mach-O file for {machine}.")
    print(f"macOS, {machine}: compiled and linked, but not run.")


def zig_compiler():
    """Zig includes Clang and the headers of macOS."""
    if shutil.which("zig"):
        return ["zig", "cc"]
    return [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None


def main():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        print("Skipped: this check runs on x86-64 Linux.")
        return
    zig, missing = zig_compiler(), [tool for tool in (ARM_GCC, QEMU) if not shutil.which(tool)]
    with tempfile.TemporaryDirectory() as name:
        if missing:
            print(f"Skipped Arm Linux, which needs {' and '.join(missing)}. The top of {__file__} says how to install.")
        else:
            check_arm("GCC", [ARM_GCC], Path(name))
        if not zig:
            print("Skipped macOS, and Arm Linux with Clang, which need Zig. Install it with: pip install ziglang")
            return
        if not missing:
            check_arm("Clang", [*zig, "-target", "aarch64-linux-gnu.2.17"], Path(name))
        for machine in MACHO_CPU_TYPES:
            check_macos(machine, zig, Path(name))


if __name__ == "__main__":
    main()
