"""The settings of the DataModules that have a front end."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from speech_datamodule.config.options import checked
from speech_datamodule.config.settings import Group, Mark, Plain, Setting, as_given, fixed, setting
from speech_datamodule.corpus.config import SpeechConfig
from speech_datamodule.corpus.lengths import step_seconds
from speech_datamodule.features.components import (
    extractor_from,
    normalize_from,
    refuse_feature_transforms,
    transforms_from,
)
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.features.waveform_augment import OnWaveform, Speed, WaveformAugment
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.plan.batching import Batching
from speech_datamodule.util.errors import SettingsError


def _steps_by_split(given: Any) -> dict[str, list[Any]]:
    lists = checked("data.split_transforms", given or {}, Mapping[str, Any])
    return {name: transforms_from(steps, f"data.split_transforms.{name}") for name, steps in lists.items()}


class FrontEndConfig(SpeechConfig):
    features: Setting[Any, Extractor | Waveform] = setting(
        "What the model takes as input: an `Fbank`, `Waveform`, `WhisperLogMel` or `NemoLogMel`, a name such as "
        '`"waveform"`, or an extractor of your own. None is `Fbank`. In a config, choose with `data/features=`. See '
        "docs/features.md.",
        default=None,
        convert=extractor_from,
        marks=Mark.COMPONENT | Mark.SIGNAL,
    )
    normalize: Setting[Normalize | Group | str, Normalize] = setting(
        'How features are normalised: a `Normalize`, a mapping of its options, or a mode such as `"global"`. In a '
        "config, choose the mode with `data/normalize=`.",
        default=None,
        convert=as_given,
        marks=Mark.SIGNAL,
        asset="statistics",
    )
    transforms: Setting[Any, list[Any]] = setting(
        'A list of steps that follow normalising in every split: `"deltas"`, or your own. They are refused on '
        "waveforms.",
        default=None,
        convert=functools.partial(transforms_from, key="data.transforms"),
        marks=Mark.COMPONENT | Mark.SIGNAL,
    )
    split_transforms: Setting[Group, dict[str, list[Any]]] = setting(
        "Further lists of steps, by split. A split takes the list under its name, or else under `_train` or `_eval`, "
        "or else under `*`. An example is `data.split_transforms.dev=[deltas]`.",
        default=None,
        convert=_steps_by_split,
        marks=Mark.COMPONENT,
        signal_keys=("_eval", "*"),
    )
    augment: Setting[Any, list[Any]] = setting(
        'Augmentation for training: a step such as `SpecAugment()` or `"speed"`, or a list of steps. They run in the '
        "order given, and those on the waveform run before features are made. In a config, choose with "
        "`data/augment=`.",
        default=None,
        convert=functools.partial(transforms_from, key="data.augment"),
        marks=Mark.COMPONENT,
    )
    features_on_device: Plain[bool] = setting(
        "Computes features for the whole batch on the GPU, so that workers only decode. See docs/scale.md.",
        default=False,
        marks=Mark.UNSAVED,
    )
    n_frames_per_step: Plain[int] = fixed(default=1)

    def resolve(self) -> None:
        super().resolve()
        self.hold("normalize", normalize_from(self.given["normalize"], self.features))
        is_waveform = isinstance(self.features, Waveform)
        if any(isinstance(step, WaveformAugment) for step in self.shared_steps):
            raise SettingsError(
                "Steps on the waveform, such as noise, are for training only. Move them to data/augment."
            )
        if self.n_frames_per_step < 1 or (self.n_frames_per_step > 1 and is_waveform):
            raise SettingsError(
                f"data.n_frames_per_step is {self.n_frames_per_step}. Set it to 1 or more, and to 1 for waveforms."
            )
        if is_waveform:
            refuse_feature_transforms(self.transforms, "data.transforms")
            refuse_feature_transforms(self.augment, "data.augment", allow_own=True)
            for name, steps in self.split_transforms.items():
                refuse_feature_transforms(steps, f"data.split_transforms.{name}")

    @property
    def shared_steps(self) -> list[Any]:
        """The steps of every split, apart from augmentation."""
        return [self.normalize, *self.transforms, *itertools.chain(*self.split_transforms.values())]

    @property
    def has_transforms(self) -> bool:
        return bool(self.transforms or self.augment or any(self.split_transforms.values()))

    def stretches(self) -> tuple[float, float]:
        """Returns the smallest and the largest factor by which augmentation changes a training row's length."""
        factors = [step.factors for step in self.augment if isinstance(step, Speed)]
        own = [step.stretch for step in self.augment if isinstance(step, OnWaveform)]
        return (
            math.prod(least for least, _ in own) / math.prod(map(max, factors)),
            math.prod(most for _, most in own) / math.prod(map(min, factors)),
        )

    @property
    def step_seconds(self) -> float:
        """The duration of one step of the model's input."""
        return step_seconds(self.features) * self.n_frames_per_step

    @property
    def input_batching(self) -> Batching:
        """The options that shape a batch's `inputs`."""
        return self.batching

    @property
    def most_seconds(self) -> float | None:
        """The length that no row may pass. Whisper's encoder takes exactly the length that batches are padded to."""
        return self.batching.pad_to_seconds if isinstance(self.features, WhisperLogMel) else None
