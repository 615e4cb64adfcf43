"""Two torchrun nodes on loopback."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.corpora import varied, write_split
from tests.support.jobs import CHECKOUT, TIMEOUT_SECONDS, free_port

JOB = """
import json, os, pathlib
from tests.support.corpora import module
from tests.support.jobs import fit, ids_of

seen = {}
for cache in ("shared", f"node{os.environ['GROUP_RANK']}"):
    options = {"tokenizer": {"vocab_size": 24}, "batching": {"max_rows": 2}}
    data = module(pathlib.Path("corpus"), val="train", cache_dir=cache, **options)
    model = fit(data, max_epochs=1, num_nodes=2, strategy="ddp")
    seen[cache[:4]] = [ids_of(model.batches()), ids_of(model.batches("val")), data.tokenizer.pieces]
pathlib.Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""


@pytest.mark.long
def test_two_nodes_with_a_shared_cache_and_with_their_own(tmp_path):
    everything = sorted(row["id"] for row in write_split(tmp_path / "corpus", "train", varied(13)))
    (tmp_path / "job.py").write_text(JOB)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT), "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [subprocess.Popen([*launch, f"--node-rank={rank}", "job.py"], env=environment) for rank in range(2)]
    try:
        assert [node.wait(TIMEOUT_SECONDS) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    for kind in ("shar", "node"):
        assert [sorted(first[kind][part] + second[kind][part]) for part in (0, 1)] == [everything] * 2
        assert first[kind][2] == second[kind][2]
    assert [len(list((tmp_path / cache).glob("*.model"))) for cache in ("shared", "node0", "node1")] == [1, 1, 1]
