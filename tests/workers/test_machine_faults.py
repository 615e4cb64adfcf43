"""Signals, a small /dev/shm, a deleted cache and dead workers."""

import io
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from speech_datamodule import DataError, TextDataModule
from speech_datamodule.util.cache import Cache
from tests.support.corpora import assert_same_batches, module, noise, only_batch, varied, write_split
from tests.support.jobs import CHECKOUT, TIMEOUT_SECONDS, Recorder, run_ranks, trainer
from tests.support.kaldi_data import write_table


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(8))
    return tmp_path / "corpus"


def with_commands(root, commands, **options):
    for name, values in (("wav.scp", commands), ("text", ["a"] * 8), ("utt2dur", [0.215] * 8)):
        write_table(root / "kaldi" / name, {f"u{n}": value for n, value in enumerate(values[: len(commands)])})
    return module(root, train="kaldi", allow_commands=True, batching={"max_rows": 1, "order": "random"}, **options)


def signalled_during_a_command(root, workers):
    """The third command waits until every process of the job has been signalled, as SLURM does."""
    os.setsid()
    wait = "echo $$ >> started; until [ $(wc -l < started) -ne 3 ] || [ -e signalled ]; do sleep 0.02; done"
    data = with_commands(root, [f"{wait}; cat train_0.wav |"] * 8, on_error="skip", loader={"num_workers": workers})
    (root / "signalled").touch()
    data.setup("fit")
    for name in ("started", "signalled"):
        (root / name).unlink()

    def send():
        while not (root / "started").exists() or len(shells := (root / "started").read_text().split()) < 3:
            time.sleep(0.01)
        subprocess.run(
            f"kill -TERM -{os.getpid()} {shells[2]}; touch signalled", shell=True, cwd=root, start_new_session=True
        )

    threading.Thread(target=send, daemon=True).start()
    with pytest.raises(SystemExit):
        trainer(max_epochs=9, callbacks=[ModelCheckpoint(root)], enable_checkpointing=True).fit(Recorder(), data)


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_during_a_command_saves_the_checkpoint_and_skips_no_row(root, workers):
    run_ranks(1, signalled_during_a_command, root, workers)
    assert torch.load(root / "last.ckpt")["SpeechToTextDataModule"]["skipped"]["training"] == 0


def test_a_command_that_a_signal_ends_anyway_is_run_again(root):
    data = with_commands(root, ["[ -e tried ] || { touch tried; kill -KILL $$; }; cat train_0.wav |"])
    assert only_batch(data.train_dataloader()).input_lengths.tolist() == [20]


def with_small_shm(size, program):
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("This machine gives no private /dev/shm.")
    start = "from pathlib import Path; from tests.support.corpora import *; root = Path('corpus').absolute()"
    call, environment = (
        [*private, sys.executable, "-c", f"{start}\n{program}"],
        os.environ | {"PYTHONPATH": str(CHECKOUT)},
    )
    return subprocess.run(call, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment)


@pytest.mark.long
def test_batches_larger_than_dev_shm_are_served_and_a_full_one_is_explained(root):
    result = with_small_shm(
        "1m",
        """
options = {"features": "waveform", "batching": {"max_rows": 2, "pad_to_seconds": 30}}
assert_same_batches(*(module(root, loader={"num_workers": n}, **options).train_dataloader() for n in (2, 0)))
print("served")
try:
    Path("/dev/shm/filler").write_bytes(bytes(2 << 20))
except OSError:
    list(module(root, loader={"num_workers": 1}).train_dataloader())
""",
    )
    assert result.stdout == "served\n" and "/dev/shm is full" in result.stderr and "--shm-size" in result.stderr


def parquet_module(root, **options):
    files = [io.BytesIO() for _ in range(4)]
    for number, file in enumerate(files):
        soundfile.write(file, noise(4000 + 800 * number, number), 16000, format="WAV")
    columns = {"id": list("abcd"), "audio": [{"bytes": file.getvalue()} for file in files], "text": list("abcd")}
    pyarrow.parquet.write_table(pa.table(columns), root / "a.parquet")
    return module(root, train="a.parquet", extras=["text"], **options)


def text_module(root, **options):
    (root / "a.txt").write_text("ab\nba\nabba\n")
    return TextDataModule(root=root, train="a.txt", tokenizer={"model_type": "char"}, **options)


@pytest.mark.parametrize("make", [parquet_module, text_module])
@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
@pytest.mark.long
def test_the_cache_can_be_deleted_during_a_run(root, tmp_path, make, start_method):
    loader = {"num_workers": int(bool(start_method)), "multiprocessing_context": start_method}
    data = make(root, cache_dir=tmp_path / "doomed", loader=loader)
    data.setup("fit")
    batches = data.train_dataloader()
    shutil.rmtree(tmp_path / "doomed")
    assert_same_batches(batches, (whole := make(root, loader={"num_workers": 0})).train_dataloader())
    assert data.state_dict() == whole.state_dict()


def with_a_killed_worker(root):
    options = {"features": "waveform", "batching": {"max_rows": 1, "pad_to_seconds": 3}}
    batches = iter(loader := module(root, loader={"num_workers": 1}, **options).train_dataloader())
    next(batches)
    # torch's own handler would raise at once, and not while a batch is being fetched.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    time.sleep(0.5)
    os.kill(loader._iterator._workers[0].pid, signal.SIGKILL)
    with pytest.raises(DataError, match=r"worker \(process \d+\) was killed by SIGKILL.*out of memory.*num_workers"):
        list(batches)


class Killer:
    def __call__(self, values):
        if torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        return values


def with_a_worker_killed_while_we_wait(root):
    with pytest.raises(DataError, match="was killed by SIGKILL"):
        trainer(max_epochs=1).fit(
            Recorder(), module(root, loader={"num_workers": 2}, transforms=Killer(), batching={"max_rows": 1})
        )


def with_a_worker_killed_during_a_step(root):
    class Killing(Recorder):
        def on_train_batch_end(self, *_):
            os.kill(self.trainer.train_dataloader._iterator._workers[0].pid, signal.SIGKILL)
            time.sleep(30)

    logging.getLogger("speech_datamodule").addHandler(logging.StreamHandler(text := io.StringIO()))
    with pytest.raises(RuntimeError):
        trainer(max_epochs=1).fit(Killing(), module(root, loader={"num_workers": 1}))
    assert "was killed by SIGKILL" in text.getvalue() and "out of memory" in text.getvalue()


@pytest.mark.parametrize(
    "run", [with_a_killed_worker, with_a_worker_killed_while_we_wait, with_a_worker_killed_during_a_step]
)
def test_a_killed_worker_is_named_with_its_likely_cause(root, run):
    run_ranks(1, run, root)


@pytest.mark.parametrize("size", [1 << 19, 40 << 20])
def test_words_that_changed_places_in_a_cached_file_are_noticed(tmp_path, size):
    content, cache = noise(size // 2).tobytes(), Cache(tmp_path)
    path = cache.file("a", 1, ".bin", lambda partial: partial.write_bytes(content))
    middle = size // 2 + 64
    Path(path).write_bytes(
        content[:middle] + content[middle + 8 : middle + 16] + content[middle : middle + 8] + content[middle + 16 :]
    )
    assert cache.file("a", 1, ".bin", lambda partial: partial.write_bytes(content)).read_bytes() == content
