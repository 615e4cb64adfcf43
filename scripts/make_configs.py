"""Makes Hydra's files under speech_datamodule/conf/ from the typed config. make_reference.py writes and checks them.

The demos, the presets and fairseq's config are written by hand, and hold only what is their own.
"""

import collections.abc
import dataclasses
import types
import typing
from pathlib import Path

import yaml

import speech_datamodule as public
from speech_datamodule.config.options import Options
from speech_datamodule.corpus.config import RunConfig, SpeechConfig
from speech_datamodule.features.fbank import lhotse_fbank
from speech_datamodule.frontend.config import FrontEndConfig

CONF = Path(__file__).resolve().parents[1] / "speech_datamodule/conf"
HEADER = "# scripts/make_reference.py writes this file from the typed config. Do not edit it.\n"

# Each DataModule's name after `data=`.
DATAMODULES = {
    "SpeechToTextDataModule": "speech_to_text",
    "ChatDataModule": "chat",
    "KaldiChunkDataModule": "kaldi_chunks",
    "AudioDataModule": "audio",
    "TextToSpeechDataModule": "text_to_speech",
    "TextDataModule": "text",
    "TaskDataModule": "task",
}
EXTRACTORS = {"fbank": "Fbank", "nemo": "NemoLogMel", "whisper": "WhisperLogMel", "waveform": "Waveform"}
AUGMENTATIONS = ["SpecAugment", "Speed", "Gain", "Noise", "Reverb", "BandLimit", "MuLaw"]
# The options that only one mode of normalising takes.
OPTIONS_OF_MODE = {"auto": [], "speaker": [], "global": ["stats"], "utterance": ["unbiased", "epsilon"]}
# A component's options are null, so that `_target_` can be changed to a class with other options. These are shown.
SHOWN = {"SpecAugment": ["preset"], "WhisperLogMel": ["num_mel_bins"]}
# Options that TextDataModule refuses, so its config does not offer them.
NOT_FOR_TEXT = {
    "batching": ["max_joint_size", "pad_to_seconds", "quadratic_seconds", "token_groups", "packed", "fixed_length"],
    "filter": ["min_seconds", "max_seconds", "ctc_subsampling", "exclude"],
}
# Choices of config groups give these their keys.
GROUPS = ("features", "normalize", "augment")


def config_class(name):
    return getattr(public, name).__init__.config_class


def takes_mapping(hint):
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return any(map(takes_mapping, typing.get_args(hint)))
    return typing.get_origin(hint) is collections.abc.Mapping


def option_hints(group):
    hints = typing.get_type_hints(type(group))
    return {field.name: hints[field.name] for field in dataclasses.fields(group)}


def options_of(group):
    values = {}
    for name, hint in option_hints(group).items():
        values[name] = getattr(group, name)
        # Hydra cannot replace a mapping with a list, but it can replace null with either.
        if values[name] == {} and type(None) in typing.get_args(hint):
            values[name] = None
    return values


def default_of(name, setting):
    """Returns an argument's default, as a group of options where None stands for one."""
    if name == "task":
        return {"_target_": None}
    if name == "remote":
        return public.Remote()
    held = setting.held(name, setting.default)
    if isinstance(held, Options | dict):
        return held
    return setting.default


def keys_of(config):
    """Returns every key with its default, but for the keys that config groups bring."""
    keys = {}
    for name, setting in config.settings.items():
        if issubclass(config, FrontEndConfig) and name in ("features", "normalize"):
            continue
        default = default_of(name, setting)
        keys[name] = options_of(default) if isinstance(default, Options) else default
    return keys


def shared_files():
    usual = keys_of(config_class("SpeechToTextDataModule"))
    names = {
        "common": [name for name in RunConfig.settings if name not in ("batching", "filter", "mixing")],
        "by_seconds": ["batching", "filter"],
        "mixing": ["mixing"],
        "tokenizer": ["tokenizer"],
        "speech": [name for name in SpeechConfig.settings if name not in RunConfig.settings],
        "windows": ["windows"],
    }
    return {file: {name: usual[name] for name in some} for file, some in names.items()}


def datamodule_file(name, shared):
    config = config_class(name)
    keys = keys_of(config)
    if name == "TextDataModule":
        for group, options in NOT_FOR_TEXT.items():
            keys[group] = {option: value for option, value in keys[group].items() if option not in options}
    defaults = []
    for file, common in shared.items():
        if all(key in keys and can_inherit(keys[key], value) for key, value in common.items()):
            defaults.append(f"shared/{file}@_here_")
            keys = differences(keys, common)
    defaults.append("_self_")
    if issubclass(config, FrontEndConfig):
        extractor = type(config.settings["features"].held("features", None)).__name__
        (features,) = [choice for choice, one in EXTRACTORS.items() if one == extractor]
        defaults += [{"features": features}, {"normalize": public.Normalize().mode}, {"augment": None}]
    return {"defaults": defaults, "_target_": f"speech_datamodule.{name}", **keys}


def can_inherit(own, common):
    """A config can change the values that it inherits, but cannot take a key away."""
    return not isinstance(common, dict) or (isinstance(own, dict) and own.keys() >= common.keys())


def differences(own, common):
    changed = {}
    for key, value in own.items():
        if key not in common:
            changed[key] = value
        elif value != common[key]:
            changed[key] = differences(value, common[key]) if isinstance(value, dict) else value
    return changed


def component(name):
    fields = dataclasses.fields(getattr(public, name))
    options = {field.name: field.default if field.name in SHOWN.get(name, ()) else None for field in fields}
    return {"_target_": f"speech_datamodule.{name}", **options}


def open_keys():
    """Returns the keys that take a mapping which no config spells out, such as the weights of languages."""
    keys = set()
    for config in map(config_class, DATAMODULES):
        for name, setting in config.settings.items():
            if name in GROUPS:
                continue
            default = default_of(name, setting)
            if isinstance(default, Options):
                keys |= {f"{name}.{option}" for option, hint in option_hints(default).items() if takes_mapping(hint)}
            elif takes_mapping(setting.hint):
                keys.add(name)
    return sorted(f"data.{key}" for key in keys)


def contents():
    shared = shared_files()
    files = {f"data/shared/{file}": keys for file, keys in shared.items()}
    # The DataModule makes its own components, so that its errors reach users unwrapped.
    files["data/shared/common"] = {"_recursive_": False, "_convert_": "all", **shared["common"]}
    for name, choice in DATAMODULES.items():
        files[f"data/{choice}"] = datamodule_file(name, shared)
    for choice, name in EXTRACTORS.items():
        files[f"data/features/{choice}"] = component(name)
    # Whisper has only one sample rate.
    del files["data/features/whisper"]["sample_rate"]
    lhotse = differences(options_of(lhotse_fbank()), options_of(public.Fbank()))
    files["data/features/lhotse"] = {"defaults": ["fbank", "_self_"], **lhotse}
    for name in AUGMENTATIONS:
        choice = getattr(public, name).key.removeprefix("data.augment.")
        files[f"data/augment/{choice}"] = {choice: component(name)}
    for mode, own in OPTIONS_OF_MODE.items():
        options = options_of(public.Normalize(mode=mode))
        files[f"data/normalize/{mode}"] = {name: options[name] for name in ("mode", "means", "variances", *own)}
    files["open_keys"] = {"keys": open_keys()}
    return files


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


def config_files():
    """Returns the text of each file, by its path."""
    files = {}
    for name, content in contents().items():
        text = yaml.dump(content, Dumper=Dumper, sort_keys=False)
        if name.startswith(("data/features/", "data/augment/")) and ": null" in text:
            text = "# Null takes the default of the class, or of its preset.\n" + text
        files[CONF / f"{name}.yaml"] = HEADER + text
    return files
