"""Keeps the credentials among fsspec's options from any server that they were not given for."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from speech_datamodule.config.options import Options
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import is_http

# With these, a URL names its own server. Other protocols' file systems are asked whether it does.
_DEFAULT_PORTS = {"http": ":80", "https": ":443", "ftp": ":21", "sftp": ":22", "ssh": ":22"}
# With these it does not, which saves a slow import.
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs", "hf", "file")
# The options whose values are sent. S3's secret and a private key only sign a request.
_CREDENTIALS = (
    *("headers", "auth", "cookies", "params", "token"),
    *("username", "password", "acct", "sas_token", "credential"),
)
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-encoding", "accept-language", "proxy-authorization")


@dataclasses.dataclass(frozen=True)
class Access:
    """The user's storage options, and the servers that their credentials are for."""

    options: Mapping[str, Any] = dataclasses.field(repr=False)
    servers: Sequence[str]

    def options_of(self, server: str) -> Mapping[str, Any]:
        import fsspec

        if not self.options or self.options.keys() <= set(fsspec.available_protocols()):
            return self.options.get(server.partition(":")[0], {})
        return self.options

    def is_untied(self, server: str) -> bool:
        """Whether this protocol's options hold credentials, and it is not known which server they are for."""
        options = self.options_of(server)
        is_known = _name_a_server(options) or any(self.options_of(other) is options for other in self.servers)
        return bool(separated(options)[1]) and not is_known

    def is_withheld(self, server: str) -> bool:
        """Whether this protocol's options hold credentials that are for another server."""
        options = self.options_of(server)
        is_for_it = _name_a_server(options) or is_among(server, self.servers) or self.is_untied(server)
        return bool(separated(options)[1]) and not is_for_it

    def options_to_send(self, server: str) -> Mapping[str, Any]:
        options = self.options_of(server)
        if is_http(server):
            return http_options(options, self.servers)
        if not server.endswith("://") and self.is_untied(server):
            raise whose_credentials(f"No setting names the server {server}", server)
        return separated(options)[0] if self.is_withheld(server) else options


def _name_a_server(options: Mapping[str, Any]) -> bool:
    """If so, a URL that names another is refused."""
    return "host" in options or "account_name" in options


def whose_credentials(found: str, server: str) -> SettingsError:
    return SettingsError(
        f"{found}, and it is not clear who may get the credentials in data.remote.storage_options. List the "
        f"servers that they are for, as in data.remote.credentials_for=[{server}]."
    )


def server_of(url: str) -> str:
    """Returns a URL's protocol, host and port, as in `https://example.org:8443`. For S3 and its like, only `s3://`."""
    protocol, _, rest = url.partition("://")
    host = rest.partition("/")[0].partition("?")[0].partition("#")[0].rpartition("@")[2]
    if protocol not in _DEFAULT_PORTS and (protocol in _WITH_BUCKETS or not options_in_url(f"{protocol}://{host}/")):
        return f"{protocol}://"
    return f"{protocol}://{host.lower().removesuffix(_DEFAULT_PORTS.get(protocol, ''))}"


def options_in_url(url: str) -> dict[str, Any]:
    """Returns what `fsspec.url_to_fs` would take from a URL, such as its host or its account."""
    import fsspec

    try:
        file_system = fsspec.get_filesystem_class(url.partition("://")[0])
    except (ImportError, ValueError):
        # That is reported when the file system is made.
        return {}
    try:
        return file_system._get_kwargs_from_urls(url)
    except ValueError:
        raise SettingsError(f"The host or port in {url} cannot be understood. Correct the URL.") from None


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
            if "params" in credentials:
                request.url = _with_parameters(request.url, credentials["params"])
            if "auth" in credentials:
                request.update_auth(credentials["auth"])
        return await send(request)

    if not credentials:
        return public
    theirs = public.get("middlewares") or public.get("client_kwargs", {}).get("middlewares", ())
    return public | {"middlewares": (with_credentials, *theirs), "skip_instance_cache": True}


def _with_parameters(url: Any, parameters: Any) -> Any:
    """Replacing a parameter rewrites the whole query, so that is done only where the URL already has one of them."""
    added = url.with_query(parameters).query
    if any(name in url.query for name in added):
        return url.update_query(added)
    return url.extend_query(added)
