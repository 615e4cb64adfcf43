"""Turns the flags of PaddleSpeech's normalize.py into our overrides."""

import argparse

from speech_datamodule.errors import SettingsError
from speech_datamodule.options import suggestion

_PATHS = {
    "metadata": "metadata",
    "dumpdir": "output",
    "feats-stats": "stats",
    "phones-dict": "phones",
    "speaker-dict": "speakers",
}
_BLANKS = dict.fromkeys(["true", "t", "yes", "y", "1"], "syllable") | dict.fromkeys(
    ["false", "f", "no", "n", "0"], "none"
)


def as_overrides(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(prog="speech-datamodule normalize", add_help=False)
    for flag, key in _PATHS.items():
        parser.add_argument(f"--{flag}", dest=key)
    parser.add_argument("--skip-wav-copy", dest="copy_waves", action="store_const", const="false")
    parser.add_argument("--add-blank", dest="blank", type=str.lower, choices=_BLANKS)
    parser.add_argument("--verbose")
    flags, overrides = parser.parse_known_args(arguments)
    if unknown := [argument for argument in overrides if argument.startswith("--") and argument != "--help"]:
        known = [f"--{flag}" for flag in (*_PATHS, "skip-wav-copy", "add-blank", "verbose")]
        keys = [f"{key}=" for key in (*_PATHS.values(), "train", "blank", "copy_waves", "workers")]
        flag = unknown[0].partition("=")[0]
        raise SettingsError(
            f"There is no flag {flag}. {suggestion(flag, known + keys)}The flags are: {', '.join(known)}. "
            "Other options are written key=value."
        )
    values = vars(flags) | {"blank": _BLANKS.get(flags.blank), "verbose": None}
    return [f"{key}={value}" for key, value in values.items() if value is not None] + overrides
