"""Makes extractors and transforms from the names, mappings and objects that a user or a Hydra config gives."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from speech_datamodule.config.components import component, stated
from speech_datamodule.config.options import Options
from speech_datamodule.features.contracts import Extractor, RandomTransform, Waveform
from speech_datamodule.features.deltas import Deltas
from speech_datamodule.features.fbank import Fbank, lhotse_fbank
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.features.nemo import NemoLogMel
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.features.waveform_augment import (
    BandLimit,
    Gain,
    MuLaw,
    Noise,
    OneOf,
    OnWaveform,
    Reverb,
    Speed,
    WaveformAugment,
    WaveformStep,
)
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.util.errors import SettingsError

_EXTRACTORS: dict[str, Callable[[], Options]] = {
    "fbank": Fbank,
    "lhotse": lhotse_fbank,
    "nemo": NemoLogMel,
    "whisper": WhisperLogMel,
    "waveform": Waveform,
}
_TRANSFORMS: dict[str, type[Options]] = {"deltas": Deltas, "delta_deltas": Deltas, "specaugment": SpecAugment}

_NAMES: dict[type, str] = {Fbank: "fbank", NemoLogMel: "nemo", WhisperLogMel: "whisper", Waveform: "waveform"}


_TRANSFORMS |= {
    "speed": Speed,
    "gain": Gain,
    "noise": Noise,
    "reverb": Reverb,
    "band_limit": BandLimit,
    "mu_law": MuLaw,
}


def extractor_from(given: Any) -> Extractor | Waveform:
    if isinstance(given, Mapping) and "_target_" not in given:
        return Fbank.of(stated(given))
    extractor = component("fbank" if given is None else given, "data.features", _EXTRACTORS)
    if not isinstance(extractor, Waveform | Extractor):
        raise SettingsError(
            f"data.features is {extractor!r}. An extractor must be callable on a waveform, and have sample_rate, "
            "frame_shift_ms and feature_size."
        )
    return extractor


def normalize_from(given: Any, extractor: Extractor | Waveform) -> Normalize:
    options = Normalize(mode=given) if isinstance(given, str) else Normalize.of(given)  # type: ignore[arg-type]
    if options.mode != "auto":
        return options
    usual = Normalize(mode="none" if isinstance(extractor, Waveform) else "utterance")
    usual = extractor.usual_normalize if isinstance(extractor, Filterbank) else usual
    return dataclasses.replace(usual, means=options.means, variances=options.variances)


def transforms_from(given: Any, key: str) -> list[Any]:
    """Takes one transform, a list, or the mapping by name that Hydra composes from a list of options."""
    if given is None or (isinstance(given, str) and given == "none"):
        return []
    if isinstance(given, Mapping) and "_target_" not in given:
        steps = [_named_step(step, f"{key}.{name}") for name, step in stated(given).items()]
    else:
        listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        steps = [_with_inner_steps(component(step, key, _TRANSFORMS), key) for step in listed]
    for step in steps:
        if not (callable(step) or isinstance(step, Normalize | WaveformAugment | RandomTransform)):
            raise SettingsError(f"{key} holds {step!r}. A transform must be callable, or have draw and apply.")
    return steps


def _named_step(given: Any, key: str) -> Any:
    """An error names the step's own key, which may not be the usual one of its class."""
    try:
        step = component(given, key, _TRANSFORMS)
    except SettingsError as error:
        if key in str(error):
            raise
        raise type(error)(re.sub(r"^data\.augment\.\w+", lambda _: key, str(error))) from None
    return _with_inner_steps(step, key)


def _with_inner_steps(step: Any, key: str) -> Any:
    if isinstance(step, OnWaveform):
        transform = component(step.transform, key, {})
        if isinstance(transform, Options) or not (callable(transform) or isinstance(transform, RandomTransform)):
            raise SettingsError(
                f"{key} has OnWaveform({transform!r}). Give your own callable, or one with draw and apply."
            )
        return dataclasses.replace(step, transform=transform)
    if isinstance(step, OneOf):
        inner = transforms_from(step.steps, f"{key}.steps" if isinstance(step.steps, Mapping) else key)
        for one in inner:
            if not isinstance(one, WaveformStep) or isinstance(one, Speed) or getattr(one, "stretch", (1, 1)) != (1, 1):
                raise SettingsError(
                    f"{key} has {type(one).__name__} inside OneOf, which only takes steps that change the waveform "
                    "and keep its length. Move it outside, or wrap your own in OnWaveform."
                )
        return dataclasses.replace(step, steps=inner)
    return step


def refuse_feature_transforms(steps: Sequence[Any], key: str, *, allow_own: bool = False) -> None:
    for step in steps:
        if isinstance(step, SpecAugment | Deltas) or not (allow_own or isinstance(step, Normalize)):
            raise SettingsError(
                f"{key} holds {type(step).__name__}, which transforms features, but the input is the waveform. "
                "Remove it, or choose data/features=fbank."
            )


def extractor_name(extractor: Extractor | Waveform) -> str:
    """Returns the name in data/features, or the class's name for a user's own."""
    if type(extractor) is Fbank and extractor.sample_scale == 1:
        return "lhotse"
    return _NAMES.get(type(extractor), type(extractor).__name__)
