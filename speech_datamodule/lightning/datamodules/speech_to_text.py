"""The DataModule for speech recognition and translation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Manifest, Splits
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.features.components import extractor_from
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.pipeline.tokenizing import TokenizerArgument
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.storage.remote import Remote
from speech_datamodule.tasks.speech_to_text.fairseq import arguments_from_folder
from speech_datamodule.tasks.speech_to_text.task import SpeechToText
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.targets import TagPlace, TargetKind
from speech_datamodule.util.errors import SettingsError


@describes_shared_arguments
class SpeechToTextDataModule(FrontEndDataModule):
    """Serves `SpeechToTextBatch`, for speech recognition and translation. See docs/speech-to-text.md.

    Members: `feature_size`, `vocab_size`, `tokenizer`, `speakers`, `coverage`, `inputs_from`, `from_fairseq`.

    Args:
        tokenizer: A `TokenizerOptions` or a mapping of its options, the path of a SentencePiece model, or a tokenizer
            object. None trains SentencePiece on the training text, once.
        targets: `seq2seq` targets end with the end token, and come with `prev_output_tokens`. `ctc` targets have
            neither, and no language tag. The `train` command chooses `ctc`.
        language_tag: Where a target names its language. `prepend` puts `<lang:xx>` first. `append` puts `<s>` first,
            and the tag after `</s>`. Both refuse a language that has no tag. `auto` prepends if the vocabulary has
            tags. It refuses such a language in training, and gives it `<unk>` in evaluation. `none` adds no tag.
        prompt: A template over columns, such as `"<|{target_language}|>"`, whose tokens start each target. See
            docs/pretrained-models.md.
        speakers: True numbers the training speakers in sorted order; any other speaker gets -100, with a warning.
            False numbers none. A path is a file with one name on each line.
        n_frames_per_step: Joins this many frames into one step of input, and drops the frames that are left over.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", val="dev", tokenizer={"vocab_size": 30})
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.texts[0])
    """

    _kind = "SpeechToTextDataModule"

    @suggests_arguments
    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        tokenizer: TokenizerArgument = None,
        targets: TargetKind = "seq2seq",
        language_tag: TagPlace = "auto",
        prompt: str | None = None,
        speakers: bool | PathLike = True,
        n_frames_per_step: int = 1,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        windows: Windows | Group = None,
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
        paths = SpeechToTextDataModule(root=root, **access)._engine.reader.paths
        find = functools.partial(paths.file_in, "")
        return cls(**arguments_from_folder(root, paths.under_root(config_yaml), find, overrides))

    @property
    def tokenizer(self) -> TokenizerLike:
        """The tokenizer of the targets. It is trained or loaded when it is first needed."""
        return self._task.tokenizer(self._engine)

    @property
    def vocab_size(self) -> int:
        """The number of token ids, with the special tokens and the CTC blank."""
        return self.tokenizer.vocab_size

    @property
    def speakers(self) -> Mapping[str, int]:
        """The number that stands for each speaker in `batch.speaker_ids`."""
        return self._task.speakers(self._engine)

    def coverage(self) -> dict[str, Coverage]:
        """Measures how well the tokenizer covers each split and language, on at most 100,000 rows of each."""
        return self._task.tokenizer_coverage(self._engine.first_split())

    @property
    def _task(self) -> SpeechToText:
        assert isinstance(self._engine.task, SpeechToText)
        return self._engine.task


def _make_engine(settings: Settings) -> Engine:
    reader = SpeechReader(settings, settings.convert("features", extractor_from), needs_text=True)
    front_end = FrontEnd(settings, reader)
    return Engine(settings, reader, SpeechToText(settings), front_end, asset_sources=("tokenizer", "speakers"))
