"""Every file that a user asks for is written through here. Only our own earlier output is ever replaced."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from speech_datamodule.config.options import PathLike
from speech_datamodule.util.cache import atomic
from speech_datamodule.util.errors import DataError, SettingsError

_BLOCK_BYTES = 1 << 20


class Kind(NamedTuple):
    """How to know an earlier output.

    Where the content cannot show that, or users edit it, the kind `is_signed`: a hidden file beside it holds its
    checksum. `recognises` is then asked only about a file that has none.
    """

    name: str
    recognises: Callable[[Path], bool] = lambda path: False
    is_signed: bool = False

    def is_ours(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if self.is_signed and signature_file(path).exists():
            return signature_file(path).read_bytes() == _signature(path)
        return self.recognises(path)


class Output(NamedTuple):
    path: Path
    kind: Kind
    content: bytes


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_BLOCK_BYTES)))

    return recognises


def readable_by(read: Callable[[Path], object]) -> Callable[[Path], bool]:
    def recognises(path: Path) -> bool:
        try:
            read(path)
        except DataError:
            return False
        return True

    return recognises


def is_among(path: Path, files: Iterable[PathLike]) -> bool:
    return path.exists() and any(os.path.exists(file) and path.samefile(file) for file in files)


def require_replaceable(path: Path, kind: Kind, inputs: Iterable[PathLike] = (), content: bytes | None = None) -> None:
    """Raises if writing `path` would lose anything. Call it before the work, with the new `content` if it is known."""
    with explained(path):
        if not path.exists():
            return
        is_input = is_among(path, inputs)
        if not is_input and (_holds(path, b"") or kind.is_ours(path)):
            return
        # Last, since another rank of the same script may have just written it.
        if content is not None and _holds(path, content):
            return
    if is_input:
        raise SettingsError(f"{path} is an input, and would be overwritten. Choose another output.")
    raise SettingsError(f"{path} would be overwritten, but it is not {kind.name}. Move it, or choose another output.")


@contextlib.contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            yield partial
        if kind.is_signed:
            _sign(path)


def write_outputs(*outputs: Output) -> None:
    """Writes none of them if one may not be replaced."""
    for path, kind, content in outputs:
        require_replaceable(path, kind, content=content)
    for path, kind, content in outputs:
        if not _holds(path, content):
            with replacing(path, kind) as partial:
                partial.write_bytes(content)


def staged(manifest: Path) -> Path:
    """Where a manifest is written, beside the files that it names, so that the earlier ones stay usable meanwhile."""
    return manifest.with_name(f".{manifest.name}.partial") / manifest.name


def move_into_place(manifest: Path, obsolete: Iterable[Path] = (), beside: Sequence[Output] = ()) -> None:
    """Moves in what was staged. The manifest goes first and comes last, so it never names old and new files at once."""
    folder = staged(manifest).parent
    for path in (manifest, *obsolete):
        path.unlink(missing_ok=True)
        signature_file(path).unlink(missing_ok=True)
    write_outputs(*beside)
    for name in os.listdir(folder):
        if name != manifest.name:
            os.replace(f"{folder}/{name}", f"{manifest.parent}/{name}")
    os.replace(staged(manifest), manifest)
    _sign(manifest)
    folder.rmdir()


@contextlib.contextmanager
def explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Check the folder and its free space.") from error


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _sign(path: Path) -> None:
    with atomic(signature_file(path)) as partial:
        partial.write_bytes(_signature(path))


def signature_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def _signature(path: Path) -> bytes:
    """The format's version, and the checksum."""
    value = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value.update(block)
    return f"1 {value.hexdigest()}\n".encode()
