"""Runs the `command |` that Kaldi allows in place of a path."""

import contextlib
import os
import signal
import subprocess

from speech_datamodule.storage.blob import MemoryBlob
from speech_datamodule.util.errors import RowError

_TIMEOUT_SECONDS = 600


def is_command(location: str) -> bool:
    return location.endswith("|")


def command_output(location: str, folder: str) -> MemoryBlob:
    result = _run(location[:-1], folder)
    if not 0 <= result.returncode < 128:
        # A signal ended it. Some programs, such as ffmpeg, handle the signals that the shell was told to ignore.
        result = _run(location[:-1], folder)
    if result.returncode or not result.stdout:
        complaint = " ".join(result.stderr.decode(errors="replace").split())[-500:]
        raise RowError(f"the command failed with status {result.returncode}: {complaint!r}. Try it in {folder}")
    return MemoryBlob(result.stdout)


def _run(command: str, folder: str) -> "subprocess.CompletedProcess[bytes]":
    """Ignores the signals that a scheduler sends to all of a job's processes, so the step can finish and be saved."""
    with subprocess.Popen(
        f"trap '' TERM USR1 USR2; {command}",
        shell=True,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as shell:
        try:
            output, errors = shell.communicate(timeout=_TIMEOUT_SECONDS)
        except BaseException as error:
            # Killing only the shell would leave the programs of a pipeline running, and they ignore SIGTERM.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise RowError(f"the command did not finish in {_TIMEOUT_SECONDS} s. Try it in {folder}") from None
            raise
    return subprocess.CompletedProcess(command, shell.returncode, output, errors)
