"""The keys and choices that our configs offer, and what to tell a user whose override names another."""

import difflib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from speech_datamodule.config.options import OUR_NAMES
from speech_datamodule.util.urls import without_secrets

_FOLDER = Path(__file__).parents[1] / "conf"
GROUPS = ("data", "data/features", "data/normalize", "data/augment")
# Similarities, from 0 to 1.
_CLOSE, _VERY_CLOSE, _NEAR_BEST, _OTHER_CHOICE_PENALTY = 0.75, 0.9, 0.1, 0.15
_MOST_SUGGESTIONS = 3


def keys_in(config: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted key of every value and of every nested mapping."""
    for name, value in config.items() if isinstance(config, Mapping) else ():
        yield f"{prefix}{name}"
        yield from keys_in(value, f"{prefix}{name}.")


def choices_of(group: str) -> list[str]:
    return sorted(path.stem for path in (_FOLDER / group).glob("*.yaml"))


@functools.cache
def keys_of_choice(group: str, choice: str) -> tuple[str, ...]:
    """Returns the keys that a choice adds, and the groups that it uses. It is many times faster than composing."""
    config = _read(f"{group}/{choice}")
    keys: list[str] = []
    for entry in config.pop("defaults", []):
        if isinstance(entry, dict):
            keys += [f"{group}/{name.removeprefix('override ')}" for name in entry]
        elif entry != "_self_":
            keys += keys_of_choice(group, entry.partition("@")[0])
    return (*keys, *keys_in(config, f"{_dotted(group)}."))


@functools.cache
def _open_mappings() -> list[str]:
    """The keys that take a mapping of the user's own keys. They are read from a file, so that torch is not imported."""
    return _read("open_keys")["keys"]


def open_keys(known: Sequence[str], given: Sequence[str] = ()) -> list[str]:
    """Returns the keys under which any key may be added with no `+`. `given` are the keys that the overrides set."""
    # One config may list the options of a key that another leaves null.
    spelt_out = {parent for parent, name in map(_split, known) if name != "_target_"}
    keys = [key for key in _open_mappings() if key in known and key not in spelt_out]
    # The keys of a user's own class cannot be listed either. It may replace a component, or be a new augmentation.
    for owner, name in map(_split, given):
        is_augmentation = owner.startswith("data.augment.") and _split(owner)[0] in known
        if name == "_target_" and (owner in known or is_augmentation):
            keys.append(owner)
    return keys


def is_within(key: str, parents: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def known_parent(key: str, known: Sequence[str]) -> str:
    """Returns the nearest known key above this one, or nothing."""
    parent = _split(key)[0]
    while parent and parent not in known:
        parent = _split(parent)[0]
    return parent


def trainer_keys() -> list[str]:
    from lightning.pytorch import Trainer

    return [f"trainer.{name}" for name in inspect.signature(Trainer).parameters]


def wrong_choice(config_name: str, chosen: Mapping[str, Any]) -> str:
    """Returns the message for a choice that its group lacks, or a group that the DataModule lacks, or else nothing."""
    groups = [group for group in chosen if group in GROUPS]
    if groups and config_name != "speech_datamodule":
        return unknown_key(groups[0], list(keys_in(_read(config_name))))
    for group in groups:
        for choice in chosen[group] if isinstance(chosen[group], list) else [chosen[group]]:
            if choice is not None and choice not in choices_of(group):
                return _unknown_choice(group, str(choice))
    if isinstance(chosen.get("data"), str):
        offered = ["data", *keys_of_choice("data", chosen["data"])]
        for group in groups:
            if group not in offered:
                return unknown_key(group, [key for key in offered if key != _dotted(group)])
    return ""


def _unknown_choice(group: str, choice: str) -> str:
    choices = choices_of(group)
    closest = [f"{group}={name}" for name in difflib.get_close_matches(choice, choices, n=1)]
    # A choice of another group, as in data=whisper.
    closest = [f"{other}={choice}" for other in GROUPS if choice in choices_of(other)][:1] or closest
    return f"{group} has no choice {without_secrets(choice)!r}. {_ask(closest)}Its choices are: {', '.join(choices)}."


def unknown_key(key: str, known: Sequence[str]) -> str:
    """Returns the message for a key or group that is not among the `known` keys. It never shows a value."""
    if needed := _choices_needed(key, known):
        same_name = [other for other in known if _split(other)[1] == _split(key)[1]][:_MOST_SUGGESTIONS]
        return f"{key} exists only with {needed}." + (f" Or did you mean {' or '.join(same_name)}?" * bool(same_name))
    if suggested := suggestions(key, known):
        return f"there is no key {without_secrets(key)}. {_ask(suggested)}".strip()
    parent = known_parent(key, known)
    if parent == "trainer":
        known = trainer_keys()
    names = [name for above, name in map(_split, known) if above == parent and not name.startswith("_")]
    listed = f" The keys{f' under {parent}' * bool(parent)} are: {', '.join(names)}." * bool(names)
    return f"there is no key {without_secrets(key)}.{listed}"


def suggestions(key: str, known: Sequence[str]) -> list[str]:
    """Returns the closest keys. The last part of a key counts most, since the rest is often left out or misplaced."""
    parent, name = _split(key)
    if name in OUR_NAMES:
        parent, name = "data.batching", OUR_NAMES[name]
    candidates = dict.fromkeys(known, 0.0)
    if "data" in known:
        others = (one for group in GROUPS for choice in choices_of(group) for one in keys_of_choice(group, choice))
        # There are many, so only those that resemble the whole key are considered.
        similar = (one for one in map(_dotted, others) if _split(one)[1] == name or _similarity(one, key) >= _CLOSE)
        candidates = dict.fromkeys(similar, _OTHER_CHOICE_PENALTY) | candidates
    if "trainer" in known and (parent == "trainer" or name not in (_split(other)[1] for other in known)):
        candidates |= dict.fromkeys(trainer_keys(), 0.0)
    for mapping in open_keys(known):
        if _similarity(parent, mapping) >= _VERY_CLOSE:
            candidates[f"{mapping}.{name}"] = 0.0
    scores = {
        other: closeness + _similarity(parent, _split(other)[0]) - penalty
        for other, penalty in candidates.items()
        if (closeness := _similarity(name, _split(other)[1])) >= _CLOSE
    }
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_SUGGESTIONS]
    return [_as_suggestion(other, known) for other in ranked if scores[other] >= scores[ranked[0]] - _NEAR_BEST]


def _as_suggestion(key: str, known: Sequence[str]) -> str:
    needed = _choices_needed(key, known)
    return next((group for group in GROUPS if _dotted(group) == key), key) + f" (with {needed})" * bool(needed)


def _choices_needed(key: str, known: Sequence[str]) -> str:
    """Returns the choices under which the key exists, such as `data=audio`. It is empty if none would add it."""
    key = next((mapping for mapping in _open_mappings() if key.startswith(f"{mapping}.")), key)
    if "data" not in known or _dotted(key) in known:
        return ""
    for group in GROUPS:
        wanted = {key, key.replace(".", "/")}
        having = [one for one in choices_of(group) if wanted & set(keys_of_choice(group, one))]
        if having := [choice for choice in having if not choice.startswith("demo")]:
            needed = " or ".join(f"{group}={choice}" for choice in having)
            return f"{needed}, which needs {outer}" if (outer := _choices_needed(group, known)) else needed
    return ""


def _read(name: str) -> dict[str, Any]:
    return yaml.safe_load((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))


def _ask(suggested: Sequence[str]) -> str:
    return f"Did you mean {' or '.join(suggested)}? " if suggested else ""


def _similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first.lower(), second.lower()).ratio()


def _dotted(key: str) -> str:
    return key.replace("/", ".")


def _split(key: str) -> tuple[str, str]:
    parent, _, name = _dotted(key).rpartition(".")
    return parent, name.replace("-", "_")
