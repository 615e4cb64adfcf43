"""Manifests and shards by URL. A manifest is copied into the cache, and then read like any other."""

import contextlib
import functools
import posixpath
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from speech_datamodule.cache import Cache, digest, file_version
from speech_datamodule.errors import DeniedError, ManifestError, RowError
from speech_datamodule.manifests.caching import cached_table
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.formats import SUFFIXES, read_speech_manifest
from speech_datamodule.manifests.guessing import notes_on_unused
from speech_datamodule.manifests.kaldi_folder import FILES_BESIDE_SCP, scp_names
from speech_datamodule.manifests.lhotse import name_of_other_half
from speech_datamodule.manifests.nemo import nemo_manifests, nemo_shards, read_nemo, tar_folder
from speech_datamodule.manifests.recognising import recognise
from speech_datamodule.manifests.side_files import LABEL_SUFFIXES
from speech_datamodule.manifests.splits import MANIFESTS_INSIDE, expand_braces
from speech_datamodule.manifests.table import Table
from speech_datamodule.manifests.tar_shards import read_webdataset
from speech_datamodule.parallel import map_in_order
from speech_datamodule.reporting import log
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RemoteFiles

_VERSION_FIELDS = ("size", "ETag", "LastModified", "Last-Modified", "mtime", "generation", "Content-MD5")


class RemoteManifests:
    """Nothing here lists a folder, which many servers do not allow."""

    def __init__(self, files: RemoteFiles, cache: Cache, retries: int) -> None:
        self._files, self._cache = files, cache
        self._locator = Locator(["."], retries=retries, remote=files.afresh())
        self._copy = functools.cache(self._fetch)

    def file(self, url: str) -> Path | None:
        """A local copy under the same name, or None if there is no such file."""
        folder, name = posixpath.split(url)
        path = self._mirror(folder, [name]) / name
        return path if path.exists() else None

    def table(
        self, name: str, url: str, options: Manifest, wants_audio: bool, label_file: Callable[[str], Path | None]
    ) -> Table:
        """`label_file` is given the manifest's folder."""
        if url.endswith(".tar"):
            shards = expand_braces(url)
            key = self._shard_versions(shards), dict(options.columns)
            return cached_table(self._cache, name, url, lambda _: read_webdataset(shards, options, self._open), key, [])
        url = self._find(url, scp_names(options.kaldi_source, wants_audio))
        folder, file_name = posixpath.split(url)
        local = self._mirror(folder, [*expand_braces(file_name), *_companions(file_name)])
        path = local / file_name
        try:
            kind = recognise(path, options) if options.format == "auto" else options.format
            if kind == "nemo":
                return self._nemo_table(name, url, path, options)
            if kind == "wav2vec":
                labels = [Path(file_name).with_suffix(suffix).name for suffix in LABEL_SUFFIXES]
                path = (local := self._mirror(folder, [file_name, *labels])) / file_name
            table = read_speech_manifest(self._cache, name, path, options, wants_audio, label_file(folder))
        except ManifestError as error:
            raise ManifestError(str(error).replace(str(local), folder)) from error
        return Table(name, url, table.cached)

    def _nemo_table(self, name: str, url: str, path: Path, options: Manifest) -> Table:
        """Its tars are indexed where they are."""

        def read(_: object) -> Reading:
            columns, facts = read_nemo(path, options, folder, self._open)
            facts.notes += notes_on_unused((columns, facts))
            return columns, facts

        folder, version = posixpath.dirname(url), list(map(file_version, nemo_manifests(path)))
        shards = self._cache.value("shards", version, lambda: nemo_shards(path))
        urls = [posixpath.join(tar_folder(folder), shard) for shard in shards]
        return cached_table(
            self._cache, name, url, read, [url, version, self._shard_versions(urls), dict(options.columns)], []
        )

    def _find(self, url: str, scps: Sequence[str]) -> str:
        candidates = [url]
        if not url.endswith((*SUFFIXES, ".scp")):
            candidates = [url + suffix for suffix in SUFFIXES]
            candidates += [posixpath.join(url, name) for name in (*MANIFESTS_INSIDE, *scps)]
        denials = []
        for candidate in candidates:
            try:
                if self._copy(expand_braces(candidate)[0]):
                    return candidate
            except DeniedError as error:
                denials.append(error)
        if denials:
            raise denials[0]
        raise ManifestError(
            f"There is no manifest at {url}. Check the URL. Shards must be named, as in s-{{000..009}}.tar, "
            "and a folder of loose files must be packed."
        )

    def _mirror(self, folder: str, names: Sequence[str]) -> Path:
        """A local folder with those of the files that exist. Readers go by a file's name and by its neighbours."""
        copies, denied = {}, []
        for name in names:
            try:
                if copy := self._copy(posixpath.join(folder, name)):
                    copies[name] = copy
            except DeniedError:
                denied.append(name)
        if denied:
            log.warning("Access to %s in %s is denied, which is taken to mean absent.", ", ".join(denied), folder)
        mirror = self._cache.folder / f"mirror-{digest({name: copy.name for name, copy in copies.items()})}"
        mirror.mkdir(parents=True, exist_ok=True)
        for name, copy in copies.items():
            with contextlib.suppress(FileExistsError):
                (mirror / name).symlink_to(Path("..", copy.name))
        return mirror

    def _fetch(self, url: str) -> Path | None:
        def download() -> bytes | None:
            with contextlib.suppress(FileNotFoundError), self._files.request(url) as (file_system, path):
                return file_system.cat_file(path)
            return None

        def write(path: Path) -> None:
            whole = self._locator.retrying(url, download) if content is None else content
            if whole is None:
                raise ManifestError(f"{url} was removed while it was being read. Check what else writes there.")
            path.write_bytes(whole)

        version, content = self._version(url), None
        # A server that tells only the size cannot show that the file is unchanged, so it is fetched to see.
        if len(version) <= 1 and (content := self._locator.retrying(url, download)) is None:
            return None
        return self._cache.file("copy", [url, version, zlib.crc32(content or b"")], ".bytes", write)

    def _version(self, url: str) -> dict[str, str]:
        with contextlib.suppress(OSError, RowError), self._files.request(url) as (file_system, path):
            details = file_system.info(path, refresh=True) if url.startswith("s3") else file_system.info(path)
            return {field: str(details[field]) for field in _VERSION_FIELDS if field in details}
        return {}

    def _shard_versions(self, urls: Sequence[str]) -> list[Any]:
        """An index of offsets must never outlive its tar, and members in another order leave the size as it was."""

        def version_of(url: str) -> list[Any]:
            if len(version := self._version(url)) > 1:
                return [url, version]
            with self._open(url) as file:
                return [url, file.read(1 << 12).hex(), file.seek(0, 2)]

        return list(map_in_order(version_of, urls, self._files.options.concurrency))

    @contextlib.contextmanager
    def _open(self, url: str) -> Iterator[Any]:
        with self._locator.retrying(url, lambda: self._locator.blob(url, partly=True)) as blob:
            yield blob.for_decoder()


def _companions(name: str) -> Sequence[str]:
    """The files that a reader may look for beside this one."""
    return FILES_BESIDE_SCP if name.endswith(".scp") else [name_of_other_half(name)]
