"""Chooses a request's proxy from the environment. aiohttp's own way would also send .netrc's default login anywhere."""

import contextlib
import ipaddress
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import is_http


def proxy_variables() -> dict[str, str]:
    """Returns the value of `http_proxy` as `http`, and so on."""
    return urllib.request.getproxies_environment()


def variable_for(url: str, variables: Mapping[str, str]) -> str | None:
    """Returns the key of the variable that names this URL's proxy, or None if it is reached directly."""
    parts = urlsplit(url)
    key = parts.scheme
    # all_proxy often names a SOCKS proxy, for other programs.
    if key not in variables and is_http(variables.get("all", "")):
        key = "all"
    if key not in variables or _is_exempt(parts.hostname or "", parts.netloc.rpartition("@")[2], variables):
        return None
    return key


def _is_exempt(host: str, host_and_port: str, variables: Mapping[str, str]) -> bool:
    """As in curl, `no_proxy` may also list networks, such as 10.0.0.0/8."""
    for entry in variables.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return urllib.request.proxy_bypass_environment(host_and_port, variables)  # type: ignore[attr-defined]


async def through_proxy(variables: Mapping[str, str], request: Any, send: Any) -> Any:
    """An aiohttp middleware, so that each step of a redirect gets its own proxy. One from the options comes first."""
    import yarl

    key = variable_for(str(request.url), variables)
    if key and not request.proxy:
        address = variables[key]
        if "://" not in address:
            address = f"http://{address}"
        if not is_http(address.lower()):
            raise SettingsError(f"{key}_proxy is not an HTTP proxy. Change it, or add {request.url.host} to no_proxy.")
        request.update_proxy(yarl.URL(address), None, None)
    return await send(request)
