"""The settings that every DataModule has, and those of every DataModule that reads speech."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from speech_datamodule.config.loading import BadRows, Loader
from speech_datamodule.config.options import PathLike, absolute, local_path
from speech_datamodule.config.settings import Config, Group, Mark, Plain, Setting, as_given, fixed, setting
from speech_datamodule.config.source import Manifest, Source, Splits
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.sources import sources_of
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.plan.batching import Batching, leaves_default
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.plan.partners import Partner, partners_of
from speech_datamodule.storage.remote import Remote, remote_of
from speech_datamodule.util.cache import Cache

OnError = Literal["raise", "skip"]
OnChange = Literal["raise", "new_epoch", "continue"]
OnLeak = Literal["raise", "drop", "keep"]
Partners = Mapping[str, Partner | Group] | None

ROLES = ("train", "val", "test", "predict")
SPLIT = Mark.FREE | Mark.BY_NODE | Mark.HIDDEN
WINDOWS = setting(
    "How long recordings are cut into windows: a `Windows`, or a mapping of its options.",
    default=None,
    convert=Windows.of,
    marks=Mark.FREE,
)
PARTNERS = setting(
    "Other rows for each draw, by name: a `Partner` or a mapping of its options for each, as in "
    '`{"prompt": {"same": "speaker"}}`. None is no partners.',
    default=None,
    convert=partners_of,
)


def saved_sources(sources: Sequence[Source]) -> list[Any]:
    return [source.path if source.is_only_a_name else source for source in sources]


def split_setting(description: str, marks: Mark = Mark.NONE) -> Any:
    return setting(description, default=None, convert=as_given, saved_as=saved_sources, marks=SPLIT | marks)


def _batching(given: Any) -> Batching:
    return Batching.of(given).capped_by_seconds()


class RunConfig(Config):
    """It also has the `cache`, and the `paths` that know the credentials which were taken out of the settings."""

    # The cap that has a value unless the user sets another.
    default_cap: ClassVar[str] = "max_seconds"

    root: Setting[PathLike | None, Path | str | None] = setting(
        "The corpus's folder or URL. Relative manifest paths start here. Paths inside a manifest are tried here, and "
        "beside the manifest. One that is a different file in each place is an error. None is the folder in which the "
        "job was launched.",
        default=None,
        convert=as_given,
        marks=SPLIT | Mark.SOURCE | Mark.PLACE,
    )
    train: Setting[Splits, list[Source]] = split_setting(
        "The training data: a split's name (`dev` finds `dev.tsv`), a manifest, a corpus's folder, plain audio or a "
        "`Source`. Give several as a list, or as one string with commas. See docs/sources.md.",
        Mark.SOURCE,
    )
    val: Setting[Splits, list[Source]] = split_setting(
        "The validation data, given like `train`. Each set gets a loader of its own, and `Source([a, b])` makes one "
        "set of several manifests."
    )
    test: Setting[Splits, list[Source]] = split_setting(
        "The test data, given like `train`. Each set gets a loader of its own."
    )
    predict: Setting[Splits, list[Source]] = split_setting(
        "The data to predict on, given like `train`. It needs no text or labels. See docs/evaluation.md."
    )
    batching: Setting[Batching | Group, Batching] = setting(
        "The size, order and shape of batches: a `Batching`, or a mapping of its options.",
        default=None,
        convert=_batching,
    )
    filter: Setting[Filter | Group, Filter] = setting(
        "Which rows to leave out: a `Filter`, or a mapping of its options.", default=None, convert=Filter.of
    )
    mixing: Setting[Mixing | Group, Mixing] = setting(
        "How often each language or corpus is drawn: a `Mixing`, or a mapping of its options.",
        default=None,
        convert=Mixing.of,
    )
    seed: Plain[int] = setting("The seed of every random choice. It must be the same on all ranks.", default=0)
    seed_model: Plain[bool] = setting(
        "Also seeds the model's random numbers, such as dropout's, at each step, from `seed`. A Trainer resumes them "
        "exactly without this, but a plain loop needs it. The `train` command turns it on.",
        default=False,
        marks=Mark.FREE,
    )
    extras: Plain[Sequence[str]] = setting(
        "Manifest columns to pass on in `batch.extras`.", default=(), marks=Mark.FREE
    )
    on_error: Plain[OnError] = setting(
        "What happens at a row that cannot be read. `raise` stops the run. `skip` logs the row and goes on.",
        default="raise",
        marks=Mark.FREE,
    )
    bad_rows: Setting[BadRows | Group, BadRows] = setting(
        "How many rows may be skipped, and how often a read is retried: a `BadRows`, or a mapping of its options.",
        default=None,
        convert=BadRows.of,
        marks=Mark.FREE,
    )
    on_change: Plain[OnChange] = setting(
        "What a resume does if the data or the settings have changed. `raise` stops and names the change. `continue` "
        "finishes the epoch under the new settings. `new_epoch` starts the next epoch. See docs/long-runs.md.",
        default="raise",
        marks=Mark.UNSAVED,
    )
    handle_signals: Plain[bool] = setting(
        "During `fit`, SIGTERM and SLURM's requeue signal wait for the end of a step and then save a checkpoint. See "
        "docs/guarantees.md.",
        default=True,
        marks=Mark.UNSAVED,
    )
    loader: Setting[Loader | Group, Loader] = setting(
        "Workers, prefetching and pinning: a `Loader`, or a mapping of its options. It is the only setting that may "
        "be assigned after the DataModule is made.",
        default=None,
        convert=Loader.of,
        marks=Mark.UNSAVED | Mark.BY_NODE | Mark.ASSIGNABLE,
    )
    cache_dir: Plain[PathLike | None] = setting(
        "Where tables, tokenizers, statistics and seek indexes are kept. Nothing is written beside a corpus. It is "
        "safe to delete, even during a run. None is `speech_datamodule` in `$XDG_CACHE_HOME`, or on Linux usually "
        "`~/.cache/speech_datamodule`.",
        default=None,
        convert=as_given,
        marks=Mark.UNSAVED | Mark.PLACE | Mark.BY_NODE | Mark.HIDDEN,
    )

    partners: Setting[Partners, Mapping[str, Partner]] = fixed(default={})

    def resolve(self) -> None:
        folder = None
        if self.cache_dir is not None:
            folder = absolute(local_path("data.cache_dir", self.cache_dir))
        self.cache = Cache(folder)
        self.paths = Paths(self.given["root"], self.cache, remote_of(self.given), self.bad_rows.retries)
        self.hold("root", self.paths.given_root)
        for role in ROLES:
            self.hold(role, sources_of(role, self.given[role], self.paths))
        # Whether the user left the cap on a batch's cost at its default.
        self.has_default_cap = leaves_default(self.given["batching"], "max_seconds")


class SpeechConfig(RunConfig):
    manifest: Setting[Manifest | Group, Manifest] = setting(
        "How manifests are read: a `Manifest`, or a mapping of its options.",
        default=None,
        convert=Manifest.of,
        marks=Mark.FREE | Mark.SOURCE,
    )
    n_frames_unit: Plain[FramesUnit] = setting(
        "What a TSV's `n_frames` column counts: `frames`, or `samples` at the features' sample rate. `auto` finds out "
        "from a few files' headers, once.",
        default="auto",
        marks=Mark.FREE | Mark.SOURCE,
    )
    audio_root: Setting[PathLike | None, str | None] = setting(
        "A folder or URL in which relative audio paths are tried first.",
        default=None,
        marks=Mark.FREE | Mark.SOURCE | Mark.PLACE | Mark.BY_NODE,
    )
    allow_commands: Plain[bool] = setting(
        "Allows a manifest's `command |` entries, which are run through the shell, in the root. A checkpoint never "
        "turns this on.",
        default=False,
        marks=Mark.UNSAVED | Mark.PLACE,
    )
    remote: Plain[Remote | Group] = setting(
        "Credentials and other options for URLs: a `Remote`, or a mapping of its options.",
        default=None,
        convert=as_given,
        marks=Mark.UNSAVED | Mark.PLACE | Mark.BY_NODE | Mark.HIDDEN,
    )
    on_leak: Plain[OnLeak] = setting(
        "What happens if a row of `val` or `test` has the same audio and span as a training row. `raise` refuses the "
        "run. `drop` leaves those rows out of training, and `keep` trains on them. See docs/evaluation.md.",
        default="raise",
        marks=Mark.FREE,
    )
    windows: Setting[Windows | Group, Windows] = fixed(default=Windows(seconds=None))

    def resolve(self) -> None:
        super().resolve()
        if self.audio_root:
            self.hold("audio_root", self.paths.without_credentials(self.audio_root))
