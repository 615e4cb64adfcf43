"""Compiles the kernels. Installing does this; after changing them, run `python speech_datamodule/native/build.py`.

It imports nothing of the package, whose dependencies are absent while a wheel is built.
"""

import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

_FOLDER = Path(__file__).parent
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def library_path() -> Path:
    """Named after its sources, so that a library left from older ones is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.[ch]")))
    return _FOLDER / f"kernels-{platform.machine()}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def compile_to(library: Path, *more_flags: str) -> Path:
    flags = ["-O3", "-funroll-loops", "-std=gnu11", "-shared", "-fPIC", "-fno-math-errno", "-fno-strict-aliasing"]
    flags += ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mlzcnt"] if IS_X86 else []
    sources = sorted(map(str, _FOLDER.glob("*.c")))
    subprocess.run([*compiler(), *flags, *more_flags, *sources, "-o", library, "-lm"], check=True)
    return library


def compile_library() -> Path:
    for stale in _FOLDER.glob("kernels-*.so"):
        stale.unlink()
    return compile_to(library_path())


if __name__ == "__main__":
    print(compile_library())
