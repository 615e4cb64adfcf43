"""Gives overrides to Hydra, and explains the ones that are wrong."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from speech_datamodule.cli import config_keys
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import without_secrets

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, ValueError)

_MAY_HOLD_CREDENTIALS = re.compile(r"remote|storage_option|secret|password")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def composed(name: str, overrides: list[str], allow_missing: bool) -> dict[str, Any]:
    with own_hydra():
        config = hydra.compose(name, overrides)
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing)  # type: ignore[return-value]


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be inside a Hydra app of their own."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("speech_datamodule.conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def checked_overrides(name: str, overrides: list[str]) -> list[str]:
    """Raises an error for the first mistake. Otherwise returns the overrides, with `++` where a key may be added."""
    choices = list(filter(_is_choice, overrides)) if name == "speech_datamodule" else []
    known = _known_keys(name, choices)
    values = [_value_of(override, known, overrides[:place]) for place, override in enumerate(overrides)]
    # A mapping as a value sets several keys.
    keys = [list(config_keys.keys_in({key_of(one): value})) for one, value in zip(overrides, values, strict=True)]
    open_keys = [key for key in config_keys.OPEN_MAPPINGS if key in known]
    # The keys of a user's own class cannot be listed either. It may replace a component, or be a new augmentation.
    for owner in (key.removesuffix("._target_") for some in keys for key in some if key.endswith("._target_")):
        if owner in known or (owner.startswith("data.augment.") and owner.rpartition(".")[0] in known):
            open_keys.append(owner)

    checked: list[str] = []
    for override, own_keys in zip(overrides, keys, strict=True):
        new = [] if override in choices or override.startswith("+") else [key for key in own_keys if key not in known]
        unknown = [key for key in new if override.startswith("~") or not _is_within(key, open_keys)]
        if unknown and _fails_on_a_key(name, [*choices, *(one for one in checked if one not in choices), override]):
            raise SettingsError(config_keys.unknown_key(unknown[0], known))
        checked.append(f"++{override}" if new and not unknown else override)
    _refuse_options_of_names(overrides, values)
    return checked


def _fails_on_a_key(name: str, overrides: list[str]) -> bool:
    """Hydra accepts some keys that the config does not list, such as an index, or those of a value that was null."""
    try:
        with own_hydra():
            hydra.compose(name, overrides)
    except HYDRA_ERRORS as error:
        return not str(error).startswith("Error merging")
    return False


def _is_choice(override: str) -> bool:
    """Whether it decides which config files are read."""
    key, equals, value = override.partition("=")
    is_group = key_of(key).partition("@")[0] in (*config_keys.GROUPS, "hydra.searchpath")
    return is_group and not value.startswith("{") and bool(equals or key.startswith("~"))


def _is_within(key: str, parents: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def _known_keys(name: str, choices: list[str]) -> list[str]:
    """Returns the keys that exist under these choices of config groups, or raises an error if one is wrong."""
    try:
        return list(config_keys.keys_in(composed(name, choices, allow_missing=True)))
    except HYDRA_ERRORS:
        in_groups = [override for override in choices if key_of(override) in config_keys.GROUPS]
        for override in in_groups:
            value = _value_of(override, (), ())
            for choice in value if isinstance(value, list) else [] if value is None else [value]:
                if choice not in config_keys.choices_of(key_of(override)):
                    raise SettingsError(config_keys.unknown_choice(key_of(override), str(choice))) from None
        outer = [override for override in choices if "/" not in key_of(override)]
        known = list(config_keys.keys_in(composed(name, outer, allow_missing=True)))
        for group in map(key_of, in_groups):
            if group.replace("/", ".") not in known:
                raise SettingsError(config_keys.unknown_key(group, known)) from None
        raise


def _value_of(override: str, known: Sequence[str], earlier: Sequence[str]) -> Any:
    key = key_of(override)
    if key.startswith("-") or not ("=" in override or override.startswith("~")):
        # It may be the rest of a password that has a space in it.
        shown = "an argument" if any(map(_MAY_HOLD_CREDENTIALS.search, earlier)) else repr(without_secrets(key))
        bare = key.lstrip("-")
        closest = [bare] if bare in known else config_keys.suggestions(bare, known)
        advice = " or ".join(re.sub(r"^\S+", r"\g<0>=...", one) for one in closest)
        raise SettingsError(
            f"{shown} is not an override. Write key=value, with no dashes before it and no spaces."
            + (f" Did you mean {advice}?" if advice else "")
        )
    try:
        return OverridesParser.create().parse_override(override).value()
    except HydraException as error:
        detail = "" if _MAY_HOLD_CREDENTIALS.search(override) else f" ({without_secrets(str(error).splitlines()[0])})"
        raise SettingsError(
            f"{without_secrets(key)}=... cannot be parsed{detail}. Check its brackets and quotes."
        ) from None


def _refuse_options_of_names(overrides: list[str], values: list[Any]) -> None:
    """`data.features=whisper` works alone, as a plain name. Only `data/features=whisper` brings its keys."""
    for key, value in zip(map(key_of, overrides), values, strict=True):
        group = key.replace(".", "/")
        if key != group in config_keys.GROUPS and value in config_keys.choices_of(group):
            for option in (other for other in map(key_of, overrides) if other.startswith(f"{key}.")):
                raise SettingsError(f"{option} cannot be set with {key}={value}. Did you mean {group}={value}?")


def refuse_what_hydra_accepts(overrides: Sequence[str]) -> None:
    for key in map(key_of, overrides):
        if key.startswith("trainer.") and ".".join(key.split(".")[:2]) not in config_keys.trainer_keys():
            raise SettingsError(config_keys.unknown_key(key, ["trainer", *config_keys.trainer_keys()]))
    # The other augmentations also work as plain names.
    if "data.augment=musan" in overrides:
        raise SettingsError("musan is a choice of config, and not a plain name. Did you mean data/augment=musan?")


def reason_for(error: Exception, overrides: list[str]) -> str:
    """Returns Hydra's complaint about a value, without credentials and without its advice to add `+`."""
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required. Add {error.full_key}=..."
    text, key = str(error), getattr(error, "full_key", None)
    suspects = [override for override in overrides if key and key_of(override) == key]
    if failed := [override for override in overrides if text.endswith(override)]:
        # Hydra only quotes the override. The reason is in the cause.
        text, key, suspects = str(error.__cause__ or error), key_of(failed[-1]), failed
    text = re.split(r"Config search path|\n    full_key|\nTo append", text)[0].strip() or str(error.__cause__)
    if any(map(_MAY_HOLD_CREDENTIALS.search, suspects or overrides)):
        text = f"{type(error.__cause__ or error).__name__} (the details are hidden, as they may show credentials)"
    text = without_secrets(f"{key} cannot take this value: {text}" if key else text)
    if any("normalizer" in override and "_target_" in override for override in overrides):
        text += "\nIf the normalizer is already a list, give a whole list, as in [{_target_: my.clean}]."
    return text
