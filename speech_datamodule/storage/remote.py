"""Files by URL, through fsspec."""

import contextlib
import dataclasses
import errno
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from speech_datamodule.cache import atomic, digest
from speech_datamodule.errors import RowError, SettingsError
from speech_datamodule.options import Options
from speech_datamodule.storage.blob import Blob, MemoryBlob, require_array_size, slice_size
from speech_datamodule.storage.ranged import RangedBlob, Retried
from speech_datamodule.urls import without_secrets

# The cache is kept in folders of about this size, so that making room never lists much of it.
_CACHE_FOLDER_BYTES = 1 << 26
_MOST_SIZES_KEPT = 100_000


class _RangesIgnored(RowError):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remote(Options):
    """`storage_options` go to fsspec, and may be keyed by protocol. Nothing here is saved in a checkpoint."""

    key = "data.remote"

    storage_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    concurrency: int = 32
    cache_gigabytes: float | None = None

    def check(self) -> None:
        self.require_positive("concurrency", "cache_gigabytes")


class RemoteFiles:
    def __init__(self, options: Remote, cache_folder: Path) -> None:
        self.options, self._cache_folder = options, cache_folder / "remote"
        self._secrets: dict[str, tuple[str, str]] = {}
        self._file_systems: dict[tuple[int, str], Any] = {}
        self._sizes: dict[str, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file_systems": {}}

    def afresh(self) -> "RemoteFiles":
        """With the same access, and nothing remembered or kept of any file."""
        fresh = RemoteFiles(dataclasses.replace(self.options, cache_gigabytes=None), self._cache_folder.parent)
        fresh._secrets, fresh._file_systems = self._secrets, self._file_systems
        return fresh

    def hide(self, url: str) -> str:
        """The URL without its credentials. Requests to it, beside it or under it get them back."""
        parts, public = urlsplit(url), without_secrets(url)
        if public != url:
            scope = public.rpartition("/")[0] if "." in parts.path.rpartition("/")[2] else public.rstrip("/")
            secret = "".join(parts.netloc.rpartition("@")[:2]), f"?{parts.query}" if parts.query else ""
            # A signed URL holds for its own file alone, so that one keeps its own whatever its neighbours have.
            self._secrets[f"{scope}/"] = self._secrets[f"{public}/"] = secret
        return public

    @contextlib.contextmanager
    def request(self, url: str) -> Iterator[tuple[Any, str]]:
        """Yields the file system and the path. Every failure becomes an OSError that holds no credentials."""
        scope = max((scope for scope in self._secrets if f"{url}/".startswith(scope)), key=len, default="")
        user, query = self._secrets.get(scope, ("", ""))
        file_system = self._file_system(protocol := url.partition("://")[0])
        try:
            yield file_system, url.replace("://", f"://{user}", 1) + query
        except Exception as error:
            # Asked for a size over HTTP, fsspec calls every failure a missing file.
            raise _plain_error(
                (protocol.startswith("http") and isinstance(error, FileNotFoundError) and error.__cause__) or error
            ) from None

    def _file_system(self, protocol: str) -> Any:
        import fsspec

        if "::" in protocol:
            raise SettingsError(
                f"{protocol}:// is a chained URL. Give a plain one, and see data.remote.cache_gigabytes."
            )
        if (key := (os.getpid(), protocol)) not in self._file_systems:
            options = self.options.storage_options
            if options.keys() <= set(fsspec.available_protocols()):
                options = options.get(protocol, {})
            try:
                self._file_systems[key] = fsspec.filesystem(protocol, **options)
            except (ImportError, ValueError) as error:
                raise SettingsError(f"Cannot read {protocol}:// URLs: {error}. Install the `remote` extra.") from None
        return self._file_systems[key]

    def blob(self, url: str, offset: int, size: int | None, *, partly: bool, retried: Retried) -> Blob:
        """In one request, unless only a part is wanted or, as with a Kaldi matrix, its end is unknown."""
        if partly or (offset and size is None):
            try:
                return RangedBlob(
                    lambda start, count: self.read(url, offset + start, count),
                    slice_size(self.size(url), offset, None) if size is None else size,
                    retried,
                    [url, offset],
                )
            except _RangesIgnored:
                if offset:
                    raise
        require_array_size(size or 0)
        return MemoryBlob(self.read(url, offset, size))

    def size(self, url: str) -> int:
        if (size := self._sizes.get(url)) is None:
            if len(self._sizes) >= _MOST_SIZES_KEPT:
                self._sizes.clear()
            with self.request(url) as (file_system, path):
                size = self._sizes[url] = int(file_system.size(path))
        return size

    def read(self, url: str, offset: int, size: int | None) -> bytes:
        if not self.options.cache_gigabytes:
            return self._fetch(url, offset, size)
        budget, name = int(self.options.cache_gigabytes * 1e9), digest([url, offset, size])
        folders = max(1, budget // _CACHE_FOLDER_BYTES)
        path = self._cache_folder / str(folders) / str(int(name, 16) % folders) / name
        with contextlib.suppress(OSError):
            kept = path.read_bytes()
            if kept[:4] == zlib.crc32(kept[4:]).to_bytes(4, "big") and len(kept) > 4:
                os.utime(path)
                return kept[4:]
        content = self._fetch(url, offset, size)
        # A full disk costs only speed.
        with contextlib.suppress(OSError):
            _keep(path, zlib.crc32(content).to_bytes(4, "big") + content, budget // folders)
        return content

    def _fetch(self, url: str, offset: int, size: int | None) -> bytes:
        with self.request(url) as (file_system, path):
            content = (
                file_system.cat_file(path)
                if size is None
                else file_system.cat_file(path, start=offset, end=offset + size)
            )
        if size is None or len(content) == size:
            return content
        if len(content) > size:
            raise _RangesIgnored("the server ignores ranges. Use one that honours them, or copy the file here")
        slice_size(self.size(url), offset, size)
        raise OSError(errno.EIO, "the answer was cut short")


def _plain_error(error: BaseException) -> Exception:
    status, said = getattr(error, "status", None), without_secrets(f"{type(error).__name__}: {error}")[:200]
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "there is no such file")
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(errno.EACCES, "access is denied")
    if isinstance(error, TypeError) and "keyword argument" in said:
        return SettingsError(f"{said}. Fix data.remote.storage_options; for several protocols, key them by protocol.")
    return OSError(errno.EIO, said)


def _keep(path: Path, content: bytes, budget: int) -> None:
    """Makes room by removing what was used longest ago."""
    if len(content) > budget:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path.parent}.lock"):
        entries = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(path.parent))
        excess = sum(size for _, size, _ in entries) + len(content) - budget
        for _, size, oldest in entries:
            if excess > 0:
                os.unlink(oldest)
                excess -= size
        with atomic(path) as partial:
            partial.write_bytes(content)
