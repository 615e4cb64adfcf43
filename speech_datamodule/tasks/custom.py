"""The settings of `TaskDataModule`, which runs a user's own task, and its pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

from speech_datamodule.config.components import component
from speech_datamodule.config.settings import Group, Mark, Plain, Setting, setting
from speech_datamodule.corpus.config import PARTNERS, WINDOWS, Partners
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.pipeline.task import Task, counts_tokens
from speech_datamodule.pipeline.tokenizers import TranscriptTokenizer
from speech_datamodule.pipeline.tokenizing import TokenizerArgument, TokenizerSource, tokenizer_argument
from speech_datamodule.plan.partners import Partner
from speech_datamodule.util.errors import SettingsError


def _task_from(given: Any) -> Task:
    if isinstance(given, Mapping) and not given.get("_target_"):
        raise SettingsError("data.task._target_ is not set. Name your task's class there, as in my_tasks.Enhance.")
    task = component(given, "data.task", {}, keeps_nulls=True) if isinstance(given, Mapping) else given
    if isinstance(task, type) and issubclass(task, Task):
        raise SettingsError(f"data.task is the class {task.__name__}. Give an instance: {task.__name__}().")
    if not isinstance(task, Task):
        raise SettingsError(
            f"data.task is {task!r}. Give an instance of a subclass of speech_datamodule.Task, or in a config name "
            "the class in data.task._target_."
        )
    own = {*getattr(task, "__dict__", ()), *getattr(task, "__dataclass_fields__", ())}
    # `tokens` is a likely name for a field, and the method is called only for settings that need it.
    if taken := sorted(name for name in own if not name.startswith("_") and hasattr(Task, name) and name != "tokens"):
        raise SettingsError(f"{type(task).__name__}.{taken[0]} hides Task's member of that name. Rename it.")
    return task


class TaskConfig(FrontEndConfig, PipelineConfig):
    kind = "TaskDataModule"
    can_pack = True

    task: Setting[Task | Mapping[str, Any], Task] = setting(
        "An instance of your subclass of `Task`. In a config, name the class in `data.task._target_`, and set its "
        "fields beside that.",
        kw_only=False,
        convert=_task_from,
        marks=Mark.COMPONENT | Mark.REQUEST,
    )
    tokenizer: Setting[TokenizerArgument, TokenizerSource | None] = tokenizer_argument(
        "What `row.tokenizer` gives: a `TokenizerOptions` or a mapping of its options, the path of a SentencePiece "
        "model, or a tokenizer object. With `{}`, SentencePiece is trained on the `text` column. None is no "
        "tokenizer.",
        is_optional=True,
    )
    extras: Plain[Sequence[str]] = setting("Manifest columns to pass on in `row.extras`.", default=(), marks=Mark.FREE)
    windows: Setting[Windows | Group, Windows] = WINDOWS
    partners: Setting[Partners, Mapping[str, Partner]] = PARTNERS

    def resolve(self) -> None:
        super().resolve()
        name = type(self.task).__name__
        has_text = self.task.needs_text and self.windows.train
        self.windows.require("train", not has_text, f"null; {name} needs text, and a window has only row.segments")
        self.filter.require_unset(f"only {name} knows how many outputs a row needs", "ctc_subsampling")
        if not self._counts_tokens:
            reason = f"or give {name} a method tokens(row) that returns a row's number of tokens"
            self.filter.require_unset(reason, "max_tokens")
            self.batching.require_no_tokens(reason)
            self.mixing.require("unit", self.mixing.unit != "tokens", f"hours or rows, {reason}")
        if getattr(self.tokenizer, "sampling", None) is not None:
            raise SettingsError(
                f"data.tokenizer.sampling cannot apply, since {name} does the encoding. Set it to null."
            )

    def make_pipeline(self) -> Pipeline:
        needs_text = self.task.needs_text or self.tokenizer is not None
        reader = SpeechReader(
            self,
            self.features,
            needs_audio=True,
            needs_text=needs_text,
            audio_is_optional=True,
            segments_as_rows="none",
        )
        tokenizer = None
        if self.tokenizer is not None:
            tokenizer = TranscriptTokenizer(self.tokenizer, reader, is_for_rows=True)
        return Pipeline(self, reader, self.task, tokenizer)

    def costliest(self) -> dict[str, dict[str, Any]]:
        return {"batching": {"costliest_first": "joint"}} if self._counts_tokens else {}

    @property
    def _counts_tokens(self) -> bool:
        return counts_tokens(self.task) or type(self.task).plan_batches is not Task.plan_batches
