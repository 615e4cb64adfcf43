"""The sub-commands, which help.py describes. Each imports only the tools that it needs, so that it starts quickly."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speech_datamodule.cli.compose import compose_config, make_datamodule
from speech_datamodule.cli.help import command_help
from speech_datamodule.cli.launching import launched_job
from speech_datamodule.cli.overrides import key_of
from speech_datamodule.config.options import local_path, suggestion
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import hide_progress_bars

if TYPE_CHECKING:
    from speech_datamodule.pipeline.pipeline import Pipeline

_DEMOS = {
    "data=speech_to_text": "data=demo",
    "data=kaldi_chunks": "data=demo_chunks",
    "data=text": "data=demo_text",
    "data=text_to_speech": "data=demo_synthesis",
}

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


def _config(command: str, arguments: list[str]) -> dict[str, Any]:
    name = command if command in ("binarize", "normalize") else "speech_datamodule"
    overrides = [argument for argument in arguments if argument not in ("-h", "--help")]
    config = compose_config(name, overrides, allow_missing=overrides != arguments)
    if command == "train":
        _set_training_defaults(config["data"], _keys(overrides))
    if overrides != arguments:
        print(command_help(command, config), end="")
        sys.exit()
    if any("_target_" in override for override in overrides):
        # So that a user's class is found in the working folder, as it is under `python -m`.
        sys.path.append(os.getcwd())
    return config


def _set_training_defaults(data: dict[str, Any], given: list[str]) -> None:
    if "targets" in data and "data.targets" not in given:
        data["targets"] = "ctc"
    if "data.seed_model" not in given:
        data["seed_model"] = True


def _keys(overrides: list[str]) -> list[str]:
    return list(map(key_of, overrides))


def _pipeline(config: dict[str, Any]) -> "Pipeline":
    from speech_datamodule.lightning.datamodules.settings import pipeline_of

    return pipeline_of(make_datamodule(config["data"]))


def _output(config: dict[str, Any], default: str) -> Path:
    return local_path("output", config["output"] or default).absolute()


def _say(job: Job, text: str) -> None:
    if job.rank == 0:
        # Flushed, since a launcher ends every rank as soon as one exits with an error.
        print(text, flush=True)


def train(overrides: list[str]) -> None:
    if not {"data.root", "data.train"} & set(_keys(overrides)):
        overrides = [_DEMOS.get(override, override) for override in ["data=speech_to_text", *overrides]]
    config = _config("train", overrides)
    if config["data"].get("prompt"):
        raise SettingsError(
            "train fits a small CTC model, which takes no data.prompt. To fine-tune a pretrained model, see "
            "docs/pretrained-models.md."
        )
    # In a log file, a bar becomes thousands of lines.
    if not config["trainer"].setdefault("enable_progress_bar", sys.stdout.isatty()):
        hide_progress_bars()

    from speech_datamodule.recipes import training

    module = make_datamodule(config["data"])
    training.train(module, model=config["model"], trainer=config["trainer"], ckpt_path=config["ckpt_path"])


def prepare(overrides: list[str]) -> None:
    with launched_job() as job:
        config = _config("prepare", overrides)

        from speech_datamodule.tools import preparing

        _say(job, preparing.prepare(_pipeline(config), job))


def check(overrides: list[str]) -> None:
    with launched_job() as job:
        config = _config("check", overrides)

        from speech_datamodule.tools import checking

        summary, errors = checking.check(_pipeline(config), _output(config, "check"), job=job)
        _say(job, summary)
    sys.exit(1 if errors else 0)


def inspect(overrides: list[str]) -> None:
    config = _config("inspect", overrides)

    from speech_datamodule.tools import inspecting

    inspecting.inspect(_pipeline(config), output := _output(config, "inspect.html"))
    print(f"Wrote {output}.")


def replay(overrides: list[str]) -> None:
    config = _config("replay", overrides)
    if config["ckpt_path"] is None or config["step"] is None:
        raise SettingsError(
            "replay needs a checkpoint and a step, as in ckpt_path=runs/checkpoints/last.ckpt step=120."
        )
    # The checkpoint has the settings, so the config's defaults must not replace them.
    names = {key.replace("/", ".").split(".")[1] for key in _keys(overrides) if key.startswith(("data.", "data/"))}
    given = {name: value for name, value in config["data"].items() if name in names and not name.startswith("_")}
    path = config["ckpt_path"]
    if path == "last":
        path = Path(config["trainer"]["default_root_dir"], "checkpoints", "last.ckpt")

    from speech_datamodule.tools import replaying

    print(replaying.write_replay(path, config["step"], given, _output(config, "replay.html")))


def pack(overrides: list[str]) -> None:
    with launched_job() as job:
        config = _config("pack", overrides)

        from speech_datamodule.tools import packing

        output = _output(config, "packed")
        for split, manifest in packing.pack(_pipeline(config), output, job=job, **config["pack"]).items():
            _say(job, f"Packed {split} as {manifest}.")


def binarize(overrides: list[str]) -> None:
    from speech_datamodule.text import binarizing

    print(binarizing.binarize(**_config("binarize", overrides)))


def normalize(arguments: list[str]) -> None:
    from speech_datamodule.tools import normalizing

    print(f"Wrote {normalizing.normalize(**_config('normalize', as_overrides(arguments)))}.")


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
