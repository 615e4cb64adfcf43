"""Every migration of a stored state. `upgraded` is applied where a state comes in, so other code sees today's form.

The first release is ccc7275, and the second 36481c7. A stored format with a version of its own is read beside it:

- tokenizers, in `text/tokenizer.py`, `text/pretrained.py` and `text/normalizers.py`
- binarized text, in `tasks/text/reader.py`
- a table's facts, in `Facts.of_saved`
- packs, in `formats/readers/fairseq.py`
- the Trainer's random state and gradients, in `lightning/loop_state.py`

A run also keeps the plan and the inputs that it began with: see `PLAN_VERSION` and `INPUT_VERSION`.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from speech_datamodule.features.normalize import FAIRSEQ_EPSILON
from speech_datamodule.state.checkpoint import describe, our_groups, require_format
from speech_datamodule.state.history import History
from speech_datamodule.state.sealed import unsealed
from speech_datamodule.util.cache import checksum

# What a state stands for if it lacks one of these keys.
_LATER_KEYS = {"excluded": None, "served": None, "skipped_in_epoch": 0, "has_default_cap": False, "input_version": 1}
# The compared arguments that each DataModule has gained, with the value that earlier runs had in effect.
_LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "SpeechToTextDataModule": {"prompt": None, "long_form": {"_group": "LongForm"}},
    "AudioDataModule": {"activity": {"_group": "Activity"}},
    "TaskDataModule": {"partners": {}},
    "TextToSpeechDataModule": {"partners": {}},
}
# The compared options that our groups have gained since the second release.
_LATER_OPTIONS = {
    "Batching": ["batches_per_step", "packed", "fixed_length"],
    "Mixing": ["unit"],
    "Filter": ["unknown_tokens"],
    "Normalize": ["epsilon"],
    "Spectrogram": ["framing"],
    "Source": ["join", "segments"],
}


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the state in today's form. Applying it again changes nothing."""
    require_format(state)
    state = unsealed(state)
    require_format(state)
    today = {**_LATER_KEYS, "history": History().to_state(), **state}

    def upgraded_period(period: Mapping[str, Any]) -> dict[str, Any]:
        fingerprint = period["fingerprint"]
        if fingerprint:
            fingerprint = _fingerprint(fingerprint, state["kind"])
            if "input_version" not in state:
                fingerprint["components"] = _without_summaries(fingerprint["components"])
        return {**period, "fingerprint": fingerprint}

    today = upgraded_period(today)
    today["history"] = today["history"] | {"past_periods": list(map(upgraded_period, today["history"]["past_periods"]))}
    if today["served"]:
        today["served"] = today["served"] | {"entries": [{"marks": []} | one for one in today["served"]["entries"]]}
    # The first release saved nothing of the Trainer, and a plain loop has none.
    if not today.get("trainer"):
        legs = state["place"]["legs"]
        today["trainer"] = {"world_size": legs[-1][0]} if legs else {}
    return today


def _fingerprint(saved: Mapping[str, Any], kind: str) -> dict[str, Any]:
    settings = with_later_options(_LATER_SETTINGS.get(kind, {}) | saved["settings"])
    return {"components": {}, "sounds": {}, **saved, "settings": settings, "plan": {"version": 1} | saved["plan"]}


def with_later_options(described: Any) -> Any:
    """Adds the options that our groups have gained since the checkpoint. Their defaults are the old behaviour."""
    if isinstance(described, list):
        return list(map(with_later_options, described))
    if not isinstance(described, dict):
        return described
    defaults = {}
    group = our_groups().get(described.get("_group", ""))
    if group:
        fields = [field for field in dataclasses.fields(group) if field.name not in group.files]
        defaults = {field.name: describe(field.default) for field in fields if field.default is not dataclasses.MISSING}
    return defaults | {name: with_later_options(item) for name, item in described.items()}


def _without_summaries(components: Mapping[str, Any]) -> dict[str, Any]:
    """The second release chose a mapping's keys by the component's code, so its counts and digests are not today's."""
    kept = {}
    for key, value in components.items():
        is_of_mapping = re.fullmatch(r"[1-9]\d* items", str(value)) and f"{key}[0]" not in components
        is_digest = re.fullmatch(r"(?!text ).+ with the digest \w+", str(value))
        if not is_of_mapping and not is_digest:
            kept[key] = value
    return kept


def in_form_for_digest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored digest cannot be migrated, so it is always taken of the settings as the second release wrote them."""
    later = [pair for defaults in _LATER_SETTINGS.values() for pair in with_later_options(defaults).items()]
    earlier = {name: value for name, value in settings.items() if (name, value) not in later}
    return {"prompt": None} | _without_later_defaults(earlier)


def _without_later_defaults(described: Any) -> Any:
    if isinstance(described, list):
        return list(map(_without_later_defaults, described))
    if not isinstance(described, dict):
        return described
    kept = {name: _without_later_defaults(item) for name, item in described.items()}
    group = described.get("_group", "")
    for name in _LATER_OPTIONS.get(group, ()):
        if kept[name] == getattr(our_groups()[group], name):
            del kept[name]
    return kept


# These two need today's data or settings, so they are applied when the two sides are compared.


def with_wide_lengths(fingerprint: dict[str, Any], lengths: np.ndarray) -> dict[str, Any]:
    """Under NumPy 1, the first release took the checksum of text's lengths as 32-bit numbers."""
    plan = fingerprint["plan"]
    if "kept" in plan or plan["lengths"] != checksum(lengths, "<i4"):
        return fingerprint
    return fingerprint | {"plan": plan | {"lengths": checksum(lengths)}}


def as_compared_under(input_version: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Under version 1 of the inputs, no epsilon means fairseq's, which `from_fairseq` now states."""
    normalize = settings.get("normalize")
    if input_version == 1 and isinstance(normalize, dict) and normalize.get("epsilon") == FAIRSEQ_EPSILON:
        return settings | {"normalize": normalize | {"epsilon": None}}
    return settings
