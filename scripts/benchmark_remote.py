"""Object storage, on a local web server and on MinIO, each with 30 ms added to every request.

python scripts/benchmark_remote.py [--only rows|start|large] [--seconds 1 3] [--against CHECKOUT ...]

Each checkout is another release of this package, which is measured in the same run. MinIO must be on the path.
"""

from timing import REFERENCE_DATA, race, times_as_long, use_one_thread

use_one_thread()

import argparse
import contextlib
import functools
import io
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import psutil
from object_stores import delaying_proxy, minio, s3_options, web_server

HERE = Path(__file__).parents[1]
DELAY_SECONDS = 0.03
CLIPS, COPIES, SHARDS, START_SHARDS = 200, 5, 8, 100
LARGE_ROWS = 4000
# No client may look beyond our servers.
os.environ.update(no_proxy="*", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["TQDM_DISABLE"] = "1"


def our_epoch(checkout, workers, **options):
    sys.path.insert(0, str(checkout))
    from speech_datamodule import SpeechToTextDataModule

    logging.getLogger("speech_datamodule").setLevel(logging.ERROR)
    shared = {"augment": "specaugment", "tokenizer": {"vocab_size": 300}, "loader": {"num_workers": workers}}
    loader = SpeechToTextDataModule(**shared | options).train_dataloader()
    return lambda: sum(map(len, loader))


def features_of(content):
    """The peers get our extractor. They neither normalise, mask, tokenize nor pad."""
    import soundfile
    import torch

    return extractor()(torch.from_numpy(soundfile.read(io.BytesIO(content), dtype="int16")[0]))


@functools.cache
def extractor():
    from speech_datamodule import Fbank

    return Fbank()


def peer_epoch(rows):
    import torch

    extractor()
    loader = torch.utils.data.DataLoader(rows, 16, collate_fn=len, num_workers=4, persistent_workers=True)
    return lambda: sum(loader)


def webdataset_rows(urls, options):
    import fsspec
    import webdataset

    if options:
        webdataset.gopen_schemes["s3"] = lambda url, *_, **__: fsspec.open(url, **options).open()
    return webdataset.WebDataset(urls, shardshuffle=False).map(lambda sample: features_of(sample["flac"]))


def datasets_rows(urls, options):
    import datasets

    rows = datasets.load_dataset("parquet", data_files=urls, streaming=True, storage_options=options)["train"]
    return rows.decode(False).map(lambda row: {"features": features_of(row["audio"]["bytes"])})


def peer(make_rows, urls, options):
    return peer_epoch(make_rows(urls, options))


def work(connection, prepare):
    warnings.simplefilter("ignore")
    # A spawned process would spawn its workers too.
    multiprocessing.set_start_method("fork", force=True)
    run = prepare()
    connection.send("ready")
    while connection.recv():
        connection.send(run())


class Contender:
    """Runs in a process of its own, so that it may import another release."""

    def __init__(self, prepare, server):
        self.server = server
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=work, args=(theirs, prepare))
        self.process.start()
        theirs.close()
        self.cpu_seconds = []

    def wait_until_ready(self):
        self.connection.recv()

    def __call__(self):
        before = self.used()
        self.server.take_counts()
        self.connection.send(True)
        self.rows = self.connection.recv()
        self.requests, self.size = self.server.take_counts()
        self.cpu_seconds.append(self.used() - before)

    def used(self):
        workers = psutil.Process(self.process.pid).children()
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    def close(self):
        self.connection.send(False)
        self.process.join()


def compare(title, server, prepared, base, rounds):
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(contextlib.closing(Contender(one, server))) for name, one in prepared.items()
        }
        for contender in contenders.values():
            contender.wait_until_ready()
        seconds = race(contenders, rounds, time.perf_counter)
    print(f"\n{title}\n  {'':<34}rows a second   of {base}   workers' CPU ms a row   requests a row")
    for name, one in contenders.items():
        speed = one.rows / statistics.median(seconds[name])
        ratio = times_as_long(seconds, base, name) * one.rows / contenders[base].rows
        cpu = 1000 * statistics.median(one.cpu_seconds[1:]) / one.rows
        print(f"  {name:<34}{speed:>13,.0f}{ratio:>{len(base) + 6}.2f}{cpu:>24.2f}{one.requests / one.rows:>17.2f}")


def write_loose(clips, folder):
    """Gives each clip several names, since a file that is twice in a batch is fetched only once."""
    (folder / "loose").mkdir()
    rows = []
    for copy in range(COPIES):
        for name, audio, frames, text in clips:
            rows.append([f"{name}-{copy}", f"loose/{copy}-{audio}", frames, text])
            os.link(folder / audio, folder / rows[-1][1])
    lines = ["id\taudio\tn_frames\ttgt_text", *map("\t".join, rows)]
    (folder / "loose.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return rows


def write_tar(path, rows, folder):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, audio, _, text in rows:
            for suffix, content in (("flac", (folder / audio).read_bytes()), ("txt", text.encode())):
                member = tarfile.TarInfo(f"{path.stem}-{name}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_parquet(path, rows, folder):
    """As `datasets` writes it."""
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    path.parent.mkdir(exist_ok=True)
    columns = {
        "id": [f"{path.stem}-{name}" for name, *_ in rows],
        "audio": [{"bytes": (folder / audio).read_bytes(), "path": audio} for _, audio, *_ in rows],
        "text": [text for *_, text in rows],
    }
    features = {"id": datasets.Value("string"), "audio": datasets.Audio(), "text": datasets.Value("string")}
    table = pyarrow.table(columns).cast(datasets.Features(features).arrow_schema)
    datasets.Dataset(table).to_parquet(path)


def upload(folder, port, pattern):
    import s3fs

    store = s3fs.S3FileSystem(**s3_options(f"http://127.0.0.1:{port}"))
    if not store.exists("speech"):
        store.call_s3("create_bucket", Bucket="speech")
    for path in filter(Path.is_file, folder.glob(pattern)):
        store.pipe_file(f"speech/{path.relative_to(folder)}", path.read_bytes())


def measure_rows(folder, rows, stores, arguments):
    rows = write_loose(rows, folder)
    for number in range(SHARDS):
        write_tar(folder / f"tars/s{number}.tar", rows[number::SHARDS], folder)
        write_parquet(folder / f"tables/s{number}.parquet", rows[number::SHARDS], folder)
    for title, server, root, options, publish in stores:
        for pattern in ("loose/*", "loose.tsv", "tars/*", "tables/*"):
            publish(pattern)

        def ours(checkout, workers=4, root=root, options=options, train=("loose.tsv",), **remote):
            remote["storage_options"] = options
            cache = tempfile.mkdtemp(dir=folder.parent)
            return functools.partial(
                our_epoch, checkout, workers, root=root, train=list(train), remote=remote, cache_dir=cache
            )

        prepared = {"local, two workers": ours(HERE, 2, folder, {}), "ours": ours(HERE)}
        prepared |= {checkout.name: ours(checkout) for checkout in arguments.against}
        if not arguments.quick:
            prepared["ours, two workers"] = ours(HERE, 2)
            prepared["ours, tars"] = ours(HERE, train=["tars/*.tar"])
            prepared["ours, tars kept whole"] = ours(HERE, train=["tars/*.tar"], cache_gigabytes=1)
            for name, make, kind in (
                ("webdataset", webdataset_rows, "tars/s{}.tar"),
                ("datasets, streaming", datasets_rows, "tables/s{}.parquet"),
            ):
                urls = [f"{root}/{kind.format(number)}" for number in range(SHARDS)]
                prepared[name] = functools.partial(peer, make, urls, options)
        compare(f"{title}, with four workers", server, prepared, "local, two workers", arguments.rounds)


def our_start(checkout, **options):
    """Returns a function that starts anew with the same cache, and takes one batch of one row."""
    sys.path.insert(0, str(checkout))
    from speech_datamodule import SpeechToTextDataModule

    logging.getLogger("speech_datamodule").setLevel(logging.ERROR)
    shared = {"tokenizer": {"model_type": "char"}, "batching": {"max_rows": 1}, "loader": {"num_workers": 0}}
    return lambda: len(next(iter(SpeechToTextDataModule(**shared | options).train_dataloader())))


def peer_start(make_rows, urls, options):
    import datasets  # noqa: F401
    import webdataset  # noqa: F401

    extractor()
    return lambda: len([next(iter(make_rows(urls, options)))])


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def time_start(name, prepare, server, corpus_bytes, cache=None):
    with contextlib.closing(Contender(prepare, server)) as contender:
        contender.wait_until_ready()
        start = time.perf_counter()
        contender()
        seconds = time.perf_counter() - start
    kept = f"{size_of(cache) / corpus_bytes:>9.1%}" if cache else ""
    fetched = contender.size / corpus_bytes
    print(f"  {name:<44}{contender.requests:>9,}{fetched:>10.1%}{seconds:>9.2f}{kept}", flush=True)


def measure_starts(folder, rows, store, arguments):
    import pyarrow.parquet

    from speech_datamodule import read_manifest

    title, server, root, options, publish = store
    remote = {"storage_options": options}
    name = f"start-{title}"
    (folder / name).mkdir()
    tar_names = [f"{name}/s{number:03}.tar" for number in range(START_SHARDS + 1)]
    table_names = [f"{name}/s{number:03}.parquet" for number in range(START_SHARDS)]
    clips = itertools.cycle(rows)
    for tar_name, table_name in zip(tar_names, table_names, strict=False):
        some = list(itertools.islice(clips, arguments.rows_per_shard))
        write_tar(folder / tar_name, some, folder)
        write_parquet(folder / table_name, some, folder)
    publish(f"{name}/*")
    size = sum((folder / one).stat().st_size for one in tar_names[:-1])
    checkouts = {"ours": HERE} | {checkout.name: checkout for checkout in arguments.against}
    caches = {}

    def ours(measure, train, checkouts=checkouts, cache_name=None):
        for who, checkout in checkouts.items():
            cache = caches.setdefault((who, cache_name or measure), Path(tempfile.mkdtemp(dir=folder.parent)))
            given = {"root": root, "train": f"{name}/{train}", "remote": remote, "cache_dir": cache}
            time_start(f"{measure}: {who}", functools.partial(our_start, checkout, **given), server, size, cache)

    def theirs(measure, make_rows, names):
        urls = [f"{root}/{one}" for one in names]
        time_start(measure, functools.partial(peer_start, make_rows, urls, options), server, size)

    print(
        f"\n{title}: to the first row of {START_SHARDS} shards of {arguments.rows_per_shard} rows, {size / 1e6:.0f} MB"
    )
    print(f"  {'':<44} requests   fetched  seconds    cache")
    ours("Tars", "*.tar")
    ours("Tars again", "*.tar", cache_name="Tars")
    theirs("Tars: webdataset", webdataset_rows, tar_names[:-1])
    ours("Parquet", "*.parquet")
    theirs("Parquet: datasets, streaming", datasets_rows, table_names)
    index = read_manifest(f"{root}/{name}/*.tar", remote=remote, cache_dir=caches["ours", "Tars"])
    pyarrow.parquet.write_table(index, folder / name / "index.parquet")
    publish(f"{name}/index.parquet")
    ours("A published index", "index.parquet", {"ours": HERE})
    write_tar(folder / tar_names[-1], rows[: arguments.rows_per_shard], folder)
    publish(tar_names[-1])
    ours("A tar is added", "*.tar", cache_name="Tars")


def measure_large(folder, rows, store):
    """A start costs something for each byte and for each row. Long clips show the first, and tiny ones the second."""
    import pyarrow.parquet
    import soundfile

    from speech_datamodule import read_manifest

    _, server, root, options, publish = store
    remote = {"storage_options": options}
    soundfile.write(folder / "tiny.flac", [0.1] * 1600, 16000)
    words = " ".join(text for *_, text in rows).split()
    generator = random.Random(0)

    def write_tiny(number):
        texts = (" ".join(generator.choices(words, k=33)) for _ in range(LARGE_ROWS))
        some = [(row, "tiny.flac", 0, text) for row, text in enumerate(texts)]
        write_tar(folder / f"tiny/s{number:03}.tar", some, folder)

    def ours(measure, train, cache_name):
        publish(f"{train.partition('/')[0]}/*")
        cache = folder.parent / cache_name
        given = {"root": root, "train": train, "remote": remote, "cache_dir": cache}
        size = size_of(folder / train.partition("/")[0])
        time_start(f"{measure}, {size / 1e6:,.0f} MB", functools.partial(our_start, HERE, **given), server, size, cache)

    for number in range(4):
        write_tar(
            folder / f"long/s{number}.tar", [(f"{n}-{one}", *rest) for n in range(10) for one, *rest in rows], folder
        )
    for number in range(START_SHARDS):
        write_tiny(number)
    print(f"  {'':<44} requests   fetched  seconds    cache")
    ours(f"{40 * len(rows):,} long rows", "long/*.tar", "long")
    ours(f"{START_SHARDS * LARGE_ROWS:,} tiny rows", "tiny/*.tar", "tiny")
    index = read_manifest(f"{root}/tiny/*.tar", remote=remote, cache_dir=folder.parent / "tiny")
    pyarrow.parquet.write_table(index, folder / "tiny/index.parquet")
    print(f"  Their index has {(folder / 'tiny/index.parquet').stat().st_size / len(index):.0f} bytes a row.")
    ours("The same from that index", "tiny/index.parquet", "published")
    write_tiny(START_SHARDS)
    ours("A tar is added", "tiny/*.tar", "tiny")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rows", "start", "large"])
    parser.add_argument("--store", choices=["http", "s3"])
    parser.add_argument("--against", type=Path, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="Leaves out the shards and the peers.")
    parser.add_argument("--rows-per-shard", type=int, default=20, help="For the starts.")
    parser.add_argument("--seconds", type=int, nargs=2, default=[8, 17], help="The shortest and the longest clip.")
    arguments = parser.parse_args()
    sys.path.insert(0, str(HERE))
    from long_clips import make_long_clips

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["HF_HOME"] = str(scratch / "hub")
        folder = scratch / "corpus"
        folder.mkdir()
        rows = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", folder, CLIPS, *arguments.seconds)[0]["flac"]
        stores = []
        if arguments.store != "s3":
            web = stack.enter_context(web_server(folder, DELAY_SECONDS))
            stores.append(("HTTP", web, web.url, {}, lambda pattern: None))
        if arguments.store != "http" and shutil.which("minio"):
            port = stack.enter_context(minio(scratch))
            proxy = stack.enter_context(delaying_proxy(port, DELAY_SECONDS))
            stores.append(
                ("MinIO", proxy, "s3://speech", s3_options(proxy.url), functools.partial(upload, folder, port))
            )
        if arguments.only == "large":
            measure_large(folder, rows, stores[0])
        if arguments.only in (None, "rows"):
            measure_rows(folder, rows, stores, arguments)
        if arguments.only in (None, "start"):
            for store in stores:
                measure_starts(folder, rows, store, arguments)


if __name__ == "__main__":
    main()
