"""Turns a row of a recognition or translation manifest into a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from speech_datamodule.config.options import checked
from speech_datamodule.pipeline.row import Row
from speech_datamodule.tasks.chat.conversations import AUDIO_TAG, Conversation, main_clips, with_system
from speech_datamodule.text.chat_encoder import Turn
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.util.errors import RowError, SettingsError

_KEY = "data.instructions"
# Both are true of recognition and of translation.
_PLAIN = Prompt("Write down the speech.")
_WITH_LANGUAGE = Prompt("Write down the speech in the language {target_language}.")
_QUESTION_COLUMNS = ("instruction", "question", "prompt", "context")

GivenInstructions = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None


class Instructions:
    """Templates over a row's columns. They may differ by the row's `task`."""

    def __init__(self, given: GivenInstructions) -> None:
        self._by_task: dict[str, list[Prompt]] = {}
        self._for_all: list[Prompt] = []
        if isinstance(given, Mapping):
            self._by_task = {str(task): _prompts(texts) for task, texts in given.items()}
        elif given is not None:
            self._for_all = _prompts(given)

    @property
    def columns(self) -> list[str]:
        prompts = [*self._for_all, *(prompt for some in self._by_task.values() for prompt in some)]
        columns = {column for prompt in prompts for column in prompt.columns}
        if self._by_task:
            columns.add("task")
        return sorted(columns)

    def choices(self, row: Row) -> list[Prompt]:
        if self._for_all:
            return self._for_all
        if self._by_task:
            task = str(row.get("task"))
            if task not in self._by_task:
                raise RowError(
                    f"its `task` is {task}, and {_KEY} has only {', '.join(self._by_task)}. Give its source one of "
                    f'those, as in constants={{"task": "{min(self._by_task)}"}}.'
                )
            return self._by_task[task]
        if "audio" not in row:
            raise RowError("it has no `messages`, no `conversations` and no `audio`. Give it one of those.")
        for column in _QUESTION_COLUMNS:
            if column in row:
                raise RowError(
                    f"its `{column}` may be what the user says. To use it, set \"{_KEY}='{{{column}}}'\". Otherwise "
                    f"set {_KEY} to a text of your own."
                )
        if "target_language" in row:
            return [_WITH_LANGUAGE]
        if "text" in row and row.get("source_text", row["text"]) != row["text"]:
            raise RowError(f"it is a translation, into no stated language. Give it a `target_language`, or set {_KEY}.")
        return [_PLAIN]


def instructed(row: Row, instruction: Prompt, answer: str | None) -> Conversation:
    """The audio comes first, unless the template has a tag for it. A cell's text is never a tag."""
    parts: list[str | None] = [""]
    values = [*(_value(row, column) for column in instruction.columns), ""]
    for literal, value in zip(instruction.literals, values, strict=True):
        before, tag, after = literal.partition(AUDIO_TAG)
        parts[-1] = f"{parts[-1]}{before}"
        if tag:
            parts += [None, after]
        parts[-1] = f"{parts[-1]}{value}"
    clips = main_clips(row)
    if None in parts and not clips:
        raise RowError(f"its instruction has {AUDIO_TAG}, but it names no audio. Fill in its `audio`.")
    if clips and None not in parts:
        parts.insert(0, None)
    if clips:
        place = parts.index(None)
        parts[place : place + 1] = [None] * len(clips)
    if not clips and not instruction.columns:
        raise RowError("it names no audio, and its instruction uses no column. Fill in its `audio`.")
    turns = [Turn("user", [part for part in parts if part != ""])]
    if answer is not None:
        turns.append(Turn("assistant", [answer]))
    return Conversation(with_system(row, turns), clips)


def _value(row: Row, column: str) -> str:
    if column not in row:
        raise RowError(f"{_KEY} uses {{{column}}}, which it lacks. Fill that in, or give its source such a constant.")
    return str(row[column])


def _prompts(given: Any) -> list[Prompt]:
    texts = checked(_KEY, [given] if isinstance(given, str) else given, Sequence[str])
    if not texts or any(text.count(AUDIO_TAG) > 1 for text in texts):
        raise SettingsError(f"{_KEY} has {given!r}. Give one or more texts, each with at most one {AUDIO_TAG}.")
    return [Prompt(text, _KEY) for text in texts]
