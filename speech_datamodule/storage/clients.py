"""Chooses the options with which fsspec's file system for a URL is made. The user's own come first."""

import functools
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from speech_datamodule.storage.credentials import options_in_url
from speech_datamodule.storage.proxies import proxy_variables, through_proxy
from speech_datamodule.storage.throttling import require_not_busy
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import as_sent

# These log in to the URL's host, and their one connection serves one thread at a time.
ONE_CONNECTION = ("ftp", "sftp", "ssh")
_HTTP = ("http", "https")
_S3 = ("s3", "s3a")
_GOOGLE = ("gs", "gcs")
# The options that say which storage is read, and not who reads it.
_PLACES = ("host", "port", "account_name", "org", "repo", "sha")
_CONNECT_SECONDS = 30
_SILENT_SECONDS = 60
# We limit the requests ourselves. A full pool would hang a reader that has several streams open.
_MOST_CONNECTIONS = 1 << 16
# With less, aiohttp pauses and resumes several times for one row.
_BUFFER_BYTES = 1 << 19

_protocols_used: set[str] = set()


def named_by(protocol: str, host: str, query: str) -> dict[str, Any]:
    """Returns the options that a URL itself gives, such as its account. `host` may have a login and a port."""
    if protocol in _HTTP:
        return {}
    if protocol not in ONE_CONNECTION:
        return options_in_url(f"{protocol}://{host}/{query}")
    parts = urlsplit(f"//{host}")
    names = {"username": parts.username, "password": parts.password}
    given = {"host": parts.hostname, "port": parts.port} | {key: unquote(name or "") for key, name in names.items()}
    return {key: value for key, value in given.items() if value}


def make_client(protocol: str, named: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """`named` are the URL's options, and `given` the user's."""
    import fsspec

    if "::" in protocol:
        raise SettingsError(f"{protocol}:// is a chained URL. Give a plain one, and see data.remote.cache_gigabytes.")
    for key in _PLACES:
        if named.get(key) and given.get(key) and str(named[key]).lower() != str(given[key]).lower():
            raise SettingsError(
                f"A {protocol}:// URL has the {key} {named[key]}, but data.remote.storage_options has {given[key]}. "
                "Make them the same, or leave it out of the options."
            )
    try:
        client = fsspec.filesystem(protocol, **_with_ours(protocol, {**named, **given}))
    except ImportError as error:
        remedy = "Install the `remote` extra for HTTP and S3, or else the protocol's own package"
        raise SettingsError(f"Cannot read {protocol}:// URLs: {error}. {remedy}.") from None
    except ValueError as error:
        remedy = "Check the URL and data.remote.storage_options"
        raise SettingsError(f"Cannot read {protocol}:// URLs: {error}. {remedy}.") from None
    if "account_name" in named:
        _require_account(named["account_name"], client)
    _protocols_used.add(protocol)
    if protocol in _S3 and hasattr(client, "s3"):
        client.s3.meta.events.register_first("needs-retry.s3", _leave_s3_throttling_to_us, unique_id=__name__)
    return client


def forking_may_hang() -> bool:
    """gcsfs opens a gRPC channel. A forked process hangs when it collects one that it has inherited."""
    if _protocols_used.intersection(_GOOGLE):
        return True
    # A logger or a checkpoint may have opened one too.
    file_system = getattr(sys.modules.get("gcsfs"), "GCSFileSystem", None)
    return "grpc" in sys.modules and bool(getattr(file_system, "_cache", None))


def _require_account(named: str, client: Any) -> None:
    """Azure's client goes by a connection string or by `account_host`, whatever account it is given."""
    reached = getattr(getattr(client, "service_client", None), "account_name", None)
    # A private link adds a label to the account's name.
    if reached and reached.partition(".")[0].lower() != named.partition(".")[0].lower():
        raise SettingsError(
            f"A URL names the Azure account {named}, but {reached} would be read. Correct the URL, or else "
            "connection_string or account_host in data.remote.storage_options, or AZURE_STORAGE_CONNECTION_STRING."
        )


def _with_ours(protocol: str, options: dict[str, Any]) -> dict[str, Any]:
    if protocol in _HTTP:
        return _for_http(options)
    if protocol in _GOOGLE:
        return _for_google(options)
    if protocol in _S3:
        # s3fs continues a broken download only if it is not split into parts.
        config = {"max_pool_connections": _MOST_CONNECTIONS, **(options.get("config_kwargs") or {})}
        return {"max_concurrency": 1, **options, "config_kwargs": config}
    if protocol in ONE_CONNECTION:
        return {**options, "skip_instance_cache": True}
    return options


def _for_http(options: Mapping[str, Any]) -> dict[str, Any]:
    session = dict(options.get("client_kwargs") or {})
    if "get_client" not in options:
        session = {"timeout": _timeout(), "requote_redirect_url": False, "read_bufsize": _BUFFER_BYTES, **session}
        options = {**options, "get_client": _new_session}
    # A request's middlewares replace the session's.
    theirs = options.get("middlewares") or session.get("middlewares", ())
    middlewares = (_escaping_redirects, *_proxying(session), *theirs)
    return {"encoded": True, **options, "client_kwargs": session, "middlewares": middlewares}


async def _new_session(**options: Any) -> Any:
    import aiohttp

    if not options.get("connector"):
        options["connector"] = aiohttp.TCPConnector(limit=_MOST_CONNECTIONS)
    return aiohttp.ClientSession(**options)


def _for_google(options: Mapping[str, Any]) -> dict[str, Any]:
    session = dict(options.get("session_kwargs") or {})
    session["middlewares"] = (_leave_throttling_to_us, *_proxying(session), *session.get("middlewares", ()))
    return {"requests_timeout": session.get("timeout") or _timeout(), **options, "session_kwargs": session}


def _timeout() -> Any:
    """aiohttp's default limits a whole download, however steadily it comes."""
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)


def _proxying(session: Mapping[str, Any]) -> list[Any]:
    variables = proxy_variables()
    if "trust_env" in session or variables.keys().isdisjoint([*_HTTP, "all"]):
        return []
    return [functools.partial(through_proxy, variables)]


async def _escaping_redirects(request: Any, send: Any) -> Any:
    """A redirect is followed as it was written too, but it may hold a space."""
    written = str(request.url)
    sent = as_sent(written)
    if sent != written:
        request.url = type(request.url)(sent, encoded=True)
    return await send(request)


async def _leave_throttling_to_us(request: Any, send: Any) -> Any:
    """The retries of gcsfs and botocore ignore Retry-After, and draw from the global random generator."""
    response = await send(request)
    try:
        require_not_busy(response.status, response.headers)
    except Exception:
        response.close()
        raise
    return response


def _leave_s3_throttling_to_us(response: Any = None, **_: Any) -> None:
    if response is not None:
        require_not_busy(response[0].status_code, response[0].headers)
