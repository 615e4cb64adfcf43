import os

# Two test processes share two cores, and so do the ranks that they start.
os.environ["OMP_NUM_THREADS"] = "1"

from pathlib import Path

import pytest

from speech_datamodule import native

pytest.register_assert_rewrite("tests.expected_runs")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def reference():
    """The folder of real data and real tools' outputs."""
    folder = Path(os.environ.get("SPEECH_REFERENCE_DATA", SHARED / "data"))
    if not folder.is_dir():
        if os.environ.get("CI") and SHARED.exists():
            pytest.fail(f"The reference data is missing from {folder}.")
        pytest.skip(f"No reference data at {folder}; set SPEECH_REFERENCE_DATA.")
    return folder


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kernels():
    if native.kernels() is None:
        if os.environ.get("CI"):
            pytest.fail("The C kernels were not compiled.")
        pytest.skip("The C kernels were not compiled.")


@pytest.fixture(params=["c", "torch"])
def either_arithmetic(request, monkeypatch):
    """Runs a test with the C kernels, and again with what stands in for them."""
    if request.param == "c":
        request.getfixturevalue("kernels")
    else:
        monkeypatch.setattr(native, "kernels", lambda: None)
