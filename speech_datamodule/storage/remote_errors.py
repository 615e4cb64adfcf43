"""Turns the errors of fsspec's many clients into a few plain ones, which hold no credentials."""

import errno
import re

from speech_datamodule.storage.credentials import Access, texts_in
from speech_datamodule.storage.proxies import proxy_variables, variable_for
from speech_datamodule.storage.throttling import response_in
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import is_http, is_url, without_secrets

_SHORTEST_KEY = 8
# From FTP, SFTP and Google Cloud Storage, whose errors hold no status.
_DENIALS = ("error_perm: 530", "AuthenticationException", "OSError: Forbidden")


def plain_error(error: BaseException, access: Access, server: str) -> Exception:
    status = response_in(error)[0]
    said = without_escaped_query(without_secrets(f"{type(error).__name__}: {error}"))
    for text in texts_in(access.options):
        if len(text.strip()) >= _SHORTEST_KEY and not is_url(text):
            said = said.replace(text.strip(), "...")
    said = said[:200]
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "there is no such file")
    if isinstance(error, PermissionError) or status in (401, 403) or said.startswith(_DENIALS):
        hint = "Renew its signature or data.remote.storage_options, which checkpoints and tables do not keep"
        if access.is_withheld(server):
            hint = f"If your credentials are for {server} too, list it in data.remote.credentials_for"
        return PermissionError(errno.EACCES, f"access is denied{route_to(server)}. {hint}")
    if isinstance(error, TypeError) and "keyword argument 'middlewares'" in said:
        return SettingsError("This aiohttp is too old. Install the `remote` extra.")
    if isinstance(error, TypeError) and "keyword argument" in said:
        return SettingsError(f"{said}. Fix data.remote.storage_options; for several protocols, key them by protocol.")
    if isinstance(error, TimeoutError) or type(error).__name__ == "FSTimeoutError":
        said = "the request timed out"
    return OSError(errno.EIO, said + route_to(server))


def route_to(server: str) -> str:
    """A proxy's refusal looks like the server's."""
    key = is_http(server) and variable_for(server, proxy_variables())
    return f" (through the proxy in {key}_proxy, which no_proxy can turn off)" if key else ""


def without_escaped_query(text: str) -> str:
    """A signature is still a secret where it was tried as part of a name."""
    return re.sub(r"%3F[^\s'\"]*=[^\s'\"]*", "%3F...", text)
