"""Composes our Hydra configs without a Hydra app."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import hydra

from speech_datamodule.cli.overrides import (
    HYDRA_ERRORS,
    checked_overrides,
    composed,
    reason_for,
    refuse_what_hydra_accepts,
)
from speech_datamodule.util.errors import SettingsError

if TYPE_CHECKING:
    from speech_datamodule.lightning.datamodules.base import BaseDataModule

# Values that Hydra's grammar takes without quotes, and values that are already written in that grammar.
_NEEDS_NO_QUOTES = re.compile(r"""[\w\-+./:@$%*?|\\ ]*|["'\[].*|\{(?!split\}).*|.*\$\{.*""", re.ASCII | re.DOTALL)
# Keys that may always be added: the Trainer's, and those of a function that `_target_` names.
_ALWAYS_OPEN = re.compile(
    r"(trainer|split|parse_alignment|data\.(tokens|manifest\.format|(source_)?tokenizer\.(normalizer|pre_tokenizer)))\."
)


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
    prepared = list(map(_prepared, overrides))
    try:
        try:
            config = composed(name, prepared, allow_missing)
        except HYDRA_ERRORS:
            # Checking the keys takes another composition, so it is done only when there is something to fix.
            config = composed(name, checked_overrides(name, prepared), allow_missing)
        refuse_what_hydra_accepts(overrides)
        return config
    except (SettingsError, *HYDRA_ERRORS) as error:
        reason = str(error) if isinstance(error, SettingsError) else reason_for(error, prepared)
    # Raised out here, since the error that led to it may show credentials.
    raise SettingsError(f"Cannot use these overrides: {reason}\nAdd --help to a command to list its keys.")


def make_datamodule(config: dict[str, Any]) -> "BaseDataModule":
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    return hydra.utils.get_object(config["_target_"])(**arguments)


def _prepared(override: str) -> str:
    """Quotes a value that Hydra could not parse, such as `epoch=3.ckpt`, and adds `++` to a key that is always open."""
    key, equals, value = override.partition("=")
    # A prompt may start as a mapping or a list would.
    is_template = key == "data.prompt" and value.startswith(("{", "["))
    if equals and (is_template or not _NEEDS_NO_QUOTES.fullmatch(value)):
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"
    return f"{'++' if _ALWAYS_OPEN.match(key) else ''}{key}{equals}{value}"
