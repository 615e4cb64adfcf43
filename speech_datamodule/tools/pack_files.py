"""What a pack stores for one row: its main audio, and the clips and arrays that a task reads besides."""

import contextlib
import functools
import io
from collections.abc import Callable
from pathlib import PurePath
from typing import Literal

import numpy as np
import soundfile

from speech_datamodule.corpus.clip import Clip
from speech_datamodule.corpus.references import Reference, key_in_pack, location_in_pack
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.sounds import fitted
from speech_datamodule.features.chain import FeatureChain
from speech_datamodule.formats.readers.paddle_tts import ARRAY_FIELDS
from speech_datamodule.pipeline.row import Trace
from speech_datamodule.pipeline.task_builder import TaskBuilder
from speech_datamodule.storage.array_files import read_array
from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.clips import SoundClip
from speech_datamodule.storage.locations import Locator, is_named_as_sound, parse_location
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text_to_speech.records import record_of
from speech_datamodule.tools.row_clips import clips_used, other_clips
from speech_datamodule.tools.shards import Packed
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.global_random import globals_put_back
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.urls import without_signature

Content = Literal["audio", "flac", "features"]

_WAV_HEADER_BYTES = 128
_MOST_FLAC_CHANNELS = 8


def with_files_of_task(
    builder: TaskBuilder, content: Content, main: Callable[[int, Draw], Packed], row: int, draw: Draw
) -> Packed:
    """Loads the row as training and as evaluation would, to learn what the task reads."""
    assert builder.source.rows
    (table,) = builder.corpus.tables
    (locator,) = builder.source.rows.locators
    with globals_put_back():
        traces = [builder.load(row, draw._replace(is_training=flag))[0].trace for flag in (True, False)]
    _require_main_audio_suffices(builder, content, traces, row)
    further: dict[str, bytes] = {}
    used = clips_used(traces)
    for clip in used:
        further |= _clip_file(clip, locator, content)
    for clip in other_clips(table, row, locator, used):
        # It may be only a note of where the row came from.
        with contextlib.suppress(RowError):
            further |= _clip_file(clip, locator, content)
    for location in dict.fromkeys(location for trace in traces for location in trace.arrays):
        reference = Reference(location)
        file = io.BytesIO()
        np.save(file, read_array(locator, location_in_pack(reference, table, row) or location))
        further[f"{key_in_pack(reference)}.npy"] = file.getvalue()
    return main(row, draw)._replace(further=further)


def _require_main_audio_suffices(builder: TaskBuilder, content: Content, traces: list[Trace], row: int) -> None:
    assert builder.source.rows
    rate = builder.source.rows.extractor.sample_rate
    for column, sample_rate, channels in (sound for trace in traces for sound in trace.sounds):
        reads = f"{type(builder.task).__name__}.load reads"
        where = builder.corpus.describe(row)
        if column != "audio" or channels is not None:
            raise SettingsError(
                f"{reads} another audio column in step with the main one, or chooses channels, for {where}, and a pack "
                "holds one channel of each row's main audio. Use tar shards or Parquet for such data."
            )
        if content == "features":
            raise SettingsError(
                f"{reads} the audio of {where}, which a pack of features lacks. Set pack.content=audio."
            )
        if sample_rate != rate:
            raise SettingsError(
                f"{reads} {where} at {sample_rate} Hz, and the pack would be at {rate} Hz. Add "
                f"data/features=waveform data.features.sample_rate={sample_rate} to this command."
            )


def _clip_file(clip: Clip, locator: Locator, content: Content) -> dict[str, bytes]:
    """A whole file is copied as it is. A span is decoded, with all its channels and at its own rate."""
    source = clip.reference.source
    if isinstance(source, bytes):
        # It was made from the row's cells, which the pack has.
        return {}

    def copied(blob: Blob, _: str | None) -> bytes | None:
        return blob.bytes_at(0, blob.size) if blob.has_own_end else None

    def decoded(span: SoundClip) -> tuple[str, bytes]:
        span.sound.channels = list(range(span.sound.channel_count))
        return _encoded(fitted(span.whole(), span.whole_length), span.sound.sample_rate, content)

    key = key_in_pack(clip.named)
    if clip.reference.start is None and content != "flac" and clip.seconds:
        whole = locator.read_blob(source, copied)
        if whole:
            suffix = PurePath(without_signature(source)).suffix if is_named_as_sound(source) else ".audio"
            return {key + suffix: whole}
    ending, file = clip.use(decoded)
    return {f"{key}.{ending}": file}


def signal_file(
    rows: SpeechRows, content: Content, needs_text: bool, stored_refusal: str | None, row: int, draw: Draw
) -> Packed:
    if problem := rows.corpus.problem(row, needs_text=needs_text):
        raise RowError(problem)
    if not rows.corpus.value("audio", row):
        return Packed({}, 0)
    values = rows.read(row)
    if values.ndim == 2 and stored_refusal:
        raise SettingsError(stored_refusal)
    if content == "features":
        values = FeatureChain(rows.extractor).compute(values, draw, None)
    if values.ndim == 2:
        file = io.BytesIO()
        np.save(file, values)
        return Packed({"npy": file.getvalue()}, len(values))
    ending, encoded = _encoded(values, rows.extractor.sample_rate, content)
    # fairseq's n_frames counts what the model is given.
    return Packed({ending: encoded}, FeatureChain(rows.extractor).extracted_shape(values)[0])


def _encoded(samples: np.ndarray, sample_rate: int, content: Content) -> tuple[str, bytes]:
    """Returns a file's extension and its bytes."""
    if content == "flac" and samples.dtype != np.int16:
        samples = np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)
    # FLAC holds 16 bits exactly. Floats stay floats unless FLAC was asked for, so that nothing is rounded.
    kind = "WAV"
    subtype = "FLOAT"
    if samples.dtype == np.int16:
        subtype = "PCM_16"
        if samples[0].size <= _MOST_FLAC_CHANNELS:
            kind = "FLAC"
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, subtype, format=kind)
    if kind == "WAV":
        _clear_time(file)
    return kind.lower(), file.getvalue()


def _clear_time(wav: io.BytesIO) -> None:
    """libsndfile puts the time of writing in a float WAV's PEAK chunk, so no two packs would be the same."""
    wav.seek(0)
    if (place := wav.read(_WAV_HEADER_BYTES).partition(b"data")[0].find(b"PEAK")) >= 0:
        # After the chunk's name, size and version.
        wav.seek(place + 12)
        wav.write(bytes(4))


def record_files(table: Table, locator: Locator, row: int, draw: Draw) -> Packed:
    """Copies each file that the record names, byte for byte."""

    def copied(location: str) -> bytes:
        with locator.blob(*parse_location(location)[:3]) as blob:
            return blob.bytes_at(0, blob.size)

    record, files = record_of(table, row, "auto"), {}
    for field in ARRAY_FIELDS:
        if isinstance(location := record.get(field), str):
            suffix = PurePath(without_signature(parse_location(location)[0])).suffix
            files[field + suffix] = locator.retrying(location, functools.partial(copied, location))
    return Packed(files, record["feats_lengths"])
