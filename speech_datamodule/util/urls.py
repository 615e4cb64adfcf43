"""Detects URLs, converts between file names and URLs, and removes secrets from URLs."""

import posixpath
import re
from urllib.parse import quote, unquote, urljoin

_SCHEME = re.compile(r"[\w+.:-]+://")
# With these protocols, the part before the @ is a container or a repository. A password may hold a slash.
_USER = re.compile(r"(?<!abfs)(?<!abfss)(?<!az)(?<!oci)(?<!github)://(?:[^/?\s]*|[^/?\s:\[]+:(?!\d*[/?])[^\s@]*)@")
_WITH_QUERY = re.compile(r"(?<![\w+.-])([\w+.-]*://[^\s?'\"]*)\?([^\s'\"]*)")
# What follows a query in `a.tar?signature=1:512:100` or `a.ark?signature=1:12[0:9]`.
_PLACE_IN_FILE = re.compile(r"(?::\d{1,18}){0,2}(?:\[[^\[\]]*\])?$")
_SCRIPTS = (".php", ".asp", ".aspx", ".ashx", ".cgi", ".jsp")
_NAMES_A_FILE = re.compile(r"(\w*_)?(id|file|filename|name|path)=", re.IGNORECASE)
_PART_OF_SIGNATURE = re.compile(
    r"[^=]*(sig|token|key|secret|auth|pass|cred|expir|policy|hmac)[^=]*=|(x-[^=]*|e|exp|ts|s[eprtv]|spr|sk\w+)=",
    re.IGNORECASE,
)
_LONGEST_PLAIN_VALUE = 20
_WORD = re.compile(r"[^\s'\"]*[^\s'\".,:;)]")
_AUTHORIZATION = re.compile(r"(authorization: *)[^'\"]+", re.IGNORECASE)
_EXTENSION = re.compile(r"\.[A-Za-z0-9]{1,8}$")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
# `as_sent` escapes all other characters that need it.
_SPECIAL = re.compile(r"[%#?\t\r\n]")
_HTTP_PARTS = re.compile(r"([^/]*//(?:[^/?#]*@)?)([^/?#]*)([^?#]*)(\?[^#]*)?")
_NOT_IN_PATH = re.compile(r"[^A-Za-z0-9._~!$&'()*+,;=:@/%-]|%(?![0-9A-Fa-f]{2})")
_NOT_IN_QUERY = re.compile(r"[^!-~]")


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and bool(_SCHEME.match(path))


def is_http(url: str) -> bool:
    """Only these URLs have escapes. Other file systems take a name as it is."""
    return url.startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Removes the user, password and query from any URL in the text."""
    text = _USER.sub("://", text)
    if is_url(text) and "?" in text:
        # A URL on its own may have spaces.
        return _without_query(*text.split("?", 1))
    return _WITH_QUERY.sub(lambda found: _without_query(*found.groups()), text)


def _without_query(url: str, query: str) -> str:
    is_part_of_name = not is_http(url) and "=" not in query and _EXTENSION.search(query)
    return f"{url}?{query}" if is_part_of_name else url


def without_signature(location: str) -> str:
    """Returns what stays of a URL or a relative path when its login and signature are renewed.

    In `a.wav?v=2` the path names the file, and the whole query goes. In `get?id=3&token=x`, the id stays.
    """
    path, mark, rest = _USER.sub("://", location).partition("?")
    if "=" not in rest and not (is_http(path) and mark):
        return path + mark + rest
    place = _PLACE_IN_FILE.findall(rest)[0]
    kept = list(filter(_may_name_a_file, rest.removesuffix(place).split("&")))
    name = re.sub(r".*://[^/]*", "", path)
    if _EXTENSION.search(name) and not name.endswith(_SCRIPTS):
        kept = []
    return f"{path}?{'&'.join(kept)}{place}" if kept else path + place


def _may_name_a_file(parameter: str) -> bool:
    if _PART_OF_SIGNATURE.match(parameter) or "=" not in parameter:
        return False
    if _NAMES_A_FILE.match(parameter):
        return True
    value = parameter.partition("=")[2]
    # A value with fields of its own is a CDN's token, as in `hdnts=exp=1~hmac=2`.
    return len(value) <= _LONGEST_PLAIN_VALUE and "=" not in value


def without_signatures(text: str) -> str:
    """Applies `without_signature` to each word of a text."""
    return _WORD.sub(lambda word: without_signature(word[0]), text) if "?" in text or "@" in text else text


def safe_to_show(message: str) -> str:
    """Every error and log line goes through this, since any cell or setting that it quotes may hold a secret."""
    if "?" in message or "@" in message:
        message = _WORD.sub(lambda word: without_secrets(without_signature(word[0])), message)
    return _AUTHORIZATION.sub(r"\1...", message)


def child_url(folder: str, name: str) -> str:
    """Returns the URL of the file in that folder with exactly that name or relative path."""
    return posixpath.join(folder, _SPECIAL.sub(lambda found: quote(found[0]), name) if is_http(folder) else name)


def as_sent(url: str) -> str:
    """Escapes only what an HTTP request cannot hold, since a signature may cover the URL exactly as it was written."""
    parts = _HTTP_PARTS.match(url)
    assert parts
    start, host, path, query = parts.groups("")
    if not host.isascii():
        import yarl

        host = yarl.URL(f"//{host}").raw_authority
    path = _NOT_IN_PATH.sub(_escaped, path)
    if "/." in path:
        # It is for the client to resolve `..`.
        path = urljoin("http://host", f"/.{path}").removeprefix("http://host")
    return start + host.lower() + path + _NOT_IN_QUERY.sub(_escaped, query)


def _escaped(found: re.Match[str]) -> str:
    return quote(found[0], errors="surrogateescape")


def name_in(url: str) -> str:
    """Returns the last part of a URL as a file name."""
    name = posixpath.basename(url)
    plain = unquote(name) if is_http(url) else name
    return name if "/" in plain or "\0" in plain else plain


def may_be_relative_url(name: str) -> bool:
    """Whether a path could also be written as in a URL: `a%20b.wav` or `a.wav?key=1`, but not `a#1.wav` or `5%.wav`."""
    start, *rest = re.split(r"[?#]", name, maxsplit=1)
    if not rest:
        return bool(_ESCAPE.search(name))
    return "=" in rest[0] or bool(_EXTENSION.search(start) and not _EXTENSION.search(rest[0]))
