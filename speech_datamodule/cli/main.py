"""Chooses the sub-command, and prints a user's mistake as one message."""

import sys

from speech_datamodule.cli import commands
from speech_datamodule.cli.help import COMMANDS, usage, version
from speech_datamodule.config.options import suggestion
from speech_datamodule.util.errors import DataError


def main() -> None:
    # sys.argv stays as it is: Lightning starts the other ranks from it.
    name, *overrides = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(version() if name == "--version" else usage())
        return
    if name not in COMMANDS:
        sys.exit(f"error: {_unknown_command(name)}\n\n{usage()}")
    try:
        getattr(commands, name)(overrides)
    except DataError as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if "by peer" not in str(error):
            raise
        sys.exit("This rank is stopping because another rank stopped. That rank's message is above.")


def _unknown_command(name: str) -> str:
    if "=" in name:
        # The override is not shown, since it may hold credentials.
        return "the command must come first, before the overrides."
    return f"there is no command {name!r}. {suggestion(name, [*COMMANDS, '--help', '--version'])}".strip()
