"""Finds the audio that is inside Arrow's cells, and puts locations in its place."""

import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile

from speech_datamodule.formats.shards.keeping import Keeper

# The keys of Hugging Face's Audio, as it is stored and as it is decoded.
_AUDIO_KEYS = {"bytes", "path", "array", "sampling_rate"}


def holds_audio(kind: pa.DataType) -> bool:
    """Whether it has bytes, or samples with their rate."""
    # Not every extension type can be hashed.
    return not isinstance(kind, pa.BaseExtensionType) and _holds_audio(kind)


@functools.lru_cache(maxsize=1024)
def _holds_audio(kind: pa.DataType) -> bool:
    inner = [kind.field(place) for place in range(kind.num_fields)]
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return True
    return {"array", "sampling_rate"} <= {one.name for one in inner} or any(holds_audio(one.type) for one in inner)


def is_one_audio(kind: pa.DataType) -> bool:
    """Whether it is a file's bytes or a struct of one file, as opposed to something with those inside."""
    return not kind.num_fields or any(kind.field(place).name in ("bytes", "array") for place in range(kind.num_fields))


def files_in(value: Any) -> Iterator[bytes | dict[str, Any]]:
    """Yields each file's bytes in a cell, and each struct of decoded samples."""
    if (isinstance(value, bytes) and value) or (isinstance(value, dict) and value.get("array") is not None):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from files_in(item)


def is_sound(file: bytes | dict[str, Any]) -> bool:
    try:
        return isinstance(file, dict) or bool(soundfile.info(io.BytesIO(file)))
    except soundfile.SoundFileError:
        return False


def with_locations(value: Any, kind: pa.DataType, keeper: Keeper) -> Any:
    """Returns a cell with a location in the place of each audio. One with more keys, such as a span, keeps those."""
    if not holds_audio(kind) or not isinstance(value, list | dict | bytes):
        return value
    if isinstance(value, list):
        return [with_locations(item, kind.field(0).type, keeper) for item in value]
    if isinstance(value, bytes) or value.keys() <= _AUDIO_KEYS:
        return location_of(value, kind, keeper)
    if is_one_audio(kind):
        others = {key: item for key, item in value.items() if key not in _AUDIO_KEYS}
        inner = {key: with_locations(item, kind.field(key).type, keeper) for key, item in others.items()}
        return inner | {"path": location_of(value, kind, keeper)}
    return {key: with_locations(item, kind.field(key).type, keeper) for key, item in value.items()}


def location_of(audio: Any, kind: pa.DataType, keeper: Keeper) -> Any:
    """Takes a path, a file's bytes, or a struct of `bytes` and `path` or of `array` and `sampling_rate`."""
    if isinstance(audio, dict):
        if audio.get("array") is not None and not audio.get("bytes"):
            # `Dataset.map` leaves decoded samples. It may have changed them, so the path cannot stand in.
            return keeper.copy(_wav_of(audio["array"], audio.get("sampling_rate"), kind.field("array").type))
        audio = audio.get("bytes") or audio.get("path")
    if isinstance(audio, bytes):
        return keeper.place(audio) if audio else ""
    return audio


def _wav_of(values: list[Any], rate: Any, kind: pa.DataType) -> bytes:
    # Several channels are stored one after the other.
    samples = np.array(values).T
    if not isinstance(rate, int | float) or not 1 <= rate < 2**31:
        raise ValueError(f"its sampling_rate is {rate!r}")
    if samples.dtype.kind not in "fi" or samples.ndim not in (1, 2) or len(samples) <= samples[:1].size:
        raise ValueError("it is not numbers in the shape (samples,) or (channels, samples)")
    while kind.num_fields:
        kind = kind.field(0).type
    if samples.dtype.kind == "i":
        # A list of 16-bit samples is widened on its way through Python.
        if kind not in (pa.int16(), pa.int32(), pa.int64()) or (samples != samples.astype(np.int16)).any():
            raise ValueError("it holds integers that are not 16-bit samples, so their full scale is unknown")
        samples = samples / 32768
    wav = io.BytesIO()
    try:
        soundfile.write(wav, samples, int(rate), format="WAV", subtype="FLOAT")
    except soundfile.SoundFileError as error:
        raise ValueError(f"it has the shape {samples.T.shape}") from error
    return wav.getvalue()
