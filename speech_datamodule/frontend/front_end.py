"""The front end, which turns a row's audio into a model's input."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.config.options import checked
from speech_datamodule.config.settings import Settings
from speech_datamodule.corpus.lengths import step_seconds
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.components import normalize_from, refuse_feature_transforms, transforms_from
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.normalize import FAIRSEQ_EPSILON, Normalize, Statistics
from speech_datamodule.features.pipeline import Pipeline
from speech_datamodule.features.waveform_augment import Noise, OnWaveform, Reverb, Speed, WaveformAugment
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.formats.splits import short_name
from speech_datamodule.frontend.augmenting import Augmenter, OtherSounds, steps_with_sounds
from speech_datamodule.frontend.device_inputs import DeviceInputs
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.frontend.statistics import SpeakerStatistics, corpus_statistics, read_statistics
from speech_datamodule.frontend.stored import (
    audio_refusal,
    maker_refusal,
    model_maker,
    probed_widths,
    stored_features_refusal,
)
from speech_datamodule.storage.clips import resampled
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw

# This is enough for the statistics to converge, and takes minutes rather than days on a very large corpus.
_MOST_ROWS_FOR_GLOBAL_STATISTICS = 100_000


class FrontEnd:
    """A row goes through `features`, `normalize`, `transforms`, its split's transforms, and in training `augment`."""

    # The rows that the filters keep, which statistics are computed from. The engine sets this.
    training_rows: Callable[[], np.ndarray]

    def __init__(self, settings: Settings, reader: SpeechReader) -> None:
        def by_split(given: Any) -> dict[str, list[Any]]:
            lists = checked("data.split_transforms", given or {}, Mapping[str, Any])
            return {name: transforms_from(steps, f"data.split_transforms.{name}") for name, steps in lists.items()}

        self._reader, self._store, self.features = reader, reader.store, reader.extractor
        self.is_on_device: bool = "features_on_device" in settings and settings.check("features_on_device", bool)
        self.n_frames_per_step: int = settings.check("n_frames_per_step", int) if "n_frames_per_step" in settings else 1
        self.normalize = settings.convert("normalize", lambda given: normalize_from(given, self.features))
        self.transforms = settings.convert("transforms", lambda given: transforms_from(given, "data.transforms"))
        self.split_transforms = settings.convert("split_transforms", by_split)
        self.augment = settings.convert("augment", lambda given: transforms_from(given, "data.augment"))
        if any(isinstance(step, WaveformAugment) for step in self._all_steps()):
            raise SettingsError(
                "Steps on the waveform, such as noise, are for training only. Move them to data/augment."
            )
        if self.n_frames_per_step < 1 or (self.n_frames_per_step > 1 and isinstance(self.features, Waveform)):
            raise SettingsError(
                f"data.n_frames_per_step is {self.n_frames_per_step}. Set it to 1 or more, and to 1 for waveforms."
            )
        if isinstance(self.features, Waveform):
            refuse_feature_transforms(self.transforms, "data.transforms")
            refuse_feature_transforms(self.augment, "data.augment", allow_own=True)
            for name, steps in self.split_transforms.items():
                refuse_feature_transforms(steps, f"data.split_transforms.{name}")

    @property
    def step_seconds(self) -> float:
        """The duration of one step of the model's input."""
        return step_seconds(self.features) * self.n_frames_per_step

    @property
    def most_seconds(self) -> float | None:
        """The length that no row may pass. Whisper's encoder takes exactly the length that batches are padded to."""
        return self._reader.run.batching.pad_to_seconds if isinstance(self.features, WhisperLogMel) else None

    @property
    def has_transforms(self) -> bool:
        return bool(self.transforms or self.augment or any(self.split_transforms.values()))

    @property
    def feature_size(self) -> int:
        """The last dimension of `inputs`; 1 for waveforms."""
        width = self._extracted_width()
        if width is None:
            return 1

        def measure() -> int:
            names = [str(source.name) for source in self._reader.sources.values()]
            steps = self._steps(names[:1], is_training=bool(self._reader.splits["train"]))
            return Pipeline(self.features, steps, self.n_frames_per_step).output_width(width)

        return self._store.once("feature_size", measure)

    def inputs_from(self, waveform: torch.Tensor | np.ndarray, sample_rate: int) -> torch.Tensor:
        """Returns the input that an evaluation batch would hold for one mono waveform, from -1 to 1."""
        samples = np.array(torch.as_tensor(waveform).detach().cpu().numpy())
        if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
            raise RowError(f"The waveform is {samples.dtype} of shape {samples.shape}. Give one channel of floats.")
        steps = self._steps([], is_training=False)
        if _normalizers(steps, "speaker"):
            raise SettingsError(
                "Normalising by speaker needs all of a speaker's rows. Use data.predict with a manifest."
            )
        if refusal := audio_refusal(self._reader):
            raise SettingsError(refusal)
        width = self._extracted_width()
        if not isinstance(self.features, Waveform) and width != self.features.feature_size:
            raise SettingsError(
                f"The model was trained on stored features of {width} bins, but data.features gives "
                f"{self.features.feature_size}. Extract features as the corpus's were, and predict from their manifest."
            )
        samples = resampled(
            samples if samples.dtype == np.int16 else samples.astype(np.float32),
            sample_rate,
            self.features.sample_rate,
        )
        return torch.from_numpy(self._pipeline(steps).compute(samples, Draw(self._reader.run.seed, 0, 0), None))

    def other_sounds(self) -> dict[str, list[Table]]:
        """Returns the manifests of noises and impulse responses, by config key."""
        return {
            f"{key}.manifest": [] if step.manifest is None else [self._sounds(key, step)]
            for key, _, step in steps_with_sounds(self.augment)
        }

    def make_assets(self) -> None:
        self._extracted_width()
        model_maker(self._reader)
        self._global_statistics(self._all_steps())

    def inputs(self, corpus: Corpus, *, is_training: bool) -> SpeechInputs:
        pipelines, width = [], self._extracted_width()
        for table in corpus.tables:
            steps = self._steps([table.name], is_training=is_training)
            pipelines.append(self._pipeline(steps))
            if width and self.split_transforms and (found := pipelines[-1].output_width(width)) != self.feature_size:
                raise SettingsError(
                    f"The transforms of {table.name} give {found} bins, but feature_size is {self.feature_size}. "
                    "Put transforms that change the width in data.transforms, which all splits share."
                )
        by_speaker = any(_normalizers(pipeline.steps, "speaker") for pipeline in pipelines)
        stored_refusals = {}
        from_audio = None
        most_seconds = None
        if self._store.input_version > 1:
            refusals = (maker_refusal(self._reader, table) for table in corpus.tables)
            stored_refusals = {number: refusal for number, refusal in enumerate(refusals) if refusal}
            from_audio = audio_refusal(self._reader)
            most_seconds = self.most_seconds
        return (DeviceInputs if self.is_on_device else SpeechInputs)(
            rows=self._reader.rows(corpus),
            pipelines=pipelines,
            width=width,
            batching=self._reader.run.batching,
            speaker_statistics=self._speaker_statistics(corpus, is_training) if by_speaker else None,
            augmenter=self.augmenter() if is_training else None,
            stored_refusals=stored_refusals,
            audio_refusal=from_audio,
            most_seconds=most_seconds,
        )

    def augmenter(self) -> Augmenter | None:
        sounds = {
            place: OtherSounds(self._reader.rows(Corpus([self._sounds(key, step)])))
            for key, place, step in steps_with_sounds(self.augment)
            if step.manifest is not None
        }
        steps = [step for step in self.augment if isinstance(step, WaveformAugment)]
        return Augmenter(steps, sounds, self.features.sample_rate) if steps else None

    def stored_features_refusals(self, corpus: Corpus) -> list[str]:
        return list(filter(None, (stored_features_refusal(self._reader, table) for table in corpus.tables)))

    def _pipeline(self, steps: Sequence[Any]) -> Pipeline:
        fixed_frames = round((self._reader.run.batching.pad_to_seconds or 0) / step_seconds(self.features))
        return Pipeline(self.features, steps, self.n_frames_per_step, self._global_statistics(steps), fixed_frames)

    def _sounds(self, key: str, step: Noise | Reverb) -> Table:
        return self._store.once(("sounds", key), lambda: self._reader.other_sounds(step.manifest))

    def stretches(self) -> tuple[float, float]:
        """Returns the smallest and the largest factor by which augmentation changes a training row's length."""
        factors = [step.factors for step in self.augment if isinstance(step, Speed)]
        own = [step.stretch for step in self.augment if isinstance(step, OnWaveform)]
        return (
            math.prod(least for least, _ in own) / math.prod(map(max, factors)),
            math.prod(most for _, most in own) / math.prod(map(min, factors)),
        )

    def _steps(self, splits: Sequence[str], *, is_training: bool) -> list[Any]:
        keys = [
            *splits,
            *(short_name(self._reader.paths.root / name) for name in splits),
            "_train" if is_training else "_eval",
            "*",
        ]
        of_split = next((self.split_transforms[key] for key in keys if key in self.split_transforms), [])
        steps = [self.normalize, *self.transforms, *of_split, *(self.augment if is_training else ())]
        steps = [step for step in steps if not isinstance(step, WaveformAugment)]
        steps = [self._resolved(step) if isinstance(step, Normalize) else step for step in steps]
        return [step for step in steps if not (isinstance(step, Normalize) and step.mode == "none")]

    def _resolved(self, given: Normalize) -> Normalize:
        step = normalize_from(given, self.features)
        is_waveform = isinstance(self.features, Waveform)
        if step.epsilon and not is_waveform:
            raise SettingsError("data.normalize.epsilon is only for waveforms. Set it to null.")
        if is_waveform and step.mode == "utterance" and not step.epsilon and self._store.input_version == 1:
            return dataclasses.replace(step, epsilon=FAIRSEQ_EPSILON)
        return step

    def _all_steps(self) -> list[Any]:
        return [
            self.normalize,
            *self.transforms,
            *(step for steps in self.split_transforms.values() for step in steps),
        ]

    def _extracted_width(self) -> int | None:
        """Returns the width of the corpus's stored features, or else of the extractor's. Waveforms have none."""
        extractor = self.features
        if isinstance(extractor, Waveform):
            return None

        def measure() -> int:
            table = self._reader.first_corpus().tables[0] if any(self._reader.splits.values()) else None
            if table is None:
                return extractor.feature_size
            widths = [width or extractor.feature_size for width in probed_widths(self._reader, table)]
            return max(widths, key=widths.count)

        return self._store.asset("feature width", measure)

    def _global_statistics(self, steps: Sequence[Any]) -> Statistics | None:
        if not _normalizers(steps, "global"):
            return None

        def make() -> dict[str, list[float]]:
            files = {step.stats for step in _normalizers(self._all_steps(), "global")} or {None}
            if len(files) > 1:
                raise SettingsError(
                    f"Global normalisation is given several files of statistics: {files}. Use one for all splits."
                )
            if file := files.pop():
                return read_statistics(self._reader.paths.file(file)).to_state()
            rows = self.training_rows()
            rows = rows[:: -(-len(rows) // _MOST_ROWS_FOR_GLOBAL_STATISTICS)]
            return corpus_statistics(self._reader, self._reader.training_corpus(), rows, self._extracted_width())[""]

        return Statistics.of(**self._store.asset("statistics", make))

    def _speaker_statistics(self, corpus: Corpus, is_training: bool) -> SpeakerStatistics:
        """As in Kaldi, each set has its own statistics, so that speakers who are new in evaluation have them too."""
        if all("cmvn" in table.columns for table in corpus.tables):
            return SpeakerStatistics(self._reader.rows(corpus), {})
        for table in self._reader.kept(corpus).tables:
            if "" in table.categories("speaker")[1]:
                raise SettingsError(
                    f"{table.manifest} has rows with no speaker. Fill them in, or choose another data/normalize."
                )
        rows = self.training_rows() if is_training else self._reader.kept_rows(corpus)
        computed = self._store.once(
            ("speaker statistics", is_training, *(table.key for table in corpus.tables)),
            lambda: corpus_statistics(self._reader, corpus, rows, self._extracted_width(), by="speaker"),
        )
        return SpeakerStatistics(
            self._reader.rows(corpus), {speaker: Statistics.of(**state) for speaker, state in computed.items()}
        )


def _normalizers(steps: Sequence[Any], mode: str) -> list[Normalize]:
    return [step for step in steps if isinstance(step, Normalize) and step.mode == mode]
