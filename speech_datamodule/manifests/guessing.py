"""Builds the errors and warnings for a manifest or a column that is not understood."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests import headless
from speech_datamodule.manifests.delimited import plain_name, require_few_columns
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.reporting import name_some
from speech_datamodule.storage.locations import is_named_as_sound

_IN_SECONDS = r"([ _]time)?([ _]?\(?(s|sec|secs|seconds)\)?)?"
# For each of our columns, what others call it. The first pattern that fits any column wins.
_LIKELY_NAMES = {
    "audio": [r".*(audio|wav|speech|clip|file|path|recording).*"],
    "id": [r"id|key|(utt|utterance|segment|sample)_?id"],
    "text": [r"text|sentence|transcript(ion)?|txt|wrd|words", r".*(text|sentence|transcri|caption|translation).*"],
    "speaker": [r"(speaker|spk|spkr|client|reader)(_?(id|name))?"],
    "start": [rf"(start|begin|onset|tmin|from){_IN_SECONDS}", "offset"],
    # Beside an onset, an offset is the end.
    "end": [rf"(end|stop|finish|tmax|to){_IN_SECONDS}", "offset"],
    "duration": [rf"(duration|dur){_IN_SECONDS}|seconds"],
    "channel": [r"channel(_(id|selector))?"],
}
_TIMES, _CHANNELS = r"^\d*\.?\d*$|^null$", r'^"?([0-9]|[AB])?"?$|^null$'
_THE_REST = "all that follows each start"
# Fields that would change the samples or the text. Each has our column for it, a pattern for its cells, and what the
# user gets while it is unused.
_FIELDS_WITH_A_MEANING = {
    **dict.fromkeys(["channel", "channel_id", "channel_selector"], ("channel", _CHANNELS, "the mean of the channels")),
    **dict.fromkeys(["start", "offset", "start_time", "begin_time", "begin"], ("start", _TIMES, "whole files")),
    **dict.fromkeys(["start_s", "start_sec", "start_secs", "start_seconds"], ("start", _TIMES, "whole files")),
    **dict.fromkeys(["onset", "tmin"], ("start", _TIMES, "whole files")),
    **dict.fromkeys(["stop", "finish", "tmax"], ("end", _TIMES, _THE_REST)),
    **dict.fromkeys(["end", "end_time", "end_s", "end_sec", "end_secs", "end_seconds"], ("end", _TIMES, _THE_REST)),
    **dict.fromkeys(["duration", "dur"], ("duration", _TIMES, _THE_REST)),
    # Only seconds can be mapped.
    **dict.fromkeys(["start_ms", "offset_ms", "start_sample"], (None, _TIMES, "whole files")),
    "vad": (None, "", "the audio with its pauses"),
    "wav_opts": (None, "", "whole files"),
    "text_filepath": (None, "", "no text from those files"),
    "token_labels": (None, "", "the tokenizer's own tokens"),
}


def override(columns: Mapping[str, str]) -> str:
    """Returns the overrides for data.manifest.columns, as they are typed on a command line."""
    return " ".join(shlex.quote(f"+data.manifest.columns.{ours}={_for_hydra(name)}") for ours, name in columns.items())


def _for_hydra(name: str) -> str:
    """Without quotes, Hydra refuses brackets and other alphabets, and reads 1 as a number."""
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else '"' + name.replace('"', '\\"') + '"'


def likely_column(ours: str, names: list[str]) -> str | None:
    found = (name for pattern in _LIKELY_NAMES[ours] for name in names if re.fullmatch(pattern, plain_name(name)))
    return next(found, None)


def unknown_manifest(path: Path, first_row: Mapping[str, Any]) -> ManifestError:
    """Returns the error for a table with no known audio column, with a guess at how to read it."""
    require_few_columns(path, len(first_row))
    names = [name for name in first_row if name.strip()]
    if any(map(is_named_as_sound, names)):
        return headless.unnamed_cells(path, headless.first_row(path))
    sounds = [name for name in names if isinstance(first_row[name], str) and is_named_as_sound(first_row[name].strip())]
    guesses: dict[str, str] = {}
    for ours in _LIKELY_NAMES:
        left = [name for name in names if name not in guesses.values()]
        if name := likely_column(ours, sounds if ours == "audio" and sounds else left):
            guesses[ours] = name
        elif ours == "audio" and sounds:
            guesses[ours] = sounds[0]
    if "text" not in guesses:
        sentences = [name for name in names if name not in sounds and " " in str(first_row[name]).strip()]
        # If there are several, one may be a note or a title.
        guesses |= {"text": sentences[0]} if len(sentences) == 1 else {}
    found = f"{path} is in no format that we know, and names no audio. Its columns are: "
    found += f"{name_some((name[:60] for name in names), most=30)}."
    if "audio" not in guesses:
        return ManifestError(f"{found} Name the one with the audio's path, as in {override({'audio': 'NAME'})}.")
    needed = {ours: plain_name(name) for ours, name in guesses.items() if plain_name(name) != ours}
    unused = name_some((name[:60] for name in names if name not in guesses.values()), most=30)
    return ManifestError(
        f"{found} This would probably read it, if its times are in seconds: {override(needed)}\n"
        f"In Python, that is manifest=Manifest(columns={needed})."
        + (f"\nThat leaves out {unused}. If one is the text, the start or the end, map it too." if unused else "")
    )


def missing_text(manifest: Path | str, names: list[str]) -> ManifestError:
    found = f"{manifest} has no text, which training needs. Its columns are: {name_some(names, most=30)}."
    if name := likely_column("text", names):
        return ManifestError(
            f"{found} Its format has another name for the text. This would probably read it: {override({'text': name})}"
        )
    return ManifestError(
        f"{found} Add a text column named one of: tgt_text (fairseq), text, sentence or transcript. Or name yours "
        "in data.manifest.columns.text. A folder of audio takes its text from a .txt or .lab beside each file."
    )


def notes_on_unused(read: Reading) -> list[str]:
    """Returns a warning for each unused field that may say which samples or text are meant."""
    (columns, facts), notes = read, []
    is_served = {
        "whole files": "start" not in columns and "first_sample" not in columns,
        _THE_REST: "start" in columns and "duration" not in columns,
    }
    for field, (ours, form, served) in _FIELDS_WITH_A_MEANING.items():
        column = facts.headers.get(field, "")
        if ":" not in column or not (is_served[served] if form == _TIMES else ours not in columns):
            continue
        cells = pc.utf8_trim_whitespace(pc.unique(columns[column]))
        says_nothing = pc.is_in(cells, pa.array(["", "null", *(["0", "0.0"] if form == _TIMES else [])]))
        if not pc.all(says_nothing).as_py() and pc.all(pc.match_substring_regex(cells, form)).as_py():
            remedy = f"To use it, add {override({ours: field})}" if ours else "To use it, apply it to your data first"
            notes.append(f"has the field {field!r}, which is not used, so you get {served}. {remedy}.")
    return notes
