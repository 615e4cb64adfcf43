"""One HTML page about a training corpus, as the model will meet it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from speech_datamodule.cache import write_whole
from speech_datamodule.engine.engine import Engine
from speech_datamodule.errors import DataError, SettingsError
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.lightning.datamodule import BaseDataModule
from speech_datamodule.lightning.settings import engine_of
from speech_datamodule.loading.batch import Batch
from speech_datamodule.reporting import name_some
from speech_datamodule.rng import Draw
from speech_datamodule.sampling.batching import TICKS_PER_SECOND
from speech_datamodule.sampling.training import LengthPlan
from speech_datamodule.storage.sources import as_float
from speech_datamodule.tools import page

_ROWS_SHOWN, _MOST_BATCHES, _MOST_SECONDS_PLAYED = 8, 20_000, 30


def inspect(module: BaseDataModule, output: Path) -> None:
    if not (engine := engine_of(module)).is_speech:
        raise SettingsError("inspect is for speech. For text, `prepare` prints the mix and the coverage.")
    sections = [*_mix(engine), *_shapes(engine), *_coverage(engine)]
    sections.append(
        page.section("Rows as the model sees them", page.table(["id", "input", "audio", "text"], _rows(engine)))
    )
    write_whole(output, page.document(f"Corpus: {', '.join(engine.reader.splits['train'])}", sections).encode())


def _mix(engine: Engine) -> Iterator[page.Html]:
    hour = 3600 * TICKS_PER_SECOND
    for by, shares in engine.training().shares.items():
        rows = [[name, s.rows, f"{s.length / hour:.3f}", f"{s.drawn / hour:.3f}"] for name, s in shares.items()]
        yield page.section(f"Hours by {by}", page.table([by, "rows", "in the corpus", "in an epoch"], rows))


def _shapes(engine: Engine) -> Iterator[page.Html]:
    training, plan = engine.training(), [order.rows for order in engine.training().plan.epoch(0)[:_MOST_BATCHES]]
    seconds = engine.first_split().seconds
    yield page.section(
        "Row lengths, in seconds", page.histogram(seconds[training.rows]), page.tag("p", training.warning or "")
    )
    yield page.section("Rows in a batch", page.histogram(np.array(list(map(len, plan)))))
    if isinstance(training.plan, LengthPlan):
        # As they were planned, which is after any crop.
        lengths = training.lengths / TICKS_PER_SECOND
        real, area = np.array([(lengths[rows].sum(), lengths[rows].max() * len(rows)) for rows in plan]).T
        overall = page.tag("p", f"{1 - real.sum() / area.sum():.1%} in all, over {len(plan)} batches")
        yield page.section(
            "Padding of a batch, in percent", page.histogram(100 - 100 * real / area.clip(1e-9)), overall
        )


def _coverage(engine: Engine) -> Iterator[page.Html]:
    rows = [
        [name, f"{c.tokens_per_word:.2f}", f"{c.unknown_rate:.2%}", name_some(word for word, _ in c.lost.most_common())]
        for name, c in engine.task.tokenizer_coverage(engine.first_split()).items()
    ]
    if rows:
        yield page.section(
            "Tokenizer coverage", page.table(["split", "tokens per word", "unknown", "words lost"], rows)
        )


def _rows(engine: Engine) -> Iterator[list[object]]:
    corpus, rate, builder = (
        engine.reader.training_corpus(),
        engine.speech.extractor.sample_rate,
        engine.training_builder(),
    )
    for order in engine.training().plan.epoch(0)[:_ROWS_SHOWN]:
        (row, draw), built = next(builder.context.draws(order)), builder[order.part(0, 1)]
        if built.error or built.problems:
            yield [corpus.value("id", row), "", "", built.error or built.problems[0][1]]
            continue
        inputs, tokens = builder.task.preview_batch(
            built.batch.to("cpu") if isinstance(built.batch, Batch) else built.batch
        )
        sound = _sound(engine, row, draw)
        if inputs is None:
            inputs = torch.zeros(0, 0) if sound is None else torch.from_numpy(sound[: _MOST_SECONDS_PLAYED * rate])
        inputs = Fbank(sample_rate=rate)(inputs) if inputs.ndim == 1 else inputs
        text = [page.tag("div", corpus.value("text", row) or corpus.value("speaker", row) or "")]
        text += [page.tag("small", tokens)] if tokens else []
        heard = "" if sound is None else page.player(sound[: _MOST_SECONDS_PLAYED * rate], rate)
        picture = page.picture(inputs.float().numpy()) if len(inputs) else ""
        yield [corpus.value("id", row), picture, heard, page.tag("div", *text)]


def _sound(engine: Engine, row: int, draw: Draw) -> np.ndarray | None:
    """With its waveform augmentation. None for stored features."""
    try:
        signal = engine.speech.rows(engine.reader.training_corpus()).read(row)
    except DataError:
        return None
    augmenter = engine.front_end.augmenter() if engine.front_end else None
    return None if signal.ndim == 2 else augmenter(signal, draw) if augmenter else as_float(signal)
