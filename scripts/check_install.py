"""Installs the package with no compiler, from a wheel and from its git URL, and trains with each.

python scripts/check_install.py
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

from build_wheel import CHECKOUT, build

WARNING = "Running without the C kernels"
OWN_APP = """
import sys, hydra, speech_datamodule
from speech_datamodule.native import kernels

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    assert speech_datamodule.__file__.startswith(sys.prefix), speech_datamodule.__file__
    assert (kernels() is not None) == config.expects_kernels
    assert len(hydra.utils.instantiate(config.data).plan()) > 0

main()
"""


def run(*command, folder):
    """Returns what it logged. Its PATH holds only the new environment and git, so it finds no compiler."""
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "PYTHONPATH")}
    environment |= {"PATH": str(folder / "venv/bin"), "XDG_CACHE_HOME": str(folder / "cache")}
    command = list(map(str, command))
    result = subprocess.run(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True, timeout=600)
    if result.returncode:
        sys.exit(f"{result.stderr}This failed: {' '.join(command)}")
    return result.stderr


def check(source, folder, *, expects_kernels):
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    (folder / "venv/bin/git").symlink_to(shutil.which("git"))
    # The dependencies are borrowed, as they are gigabytes. The editable install beside them is not followed.
    (next((folder / "venv/lib").glob("*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed", "--no-cache-dir", source]
    run(python, *install, folder=folder)

    (folder / "app.py").write_text(OWN_APP)
    (folder / "app.yaml").write_text(f"defaults: [data: demo, _self_]\nexpects_kernels: {expects_kernels}\n")
    run(python, "app.py", folder=folder)
    logged = run(folder / "venv/bin/speech-datamodule", "train", "trainer.max_steps=4", folder=folder)
    assert (folder / "runs/checkpoints/last.ckpt").exists()
    assert logged.count(WARNING) == logged.count("they were not compiled") == (not expects_kernels), logged


def check_sdist(sdist):
    """It must hold every tracked file, so that the tests and the docs can be built from it."""
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    # The top-level `conf` is only a link into the package.
    if missing := sorted(name for name in set(tracked.split("\0")) - held if (CHECKOUT / name).is_file()):
        sys.exit(f"The sdist lacks {', '.join(missing)}. Add them to only-include in pyproject.toml.")


def main():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        # On Linux, this checks the wheel's tag with auditwheel.
        sdist, wheel = build(Path(first))
        check_sdist(sdist)
        check(wheel, Path(first), expects_kernels=True)
        check(f"git+{CHECKOUT.as_uri()}", Path(second), expects_kernels=False)
    print(f"With no compiler, trained from {wheel.name} with the kernels, and from the git URL without them.")


if __name__ == "__main__":
    main()
