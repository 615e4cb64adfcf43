"""Makes objects and functions from the forms that they take in Python arguments and Hydra configs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from speech_datamodule.config.options import Options
from speech_datamodule.util.errors import SettingsError


def stated(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that are not null. In a component's config, null means the component's own default."""
    return {name: value for name, value in config.items() if value is not None}


def function_from(given: Any, key: str) -> Any:
    """Returns the function that a mapping with `_target_` names. Any other value is returned unchanged.

    If the target is a class, or a function that needs no further argument, it is called with the other keys to make the
    function. Otherwise those keys become the function's own keyword arguments.
    """
    if not (isinstance(given, Mapping) and "_target_" in given):
        return given
    options = {name: value for name, value in stated(given).items() if name not in ("_target_", "_partial_")}
    try:
        target = get_object(given["_target_"])
    except (ImportError, ValueError) as error:
        raise SettingsError(f"{key}: cannot find {given['_target_']}: {error}. Check its name.") from error
    is_maker = isinstance(target, type) or (callable(target) and _takes(target, options))
    if callable(target) and not is_maker and not options:
        return target
    function = component({**given, "_partial_": given.get("_partial_", not is_maker)}, key, {})
    if not callable(function):
        raise SettingsError(
            f"{key}: {given['_target_']} returned {function!r}, which cannot be called. "
            "Name a function, or a class or function that makes one."
        )
    return function


def _takes(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**options)
    except (TypeError, ValueError):
        return False
    return True


def component(given: Any, key: str, named: Mapping[str, Callable[[], Options]], *, keeps_nulls: bool = False) -> Any:
    """Makes an object from one of the `named` choices, or from a mapping with `_target_`. Returns others unchanged."""
    if isinstance(given, str):
        if given not in named:
            raise SettingsError(
                f"{key} has no choice named {given!r}. Choose from {', '.join(named)}, or give your own."
            )
        return named[given]()
    if not isinstance(given, Mapping):
        return given
    options = dict(given) if keeps_nulls else stated(given)
    if "_target_" not in options:
        raise SettingsError(f"{key} has a mapping with no _target_. Add _target_, with the name of the class.")
    try:
        target = get_object(options["_target_"])
        if isinstance(target, type) and issubclass(target, Options):
            return target.of({name: value for name, value in options.items() if name != "_target_"})
        return instantiate(options, _convert_="all")
    except (ImportError, ValueError, InstantiationException) as error:
        raise SettingsError(
            f"{key}: cannot make {options['_target_']}: {error.__cause__ or error}. Check its name and options."
        ) from error
