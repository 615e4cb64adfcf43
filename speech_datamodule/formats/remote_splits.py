"""Finds the files that a split's URL refers to, by the rules that `splits.py` has for local names."""

import dataclasses
import fnmatch
import glob
import posixpath
import re
from collections.abc import Sequence
from typing import Literal
from urllib.parse import unquote

from speech_datamodule.formats.readers.datasets import INFO, SPLITS, STATE
from speech_datamodule.formats.readers.kaldi_folder import is_scp
from speech_datamodule.formats.readers.lhotse_shar import SHAR_CUTS
from speech_datamodule.formats.readers.nemo import SHARDED
from speech_datamodule.formats.reading import SUFFIXES
from speech_datamodule.formats.splits import (
    MANIFESTS_INSIDE,
    PATTERN_SUFFIXES,
    SHARD_SUFFIXES,
    TABLES_INSIDE,
    expand_braces,
    hub_pattern,
    matching_names,
    require_every_shard,
    require_one_split,
)
from speech_datamodule.storage.listing import Listings, is_folder
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.util.errors import DeniedError, ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import child_url, is_http, name_in

_SHARD_FORMATS = {".parquet": "parquet", ".tar": "webdataset"}


@dataclasses.dataclass(frozen=True)
class Found:
    """`url` is a file, a pattern, or a folder with a slash at its end. `files` are the manifests or shards."""

    kind: Literal["manifests", "tars", "audio file", "audio tree"]
    url: str
    files: Sequence[str] = ()
    # The folders beside the manifest that its reader looks for.
    subfolders: Sequence[str] = ()


def find_split(listings: Listings, url: str, scps: Sequence[str], wanted_format: object) -> Found:
    """A folder is listed only if no file has the name, since many servers do not allow it."""
    is_named = not _has_wildcard(url)
    if is_named and url.endswith(".tar"):
        return Found("tars", url, expand_braces(url))
    if is_named and is_named_as_sound(url):
        return Found("audio file", url)
    denials = []
    for candidate in (candidates := [] if "*" in url else _candidates(url, scps)):
        try:
            if candidate.endswith(".parquet") and _is_listed_folder(listings, candidate):
                return _in_folder(listings, candidate, wanted_format)
            if _is_there(listings, candidate):
                return _of_files(candidate, expand_braces(candidate))
        except DeniedError as error:
            if candidate != url and not listings.denies_what_it_lacks(posixpath.dirname(candidate)):
                raise
            # A web server denies a folder that has no index page.
            if candidate != url or len(candidates) == 1:
                denials.append(error)
    if found := _by_listing(listings, url, wanted_format):
        return found
    raise denials[0] if denials else _not_found(listings, url)


def _has_wildcard(url: str) -> bool:
    path = url.split("/", 3)[3:] or [""]
    return glob.has_magic(unquote(path[0]) if is_http(url) else path[0])


def split_pattern(listings: Listings, url: str) -> tuple[str, list[str]]:
    """Returns the folder that a pattern starts from, and its parts below that. A plain URL has no parts."""
    folder, parts = url.rstrip("/"), list[str]()
    # A folder may have a ? or a [ in its own name.
    while _has_wildcard(folder) and ("*" in folder or not listings.entries(folder)):
        folder, parts = posixpath.dirname(folder), [name_in(folder), *parts]
    return folder, parts if any(map(glob.has_magic, parts)) else []


def must_be_local(url: str, what: str) -> ManifestError:
    return ManifestError(
        f"{url} is {what}, which cannot be read by URL. Copy it to a local disk, or pack it and name the pack."
    )


def _candidates(url: str, scps: Sequence[str]) -> list[str]:
    if url.endswith((*SUFFIXES, ".tar")) or is_scp(url) or is_named_as_sound(url):
        return [url]
    inside = [posixpath.join(url, name) for name in (*MANIFESTS_INSIDE, *scps)]
    # Adding a suffix to the name of a host or a bucket would name a different one.
    if url.endswith("/") or url.count("/") < 3:
        return inside
    return [*(url + suffix for suffix in SUFFIXES), *inside, url]


def _is_listed_folder(listings: Listings, url: str) -> bool:
    """Spark and Dask write a folder of shards under the name of one file."""
    details = listings.details(expand_braces(url)[0])
    return bool(details and (is_folder(details) or details.get("is_page")) and listings.entries(url))


def _is_there(listings: Listings, url: str) -> bool:
    first = expand_braces(url)[0]
    if not listings.is_file(first):
        return False
    # Asked for a folder, a web server gives its index page.
    return first.endswith(SUFFIXES) or is_scp(first) or not (listings.details(first) or {}).get("is_page")


def _of_files(url: str, files: Sequence[str]) -> Found:
    if is_named_as_sound(url):
        return Found("audio file", url)
    return Found("tars" if files[0].endswith(".tar") else "manifests", url, files)


def _by_listing(listings: Listings, url: str, wanted_format: object) -> Found | None:
    if "*" not in url and listings.entries(url):
        return _in_folder(listings, url.rstrip("/"), wanted_format)
    folder, name = posixpath.dirname(url), name_in(url)
    if url.endswith(PATTERN_SUFFIXES):
        names = matching_names(url, name, _file_names(listings, folder))
        return _of_files(url, [child_url(folder, name) for name in names]) if names else None
    start, pattern = split_pattern(listings, url)
    if pattern:
        return Found("audio tree", url) if listings.entries(start) else None
    for place in [folder, posixpath.join(folder, "data")] if name and url.count("/") > 2 else []:
        for suffix in SHARD_SUFFIXES:
            if names := sorted(fnmatch.filter(_file_names(listings, place), hub_pattern(name, suffix))):
                require_every_shard(place, names)
                shards = [child_url(place, shard) for shard in names]
                return _of_files(child_url(place, f"{glob.escape(name)}-*{suffix}"), shards)
    return None


def _in_folder(listings: Listings, folder: str, wanted_format: object) -> Found:
    names = _file_names(listings, folder)
    subfolders = (listings.entries(folder) or {}).keys() - set(names)

    def these(chosen: Sequence[str]) -> Found:
        return _of_files(f"{folder}/", [child_url(folder, name) for name in chosen])

    if wanted_format == "audio":
        return Found("audio tree", f"{folder}/")
    if callable(wanted_format):
        raise must_be_local(folder, "a folder for a reader of your own")
    if {"txt", "wav"} <= subfolders and fnmatch.filter(_file_names(listings, f"{folder}/txt"), "*.yaml"):
        raise must_be_local(folder, "a MuST-C folder")
    if "transcripts.txt" in names and "audio" in subfolders:
        raise must_be_local(folder, "an MLS folder")
    if any(map(SHAR_CUTS.fullmatch, names)) and fnmatch.filter(names, "*.tar"):
        raise must_be_local(folder, "a Shar folder")
    if SPLITS in names or {STATE, INFO} <= set(names):
        return these([name for name in names if re.fullmatch(r"(state|data.*)\.(json|arrow)", name)])
    for suffix, kind in _SHARD_FORMATS.items():
        if wanted_format in ("auto", kind) and (shards := fnmatch.filter(names, f"*{suffix}")):
            require_one_split(folder, shards, suffix)
            return these(shards)
    if table := next((name for name in TABLES_INSIDE if name in names), None):
        return Found("manifests", url := child_url(folder, table), [url], sorted(subfolders & {"wav", "wavs"}))
    if name_in(folder) == SHARDED and (manifests := fnmatch.filter(names, "manifest_*.json")):
        return these(manifests)
    if wanted_format != "auto":
        raise ManifestError(f"{folder} holds no {wanted_format} files. Check the URL, and data.manifest.format.")
    return Found("audio tree", f"{folder}/")


def _file_names(listings: Listings, folder: str) -> list[str]:
    return sorted(name for name, details in (listings.entries(folder) or {}).items() if not is_folder(details))


def _not_found(listings: Listings, url: str) -> ManifestError:
    start, pattern = split_pattern(listings, url)
    folder = start if pattern else posixpath.dirname(url)
    if url.count("/") < 3 or (entries := listings.entries(folder)) is None or name_in(url) in entries:
        return ManifestError(
            f"There is no manifest at {url}, and the folder is missing, empty or cannot be listed. Check the URL and "
            "the credentials. Without a listing, shards must be named, as in s-{000..009}.tar, and loose files need a "
            "manifest or a pack."
        )
    if pattern:
        return ManifestError(f"No file matches {url}. Check the URL. For shards, only its last part can be a pattern.")
    present = [name for name in _file_names(listings, folder) if name.endswith(SUFFIXES)]
    hint = f" That folder has {name_some(present, most=12)}." if present else ""
    return ManifestError(f"There is no manifest at {url}.{hint} Check data.root and the split's name.")
