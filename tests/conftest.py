import os

# Two test processes share two cores, and so do the ranks that they start.
os.environ["OMP_NUM_THREADS"] = "1"
# Our own servers are never reached through the machine's proxy.
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))

import gc
from pathlib import Path

import pytest

from speech_datamodule import native

pytest.register_assert_rewrite("tests.support.expected_runs")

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


@pytest.fixture(autouse=True)
def no_protocol_used_yet(monkeypatch):
    """A test that stands in for gcsfs must not decide how later tests' workers start."""
    monkeypatch.setattr("speech_datamodule.storage.clients._protocols_used", set())


@pytest.fixture
def waits(monkeypatch):
    """The seconds that were to be waited before each retry. None is really waited."""
    seconds = []
    monkeypatch.setattr("speech_datamodule.storage.throttling.sleep", seconds.append)
    return seconds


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


def pytest_collection_finish():
    # The libraries hold a million objects, which every collection and every forked worker would go through.
    gc.collect()
    gc.freeze()
