"""One training row for a page: its input, its audio and its text, as the model gets them."""

import numpy as np
import torch

from speech_datamodule.features.fbank import Fbank
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.task_builder import computed_here
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.storage.sources import as_float
from speech_datamodule.tools import page
from speech_datamodule.util.errors import DataError
from speech_datamodule.util.rng import Draw

HEADER = ("id", "input", "audio", "text")
MOST_SECONDS_PLAYED = 30


def first_row(pipeline: Pipeline, order: WorkOrder) -> list[object]:
    corpus, builder = pipeline.reader.training_corpus(), pipeline.training_builder()
    # Not `finished`, which would return a skipped row's substitute under this row's id.
    (row, draw), built = next(builder.context.draws(order)), builder[order.part(0, 1)]
    if built.error or built.problems:
        return [corpus.value("id", row), "", "", built.error or built.problems[0][1]]
    inputs, tokens = pipeline.task.make_report(pipeline.first_split()).preview(computed_here(built.batch))
    text = page.tag("div", page.tag("div", text_of(pipeline, row)), page.tag("small", tokens) if tokens else "")
    if not pipeline.is_speech:
        return [corpus.value("id", row), "", "", text]
    rate, sound = pipeline.speech.extractor.sample_rate, _sound(pipeline, row, draw)
    if inputs is None:
        inputs = torch.zeros(0, 0) if sound is None else torch.from_numpy(sound[: MOST_SECONDS_PLAYED * rate])
    inputs = Fbank(sample_rate=rate)(inputs) if inputs.ndim == 1 else inputs
    heard = "" if sound is None else page.player(sound[: MOST_SECONDS_PLAYED * rate], rate)
    return [corpus.value("id", row), page.picture(inputs.float().numpy()) if len(inputs) else "", heard, text]


def text_of(pipeline: Pipeline, row: int) -> str:
    corpus = pipeline.reader.training_corpus()
    return corpus.value("text", row) or corpus.value("speaker", row) or ""


def _sound(pipeline: Pipeline, row: int, draw: Draw) -> np.ndarray | None:
    """Returns the row's audio after waveform augmentation, or None for stored features."""
    try:
        signal = pipeline.speech.rows(pipeline.reader.training_corpus()).read(row)
    except DataError:
        return None
    augmenter = pipeline.front_end.augmenter() if pipeline.front_end else None
    return None if signal.ndim == 2 else augmenter(signal, draw) if augmenter else as_float(signal)
