"""From messages to token ids, with the places of the answers and of the clips, for any chat template."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.text.chat_template import ChatTemplate, Message
from speech_datamodule.text.control_tokens import ANSWER_END, ANSWER_START, CLIP, ControlTokens
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.protocol import any_of
from speech_datamodule.util.errors import RowError, SettingsError

_ANSWER_EDGE = re.compile(f"[{ANSWER_START}{ANSWER_END}]")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_QUESTION = "Some question"
_ANSWER = "Some answer"


class Turn(NamedTuple):
    """One message. `parts` are texts, and None for each clip. `fields` are its others, such as `tool_calls`."""

    role: str
    parts: list[str | None]
    fields: Mapping[str, Any] = {}
    is_learnt: bool = True


class Encoded(NamedTuple):
    """`ids` has one audio token for each clip. `is_learnt` marks the answers and their end tokens."""

    ids: np.ndarray
    is_learnt: np.ndarray


_TRIAL = [Turn("user", [_QUESTION]), Turn("assistant", [_ANSWER])]


class ChatEncoder:
    """Finds out what a template can do by trying it, and refuses one whose answers cannot be told apart."""

    def __init__(self, tokenizer: PretrainedTokenizer, asset: Mapping[str, Any], audio_token: str | None) -> None:
        self.tokenizer = tokenizer
        self._asset = asset
        self._audio_token = audio_token
        self._template = ChatTemplate(asset)
        vocabulary = tokenizer.own_copy()
        self.audio_id: int | None = None
        if audio_token is not None:
            self.audio_id = vocabulary.token_to_id(audio_token)
            if self.audio_id is None:
                raise SettingsError(
                    f"data.audio_tokens.token is {audio_token!r}, which is not in the vocabulary. Add it with the "
                    "tokenizer's add_tokens, save that to a folder, and resize the model's embeddings to match."
                )
        self._takes_text = _ANSWER in self._tried([_plain("user", _QUESTION), _plain("assistant", _ANSWER)])
        added = [token.content for token in vocabulary.get_added_tokens_decoder().values()]
        control = {*tokenizer.control_ids(), *self._turn_markers(added)} - {*tokenizer.user_symbols}
        self._knows_audio = audio_token is not None and self._writes_audio(audio_token, control)
        if audio_token is not None and self._knows_audio:
            control.add(audio_token)
        self._control = ControlTokens(tokenizer, control, audio_token)
        self._end = re.compile(rf"\s*{self._control.pattern.pattern}")
        try:
            self._require_clear_answers()
        except RowError as error:
            raise SettingsError(
                f"The chat template cannot be used. In a plain conversation, {error} To use another template, set "
                "data.chat_template."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self.tokenizer, self._asset, self._audio_token)

    def encode(self, turns: list[Turn], tools: Any = None) -> Encoded:
        """Encodes a whole conversation."""
        return self._encoded(self._parts(turns, self._control.as_text(tools)), turns)

    def encode_prompt(self, turns: list[Turn], tools: Any = None) -> Encoded:
        """Encodes what a model goes on from, to write the next answer."""
        messages = list(map(self._message, turns))
        return self._encoded([self._template.render(messages, self._control.as_text(tools), is_prompt=True)], turns)

    def _encoded(self, parts: list[str], turns: list[Turn]) -> Encoded:
        ids, firsts = self._control.encode(parts)
        is_learnt = np.zeros(len(ids), dtype=bool)
        for start, end in zip(firsts[1::2], firsts[2::2], strict=True):
            is_learnt[start:end] = True
        # Nothing of its own row comes before the first token, so in a pack it would be learnt from another.
        is_learnt[:1] = False
        if self.audio_id is not None:
            clips = sum(turn.parts.count(None) for turn in turns)
            written = np.count_nonzero(ids == self.audio_id)
            if written != clips:
                raise RowError(
                    f"the chat template writes data.audio_tokens.token {written} time(s) for {clips} clip(s). Keep "
                    "clips in the user's messages, and choose a token that stands only for audio."
                )
        return Encoded(ids, is_learnt)

    def _message(self, turn: Turn) -> Message:
        parts = [part if part is None else self._control.as_text(part) for part in turn.parts]
        content: Any
        if self._knows_audio and (None in parts or len(parts) > 1):
            content = list(map(_part, parts))
        else:
            content = "".join(CLIP if part is None else part for part in parts)
        return self._control.as_text(dict(turn.fields)) | self._with_content(turn.role, content)

    def _with_content(self, role: str, content: Any) -> Message:
        if isinstance(content, str) and not self._takes_text:
            content = [_part(content)]
        return _plain(role, content)

    # Finding the answers

    def _parts(self, turns: list[Turn], tools: Any) -> list[str]:
        """Returns the rendered conversation in parts. Every second one is an answer with its end token."""
        messages = list(map(self._message, turns))
        text = self._template.render(messages, tools)
        answers = [place for place, turn in enumerate(turns) if turn.role == "assistant" and turn.is_learnt]
        spans = None
        # With a tool call or reasoning, more than the content is the model's to write.
        if all(turns[place].fields.keys() <= {"name"} for place in answers):
            spans = self._spans_by_marks(text, messages, tools, answers)
        if spans is None:
            spans = [self._span_after_prompt(text, messages, tools, place) for place in answers]
        parts = []
        done = 0
        for start, end in spans:
            token = self._end.match(text, end)
            if token is None or start < done:
                raise RowError("the template writes no end token straight after an answer, so no model could stop.")
            parts += [text[done:start], text[start : token.end()]]
            done = token.end()
        return [*parts, text[done:]]

    def _spans_by_marks(
        self, text: str, messages: list[Message], tools: Any, answers: list[int]
    ) -> list[tuple[int, int]] | None:
        """Renders again with marks around each answer. They are believed only if nothing else has changed."""
        for is_trimmed in (False, True):
            marked = list(messages)
            for place in answers:
                marked[place] = messages[place] | {"content": _marked(messages[place]["content"], is_trimmed)}
            rendered = self._template.render(marked, tools)
            pieces = _ANSWER_EDGE.split(rendered)
            if "".join(pieces) == text and _ANSWER_EDGE.findall(rendered) == [ANSWER_START, ANSWER_END] * len(answers):
                edges = np.cumsum(list(map(len, pieces[:-1]))).tolist()
                return list(zip(edges[::2], edges[1::2], strict=True))
        return None

    def _span_after_prompt(self, text: str, messages: list[Message], tools: Any, place: int) -> tuple[int, int]:
        """For an answer that the template rewrites. It is all from its prompt to the next end token."""
        prompt = self._template.render(messages[:place], tools, is_prompt=True)
        end = self._usual_end.search(text, len(prompt))
        with_answer = self._template.render(messages[: place + 1], tools)
        ends = self._usual_end.findall(with_answer, len(prompt))
        if not (self._prompt_ends_at_answer and text.startswith(prompt) and end and len(ends) == 1):
            raise RowError(
                f"the chat template rewrites message {place + 1}, so it is not sure which tokens are its answer. Make "
                "it plain text, or end the conversation there."
            )
        return len(prompt), end.start()

    # Trying the template

    def _tried(self, messages: list[Message]) -> str:
        """Returns nothing if the template fails."""
        try:
            return self._template.render(messages)
        except RowError:
            return ""

    def _turn_markers(self, added: list[str]) -> list[str]:
        """Returns the added tokens that lay out a conversation. Some tokenizers do not mark them as special."""
        texts = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _QUESTION)]
        rendered = self._tried([self._with_content(role, text) for role, text in texts])
        return [token for token in added if token in rendered and _BRACKETED.fullmatch(token)]

    def _writes_audio(self, audio_token: str, control: set[str]) -> bool:
        """Whether the template itself writes the audio token for an audio part."""
        without = self._tried([_plain("user", [_part(_QUESTION)])])
        with_clip = self._tried([_plain("user", [_part(None), _part(_QUESTION)])])
        # A template for text may print a list as Python does.
        if _QUESTION not in with_clip or "'type'" in with_clip:
            return False
        if with_clip.count(audio_token) > without.count(audio_token):
            return True
        if written := sorted(token for token in control if with_clip.count(token) > without.count(token)):
            raise SettingsError(
                f"data.audio_tokens.token is {audio_token!r}, but for a clip the chat template writes "
                f"{', '.join(written)}. Set it to the one of those that the model replaces with audio."
            )
        return False

    def _require_clear_answers(self) -> None:
        messages = list(map(self._message, _TRIAL * 2))
        text = self._template.render(messages)
        if self._spans_by_marks(text, messages, None, [1, 3]) is None:
            raise RowError("it does not write each answer once and as it is, so it is not sure which tokens to learn.")
        _, first, between, last, _ = self._parts(_TRIAL * 2, None)
        # Otherwise the token after the first answer is the start of the next question.
        if first != last and not self._end.match(between):
            raise RowError("it ends only the last answer with an end token.")
        self._usual_end = any_of(self._control.pattern.findall(first + last))
        prompt = self._template.render(messages[:1], is_prompt=True)
        # A template that has no prompt of its own would leave the assistant's name to be learnt.
        self._prompt_ends_at_answer = text.startswith(prompt) and text[len(prompt) :].lstrip().startswith(_ANSWER)
        self.encode(_TRIAL)


def _plain(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _part(text: str | None) -> dict[str, str]:
    if text is None:
        return {"type": "audio", "audio": "clip", "audio_url": "clip"}
    return {"type": "text", "text": text}


def _marked(content: Any, is_trimmed: bool) -> Any:
    """Puts marks around an answer's text, or inside its outer spaces, which a template may take off."""
    if isinstance(content, list):
        return [_part(_marked("".join(part["text"] for part in content), is_trimmed))]
    if not is_trimmed:
        return f"{ANSWER_START}{content}{ANSWER_END}"
    text = content.strip()
    start = len(content) - len(content.lstrip())
    return f"{content[:start]}{ANSWER_START}{text}{ANSWER_END}{content[start + len(text) :]}"
