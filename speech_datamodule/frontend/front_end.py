"""The front end, which turns a row's audio into a model's input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.corpus.lengths import step_seconds
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.stages import stage
from speech_datamodule.features.chain import FeatureChain
from speech_datamodule.features.components import normalize_from
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.normalize import FAIRSEQ_EPSILON, Normalize, Statistics
from speech_datamodule.features.waveform_augment import Noise, Reverb, WaveformAugment
from speech_datamodule.formats.splits import short_name
from speech_datamodule.frontend.augmenting import Augmenter, OtherSounds, steps_with_sounds
from speech_datamodule.frontend.config import FrontEndConfig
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

    def __init__(self, config: FrontEndConfig, reader: SpeechReader, training_rows: Callable[[], np.ndarray]) -> None:
        """`training_rows` gives the rows that the plan keeps, which statistics are computed from."""
        self.config = config
        self.features = config.features
        self.stages = reader.stages
        self._reader = reader
        self._training_rows = training_rows

    @stage
    def feature_size(self) -> int:
        """Returns the last dimension of `inputs`; 1 for waveforms."""
        width = self._extracted_width()
        if width is None:
            return 1
        names = [str(source.name) for source in self._reader.sources.values()]
        steps = self._steps(names[:1], is_training=bool(self._reader.splits["train"]))
        return FeatureChain(self.features, steps, self.config.n_frames_per_step).output_width(width)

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
        return torch.from_numpy(self._chain(steps).compute(samples, Draw(self.config.seed, 0, 0), None))

    def other_sounds(self) -> dict[str, list[Table]]:
        """Returns the manifests of noises and impulse responses, by config key."""
        return {
            f"{key}.manifest": [] if step.manifest is None else [self._sounds(key, step)]
            for key, _, step in steps_with_sounds(self.config.augment)
        }

    def make_assets(self) -> None:
        self._extracted_width()
        model_maker(self._reader)
        self._global_statistics(self.config.shared_steps)

    def inputs(self, corpus: Corpus, *, is_training: bool) -> SpeechInputs:
        chains, width = [], self._extracted_width()
        for table in corpus.tables:
            steps = self._steps([table.name], is_training=is_training)
            chains.append(self._chain(steps))
            if (
                width
                and self.config.split_transforms
                and (found := chains[-1].output_width(width)) != self.feature_size()
            ):
                raise SettingsError(
                    f"The transforms of {table.name} give {found} bins, but feature_size is {self.feature_size()}. "
                    "Put transforms that change the width in data.transforms, which all splits share."
                )
        by_speaker = any(_normalizers(chain.steps, "speaker") for chain in chains)
        stored_refusals = {}
        from_audio = None
        most_seconds = None
        if self._reader.assets.input_version > 1:
            refusals = (maker_refusal(self._reader, table) for table in corpus.tables)
            stored_refusals = {number: refusal for number, refusal in enumerate(refusals) if refusal}
            from_audio = audio_refusal(self._reader)
            most_seconds = self.config.most_seconds
        return (DeviceInputs if self.config.features_on_device else SpeechInputs)(
            rows=self._reader.rows(corpus),
            chains=chains,
            width=width,
            batching=self.config.input_batching,
            speaker_statistics=self._speaker_statistics(corpus, is_training) if by_speaker else None,
            augmenter=self.augmenter() if is_training else None,
            stored_refusals=stored_refusals,
            audio_refusal=from_audio,
            most_seconds=most_seconds,
        )

    def augmenter(self) -> Augmenter | None:
        sounds = {
            place: OtherSounds(self._reader.rows(Corpus([self._sounds(key, step)])))
            for key, place, step in steps_with_sounds(self.config.augment)
            if step.manifest is not None
        }
        steps = [step for step in self.config.augment if isinstance(step, WaveformAugment)]
        return Augmenter(steps, sounds, self.features.sample_rate) if steps else None

    def stored_features_refusals(self, corpus: Corpus) -> list[str]:
        return list(filter(None, (stored_features_refusal(self._reader, table) for table in corpus.tables)))

    def _chain(self, steps: Sequence[Any]) -> FeatureChain:
        fixed_frames = round((self.config.batching.pad_to_seconds or 0) / step_seconds(self.features))
        return FeatureChain(
            self.features, steps, self.config.n_frames_per_step, self._global_statistics(steps), fixed_frames
        )

    def _sounds(self, key: str, step: Noise | Reverb) -> Table:
        return self.stages.once(("sounds", key), lambda: self._reader.other_sounds(step.manifest))

    def _steps(self, splits: Sequence[str], *, is_training: bool) -> list[Any]:
        keys = [
            *splits,
            *(short_name(self._reader.paths.root / name) for name in splits),
            "_train" if is_training else "_eval",
            "*",
        ]
        of_split = next((self.config.split_transforms[key] for key in keys if key in self.config.split_transforms), [])
        steps = [
            self.config.normalize,
            *self.config.transforms,
            *of_split,
            *(self.config.augment if is_training else ()),
        ]
        steps = [step for step in steps if not isinstance(step, WaveformAugment)]
        steps = [self._resolved(step) if isinstance(step, Normalize) else step for step in steps]
        return [step for step in steps if not (isinstance(step, Normalize) and step.mode == "none")]

    def _resolved(self, given: Normalize) -> Normalize:
        step = normalize_from(given, self.features)
        is_waveform = isinstance(self.features, Waveform)
        if step.epsilon and not is_waveform:
            raise SettingsError("data.normalize.epsilon is only for waveforms. Set it to null.")
        if is_waveform and step.mode == "utterance" and not step.epsilon and self._reader.assets.input_version == 1:
            return dataclasses.replace(step, epsilon=FAIRSEQ_EPSILON)
        return step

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

        return self._reader.assets.get("feature width", measure)

    def _global_statistics(self, steps: Sequence[Any]) -> Statistics | None:
        if not _normalizers(steps, "global"):
            return None

        def make() -> dict[str, list[float]]:
            files = {step.stats for step in _normalizers(self.config.shared_steps, "global")} or {None}
            if len(files) > 1:
                raise SettingsError(
                    f"Global normalisation is given several files of statistics: {files}. Use one for all splits."
                )
            if file := files.pop():
                return read_statistics(self._reader.paths.file(file)).to_state()
            rows = self._training_rows()
            rows = rows[:: -(-len(rows) // _MOST_ROWS_FOR_GLOBAL_STATISTICS)]
            return corpus_statistics(self._reader, self._reader.training_corpus(), rows, self._extracted_width())[""]

        return Statistics.of(**self._reader.assets.get("statistics", make))

    def _speaker_statistics(self, corpus: Corpus, is_training: bool) -> SpeakerStatistics:
        """As in Kaldi, each set has its own statistics, so that speakers who are new in evaluation have them too."""
        if all("cmvn" in table.columns for table in corpus.tables):
            return SpeakerStatistics(self._reader.rows(corpus), {})
        for table in self._reader.kept(corpus).tables:
            if "" in table.categories("speaker")[1]:
                raise SettingsError(
                    f"{table.manifest} has rows with no speaker. Fill them in, or choose another data/normalize."
                )
        rows = self._training_rows() if is_training else self._reader.kept_rows(corpus)
        computed = self.stages.once(
            ("speaker statistics", is_training, *(table.key for table in corpus.tables)),
            lambda: corpus_statistics(self._reader, corpus, rows, self._extracted_width(), by="speaker"),
        )
        return SpeakerStatistics(
            self._reader.rows(corpus), {speaker: Statistics.of(**state) for speaker, state in computed.items()}
        )


def _normalizers(steps: Sequence[Any], mode: str) -> list[Normalize]:
    return [step for step in steps if isinstance(step, Normalize) and step.mode == mode]
