"""Calls Hydra on our configs, without disturbing a Hydra app that the caller may be in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, ValueError)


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
