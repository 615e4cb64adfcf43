import functools
import os
import platform
from unittest import mock

import pytest
import torch

from speech_datamodule import native
from speech_datamodule.native import build
from tests.support.corpora import module, write_split


@pytest.fixture
def unloaded(monkeypatch):
    """A process that has not yet looked for the kernels."""
    monkeypatch.setattr(native, "_load", functools.cache(native._load.__wrapped__))
    monkeypatch.setattr(native, "kernels", functools.cache(native.kernels.__wrapped__))
    with mock.patch.dict(os.environ):
        for name in ("SPEECH_DATAMODULE_KERNELS", "ATEN_CPU_CAPABILITY", native._WARNED, *native._RANK_VARIABLES):
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("capability", "content", "cause"),
    [
        ("AVX2", None, "they were not compiled. Install a C compiler"),
        ("AVX512", b"for another system", "they cannot be loaded"),
        ("DEFAULT", None, "this CPU lacks AVX2"),
    ],
)
def test_a_run_without_kernels_says_why_once(tmp_path, monkeypatch, caplog, unloaded, capability, content, cause):
    if content:
        (tmp_path / "kernels.so").write_bytes(content)
    monkeypatch.setattr(build, "library_path", lambda: tmp_path / "kernels.so")
    monkeypatch.setattr(build, "is_x86", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    write_split(tmp_path, "train", [0.3, 0.4])
    for _ in range(2):
        data = module(tmp_path, val="train")
        assert sum(map(len, data.train_dataloader())) == sum(map(len, data.val_dataloader())) == 2
    (line,) = [message for message in caplog.messages if "kernels" in message]
    assert cause in line and "\n" not in line


def test_arm_needs_no_avx2_and_nothing_is_logged_with_the_kernels(monkeypatch, caplog, kernels, unloaded):
    monkeypatch.setattr(build, "is_x86", lambda: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    native.warn_if_no_kernels()
    assert native.kernels() is not None and caplog.messages == []


def test_a_wheel_for_macos_is_tagged_with_one_architecture(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(build.sysconfig, "get_platform", lambda: "macosx-10.9-universal2")
    assert build.platform_tag() == "macosx_11_0_arm64"
