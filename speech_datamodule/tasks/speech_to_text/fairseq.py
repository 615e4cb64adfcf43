"""Turns a fairseq folder's config.yaml into the arguments of `SpeechToTextDataModule`."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from speech_datamodule.config.components import stated
from speech_datamodule.config.options import PathLike, checked, refuse_unknown
from speech_datamodule.features.deltas import Deltas
from speech_datamodule.features.normalize import FAIRSEQ_EPSILON, Normalize
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.formats.parsers.yaml_file import read_yaml_mapping
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import is_url

_SPECAUGMENT_OPTIONS = {
    "freq_mask_N": "freq_masks",
    "freq_mask_F": "freq_width",
    "time_mask_N": "time_masks",
    "time_mask_T": "time_width",
    "time_mask_p": "time_share",
    "time_warp_W": "time_warp",
}
_TRANSFORM_OPTIONS = {
    "utterance_cmvn": ["norm_means", "norm_vars"],
    "global_cmvn": ["stats_npz_path"],
    "specaugment": [*_SPECAUGMENT_OPTIONS, "time_wrap_W", "mask_value"],
    "delta_deltas": ["win_length"],
}
_KEYS = (
    *("vocab_filename", "bpe_tokenizer", "pre_tokenizer", "speaker_set_filename", "audio_root"),
    *("prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag", "sampling_alpha", "shuffle"),
    *("use_audio_input", "use_sample_rate", "standardize_audio", "input_feat_per_channel", "input_channels"),
    *("transforms", "feature_transforms", *_TRANSFORM_OPTIONS),
)
_UNSUPPORTED_KEYS = ("waveform_transforms", "dataset_transforms")


def arguments_from_folder(
    root: PathLike, config: str, find: Callable[[str], Path | None], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """`find` returns the local file for a path or a URL, or None if there is no such file."""
    folder = _FolderConfig(config, find)
    given = stated(overrides)
    for name, value in list(given.items()):
        if "from_folder" in _as_mapping(value):
            # Hydra merges an app's own keys into the option that leaves a setting to the folder.
            given[name] = {key: inner for key, inner in value.items() if key != "from_folder"}
            if not given[name]:
                del given[name]
    arguments = {"root": root, **given}

    def combine(name: str, from_folder: Mapping[str, Any]) -> None:
        override = given.get(name, {})
        if isinstance(override, Mapping):
            # A null for a key that the folder does not set keeps its own meaning, such as no cap in seconds.
            unset = {key: value for key, value in from_folder.items() if override.get(key) is None}
            arguments[name] = {k: v for k, v in {**override, **unset}.items() if v is not None or k not in unset}

    combine("mixing", {"alpha": folder.get("sampling_alpha", float)})
    combine("batching", {"order": "sorted" if folder.get("shuffle", bool) is False else None})
    if "_target_" not in _as_mapping(given.get("tokenizer")):
        combine("tokenizer", folder.tokenizer(_as_mapping(given.get("tokenizer"))))

    if given.get("features") in ("fbank", "waveform"):
        given["features"] = {"_target_": f"speech_datamodule.{given['features'].capitalize()}"}
    kind = "Waveform" if folder.get("use_audio_input", bool) else "Fbank"
    target = _as_mapping(given.get("features")).get("_target_") or f"speech_datamodule.{kind}"
    defaults = {"_target_": target, "sample_rate": folder.get("use_sample_rate", int)}
    if target.endswith(".Fbank"):
        defaults["num_mel_bins"] = folder.get("input_feat_per_channel", int)
    combine("features", defaults if target.startswith("speech_datamodule.") else {})

    features = arguments["features"]
    is_waveform = (target if isinstance(features, Mapping) else f".{type(features).__name__}").endswith(".Waveform")
    standardizes = is_waveform and folder.get("standardize_audio", bool) is not False
    arguments.setdefault("normalize", Normalize(mode="utterance", epsilon=FAIRSEQ_EPSILON) if standardizes else "none")
    # fairseq runs no feature transform on a waveform, whatever the config lists.
    if not is_waveform:
        kept = {"normalize": (Normalize,), "augment": (SpecAugment,), "transforms": (Deltas,)}
        replaced = tuple(kind for name, kinds in kept.items() if name in given for kind in kinds)
        lists = {
            split: [step for step in steps if not isinstance(step, replaced)]
            for split, steps in folder.transforms().items()
        }
        arguments["split_transforms"] = lists | dict(given.get("split_transforms", {}))

    has_own_start = given.get("prompt") or _as_mapping(given.get("tokenizer")).get("pretrained")
    arguments.setdefault("language_tag", "none" if has_own_start else folder.language_tag())
    arguments.setdefault("speakers", folder.file("speaker_set_filename") or False)
    arguments.setdefault("audio_root", folder.file("audio_root"))
    return arguments


def _as_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


class _FolderConfig:
    def __init__(self, path: str, find: Callable[[str], Path | None]) -> None:
        if (local := find(path)) is None:
            raise ManifestError(f"There is no {path}. Check data.root and data.config_yaml.")
        self._path, self._find, self._content = path, find, read_yaml_mapping(local)
        for key, value in self._content.items():
            if key in _UNSUPPORTED_KEYS and value:
                raise ManifestError(f"{path}: {key} is not supported. Remove it, and see data/augment.")
            # Other fairseq tasks keep their own keys in this file, so only a near miss counts as a typo.
            if key not in _KEYS and (meant := difflib.get_close_matches(str(key).lower(), _KEYS, 1, cutoff=0.9)):
                raise ManifestError(f"{path}: there is no setting {key!r}. Write {meant[0]!r} if that was meant.")

    def get(self, key: str, hint: Any) -> Any:
        """Returns the value at a dotted key, checked against `hint`, or None."""
        section, _, name = key.rpartition(".")
        holder = (self.get(section, Mapping[str, Any]) or {}) if section else self._content
        return checked(f"{self._path}: {key}", holder.get(name), hint | None)

    def file(self, key: str) -> str | None:
        """Returns the path as written if it exists, and otherwise the file of that name beside the config."""
        written = self.get(key, str)
        if not written or is_url(written):
            return written or None
        as_written, beside = self._beside(written), self._beside(PureWindowsPath(written).name)
        return next(filter(self._find, (as_written, beside)), beside if os.path.isabs(written) else as_written)

    def _beside(self, name: str) -> str:
        return os.path.join(os.path.dirname(self._path), name)

    def language_tag(self) -> str:
        prepends = self.get("prepend_tgt_lang_tag", bool)
        appends = self.get("prepend_bos_and_append_tgt_lang_tag", bool)
        if prepends and appends:
            raise ManifestError(
                f"{self._path} turns on both prepend_tgt_lang_tag and prepend_bos_and_append_tgt_lang_tag. Keep one."
            )
        return "prepend" if prepends else "append" if appends else "none"

    def tokenizer(self, override: Mapping[str, Any]) -> dict[str, Any]:
        self.get("bpe_tokenizer.bpe", Literal["sentencepiece"])
        model = self.file("bpe_tokenizer.sentencepiece_model")
        if self.get("bpe_tokenizer.bpe", str) and not (model or override.get("model")):
            raise ManifestError(f"{self._path}: bpe_tokenizer has no sentencepiece_model. Name the .model file there.")
        dictionary = self.file("vocab_filename")
        if dictionary is None and self._find(self._beside("dict.txt")):
            dictionary = self._beside("dict.txt")
        pre_tokenizer = self.get("pre_tokenizer.tokenizer", Literal["moses", "space"])
        # The folder's dictionary fits only the folder's own model.
        is_replaced = any(map(override.get, ("vocab_size", "model_type", "pretrained")))
        return {
            "model": None if is_replaced else model,
            "dictionary": None if is_replaced or override.get("model") else dictionary,
            "pre_tokenizer": "moses" if pre_tokenizer == "moses" and not override.get("pretrained") else None,
            "pre_tokenizer_language": self.get("pre_tokenizer.source_lang", str),
            "model_type": None,
            "vocab_size": None,
        }

    def transforms(self) -> dict[str, list[Any]]:
        old, new = (
            self.get(key, Mapping[str, Sequence[str] | None]) or {} for key in ("transforms", "feature_transforms")
        )
        # fairseq looks a split up under both keys, and runs the two lists one after the other.
        made: dict[str, Any] = {}
        lists = {}
        for split in {**old, **new}:
            names = [name for source in (old, new) for name in _lookup(source, split)]
            lists[split] = [
                made[name] if name in made else made.setdefault(name, self._transform(name)) for name in names
            ]
        return lists

    def _transform(self, name: str) -> Any:
        if name not in _TRANSFORM_OPTIONS:
            raise ManifestError(
                f"{self._path}: there is no transform {name!r}. Choose from {', '.join(_TRANSFORM_OPTIONS)}, "
                "or remove it and give your own in data.transforms."
            )
        refuse_unknown(f"{self._path}: {name}", self.get(name, Mapping[str, Any]) or {}, _TRANSFORM_OPTIONS[name])
        if name == "utterance_cmvn":
            means, variances = (self.get(f"{name}.{key}", bool) is not False for key in _TRANSFORM_OPTIONS[name])
            return Normalize(mode="utterance", means=means, variances=variances)
        if name == "global_cmvn":
            return Normalize(mode="global", stats=self.file("global_cmvn.stats_npz_path"))
        if name == "delta_deltas":
            return Deltas.of(stated({"win_length": self.get("delta_deltas.win_length", int)}))
        if self.get("specaugment.time_wrap_W", float):
            log.warning("%s: time_wrap_W is ignored, as fairseq ignores it. Write time_warp_W to warp.", self._path)
        options = {ours: self.get(f"specaugment.{theirs}", float) or 0 for theirs, ours in _SPECAUGMENT_OPTIONS.items()}
        return SpecAugment.of(options | {"mask_value": self.get("specaugment.mask_value", float)})


def _lookup(lists: Mapping[str, Sequence[str] | None], split: str) -> Sequence[str]:
    role = "_train" if split.startswith(("train", "_train")) else "_eval"
    keys = ["*"] if split == "*" else [split, role, "*"]
    return next((names for key in keys if (names := lists.get(key)) is not None), ())
