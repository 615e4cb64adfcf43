"""The DataModule for speech synthesis."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Manifest, Splits
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.features.spectrogram import Spectrogram
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.storage.remote import Remote
from speech_datamodule.tasks.text_to_speech.assets import FILES, SynthesisAssets
from speech_datamodule.tasks.text_to_speech.reader import SynthesisReader
from speech_datamodule.tasks.text_to_speech.records import Tokens
from speech_datamodule.tasks.text_to_speech.task import TextToSpeech
from speech_datamodule.tasks.text_to_speech.utterances import Scaler
from speech_datamodule.text.phones import Blank, unknown_phones
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.reporting import log


@describes_shared_arguments
class TextToSpeechDataModule(BaseDataModule):
    """Serves `TextToSpeechBatch`, for speech synthesis. See docs/text-to-speech.md.

    It reads PaddleSpeech's metadata, raw or normalised. From any other manifest, it computes spectrograms.

    Members: `feature_size`, `hop_length`, `vocab_size`, `phones`, `num_speakers`, `speakers`, `encode`, `denormalize`.

    Args:
        stats: A `.npy` file with the features' means and scales. A feature whose scale is 0 is only centred. None
            computes them from the training set.
        pitch_stats: The same for raw pitch. With None, pitch is served as it is.
        energy_stats: The same for raw energy. With None, energy is served as it is.
        phones: A file of `name id` lines that numbers the phones. None numbers those of the training set.
        speakers: The same for speakers.
        normalize: Whether features are normalised. None does so for raw metadata, or when `stats` is given. True
            computes statistics for audio too.
        blank: Where a blank is put between tokens: after each pinyin `syllable`, after each `phone`, or `none`. `auto`
            is `syllable` for raw metadata, and `none` for audio.
        tokens: Where a manifest of audio gets its tokens: the name of a column of phones, `characters`, or a function
            from text to symbols or ids. `auto` is the column `phones` if there is one, and otherwise `characters`.
        sample_rate: Audio is resampled to this rate. A sound file that metadata names must have it already.
        hop_length: The samples in a frame. Every waveform must match its frames to within one hop. None takes it
            from stored features and their waveforms, and is 256 for audio.
        spectrogram: How features are computed from audio: a `Spectrogram`, or a mapping of its options.
        waveforms: Whether batches hold the waveforms. False saves reading them.
        window_frames: In training, each waveform is a random window of this many frames. None serves it whole.

    Example:
        data = TextToSpeechDataModule(root="corpus", train="train_de", sample_rate=16000)
        batch = next(iter(data.train_dataloader()))
        print(batch.tokens.shape, batch.features.shape, batch.waveforms.shape)
    """

    _kind = "TextToSpeechDataModule"

    @suggests_arguments
    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        stats: PathLike | None = None,
        pitch_stats: PathLike | None = None,
        energy_stats: PathLike | None = None,
        phones: PathLike | None = None,
        speakers: PathLike | None = None,
        normalize: bool | None = None,
        blank: Blank | Literal["auto"] = "auto",
        tokens: Tokens | Mapping[str, Any] = "auto",
        sample_rate: int = 22050,
        hop_length: int | None = None,
        spectrogram: Spectrogram | Group = None,
        waveforms: bool = True,
        window_frames: int | None = None,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        mixing: Mixing | Group = None,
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
    def feature_size(self) -> int:
        """The number of bins in a frame."""
        return self._assets.reader.feature_size

    @property
    def hop_length(self) -> int:
        """The number of samples in a frame."""
        return self._assets.reader.hop_length

    @property
    def phones(self) -> Mapping[str, int]:
        """The id of each phone or character."""
        return self._assets.symbols()["ids"]

    @property
    def vocab_size(self) -> int:
        """The number of token ids, with the blank."""
        return self._assets.symbols()["size"]

    @property
    def speakers(self) -> Mapping[str, int]:
        """The number that stands for each speaker in `batch.speaker_ids`."""
        return self._assets.speakers()

    @property
    def num_speakers(self) -> int:
        """The size that a table of speaker embeddings needs."""
        return count_classes(self.speakers)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text as a batch's `tokens` would hold them, with any blanks.

        Args:
            text: The text. If the model was trained on phones, give phones with spaces between them. A symbol that
                training lacked becomes `<unk>`, with a warning. If most of them would, that is an error.
        """
        speller = self._assets.speller()
        symbols = speller.symbols(text)
        warning = unknown_phones(symbols, speller.ids, f"The text {text[:60]!r}")
        if warning:
            log.warning("%s", warning)
        try:
            return speller.encode(symbols)
        except RowError as error:
            raise RowError(f"Cannot encode {text[:60]!r}: {error}") from error

    def denormalize(self, features: torch.Tensor) -> torch.Tensor:
        """Undoes the normalisation, so that features are on the scale that a vocoder expects.

        Args:
            features: A tensor whose last axis has `feature_size` bins, such as the model's output.
        """
        statistics = self._assets.statistics()
        if statistics["feats"] is None:
            if statistics["is_normalised"]:
                raise SettingsError("The statistics of this normalised metadata are unknown. Name them in data.stats.")
            return features
        scaler = Scaler(statistics["feats"])
        return features * features.new_tensor(scaler.scale) + features.new_tensor(scaler.mean)

    @property
    def _assets(self) -> SynthesisAssets:
        return SynthesisAssets(self._engine)


def _make_engine(settings: Settings) -> Engine:
    for name in FILES:
        settings.check(name, PathLike | None)
    settings.check("normalize", bool | None)
    settings.check("blank", Blank | Literal["auto"])
    for name, hint in (("sample_rate", int), ("hop_length", int | None), ("window_frames", int | None)):
        if (value := settings.check(name, hint)) is not None and value < 1:
            raise SettingsError(f"data.{name} is {value}. Set it to 1 or more.")
    reader = SynthesisReader(settings)
    reader.run.filter.require_unset("it is for recognition", "ctc_subsampling")
    task = TextToSpeech(reader.tokens, waveforms=reader.waveforms, window_frames=settings["window_frames"])
    return Engine(settings, reader, task, asset_sources=FILES)
