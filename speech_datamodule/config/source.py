"""The options that describe a split: where its rows are, how they are read, and which of them are wanted."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, cast

import pyarrow as pa

from speech_datamodule.config.components import function_from
from speech_datamodule.config.options import Options, OptionsOfPath, PathLike, refuse_unknown
from speech_datamodule.config.segments import GivenSegments, Segments
from speech_datamodule.util.errors import SettingsError

Format = Literal[
    "auto",
    "arrow",
    "audio",
    "audiofolder",
    "columns",
    "common_voice",
    "coqui",
    "covost",
    "fairseq",
    "fleurs",
    "kaldi",
    "lhotse",
    "librispeech",
    "list",
    "ljspeech",
    "mls",
    "mustc",
    "nemo",
    "paddlespeech",
    "parquet",
    "predictions",
    "speechbrain",
    "voxpopuli",
    "wav2vec",
    "webdataset",
    "wenet",
]
_COLUMNS = (
    "id",
    "audio",
    "start",
    "duration",
    "end",
    "channel",
    "n_frames",
    "text",
    "source_text",
    "speaker",
    "label",
    "source_language",
    "target_language",
)
# A name in a list of columns is taken for a mistake if it is this much like a standard one, or like one of these.
_MISTYPED, _OTHER_COLUMNS = 0.8, ("language", "speaker_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest(Options):
    """Sets how manifests are read, where the file itself leaves doubt.

    It applies to every source that has no `manifest` of its own. docs/formats.md describes each format.

    Args:
        format: One of the formats in docs/formats.md. `auto` detects each manifest's format from its content. It can
            also be your own function, which takes the path and returns one dict for each row, under the standard column
            names. That function is run at every start. In a config, name it with `_target_`.
        columns: Maps standard column names to your own, as in `{"audio": "file"}`, or
            `+data.manifest.columns.audio=file` on the command line. The standard names are `id`, `audio`, `start`,
            `duration`, `end`, `channel`, `n_frames`, `text`, `source_text`, `speaker`, `label`, `source_language` and
            `target_language`. A name with dots, such as `target.text` or `audios.0`, reaches into nested JSON. A column
            that no manifest has is an error.
            A list names the columns of a file with no header in order, as in `[audio,speaker,language,text]`, with `_`
            for one that is not wanted.
        ignore: Fields that say nothing about a row's audio or text, whatever their names suggest, as in
            `["start_time", "end_time"]` for clips that are already cut. They can still be asked for by name.
        quoting: What quotes mean in a TSV or CSV. With `none` they are text, and with `spreadsheet` they enclose cells.
            `auto` means `none` for a TSV, and `spreadsheet` for another separator or a quoted header. It refuses a TSV
            that could be either and a quotation that would join rows. A published corpus's table, or a list with bars
            and no header, is read with its maker's quoting.
        kaldi_source: Whether a Kaldi folder's rows come from `feats.scp` (`feats`) or `wav.scp` (`wav`). `auto` prefers
            `feats.scp` with `data/features=fbank`. It prefers `wav.scp` with other features, and for `data=audio` and
            `data=task`.
        lhotse_source: Whether a Lhotse cut's `recording` or its stored `features` are read. `auto` reads the recordings
            if the first cut has one, and warns if that leaves stored features unused.

    Example:
        manifest = Manifest(columns={"text": "speaker"})  # reads the column `speaker` as the text
        data = SpeechToTextDataModule(root="corpus", train="train_en", manifest=manifest)
    """

    key = "data.manifest"
    # Whether a row with no audio is good. That is for the DataModule to say, so it is not an option.
    audio_is_optional: ClassVar[bool] = False

    format: Format | Callable[[Path], Iterable[Mapping[str, Any]]] = "auto"
    columns: Mapping[str, str] | Sequence[str] | None = dataclasses.field(default_factory=dict)
    ignore: Sequence[str] = ()
    quoting: Literal["auto", "none", "spreadsheet"] = "auto"
    kaldi_source: Literal["auto", "feats", "wav"] = "auto"
    lhotse_source: Literal["auto", "features", "recording"] = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", function_from(self.format, f"{self.key}.format"))
        super().__post_init__()

    def check(self) -> None:
        # The config's default is null, since Hydra cannot replace a mapping with a list.
        object.__setattr__(self, "columns", self.columns or {})
        refuse_unknown(f"{self.key}.columns", self.mapping, _COLUMNS)
        names = [name.strip().lower() for name in self.positions if name != "_"]
        is_whole = {"audio", "id"} & set(names) and len(set(names)) == len(names) and all(names)
        self.require("columns", not self.positions or bool(is_whole), "different names, one of which is audio or id")
        for name in names:
            meant = difflib.get_close_matches(name, [*_COLUMNS, *_OTHER_COLUMNS], n=1, cutoff=_MISTYPED)
            if meant and meant[0] not in names:
                raise SettingsError(
                    f"{self.key}.columns has {name!r}. Did you mean {meant[0]!r}? If not, choose a name less like it."
                )

    @property
    def mapping(self) -> dict[str, str]:
        """`columns` if it maps names, and otherwise empty."""
        return dict(self.columns) if isinstance(self.columns, Mapping) else {}

    @property
    def positions(self) -> tuple[str, ...]:
        """`columns` if it is a list, and otherwise empty."""
        return self.columns if isinstance(self.columns, tuple) else ()

    def with_optional_audio(self) -> "Manifest":
        return _WithOptionalAudio(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)})


class _WithOptionalAudio(Manifest):
    audio_is_optional = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Join(OptionsOfPath):
    """Names a table whose columns a `Source` adds to its rows, by id. Its path alone will do for the defaults.

    Args:
        path: A folder or a file that `PredictionWriter` wrote; Parquet, TSV, CSV or JSON lines with a column `id`; a
            Kaldi table; or a `pyarrow.Table`. A relative path is tried under the root, and then in the launch folder.
        columns: The columns to add, as a list, or as a mapping from new names to its own, as in
            `{"text": "prediction"}`. The key `id` names its column of ids. None adds them all.
        replace: Whether a column may take the place of one that the source has already.
        on_missing: What happens to a selected row whose id it lacks. With `raise` it is a bad row, and with `drop` it
            is left out.
        check_audio: A line of `PredictionWriter` names its audio. While this is true, a table that was made from
            files of other names is refused, since another corpus may have the same ids.

    Example:
        labels = Join(path="labels.jsonl", columns={"text": "prediction"}, on_missing="drop")
        unlabelled = Source("recordings", join=labels)
    """

    key = "Source.join"

    path: PathLike | int | pa.Table
    columns: Mapping[str, str] | Sequence[str] | None = None
    replace: bool = False
    on_missing: Literal["raise", "drop"] = "raise"
    check_audio: bool = True

    def check(self) -> None:
        if isinstance(self.path, int):
            object.__setattr__(self, "path", str(self.path))
        self.require("path", isinstance(self.path, pa.Table) or bool(self.path), "a file or a folder")

    @property
    def names(self) -> dict[str, str]:
        """`columns` as a mapping from new names to the table's own."""
        if isinstance(self.columns, Mapping):
            return dict(self.columns)
        return {name: name for name in self.columns or ()}


OneJoin: TypeAlias = Mapping[str, Any] | Join | pa.Table | PathLike | int


@dataclasses.dataclass(frozen=True)
class Source(Options):
    """Selects some or all of the rows of a manifest or a folder. It is accepted wherever the name of a split is.

    A row that a source leaves out never reaches the tokenizer, the statistics or the label maps. The selection is
    cached. In a config, a source is a mapping with the same keys. It works for every DataModule but `TextDataModule`,
    whose files have no columns. See docs/sources.md.

    Args:
        path: The name of a split, a manifest or a corpus's folder; an audio file, or a list, a pattern or a folder of
            audio files; a `pyarrow.Table`; or a list of manifests, which then form one set with one loader.
        name: What the logs, `mixing.weights`, `split_transforms` and `split_names` call this source. None means the
            path, and a second source with that path in the same list is `path#2`.
        join: A table whose columns are added to the rows by id, such as a model's outputs: its path, a `Join` or a
            mapping of its options, or a list of these. None adds nothing.
        segments: The rows' timed segments: a file, a folder or a pattern, a suffix such as `.srt` for the file beside
            each recording, `rows`, a list of these, or a `Segments` or a mapping of its options. For speech to text,
            each segment is then a row. None uses the manifest's own. See docs/long-recordings.md.
        where: A condition that a row must meet, written as in Python. It can name the manifest's own columns, joined
            ones, the standard ones and `seconds`. It is parsed, and never run as code. None keeps every row.
        part: A range within 0 to 1, such as `(0, 0.9)`. A row is kept if the hash of its `by` value is at least the
            first number and less than the second. The hash does not depend on the seed, the order of the rows or the
            other rows. None keeps every row.
        by: The column that `part` hashes. Rows that share a value stay together. None means the id.
        constants: Columns that have the same value in every row, such as `{"language": "fr", "task": "translate"}`.
            They replace the manifest's own, after `where` and `part` have been applied. `language` sets the target
            language, and the source language too in rows where the two were the same. `channel` picks one channel of
            every row.
        root: Replaces `data.root` for this source. None uses the DataModule's.
        manifest: Replaces `data.manifest` for this source: a `Manifest`, or a mapping of its options. None uses the
            DataModule's.

    Example:
        train = Source("train_en", where="seconds < 2", part=(0, 0.8), by="speaker")
        val = Source("train_en", name="held_out", part=(0.8, 1), by="speaker")
        data = SpeechToTextDataModule(root="corpus", train=train, val=val)
    """

    key = "Source"

    # A split named 2024 reaches us from a command line as a number.
    path: PathLike | int | Sequence[PathLike] | pa.Table
    _: dataclasses.KW_ONLY
    name: str | int | None = None
    join: Sequence[OneJoin] | OneJoin | None = None
    segments: GivenSegments = None
    where: str | None = None
    part: Sequence[float] | None = None
    by: str | None = None
    constants: Mapping[str, str | bool | int | float] = dataclasses.field(default_factory=dict)
    root: PathLike | int | None = None
    manifest: Manifest | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.require("part", not isinstance(self.part, int | float), f"a range, as in [0, {self.part}]")
        super().__post_init__()

    def check(self) -> None:
        for name in ("path", "name", "root"):
            if isinstance(value := getattr(self, name), int):
                object.__setattr__(self, name, str(value))
        if self.manifest is not None:
            object.__setattr__(self, "manifest", Manifest.of(self.manifest))
        if self.join is not None:
            joins = self.join if isinstance(self.join, tuple) else [self.join]
            object.__setattr__(self, "join", tuple(map(Join.of, joins)) or None)
        if self.segments is not None:
            object.__setattr__(self, "segments", Segments.of(self.segments))
        self.require("path", isinstance(self.path, pa.Table) or bool(self.path), "a manifest, a folder or audio files")
        is_range = self.part is None or (len(self.part) == 2 and 0 <= self.part[0] < self.part[1] <= 1)
        self.require("part", is_range, "two increasing numbers from 0 to 1, as in [0, 0.1]")
        if self.by is not None and self.part is None:
            raise SettingsError(f"Source.by is {self.by!r}, but there is no part. Add one, as in part=[0, 0.9].")

    @classmethod
    def of(cls, given: Any) -> "Source":
        """Returns a Source unchanged, or makes one from a mapping of its options or from a path alone."""
        if not isinstance(given, Mapping):
            return given if isinstance(given, cls) else cls(given)
        options = {name: value for name, value in given.items() if name != "_target_" and value is not None}
        refuse_unknown(cls.key, options, [field.name for field in dataclasses.fields(cls)])
        if "path" not in options:
            raise SettingsError(
                f"A source has the keys {list(options)}, but no path. Give all of its keys together, as in "
                "'data.train=[{path: train.tsv, where: \"up_votes >= 2\"}]'."
            )
        return cls(**options)

    @property
    def joins(self) -> Sequence[Join]:
        return cast(Sequence[Join], self.join or ())

    @property
    def segment_options(self) -> Segments | None:
        return cast(Segments | None, self.segments)

    @property
    def is_only_a_name(self) -> bool:
        return isinstance(self.path, str) and self == Source(self.path)


# The order matters to LightningCLI, which takes the first type that fits. Any text fits a path.
OneSource: TypeAlias = Mapping[str, Any] | Source | pa.Table | PathLike
Splits: TypeAlias = Sequence[OneSource] | OneSource | None
Names: TypeAlias = Sequence[PathLike] | PathLike | None
