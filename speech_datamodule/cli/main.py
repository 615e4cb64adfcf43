"""Chooses the sub-command, and prints a user's mistake as one message."""

import sys

from speech_datamodule.cli import commands
from speech_datamodule.errors import DataError

_COMMANDS = {
    "train": commands.train,
    "prepare": commands.prepare,
    "check": commands.check,
    "inspect": commands.inspect,
    "replay": commands.replay,
    "pack": commands.pack,
    "binarize": commands.binarize,
    "normalize": commands.normalize,
}


def _usage() -> str:
    listed = "\n".join(f"  {name:<10} {command.__doc__}" for name, command in _COMMANDS.items())
    return (
        f"usage: speech-datamodule COMMAND [key=value ...]\n\n{listed}\n\n"
        "Add --help after a command and its overrides to see every key with its value."
    )


def main() -> None:
    # sys.argv stays as it is: Lightning starts the other ranks from it.
    name, *overrides = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return
    if name not in _COMMANDS:
        sys.exit(f"error: there is no command {name!r}.\n\n{_usage()}")
    try:
        _COMMANDS[name](overrides)
    except DataError as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if "by peer" not in str(error):
            raise
        sys.exit("This rank stops because another did. Its message is above.")
