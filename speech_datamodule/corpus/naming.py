"""Turns what a user wrote for `train`, `val`, `test` or `predict` into named sources."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from speech_datamodule.corpus.paths import Paths
from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.selection import needs_seconds
from speech_datamodule.manifests.splits import split_names
from speech_datamodule.source import Source
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.urls import without_signature


def sources_of(role: str, given: Any, paths: Paths) -> list[Source]:
    """Several audio files become one source, not one each. Credentials are removed from every source."""
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    items = list(given) if is_list else [given]
    if not any(isinstance(item, Source | Mapping | pa.Table) for item in items):
        items = list(split_names(role, given, paths.root))
    sources = [_without_credentials(Source.of(item), paths) for item in items]
    files = [one for one in sources if one.is_only_a_name and is_named_as_sound(str(one.path))]
    if len(files) > 1:
        place = sources.index(files[0])
        sources = [one for one in sources if not (one.is_only_a_name and is_named_as_sound(str(one.path)))]
        sources.insert(place, Source([str(one.path) for one in files]))
    for source in sources:
        # Parse the condition now, so that a mistake in it is reported before any manifest is read.
        needs_seconds(source)
    return sources


def named(role: str, sources: Sequence[Source]) -> list[Source]:
    """Names each source. If different sources would get the same default name, the later ones are numbered: a, a#2."""
    by_name: dict[str, Source] = {}
    result = []
    for source in sources:
        number = 1
        name = first = str(source.name or _default_name(source))
        while by_name.setdefault(name, source) != source:
            if source.name:
                raise SettingsError(f"Two different sources in data.{role} are named {name!r}. Rename one.")
            name = f"{first}#{(number := number + 1)}"
        result.append(dataclasses.replace(source, name=name))
    return result


def members(source: Source) -> dict[str, Source]:
    """Returns a source for each manifest in a named source, by a key that tells them apart."""
    if not (manifests := _manifests_in(source)):
        return {str(source.name): source}
    return {f"{source.name}: {path}": dataclasses.replace(source, path=path) for path in manifests}


def _manifests_in(source: Source) -> list[str]:
    """Returns the items of a list of manifests. Any other source has none."""
    paths = source.path
    if not isinstance(paths, list | tuple) or any(is_named_as_sound(without_signature(str(one))) for one in paths):
        return []
    return list(map(str, paths))


def _default_name(source: Source) -> str:
    if isinstance(source.path, str):
        return source.path
    return "table" if is_table(source) else "+".join(_manifests_in(source)) or "files"


def is_table(source: Source) -> bool:
    return isinstance(source.path, pa.Table)


def _without_credentials(source: Source, paths: Paths) -> Source:
    path: Any = source.path
    if not is_table(source):
        path = paths.without_credentials(path) if isinstance(path, str) else list(map(paths.without_credentials, path))
    return dataclasses.replace(source, path=path, root=source.root and paths.without_credentials(str(source.root)))
