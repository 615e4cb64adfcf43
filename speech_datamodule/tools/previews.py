"""One training row for a page: its input, its audio and its text, as the model gets them."""

import json

import numpy as np
import torch

from speech_datamodule.features.fbank import Fbank
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.pipeline.task_builder import computed_here
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.storage.sources import as_float
from speech_datamodule.table.columns import Owner, type_of
from speech_datamodule.tools import page
from speech_datamodule.util.errors import DataError
from speech_datamodule.util.global_random import globals_put_back
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.urls import safe_to_show

HEADER = ("id", "input", "audio", "text")
MOST_SECONDS_PLAYED = 30
_MOST_CLIPS_PLAYED = 4
_MOST_CHARACTERS_OF_CELL = 500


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
    rate = pipeline.speech.extractor.sample_rate
    with globals_put_back():
        trace = builder.load(row, draw)[0].trace
    clips = [clip for clip in trace.clips if clip.seconds_read][:_MOST_CLIPS_PLAYED]
    sounds = [_sound(pipeline, row, draw), *(clip.audio(rate).numpy() for clip in clips)]
    played = [sound[: MOST_SECONDS_PLAYED * rate] for sound in sounds if sound is not None]
    if inputs is None:
        inputs = torch.from_numpy(played[0]) if played else torch.zeros(0, 0)
    inputs = Fbank(sample_rate=rate)(inputs) if inputs.ndim == 1 else inputs
    heard = page.tag("div", *(page.player(sound, rate) for sound in played)) if played else ""
    return [corpus.value("id", row), page.picture(inputs.float().numpy()) if len(inputs) else "", heard, text]


def text_of(pipeline: Pipeline, row: int) -> str:
    corpus = pipeline.reader.training_corpus()
    text = corpus.value("text", row)
    if text or corpus.value("audio", row) != "":
        return text or corpus.value("speaker", row) or ""
    number, index = corpus.locate(row)
    table = corpus.tables[number]
    cells = []
    for column in table.columns_of(Owner.MANIFEST):
        array = table.array(column, index)
        if array is not None:
            cells.append(f"{type_of(column).field}: {array.dtype} of shape {array.shape}")
        elif (value := table.value(column, index)) not in (None, ""):
            cells.append(f"{type_of(column).field}: {json.dumps(value, ensure_ascii=False)[:_MOST_CHARACTERS_OF_CELL]}")
    return safe_to_show("; ".join(cells))


def _sound(pipeline: Pipeline, row: int, draw: Draw) -> np.ndarray | None:
    """Returns the row's audio after waveform augmentation, or None for stored features."""
    try:
        signal = pipeline.speech.rows(pipeline.reader.training_corpus()).read(row)
    except DataError:
        return None
    augmenter = pipeline.front_end.augmenter() if pipeline.front_end else None
    return None if signal.ndim == 2 else augmenter(signal, draw) if augmenter else as_float(signal)
