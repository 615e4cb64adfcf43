"""Finds our state in a checkpoint, without loading its tensors or running anything that it names."""

import collections
import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from speech_datamodule.config.options import PathLike
from speech_datamodule.state.checkpoint import FORMAT_KEY, SEALED_FORMAT, require_harmless
from speech_datamodule.state.checkpoint_places import LocalCheckpoint, RemoteCheckpoint
from speech_datamodule.state.sealed import TEXT_KEY
from speech_datamodule.state.upgrade import upgraded
from speech_datamodule.storage.remote import Remote, remote_of
from speech_datamodule.util.cache import atomic
from speech_datamodule.util.errors import CheckpointError, RowError, SettingsError, ThrottledError
from speech_datamodule.util.urls import is_url

# Holds the states of the DataModules whose loaders were given to the Trainer in some other way than as datamodule=.
STATES_KEY = "speech_datamodule_states"
# What we add to the folders that Accelerate and Hugging Face's Trainer save.
FILE_IN_FOLDER = "speech_datamodule.pt"
_FILE_FORMAT = 1
# Where a checkpoint that is a folder keeps all but the weights: those, FSDP's, and DeepSpeed's. Its usual names
# come before the pattern, which needs a server that can list folders.
_FILES_IN_FOLDERS = (
    FILE_IN_FOLDER,
    "meta.pt",
    "checkpoint/mp_rank_00_model_states.pt",
    "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt",
    "checkpoint/*_model_states.pt",
)
# The index of a folder that torch.distributed.checkpoint wrote.
_INDEX_OF_PIECES = ".metadata"
_MOST_LEVELS_SEARCHED = 5


class _Unread:
    """Stands for any tensor, class or function. It accepts all that unpickling does to an object, and keeps nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any, **__: Any) -> "_Unread":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        # A class of its own, since a pickle may set attributes on it.
        return type("_Unread", (_Unread,), {})

    def persistent_load(self, _: Any) -> _Unread:
        return _Unread()


class _Fields(_Unread):
    """Stands for an object, and keeps its attributes as `fields`."""

    def __setstate__(self, fields: Any) -> None:  # type: ignore[override]
        self.fields = fields


class _FieldsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("_Fields", (_Fields,), {})


def write_own_file(folder: PathLike, content: dict[str, Any]) -> None:
    """`content` has the DataModules' states as a list, under "states"."""
    with atomic(Path(folder, FILE_IN_FOLDER)) as partial, partial.open("wb") as file:
        torch.save({"format": _FILE_FORMAT, **content}, file)


def read_own_file(folder: PathLike) -> dict[str, Any]:
    """Unlike `read_plain`, it keeps any tensors that a user's DataModule has added to its state."""
    path = Path(folder, FILE_IN_FOLDER)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can fail in any way.
        raise CheckpointError(f"Cannot read {path}: {error}. Resume from an earlier checkpoint.") from error
    if content["format"] > _FILE_FORMAT:
        raise CheckpointError(f"{path} was made by a later release. Upgrade speech_datamodule.")
    return content


def with_tied_remote(path: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Credentials that are given for a checkpoint's own server must not go to a server that the checkpoint names."""
    if is_url(path) and arguments.get("remote"):
        return {**arguments, "remote": remote_of({**arguments, "checkpoint": path})}
    return dict(arguments)


def read_plain(path: PathLike | IO[bytes], remote: Remote | Mapping[str, Any] | None = None) -> Any:
    """Returns the dicts, lists, numbers and text in a file that `torch.save` wrote, or in a checkpoint's folder."""
    with _reading(path):
        if not isinstance(path, PathLike):
            return _unpickled(path)
        place = _place_of(path, remote)
        name = next(filter(None, map(place.find, _FILES_IN_FOLDERS)), "")
        if not name and place.find(_INDEX_OF_PIECES):
            return _states_among_pieces(place)
        with place.open(name) as file:
            return _unpickled(file)


def _place_of(path: PathLike, remote: Remote | Mapping[str, Any] | None) -> LocalCheckpoint | RemoteCheckpoint:
    return RemoteCheckpoint(str(path), remote) if is_url(path) else LocalCheckpoint(path)


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except (SettingsError, ThrottledError):
        raise
    except RowError as error:
        reason = str(error).replace("Check data.root and the path in the manifest", "Check the URL")
        raise CheckpointError(f"Cannot read the checkpoint {reason}") from error
    except Exception as error:  # A damaged pickle can fail in any way.
        raise CheckpointError(
            f"Cannot read the checkpoint {path}: {str(error) or 'it has no data.pkl'}. "
            "Check the path, and that it is a complete file that a Trainer or torch.save wrote."
        ) from error


def _unpickled(source: Any) -> Any:
    with zipfile.ZipFile(source) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _PlainUnpickler(io.BytesIO(archive.read(member))).load()


def _states_among_pieces(folder: LocalCheckpoint | RemoteCheckpoint) -> list[dict[str, Any]]:
    """Reads only our part of what torch.distributed.checkpoint wrote. Its own reader would unpickle any code."""
    index = _FieldsUnpickler(io.BytesIO(folder.read(_INDEX_OF_PIECES))).load()
    states = []
    for key, place in index.fields["storage_data"].items():
        if key.fields["fqn"].endswith(TEXT_KEY):
            name = Path(place.fields["relative_path"]).name
            piece = folder.read(name, place.fields["offset"], place.fields["length"])
            states.append({FORMAT_KEY: SEALED_FORMAT, TEXT_KEY: _unpickled(io.BytesIO(piece))})
    return states


def part_for_lightning(path: Any, cls: Any, overrides: Mapping[str, Any]) -> IO[bytes]:
    """Returns a checked copy without the weights, from which Lightning makes a subclass by its hyperparameters."""
    file = path
    if is_url(path):
        with _reading(path):
            file = io.BytesIO(RemoteCheckpoint(path, overrides.get("remote")).read(""))
    if hasattr(file, "seek"):
        file.seek(0)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds pickled objects, which could run any code, so they are not loaded. If you trust their "
            "classes, list them in torch.serialization.add_safe_globals first."
        ) from error
    saved = content.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    whole = content.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    for key, value in saved.items():
        if key not in overrides and whole not in overrides:
            require_harmless(value, key)
    part = io.BytesIO()
    torch.save({key: value for key, value in content.items() if key not in ("state_dict", "optimizer_states")}, part)
    part.seek(0)
    return part


def states_in(content: Any) -> list[dict[str, Any]]:
    """Finds our states anywhere in a checkpoint. A user's DataModule may have wrapped them, or a loader saved them."""

    def search(value: Any, levels: int) -> Iterator[dict[str, Any]]:
        if isinstance(value, dict) and FORMAT_KEY in value:
            yield upgraded(value)
        elif levels and isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from search(item, levels - 1)

    listed = content.get(STATES_KEY) if isinstance(content, dict) else None
    return list(search(listed or content, _MOST_LEVELS_SEARCHED))


def require_states(content: Any, path: object) -> list[dict[str, Any]]:
    if not (states := states_in(content)):
        raise CheckpointError(
            f"{path} holds no DataModule state. "
            "Give a checkpoint of a run that trained on speech_datamodule's loaders, and saved their state."
        )
    return states


def state_in(content: Any, path: object, kind: str) -> dict[str, Any]:
    """Returns the first state from that kind of DataModule, or else the first of any kind."""
    states = require_states(content, path)
    return next((state for state in states if state["kind"] == kind), states[0])
