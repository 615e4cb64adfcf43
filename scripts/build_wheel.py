"""Builds the sdist and a wheel with the C kernels. On Linux, the wheel gets the manylinux tag that PyPI needs.

python scripts/build_wheel.py [FOLDER]
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
OLDEST_GLIBC = (2, 17)
MANYLINUX = f"manylinux_{OLDEST_GLIBC[0]}_{OLDEST_GLIBC[1]}_{platform.machine()}"


def output_of(module, *arguments):
    result = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}{module} failed. Its output is above.")
    return result.stdout


def require_manylinux(wheel):
    """Exits unless auditwheel finds that the wheel needs no newer glibc than OLDEST_GLIBC, and no other library."""
    report = output_of("auditwheel", "show", wheel)
    found = re.search(r'consistent with the following platform tag: "manylinux_(\d+)_(\d+)_', " ".join(report.split()))
    if not found or tuple(map(int, found.groups())) > OLDEST_GLIBC:
        sys.exit(f"{report}\nThe wheel cannot be tagged {MANYLINUX}. Avoid the newer symbols or libraries named above.")


def build(folder):
    """Returns the paths of the sdist and the wheel."""
    with tempfile.TemporaryDirectory() as temporary:
        # `build` makes the wheel from the sdist, so this also shows that the sdist can be built.
        output_of("build", "--outdir", temporary, CHECKOUT)
        (wheel,) = Path(temporary).glob("*.whl")
        if wheel.name.endswith("-any.whl"):
            sys.exit("The C kernels were not compiled. To see why, run: python speech_datamodule/native/build.py")
        if sys.platform == "linux":
            # The kernels link only to glibc, so `auditwheel repair` would have no library to add.
            wheel = wheel.with_name(output_of("wheel", "tags", f"--platform-tag={MANYLINUX}", wheel).strip())
            require_manylinux(wheel)
        folder.mkdir(parents=True, exist_ok=True)
        return [Path(shutil.copy(path, folder)) for path in (*Path(temporary).glob("*.tar.gz"), wheel)]


if __name__ == "__main__":
    print(*build(Path(sys.argv[1]) if sys.argv[1:] else CHECKOUT / "dist"), sep="\n")
