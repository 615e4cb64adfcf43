"""The chat template as an asset: the model's own, or the one that the user gives."""

from typing import Any

from speech_datamodule.pipeline.split import Split
from speech_datamodule.text.chat_template import template_asset
from speech_datamodule.text.hub import fetch_chat_templates
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.textfile import reading

TEMPLATE_ASSET = "chat template"


def chat_template(split: Split) -> dict[str, Any]:
    return split.asset(TEMPLATE_ASSET, _made)


def _made(split: Split) -> dict[str, Any]:
    config = split.config
    name = str(config.tokenizer.pretrained)
    found = fetch_chat_templates(name, config.paths.local(name), config.cache)
    templates = found["templates"]
    if config.chat_template is not None:
        templates = {"default": _text_of(config.chat_template, split)}
    if "default" not in templates:
        raise SettingsError(
            f"{name} has no chat template. Use a model that was tuned for chat, or set data.chat_template to a Jinja "
            "template or its file."
        )
    return template_asset(templates, found["special_tokens"])


def _text_of(given: str, split: Split) -> str:
    if "{{" in given or "{%" in given:
        return given
    path = split.file(given)
    if path.suffix == ".json":
        raise SettingsError(f"data.chat_template is {path}, which is JSON. Save its template alone, in a .jinja file.")
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise SettingsError(f"data.chat_template is {path}, which is not UTF-8. Save it as that.") from error
