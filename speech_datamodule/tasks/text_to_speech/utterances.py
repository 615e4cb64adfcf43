"""Turns a text-to-speech record into arrays. The normaliser and the DataModule share this, so their values match."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.corpus.labels import UNKNOWN_LABEL
from speech_datamodule.storage.arrays import NpyArray, is_npy
from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.sources import require_finite
from speech_datamodule.text.phones import Blank, look_up, phone_ids, with_blanks
from speech_datamodule.util.errors import DataError, ManifestError, RowError
from speech_datamodule.util.memory import recycled
from speech_datamodule.util.reporting import log

# Aligners round each boundary, so durations and pitch may miss the number of frames by this many.
_TOLERATED_FRAMES = 3


def read_array(locator: Locator, location: str) -> np.ndarray | None:
    """Reads a .npy file as float32. Returns None for any other kind of file."""

    def values_of(stored: NpyArray) -> np.ndarray:
        require_array_size(4 * int(np.prod(stored.shape)))
        values = recycled(stored.shape, np.float32)
        stored.read_into(0, values)
        return require_finite(values)

    def read() -> np.ndarray | None:
        with locator.blob(*parse_location(location)[:3]) as blob:
            if not is_npy(blob):
                return None
            return locator.checked(location, blob, values_of, NpyArray(blob))

    return locator.retrying(location, read)


def read_scaler(path: Path) -> list[list[float]]:
    """Reads PaddleSpeech's statistics: a row of means, and then a row of scales."""
    rows = read_array(Locator([path.parent]), str(path))
    if rows is None or rows.ndim != 2 or len(rows) != 2 or (rows[1] < 0).any():
        raise ManifestError(f"{path} is not a .npy of two rows, the means and the scales. Compute it again.")
    if not rows[1].all():
        log.warning("%s has a scale of 0 in %d bin(s). They are centred and not scaled.", path, (rows[1] == 0).sum())
    return rows.tolist()


class Scaler:
    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        self.mean, scale = np.array(rows, dtype=np.float32)
        self.scale = np.where(scale > 0, scale, np.float32(1))

    def apply(self, values: np.ndarray, name: str) -> np.ndarray:
        """Normalises the values in place, and returns them."""
        if (width := values.shape[1] if values.ndim == 2 else 1) != len(self.mean):
            raise DataError(
                f"{name} has {width} bins, but the statistics have {len(self.mean)}. "
                "Give statistics that were computed from these features."
            )
        values -= self.mean
        values /= self.scale
        return values


@dataclasses.dataclass
class Utterance:
    tokens: np.ndarray
    features: np.ndarray
    speaker_id: int | None
    durations: np.ndarray | None
    pitch: np.ndarray | None
    energy: np.ndarray | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class UtteranceMaker:
    """`scalers` are by field: feats, pitch and energy. A normalised record has ids as `text`, and is left as it is."""

    locator: Locator
    scalers: Mapping[str, Scaler]
    phones: Mapping[str, int]
    speakers: Mapping[str, int]
    blank: Blank
    # Outside training, a phone that the map lacks is <unk>.
    allows_unknown: bool = False
    # And with a voice prompt, a speaker may be new.
    allows_new_speakers: bool = False

    def array(self, value: Any, field: str) -> np.ndarray:
        """Reads an array from a path, or from numbers that are written in the record."""
        try:
            values = (
                read_array(self.locator, value)
                if isinstance(value, str)
                else require_finite(np.array(value, np.float32, ndmin=1))
            )
        except (TypeError, ValueError):
            values = None
        if values is None:
            raise RowError(f"its {field} is not a .npy file or a list of numbers. Fix the record.")
        return values

    def features(self, record: Mapping[str, Any]) -> np.ndarray:
        values = self.array(record["feats"], "feats")
        if values.ndim != 2 or not len(values) or abs(len(values) - record["feats_lengths"]) > _TOLERATED_FRAMES:
            raise RowError(
                f"{record['feats']} has the shape {values.shape}, but feats_lengths is {record['feats_lengths']}. "
                "Correct feats_lengths, or extract the features again."
            )
        return values

    def make(self, record: Mapping[str, Any], features: np.ndarray) -> Utterance:
        is_raw = "phones" in record
        phones = record["phones" if is_raw else "text"]
        if not phones:
            raise RowError("it has no phones. Remove the row.")
        places = np.array(with_blanks(phones, self.blank if is_raw else "none"))
        tokens = np.array(phone_ids(phones, places.tolist(), self.phones, allows_unknown=self.allows_unknown))
        speaker = record.get("spk_id")
        if is_raw and "speaker" in record:
            name = str(record["speaker"])
            is_new = self.allows_new_speakers and name not in self.speakers
            speaker = UNKNOWN_LABEL if is_new else look_up(name, self.speakers, "speaker")

        def scaled(field: str, values: np.ndarray) -> np.ndarray:
            return (
                self.scalers[field].apply(values, f"The {field} of {record['utt_id']!r}")
                if is_raw and field in self.scalers
                else values
            )

        def spread(values: np.ndarray) -> np.ndarray:
            """Gives each token its phone's value, and each blank 0."""
            return np.append(values, values.dtype.type(0))[places]

        def contour(field: str) -> np.ndarray | None:
            if field not in record:
                return None
            values = scaled(field, self.array(record[field], field).reshape(-1))
            if len(values) == len(phones):
                return spread(values)
            if not len(values) or abs(len(values) - len(features)) > _TOLERATED_FRAMES:
                raise RowError(
                    f"its {field} has {len(values)} values for {len(phones)} phones and {len(features)} frames. "
                    "Extract it again."
                )
            return np.pad(values[: len(features)], (0, max(0, len(features) - len(values))), mode="edge")

        durations = None
        if "durations" in record:
            written = self.array(record["durations"], "durations").reshape(-1)
            durations = spread(_fitted(written, len(phones), len(features)))
        return Utterance(tokens, scaled("feats", features), speaker, durations, contour("pitch"), contour("energy"))


def _fitted(written: np.ndarray, phones: int, frames: int) -> np.ndarray:
    """Returns the durations, adjusted at the end so that they sum to `frames`."""
    durations = written.astype(np.int64)
    if (durations != written).any():
        raise RowError("its durations are not whole numbers. Give each in frames, and not in seconds.")
    if len(durations) != phones or durations.min() < 0 or abs(durations.sum() - frames) > _TOLERATED_FRAMES:
        raise RowError(
            f"its {len(durations)} durations sum to {durations.sum()}, but it has {phones} phones and {frames} "
            "frames. Align it again, or set data.hop_length and data.tokens to those of the alignment."
        )
    ends = np.minimum(np.cumsum(durations), frames)
    ends[-1] = frames
    return np.diff(ends, prepend=0)
