"""What the DataModules that feed speech to a model share: features, their transforms and their statistics."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from speech_datamodule.datamodules.audio_base import AudioDataModule, AudioOptions
from speech_datamodule.datamodules.augmenting import Augmenter, OtherSounds
from speech_datamodule.datamodules.checkpoint import describe
from speech_datamodule.datamodules.components import (
    extractor_from,
    normalize_from,
    refuse_feature_transforms,
    transforms_from,
)
from speech_datamodule.datamodules.device_inputs import DeviceInputs
from speech_datamodule.datamodules.fingerprint import table_fingerprint
from speech_datamodule.datamodules.row_lengths import probe_rows, step_seconds
from speech_datamodule.datamodules.speaker_statistics import SpeakerStatistics
from speech_datamodule.datamodules.speech_inputs import SpeechInputs
from speech_datamodule.datamodules.statistics import compute_moments, read_statistics
from speech_datamodule.errors import RowError, SettingsError
from speech_datamodule.features.normalize import Normalize, Statistics
from speech_datamodule.features.pipeline import Pipeline
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.features.waveform_augment import Noise, Reverb, Speed, WaveformAugment
from speech_datamodule.manifests.splits import short_name
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike, checked
from speech_datamodule.rng import Draw
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.storage.clips import resampled
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.urls import is_url

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Enough for statistics to settle, and minutes rather than days on a very large corpus.
_MOST_ROWS_FOR_GLOBAL_STATISTICS = 100_000


class SpeechOptions(AudioOptions, total=False):
    features: Any
    normalize: Normalize | Mapping[str, Any] | str | None
    transforms: Any
    split_transforms: Mapping[str, Any] | None
    augment: Any
    features_on_device: bool


class SpeechDataModule(AudioDataModule):
    """A row goes through `features`, `normalize`, `transforms`, its split's transforms, and in training `augment`."""

    n_frames_per_step = 1

    def __init__(
        self,
        *,
        features: Any = None,
        normalize: Normalize | Mapping[str, Any] | str | None = None,
        transforms: Any = None,
        split_transforms: Mapping[str, Any] | None = None,
        augment: Any = None,
        features_on_device: bool = False,
        **common: "Unpack[AudioOptions]",
    ) -> None:
        super().__init__(**common)
        # Not among the saved settings: it changes where the work is done, and not its result.
        self.features_on_device: bool = checked("data.features_on_device", features_on_device, bool)
        self.features = extractor_from(features)
        self.normalize = normalize_from(normalize, self.features)
        self.transforms = transforms_from(transforms, "data.transforms")
        self.split_transforms = {
            name: transforms_from(steps, f"data.split_transforms.{name}")
            for name, steps in checked("data.split_transforms", split_transforms or {}, Mapping[str, Any]).items()
        }
        self.augment = transforms_from(augment, "data.augment")
        if any(isinstance(step, WaveformAugment) for step in self._all_steps()):
            raise SettingsError("Speed, gain, noise and reverb are for training only. Move them to data/augment.")
        if isinstance(self.features, Waveform):
            refuse_feature_transforms(self.transforms, "data.transforms")
            refuse_feature_transforms(self.augment, "data.augment", allow_own=True)
            for name, steps in self.split_transforms.items():
                refuse_feature_transforms(steps, f"data.split_transforms.{name}")

    @property
    def feature_size(self) -> int:
        """The last dimension of `inputs`; 1 for waveforms."""
        width = self._extracted_width()
        if width is None:
            return 1

        def measure() -> int:
            names = [name for names in self._splits.values() for name in names]
            steps = self._steps(names[:1], is_training=bool(self._splits["train"]))
            return Pipeline(self.features, steps, self.n_frames_per_step).output_width(width)

        return self._once("feature_size", measure)

    def inputs_from(self, waveform: torch.Tensor | np.ndarray, sample_rate: int) -> torch.Tensor:
        """One mono waveform, from -1 to 1, as an evaluation batch would hold it."""
        samples = np.array(torch.as_tensor(waveform).detach().cpu().numpy())
        if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
            raise RowError(f"The waveform is {samples.dtype} of shape {samples.shape}. Give one channel of floats.")
        steps = self._steps([], is_training=False)
        if _normalizers(steps, "speaker"):
            raise SettingsError(
                "Normalising by speaker needs all of a speaker's rows. Use data.predict with a manifest."
            )
        samples = resampled(
            samples if samples.dtype == np.int16 else samples.astype(np.float32),
            sample_rate,
            self.features.sample_rate,
        )
        pipeline = Pipeline(self.features, steps, self.n_frames_per_step, self._global_statistics(steps))
        return torch.from_numpy(pipeline.compute(samples, Draw(self.seed, 0, 0), None))

    def _settings(self) -> dict[str, Any]:
        names = ("features", "normalize", "transforms", "split_transforms", "augment")
        return super()._settings() | {name: getattr(self, name) for name in names}

    def _fingerprint_parts(self) -> dict[str, Any]:
        sounds = {
            f"data.augment[{place}].manifest": [table_fingerprint(self._sounds(step.manifest), {})]
            if step.manifest
            else []
            for place, step in enumerate(self.augment)
            if isinstance(step, Noise | Reverb)
        }
        return super()._fingerprint_parts() | {"sounds": sounds}

    def _make_assets(self) -> None:
        self._extracted_width()
        self._global_statistics(self._all_steps())

    def _inputs(self, corpus: Corpus, *, is_training: bool) -> SpeechInputs:
        pipelines, width = [], self._extracted_width()
        for table in corpus.tables:
            steps = self._steps([table.name], is_training=is_training)
            pipelines.append(Pipeline(self.features, steps, self.n_frames_per_step, self._global_statistics(steps)))
            if width and self.split_transforms and (found := pipelines[-1].output_width(width)) != self.feature_size:
                raise SettingsError(
                    f"The transforms of {table.name} give {found} bins, but the model is told {self.feature_size}. "
                    "Put transforms that change the width in data.transforms, which all splits share."
                )
        by_speaker = any(_normalizers(pipeline.steps, "speaker") for pipeline in pipelines)
        return (DeviceInputs if self.features_on_device else SpeechInputs)(
            rows=self._rows(corpus),
            pipelines=pipelines,
            width=width,
            batching=self.batching,
            speaker_statistics=self._speaker_statistics(corpus, is_training) if by_speaker else None,
            augmenter=self._augmenter() if is_training else None,
        )

    def _step_seconds(self) -> float:
        return step_seconds(self.features) * self.n_frames_per_step

    def _augmenter(self) -> Augmenter | None:
        def other_sounds(manifest: PathLike | None) -> OtherSounds | None:
            return None if manifest is None else OtherSounds(self._rows(Corpus([self._sounds(manifest)])))

        steps = [
            (step, other_sounds(getattr(step, "manifest", None)))
            for step in self.augment
            if isinstance(step, WaveformAugment)
        ]
        return Augmenter(steps, self.features.sample_rate) if steps else None

    def _sounds(self, manifest: PathLike) -> Table:
        """The table of noises or impulse responses."""
        name = os.fspath(manifest)
        if is_url(name):
            name = self._remote.hide(name)
        elif not self._root_url and self._file(name).exists():
            name = str(self._file(name))
        return self._table(name)

    def _stretches(self) -> tuple[float, float]:
        """The least and the most that speed perturbation multiplies a training row's length by."""
        factors = [step.factors for step in self.augment if isinstance(step, Speed)]
        return 1 / math.prod(map(max, factors)), 1 / math.prod(map(min, factors))

    def _steps(self, splits: Sequence[str], *, is_training: bool) -> list[Any]:
        keys = [
            *splits,
            *(short_name(self.root / name) for name in splits),
            "_train" if is_training else "_eval",
            "*",
        ]
        of_split = next((self.split_transforms[key] for key in keys if key in self.split_transforms), [])
        steps = [self.normalize, *self.transforms, *of_split, *(self.augment if is_training else ())]
        steps = [step for step in steps if not isinstance(step, WaveformAugment)]
        steps = [normalize_from(step, self.features) if isinstance(step, Normalize) else step for step in steps]
        return [step for step in steps if not (isinstance(step, Normalize) and step.mode == "none")]

    def _all_steps(self) -> list[Any]:
        return [
            self.normalize,
            *self.transforms,
            *(step for steps in self.split_transforms.values() for step in steps),
        ]

    def _extracted_width(self) -> int | None:
        """That of the stored features where the corpus has them, and otherwise the extractor's."""
        extractor = self.features
        if isinstance(extractor, Waveform):
            return None

        def measure() -> int:
            table = self._first_corpus().tables[0] if any(self._splits.values()) else None
            if table is None or is_named_as_sound(table.value("audio", 0)):
                return extractor.feature_size
            widths = [
                probe.width or extractor.feature_size
                for probe in probe_rows(table, self._locator(table), self._cache).values()
            ]
            return max(widths, key=widths.count)

        return self._asset("feature width", measure)

    def _global_statistics(self, steps: Sequence[Any]) -> Statistics | None:
        if not _normalizers(steps, "global"):
            return None

        def make() -> dict[str, list[float]]:
            files = {step.stats for step in _normalizers(self._all_steps(), "global")} or {None}
            if len(files) > 1:
                raise SettingsError(
                    f"Global normalisation is given several statistics: {files}. Use the same throughout."
                )
            if file := files.pop():
                return read_statistics(self._file(file)).to_state()
            rows = self._training().rows
            rows = rows[:: -(-len(rows) // _MOST_ROWS_FOR_GLOBAL_STATISTICS)]
            return self._computed_statistics(self._training_corpus(), rows, None)[""]

        return Statistics.of(**self._asset("statistics", make))

    def _speaker_statistics(self, corpus: Corpus, is_training: bool) -> SpeakerStatistics:
        """Each set has its own, as in Kaldi, so that speakers who are new in evaluation have them too."""
        if all("cmvn" in table.columns for table in corpus.tables):
            return SpeakerStatistics(self._rows(corpus), {})
        for table in corpus.tables:
            if "" in table.categories("speaker")[1]:
                raise SettingsError(
                    f"{table.manifest} has rows with no speaker. Fill them in, or choose another data/normalize."
                )
        rows = self._training().rows if is_training else np.arange(len(corpus))
        computed = self._once(
            ("speaker statistics", is_training, *(table.name for table in corpus.tables)),
            lambda: self._computed_statistics(corpus, rows, "speaker"),
        )
        return SpeakerStatistics(
            self._rows(corpus), {speaker: Statistics.of(**state) for speaker, state in computed.items()}
        )

    def _computed_statistics(self, corpus: Corpus, rows: np.ndarray, by: str | None) -> dict[str, Any]:
        source, extraction = self._rows(corpus), Pipeline(self.features)
        pipelines = [extraction] * len(corpus.tables)
        inputs = SpeechInputs(rows=source, pipelines=pipelines, width=self._extracted_width(), batching=Batching())
        values = functools.partial(_extracted, inputs)
        # A user's extractor is known by what it makes of a second of noise.
        noise = Draw(0, 0, 0).generator("trial").uniform(-1, 1, self.features.sample_rate).astype(np.float32)
        trial = extraction.compute(noise, Draw(0, 0, 0), None).std().item()
        key = [
            [
                [table.cached.name, locator.folders]
                for table, locator in zip(corpus.tables, source.locators, strict=True)
            ],
            [hashlib.sha256(rows.tobytes()).hexdigest(), by],
            [describe(self.features), f"{trial:.4g}", self.on_error],
        ]
        serving = dataclasses.replace(self._serving(corpus), seed=0)

        def compute() -> dict[str, Any]:
            moments = compute_moments(serving, rows, values, self.loader, by)
            return {name: total.statistics().to_state() for name, total in moments.items()}

        return self._cache.value("statistics", key, compute)


def _normalizers(steps: Sequence[Any], mode: str) -> list[Normalize]:
    return [step for step in steps if isinstance(step, Normalize) and step.mode == mode]


def _extracted(inputs: SpeechInputs, row: int, draw: Draw) -> np.ndarray:
    item = inputs.item(row, inputs.rows.read(row), draw)
    return item.pipeline.compute(item.values, draw, None) if item.pipeline else item.values
