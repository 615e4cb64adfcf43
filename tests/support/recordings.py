"""Long recordings whose samples say where they are, with timed segments."""

import numpy as np
import soundfile

from tests.support.pairs import RATE, write_jsonl


def write_recording(path, seconds):
    """Each sample is its own position in milliseconds, so a recording may last half a minute."""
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
