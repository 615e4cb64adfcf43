"""Folders in the cache for files that are needed only briefly. What a killed process leaves is removed by the next."""

import contextlib
import fcntl
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from speech_datamodule.util.errors import CacheError

_NAME = ".speech-datamodule-scratch"


@contextlib.contextmanager
def writing_in(cache_folder: Path) -> Iterator[None]:
    """A missing file is passed on as it is, since the cache may be deleted at any moment and callers then try again."""
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot write in {cache_folder}: {error}. Free some space, or set data.cache_dir to a writable folder."
        ) from error


@contextlib.contextmanager
def scratch_folder(cache_folder: Path) -> Iterator[Path]:
    folder = cache_folder / _NAME / uuid.uuid4().hex
    lock = folder.with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        with writing_in(cache_folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            # The lock comes first, so a folder whose lock is free has surely been abandoned.
            fcntl.flock(stack.enter_context(lock.open("a+b")), fcntl.LOCK_SH)
            stack.callback(_remove, folder)
            folder.mkdir()
        yield folder


def remove_abandoned(cache_folder: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in (cache_folder / _NAME).iterdir():
            if not folder.suffix and not is_held(folder.with_suffix(".lock")):
                _remove(folder)


def is_held(lock: Path) -> bool:
    """Whether a living process has a shared lock on the file."""
    try:
        with lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()
