"""`prepare`, `check` and `pack` in jobs of several real processes, against what one process gives."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from speech_datamodule.cli.launching import launched_job
from speech_datamodule.cli.main import main
from speech_datamodule.corpus import lengths
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.storage.listing import Listings
from speech_datamodule.util import job
from speech_datamodule.util.job import Receipts
from tests.support import shards
from tests.support.corpora import WORDS, module, noise, write_split
from tests.support.jobs import CHECKOUT, TIMEOUT_SECONDS, free_port, run_ranks
from tests.support.servers import etag, serving
from tests.support.tools import pack

ROWS = 300
# Ten rows to a shard.
SHARDS = f"pack.shard_hours={2 / 3600}"
CHECKED = [".exclude.txt.written", "exclude.txt", "report.json"]


class Ended(NamedTuple):
    status: object
    out: str
    err: str
    headers: list[str]
    rows: list[str]


def write_manifest(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def records(tmp_path):
    """Of a corpus whose manifests give no lengths."""
    (root := tmp_path / "corpus").mkdir()
    records = [{"id": f"r{row}", "audio": f"{row}.wav", "text": WORDS[row % 10][:3]} for row in range(ROWS)]
    for row in range(ROWS):
        # Given a path, soundfile waits for the disk after each file.
        soundfile.write(wav := io.BytesIO(), noise(3200 + row % 3, row), 16000, format="WAV")
        (root / f"{row}.wav").write_bytes(wav.getvalue())
    write_manifest(root / "train.jsonl", records)
    write_manifest(root / "dev.jsonl", [{**records[290], "id": "d0"}, records[70]])
    return records


def arguments(name, *more):
    data = ["data.root=corpus", "data.train=train", "data.tokenizer.model_type=char", "data.loader.num_workers=0"]
    return [name, *data, *[SHARDS] * (name == "pack"), *more]


def as_rank(folder, commands, variables, killer):
    """Runs the command, and notes what it reads. `killer` is a kind of read, a row, and a test of when to die there."""
    os.chdir(folder)
    rank, read = int(os.environ["RANK"]), {"headers": [], "rows": []}
    if variables:
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        os.environ.update(variables, SLURM_PROCID=str(rank))

    def note(kind, name):
        read[kind].append(name)
        if killer and killer[:2] == (kind, name):
            while not killer[2]():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    header, use = lengths.read_header, SpeechRows.use
    lengths.read_header = lambda table, *rest: note("headers", table.value("id", rest[1])) or header(table, *rest)
    SpeechRows.use = lambda self, row, *rest: note("rows", self.corpus.value("id", row)) or use(self, row, *rest)
    sys.argv, status = ["speech-datamodule", *commands[rank]], 0
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        return Ended(1, out.getvalue(), status, **read)
    return Ended(status, out.getvalue(), err.getvalue(), **read)


def run(command, caches, *, own=None, variables=None, killer=None):
    """One rank for each letter of `caches`, which names its cache. `own` has further overrides, by rank."""
    commands = [[*command, f"data.cache_dir={cache}", *(own or {}).get(rank, [])] for rank, cache in enumerate(caches)]
    return run_ranks(len(caches), as_rank, Path.cwd(), commands, variables, killer)


def at_once():
    return True


def taken(folder):
    """The files of a folder, which is then removed, so that the next run has the same output."""
    files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    shutil.rmtree(folder)
    return files


def names(rows):
    return sorted(f"r{row}" for row in rows)


def all_read(ranks, kind):
    return sorted(name for rank in ranks for name in getattr(rank, kind))


def cached_headers(cache):
    return sorted(path.read_bytes() for path in Path(cache).glob("headers-*.npy"))


def plant_faults(records):
    Path("corpus/40.wav").write_text("not audio")
    soundfile.write("corpus/100.wav", np.zeros(3200), 16000)
    soundfile.write("corpus/170.wav", noise(1600), 8000)
    records[200]["text"], records[250]["id"] = "far too much for so little time", "r3"
    write_manifest(Path("corpus/train.jsonl"), records)


def test_three_ranks_on_two_caches_check_as_one_process_does(records):
    plant_faults(records)
    command = arguments("check", "data.val=dev", "data.test=absent")
    (alone,), expected = run(command, "s"), taken("check")
    ranks = run(command, "aab")
    assert taken("check") == expected and sorted(expected) == CHECKED
    assert [(rank.status, rank.out) for rank in ranks] == [(1, alone.out), (1, ""), (1, "")]
    assert [(one["id"], one["kind"]) for one in json.loads(expected["report.json"])["findings"]] == [
        ("r40", "unreadable"),
        ("r70", "shared audio"),
        ("r100", "silent"),
        ("r170", "wrong rate"),
        ("r200", "characters per second"),
        ("r200", "too short for CTC"),
        ("r3", "repeated id"),
        ("r290", "shared audio"),
        ("r70", "repeated id"),
        (None, "manifest"),
    ]
    assert all_read(ranks, "rows") == sorted(alone.rows) and min(len(rank.rows) for rank in ranks) > 90
    assert max(len(rank.headers) for rank in ranks) < ROWS / 2
    assert cached_headers("a") == cached_headers("b") == cached_headers("s") != []


def test_a_killed_pack_goes_on_with_another_number_of_ranks(records):
    Path("corpus/5.wav").unlink()
    command = arguments("pack", "data.on_error=skip")
    (alone,), expected = run(command, "s"), taken("packed")
    survivor, killed = run(command, "ab", killer=("rows", "r215", at_once))
    assert killed is None and survivor.status == 1 and "Run the command again" in survivor.err
    assert not Path("packed/train.tsv").exists()
    ranks = run(command, "cab")
    assert taken("packed") == expected and [rank.out for rank in ranks] == [alone.out, "", ""]
    # The row that was left out is tried again, but its shard is not written again.
    redone = all_read(ranks, "rows")
    assert set(redone) & set(names(range(200))) == {"r5"} and set(redone) >= set(names(range(215, ROWS)))
    # The new cache was filled from the others.
    assert set(all_read(ranks, "headers")) == {"r5"} and cached_headers("c") == cached_headers("s")


def has_two_pieces():
    return all(
        any(len(list(Receipts(path).results())) == 2 for path in Path(cache).glob("*.receipts"))
        for cache in Path().glob("[ab]")
    )


@pytest.mark.parametrize(
    ("before", "after"), [("ab", "cbb"), *(pytest.param(*pair, marks=pytest.mark.long) for pair in [("a", "a")])]
)
def test_a_killed_reading_of_lengths_goes_on(records, before, after):
    command = arguments("prepare")
    (alone,) = run(command, "s")
    assert None in run(command, before, killer=("headers", "r130", has_two_pieces))
    ranks = run(command, after)
    assert all_read(ranks, "headers") == names(range(128, ROWS))
    assert ranks[0].out.partition("Cache:")[0] == alone.out.partition("Cache:")[0] != ""
    for cache in after:
        assert cached_headers(cache) == cached_headers("s") and not list(Path(cache).glob("*.receipts"))


@pytest.mark.parametrize(("before", "after"), [("a", "ab"), pytest.param("ab", "a", marks=pytest.mark.long)])
def test_a_killed_check_goes_on_and_sees_a_fixed_file(records, before, after):
    shutil.copy("corpus/7.wav", "good.wav")
    plant_faults(records)
    Path("corpus/7.wav").unlink()
    command = arguments("check", "data.val=dev")
    assert None in run(command, before, killer=("rows", "r200", at_once))
    shutil.copy("good.wav", "corpus/7.wav")
    ranks, found = run(command, after), taken("check")
    assert set(all_read(ranks, "rows")) & set(names(range(192))) == {"r7", "r40", "r3", "r70"}
    run(command, "s")
    assert found == taken("check")


@pytest.mark.long
@pytest.mark.parametrize("change", ["setting", "manifest"])
def test_a_check_of_something_else_starts_anew(records, change):
    run(arguments("check"), "a", killer=("rows", "r200", at_once))
    if change == "manifest":
        write_manifest(Path("corpus/train.jsonl"), records[::-1])
    (ended,) = run(arguments("check", *["data.batching.pad_to_seconds=0.1"] * (change == "setting")), "a")
    assert sorted(ended.rows) == names(range(ROWS)) and sorted(taken("check")) == CHECKED


@pytest.mark.long
def test_a_selection_by_seconds_reads_each_header_once(records):
    command = arguments("pack", "data.train={path:train,where:'seconds > 0.2'}")
    command.remove("data.train=train")
    (alone,), expected = run(command, "s"), taken("packed")
    ranks = run(command, "abb")
    assert alone.status == 0 and taken("packed") == expected and expected["train.tsv"].count(b"\n") == 201
    assert all_read(ranks, "headers") == names(range(ROWS))


@pytest.mark.parametrize("has_lengths", [False, pytest.param(True, marks=pytest.mark.long)])
def test_every_rank_stops_with_the_error_of_the_first_bad_row(records, has_lengths):
    if has_lengths:
        write_manifest(Path("corpus/train.jsonl"), [{**record, "duration": 0.2} for record in records])
    for row in (75, 85, 130):
        Path(f"corpus/{row}.wav").unlink()
    (alone,), ranks = run(arguments("pack"), "s"), run(arguments("pack"), "ab")
    assert "'r75'" in alone.err and ranks[0].err.endswith(f"{alone.err}\n")
    assert [rank.status for rank in ranks] == [1, 1] and ranks[1].err == ""


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("check", "data.train=swapped", "rank 1 and rank 0 differ in the column 'audio' of"),
        ("pack", "output=elsewhere", "set output to a folder that all machines share"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("check", "data.train=absent", "rank 0 can read train, but rank 1 cannot"),
                ("check", "data.val=dev", "differ in the number of sources in data.val"),
                ("check", "data.root=longer", "differ in the lengths of the rows of"),
                ("check", "data.no_such_key=1", "On rank 1: Cannot use these overrides"),
                ("prepare", "data.seed=5", "differ in data.seed"),
                ("pack", "pack.content=flac", "differ in pack.content"),
                ("pack", "data.filter.exclude=listed.txt", "differ in the rows that data.filter.exclude leaves"),
            ]
        ),
    ],
)
def test_ranks_that_were_given_different_things_stop(records, name, own, message):
    write_manifest(Path("corpus/swapped.jsonl"), [{**records[0], "audio": "1.wav"}, *records[1:]])
    Path("listed.txt").write_text("r1\n")
    if own == "data.root=longer":
        shutil.copytree("corpus", "longer")
        soundfile.write("longer/9.wav", noise(9000), 16000)
        run(arguments("prepare", own), "b"), run(arguments("prepare"), "a")
    first, second = run(arguments(name), "ab", own={1: [own]})
    assert (first.status, second.status) == (1, 1) and message in first.err and not first.rows + second.rows


@pytest.mark.long
def test_a_folder_in_the_manifests_place_stops_every_rank(records):
    Path("packed/train.tsv").mkdir(parents=True)
    first, second = run(arguments("pack"), "ab")
    assert (first.status, second.status) == (1, 1) and "train.tsv would be overwritten" in first.err


@pytest.mark.long
def test_pieces_of_several_batches_give_the_same_result(records):
    plant_faults(records)
    command = arguments("check", "data.val=dev")
    run(command, "s")
    expected = taken("check")
    run_ranks(2, with_large_pieces, Path.cwd(), [[*command, "data.cache_dir=a"]] * 2)
    assert taken("check") == expected and cached_headers("a") == cached_headers("s")


def with_large_pieces(folder, commands):
    """As for a large corpus: 128 rows to a piece, and a short last one."""
    job._USUAL_PIECES, lengths._ROWS_AT_ONCE = 2, 50
    return as_rank(folder, commands, None, None)


@pytest.mark.long
def test_text_is_checked_on_two_ranks(tmp_path):
    (tmp_path / "train.en").write_text("".join(f"{word} {word}\n" for word in WORDS * 10))
    command = ["check", "data=text", "data.root=.", "data.train=train", "data.pairs=en"]
    command += ["data.tokenizer.model_type=char"]
    (alone,), ranks = run(command, "s"), run(command, "ab")
    assert "100 rows: 0 errors" in alone.out and [rank[:2] for rank in ranks] == [alone[:2], (0, "")]


def test_srun_is_known_by_its_variables(records):
    # Without SLURM_NTASKS_PER_NODE, and on a part of the job's nodes.
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    first, second = run(arguments("check"), "aa", variables=step)
    assert f"{ROWS} rows: 0 errors" in first.out and (second.status, second.out) == (0, "")
    assert second.rows and all_read([first, second], "rows") == names(range(ROWS))


@pytest.mark.parametrize("more", [{}, {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}], ids=["sbatch", "pty"])
def test_one_process_in_an_allocation_works_alone(monkeypatch, more):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", **more}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("speech_datamodule.cli.launching._join", lambda _: pytest.fail("It waits for others."))
    with launched_job() as joined:
        assert joined.size == 1


def share_of_cores(affinities):
    os.sched_getaffinity = lambda _: affinities[int(os.environ["RANK"])]
    with launched_job() as joined:
        return joined.cores()


def test_ranks_divide_only_the_cores_that_they_share():
    assert run_ranks(3, share_of_cores, [set(range(8)), set(range(8)), set(range(8, 14))]) == [4, 4, 6]


def test_a_pack_of_floats_does_not_hold_the_time(tmp_path):
    write_split(tmp_path / "corpus", "train", [0.3])
    pack(module(tmp_path / "corpus", features={"sample_rate": 8000}), tmp_path / "packed")
    after_name = (tmp_path / "packed/train-000000000.zip").read_bytes().partition(b"PEAK")[2]
    assert after_name[8:12] == bytes(4)


def torchrun(command, processes, *options):
    """One node for each number of `processes`, each with its own cache. Returns each one's status and output."""
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(processes)}", *options]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT), "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={node}", f"--nproc-per-node={count}", *command, f"data.cache_dir=node{node}"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, count in enumerate(processes)
    ]
    try:
        outputs = [node.communicate(timeout=TIMEOUT_SECONDS)[0] for node in nodes]
        return [(node.returncode, output) for node, output in zip(nodes, outputs, strict=True)]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.long
@pytest.mark.parametrize(("name", "output", "status"), [("pack", "packed", 0), ("check", "check", 1)])
def test_two_torchrun_nodes_give_the_bytes_of_one_process(records, name, output, status):
    soundfile.write("corpus/170.wav", noise(1600), 8000)
    command = arguments(name, "data.val=dev", *["data.on_leak=keep"] * (name == "pack"))
    (alone,), expected = run(command, "s"), taken(output)
    command.remove("data.loader.num_workers=0")
    assert torchrun(["-m", "speech_datamodule", *command], [2, 1]) == [(status, alone.out), (status, "")]
    assert taken(output) == expected and cached_headers("node0") == cached_headers("node1") == cached_headers("s")


DIES_ONCE = """
import os, signal
from speech_datamodule.cli.main import main
from speech_datamodule.corpus.rows import SpeechRows

def use(self, row, *rest, real=SpeechRows.use):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        assert row >= 200
    elif row == 235:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, row, *rest)

SpeechRows.use = use
main()
"""


@pytest.mark.long
def test_torchrun_restarts_a_killed_pack(records):
    (alone,), expected = run(arguments("pack"), "s"), taken("packed")
    Path("job.py").write_text(DIES_ONCE)
    assert torchrun(["job.py", *arguments("pack")], [2], "--max-restarts=1") == [(0, alone.out)]
    assert taken("packed") == expected


def prepared_shards(split, caches):
    """Returns how each rank ended, and the shards that it read."""
    commands = [["prepare", "data=audio", f"data.test='{split}'", f"data.cache_dir={cache}"] for cache in caches]
    return run_ranks(len(caches), noting_shards, Path.cwd(), commands)


def noting_shards(folder, commands):
    read = []
    whole, streamed = Listings.whole, Listings.streamed
    Listings.whole = lambda self, url: read.append(url) or whole(self, url)
    Listings.streamed = lambda self, url: read.append(url) or streamed(self, url)
    return as_rank(folder, commands, None, None), [url.rpartition("/")[2] for url in read]


@pytest.mark.parametrize(
    ("kind", "caches"),
    [
        ("webdataset", "aab"),
        pytest.param("webdataset", "aaa", marks=pytest.mark.long),
        pytest.param("parquet", "abc", marks=pytest.mark.long),
        pytest.param("compressed", "aab", marks=pytest.mark.long),
        pytest.param("nemo", "abb", marks=pytest.mark.long),
        pytest.param("shar", "aab", marks=pytest.mark.long),
    ],
)
def test_the_ranks_share_the_shards_and_every_cache_gets_them_all(tmp_path, kind, caches):
    write, name = shards.KINDS[kind]
    for number in range(7):
        write(tmp_path / "www", number)
    with serving(tmp_path / "www", marks=etag, lists=True) as server:
        ends, read = zip(*prepared_shards(f"{server.url}/{name}", caches), strict=True)
        assert [end.status for end in ends] == [0, 0, 0], ends[0].err
        assert list(map(len, read)) == [3, 2, 2] and len(set().union(*read)) == 7
        assert server.asked.count(("HEAD", f"/{read[1][0]}")) <= 2 * len(caches)
        for cache in set(caches):
            server.requests.clear()
            data = shards.started(f"{server.url}/{name}", cache)
            assert not [path for path, _ in server.requests if path.endswith((".tar", ".parquet"))]
            assert shards.served(data) == shards.expected(range(7))


@pytest.mark.long
def test_a_damaged_shard_ends_every_rank_with_its_name(tmp_path):
    for number in range(4):
        shards.write_webdataset(tmp_path / "www", number)
    (tmp_path / "www/s1.tar").write_bytes(b"no tar")
    with serving(tmp_path / "www", marks=etag, lists=True) as server:
        ends = [end for end, _ in prepared_shards(server.url, "aab")]
    assert [end.status for end in ends] == [1, 1, 1] and "s1.tar is not a whole" in ends[0].err


@pytest.mark.long
def test_machines_agree_on_shards_that_each_has_in_its_own_place(tmp_path):
    for folder in ("one", "two"):
        for number in range(3):
            shards.write_parquet(tmp_path / folder, number)
    own = {0: ["data.root=one"], 1: ["data.root=two"]}
    ends = run(["prepare", "data=audio", "data.test='s*.parquet'"], "ab", own=own)
    assert [end.status for end in ends] == [0, 0], ends[0].err
