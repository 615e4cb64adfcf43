"""The DataModule for audio that needs no text."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Manifest, Splits
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.features.components import extractor_from
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.pipeline.row import checked_channels
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.storage.remote import Remote
from speech_datamodule.tasks.audio.crops import Crop
from speech_datamodule.tasks.audio.frame_labels import FrameLabels
from speech_datamodule.tasks.audio.reader import AudioReader
from speech_datamodule.tasks.audio.task import AudioTask
from speech_datamodule.util.errors import SettingsError


@describes_shared_arguments
class AudioDataModule(FrontEndDataModule):
    """Serves `AudioBatch`, for self-supervised models, vocoders, codecs, enhancement, separation and classification.

    See docs/audio.md.

    Members: `feature_size`, `num_classes`, `labels`, `inputs_from`.

    Args:
        crop: The random crop that training takes of each row: a `Crop`, or a mapping of its options.
        columns: Further columns of audio, which are cropped in the same place. Each must last as long as the row's
            audio, within 0.1 s, and is cut or padded to the same number of samples. `audio` is the main column itself.
        channels: Which channels to serve. None is mono: the channel that the manifest names, or else the mean. A
            number picks one, counting from 0. A list or `"all"` gives (B, channels, samples), for plain waveforms
            only. A further column that is mono stays mono.
        label: The column that holds each row's class, or None for no labels. `auto` is the column `label`, or else
            the speaker, if the manifest has one.
        frame_labels: Labels for each frame, such as HuBERT's units: a `FrameLabels`, or a mapping of its options.
        features: As for the other DataModules, but None is the waveform at 16 kHz.

    Example:
        data = AudioDataModule(root="corpus", train="audio", crop=Crop(seconds=0.5), batching=Batching(max_rows=8))
        batch = next(iter(data.train_dataloader()))  # batch.inputs is (8, 8000)
    """

    _kind = "AudioDataModule"

    @suggests_arguments
    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        crop: Crop | Group = None,
        columns: Sequence[str] = (),
        channels: int | Sequence[int] | Literal["all"] | None = None,
        label: str | None = "auto",
        frame_labels: FrameLabels | Group = None,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        mixing: Mixing | Group = None,
        features: Any = None,
        normalize: Normalize | Group | str = None,
        transforms: Any = None,
        split_transforms: Group = None,
        augment: Any = None,
        features_on_device: bool = False,
        manifest: Manifest | Group = None,
        n_frames_unit: FramesUnit = "auto",
        audio_root: PathLike | None = None,
        allow_commands: bool = False,
        remote: Remote | Group = None,
        seed: int = 0,
        seed_model: bool = False,
        extras: Sequence[str] = (),
        on_error: OnError = "raise",
        bad_rows: BadRows | Group = None,
        on_change: OnChange = "raise",
        on_leak: OnLeak = "raise",
        handle_signals: bool = True,
        loader: Loader | Group = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._configure(_make_engine, locals())

    @property
    def labels(self) -> Mapping[str, int]:
        """The number that stands for each label. It is empty if the training rows have none."""
        return self._engine.task_assets()["labels"]

    @property
    def num_classes(self) -> int:
        """The number of labels."""
        return len(self.labels)


def _make_engine(settings: Settings) -> Engine:
    features = settings.convert("features", lambda given: extractor_from("waveform" if given is None else given))
    crop, frame_labels = settings.convert("crop", Crop.of), settings.convert("frame_labels", FrameLabels.of)
    if isinstance(settings["columns"], str):
        settings["columns"] = [name.strip() for name in settings["columns"].split(",")]
    columns, channels = settings.check("columns", Sequence[str]), settings.convert("channels", checked_channels)
    reader = AudioReader(settings, features, frame_labels)
    front_end = FrontEnd(settings, reader)
    reader.run.filter.require_unset("these rows have no text", "max_tokens", "ctc_subsampling")
    reader.run.batching.require_no_tokens("these rows have no text")
    is_plain = isinstance(features, Waveform) and front_end.normalize.mode == "none" and not front_end.has_transforms
    if isinstance(channels, list | str) and not is_plain:
        raise SettingsError(
            "Features, normalising and augmentation take one channel, but data.channels asks for several. "
            "Choose one channel, or serve the plain waveform."
        )
    if front_end.stretches() != (1, 1) and (crop.is_set or columns or frame_labels.is_set):
        raise SettingsError(
            "Speed perturbation, or another stretch, would change a crop's length and shift it against other columns "
            "and frame labels. Remove it from data/augment."
        )
    task = AudioTask(crop, features.sample_rate, columns, channels, settings.check("label", str | None), frame_labels)
    return Engine(settings, reader, task, front_end)
