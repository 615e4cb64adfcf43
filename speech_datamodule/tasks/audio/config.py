"""The settings of `AudioDataModule`, and its pipeline."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from speech_datamodule.config.options import checked
from speech_datamodule.config.settings import Group, Mark, Plain, Setting, setting
from speech_datamodule.corpus.config import WINDOWS
from speech_datamodule.corpus.sounds import ChannelChoice, checked_channels
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.features.components import extractor_from
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.audio.activity import Activity
from speech_datamodule.tasks.audio.crops import Crop
from speech_datamodule.tasks.audio.frame_labels import FrameLabels
from speech_datamodule.tasks.audio.reader import AudioReader
from speech_datamodule.tasks.audio.task import AudioTask
from speech_datamodule.util.errors import SettingsError


def _extractor(given: Any) -> Extractor | Waveform:
    return extractor_from("waveform" if given is None else given)


def _windows(given: Any) -> Windows:
    windows = Windows.of(given)
    if windows.seconds in ("auto", None):
        return dataclasses.replace(windows, seconds=None)
    return dataclasses.replace(windows, train=windows.train is not False)


def _column_names(given: Any) -> Sequence[str]:
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",")]
    return checked("data.columns", given, Sequence[str])


class AudioConfig(FrontEndConfig, PipelineConfig):
    kind = "AudioDataModule"

    crop: Setting[Crop | Group, Crop] = setting(
        "The random crop that training takes of each row: a `Crop`, or a mapping of its options.",
        default=None,
        convert=Crop.of,
    )
    windows: Setting[Windows | Group, Windows] = dataclasses.replace(WINDOWS, convert=_windows)
    columns: Plain[Sequence[str]] = setting(
        "Further columns of audio, which are cropped in the same place. Each must last as long as the row's audio, "
        "within 0.1 s, and is cut or padded to the same number of samples. `audio` is the main column itself.",
        default=(),
        convert=_column_names,
    )
    channels: Setting[int | Sequence[int] | Literal["all"] | None, ChannelChoice] = setting(
        "Which channels to serve. None is mono: the channel that the manifest names, or else the mean. A number picks "
        'one, counting from 0. A list or `"all"` gives (B, channels, samples), for plain waveforms only. A further '
        "column that is mono stays mono.",
        default=None,
        convert=checked_channels,
        marks=Mark.SIGNAL,
    )
    label: Plain[str | None] = setting(
        "The column that holds each row's class or list of classes, or None for no labels. `auto` is the column "
        "`label`, or else the speaker, if the manifest has one.",
        default="auto",
        marks=Mark.REQUEST,
    )
    frame_labels: Setting[FrameLabels | Group, FrameLabels] = setting(
        "Labels for each frame, such as HuBERT's units: a `FrameLabels`, or a mapping of its options.",
        default=None,
        convert=FrameLabels.of,
    )
    activity: Setting[Activity | Group, Activity] = setting(
        "Who speaks in each frame, for diarization: an `Activity`, or a mapping of its options.",
        default=None,
        convert=Activity.of,
    )
    features: Setting[Any, Extractor | Waveform] = setting(
        "As for the other DataModules, but None is the waveform at 16 kHz.",
        default=None,
        convert=_extractor,
        marks=Mark.COMPONENT | Mark.SIGNAL,
    )

    def resolve(self) -> None:
        super().resolve()
        self.filter.require_unset("these rows have no text", "max_tokens", "ctc_subsampling")
        self.batching.require_no_tokens("these rows have no text")
        self.mixing.require("unit", self.mixing.unit != "tokens", "hours or rows; these rows have no text")
        if self.windows.seconds and self.crop.is_set:
            raise SettingsError("data.crop and data.windows would both cut the rows. Set only one of them.")
        is_plain = isinstance(self.features, Waveform) and self.normalize.mode == "none" and not self.has_transforms
        if isinstance(self.channels, list | str) and not is_plain:
            raise SettingsError(
                "Features, normalising and augmentation take one channel, but data.channels asks for several. "
                "Choose one channel, or serve the plain waveform."
            )
        if self.activity.rate:
            reason = "since data.activity cannot follow it"
            self.crop.require("short", self.crop.short != "repeat", f"whole or drop, {reason}")
            self.crop.require("to_shortest", not self.crop.to_shortest, f"false, {reason}")
        is_lined_up = self.columns or self.frame_labels.is_set or self.activity.rate
        if self.stretches() != (1, 1) and (self.crop.is_set or is_lined_up):
            raise SettingsError(
                "Speed perturbation, or another stretch, would change a crop's length and shift it against other "
                "columns, frame labels and activity. Remove it from data/augment."
            )

    def make_pipeline(self) -> Pipeline:
        rate = self.features.sample_rate
        task = AudioTask(self.crop, rate, self.columns, self.channels, self.label, self.frame_labels, self.activity)
        return Pipeline(self, AudioReader(self, self.frame_labels), task)

    def reads_only_mono_audio(self, table: Table) -> bool:
        return not (self.columns or self.frame_labels.rate or self.channels is not None)
