"""From nothing to the first planned batch, against Arrow's bare read or Lhotse's lazy pass.

python scripts/benchmark_scale.py [--rows 1000000] [--rounds 5] [--only tsv nemo]
"""

import argparse
import logging
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.json
import soundfile
from large_corpora import TEXT, in_new_process, speech, write_dictionary, write_manifest, write_recordings
from timing import drain, times_as_long

from speech_datamodule import AudioDataModule, KaldiChunkDataModule, Source

JSON_FILES = {"nemo": "nemo.json", "jsonl": "plain.jsonl", "lhotse": "cuts.jsonl.gz"}
CASES = ("kaldi", "tsv", "sources", "leaks", *JSON_FILES)


def write_corpus(folder, rows):
    frames = np.random.default_rng(0).integers(100, 1700, rows).tolist()
    # Kaldi's tables must be sorted. A TSV need not be, and then its ids are harder to prove distinct.
    shuffled = np.random.default_rng(1).permutation(rows).tolist()
    (folder / "kaldi").mkdir()
    for count in set(frames):
        soundfile.write(folder / f"{count}.wav", np.zeros(count * 160 + 240, np.int16), 16000)
    tables = {
        "train.tsv": lambda n: (
            f"utt{shuffled[n]:09d}\t{frames[n]}.wav\t{frames[n]}\t{TEXT[n % 20 :]}\tspk{n // 200}\t"
            f"{'en' if n % 9 else 'fr'}\n"
        ),
        "kaldi/feats.scp": lambda n: (
            f"utt{n:09d} corpus/fbank/raw_fbank.{n // 10_000}.ark:{n % 10_000 * 90_000 + 13}\n"
        ),
        "kaldi/utt2spk": lambda n: f"utt{n:09d} spk{n // 200}\n",
        "kaldi/utt2num_frames": lambda n: f"utt{n:09d} {frames[n]}\n",
    }
    for name, line in tables.items():
        with (folder / name).open("w") as file:
            file.write("id\taudio\tn_frames\ttgt_text\tspeaker\ttgt_lang\n" * (name == "train.tsv"))
            file.writelines(map(line, range(rows)))
    write_dictionary(folder)


def read_tables(files, separator):
    return [pyarrow.csv.read_csv(file, parse_options=pyarrow.csv.ParseOptions(delimiter=separator)) for file in files]


def lhotse_pass(path):
    import lhotse

    return lambda: drain(lhotse.load_manifest_lazy(path))


def start_up(title, folder, make, peer, given):
    contenders = {
        "peer": peer,
        "cold": lambda: make().plan(world_size=8)[0],
        "warm": lambda: make().plan(world_size=8)[0],
        "warm, 1,024 ranks": lambda: make().plan(world_size=1024)[0],
    }
    figures = {name: [] for name in contenders}
    for _ in range(given.rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, work in contenders.items():
            figures[name].append(in_new_process(work))
    seconds = {name: [taken for taken, _, _ in measured] for name, measured in figures.items()}
    for name, measured in figures.items():
        (taken, user, peak), ratio = np.median(measured, axis=0), times_as_long(seconds, name, "peer")
        memory = f"{peak:5.0f} MB, {peak * 1e6 / given.rows:4.0f} bytes a row"
        print(f"{title:<7}{name:<19}{taken:6.2f} s, {ratio:5.2f} times the peer's; user CPU {user:5.2f} s, {memory}")


def selections(folder, rounds):
    """What each adds to a start whose manifest is cached, and whose selection is not."""
    sources = {
        "where": Source("train", where="seconds > 1.5 and tgt_lang in ['en', 'de'] and speaker != 'spk7'"),
        "part by id": Source("train", part=(0, 0.95)),
        "part by speaker": Source("train", part=(0, 0.95), by="speaker"),
        "where and part": Source("train", where="seconds > 1.5 and 'fox' in tgt_text or speaker", part=(0, 0.95)),
    }
    seconds = {name: [] for name in ("Arrow", "whole", *sources)}
    options = pyarrow.csv.ParseOptions(delimiter="\t")
    for _ in range(rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        in_new_process(lambda: speech(folder).plan())
        seconds["Arrow"].append(
            in_new_process(lambda: pyarrow.csv.read_csv(folder / "train.tsv", parse_options=options))[0]
        )
        for name, source in {"whole": "train", **sources}.items():
            seconds[name].append(in_new_process(lambda source=source: speech(folder, source).plan(world_size=8)[0])[0])
    for name in sources:
        added = np.subtract(seconds[name], seconds["whole"])
        print(
            f"Source {name:<19}{np.median(added):6.2f} s more, {np.median(added / seconds['Arrow']):4.1f} times Arrow's"
        )


def leak_check(folder, rows, rounds):
    """What comparing 10,000 validation rows with the training rows adds to a start whose manifests are cached."""
    places = {
        "a name for each file": lambda n: f"clips/common_voice_en_{n * 7919 % 10**8}.mp3\t0",
        "few names, as in VoxCeleb": lambda n: f"wav/id{n // 200:05d}/video{n // 10}/{n % 10:05d}.wav\t0",
        "spans of the same recordings": lambda n: f"talks/{n % 5000}.wav\t{n // 5000 * 5}",
    }
    for title, place in places.items():
        for name, numbers in {"many": range(rows), "held": range(rows, rows + 10_000)}.items():
            with (folder / f"{name}.tsv").open("w") as file:
                file.write("id\taudio\tstart\tduration\ttext\n")
                file.writelines(f"u{n}\t{place(n)}\t4.5\ta\n" for n in numbers)

        def start(on_leak):
            sources = {"train": "many", "val": "held", "on_leak": on_leak}
            AudioDataModule(root=folder, cache_dir=folder / "cache", **sources).setup("fit")

        seconds = []
        for _ in range(rounds):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            seconds.append([in_new_process(partial(start, one))[0] for one in ("keep", "keep", "raise", "raise")])
        _, plain, first, later = np.median(seconds, axis=0)
        print(f"Leaks  {title:<29}{first - plain:5.2f} s more at first, and {later - plain:5.2f} s later")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    given = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        write_recordings(folder := Path(temporary))
        if {"kaldi", "tsv", "sources"} & set(given.only):
            in_new_process(lambda: write_corpus(folder, given.rows))
        if "kaldi" in given.only:
            make = partial(KaldiChunkDataModule, train=folder / "kaldi", cache_dir=folder / "cache")
            start_up("kaldi", folder, make, partial(read_tables, sorted((folder / "kaldi").iterdir()), " "), given)
        if "tsv" in given.only:
            start_up("tsv", folder, partial(speech, folder), partial(read_tables, [folder / "train.tsv"], "\t"), given)
        if "sources" in given.only:
            selections(folder, given.rounds)
        if "leaks" in given.only:
            leak_check(folder, given.rows, given.rounds)
        for kind in filter(JSON_FILES.get, given.only):
            in_new_process(partial(write_manifest, path := folder / JSON_FILES[kind], given.rows))
            peer = lhotse_pass(path) if kind == "lhotse" else partial(pyarrow.json.read_json, path)
            start_up(kind, folder, partial(speech, folder, path.name), peer, given)


if __name__ == "__main__":
    main()
