"""Objects from the forms that a user or a Hydra config gives them in."""

from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from speech_datamodule.errors import SettingsError
from speech_datamodule.options import Options


def stated(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are not null. In the configs of components, null stands for the component's own default."""
    return {name: value for name, value in config.items() if value is not None}


def component(given: Any, key: str, named: Mapping[str, type[Options]], *, keeps_nulls: bool = False) -> Any:
    """An object as it is; or one made from its name, or from a mapping with `_target_`."""
    if isinstance(given, str):
        if given not in named:
            raise SettingsError(f"{key} has no {given!r}. Choose from {', '.join(named)}, or give your own.")
        return named[given]()
    if not isinstance(given, Mapping):
        return given
    options = dict(given) if keeps_nulls else stated(given)
    if "_target_" not in options:
        raise SettingsError(f"{key} has a mapping with no _target_. Name the class to make.")
    try:
        target = get_object(options["_target_"])
        if isinstance(target, type) and issubclass(target, Options):
            return target.of({name: value for name, value in options.items() if name != "_target_"})
        return instantiate(options, _convert_="all")
    except (ImportError, ValueError, InstantiationException) as error:
        raise SettingsError(
            f"{key}: cannot make {options['_target_']}: {error.__cause__ or error}. Check its name and options."
        ) from error
