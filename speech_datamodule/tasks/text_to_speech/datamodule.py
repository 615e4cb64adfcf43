"""The DataModule for speech synthesis."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.engine.engine import Engine
from speech_datamodule.errors import RowError, SettingsError
from speech_datamodule.features.spectrogram import Spectrogram
from speech_datamodule.lightning.datamodule import BaseDataModule
from speech_datamodule.lightning.settings import suggests_arguments
from speech_datamodule.options import PathLike
from speech_datamodule.reporting import log
from speech_datamodule.run_settings import BadRows, Loader, OnChange, OnError
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.sampling.filtering import Filter
from speech_datamodule.sampling.mixing import Mixing
from speech_datamodule.settings import Group, Settings
from speech_datamodule.source import Manifest, Splits
from speech_datamodule.storage.remote import Remote
from speech_datamodule.tasks.text_to_speech.assets import FILES, SynthesisAssets
from speech_datamodule.tasks.text_to_speech.reader import SynthesisReader
from speech_datamodule.tasks.text_to_speech.records import Tokens
from speech_datamodule.tasks.text_to_speech.task import TextToSpeech
from speech_datamodule.tasks.text_to_speech.utterances import Scaler
from speech_datamodule.text.phones import Blank, unknown_phones


class TextToSpeechDataModule(BaseDataModule):
    """Serves `TextToSpeechBatch`. docs/text-to-speech.md describes each argument, under the config key of its name."""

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
        handle_signals: bool = True,
        loader: Loader | Group = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._configure(_make_engine, locals())

    @property
    def feature_size(self) -> int:
        return self._assets.reader.feature_size

    @property
    def hop_length(self) -> int:
        return self._assets.reader.hop_length

    @property
    def phones(self) -> Mapping[str, int]:
        return self._assets.symbols()["ids"]

    @property
    def vocab_size(self) -> int:
        return self._assets.symbols()["size"]

    @property
    def speakers(self) -> Mapping[str, int]:
        return self._assets.speakers()

    @property
    def num_speakers(self) -> int:
        return count_classes(self.speakers)

    def encode(self, text: str) -> list[int]:
        """The ids of a text as a batch's `tokens` would hold them, with any blanks.

        If the model was trained on phones, give phones with spaces between them. A symbol that training lacked
        becomes <unk>, with a warning.
        """
        speller = self._assets.speller()
        symbols = speller.symbols(text)
        if unknown := unknown_phones(symbols, speller.ids):
            log.warning("The text %r has %s.", text[:60], unknown)
        try:
            return speller.encode(symbols)
        except RowError as error:
            raise RowError(f"Cannot encode {text[:60]!r}: {error}") from error

    def denormalize(self, features: torch.Tensor) -> torch.Tensor:
        """(..., feature_size) back on the scale that a vocoder expects."""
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
