"""What a user writes for a split: where its rows are, how they are read, and which of them are wanted."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import pyarrow as pa

from speech_datamodule.components import function_from
from speech_datamodule.errors import SettingsError
from speech_datamodule.options import Options, PathLike, refuse_unknown

Format = Literal[
    "auto",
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest(Options):
    """How manifests are read, where the file itself leaves doubt."""

    key = "data.manifest"

    format: Format | Callable[[Path], Iterable[Mapping[str, Any]]] = "auto"
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    quoting: Literal["auto", "none", "spreadsheet"] = "auto"
    kaldi_source: Literal["auto", "feats", "wav"] = "auto"
    lhotse_source: Literal["auto", "features", "recording"] = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", function_from(self.format, f"{self.key}.format"))
        super().__post_init__()

    def check(self) -> None:
        refuse_unknown(f"{self.key}.columns", self.columns, _COLUMNS)


@dataclasses.dataclass(frozen=True)
class Source(Options):
    """Some or all of the rows of a manifest or a folder. It can stand wherever the name of a split can.

        train = Source("cv/train.tsv", where="up_votes >= 2", part=(0, 0.95), by="speaker")
        val = Source("cv/train.tsv", name="held_out", part=(0.95, 1), by="speaker")

    Args:
        path: The name of a split; an audio file, or a list, a pattern or a folder of them; or an Arrow table.
        name: What the logs, the mixing weights and `split_names` call it. By default it is the path.
        where: A condition on the columns and on `seconds`, written as in Python. It is parsed, and never run.
        part: A range from 0 to 1. A row is kept if the hash of its `by` value falls in it.
        by: The column that `part` goes by. Rows that share a value stay together. By default it is the id.
        constants: Columns that have one value in every row, such as a language.
        root: Replaces `data.root` for this source.
        manifest: Replaces `data.manifest` for this source.
    """

    key = "Source"

    # A split named 2024 reaches us from a command line as a number.
    path: PathLike | int | Sequence[PathLike] | pa.Table
    _: dataclasses.KW_ONLY
    name: str | int | None = None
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
        self.require("path", isinstance(self.path, pa.Table) or bool(self.path), "a manifest, a folder or audio files")
        is_range = self.part is None or (len(self.part) == 2 and 0 <= self.part[0] < self.part[1] <= 1)
        self.require("part", is_range, "two rising numbers from 0 to 1, as in [0, 0.1]")
        if self.by is not None and self.part is None:
            raise SettingsError(f"Source.by is {self.by!r}, but there is no part. Add one, as in part=[0, 0.9].")

    @classmethod
    def of(cls, given: Any) -> "Source":
        """A Source as it is, or one made from a mapping of its options or from a path alone."""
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
    def is_only_a_name(self) -> bool:
        return isinstance(self.path, str) and self == Source(self.path)


# The order matters to LightningCLI, which takes the first type that fits. Any text fits a path.
OneSource: TypeAlias = Mapping[str, Any] | Source | pa.Table | PathLike
Splits: TypeAlias = Sequence[OneSource] | OneSource | None
Names: TypeAlias = Sequence[PathLike] | PathLike | None
