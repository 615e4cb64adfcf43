"""The DataModule for speech synthesis."""

from collections.abc import Mapping
from typing import Any

import torch

from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.tasks.text_to_speech.assets import SynthesisAssets
from speech_datamodule.tasks.text_to_speech.config import TextToSpeechConfig
from speech_datamodule.tasks.text_to_speech.utterances import Scaler
from speech_datamodule.text.phones import unknown_phones
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.reporting import log


class TextToSpeechDataModule(BaseDataModule):
    """Serves `TextToSpeechBatch`, for speech synthesis. See docs/text-to-speech.md.

    It reads PaddleSpeech's metadata, raw or normalised. From any other manifest, it computes spectrograms.

    Members: `feature_size`, `hop_length`, `vocab_size`, `phones`, `num_speakers`, `speakers`, `encode`, `denormalize`.

    Example:
        data = TextToSpeechDataModule(root="corpus", train="train_de", sample_rate=16000)
        batch = next(iter(data.train_dataloader()))
        print(batch.tokens.shape, batch.features.shape, batch.waveforms.shape)
    """

    @takes(TextToSpeechConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(TextToSpeechConfig(**named))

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
        statistics = self._assets.statistics(self._pipeline.first_split())
        if statistics["feats"] is None:
            if statistics["is_normalised"]:
                raise SettingsError("The statistics of this normalised metadata are unknown. Name them in data.stats.")
            return features
        scaler = Scaler(statistics["feats"])
        return features * features.new_tensor(scaler.scale) + features.new_tensor(scaler.mean)

    @property
    def _assets(self) -> SynthesisAssets:
        return SynthesisAssets(self._pipeline.reader)
