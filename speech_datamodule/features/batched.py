"""Runs the feature pipeline on a whole batch at once, on any device. Nothing here may read a value back from it."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speech_datamodule.features.deltas import Deltas
from speech_datamodule.features.filterbank import Filterbank, spec_of
from speech_datamodule.features.mel import FbankSpec
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.features.whisper import WhisperLogMel

# cuFFT makes a plan for each number of frames that it has not seen, so that number is rounded up to a multiple of this.
_FFT_FRAMES = 1024


def runs_on_device(step: Any) -> bool:
    return type(step) in (Normalize, Deltas, SpecAugment)


class BatchSteps(NamedTuple):
    fbank: Filterbank
    steps: Sequence[Any]
    stack: int
    padded_steps: int
    pads_with_silence: bool


class DeviceWork:
    """A batch's samples and random choices. It is not a dataclass, so that Lightning's casts do not reach inside.

    `tensors` holds `samples`, each row's own number of `frames`, and the number that are `computed`, which includes the
    start of any padded silence. For step k of the pipeline it holds `bins k`, `frames k` and perhaps `warp k`, or
    `mean k` and `std k`.
    """

    def __init__(self, work: BatchSteps, tensors: dict[str, Tensor]) -> None:
        self.work, self.padded_steps, self.tensors = work, work.padded_steps, tensors

    def with_tensors(self, change: Any) -> "DeviceWork":
        return DeviceWork(self.work, {name: change(tensor) for name, tensor in self.tensors.items()})

    def run(self) -> Tensor:
        samples, frames = self.tensors["samples"], self.tensors["frames"]
        fbank, steps, stack, padded_steps, pads_with_silence = self.work
        with _without_autocast(samples.device):
            values = _fbank(spec_of(fbank), samples)
            places = torch.arange(values.shape[1], device=samples.device)
            inside, counts = (places < frames[:, None])[..., None], frames[:, None, None]
            if isinstance(fbank, WhisperLogMel):
                values, silence = fbank.finish_batch(values, (places < self.tensors["computed"][:, None])[..., None])
            extracted = values
            for place, step in enumerate(steps):
                if isinstance(step, Deltas):
                    first = _slope(values, frames, step.win_length)
                    values = torch.cat([values, first, _slope(first, frames, step.win_length)], dim=2)
                elif isinstance(step, SpecAugment):
                    mean = (values * inside).sum(dim=(1, 2), keepdim=True) / (counts * values.shape[2])
                    if step.time_warp:
                        values = _warped(values, frames, self.tensors[f"warp {place}"])
                    masked = _within(self.tensors[f"frames {place}"], values.shape[1])[:, :, None]
                    masked = masked | _within(self.tensors[f"bins {place}"], values.shape[2])[:, None]
                    values = torch.where(masked, mean if step.mask_value is None else step.mask_value, values)
                elif step.mode == "utterance":
                    values = _by_utterance(values, inside, counts, step)
                else:
                    values = values - self.tensors[f"mean {place}"][:, None] * step.means
                    values = values / self.tensors[f"std {place}"][:, None] if step.variances else values
            if pads_with_silence:
                rest = silence.expand(-1, padded_steps - values.shape[1], values.shape[2])
                return torch.cat([torch.where(inside, values, extracted), rest], dim=1)
            values = values * (places < (frames - frames % stack)[:, None])[..., None]
            values = torch.nn.functional.pad(values, (0, 0, 0, padded_steps * stack - values.shape[1]))
        return values.reshape(len(values), padded_steps, -1)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@functools.lru_cache(maxsize=16)
def _tables(spec: FbankSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(spec.window).to(device), torch.from_numpy(spec.filters).to(device)


def _fbank(spec: FbankSpec, samples: Tensor) -> Tensor:
    window, filters = _tables(spec, samples.device)
    raw = (samples.float() * spec.scale_of(samples.dtype == torch.int16)).unfold(1, len(window), spec.shift)
    emphasised = centred = raw - raw.mean(dim=2, keepdim=True) if spec.removes_mean else raw
    if spec.preemphasis:
        before = torch.cat([centred[..., :1], centred[..., :-1]], dim=2)
        emphasised = (centred - before).add_(before, alpha=1 - spec.preemphasis)
    spectrum = _spectrum(emphasised, window, spec.fft_size)
    power = spectrum.real.square() + spectrum.imag.square() if spec.use_power else spectrum.abs()
    # A trainer may lower the precision of float32 products to speed up its model. That must not affect features.
    energies = (power.double() @ filters.double()).float() if _is_lowered(power.device) else power @ filters
    features = energies.add_(spec.offset).clamp_min_(spec.floor).log_() if spec.use_log else energies
    if spec.energy_floor is None:
        return features
    energy = centred.square().sum(dim=2, keepdim=True).clamp_min_(spec.energy_floor).log_()
    return torch.cat([energy, features], dim=2)


def _spectrum(frames: Tensor, window: Tensor, fft_size: int) -> Tensor:
    rows, length, size = frames.shape
    count = rows * length
    padded = frames.new_zeros(count + -count % _FFT_FRAMES, fft_size)
    torch.mul(frames, window, out=padded[:count].view(rows, length, fft_size)[..., :size])
    return torch.fft.rfft(padded)[:count].view(rows, length, -1)


def _is_lowered(device: torch.device) -> bool:
    """Whether torch may multiply float32 matrices on this device with fewer bits."""
    if not hasattr(torch.backends, "fp32_precision"):
        return torch.get_float32_matmul_precision() != "highest"
    # From torch 2.9 the older switches set these too, and reading those is an error once these were set.
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def _by_utterance(values: Tensor, inside: Tensor, counts: Tensor, options: Normalize) -> Tensor:
    shifted = (values - values[:, :1]) * inside
    centred = (shifted - shifted.sum(dim=1, keepdim=True) / counts) * inside
    variance = centred.square().sum(dim=1, keepdim=True) / counts
    result = centred if options.means else values
    return result * options.scale(variance, counts) if options.variances else result


def _within(spans: Tensor, size: int) -> Tensor:
    places = torch.arange(size, device=spans.device)
    return ((places >= spans[..., :1]) & (places < spans[..., 1:])).any(dim=1)


def _warped(values: Tensor, frames: Tensor, warps: Tensor) -> Tensor:
    """Stretches each row's two parts as torch's linear `interpolate` does. A warp of (0, 0) changes nothing."""
    moved, landing = warps[:, :1], warps[:, 1:]
    places = torch.arange(values.shape[1], device=values.device)
    is_after = places >= landing
    old_size = torch.where(is_after, frames[:, None] - moved, moved)
    new_size = torch.where(is_after, frames[:, None] - landing, landing)
    in_part = (places - landing * is_after).float()
    source = (old_size.float() / new_size.float() * (in_part + 0.5) - 0.5).clamp_min(0)
    whole = source.long()

    def neighbour(offset: int) -> Tensor:
        index = torch.minimum(whole + offset, old_size - 1) + moved * is_after
        return values.take_along_dim(index[..., None], dim=1)

    return torch.lerp(neighbour(0), neighbour(1), (source - whole)[..., None])


def _slope(values: Tensor, frames: Tensor, win_length: int) -> Tensor:
    reach, places = (win_length - 1) // 2, torch.arange(values.shape[1], device=values.device)
    slope = torch.zeros_like(values)
    for step in range(-reach, reach + 1):
        neighbours = torch.minimum((places + step).clamp_min(0), frames[:, None] - 1)
        slope.add_(values.take_along_dim(neighbours[..., None], dim=1), alpha=step)
    return slope / (2 * sum(step**2 for step in range(1, reach + 1)))
