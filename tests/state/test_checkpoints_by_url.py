"""Of a remote checkpoint, only our state is fetched."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoints

from speech_datamodule import SpeechToTextDataModule
from speech_datamodule.state.checkpoint_files import write_own_file
from speech_datamodule.util.errors import CheckpointError
from tests.storage.test_servers import s3_options
from tests.support.corpora import module, varied, write_split
from tests.support.remote_data import put
from tests.support.servers import etag, serving

WEIGHTS = {f"layer{number}": torch.zeros(1 << 18) for number in range(20)}
MOST_BYTES = 200_000


@pytest.fixture
def data(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(6))
    data = module(tmp_path / "corpus")
    data.setup("fit")
    (tmp_path / "bucket").mkdir()
    return data


def one_file(data, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": WEIGHTS, "SpeechToTextDataModule": data.state_dict()}, path)


def fsdp(data, path):
    checkpoints.save({"model": WEIGHTS}, checkpoint_id=path, no_dist=True)
    torch.save({"SpeechToTextDataModule": data.state_dict()}, path / "meta.pt")


def deepspeed(data, path, name="mp_rank_00"):
    one_file(data, path / f"checkpoint/{name}_model_states.pt")
    torch.save(WEIGHTS, path / "checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt")


def pieces(data, path):
    checkpoints.save({"model": WEIGHTS, "input": data}, checkpoint_id=path, no_dist=True)


def ours(data, path):
    path.mkdir()
    torch.save(WEIGHTS, path / "model.bin")
    write_own_file(path, {"states": [data.state_dict()]})


@pytest.mark.parametrize("save", [one_file, fsdp, deepspeed, pieces, ours])
@pytest.mark.parametrize(
    "settings",
    [{"lists": True}, pytest.param({"status_of_missing": 403, "query": "sig=1"}, marks=pytest.mark.long)],
    ids=["listing", "signed"],
)
def test_no_weight_is_fetched(data, tmp_path, save, settings):
    save(data, tmp_path / "bucket/last.ckpt")
    with serving(tmp_path, marks=etag, **settings) as server:
        url = f"{server.url}/bucket/last.ckpt" + "?sig=1" * ("query" in settings)
        for load in (SpeechToTextDataModule.from_checkpoint, SpeechToTextDataModule.load_from_checkpoint):
            server.sizes.clear()
            assert load(url).tokenizer.pieces == data.tokenizer.pieces
            assert sum(server.sizes) < MOST_BYTES and len(server.sizes) <= 10


@pytest.mark.long
def test_on_s3(data, tmp_path, monkeypatch):
    one_file(data, tmp_path / "bucket/last.ckpt")
    with serving(tmp_path, marks=etag) as server:
        remote = s3_options(server, monkeypatch)
        restored = SpeechToTextDataModule.from_checkpoint("s3://bucket/last.ckpt", remote=remote)
    assert restored.tokenizer.pieces == data.tokenizer.pieces and sum(server.sizes) < MOST_BYTES


@pytest.mark.long
def test_an_unusual_name_is_found_by_listing_and_a_server_may_ignore_ranges(data, tmp_path):
    deepspeed(data, tmp_path / "bucket/last.ckpt", "bf16_zero_pp_rank_0_mp_rank_00")
    with serving(tmp_path, lists=True, honours_ranges=False) as server:
        for url in (f"{server.url}/bucket/last.ckpt/", f"file://{tmp_path}/bucket/last.ckpt"):
            assert SpeechToTextDataModule.from_checkpoint(url).tokenizer.pieces == data.tokenizer.pieces


@pytest.mark.parametrize(
    ("name", "said"), [("none.ckpt", "no such file. Check the URL"), ("short.ckpt", "complete file")]
)
def test_what_is_no_checkpoint_is_named(data, tmp_path, name, said):
    one_file(data, tmp_path / "bucket/last.ckpt")
    put(tmp_path / "short.ckpt", (tmp_path / "bucket/last.ckpt").read_bytes()[:500_000])
    with serving(tmp_path) as server, pytest.raises(CheckpointError, match=f"{name}.*{said}"):
        SpeechToTextDataModule.from_checkpoint(f"{server.url}/{name}")
