"""Our Hydra configs, composed without a Hydra app."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from speech_datamodule.errors import SettingsError
from speech_datamodule.urls import without_secrets

if TYPE_CHECKING:
    from speech_datamodule.lightning.datamodule import BaseDataModule

# What Hydra's grammar takes without quotes, or a value whose writer knows that grammar.
_NEEDS_NO_QUOTES = re.compile(r"""[\w\-+./:@$%*?|\\ ]*|["'\[].*|\{(?!split\}).*|.*\$\{.*""", re.ASCII | re.DOTALL)
# Keys that the config cannot list: the Trainer's, and those of a task or of a function that `_target_` names.
_OPEN_KEY = re.compile(
    r"(trainer|split|parse_alignment|data\.(task|tokens|manifest\.format|(source_)?tokenizer\.(normalizer|pre_tokenizer)))\."
)


def compose_datamodule(*overrides: str) -> Any:
    """The DataModule that these Hydra overrides describe, as the command line would make it."""
    return make_datamodule(compose_config("speech_datamodule", overrides)["data"])


def compose_config(name: str, overrides: Sequence[str], *, allow_missing: bool = False) -> dict[str, Any]:
    try:
        with _own_hydra():
            config = hydra.compose(name, list(map(_lenient, overrides)))
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing)  # type: ignore[return-value]
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = str(error).split("Config search path")[0].split("\n    full_key")[0].strip() or error.__cause__
        message = without_secrets(str(message))
        for key, _, value in (override.partition("=") for override in overrides):
            message = message.replace(value, "...") if value and key.lstrip("+").startswith("data.remote") else message
        if any("normalizer" in override and "_target_" in override for override in overrides):
            message += "\nWhere the normalizer is a list already, give a whole list, as in [{_target_: my.clean}]."
        # The cause would show the credentials again.
        raise SettingsError(f"Cannot use these overrides: {message}\ndocs/configuration.md lists the keys.") from None


def make_datamodule(config: dict[str, Any]) -> "BaseDataModule":
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    return hydra.utils.get_object(config["_target_"])(**arguments)


def _lenient(override: str) -> str:
    """Quotes what Hydra would trip over, such as `epoch=3.ckpt`, and lets the keys of a user's own object be set."""
    key, equals, value = override.partition("=")
    # A prompt may start as a mapping or a list would.
    is_template = key == "data.prompt" and value.startswith(("{", "["))
    if equals and (is_template or not _NEEDS_NO_QUOTES.fullmatch(value)):
        value = "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"
    return f"{'++' if _OPEN_KEY.match(key) else ''}{key}{equals}{value}"


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be inside a Hydra app of their own."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("speech_datamodule.conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
