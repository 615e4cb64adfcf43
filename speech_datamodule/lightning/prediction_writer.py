"""Writes what `predict_step` returns on every rank, as it comes."""

import functools
import os
import re
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from speech_datamodule.config.options import PathLike, absolute
from speech_datamodule.lightning import internals
from speech_datamodule.lightning.stopping import Stopping
from speech_datamodule.loader.predictions.origin import weights_digest
from speech_datamodule.loader.predictions.output import Output
from speech_datamodule.loader.predictions.rank_writer import PredictedSet, RankWriter, sets_of
from speech_datamodule.loader.predictions.subtitles import SUBTITLE_SUFFIXES, require_known_fields
from speech_datamodule.loader.predictions.text_file import SUFFIXES
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import is_http, is_url, without_secrets

Value = TypeVar("Value")

_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")


class _Run(NamedTuple):
    sets: list[PredictedSet]
    output: Output
    writer: RankWriter
    stopping: Stopping


class PredictionWriter(Callback):
    """A Lightning callback that writes what `predict_step` returns on all ranks, and goes on after a stop.

    There is one line for each row or window. If `predict_step` returns a list or a tensor with one item for each row of
    the batch, the line has that item as `prediction`. If it returns a dict of those, or a list of dicts, the line has
    the dict's keys. Each line starts with `id`, with `start_seconds` and `end_seconds` if the batch has the first, and
    with the `audio`, `start` and `end` of its row. With several manifests, `source` comes first. A row that
    `on_error="skip"` skips has no line.

    The output can be a split, or the `join` of a `Source`. With your own task, put each row's `row.number` in the
    batch, under `"rows"`. If it serves parts of rows, add their `"start_seconds"` and `"end_seconds"`. See
    docs/model-outputs.md.

    Args:
        path: A local path or a URL. With no suffix it is a folder of Parquet pieces, which all ranks must see. A
            `.jsonl` or `.tsv` file appears when all its lines are there, in the order of the input. A TSV is quoted as
            a spreadsheet would quote it. An existing file is replaced only if it is as this writer left it. A
            path such as `subtitles/{id}.srt` or `subtitles/{source}/{id}.vtt` gives each recording a file of SRT or
            WebVTT. If there is only one recording, it needs no `{id}`.
        whole: Gives a `.jsonl` or `.tsv` file one line for each recording, with its windows' text joined, the words
            that an overlap repeats kept once, and timed `segments`. Subtitles are always made in this way. The text is
            the column `text`, or else `prediction`. Its times come from Whisper's timestamps in it, or from a list of
            `start`, `end` and `text` in its place or under `segments`, counted from the window's start. Other columns
            go in the list `windows`. Audio that was skipped is listed in `missing`, and marked in the text.

    Example:
        data = SpeechToTextDataModule.from_checkpoint("last.ckpt", predict="dev")
        model.predict_step = lambda batch, batch_idx: {"frames": batch.input_lengths}
        Trainer(callbacks=[PredictionWriter("results.jsonl")]).predict(model, data, return_predictions=False)
    """

    def __init__(self, path: PathLike, *, whole: bool = False) -> None:
        given = os.fspath(path)
        shown = without_secrets(given) if is_url(given) else given
        if is_http(given):
            raise SettingsError(
                f"PredictionWriter cannot write to the web server at {shown}. Name a folder or a bucket."
            )
        if shown.endswith(SUBTITLE_SUFFIXES):
            require_known_fields(shown)
        elif _FILE_SUFFIX.search(shown) and not shown.endswith(SUFFIXES):
            raise SettingsError(
                f"PredictionWriter was given {shown!r}. Name a .jsonl, .tsv, .srt or .vtt file, or for Parquet a "
                "folder with no suffix. If that is a folder, end it with a /."
            )
        elif whole and not shown.endswith(SUFFIXES):
            raise SettingsError(
                f"PredictionWriter cannot write whole transcripts in the folder {shown!r}. Name a .jsonl or .tsv file, "
                "or subtitles such as 'subtitles/{id}.srt'."
            )
        self.whole = whole
        self.path = given if is_url(given) else absolute(given)
        self._run: _Run | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            internals.on_failure_to_predict(trainer, functools.partial(self._after_exception, trainer))

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in on_predict_start, since the model's own may load its weights.
        loaders = trainer.predict_dataloaders
        sets = sets_of(loaders if isinstance(loaders, list | tuple) else [loaders])
        were_limited = [
            limit < one.sampler.steps() for limit, one in zip(trainer.num_predict_batches, sets, strict=True)
        ]
        output = Output(str(self.path), sets, _TrainerGroup(trainer), whole=self.whole)
        weights = weights_digest(pl_module, is_sharded=internals.shards_model(trainer))
        writer = output.begin(weights, {**pl_module.hparams, "precision": trainer.precision})
        # Lightning has counted the batches already, and its progress bar reads this list.
        limits = trainer.num_predict_batches
        for number, one in enumerate(sets):
            limits[number] = min(one.sampler.steps(), limits[number]) if were_limited[number] else one.sampler.steps()
        self._run = _Run(sets, output, writer, Stopping(output.run, trainer.world_size, writer.flush))

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        assert self._run
        self._run.stopping.raise_if_asked()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert self._run
        sets, _, writer, stopping = self._run
        predicted = sets[dataloader_idx]
        lines = writer.lines_of(predicted, batch, outputs)
        if writer.holds_other_than(predicted):
            stopping.save()
        if lines:
            writer.add(predicted, lines)
        if writer.is_due:
            stopping.save()
        stopping.raise_if_asked()

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run
        self._run.stopping.wait_for_others()
        self._run.output.finish(self._run.writer)
        self._run.stopping.raise_if_asked()
        self._close()

    def _after_exception(self, trainer: Trainer, error: BaseException) -> None:
        if self._run is None:
            return
        stopping = self._run.stopping
        try:
            stopping.after_exception(error)
        finally:
            self._close()
        if stopping.is_signalled:
            internals.call_original_sigterm_handler(trainer)

    def _close(self) -> None:
        assert self._run
        self._run.stopping.close()
        self._run.output.close()
        self._run = None


class _TrainerGroup:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.rank = trainer.global_rank

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self._trainer.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value, source: int = 0) -> Value:
        return self._trainer.strategy.broadcast(value, source)
