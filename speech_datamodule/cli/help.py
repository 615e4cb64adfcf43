"""The text of --help and --version."""

import importlib.metadata
import platform
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

import speech_datamodule


class Help(NamedTuple):
    summary: str
    details: str
    usage: str
    example: str
    pages: str


_DATA = "[data=CHOICE] data.root=FOLDER data.train=SPLIT"
_EXAMPLE_DATA = "data.root=corpus data.train=train data.val=dev"
_DATA_PAGES = "docs/configuration.md (under data) and docs/commands.md (the rest)"

COMMANDS = {
    "train": Help(
        "Train a small reference model on your data.",
        "With no data.root or data.train, it trains on the demo corpus. Logs and checkpoints go to "
        "trainer.default_root_dir, and trainer.* takes any argument of Lightning's Trainer. With no "
        "trainer.max_epochs or trainer.max_steps, it trains for 15 epochs.",
        "[data=CHOICE] [data.root=FOLDER data.train=SPLIT]",
        f"{_EXAMPLE_DATA} trainer.devices=2 ckpt_path=last",
        _DATA_PAGES,
    ),
    "prepare": Help(
        "Fill the cache, and print a summary of the data.",
        "It parses the manifests, reads missing lengths and trains the tokenizer, so that training starts at once.",
        _DATA,
        _EXAMPLE_DATA,
        _DATA_PAGES,
    ),
    "check": Help(
        "Read every row, and report what is wrong.",
        "It writes report.json and exclude.txt to the folder `check`, and exits with 1 if it finds errors.",
        f"{_DATA} [output=FOLDER]",
        _EXAMPLE_DATA,
        _DATA_PAGES,
    ),
    "inspect": Help(
        "Write an HTML page that shows the training data as the model will see it.",
        "The page, inspect.html, has the mix, lengths, padding, tokenizer coverage and some rows with their audio.",
        f"{_DATA} [output=FILE]",
        "data.root=corpus data.train=train data/augment=specaugment",
        _DATA_PAGES,
    ),
    "replay": Help(
        "Write an HTML page of the rows that every rank trained on at one step.",
        "It writes replay.html and replay.ids.txt. The data settings come from the checkpoint, and not from the "
        "values below, except those that you override.",
        "ckpt_path=FILE step=NUMBER [output=FILE]",
        "ckpt_path=runs/checkpoints/last.ckpt step=120",
        _DATA_PAGES,
    ),
    "pack": Help(
        "Copy a corpus into a few large shards, with a manifest for each split.",
        "It writes to the folder `packed`. If it is interrupted, run it again, and it keeps the finished shards.",
        f"{_DATA} [output=FOLDER] [pack.content=audio|flac|features]",
        f"{_EXAMPLE_DATA} pack.content=flac",
        _DATA_PAGES,
    ),
    "binarize": Help(
        "Convert a text file to fairseq's .bin and .idx files.",
        "Give a fairseq dictionary for text that is already split into tokens, or a SentencePiece model for raw text.",
        "input=FILE output=PREFIX [dictionary=FILE] [model=FILE]",
        "input=train.sp dictionary=dict.txt output=bin/train workers=4",
        "docs/api.md, under binarize",
    ),
    "normalize": Help(
        "Normalise PaddleSpeech's text-to-speech features.",
        "It also takes the flags of PaddleSpeech's normalize.py, such as --metadata and --dumpdir.",
        "metadata=FILE output=FOLDER",
        "metadata=dump/train/raw/metadata.jsonl output=dump/train/norm",
        "docs/api.md, under normalize",
    ),
}

# The extras that add a feature, and their packages. A test compares this with pyproject.toml.
EXTRAS = {
    "ffmpeg": ["av"],
    "pretrained": ["jinja2", "transformers"],
    "accelerate": ["accelerate"],
    "transformers": ["accelerate", "transformers"],
    "examples": ["accelerate", "transformers"],
    "remote": ["aiohttp", "s3fs"],
    "lilcom": ["lilcom"],
    "moses": ["sacremoses"],
    "segments": ["srt", "webvtt-py"],
}


def usage() -> str:
    listed = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: speech-datamodule COMMAND [key=value ...]\n       speech-datamodule --version\n\n{listed}\n\n"
        "Add --help after a command to see an example, and every key with its value. See also docs/commands.md."
    )


def command_help(name: str, config: Mapping[str, Any]) -> str:
    """Returns valid YAML, since programs read it. The explanation is in comments."""
    command = COMMANDS[name]
    lines = [
        command.summary,
        *textwrap.wrap(command.details, 110),
        "",
        f"usage:   speech-datamodule {name} {command.usage} [key=value ...]",
        f"example: speech-datamodule {name} {command.example}",
        "",
        f"The keys are described in {command.pages}.",
        "These are their values, after your overrides:",
    ]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def version() -> str:
    from speech_datamodule.native import why_no_kernels

    why_not = why_no_kernels()
    lines = [
        f"speech-datamodule {speech_datamodule.__version__}",
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, "
        f"with {_installed('torch')} and {_installed('lightning')}",
        f"C kernels: {f'not in use: {why_not}' if why_not else 'in use'}",
        "Extras:",
    ]
    for extra, packages in EXTRAS.items():
        if missing := [name for name in packages if not _installed(name)]:
            lines.append(f"  {extra:<11} not installed (needs {', '.join(missing)})")
        else:
            lines.append(f"  {extra:<11} installed ({', '.join(map(_installed, packages))})")
    return "\n".join(lines)


def _installed(package: str) -> str:
    """Returns its name and version, or nothing if it is not installed."""
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return ""
