"""Builds the errors for a manifest or a column that is not understood."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers import headless
from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.formats.parsers.records import problem_of
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some

_BEFORE = r"((seg|segment|utt|utterance|audio|clip|speech|time|ts|t)_?)?"
_AFTER = r"(_?(time|timestamp|ts))?(_?\(?(s|secs?|seconds|(?P<unit>ms|msec|millis|milliseconds|samples?|frames?))\)?)?"
# For each of our columns that chooses a part of the audio, the names of fields that may be meant as it.
SPAN_NAMES = {
    "start": rf"{_BEFORE}(start|begin|beg|onset|offset|from|tmin|xmin|stime){_AFTER}|first_sample|t0",
    "end": rf"{_BEFORE}(end|stop|finish|to|tmax|xmax|etime){_AFTER}|last_sample|t1",
    "duration": rf"{_BEFORE}(duration|dur){_AFTER}",
    "channel": r"(audio_)?(channel|chan)(_?(id|idx|index|selector))?",
}
# For each of our columns, what others call it. The first pattern that fits any column wins.
_LIKELY_NAMES = {
    "audio": [r".*(audio|wav|speech|clip|file|path|recording).*"],
    "id": [r"id|key|(utt|utterance|segment|sample)_?id"],
    "text": [r"text|sentence|transcript(ion)?|txt|wrd|words", r".*(text|sentence|transcri|caption|translation).*"],
    "speaker": [r"(speaker|spk|spkr|client|reader)(_?(id|name))?"],
    # Beside an onset, an offset is the end.
    "start": ["onset", SPAN_NAMES["start"]],
    "end": [SPAN_NAMES["end"], "offset"],
    "duration": [SPAN_NAMES["duration"], "seconds"],
    "channel": [SPAN_NAMES["channel"]],
}
# Files that are mistaken for a manifest: what each is, and the pattern of one of its lines.
_TIME = r"\d+(\.\d*)?"
_ANNOTATIONS = {
    ".ctm": ("a CTM, which times each word of a recording", rf"\S+ \S{{1,2}} {_TIME} {_TIME} \S+( {_TIME})?"),
    ".stm": ("an STM, which times each sentence of a recording", rf"\S+ \S{{1,2}} \S+ {_TIME} {_TIME} .+"),
    ".rttm": ("an RTTM, which times each speaker's turns in a recording", rf"SPEAKER \S+ \d+ {_TIME} {_TIME} .+"),
}


def override(columns: Mapping[str, str]) -> str:
    """Returns the overrides for data.manifest.columns, as they are typed on a command line."""
    return " ".join(shlex.quote(f"+data.manifest.columns.{ours}={_for_hydra(name)}") for ours, name in columns.items())


def ignoring(options: Manifest, fields: Iterable[str]) -> str:
    """Returns the override that adds these fields to data.manifest.ignore."""
    names = ",".join(map(_for_hydra, [*options.ignore, *fields]))
    return shlex.quote(f"data.manifest.ignore=[{names}]")


def _for_hydra(name: str) -> str:
    """Without quotes, Hydra refuses brackets and other alphabets, and reads 1 as a number."""
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else '"' + name.replace('"', '\\"') + '"'


def has_other_unit(field: str) -> bool:
    name = field.rpartition(".")[2]
    matches = (re.fullmatch(pattern, name) for pattern in SPAN_NAMES.values())
    return name.endswith("_sample") or any(match and match.groupdict().get("unit") for match in matches)


def _fits(ours: str, cell: Any) -> bool:
    """Whether the first row's cell could be that column of ours."""
    if ours == "audio":
        return isinstance(cell, str) and re.search(r"\.[A-Za-z]\w{1,4}(:\d+)*$|://|\|$", cell.strip()) is not None
    if ours == "text":
        return isinstance(cell, str) and re.search(r"[^\W\d_]", cell) is not None and not is_named_as_sound(cell)
    return cell != "" and cell is not None and problem_of({"audio": "a", "start": None, ours: cell}) is None


def _likely_columns(ours: str, row: Mapping[str, Any]) -> list[str]:
    fitting = [name for name in row if _fits(ours, row[name]) and not has_other_unit(plain_name(name))]
    for pattern in _LIKELY_NAMES[ours]:
        if found := [name for name in fitting if re.fullmatch(pattern, plain_name(name).rpartition(".")[2])]:
            return found
    return []


def _guesses(row: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the columns that could be each of ours. Each has been tried on the row."""
    sounds = [name for name, cell in row.items() if isinstance(cell, str) and is_named_as_sound(cell.strip())]
    guesses = {"audio": sounds or _likely_columns("audio", row)}
    for ours in _LIKELY_NAMES:
        taken = [name for names in guesses.values() for name in names]
        left = {name: cell for name, cell in row.items() if name not in taken}
        guesses.setdefault(ours, _likely_columns(ours, left))
        if ours == "text" and not guesses[ours]:
            guesses[ours] = [name for name, cell in left.items() if _fits(ours, cell) and " " in cell.strip()]
    times = {ours: row[guesses[ours][0]] for ours in ("start", "end", "duration") if guesses[ours]}
    if problem_of({"audio": "a", "start": None, **times}):
        guesses |= {ours: [] for ours in times}
    return guesses


def unknown_manifest(path: Path | str, first_row: Mapping[str, Any]) -> ManifestError:
    """Returns the error for a table with no known audio column, with a way to read it if its first row shows one."""
    require_few_columns(path, len(first_row))
    row = {name: cell for name, cell in first_row.items() if name.strip()}
    for suffix, (_, pattern) in _ANNOTATIONS.items():
        if re.fullmatch(pattern, " ".join(" ".join(row).split())) and not any(map(is_named_as_sound, row)):
            return _not_a_manifest(path, suffix)
    if any(map(is_named_as_sound, row)) and isinstance(path, Path):
        return headless.unnamed_cells(path, headless.first_row(path))
    found = f"{path} is in no format that we know, and names no audio. Its columns are: "
    found += f"{name_some((name[:60] for name in row), most=30)}."
    guesses = _guesses(row)
    if not guesses["audio"]:
        return ManifestError(
            f"{found} None of them holds a path in the first row. Name the one that should, as in "
            f"{override({'audio': 'NAME'})}, or set data.manifest.format to a function of your own."
        )
    if len(guesses["audio"]) > 1:
        choices = " or ".join(override({"audio": plain_name(name)}) for name in guesses["audio"][:5])
        return ManifestError(f"{found} Choose its audio with {choices}")
    chosen = {ours: names[0] for ours, names in guesses.items() if len(names) == 1}
    needed = {ours: plain_name(name) for ours, name in chosen.items() if plain_name(name) != ours}
    unused = name_some((name[:60] for name in row if name not in chosen.values()), most=30)
    return ManifestError(
        f"{found} This would probably read it, if its times are in seconds: {override(needed)}\n"
        f"In Python, that is manifest=Manifest(columns={needed})."
        + (f"\nThat leaves out {unused}. If one is the text, the start or the end, map it too." if unused else "")
    )


def require_no_annotation(path: Path) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _ANNOTATIONS and path.is_file():
        raise _not_a_manifest(path, suffix)


def _not_a_manifest(path: Path | str, suffix: str) -> ManifestError:
    return ManifestError(
        f"{path} is {_ANNOTATIONS[suffix][0]}. It has no paths of audio, so it is not a manifest. Make a table from "
        "it with a row for each utterance, and the columns audio, start, end and text."
    )


def missing_text(manifest: Path | str, first_row: Mapping[str, Any]) -> ManifestError:
    found = f"{manifest} has no text, which training needs. Its columns are: {name_some(first_row, most=30)}."
    if names := _likely_columns("text", first_row):
        choices = " or ".join(override({"text": name}) for name in names[:5])
        return ManifestError(
            f"{found} Its format has another name for the text. This would probably read it: {choices}"
        )
    return ManifestError(
        f"{found} Add a text column named one of: tgt_text (fairseq), text, sentence or transcript. Or name yours "
        "in data.manifest.columns.text. A folder of audio takes its text from a .txt or .lab beside each file."
    )
