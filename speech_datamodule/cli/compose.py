"""Composes our Hydra configs without a Hydra app."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import hydra

from speech_datamodule.cli.overrides import composed
from speech_datamodule.util.errors import SettingsError

if TYPE_CHECKING:
    from speech_datamodule.lightning.datamodules.base import BaseDataModule

# Values that Hydra's grammar takes without quotes, and values that are already written in that grammar.
_NEEDS_NO_QUOTES = re.compile(r"""[\w\-+./:@$%*?|\\ ]*|["'\[].*|\{(?!split\}).*|.*\$\{.*""", re.ASCII | re.DOTALL)


def compose_datamodule(*overrides: str) -> Any:
    """Makes the DataModule that some Hydra overrides describe, as the command line does.

    It makes any of the DataModules, needs no Hydra app, and also works inside one. docs/commands.md explains overrides.

    Args:
        overrides: One `key=value` each. `data=` chooses the DataModule, which is otherwise `speech_to_text`.

    Raises:
        DataError: If an override is wrong. The message suggests the nearest key.

    Example:
        data = compose_datamodule("data.root=corpus", "data.train=train_en", "data/features=whisper")
        print(data.feature_size)
    """
    return make_datamodule(compose_config("speech_datamodule", overrides)["data"])


def compose_config(name: str, overrides: Sequence[str], *, allow_missing: bool = False) -> dict[str, Any]:
    try:
        return composed(name, list(map(_quoted, overrides)), allow_missing)
    except SettingsError as error:
        reason = str(error)
    # Raised out here, since the error that led to it may show credentials.
    raise SettingsError(f"Cannot use these overrides: {reason}\nAdd --help to a command to list its keys.")


def make_datamodule(config: dict[str, Any]) -> "BaseDataModule":
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    return hydra.utils.get_object(config["_target_"])(**arguments)


def _quoted(override: str) -> str:
    """Quotes a value that Hydra could not parse, such as `epoch=3.ckpt`."""
    key, equals, value = override.partition("=")
    # A prompt may start as a mapping or a list would.
    is_template = key == "data.prompt" and value.startswith(("{", "["))
    if equals and (is_template or not _NEEDS_NO_QUOTES.fullmatch(value)):
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"
    return f"{key}{equals}{value}"
