import os

import pytest

from speech_datamodule import Loader
from speech_datamodule.util import parallel
from speech_datamodule.workers.processes import loader_arguments


@pytest.mark.parametrize(
    ("visible", "ranks", "variables", "quota", "workers"),
    [
        (64, 8, {}, {"cpu.max": "max 100000"}, 7),
        (16, 8, {}, {}, 1),
        (8, 8, {"SLURM_CPUS_PER_TASK": "8", "SLURM_NTASKS_PER_NODE": "8"}, {}, 7),
        (6, 4, {"SLURM_CPUS_ON_NODE": "24"}, {}, 5),
        (64, 8, {"SLURM_CPUS_PER_TASK": "8"}, {}, 7),
        (16, 4, {"SLURM_CPUS_PER_TASK": "16", "SLURM_CPUS_ON_NODE": "16"}, {}, 3),
        (16, 4, {"SLURM_CPUS_PER_TASK": "16", "TORCHELASTIC_RUN_ID": "a"}, {}, 3),
        (64, 1, {}, {"cpu.max": "400000 100000"}, 3),
        (64, 8, {}, {"cpu.max": "50000 100000"}, 0),
        (64, 2, {}, {"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (4, 1, {}, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_rank_takes_its_share_of_the_cores_less_one(monkeypatch, tmp_path, visible, ranks, variables, quota, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(visible)))
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(parallel, "_CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, content in quota.items():
        (tmp_path / name).write_text(content + "\n")
    assert loader_arguments(Loader(), 100, ranks, feeds_gpu=False).get("num_workers", 0) == workers
