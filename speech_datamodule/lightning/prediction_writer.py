"""Gathers what `predict_step` returns on every rank into one file."""

import csv
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from speech_datamodule.config.options import PathLike, absolute
from speech_datamodule.corpus.windows import source_key
from speech_datamodule.loader.batch_loader import BatchLoader, windows_in
from speech_datamodule.storage.outputs import Kind, explained, replacing, require_replaceable, starts_with
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.urls import is_url, without_secrets
from speech_datamodule.workers.ranks import is_distributed

_SUFFIXES = (".jsonl", ".tsv")
# Other columns than these could be those of a manifest, or of references.
_ONLY_PREDICTIONS = (
    rb"(source\t)?id\t(start_seconds\t)?prediction\r\n|"
    rb'\{("source": "[^"]*", )?"id": "[^"]*", ("start_seconds": [^,]*, )?"prediction": '
)
_PREDICTIONS = Kind("a file as PredictionWriter wrote it", starts_with(_ONLY_PREDICTIONS), is_signed=True)


class _Place(NamedTuple):
    """Identifies a line. Sorting these gives the order of the input."""

    loader: int
    row: int
    start_seconds: float


class PredictionWriter(Callback):
    """A Lightning callback that writes what `predict_step` returns on all ranks to one file, in the input's order.

    There is one line for each row or window. If `predict_step` returns a list or a tensor with one item for each row of
    the batch, the line has that item as `prediction`. If it returns a dict of those, or a list of dicts, the line has
    the dict's keys. Each line starts with `id`, and with `start_seconds` if the batch has it. With several manifests,
    `source` comes first. A row that `on_error="skip"` skips has no line.

    With your own task, put each row's `row.number` in the batch, under `"rows"`. docs/evaluation.md has a whole
    example.

    Args:
        path: A local `.jsonl` or `.tsv` file. A TSV is quoted as a spreadsheet would quote it. Rank 0 writes the file
            in one go when prediction ends, so the ranks need no shared disk, and a stopped run leaves no partial file.
            Until then, all the results are held in memory. An existing file is replaced only if it is as this writer
            left it, and any other is refused before the first batch.

    Example:
        data = SpeechToTextDataModule.from_checkpoint("last.ckpt", predict="dev")
        model.predict_step = lambda batch, batch_idx: {"frames": batch.input_lengths}
        Trainer(callbacks=[PredictionWriter("results.jsonl")]).predict(model, data, return_predictions=False)
    """

    def __init__(self, path: PathLike) -> None:
        if is_url(str(path)) or Path(path).suffix not in _SUFFIXES:
            raise SettingsError(
                f"PredictionWriter was given {without_secrets(str(path))!r}. Name a local .jsonl or .tsv file."
            )
        self.path = absolute(path)
        # Kept as JSON, which takes less memory than Python's objects and holds no tensor of a GPU.
        self._lines: dict[_Place, str] = {}

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lines = {}
        # Checked now, so that a failure comes before the predictions are computed.
        error = trainer.strategy.broadcast(self._refusal(trainer) if trainer.is_global_zero else None)
        if error:
            raise error

    def _refusal(self, trainer: Trainer) -> DataError | None:
        corpora = [one.rank_sampler.builder().corpus for one in _loaders(trainer)]
        try:
            require_replaceable(self.path, _PREDICTIONS, [table.manifest for one in corpora for table in one.tables])
            with explained(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
        except DataError as error:
            return error
        return None

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loaders = _loaders(trainer)
        corpus = loaders[dataloader_idx].rank_sampler.builder().corpus
        rows, starts = windows_in(batch, corpus)
        if not rows:
            raise SettingsError(
                "PredictionWriter cannot tell which rows the batch holds. Keep row.number in your task's load, and put "
                'those numbers in the batch as "rows".'
            )
        for place, (row, result) in enumerate(zip(rows, _results(outputs, len(rows)), strict=True)):
            ours = {}
            if len(corpus.tables) > 1:
                # The manifests of one set may have the same ids.
                ours["source"] = source_key(corpus.tables[corpus.locate(row)[0]])
            elif len(loaders) > 1:
                ours["source"] = corpus.tables[0].name
            ours["id"] = corpus.value("id", row)
            start = 0.0 if starts is None else starts[place]
            record = ours | ({} if starts is None else {"start_seconds": start})
            if taken := sorted(record.keys() & result.keys()):
                raise SettingsError(f"predict_step returned {taken[0]!r}, which PredictionWriter adds. Leave it out.")
            line = json.dumps(record | result, ensure_ascii=False, default=_plain)
            self._lines[_Place(dataloader_idx, row, start)] = line

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        of_ranks: list[Any] = [self._lines] * trainer.world_size
        if trainer.world_size > 1 and is_distributed():
            torch.distributed.gather_object(self._lines, of_ranks if trainer.is_global_zero else None)
        self._lines = {}
        if trainer.is_global_zero:
            # Ranks that share a model's layers have the same rows, which are written once.
            lines = {place: line for of_rank in of_ranks for place, line in of_rank.items()}
            self._write([lines[place] for place in sorted(lines)])
        trainer.strategy.barrier()

    def _write(self, lines: list[str]) -> None:
        with replacing(self.path, _PREDICTIONS) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            if self.path.suffix == ".jsonl":
                file.writelines(f"{line}\n" for line in lines)
                return
            names = dict.fromkeys(name for line in lines for name in json.loads(line))
            table = csv.DictWriter(file, list(names), dialect="excel-tab")
            table.writeheader()
            table.writerows({name: _cell(value) for name, value in json.loads(line).items()} for line in lines)


def _loaders(trainer: Trainer) -> list[BatchLoader]:
    loaders: Any = trainer.predict_dataloaders
    loaders = list(loaders) if isinstance(loaders, list | tuple) else [loaders]
    if not all(isinstance(loader, BatchLoader) for loader in loaders):
        raise SettingsError(
            "PredictionWriter works only with speech_datamodule's loaders. Give predict the DataModule, or its "
            "predict_dataloader() unwrapped."
        )
    return loaders


def _results(outputs: Any, count: int) -> Iterator[dict[str, Any]]:
    """One dict for each row of the batch."""
    columns = outputs if isinstance(outputs, Mapping) else {None: outputs}
    for name, values in columns.items():
        is_list = isinstance(values, list | tuple) or (isinstance(values, torch.Tensor | np.ndarray) and values.ndim)
        # A pair of tensors must not be mistaken for the results of two rows.
        if not is_list or len(values) != count or (name is None and isinstance(values, tuple)):
            found = f"{'a ' if values is not None else ''}{type(values).__name__.removesuffix('Type')}"
            raise SettingsError(
                f"predict_step returned {found}{f' of {len(values)}' if is_list else ''}"
                f"{f' under {name!r}' if name else ''}, for a batch of {count} row(s). PredictionWriter needs a list "
                "or a tensor with one item for each row, or a dict of those."
            )
    if isinstance(outputs, Mapping):
        listed = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in outputs.items()}
        return ({name: values[place] for name, values in listed.items()} for place in range(count))
    items = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    return (dict(item) if isinstance(item, Mapping) else {"prediction": item} for item in items)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise SettingsError(
            f"predict_step returned a {type(value).__name__}, which PredictionWriter cannot write. Return text, "
            "numbers, tensors, lists or dicts."
        )
    return value.tolist()


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
