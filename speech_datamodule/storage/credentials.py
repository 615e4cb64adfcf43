"""Keeps the credentials among fsspec's options from any server that they were not given for."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from speech_datamodule.errors import SettingsError
from speech_datamodule.options import Options

# With these, a URL names its own server. With other protocols, the options or the library do.
PROTOCOLS_WITH_HOSTS = ("http", "https", "ftp", "sftp", "ssh")
_DEFAULT_PORTS = {"http": ":80", "https": ":443", "ftp": ":21", "sftp": ":22", "ssh": ":22"}
# The options whose values are sent. S3's secret and a private key only sign a request.
_CREDENTIALS = ("headers", "auth", "cookies", "params", "token", "username", "password", "acct")
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-encoding", "accept-language", "proxy-authorization")


def server_of(url: str) -> str:
    """Returns a URL's protocol, host and port, as in `https://example.org:8443`. For S3 and its like, only `s3://`."""
    protocol, _, rest = url.partition("://")
    if protocol not in PROTOCOLS_WITH_HOSTS:
        return f"{protocol}://"
    host = rest.partition("/")[0].partition("?")[0].partition("#")[0].rpartition("@")[2]
    return f"{protocol}://{host.lower().removesuffix(_DEFAULT_PORTS[protocol])}"


def is_among(server: str, servers: Sequence[str]) -> bool:
    """What may be sent to a host over HTTP may be sent to it over HTTPS too."""
    return server in servers or server.replace("https://", "http://") in servers


def texts_in(setting: Any) -> Iterator[str]:
    if isinstance(setting, str):
        yield setting
    elif isinstance(setting, Options):
        yield from texts_in([getattr(setting, field.name) for field in dataclasses.fields(setting)])
    elif isinstance(setting, Mapping):
        yield from texts_in(list(setting.values()))
    elif isinstance(setting, Sequence):
        for item in setting:
            yield from texts_in(item)


def separated(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that any server may get, and the credentials."""
    public = dict(options)
    credentials: dict[str, Any] = {}
    if public.get("client_kwargs"):
        public["client_kwargs"], credentials = separated(public["client_kwargs"])
    for name in _CREDENTIALS:
        # `token=False` turns a login off, and must stay.
        if not public.get(name):
            continue
        given = public.pop(name)
        if name in ("headers", "cookies") and isinstance(given, str):
            raise SettingsError(f"`{name}` in data.remote.storage_options is text. Give a mapping of names to values.")
        if name == "headers":
            public[name] = {key: value for key, value in dict(given).items() if key.lower() in _PUBLIC_HEADERS}
            given = {key: value for key, value in dict(given).items() if key not in public[name]}
        if name in ("headers", "cookies"):
            given = {**credentials.get(name, {}), **dict(given)}
        if given:
            credentials[name] = given
    return public, credentials


def http_options(options: Mapping[str, Any], servers: Sequence[str]) -> dict[str, Any]:
    """Returns options that add the credentials to each single request, since a redirect may lead to any server."""
    public, credentials = separated(options)

    async def with_credentials(request: Any, send: Any) -> Any:
        if is_among(server_of(str(request.url)), servers):
            request.headers.update(credentials.get("headers", {}))
            request.update_cookies(credentials.get("cookies"))
            request.url = request.url.update_query(credentials.get("params", {}))
            if "auth" in credentials:
                request.update_auth(credentials["auth"])
        return await send(request)

    if not credentials:
        return public
    theirs = public.get("middlewares") or public.get("client_kwargs", {}).get("middlewares", ())
    return public | {"middlewares": (with_credentials, *theirs), "skip_instance_cache": True}
