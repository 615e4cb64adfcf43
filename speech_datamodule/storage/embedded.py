"""Audio that was inside a manifest, and has been copied to the cache."""

from pathlib import Path
from typing import Any

from speech_datamodule.cache import put_back
from speech_datamodule.mapping import mapped
from speech_datamodule.storage.blob import Blob, FileBlob, MemoryBlob


class EmbeddedAudio:
    """Reads from the file, which keeps no pages in this process. If the cache is deleted, it reads from a mapping."""

    def __init__(self, path: Path) -> None:
        self.path, self._content = path, mapped(path)

    def __reduce__(self) -> tuple[Any, ...]:
        self.put_back()
        return EmbeddedAudio, (self.path,)

    def put_back(self) -> None:
        put_back(self.path, self._content)

    def blob(self, offset: int, size: int | None) -> Blob:
        try:
            return FileBlob(str(self.path), offset, size)
        except FileNotFoundError:
            return MemoryBlob(self._content.slice(offset, size).to_pybytes())
