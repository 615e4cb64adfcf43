"""The sub-commands, which help.py describes. Each imports only the tools that it needs, so that it starts quickly."""

import os
import sys
from pathlib import Path
from typing import Any

from speech_datamodule.cli.help import command_help
from speech_datamodule.cli.launching import launched_job
from speech_datamodule.cli.paddle_flags import as_overrides
from speech_datamodule.compose import compose_config, make_datamodule
from speech_datamodule.errors import SettingsError
from speech_datamodule.hydra_calls import key_of
from speech_datamodule.job import Job
from speech_datamodule.options import local_path
from speech_datamodule.reporting import hide_progress_bars

_DEMOS = {
    "data=speech_to_text": "data=demo",
    "data=kaldi_chunks": "data=demo_chunks",
    "data=text": "data=demo_text",
    "data=text_to_speech": "data=demo_synthesis",
}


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

        _say(job, preparing.prepare(make_datamodule(config["data"]), job))


def check(overrides: list[str]) -> None:
    with launched_job() as job:
        config = _config("check", overrides)

        from speech_datamodule.tools import checking

        summary, errors = checking.check(make_datamodule(config["data"]), _output(config, "check"), job=job)
        _say(job, summary)
    sys.exit(1 if errors else 0)


def inspect(overrides: list[str]) -> None:
    config = _config("inspect", overrides)

    from speech_datamodule.tools import inspecting

    inspecting.inspect(make_datamodule(config["data"]), output := _output(config, "inspect.html"))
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
        for split, manifest in packing.pack(make_datamodule(config["data"]), output, job=job, **config["pack"]).items():
            _say(job, f"Packed {split} as {manifest}.")


def binarize(overrides: list[str]) -> None:
    from speech_datamodule.text import binarizing

    print(binarizing.binarize(**_config("binarize", overrides)))


def normalize(arguments: list[str]) -> None:
    from speech_datamodule.tools import normalizing

    print(f"Wrote {normalizing.normalize(**_config('normalize', as_overrides(arguments)))}.")
