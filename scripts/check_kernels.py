"""Runs the tests of the C kernels, with many more mutations, under AddressSanitizer and UBSan. It needs GCC.

python scripts/check_kernels.py [--trials NUMBER] [pytest's arguments]
"""

import argparse
import ctypes
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SANITIZERS = ("-g", "-fno-omit-frame-pointer", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
TESTS = ("native", "features", "storage/test_kaldi_reader.py", "storage/test_audio.py", "tasks/test_chunks.py")


def run_tests(library, for_pytest):
    """In the process that was started with the sanitizer's runtime."""
    # Programs that the tests start are not ours to check.
    del os.environ["LD_PRELOAD"]
    import pytest

    from speech_datamodule import native
    from speech_datamodule.native import build
    from speech_datamodule.util import memory

    build.library_path = lambda: library
    if native.kernels() is None or native.kernels()._name != str(library):
        sys.exit("The sanitized kernels were not loaded. They need AVX2, and SPEECH_DATAMODULE_KERNELS must not be 0.")
    # The sanitizer sees no overrun in recycled pages, so every array must come from the heap, at its exact size.
    memory._SMALLEST_BYTES = sys.maxsize
    array = memory.recycled([100_001], "u1")
    if not ctypes.CDLL(None)["__asan_address_is_poisoned"](ctypes.c_void_p(array.ctypes.data + array.nbytes)):
        sys.exit("The byte after a large array is not watched. Turn off recycling here as memory.py now needs.")
    # pytest's usual capture would swallow the sanitizer's report.
    return pytest.main(["--capture=sys", *(f"tests/{name}" for name in TESTS), *for_pytest])


def runtime(compiler, name):
    path = subprocess.run([*compiler, f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(path):
        sys.exit(f"The compiler has no {name}. Set CC to a GCC that has its sanitizers installed.")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--trials", type=int, default=os.environ.get("SPEECH_MUTATION_TRIALS", "3000"))
    parser.add_argument("--library", type=Path, help=argparse.SUPPRESS)
    options, for_pytest = parser.parse_known_args()
    if options.library:
        return run_tests(options.library, for_pytest)

    build = runpy.run_path(str(CHECKOUT / "speech_datamodule/native/build.py"))
    variables = {
        # The sanitizer looks for C++'s exception handling as it starts, which is before torch brings it in.
        "LD_PRELOAD": " ".join(runtime(build["compiler"](), name) for name in ("libasan.so", "libstdc++.so.6")),
        # Python never frees everything. On an abort, pytest prints which test was running.
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1",
        "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
        "PYTHONPATH": str(CHECKOUT),
        "OMP_NUM_THREADS": "1",
        "SPEECH_MUTATION_TRIALS": str(options.trials),
    }
    with tempfile.TemporaryDirectory() as folder:
        library = build["compile_to"](Path(folder, "kernels.so"), *SANITIZERS)
        command = [sys.executable, Path(__file__).resolve(), "--library", library, *for_pytest]
        return 1 if subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables).returncode else 0


if __name__ == "__main__":
    sys.exit(main())
