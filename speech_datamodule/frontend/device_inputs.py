"""Inputs whose features are made on the model's device. The worker makes the waveform and the random choices."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from speech_datamodule.features.batched import BatchSteps, DeviceWork, runs_on_device
from speech_datamodule.features.deltas import Deltas
from speech_datamodule.features.filterbank import Filterbank, is_built_in_filterbank
from speech_datamodule.features.normalize import Statistics
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.frontend.inputs import SpeechInputs, SpeechItem
from speech_datamodule.storage.sources import as_float
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.containers import DeviceFeatures
from speech_datamodule.workers.padding import long_tensor, pad_rows


def _refuse(reason: str) -> SettingsError:
    return SettingsError(f"data.features_on_device cannot be used with {reason}. Set it to false.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceInputs(SpeechInputs):
    def __post_init__(self) -> None:
        first = self.chains[0]
        if not is_built_in_filterbank(first.extractor) or getattr(first.extractor, "dither", False):
            raise _refuse("waveforms, your own extractor or dither")
        if not all(map(runs_on_device, first.steps)):
            raise _refuse("your own transforms")
        if any(chain.steps != first.steps for chain in self.chains):
            raise _refuse("transforms that differ between training splits")

    @property
    def reads_into_batch(self) -> bool:
        return False

    def _item(self, row: int, signal: np.ndarray, draw: Draw, speaker: Statistics | None) -> SpeechItem:
        if signal.ndim != 1:
            raise _refuse(f"stored features, as in {self.rows.corpus.describe(row)}")
        chain = self.chains[0]
        chain.require_steps(frames := chain.extracted_shape(signal)[0])
        return SpeechItem(self, row, (frames // chain.stack,), signal, None, draw, speaker)

    def finished(self, row: int, signal: np.ndarray, draw: Draw) -> np.ndarray:
        item = self.item(row, signal, draw)
        return self.chains[0].compute(item.values, draw, item.speaker)

    def concatenated(self, items: Sequence[SpeechItem]) -> torch.Tensor:
        raise _refuse("rows that are put end to end, since it computes a padded batch")

    def padded(self, items: Sequence[SpeechItem]) -> DeviceFeatures:
        chain = self.chains[0]
        fbank = chain.extractor
        assert isinstance(fbank, Filterbank)
        frames, width = [fbank.frame_count(len(item.values)) for item in items], fbank.feature_size
        signals = [item.values for item in items]
        if chain.silent_frames:
            signals = [WhisperLogMel.faded(signal, chain.silent_frames) for signal in signals]
        computed, signals = [fbank.frame_count(len(signal)) for signal in signals], list(map(fbank.covered, signals))
        if any(signal.dtype != np.int16 for signal in signals):
            signals = list(map(as_float, signals))

        tensors = {"samples": pad_rows(signals), "frames": long_tensor(frames), "computed": long_tensor(computed)}
        for place, step in enumerate(chain.steps):
            if isinstance(step, Deltas):
                width *= 3
            elif isinstance(step, SpecAugment):
                numbers = chain.numbers(place, [item.draw for item in items])
                spans = step.spans(numbers, np.array(frames), width)
                for axis, part in zip(("bins", "frames"), np.split(spans, step.mask_counts[:1], axis=1), strict=True):
                    tensors[f"{axis} {place}"] = torch.from_numpy(part.copy())
                if step.time_warp:
                    warps = [step.warp(own, count) or (0, 0) for own, count in zip(numbers, frames, strict=True)]
                    tensors[f"warp {place}"] = torch.from_numpy(np.array(warps, dtype=np.int64))
            elif step.mode != "utterance":
                statistics = [chain.statistics_for(step, item.speaker, width) for item in items]
                for name in ("mean", "std"):
                    tensors[f"{name} {place}"] = torch.from_numpy(np.stack([getattr(one, name) for one in statistics]))
        steps = self.batch_steps(items)
        waiting = torch.empty(len(items), 0, width * chain.stack, dtype=torch.float32)
        work = BatchSteps(fbank, chain.steps, chain.stack, steps, bool(chain.silent_frames))
        return DeviceFeatures(waiting, DeviceWork(work, tensors))
