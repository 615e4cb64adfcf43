"""A model's chat template, which is Jinja from a hub or a checkpoint, and so is rendered only in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any

from speech_datamodule.text.hub import imported
from speech_datamodule.util.errors import CheckpointError, RowError, SettingsError

STATE_VERSION = 1
# Earlier ones let a template out of the sandbox.
_OLDEST_JINJA = (3, 1, 6)

Message = dict[str, Any]


def template_asset(templates: Mapping[str, str], special_tokens: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a checkpoint holds. `templates` are by transformers' names, `default` and `tool_use`."""
    asset = {"version": STATE_VERSION, "templates": dict(templates), "special_tokens": dict(special_tokens)}
    # Some templates write the date, which must not change at a resume.
    if any("strftime_now" in source for source in templates.values()):
        asset["date"] = datetime.date.today().isoformat()
    return asset


class ChatTemplate:
    """Renders as transformers' `apply_chat_template` does. Messages are only ever a template's values."""

    def __init__(self, asset: Mapping[str, Any]) -> None:
        if asset["version"] > STATE_VERSION:
            raise CheckpointError("A later release saved this checkpoint's chat template. Upgrade speech_datamodule.")
        self._templates = {name: _compiled(source) for name, source in asset["templates"].items()}
        self._values = {**asset["special_tokens"], "documents": None}
        if "date" in asset:
            self._values["strftime_now"] = functools.partial(_date_as, asset["date"])

    def render(self, messages: list[Message], tools: Any = None, *, is_prompt: bool = False) -> str:
        template = self._templates["default"]
        if tools is not None:
            template = self._templates.get("tool_use", template)
        try:
            return template.render(self._values, messages=messages, tools=tools, add_generation_prompt=is_prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template does not take its messages: {str(error).rstrip('.')}.") from error


def _date_as(date: str, form: str) -> str:
    return datetime.date.fromisoformat(date).strftime(form)


def _compiled(source: str) -> Any:
    jinja2 = imported("jinja2")
    try:
        return _environment().from_string(source)
    except jinja2.TemplateError as error:
        raise SettingsError(f"The chat template is not valid Jinja: {error}. Set data.chat_template.") from error


@functools.cache
def _environment() -> Any:
    jinja2 = imported("jinja2")
    if tuple(int(part) for part in jinja2.__version__.split(".")[:3] if part.isdigit()) < _OLDEST_JINJA:
        raise SettingsError("A chat template needs a safe sandbox. Upgrade with: pip install 'jinja2>=3.1.6'.")

    class Generation(imported("jinja2.ext").Extension):  # type: ignore[misc]
        """transformers' tag around an answer. It writes its body, since answers are found without it."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True), lineno=line)

    class Namespace(jinja2.utils.Namespace):  # type: ignore[name-defined]
        """A name such as `__html__` would be called from outside the sandbox."""

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                _refuse(f"a namespace cannot have the name {name}")
            super().__setitem__(name, value)

    def namespace(*given: Any, **named: Any) -> Namespace:
        made = Namespace()
        for name, value in dict(*given, **named).items():
            made[name] = value
        return made

    environment = imported("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "namespace": namespace, "dict": _dict}
    return environment


def _dict(*given: Any, **named: Any) -> dict[Any, Any]:
    """Stands in for the class, whose methods could change any dict."""
    return dict(*given, **named)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, and transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
