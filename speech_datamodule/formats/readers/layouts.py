"""Published corpora whose manifest is a plain table. Each is a declaration, and one function reads them all."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.delimited import DelimitedFile, Header, Quoting, header_names
from speech_datamodule.formats.parsers.json_columns import renamed_parts
from speech_datamodule.formats.parsers.json_records import is_json
from speech_datamodule.formats.parsers.label_files import row_lines
from speech_datamodule.formats.parsers.parts import from_parts
from speech_datamodule.formats.readers.columns import USUAL_NAMES, Lines, Names, from_cells, with_users
from speech_datamodule.table.blocks import converted
from speech_datamodule.table.facts import Reading
from speech_datamodule.table.strings import trimmed
from speech_datamodule.util.textfile import SAMPLE_LINES, filled_lines, numbered_lines

LABEL_SUFFIXES = (".wrd", ".ltr", ".phn")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    # For each of our columns, the file's names for it. The first that it has is taken.
    names: Names
    # A file has this layout if its header has all the names in any one of these.
    signatures: Sequence[Sequence[str]] = ()
    # A table with a column `audio` is otherwise taken to be the user's own, whatever its other columns are.
    may_have_audio: bool = False
    # For a file with no header: the pattern of a row, and the names of its cells. `skips` lines come before the rows.
    headless: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    skips: int = 0
    # The quoting in the corpus's official files.
    quoting: Quoting = "auto"
    # Our column, a pattern, and what replaces it. They are applied in turn, by default not to a column that the
    # user has mapped.
    rewrites: Sequence[tuple[str, str, str]] = ()
    rewrites_mapped_columns: bool = False
    # The groups of this pattern, found in the manifest's path, are languages.
    languages: str = ""
    # Where relative paths start, from the manifest's folder. {stem} is the manifest's name without its suffix.
    audio_folders: Sequence[str] = ("",)
    channel: int | None = None
    # `beside` lists the other files that belong to a manifest. `join` adds their columns and returns warnings.
    beside: Callable[[Path], list[Path]] = lambda path: []
    join: Callable[[DelimitedFile], list[str]] = lambda file: []

    def has_lines(self, lines: Lines) -> bool:
        if (lines.audio_header and not self.may_have_audio) or not self.header_of(lines.path):
            return False
        return not self.skips or "\t" not in next(filled_lines(lines.path))[1]

    def header_of(self, path: Path) -> Header | Sequence[str] | None:
        """Returns what `DelimitedFile` needs if the file has this layout, and otherwise None."""
        if found := next((names for names in self.signatures if header_names(path, names)), None):
            return found
        filled = ((number, line.split("\t")) for number, line in numbered_lines(path) if line.strip(' \t"'))
        rows = list(itertools.islice(filled, self.skips, SAMPLE_LINES if self.headless else 0))
        # If a header follows the skipped line, that line was only a title.
        if self.skips and rows and len(rows[0][1]) > 1 and not re.search(r"\d", "".join(rows[0][1])):
            return None
        for pattern, names in self.headless.items():
            fitting = [cells for _, cells in rows if re.fullmatch(pattern, _bare(cells))]
            # Half are enough, so that a faulty row is named by its line, even if it is the first.
            if fitting and 2 * len(fitting) >= len(rows):
                is_quoted = all(re.fullmatch('(".*")?', cell) for cell in fitting[0])
                unnamed = [""] * (len(fitting[0]) - len(names))
                return Header(rows[0][0] - 1, "\t", [*names, *unnamed], is_quoted, implied_by="this format")
        return None


def _bare(cells: list[str]) -> str:
    """Returns the row without the quotes and the empty last cells that a spreadsheet adds."""
    return "\t".join(cell.strip(' "') for cell in cells).rstrip("\t")


def _validated_clips(path: Path) -> list[Path]:
    """CoVoST is released without transcripts and speakers, which are in Common Voice's own table."""
    validated = path.with_name("validated.tsv")
    return [validated] if validated.is_file() and not header_names(path, ["path", "sentence"]) else []


def _add_validated_clips(file: DelimitedFile) -> list[str]:
    for path in _validated_clips(file.path):
        clips = DelimitedFile(path, ["path", "sentence"], published="backslash").columns
        places = pc.index_in(trimmed(file.columns["path"]), trimmed(clips["path"]).combine_chunks())
        file.columns = {name: cells.take(places).fill_null("") for name, cells in clips.items()} | file.columns
        if places.null_count:
            return [
                f"has {places.null_count} clip(s) that {path.name} lacks, so they have no transcript and no speaker. "
                "To leave them out, as fairseq does, give a source with where=\"sentence != ''\"."
            ]
    return []


def _label_files(path: Path) -> list[Path]:
    """Returns the files beside a wav2vec manifest, such as train.wrd, that have a line for each row."""
    return [file for suffix in LABEL_SUFFIXES if (file := path.with_suffix(suffix)).is_file()]


def _add_label_files(file: DelimitedFile) -> list[str]:
    for path in _label_files(file.path):
        file.columns[path.suffix[1:]] = trimmed(row_lines(path, file.path, len(file.columns["path"])))
    if "ltr" in file.columns:
        # `H I | Y O U |`
        letters = pc.replace_substring(file.columns["ltr"], " ", "")
        file.columns["ltr_as_words"] = trimmed(pc.replace_substring(letters, "|", " "))
    return []


def _mls_subsets(path: Path) -> list[Path]:
    return sorted(path.parent.glob("limited_supervision/**/handles.txt"))


def mls_suffix(path: Path) -> str:
    """MLS is released as FLAC and as Opus, with the same tables."""
    first = next(itertools.chain(path.parent.glob("audio/*/*/[0-9]*.*"), [Path("absent.flac")]))
    return ".opus" if first.suffix == ".opus" and not first.with_suffix(".flac").exists() else ".flac"


def _add_mls_columns(file: DelimitedFile) -> list[str]:
    ids = trimmed(file.columns["id"])
    file.columns["file"] = pc.replace_substring_regex(
        ids, r"^(\d+)_(\d+)_.*", rf"audio/\1/\2/\0{mls_suffix(file.path)}"
    )
    for path in _mls_subsets(file.path):
        subset = path.relative_to(file.path.parent).parts[1]
        is_listed = pc.is_in(ids, pa.array([line for _, line in filled_lines(path)], pa.large_string()))
        others = file.columns.get("limited_supervision", pa.scalar("", pa.large_string()))
        file.columns["limited_supervision"] = pc.if_else(is_listed, subset, others)
    return []


_CLIPS = [
    ("id", r"\.mp3$", ""),
    # Common Voice's first releases left the suffix out.
    ("audio", r"^([^.]+)$", r"\1.mp3"),
    ("audio", r"^([^/]+)$", r"clips/\1"),
]
_CLIP_NAMES = {"id": ["path"], "audio": ["path"], "speaker": ["client_id"]}
_COUNT = r"\d[\d.,eE+]*"
_ONE_LANGUAGE = "(?P<source_language>(?P<target_language>{}))"

LAYOUTS = {
    "covost": Layout(
        signatures=[("path", "sentence", "translation"), ("path", "translation", "split")],
        names={**_CLIP_NAMES, "text": ["translation"], "source_text": ["sentence"]},
        quoting="backslash",
        may_have_audio=True,
        rewrites=_CLIPS,
        rewrites_mapped_columns=True,
        languages=r"covost[^/.]*\.(?P<source_language>[a-zA-Z-]+)_(?P<target_language>[a-zA-Z-]+)\.[^/]*$",
        beside=_validated_clips,
        join=_add_validated_clips,
    ),
    "common_voice": Layout(
        signatures=[("client_id", "path", "sentence")],
        names={**_CLIP_NAMES, "text": ["sentence"], "source_language": ["locale"], "target_language": ["locale"]},
        may_have_audio=True,
        rewrites=_CLIPS,
        rewrites_mapped_columns=True,
    ),
    "voxpopuli": Layout(
        signatures=[("id", "raw_text", "normalized_text", "speaker_id")],
        names={"id": ["id"], "audio": ["id"], "text": ["normalized_text"], "speaker": ["speaker_id"]},
        quoting="none",
        rewrites=[("audio", "^(....).*", r"\1/\0.ogg"), ("speaker", "^None$", "")],
        languages=_ONE_LANGUAGE.format("(?<=/)[a-z]{2}") + "(_accented)?/[^/]*$",
    ),
    "audiofolder": Layout(
        signatures=[("file_name",)],
        # Hugging Face serves whole files, whatever times a row has.
        names={
            **{name: theirs for name, theirs in USUAL_NAMES.items() if name not in ("start", "end", "duration")},
            "id": ["id", "file_name"],
            "audio": ["file_name"],
        },
        rewrites=[("audio", r"\\", "/")],
    ),
    "coqui": Layout(
        signatures=[("audio_file", "text"), ("wav_filename", "transcript")],
        names={
            "id": ["audio_file", "wav_filename"],
            "audio": ["audio_file", "wav_filename"],
            "text": ["text", "transcript"],
            "speaker": ["speaker_name", "client_id"],
        },
        rewrites=[("id", r"^wavs/|\.wav$", "")],
        audio_folders=["", "wavs"],
    ),
    "wenet": Layout(
        signatures=[("key", "wav"), ("key", "feat")],
        names={
            "id": ["key"],
            "audio": ["wav", "feat"],
            "text": ["txt", "text"],
            "speaker": ["spk", "speaker"],
            "start": ["start"],
            "end": ["end"],
            "duration": ["duration"],
        },
        audio_folders=[],
        channel=0,
    ),
    "fleurs": Layout(
        headless={
            rf"{_COUNT}\t\d+\.wav(\t[^\t]*){{3}}\t{_COUNT}\t\w+": (
                *("sentence_id", "file_name", "raw_transcription", "transcription"),
                *("characters", "num_samples", "gender"),
            )
        },
        names={"id": ["file_name"], "audio": ["file_name"], "text": ["transcription"], "n_frames": ["num_samples"]},
        quoting="none",
        rewrites=[("id", r"\.wav$", "")],
        languages=_ONE_LANGUAGE.format("(?<=/)[a-z]{2,3}(_[a-z]{4})?_([a-z]{2}|419)") + "/[^/]*$",
        audio_folders=["audio/{stem}", "{stem}"],
    ),
    "mls": Layout(
        headless={r"\d+_\d+_\d+\t[^\t]*": ("id", "transcript")},
        names={"id": ["id"], "audio": ["file"], "text": ["transcript"], "speaker": ["id"]},
        quoting="none",
        rewrites=[("speaker", "_.*", "")],
        languages="mls_" + _ONE_LANGUAGE.format("[a-z]+") + "(_opus)?/[^/]*/[^/]*$",
        beside=_mls_subsets,
        join=_add_mls_columns,
    ),
    "wav2vec": Layout(
        headless={
            rf"[^\t]+\t{_COUNT}": ("path", "samples"),
            # AV-HuBERT's.
            rf"([^\t]+\t){{3}}{_COUNT}\t{_COUNT}": ("id", "video", "path", "video_frames", "samples"),
        },
        skips=1,
        names={
            "id": ["id", "path"],
            "audio": ["path"],
            "n_frames": ["samples"],
            "text": ["wrd", "ltr_as_words", "phn"],
        },
        quoting="none",
        audio_folders=["{first_line}"],
        beside=_label_files,
        join=_add_label_files,
    ),
}


def read_layout(layout: Layout, path: Path, options: Manifest) -> Reading:
    names = with_users(layout.names, options)
    if is_json(path):
        columns, facts = from_parts(path, renamed_parts(path, names), audio_is_optional=options.audio_is_optional)
    else:
        header = layout.header_of(path) or _expected_header(layout, path, names)
        file = DelimitedFile(path, header, options.quoting, layout.quoting)
        notes = [*_notes_on_quotes(file), *layout.join(file)]
        columns, facts = from_cells(file, names)
        facts.notes += notes
    for name, pattern, replacement in layout.rewrites:
        if name in columns and (name not in options.mapping or layout.rewrites_mapped_columns):
            rewrite = functools.partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement)
            columns[name] = converted(columns[name], rewrite)
    found = re.search(layout.languages, path.absolute().as_posix())
    for name, language in found.groupdict().items() if found else ():
        columns.setdefault(name, pa.repeat(pa.scalar(language, pa.large_string()), len(columns["id"])))
    # The user has asked for the transcript in place of its translation.
    if "source_language" in columns and set(names["text"][:1]) & set(names.get("source_text", ())):
        columns["target_language"] = columns["source_language"]
    first_line = _bare(next(filled_lines(path))[1].split("\t")) if layout.skips else ""
    known = {"stem": path.name.partition(".")[0], "first_line": first_line}
    facts.audio_folders = [folder.format(**known) for folder in layout.audio_folders]
    facts.conventions.channel = layout.channel
    return columns, facts


def _notes_on_quotes(file: DelimitedFile) -> list[str]:
    """This is only a warning, since the official file may look like this, and must be read as it is."""
    if not file.is_as_published or (row := file.first_doubtful_quote()) is None:
        return []
    return [
        f"has a cell in line {file.line(row)} that is quoted the way that spreadsheets do it. Its quotes are kept, as "
        "in the published corpus. If the file was saved again, set data.manifest.quoting=spreadsheet."
    ]


def _expected_header(layout: Layout, path: Path, names: Names) -> Header | Sequence[str]:
    """Returns the header to require if the user named this layout, so that the error says what is missing."""
    if layout.headless:
        return Header(layout.skips, "\t", list(next(iter(layout.headless.values()))), implied_by="this format")
    mapped = [names["audio"][0], *names["text"][:1]]
    return mapped if header_names(path, mapped) else layout.signatures[0]
