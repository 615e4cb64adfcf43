"""The DataModule for speech recognition and translation."""

import functools
from collections.abc import Mapping
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.pipeline.tokenizers import required
from speech_datamodule.tasks.speech_to_text.config import SpeechToTextConfig
from speech_datamodule.tasks.speech_to_text.fairseq import arguments_from_folder
from speech_datamodule.tasks.speech_to_text.task import speaker_numbers
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.util.errors import SettingsError


class SpeechToTextDataModule(FrontEndDataModule):
    """Serves `SpeechToTextBatch`, for speech recognition and translation. See docs/speech-to-text.md.

    Members: `feature_size`, `vocab_size`, `tokenizer`, `speakers`, `coverage`, `inputs_from`, `from_fairseq`.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", val="dev", tokenizer={"vocab_size": 30})
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.texts[0])
    """

    @takes(SpeechToTextConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(SpeechToTextConfig(**named))

    @classmethod
    def from_fairseq(
        cls, *, root: PathLike, config_yaml: PathLike = "config.yaml", **overrides: Any
    ) -> "SpeechToTextDataModule":
        """Makes a DataModule from a fairseq folder's own config. See docs/migrating.md.

        Args:
            root: The folder that fairseq's preparation wrote.
            config_yaml: The config's name in that folder.
            **overrides: Any other argument of the constructor, such as `train`. It replaces what the config says.
        """
        if root is None:
            raise SettingsError("data.root is not set. Name the fairseq folder there.")
        access = {name: overrides[name] for name in ("cache_dir", "remote", "bad_rows") if name in overrides}
        paths = SpeechToTextConfig(root=root, **access).paths
        find = functools.partial(paths.file_in, "")
        return cls(**arguments_from_folder(root, paths.under_root(config_yaml), find, overrides))

    @property
    def tokenizer(self) -> TokenizerLike:
        """The tokenizer of the targets. It is trained or loaded when it is first needed."""
        return self._pipeline.first_split().tokenizer

    @property
    def vocab_size(self) -> int:
        """The number of token ids, with the special tokens and the CTC blank."""
        return self.tokenizer.vocab_size

    @property
    def speakers(self) -> Mapping[str, int]:
        """The number that stands for each speaker in `batch.speaker_ids`."""
        return speaker_numbers(self._pipeline.first_split())

    def coverage(self) -> dict[str, Coverage]:
        """Measures how well the tokenizer covers each split and language, on at most 100,000 rows of each."""
        return required(self._pipeline.tokenizers).coverage()
