"""Long recordings whose samples say where they are, with timed segments."""

import numpy as np
import soundfile

from tests.support.pairs import RATE, write_jsonl


def write_recording(path, seconds):
    """Each sample is its own position in milliseconds. They start again after 32 s."""
    path.parent.mkdir(exist_ok=True, parents=True)
    soundfile.write(path, (np.arange(round(seconds * RATE)) // 16 % 32000).astype(np.int16), RATE)
    return path.name


def write_recordings(root, name, lengths, **columns):
    rows = [
        {"id": f"{name}{number}", "audio": write_recording(root / f"{name}{number}.wav", seconds)}
        | {column: cells[number] for column, cells in columns.items()}
        for number, seconds in enumerate(lengths)
    ]
    return write_jsonl(root / f"{name}.jsonl", rows)


def time_of(sample):
    """Where a sample of `write_recording` is in its file, to a millisecond."""
    return round(float(sample) * 32768) / 1000


def epoch_of(data, epoch):
    return [data.batch_at(index=index, epoch=epoch) for index in range(len(data.train_dataloader()))]


def write_talks(root, name, counts, seed=0, lengths=(2, 8), pauses=(0.05, 0.5)):
    """Writes a manifest of spans, with that many in each recording. A text is its row's id."""
    rng = np.random.default_rng(seed)
    rows = []
    for number, count in enumerate(counts):
        end = 0
        for place in range(count):
            start = round(end + rng.uniform(*pauses), 2)
            seconds = round(rng.uniform(*lengths), 2)
            row_id = f"{name}{number}x{place}"
            row = {"id": row_id, "audio": f"{name}{number}.wav", "start": start, "duration": seconds, "text": row_id}
            rows.append(row | {"speaker": f"s{place // 9}"})
            end = start + seconds
        write_recording(root / f"{name}{number}.wav", end + 0.5)
    write_jsonl(root / f"{name}.jsonl", [rows[place] for place in rng.permutation(len(rows))])
    return {row["id"]: row for row in rows}
