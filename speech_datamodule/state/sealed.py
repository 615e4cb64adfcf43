"""A state as one text under a fixed key, for checkpointers that load into the keys of a fresh state."""

import json
from collections.abc import Mapping
from typing import Any

from speech_datamodule.state.checkpoint import FORMAT_KEY, SEALED_FORMAT

TEXT_KEY = "speech_datamodule_state"
# JSON has no tuples, and no keys but text. A task's assets may have both.
_TUPLE = "speech_datamodule_tuple"
_ITEMS = "speech_datamodule_items"
_CONTAINERS = {dict, list, tuple}


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    return {FORMAT_KEY: SEALED_FORMAT, TEXT_KEY: json.dumps(_tagged(state), separators=(",", ":"))}


def unsealed(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a state that is not sealed as it is."""
    if TEXT_KEY not in state:
        return state
    return json.loads(state[TEXT_KEY], object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, tuple):
        return {_TUPLE: _tagged(list(value))}
    if isinstance(value, list) and not _CONTAINERS.isdisjoint(map(type, value)):
        return list(map(_tagged, value))
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, str) and key not in (_TUPLE, _ITEMS) for key in value):
        return {key: _tagged(item) for key, item in value.items()}
    return {_ITEMS: [[_tagged(key), _tagged(item)] for key, item in value.items()]}


def _untagged(value: dict[str, Any]) -> Any:
    if _TUPLE in value:
        return tuple(value[_TUPLE])
    if _ITEMS in value:
        return dict(value[_ITEMS])
    return value
