"""Evaluation for Hugging Face's Trainer. Its own loop needs batches of one size, and as many on every rank."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import EvalPrediction, PreTrainedModel
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from speech_datamodule.huggingface.inputs import IGNORED, by_prompt_length, is_ctc, is_prompt_alone, prompt_of
from speech_datamodule.loader.batch_loader import BatchLoader, windows_in
from speech_datamodule.loader.frameworks.base import Served, moved
from speech_datamodule.util.errors import SettingsError


class Evaluated(NamedTuple):
    """What one line of the predictions is of."""

    id: str
    start_seconds: float


@dataclasses.dataclass
class _Result:
    """One call of the model. `windows` has the number of each row, and where its window starts."""

    windows: list[tuple[int, float]]
    # The loss is a mean over `weight` rows or tokens.
    loss: float | None
    weight: int
    arrays: dict[str, Any]


class Evaluation:
    """One pass over a loader. The ranks meet only at its end."""

    def __init__(self, trainer: Any, loader: BatchLoader, *, loss_only: bool, ignore_keys: list[str] | None) -> None:
        self._trainer = trainer
        self._args = trainer.args
        self._loader = loader
        self._corpus = loader.rank_sampler.builder().corpus
        self._loss_only = loss_only
        self._ignore_keys = ignore_keys
        self._generates = getattr(self._args, "predict_with_generate", False) and not loss_only
        self._is_ctc = is_ctc(trainer.model)
        self._has_known_loss = any(isinstance(module, PreTrainedModel) for module in trainer.model.modules())
        if trainer.get_cp_size() > 1:
            raise SettingsError("With context parallelism, no rank has a whole row's results. Evaluate with cp_size=1.")
        if self._args.batch_eval_metrics:
            raise SettingsError(
                "batch_eval_metrics does not work with TransformersMixin, whose ranks meet only at the end. Unset it, "
                "and give the Trainer a preprocess_logits_for_metrics that keeps only what the metrics need."
            )

    def run(self, model: Any, prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        results = self._of_all_ranks(self._of_this_rank(model))
        windows = [window for result in results for window in result.windows]
        arrays: Any = {name: [result.arrays[name] for result in results] for name in results[0].arrays}
        if self._args.eval_do_concat_batches:
            order = sorted(range(len(windows)), key=windows.__getitem__)
            windows.sort()
            arrays = {name: _joined(parts, order, self._padding(name)) for name, parts in arrays.items()}
        trainer.evaluated = [Evaluated(self._corpus.value("id", row), start) for row, start in windows]

        metrics = {}
        if trainer.compute_metrics is not None and "predictions" in arrays and "label_ids" in arrays:
            metrics = denumpify_detensorize(trainer.compute_metrics(EvalPrediction(**arrays)))
        if results[0].loss is not None:
            metrics["loss"] = self._mean_loss(results)
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": one for name, one in metrics.items()}
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), named, len(windows))

    def _padding(self, name: str) -> int:
        """As in Seq2SeqTrainer, generated ids can be decoded with their padding."""
        if self._generates and name == "predictions":
            pad_id = getattr(self._trainer.model.config, "pad_token_id", None)
            return IGNORED if pad_id is None else pad_id
        return IGNORED

    def _of_this_rank(self, model: Any) -> dict[tuple[int, int], _Result]:
        """The keys say which part of the set a result is of, whichever ranks were given it."""
        trainer = self._trainer
        trainer.callback_handler.eval_dataloader = self._loader
        results = {}
        with self._counting_labels_alone():
            for served in self._loader.served():
                for number, batch in enumerate(self._parts(moved(served.batch, self._args.device))):
                    results[served.order.first_draw, number] = self._step(model, batch, served)
                trainer.control = trainer.callback_handler.on_prediction_step(
                    self._args, trainer.state, trainer.control
                )
        return results

    def _of_all_ranks(self, own: dict[tuple[int, int], _Result]) -> list[_Result]:
        of_ranks: list[Any] = [own] * self._args.world_size
        if self._args.world_size > 1:
            torch.distributed.all_gather_object(of_ranks, own)
        # In reverse, so that the first rank's copy of a result is the one that is kept.
        results = {key: result for of_rank in reversed(of_ranks) for key, result in of_rank.items()}
        return [results[key] for key in sorted(results)]

    @contextlib.contextmanager
    def _counting_labels_alone(self) -> Iterator[None]:
        """The Trainer would add up the ranks' labels at each step, and scale each one's loss by that."""
        trainer = self._trainer
        before = (self._args.average_tokens_across_devices, trainer.model_accepts_loss_kwargs)
        self._args.average_tokens_across_devices = False
        # A model that is given no count takes the mean over its own batch.
        trainer.model_accepts_loss_kwargs = False
        try:
            yield
        finally:
            self._args.average_tokens_across_devices, trainer.model_accepts_loss_kwargs = before

    def _parts(self, batch: Any) -> list[Any]:
        if not (self._generates or is_prompt_alone(batch)):
            return [batch]
        parts = by_prompt_length(batch)
        if len(parts) > 1 and self._loader.rank_sampler.run.loop.shards_model:
            raise SettingsError(
                "The prompts of a batch have different lengths, so they are decoded one length at a time, and the "
                "ranks of a sharded model would hang. Evaluate with data.batching.max_rows=1, or without sharding."
            )
        return parts

    def _step(self, model: Any, batch: Any, served: Served) -> _Result:
        trainer = self._trainer
        inputs = trainer.model_inputs(batch)
        prompt = prompt_of(batch) if self._generates else None
        options = {} if prompt is None else self._options_for(prompt, inputs)
        loss, predictions, labels = trainer.prediction_step(
            model, inputs, self._loss_only, ignore_keys=self._ignore_keys, **options
        )
        if prompt is not None and torch.equal(predictions[:, : prompt.shape[1]], prompt):
            predictions = predictions[:, prompt.shape[1] :]
        if self._generates and labels is not None:
            # Seq2SeqTrainer has made them longer with a token that is not ignored.
            labels = inputs["labels"]
        if predictions is not None and trainer.preprocess_logits_for_metrics is not None:
            predictions = trainer.preprocess_logits_for_metrics(predictions, labels)

        windows = self._windows(batch, served)
        arrays = {"predictions": predictions, "label_ids": labels}
        if "inputs" in self._args.include_for_metrics:
            arrays["inputs"] = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
        if loss is not None and "loss" in self._args.include_for_metrics:
            arrays["losses"] = loss.repeat(len(windows))
        # Copied, since the workers use a batch's memory again only once nothing refers to it.
        arrays = {name: _copied(nested_numpify(value)) for name, value in arrays.items() if value is not None}
        if loss is None:
            return _Result(windows, None, 0, arrays)
        return _Result(windows, *self._weighted(loss.item(), inputs, len(windows)), arrays)

    def _options_for(self, prompt: torch.Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(getattr(self._trainer, "_gen_kwargs", {}))
        if options.keys() & {"language", "task"}:
            raise SettingsError(
                "generate would ignore its language and task, since data.prompt names them. Leave them out, and choose "
                "them in the prompt or its columns."
            )
        # Given labels, Seq2SeqTrainer leaves out the decoder's input, and the model would choose its own prompt.
        if "labels" in inputs:
            options["decoder_input_ids"] = prompt
        return options

    def _windows(self, batch: Any, served: Served) -> list[tuple[int, float]]:
        drawn = [row for row in served.order.rows.tolist() if row not in served.skipped_rows]
        rows, starts = windows_in(batch, self._corpus, drawn)
        return list(zip(rows, starts or [0.0] * len(rows), strict=True))

    def _weighted(self, loss: float, inputs: Mapping[str, Any], rows: int) -> tuple[float, int]:
        """Returns a batch's mean loss and what it is a mean over, so that the set's does not depend on the batches."""
        trainer = self._trainer
        labels = inputs.get("labels")
        if self._is_ctc:
            return (loss / rows if trainer.model.config.ctc_loss_reduction == "sum" else loss), rows
        has_tokens = isinstance(labels, torch.Tensor) and labels.ndim > 1 and not labels.is_floating_point()
        if not (has_tokens and self._has_known_loss):
            return loss, rows
        assert labels is not None
        if getattr(trainer, "_loss_shifts_labels", False):
            labels = labels[..., 1:]
        return loss, int((labels != IGNORED).sum())

    def _mean_loss(self, results: list[_Result]) -> float:
        losses = np.array([result.loss for result in results])
        weights = np.array([result.weight for result in results])
        is_counted = weights > 0
        if self._args.logging_nan_inf_filter:
            is_counted &= np.isfinite(losses)
        if not is_counted.any():
            return float(losses.mean())
        return float(np.average(losses[is_counted], weights=weights[is_counted]))


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_copied, value))
    return np.atleast_1d(value).copy()


def _joined(parts: list[Any], order: list[int], padding: int) -> Any:
    """Joins the batches' arrays, pads them, and puts their rows in that order."""
    first = parts[0]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts], order, padding) for name in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(same), order, padding) for same in zip(*parts, strict=True))
    sizes = np.array([part.shape for part in parts])
    whole = np.full((sizes[:, 0].sum(), *sizes[:, 1:].max(axis=0)), np.array(padding).astype(first.dtype))
    # An output that is not one for each row, such as a second loss, stays in the order of the batches.
    places = np.argsort(order) if len(whole) == len(order) else np.arange(len(whole))
    for part, own in zip(parts, np.split(places, np.cumsum(sizes[:-1, 0])), strict=True):
        place: Any = (own, *map(slice, part.shape[1:]))
        whole[place] = part
    return whole
