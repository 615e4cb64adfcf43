"""Our batches under the names that Hugging Face's speech models take."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from speech_datamodule.tasks.audio.batch import AudioBatch
from speech_datamodule.tasks.chat.batch import ChatBatch
from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.util.errors import SettingsError

IGNORED = -100
_WHISPER_FRAMES_PER_POSITION = 2
# In low precision, a mixture of experts may round one row differently beside another.
_ROUNDING_SHARE = 0.05


def inputs_for(model: Any, batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        if "rows" not in batch or _takes_rows(model):
            return batch
        return {name: value for name, value in batch.items() if name != "rows"}
    if isinstance(batch, SpeechToTextBatch) and batch.offsets is None:
        return _speech(model, batch) | _text(model, batch)
    if isinstance(batch, ChatBatch):
        return _chat(batch) | _clips(model, batch)
    if isinstance(batch, AudioBatch) and batch.frame_labels is None and not batch.audio:
        labels = {} if batch.labels is None else {"labels": batch.labels}
        return _speech(model, batch) | labels
    raise SettingsError(
        f"The names that your model has for the fields of this {type(batch).__name__} are not known. Override "
        "model_inputs(self, batch) in your Trainer, and return a dict of the model's arguments."
    )


def is_ctc(model: Any) -> bool:
    """Other heads have the same config, so the class decides. PEFT wraps it in another."""
    return any(kind.__name__.endswith("ForCTC") for module in model.modules() for kind in type(module).__mro__)


def require_fitting_targets(model: Any, targets: str, tokenizer: TokenizerLike) -> None:
    """A model would train on the wrong kind of targets with no error."""
    config = getattr(model, "config", None)
    name = type(model).__name__
    if getattr(config, "is_encoder_decoder", False) and targets != "seq2seq":
        raise SettingsError(f"{name} has a decoder, which needs an end token. Set data.targets=seq2seq.")
    if not is_ctc(model):
        return
    if targets != "ctc":
        raise SettingsError(f"{name} must not be trained to write an end token. Set data.targets=ctc.")
    blank = model.config.pad_token_id
    if blank not in (tokenizer.blank_id, tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id):
        raise SettingsError(
            f"{name} takes its config's pad_token_id, {blank}, as the CTC blank, but that id is text to the tokenizer. "
            f"Make the model with pad_token_id={tokenizer.blank_id}, which is data.tokenizer.blank_id."
        )


def require_rows_kept_apart(model: Any, device: torch.device) -> None:
    """Tries a tiny pack, since a model that ignores where the positions restart would train on it with no error."""
    ids = torch.tensor([[1, 2, 3, 4]], device=device)
    other_first_row = torch.tensor([[5, 6, 3, 4]], device=device)

    def change_in_second_row(positions: list[int]) -> float:
        options = {"position_ids": torch.tensor([positions], device=device), "use_cache": False}
        one, other = (model(input_ids=given, **options).logits[:, 2:].float() for given in (ids, other_first_row))
        return float((one - other).abs().max())

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            leaks = change_in_second_row([0, 1, 0, 1]) > _ROUNDING_SHARE * change_in_second_row([0, 1, 2, 3])
    finally:
        for module, mode in modes.items():
            module.training = mode
    if leaks:
        raise SettingsError(f"{type(model).__name__} lets packed rows see each other. Set data.batching.packed=false.")


def prompt_of(batch: Any) -> Tensor | None:
    """Returns what the decoder is given before it writes. The rows' prompts must be equally long."""
    if isinstance(batch, ChatBatch):
        if not batch.is_prompt:
            raise SettingsError(
                "These conversations hold their answers, so there is nothing to generate. Give them as data.predict "
                "and call predict, or unset predict_with_generate."
            )
        return batch.input_ids
    if not isinstance(batch, SpeechToTextBatch) or batch.prompt_lengths is None:
        return None
    assert batch.prev_output_tokens is not None and batch.targets is not None
    return torch.cat([batch.prev_output_tokens[:, :1], batch.targets[:, : int(batch.prompt_lengths[0])]], dim=1)


def is_prompt_alone(batch: Any) -> bool:
    """Whether the batch is for prediction, and its targets are only the prompts."""
    if not isinstance(batch, SpeechToTextBatch) or batch.prompt_lengths is None or batch.target_lengths is None:
        return False
    return torch.equal(batch.prompt_lengths, batch.target_lengths)


def by_prompt_length(batch: Any) -> list[Any]:
    """Splits a batch, since padding inside a prompt would change what most decoders write."""
    if not isinstance(batch, SpeechToTextBatch) or batch.prompt_lengths is None:
        return [batch]
    lengths = batch.prompt_lengths.tolist()
    if len(set(lengths)) == 1:
        return [batch]
    groups = [[place for place, own in enumerate(lengths) if own == length] for length in sorted(set(lengths))]
    return [_some_rows(batch, places) for places in groups]


def _takes_rows(model: Any) -> bool:
    """A task may add "rows" only to say which row is where. A transformers model takes any name, until it generates."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return "rows" in parameters or (takes_any and not hasattr(model, "generate"))


def _some_rows(batch: SpeechToTextBatch, places: list[int]) -> SpeechToTextBatch:
    def some(values: Any) -> Any:
        if isinstance(values, dict):
            return {name: some(column) for name, column in values.items()}
        if isinstance(values, Tensor):
            return values[places]
        return [values[place] for place in places] if values else values

    fields = {name: some(values) for name, values in vars(batch).items() if name != "skipped"}
    return dataclasses.replace(batch, **fields)


def _speech(model: Any, batch: SpeechToTextBatch | AudioBatch) -> dict[str, Tensor]:
    inputs = batch.inputs
    name = "input_values" if inputs.ndim == 2 else "input_features"
    wanted = getattr(model, "main_input_name", name)
    if wanted == "input_values" != name:
        raise SettingsError(f"{type(model).__name__} takes waveforms of one channel. Set data/features=waveform.")
    if wanted == "input_features" != name:
        raise SettingsError(f"{type(model).__name__} takes features. For Whisper, set data/features=whisper.")
    mask = _within(batch.input_lengths, inputs.shape[1]).long()
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) == "whisper":
        frames = config.max_source_positions * _WHISPER_FRAMES_PER_POSITION
        if inputs.shape[1] != frames:
            raise SettingsError(
                f"Whisper takes exactly {frames} frames, and the batch has {inputs.shape[1]}. Set "
                f"data.batching.pad_to_seconds={frames / 100:g} and data/features=whisper."
            )
        inputs = inputs.mT
    return {name: inputs, "attention_mask": mask}


def _text(model: Any, batch: SpeechToTextBatch) -> dict[str, Any]:
    if batch.targets is None or batch.target_lengths is None:
        return {}
    if is_prompt_alone(batch):
        return {"decoder_input_ids": prompt_of(batch)}
    is_learnt = _within(batch.target_lengths, batch.targets.shape[1])
    if batch.prompt_lengths is not None:
        is_learnt &= ~_within(batch.prompt_lengths, batch.targets.shape[1])
    text = {"labels": batch.targets.masked_fill(~is_learnt, IGNORED)}
    if batch.prev_output_tokens is not None:
        text["decoder_input_ids"] = batch.prev_output_tokens
    return text


def _chat(batch: ChatBatch) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": batch.input_ids}
    if not batch.is_prompt:
        inputs["labels"] = batch.labels
    if batch.attention_mask is not None:
        return inputs | {"attention_mask": batch.attention_mask}
    # transformers finds packed rows by their positions, but only if it is given no mask and keeps no cache.
    return inputs | {"position_ids": batch.position_ids, "use_cache": False}


def _clips(model: Any, batch: ChatBatch) -> dict[str, Tensor]:
    if not len(batch.inputs):
        return {}
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) != "qwen2_audio":
        raise SettingsError(
            f"The names that {type(model).__name__} has for the clips of a conversation are not known. Override "
            "model_inputs(self, batch) in your Trainer, and return a dict of the model's arguments."
        )
    mask = _within(batch.input_lengths, batch.inputs.shape[1]).long()
    return {"input_features": batch.inputs.mT, "feature_attention_mask": mask}


def _within(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) < lengths[:, None]
