"""Decodes a file from start to end with PyAV, and checks that nothing was skipped."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.sources import require_audible
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.limits import MAX_ARRAY_BYTES, MAX_CLIP_SECONDS

# Times are rounded, codecs have delays, and a recorder's two clocks drift apart.
_TOLERATED_SECONDS, _TOLERATED_DRIFT = 0.25, 0.001
_CHANGES = "its rate or its channels change part of the way through. Convert it to WAV or FLAC"


class Decoded(NamedTuple):
    """`ends` has the number of samples up to the end of each packet. `samples` is None if they were not kept."""

    packets: list[Any]
    ends: list[int]
    size: int
    samples: np.ndarray | None


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise SettingsError(
            "M4A, MP4, WebM, WMA, AAC, AMR and shorten-compressed SPHERE are decoded by FFmpeg's libraries. "
            "Install the extra: pip install 'speech-datamodule[ffmpeg]'."
        ) from None
    return av


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except pyav().FFmpegError as error:
        raise RowError(f"it is cut short or damaged (FFmpeg says: {error.strerror}). Copy it again") from error


def audio_stream(blob: Blob, demuxer: str) -> Any:
    """Opens the file's one audio stream. The caller must close the stream's container."""
    with explaining():
        container = pyav().open(blob.as_file(), "r", demuxer, metadata_errors="replace")
    streams = container.streams.audio
    if len(streams) == 1 and streams[0].codec_context and streams[0].rate and streams[0].layout.nb_channels:
        return streams[0]
    problem = f"{len(streams)} audio tracks" if len(streams) > 1 else "no audio track that FFmpeg can decode"
    container.close()
    raise RowError(f"it has {problem}. Make a file with one, as in ffmpeg -i IN -map 0:a:0 OUT.flac")


def decode_stream(stream: Any, most_kept_seconds: float = MAX_CLIP_SECONDS) -> Decoded:
    av = pyav()
    rate = stream.rate
    channels = stream.layout.nb_channels
    # A short packet takes only 10 microseconds to decode, so nothing is looked up again for each.
    decode = stream.codec_context.decode
    is_opus = stream.codec_context.name == "opus"
    most_kept = most_kept_seconds * rate
    most_unchecked = min(most_kept, MAX_CLIP_SECONDS * rate, MAX_ARRAY_BYTES // (4 * channels))
    queue = av.AudioFifo()
    packets: list[Any] = []
    ends: list[int] = []
    count = 0
    with explaining():
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise RowError(f"it is cut short or damaged, {count / rate:.1f} s from its start. Copy it again")
            # A container can misstate how much of Opus to skip. Given only the bytes, the decoder knows it itself.
            is_bare = is_opus and not packets and packet.size and not packet.is_discard
            for frame in decode(av.Packet(bytes(packet)) if is_bare else packet):
                count += frame.samples
                if count > most_unchecked:
                    if count > MAX_CLIP_SECONDS * rate:
                        raise RowError(
                            f"it is longer than the limit of {MAX_CLIP_SECONDS:,} s. Cut it into shorter rows"
                        )
                    if count > most_kept:
                        continue
                    require_array_size(4 * count * channels)
                enqueue(queue, frame, rate)
            packets.append(packet)
            ends.append(count)
    _require_no_gaps(stream, packets, ends)
    return Decoded(packets, ends, count, dequeued(queue, channels) if count <= most_kept else None)


def enqueue(queue: Any, frame: Any, rate: int) -> None:
    frame.pts = None
    if frame.sample_rate != rate:
        raise RowError(_CHANGES)
    try:
        queue.write(frame)
    except ValueError:
        raise RowError(_CHANGES) from None


def dequeued(queue: Any, channels: int) -> np.ndarray:
    """Returns all that is in the queue, as (samples, channels) of int16 or float32."""
    if (frame := queue.read()) is None:
        return np.zeros((0, channels), np.float32)
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype == np.uint8:
        return (values.astype(np.int16) - 128) << 8
    if values.dtype.kind == "f":
        return require_audible(np.ascontiguousarray(values, np.float32))
    return values if values.dtype == np.int16 else (values / 2 ** (8 * values.itemsize - 1)).astype(np.float32)


def require_stated_end(stream: Any, found: Decoded) -> None:
    """Damage in the last cluster or packets leaves no gap in the times. The audio just ends early."""
    container, tagged = stream.container, re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    if len(container.streams) == 1 and container.duration:
        stated = container.duration / pyav().time_base
    elif tagged:
        stated = 3600 * int(tagged[1]) + 60 * int(tagged[2]) + float(tagged[3])
    else:
        return
    last = next((place for place in reversed(range(len(found.ends))) if found.packets[place].pts is not None), 0)
    start = float((found.packets[last].pts or 0) * stream.time_base) if found.packets else 0
    end = start + (found.size - (found.ends[last - 1] if last else 0)) / stream.rate
    if stated - end > _TOLERATED_SECONDS:
        raise RowError(f"it is damaged: it states {stated:.2f} s, but its audio ends at {end:.2f} s. Copy it again")


def _require_no_jumps(stream: Any, packets: list[Any], ends: list[int], heard: list[int]) -> None:
    """ASF's times follow its samples closely, so one lost packet shows, however short it is."""
    # The first two packets hold the decoder's delay.
    timed = [place for place in heard[2:] if packets[place].pts is not None]
    times = np.array([packets[place].pts for place in timed]) * float(stream.time_base)
    lags = times - np.array([ends[place - 1] for place in timed]) / stream.rate
    most = 0.9 * np.diff(ends, prepend=0).max() / stream.rate
    for place in np.flatnonzero(np.diff(lags) > most)[:1]:
        raise RowError(f"it is damaged: audio is missing {times[place]:.1f} s from its start. Copy it again")


def _require_no_gaps(stream: Any, packets: list[Any], ends: list[int]) -> None:
    """A demuxer skips what it cannot read, and the timestamps then run ahead of the samples."""
    if not ends or stream.codec_context.name == "shorten":
        return
    heard = np.flatnonzero(np.diff(ends, prepend=0)).tolist()
    if stream.container.format.name == "asf":
        _require_no_jumps(stream, packets, ends, heard)
    timed = [place for place in (*heard[:2], *heard[-2:]) if packets[place].pts is not None]
    if not timed:
        return
    stated = float((packets[timed[-1]].pts - packets[timed[0]].pts) * stream.time_base)
    found = (ends[timed[-1] - 1] - (ends[timed[0] - 1] if timed[0] else 0)) / stream.rate if timed[-1] else 0
    if abs(stated - found) > _TOLERATED_SECONDS + _TOLERATED_DRIFT * stated:
        raise RowError(
            f"its timestamps cover {stated:.2f} s, but it has {found:.2f} s of audio. It is damaged, or its "
            "recording had gaps. Copy it again, or fill the gaps with ffmpeg -i IN -af aresample=async=1 OUT.flac"
        )
