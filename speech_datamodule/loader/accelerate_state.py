"""Adds our state to what Accelerate's `save_state` writes and `load_state` reads."""

from pathlib import Path
from typing import Any

import torch

from speech_datamodule.loader.frameworks.accelerate import shards_model
from speech_datamodule.loader.run import Run
from speech_datamodule.state.checkpoint_files import FILE_IN_FOLDER, read_own_file, states_in, write_own_file
from speech_datamodule.util.errors import CheckpointError


class AccelerateState:
    """There is one for each Accelerator. Its own file for a loader would be written by all the ranks at once."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    @classmethod
    def attach_to(cls, accelerator: Any) -> None:
        hooks = accelerator._save_model_state_pre_hook.values()
        if not any(isinstance(getattr(hook, "__self__", None), cls) for hook in hooks):
            state = cls(accelerator)
            accelerator.register_save_state_pre_hook(state._save)
            accelerator.register_load_state_pre_hook(state._load)

    def _save(self, models: object, weights: object, folder: str) -> None:
        accelerator = self._accelerator
        runs = self._runs(is_training=True)
        if not runs:
            return
        holds_half_a_step = accelerator.step % accelerator.gradient_accumulation_steps > 0
        saves_gradients = holds_half_a_step and not shards_model(accelerator)
        if saves_gradients:
            # Each rank writes its own, since a program may call save_state on one rank alone.
            gradients = [parameter.grad for parameter in self._parameters()]
            torch.save(gradients, _gradients_file(folder, accelerator.process_index))
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_main_process or (on_each_node and accelerator.is_local_main_process):
            content = {
                "states": [run.owner.state_dict() for run in runs],
                "step": accelerator.step,
                "ranks_with_gradients": accelerator.num_processes if saves_gradients else 0,
            }
            write_own_file(folder, content)

    def _load(self, models: object, folder: str) -> None:
        runs = self._runs(is_training=True)
        if not Path(folder, FILE_IN_FOLDER).exists():
            for run in runs:
                run.pipeline.notices.tell(f"{folder} holds no position in this data, so that is not restored.")
            return
        content = read_own_file(folder)
        if not runs:
            self._load_to_evaluate(content)
            return
        if len(content["states"]) != len(runs):
            raise CheckpointError(
                f"{folder} was saved with the training loaders of {len(content['states'])} DataModule(s), and those of "
                f"{len(runs)} are prepared now. Prepare the same ones, in the same order, before load_state."
            )
        for run, state in zip(runs, content["states"], strict=True):
            run.owner.load_state_dict(state)
        # Accelerate restores this only on the ranks that the saved run had too.
        self._accelerator.step = content.get("step", 0)
        if not shards_model(self._accelerator):
            self._restore_gradients(folder, content.get("ranks_with_gradients", 0))

    def _load_to_evaluate(self, content: dict[str, Any]) -> None:
        for run in self._runs(is_training=False):
            of_its_kind = [state for state in states_in(content) if state["kind"] == run.pipeline.config.kind]
            if of_its_kind:
                run.load_to_evaluate(of_its_kind[0])

    def _restore_gradients(self, folder: str, saved_ranks: int) -> None:
        """On other ranks, each takes the mean of the saved gradients, which gives the same step."""
        ranks = list(range(saved_ranks))
        if saved_ranks == self._accelerator.num_processes:
            ranks = [self._accelerator.process_index]
        parameters = self._parameters()
        for parameter in parameters:
            parameter.grad = None
        for rank in ranks:
            path = _gradients_file(folder, rank)
            if not path.exists():
                raise CheckpointError(
                    f"{folder} was saved inside an optimizer step, and lacks the gradients of rank {rank}. Call "
                    "save_state on every rank, or only when accelerator.sync_gradients is true."
                )
            gradients = torch.load(path, map_location="cpu", weights_only=True)
            for parameter, gradient in zip(parameters, gradients, strict=False):
                if gradient is not None:
                    share = gradient.to(parameter) / len(ranks)
                    parameter.grad = share if parameter.grad is None else parameter.grad + share

    def _runs(self, *, is_training: bool) -> list[Run]:
        samplers = [getattr(loader, "rank_sampler", None) for loader in self._accelerator._dataloaders]
        return list(dict.fromkeys(one.run for one in samplers if one is not None and one.is_training == is_training))

    def _parameters(self) -> list[torch.Tensor]:
        groups = [group for optimizer in self._accelerator._optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]


def _gradients_file(folder: str, rank: int) -> Path:
    return Path(folder, f"speech_datamodule_gradients_{rank}.pt")
