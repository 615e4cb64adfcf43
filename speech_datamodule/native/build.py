"""Compiles the kernels. Installing does this; after changing them, run `python speech_datamodule/native/build.py`.

It imports nothing from the package, whose dependencies are not installed while a wheel is built.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

_FOLDER = Path(__file__).parent
# The first release for Apple silicon, and the first in which Python has os.preadv.
_OLDEST_MACOS = "11.0"


def is_x86(machine: str | None = None) -> bool:
    return (machine or platform.machine()).lower() in ("x86_64", "amd64")


def sources() -> list[Path]:
    return sorted(_FOLDER.glob("*.c"))


def library_path() -> Path:
    """The name holds a hash of the sources, so a library that was compiled from older ones is never loaded."""
    content = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.[ch]")))
    return _FOLDER / f"kernels-{platform.machine()}-{hashlib.sha256(content).hexdigest()[:12]}.so"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def flags(system: str, machine: str) -> list[str]:
    """Returns the compiler's flags for a platform, named as `platform.system()` and `platform.machine()` name it."""
    chosen = ["-O3", "-funroll-loops", "-std=gnu11", "-shared", "-fPIC", "-fno-math-errno", "-fno-strict-aliasing"]
    if is_x86(machine):
        chosen += ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mlzcnt"]
    if system == "Darwin":
        # Under Rosetta, the compiler's default architecture may not be Python's.
        chosen += ["-arch", machine, f"-mmacosx-version-min={_OLDEST_MACOS}"]
    return chosen


def platform_tag() -> str:
    """Returns the tag of a wheel that holds the library."""
    # A Python for macOS may call itself universal2, but the library is for one architecture.
    is_macos = platform.system() == "Darwin"
    name = f"macosx-{_OLDEST_MACOS}-{platform.machine()}" if is_macos else sysconfig.get_platform()
    return name.replace("-", "_").replace(".", "_")


def compile_to(library: Path, *more_flags: str) -> Path:
    command = [*compiler(), *flags(platform.system(), platform.machine()), *more_flags]
    subprocess.run([*command, *map(str, sources()), "-o", library, "-lm"], check=True)
    return library


def compile_library() -> Path:
    # Machines of another architecture may share this folder.
    for stale in _FOLDER.glob(f"kernels-{platform.machine()}-*.so"):
        stale.unlink()
    return compile_to(library_path())


if __name__ == "__main__":
    print(compile_library())
