"""Preparing on one rank while the others wait, and the cache that they share."""

import datetime
import os
import signal
import time

import pytest
from lightning.pytorch.strategies import DDPStrategy

from speech_datamodule import DataError, SpeechToTextDataModule
from speech_datamodule.text import cached_training
from speech_datamodule.util.cache import Cache
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import fit, run_python, run_ranks


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(12))
    return tmp_path / "corpus"


class SlowToPrepare(SpeechToTextDataModule):
    def prepare_data(self):
        time.sleep(8)
        super().prepare_data()


def fit_slowly(root):
    data = SlowToPrepare(root=root, train="train", cache_dir=root.parent / "cache", tokenizer={"vocab_size": 24})
    return len(fit(data, max_epochs=1, strategy=DDPStrategy(timeout=datetime.timedelta(seconds=5))).batches())


@pytest.mark.long
def test_preparing_may_outlast_the_process_groups_timeout(root):
    assert run_ranks(2, fit_slowly, root) == [1, 1]


def fit_too_large(root):
    fit(module(root, tokenizer={"vocab_size": 8000}), max_epochs=1)


def test_an_error_in_preparation_ends_the_job_with_it(root):
    first, second = run_ranks(2, fit_too_large, root, may_fail=True)
    assert isinstance(first, DataError) and "vocab_size" in str(first) and isinstance(second, Exception)


def ask_for_sizes(root):

    train_model = cached_training.train_model

    def train_slowly(*arguments):
        (root.parent / f"trained-by-{os.getpid()}").touch()
        time.sleep(1)
        return train_model(*arguments)

    cached_training.train_model = train_slowly
    data = module(root, tokenizer={"vocab_size": 24})
    return data.vocab_size, data.feature_size, data.tokenizer.encode("red tall")


def test_jobs_that_ask_at_once_train_one_tokenizer(root):
    first, *others = run_ranks(3, ask_for_sizes, root)
    assert others == [first, first] and first[:2] == (24, 80)
    assert len(list(root.parent.glob("trained-by-*"))) == len(list(root.parent.glob("cache/*.model"))) == 1


def die_halfway(folder):
    def write(path):
        path.write_text("hal")
        os.kill(os.getpid(), signal.SIGKILL)

    Cache(folder).file("entry", "key", ".txt", write)


def test_a_killed_writer_leaves_nothing_that_is_read(tmp_path):
    run_ranks(1, die_halfway, tmp_path / "cache")
    assert list((tmp_path / "cache").glob(".*.partial"))
    assert (
        Cache(tmp_path / "cache").file("entry", "key", ".txt", lambda p: p.write_text("whole")).read_text() == "whole"
    )
    assert not list((tmp_path / "cache").glob(".*.partial"))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-2] + bytes([b[-2] ^ 1]) + b[-1:]]
)
def test_damaged_files_are_made_again(root, damage):
    options = {"normalize": "global", "filter": {"max_tokens": 50}}
    expected = list(module(root, **options).train_dataloader())
    files = [path for path in (root.parent / "cache").iterdir() if path.suffix not in (".lock", ".sum", ".clips")]
    assert {path.suffix for path in files} == {".table", ".json", ".model", ".npy", ".seen"}
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert_same_batches(module(root, **options).train_dataloader(), expected)


def prepare_on_a_full_disk(root):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    try:
        module(root).prepare_data()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_full_disk_is_a_clear_error_and_poisons_nothing(root):
    (error,) = run_ranks(1, prepare_on_a_full_disk, root, may_fail=True)
    assert isinstance(error, DataError) and "data.cache_dir" in str(error)
    assert sum(map(len, module(root).train_dataloader())) == 12


def test_nothing_is_written_beside_the_corpus(root, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in [root, *root.iterdir()]}
    fit(module(root, cache_dir=None, normalize="global"), max_epochs=1)
    assert {path: path.stat().st_mtime_ns for path in [root, *root.iterdir()]} == before
    assert list((tmp_path / "user-cache").glob("**/*.model"))


OWN_APP = """
import hydra
from speech_datamodule.text import cached_training
from tests.support.jobs import fit

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    data = hydra.utils.instantiate(config.data)
    model = fit(data, max_epochs=1, devices=2)
    print(f"rank read {data.root} {sum(map(len, model.batches()))}\\n", end="", flush=True)

main()
"""


@pytest.mark.parametrize("chdir", [True, False])
@pytest.mark.long
def test_a_users_hydra_app_finds_a_relative_root_on_both_ranks(root, tmp_path, chdir):
    (tmp_path / "app.py").write_text(OWN_APP)
    (tmp_path / "app.yaml").write_text("defaults: [data: speech_to_text, _self_]\n")
    overrides = ["data.root=corpus", "data.train=train", "data.tokenizer.vocab_size=24", "data.cache_dir=cache"]
    result = run_python("app.py", *overrides, f"hydra.job.chdir={chdir}")
    assert result.stdout.count(f"rank read {root} 6") == 2, result.stderr
    assert list(tmp_path.glob("**/*.model")) == list(tmp_path.glob("cache/*.model"))
