"""Runs the tests of the checkout in the current folder with the oldest dependencies that pyproject.toml allows.

python scripts/check_oldest.py [--python PATH] [--venv FOLDER] [pytest's arguments]

The environment takes about 6 GB, and is kept for the next run.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

try:
    import tomllib
except ModuleNotFoundError:
    try:
        import tomli as tomllib
    except ModuleNotFoundError:
        sys.exit("This needs Python 3.11 or later, or tomli. The Python that `make install` sets up will do.")

RUNTIME_EXTRAS = ("remote", "moses", "ffmpeg", "pretrained", "segments")
# aiobotocore takes few releases of botocore. Without this, pip tries hundreds of releases of moto's boto3 to find one.
MATCHING_BOTO3 = "aiobotocore[boto3]"


def floor(requirement):
    if not (found := re.search(r">=\s*(\d+(?:\.\d+)*)\s*(?:,|$)", requirement)):
        sys.exit(f"pyproject.toml gives no oldest version in {requirement!r}. Add one, as in 'name>=1.2'.")
    return found[1]


def floors(project):
    extras = [requirement for name in RUNTIME_EXTRAS for requirement in project["optional-dependencies"][name]]
    return {re.match(r"[\w.-]+", each)[0]: floor(each) for each in project["dependencies"] + extras}


def is_same_release(first, second):
    """2.6 is 2.6.0, and so is 2.6.0+cpu."""
    return len({re.sub(r"(\.0)*(\+.*)?$", "", version) for version in (first, second)}) == 1


def printed(python, code, **variables):
    """Nothing, if that Python does not start."""
    try:
        result = subprocess.run([python, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    except OSError:
        return ""
    return result.stdout.strip() if result.returncode == 0 else ""


def python_version(python):
    return printed(python, "import sys; print(*sys.version_info[:2], sep='.')")


def prepare(venv, named_python, oldest):
    """Returns the environment's Python. One that is there already is kept, unless another version is wanted."""
    python = venv / "bin/python"
    # pyenv's python3.10 starts only when that version is chosen.
    chosen = {} if named_python else {"PYENV_VERSION": oldest}
    wanted = printed(named_python or f"python{oldest}", "import sys; print(sys.executable)", **chosen)
    if named_python and not wanted:
        sys.exit(f"{named_python} does not start. Give --python the path of a Python.")
    present = python_version(python)
    if not present or (wanted and python_version(wanted) != present):
        if (venv / "pyvenv.cfg").exists():
            shutil.rmtree(venv)
        subprocess.run([wanted or sys.executable, "-m", "venv", venv], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--python", default=os.environ.get("OLDEST_PYTHON"), help="default: the oldest one allowed")
    parser.add_argument("--venv", type=Path, default=Path(__file__).resolve().parents[1] / "build/oldest")
    options, for_pytest = parser.parse_known_args()
    if not Path("pyproject.toml").is_file():
        sys.exit("There is no pyproject.toml here. Run this from the top of a checkout.")
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted, oldest_python = floors(project), floor(project["requires-python"])

    python = prepare(options.venv.absolute(), options.python, oldest_python)
    pins = [f"{name}=={version}" for name, version in wanted.items()]
    # Editable, so that the processes which tests start use this checkout too.
    checkout = ["--editable", f".[dev,{','.join(RUNTIME_EXTRAS)}]"]
    if subprocess.run([python, "-m", "pip", "install", "--quiet", *pins, MATCHING_BOTO3, *checkout]).returncode:
        sys.exit("The oldest versions could not be installed together. pip says why, above.")

    for name, version in wanted.items():
        found = printed(python, f"import importlib.metadata; print(importlib.metadata.version({name!r}))")
        if not is_same_release(found, version):
            sys.exit(f"{name} is {found or 'missing'}, not {version}. Delete {options.venv} and run this again.")
        print(name, found)
    used = python_version(python)
    remark = "" if used == oldest_python else f", not the oldest allowed. Name a Python {oldest_python} with --python."
    print(f"Python {used}{remark}", flush=True)
    sys.exit(subprocess.run([python, "-m", "pytest", "--numprocesses=2", *for_pytest]).returncode)


if __name__ == "__main__":
    main()
