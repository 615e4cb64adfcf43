"""Reads one row's conversation, as Hugging Face, ms-swift, ShareGPT or NeMo writes it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from speech_datamodule.pipeline.row import Row
from speech_datamodule.table.table import Table
from speech_datamodule.text.chat_encoder import Turn
from speech_datamodule.util.errors import RowError

TURN_COLUMNS = ("messages", "conversations")
COLUMNS = (*TURN_COLUMNS, "audios", "system", "tools")
AUDIO_TAG = "<audio>"
# Stands for the row's `audio` column, which has the row's own span, and may be stored features.
MAIN_AUDIO = "the row's audio"

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
}
_LOCATION_KEYS = ("audio", "audio_url", "path", "url", "value")
# The fields of a message that templates read.
_TEMPLATE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")
_AUDIO_COLUMN = re.compile("audio|wav|speech|sound")


class Conversation(NamedTuple):
    """`clips` has what `row.clips` takes, or `MAIN_AUDIO`, for each clip in the turns."""

    turns: list[Turn]
    clips: list[Any]
    tools: Any = None

    @property
    def last_answer(self) -> str:
        if self.turns[-1].role != "assistant":
            return ""
        return "".join(filter(None, self.turns[-1].parts))

    @property
    def has_answer(self) -> bool:
        return any(turn.role == "assistant" and turn.is_learnt for turn in self.turns)

    @property
    def prompt(self) -> list[Turn]:
        return self.turns[:-1] if self.turns[-1].role == "assistant" else self.turns


class _Clip(NamedTuple):
    """An audio part. One with no `reference` takes the next of the row's listed clips."""

    reference: Any = None


def has_conversations(table: Table) -> bool:
    return any(map(table.own_column, TURN_COLUMNS))


def may_list_clips(table: Table) -> bool:
    """Whether an <audio> in this manifest is a tag, even in a row that lists no clip. Otherwise it is text."""
    return table.has_audio or any(_AUDIO_COLUMN.search(header) for header in table.headers() if header != "audio")


def read_conversation(row: Row, *, expects_tags: bool) -> Conversation:
    for column in ("images", "videos"):
        if row.get(column):
            raise RowError(f"it has {column}, and only text and audio can be served. Leave the row out.")
    turns = _turns(row)
    has_own_clips = any(isinstance(part, _Clip) and part.reference for turn in turns for part in turn.parts)
    listed = _listed_clips(row, has_own_clips)
    clips = []
    taken = 0
    for number, turn in enumerate(turns):
        parts: list[Any] = turn.parts
        if listed:
            parts = [piece for part in parts for piece in _split_at_tags(part)]
        elif expects_tags and not has_own_clips and isinstance(parts[0], _BareText):
            parts = _split_at_tags(parts[0])
        for part in parts:
            if not isinstance(part, _Clip):
                continue
            if turn.role == "assistant":
                raise RowError("an answer has audio, and only text can be learnt. Leave the row out.")
            if part.reference is None:
                clips += listed[taken : taken + 1]
                taken += 1
            else:
                clips.append(part.reference)
        turns[number] = turn._replace(parts=[None if isinstance(part, _Clip) else str(part) for part in parts])
    if taken != len(listed):
        raise RowError(
            f"it has {taken} {AUDIO_TAG} tag(s) or audio part(s) with no file, but lists {len(listed)} clip(s) in "
            f'`audios` or `audio`. Give each clip one tag. To keep {AUDIO_TAG} as text, put it in a "text" part.'
        )
    if not clips and "speech" in row and any("<speech>" in str(turn.parts) for turn in turns):
        raise RowError(
            f"its `speech` would not be heard. Set data.manifest.columns.audio=speech, and tag it as {AUDIO_TAG}."
        )
    return Conversation(with_system(row, turns), clips, _parsed(row.get("tools"), "tools") or None)


def with_system(row: Row, turns: list[Turn]) -> list[Turn]:
    system = row.get("system")
    if isinstance(system, str) and turns[0].role != "system":
        return [Turn("system", [system]), *turns]
    return turns


def main_clips(row: Row) -> list[Any]:
    main = row.get("audio")
    if not main:
        return []
    return main if isinstance(main, list) else [MAIN_AUDIO]


class _BareText(str):
    """A content that is text, and not a list of parts."""


def _turns(row: Row) -> list[Turn]:
    """Their parts are still texts and `_Clip`s."""
    given = {column: row.get(column) for column in TURN_COLUMNS}
    filled = [_parsed(cell, column) for column, cell in given.items() if cell]
    if len(filled) > 1:
        raise RowError("it has both `messages` and `conversations`. Remove one of them.")
    if not (filled and isinstance(filled[0], list) and filled[0]):
        raise RowError("it has no list of messages. Fill in its `messages` or `conversations`.")
    turns: list[Turn] = []
    for number, message in enumerate(filled[0], start=1):
        if not isinstance(message, Mapping):
            raise RowError(f'message {number} is {str(message)[:40]!r}. Write it as {{"role": ..., "content": ...}}.')
        # Parquet gives each message the keys of all the others.
        message = _stated(message)
        turn = _turn(message, number)
        # NeMo has a turn for each part.
        if "type" in message and "value" in message and turns and turns[-1].role == turn.role:
            if isinstance(turns[-1].parts[-1], str) and isinstance(turn.parts[0], str):
                turns[-1].parts.append(" ")
            turns[-1].parts.extend(turn.parts)
        else:
            turns.append(turn)
    return turns


def _turn(message: Mapping[str, Any], number: int) -> Turn:
    name = message.get("role", message.get("from"))
    role = _ROLES.get(str(name).lower())
    if role is None:
        raise RowError(f"message {number} has the unknown role {name!r}. Use one of: {', '.join(_ROLES)}.")
    if named := [key for key in message if key in ("audio", "audio_url", "audios", "wav")]:
        raise RowError(f'message {number} has a field `{named[0]}`. Move it into its content, as an "audio" part.')
    if message.get("message_type", "text") != "text":
        raise RowError(f'message {number} has a `message_type` that is not text. Write its content as an "audio" part.')
    fields = {key: message[key] for key in _TEMPLATE_KEYS if message.get(key)}
    content = message.get("content", message.get("value", "" if "tool_calls" in fields else None))
    parts: list[Any]
    if "type" in message and "value" in message:
        parts = [_part(message, number)]
    elif isinstance(content, str):
        parts = [_BareText(content)]
    elif isinstance(content, list) and content:
        parts = [_part(part, number) for part in content]
    else:
        raise RowError(f"the content of message {number} is {str(content)[:40]}. Give text, or a list of parts.")
    # These are ms-swift's and OpenAI's ways to keep an answer out of the loss.
    weight = message.get("loss", message.get("weight", 1))
    if weight not in (0, 1):
        raise RowError(f"message {number} has the weight {weight!r}. An answer is learnt or not, so give 1 or 0.")
    return Turn(role, parts, fields, bool(weight))


def _part(part: Any, number: int) -> str | _Clip:
    if isinstance(part, str):
        return part
    stated = _stated(part) if isinstance(part, Mapping) else {}
    kind = stated.get("type")
    text = stated.get("text", stated.get("value"))
    if kind == "text" and isinstance(text, str):
        return text
    if kind not in ("audio", "audio_url"):
        raise RowError(
            f'message {number} has the part {str(part)[:60]}. Write {{"type": "text", "text": ...}} or '
            '{"type": "audio", "audio": ...}.'
        )
    locations = [stated[key] for key in _LOCATION_KEYS if stated.get(key)]
    others = {
        key: value for key, value in stated.items() if key not in (*_LOCATION_KEYS, "type", "from") and value != ""
    }
    if not locations:
        return _Clip(others or None)
    location = locations[0]
    if any(other != location for other in locations):
        raise RowError(f"message {number} has a part that names two files. Keep only its `audio`.")
    if isinstance(location, Mapping) and "url" in location:
        location = location["url"]
    # In NeMo, a duration alone takes the file's first part.
    if "value" in stated and "duration" in stated:
        others.setdefault("offset", 0)
    return _Clip(others | {"audio": location})


def _listed_clips(row: Row, has_own_clips: bool) -> list[Any]:
    audios = row.get("audios")
    if isinstance(audios, str) and audios.lstrip().startswith("["):
        audios = _parsed(audios, "audios")
    if audios:
        return audios if isinstance(audios, list) else [audios]
    return [] if has_own_clips else main_clips(row)


def _split_at_tags(part: Any) -> list[Any]:
    if not isinstance(part, str) or AUDIO_TAG not in part:
        return [part]
    first, *others = part.split(AUDIO_TAG)
    pieces: list[Any] = [first]
    for text in others:
        pieces += [_Clip(), text]
    return [piece for piece in pieces if piece != ""]


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _parsed(cell: Any, column: str) -> Any:
    """A CSV's cell, and often a Parquet file's, holds JSON as text."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        remedy = "Write it as a list"
        if cell.startswith('"'):
            remedy = "If a spreadsheet has quoted it, set data.manifest.quoting=spreadsheet"
        raise RowError(f"its `{column}` is text, but not JSON: {error}. {remedy}.") from error
