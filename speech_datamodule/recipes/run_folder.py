"""Keeps the checkpoints of different `train` runs apart."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from speech_datamodule.errors import SettingsError
from speech_datamodule.options import PathLike
from speech_datamodule.outputs import explained
from speech_datamodule.reporting import log

CHECKPOINTS = "checkpoints"
# The workers of a run that was just killed hold its lock for a few seconds more.
_SECONDS_TO_WAIT = 10


@contextlib.contextmanager
def taken_over(folder: Path, resumed: PathLike | None) -> Iterator[None]:
    """Gives this run the folder's checkpoints, if it resumes from one of them. Otherwise they are moved aside."""
    lock = FileLock(folder / ".train.lock", timeout=_SECONDS_TO_WAIT)
    with contextlib.ExitStack() as stack:
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock)
            except Timeout:
                raise SettingsError(
                    f"Another run is training in {folder}. Give this one its own trainer.default_root_dir."
                ) from None
            if not _continues_in(folder, resumed) and any((folder / CHECKPOINTS).glob("*.ckpt")):
                _move_aside(folder / CHECKPOINTS)
        yield


def _continues_in(folder: Path, resumed: PathLike | None) -> bool:
    if resumed is None:
        return False
    path = Path(resumed)
    # Lightning keeps the checkpoint of a requeued SLURM job in the folder itself.
    home = folder if path.name.startswith("hpc_ckpt_") else folder / CHECKPOINTS
    return path.parent.resolve() == home.resolve()


def _move_aside(checkpoints: Path) -> None:
    names = (checkpoints.with_name(f"{CHECKPOINTS}-{number}") for number in itertools.count(1))
    moved = checkpoints.rename(next(name for name in names if not name.exists()))
    log.info(
        "Moved an earlier run's checkpoints to %s. To resume that run, set ckpt_path=%s.", moved, moved / "last.ckpt"
    )
