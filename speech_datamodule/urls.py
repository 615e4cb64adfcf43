"""Detects URLs, converts between file names and URLs, and removes secrets from URLs."""

import posixpath
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[\w+.:-]+://")
# In an Azure URL, the part before the @ is the container, which is not a secret.
_USER = re.compile(r"(?<!abfs)(?<!abfss)(?<!az)://[^/\s]*@")
_WITH_QUERY = re.compile(r"([\w+.-]*://[^\s?'\"]*)\?([^\s'\"]*)")
_EXTENSION = re.compile(r"\.[A-Za-z0-9]{1,8}$")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
# The HTTP client escapes all other characters itself.
_SPECIAL = re.compile(r"[%#?\t\r\n]")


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


def without_signature(name: str) -> str:
    """Removes the query from a relative path such as `a.wav?signature=1`."""
    return re.sub(r"(\.[A-Za-z0-9]{1,8})\?[^/=]*=.*", r"\1", name)


def child_url(folder: str, name: str) -> str:
    """Returns the URL of the file in that folder with exactly that name or relative path."""
    return posixpath.join(folder, _SPECIAL.sub(lambda found: quote(found[0]), name) if is_http(folder) else name)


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
