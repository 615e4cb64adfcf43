"""Writes one HTML page that shows a training corpus as the model will see it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.plan.chunks import ChunkPlan
from speech_datamodule.plan.mixing import UNITS
from speech_datamodule.storage.outputs import Output, require_replaceable, write_outputs
from speech_datamodule.tools import page, previews
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import name_some

_ROWS_SHOWN, _MOST_BATCHES = 8, 20_000
_PAGE = page.kind("inspect", "Corpus: ")


def inspect(pipeline: Pipeline, output: Path) -> None:
    if not pipeline.is_speech:
        raise SettingsError("inspect is for speech. For text, `prepare` prints the mix and the coverage.")
    require_replaceable(output, _PAGE)
    sections = [*_mix(pipeline), *_shapes(pipeline), *_coverage(pipeline)]
    rows = (previews.first_row(pipeline, order) for order in pipeline.training().plan.epoch(0)[:_ROWS_SHOWN])
    sections.append(page.section("Rows as the model sees them", page.table(previews.HEADER, rows)))
    document = page.document(f"Corpus: {', '.join(pipeline.reader.splits['train'])}", sections)
    write_outputs(Output(output, _PAGE, document.encode()))


def _mix(pipeline: Pipeline) -> Iterator[page.Html]:
    training = pipeline.training()
    unit = UNITS[training.unit_of_shares]
    for (by, when), shares in training.shares.items():
        rows = [
            [name, s.rows, f"{s.length / unit.size:.3f}", f"{s.drawn / unit.size:.3f}"] for name, s in shares.items()
        ]
        title = f"{unit.name.replace('hours', 'Hours')} by {by}{when}"
        yield page.section(title, page.table([by, "rows", "in the corpus", "in an epoch"], rows))


def _shapes(pipeline: Pipeline) -> Iterator[page.Html]:
    training, plan = pipeline.training(), [order.rows for order in pipeline.training().plan.epoch(0)[:_MOST_BATCHES]]
    title = "Row lengths, in tokens"
    whole_lengths = training.lengths
    if training.unit == "hours":
        title = "Row lengths, in seconds"
        whole_lengths = pipeline.first_split().seconds
    yield page.section(title, page.histogram(whole_lengths[training.rows]), page.tag("p", training.warning or ""))
    yield page.section("Rows in a batch", page.histogram(np.array(list(map(len, plan)))))
    if not isinstance(training.plan, ChunkPlan) and not pipeline.config.batching.packed:
        # These are the planned lengths, after any crop.
        lengths = training.lengths.astype(float)
        real, area = np.array([(lengths[rows].sum(), lengths[rows].max() * len(rows)) for rows in plan]).T
        padding = area - real
        # Rows with no audio have no length.
        area = area.clip(1e-9)
        overall = page.tag("p", f"{padding.sum() / area.sum():.1%} in all, over {len(plan)} batches")
        yield page.section("Padding of a batch, in percent", page.histogram(100 * padding / area), overall)


def _coverage(pipeline: Pipeline) -> Iterator[page.Html]:
    rows = [
        [name, f"{c.tokens_per_word:.2f}", f"{c.unknown_rate:.2%}", name_some(word for word, _ in c.lost.most_common())]
        for name, c in (pipeline.tokenizers.coverage() if pipeline.tokenizers else {}).items()
    ]
    if rows:
        yield page.section(
            "Tokenizer coverage", page.table(["split", "tokens per word", "unknown", "words lost"], rows)
        )
