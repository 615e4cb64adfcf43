"""Manifests of any size over a few real files, and measuring a piece of work in a process of its own."""

import gzip
import json
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import soundfile
from timing import REFERENCE_DATA

from speech_datamodule import SpeechToTextDataModule

TEXT = "and so the little fox went down to the river where the old mill stood among the willows by the bend"
RECORDINGS, SECONDS, RATE = 16, 600, 16000


def write_recordings(folder):
    """Real speech, joined into long files that the rows are spans of."""
    clips = sorted((REFERENCE_DATA / "prompts/audio/en").glob("*.flac"))
    speech = np.concatenate([soundfile.read(clip, dtype="int16")[0] for clip in clips]).repeat(2)
    (folder / "audio").mkdir(parents=True)
    for number in range(RECORDINGS):
        samples = np.resize(np.roll(speech, number * 100_000), SECONDS * RATE)
        soundfile.write(folder / f"audio/talk{number:02d}.wav", samples, RATE)
    write_dictionary(folder)


def write_dictionary(folder):
    # A row's text may start inside a word.
    words = {word for start in range(len(TEXT)) for word in TEXT[start:].split()}
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in sorted(words)))


def spans(rows):
    """Each row's id, file, start, duration, text, speaker and language. Ids are not in order."""
    generator = np.random.default_rng(0)
    for first in range(0, rows, 100_000):
        count = min(100_000, rows - first)
        starts, durations = (generator.integers(*ends, count) / 1000 for ends in ((0, 580_000), (1000, 17_000)))
        for n, start, seconds in zip(range(first, first + count), starts.tolist(), durations.tolist(), strict=True):
            file, language = f"audio/talk{n % RECORDINGS:02d}.wav", "en" if n % 9 else "fr"
            yield (
                f"utt{n * 7919 % 1_000_000_007:010d}",
                file,
                start,
                seconds,
                TEXT[n % 20 :],
                f"spk{n // 200}",
                language,
            )


def _cut(name, file, start, seconds, text, speaker, language):
    said = {"id": name, "recording_id": file, "start": 0.0, "duration": seconds, "channel": 0, "text": text}
    recording = {"id": file, "sources": [{"type": "file", "channels": [0], "source": file}], "sampling_rate": RATE}
    recording |= {"num_samples": SECONDS * RATE, "duration": float(SECONDS), "channel_ids": [0]}
    cut = {"id": name, "start": start, "duration": seconds, "channel": 0}
    cut |= {"supervisions": [said | {"language": language, "speaker": speaker}], "recording": recording}
    return json.dumps(cut | {"type": "MonoCut"})


LINES = {
    "nemo.json": '{{"audio_filepath": "{1}", "offset": {2}, "duration": {3}, "text": "{4}", "lang": "{6}"}}'.format,
    "plain.jsonl": (
        '{{"id": "{0}", "audio": "{1}", "start": {2}, "duration": {3}, "text": "{4}", "speaker": "{5}", '
        '"language": "{6}"}}'
    ).format,
    "cuts.jsonl.gz": _cut,
}


def write_manifest(path, rows):
    line = LINES[path.name]
    with gzip.open(path, "wt", compresslevel=6) if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(f"{line(*span)}\n" for span in spans(rows))


def speech(folder, train="train", **given):
    options = {"tokenizer": {"dictionary": "dict.txt"}, "mixing": {"alpha": 0.5}, "loader": {"num_workers": 2}}
    return SpeechToTextDataModule(root=folder, train=train, cache_dir=folder / "cache", **options | given)


def megabytes(field, process="self", file="status"):
    return int(Path(f"/proc/{process}/{file}").read_text().split(f"\n{field}:")[1].split()[0]) * 1024 / 1e6


def in_new_process(work):
    """Seconds, user CPU seconds and peak megabytes. A process that has started before has its memory ready."""

    def measure():
        before, start = megabytes("VmRSS"), time.perf_counter()
        work()
        sender.send((time.perf_counter() - start, os.times().user, megabytes("VmHWM") - before))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=measure)).start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result
