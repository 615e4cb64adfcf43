"""Presents a split of binarized text as a table. Each line is a row, so the table stores nothing of its own."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.cache import Cache, file_version
from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.facts import Facts
from speech_datamodule.manifests.table import Table
from speech_datamodule.storage.indexed import IndexedSequences


class TextTable(Table):
    """`sides` has `target`, and may have `source` and `alignments`. `origins` are the user's files, for messages."""

    def __init__(
        self,
        name: str,
        sides: dict[str, IndexedSequences],
        origins: dict[str, Path],
        languages: dict[str, str],
        cache: Cache,
    ) -> None:
        self.name, self.manifest, self.sides, self.origins = name, origins["target"], sides, origins
        self.key = name
        self._languages, self._cache, self._length = languages, cache, len(sides["target"])
        self.columns, self.facts = {}, Facts()
        if len(set(map(len, sides.values()))) > 1:
            counts = " and ".join(f"{origins[side]} has {len(sequences)}" for side, sequences in sides.items())
            raise ManifestError(f"The numbers of lines differ: {counts}. Give each side one line for every pair.")
        if self._length == 0:
            raise ManifestError(f"{self.manifest} is empty. Add lines, or leave it out.")

    def __reduce__(self) -> tuple[Any, ...]:
        return TextTable, (self.name, self.sides, self.origins, self._languages, self._cache)

    def value(self, column: str, index: int) -> Any:
        return f"{self.name}:{index + 1}" if column == "id" else self._languages.get(column)

    def texts(self, column: str, indices: np.ndarray) -> Sequence[str]:
        return [self.value(column, index) or "" for index in indices.tolist()]

    def has(self, column: str) -> bool:
        return bool(self.value(column, 0))

    def categories(self, column: str) -> tuple[np.ndarray, list[str]]:
        return np.broadcast_to(np.int32(0), len(self)), [self._languages.get(column, "")]

    def content_digests(self) -> dict[str, str | None]:
        def checksum(sequences: IndexedSequences) -> str:
            return self._cache.value(
                "checksum", file_version(sequences.data), lambda: f"{zlib.crc32(sequences.content()):08x}"
            )

        return {side: checksum(sequences) for side, sequences in self.sides.items()}

    def describe(self, index: int) -> str:
        return f"{self.name}, line {index + 1}"
