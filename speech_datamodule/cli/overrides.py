"""Composes a config: Hydra reads the chosen files, and each other override is checked against their keys and set."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from speech_datamodule.cli import config_keys
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import without_secrets

_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, ValueError, IndexError)
_MAY_HOLD_CREDENTIALS = re.compile(r"remote|storage_option|secret|password")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def composed(name: str, overrides: list[str], allow_missing: bool) -> dict[str, Any]:
    """Raises SettingsError for the first mistake. The error that led to it may show credentials."""
    config = _chosen_files(name, list(filter(_is_choice, overrides)))
    changes = [override for override in overrides if not _is_choice(override)]
    known = _keys_in(config)
    values = [_value_of(override, known, changes[:place]) for place, override in enumerate(changes)]
    _refuse_options_of_names(changes, values)
    # A mapping as a value sets several keys.
    keys = [list(config_keys.keys_in({key_of(one): value})) for one, value in zip(changes, values, strict=True)]
    open_keys = config_keys.open_keys(known, [key for some in keys for key in some])
    for override, value, own_keys in zip(changes, values, keys, strict=True):
        try:
            for key in own_keys:
                _require_settable(config, key, override, open_keys)
            _apply(config, override, value)
        except _HYDRA_ERRORS as error:
            raise _refused_value(key_of(override), error, [override]) from None
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing))
    except MissingMandatoryValue as error:
        raise SettingsError(f"{error.full_key} is required. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        suspects = [override for override in changes if key_of(override) == error.full_key]
        raise _refused_value(str(error.full_key), error, suspects or changes) from None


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


def _is_choice(override: str) -> bool:
    """Whether it decides which config files are read, or is for Hydra itself."""
    key, equals, value = override.partition("=")
    name = key_of(key).partition("@")[0]
    if name.startswith(("hydra.", "hydra/")):
        return True
    # `+experiment=mine` may add a group from the user's own search path.
    is_group = name in config_keys.GROUPS or (key == f"+{key_of(key)}" and "." not in name)
    return is_group and not value.startswith("{") and bool(equals or key.startswith("~"))


def _chosen_files(name: str, choices: list[str]) -> DictConfig:
    try:
        with _own_hydra():
            return hydra.compose(name, choices)
    except _HYDRA_ERRORS as error:
        chosen = {key_of(override): _value_of(override, (), ()) for override in choices}
        raise SettingsError(config_keys.wrong_choice(name, chosen) or _first_line(error, choices)) from None


def _keys_in(config: DictConfig) -> list[str]:
    return list(config_keys.keys_in(OmegaConf.to_container(config)))


def _require_settable(config: DictConfig, key: str, override: str, open_keys: Sequence[str]) -> None:
    """`key` is the override's own, or one inside its value."""
    known = _keys_in(config)
    if key in known:
        return
    if key.startswith("trainer.") and "trainer" in known:
        is_allowed = ".".join(key.split(".")[:2]) in config_keys.trainer_keys()
    elif override.startswith("+") or (config_keys.is_within(key, open_keys) and not override.startswith("~")):
        is_allowed = True
    else:
        parent = config_keys.known_parent(key, known)
        held = OmegaConf.select(config, parent, throw_on_resolution_failure=False)
        is_replaced = not isinstance(held, DictConfig) and config_keys.is_within(parent, [key_of(override)])
        is_allowed = is_replaced or isinstance(held, ListConfig)
    if not is_allowed:
        raise SettingsError(config_keys.unknown_key(key, known))


def _apply(config: DictConfig, override: str, value: Any) -> None:
    key = key_of(override)
    if not override.startswith("~"):
        OmegaConf.update(config, key, value, merge=True, force_add=True)
        return
    if value is not None and value != OmegaConf.select(config, key):
        raise SettingsError(f"{key} has another value than the one to remove. Write only ~{key}.")
    parent, _, name = key.rpartition(".")
    holder = OmegaConf.select(config, parent)
    with open_dict(config):
        del holder[int(name) if isinstance(holder, ListConfig) else name]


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
        parsed = OverridesParser.create().parse_override(override)
    except HydraException as error:
        reason = _first_line(error, [override])
        raise SettingsError(
            f"{without_secrets(key)}=... cannot be parsed: {reason}. Check its brackets and quotes."
        ) from None
    if parsed.is_sweep_override():
        raise SettingsError(f"{without_secrets(key)} has several values. Give one, or one list, as in [a,b].")
    return parsed.value()


def _refuse_options_of_names(overrides: list[str], values: list[Any]) -> None:
    """`data.features=whisper` works alone, as a plain name. Only `data/features=whisper` brings its keys."""
    # The other augmentations also work as plain names.
    if "data.augment=musan" in overrides:
        raise SettingsError("musan is a choice of config, and not a plain name. Did you mean data/augment=musan?")
    for key, value in zip(map(key_of, overrides), values, strict=True):
        group = key.replace(".", "/")
        if key != group in config_keys.GROUPS and value in config_keys.choices_of(group):
            for option in (other for other in map(key_of, overrides) if other.startswith(f"{key}.")):
                raise SettingsError(f"{option} cannot be set with {key}={value}. Did you mean {group}={value}?")


def _refused_value(key: str, error: Exception, suspects: Sequence[str]) -> SettingsError:
    text = f"{without_secrets(key)} cannot take this value: {_first_line(error, suspects)}"
    if any("normalizer" in override and "_target_" in override for override in suspects):
        text += "\nIf the normalizer is already a list, give a whole list, as in [{_target_: my.clean}]."
    return SettingsError(text)


def _first_line(error: Exception, suspects: Sequence[str]) -> str:
    if any(map(_MAY_HOLD_CREDENTIALS.search, suspects)):
        return f"{type(error).__name__} (the details are hidden, as they may show credentials)"
    return without_secrets(str(error).partition("\n")[0])
