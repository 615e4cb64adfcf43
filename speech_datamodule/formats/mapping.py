"""Checks that a table's columns were filled from the fields that the user meant."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.options import suggestion
from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import FORMATS
from speech_datamodule.formats.guessing import ignoring, override, unknown_manifest
from speech_datamodule.formats.parsers.records import leaves
from speech_datamodule.storage.locations import is_named_as_sound, parse_location
from speech_datamodule.table.blocks import blocks, first_where
from speech_datamodule.table.columns import Kind, Owner, holds_json, is_extra
from speech_datamodule.table.facts import plain_name
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some


def unused_columns(table: Table, options: Manifest) -> dict[str, str]:
    """Returns the column of each field that fills none of ours, and that the options do not name."""
    named = set(map(plain_name, [*options.mapping.values(), *options.ignore]))
    extras = {plain_name(header): column for header, column in table.facts.headers.items() if is_extra(column)}
    return {
        field: column for field, column in extras.items() if field not in named and column not in table.facts.joined
    }


def origins(table: Table, ours: str) -> Iterator[str]:
    """Yields the manifest's names for the fields that filled one of our columns."""
    filled = table.facts.origins or table.facts.headers
    names = [plain_name(field) for field, column in filled.items() if column == ours]
    return iter(sorted(names, key=lambda name: name != ours))


def require_one_text(table: Table, options: Manifest, *, is_for_synthesis: bool) -> None:
    """Refuses a table with two different texts, unless the options or the format's own loader choose one."""
    used = next(origins(table, "text"), "text")
    # In WebDataset, the member `txt` is the text by convention.
    is_chosen = "text" in (*options.mapping, *options.positions) or used == "txt" or table.facts.rows_are == "packed"
    if is_chosen or not table.has("text") or "text" in table.facts.joined:
        return
    names = list(FORMATS[table.facts.format].rival_texts)
    if is_for_synthesis:
        names += FORMATS[table.facts.format].rival_texts_to_speak
    for field, column in unused_columns(table, options).items():
        if field in names and (row := _first_other_text(table, column)) is not None:
            raise ManifestError(
                f"{table.describe(row)}: its {used} is {table.value('text', row)[:60]!r}, and its {field} is "
                f"{table.value(column, row)[:60]!r}. Choose the text with {override({'text': used})} or "
                f"{override({'text': field})}"
            )


def problem_of_empty_texts(corpus: Corpus) -> str | None:
    """Some rows, or a whole source of noise, may rightly have an empty text. All of them may not."""
    for table in corpus.tables:
        if first_where(table.columns["text"], lambda some: pc.match_substring_regex(some, r"[^\s\pZ]")) is not None:
            return None
    manifests = ", ".join(str(table.manifest) for table in corpus.tables)
    return (
        f"The text is empty in every training row of {manifests}, so there is nothing to learn. Export it again, or "
        f"name the column that has the text, as in {override({'text': 'NAME'})}."
    )


def missing_audio(table: Table) -> ManifestError:
    """Returns the error for a manifest with no audio, once something asks for it. A field is likely to be unmapped."""
    cells = {}
    for header, column in table.facts.headers.items():
        row = 0
        if table.kind(column) is Kind.JSON:
            row = first_where(table.columns[column], lambda some: pc.not_equal(some, "null")) or 0
        if column != "audio" and not (header == "id" and table.facts.ids == "made"):
            cells[header] = table.value(column, row)
    return ManifestError(
        f"{unknown_manifest(table.manifest, leaves(cells))}\n"
        "A task reads any other column with row.audio(NAME, aligned=False), and a list with row.audios(NAME)."
    )


def _first_other_text(table: Table, column: str) -> int | None:
    start = 0
    for texts, others in zip(blocks(table.columns["text"]), blocks(table.cells(column)), strict=True):
        if holds_json(column):
            values = map(json.loads, others.to_pylist())
            others = pa.array((value if isinstance(value, str) else "" for value in values), pa.large_string())
        texts, others = pc.utf8_trim_whitespace(texts), pc.utf8_trim_whitespace(others)
        row = pc.index(pc.and_(pc.not_equal(texts, others), pc.not_equal(others, "")), True).as_py()
        if row >= 0:
            return start + row
        start += len(texts)
    return None


def require_mapped(table: Table, options: Manifest, others: Iterable[Table], *, is_saved: bool) -> str | None:
    """Refuses a mapping to a column that the table lacks. If it is meant for one of `others`, returns a warning.

    `is_saved` says that the mapping may be a checkpoint's, which other tables have needed.
    """
    if table.facts.rows_are == "packed":
        return None
    absent = {}
    for ours, theirs in options.mapping.items():
        column = _column(table, theirs)
        if column in table.facts.joined and column != ours:
            raise ManifestError(
                f"manifest.columns names {theirs!r} as the {ours} of {table.manifest}, but that column comes from a "
                f"join. Rename it there, as in join={{'path': ..., 'columns': {{{ours!r}: {theirs!r}}}}}."
            )
        if column:
            _require_in_every_row(table, ours, theirs, column)
        # `audio` may name the extension of a tar's members.
        elif ours != "audio" or not table.has_audio or _has_other_audio(table):
            absent[ours] = theirs
    others = list(others) if absent else []
    for ours, theirs in absent.items():
        own = list(origins(table, ours))
        mapped = [other for other in others if _column(other, theirs)]
        # If the mapping passes over a column in another manifest, that column is not wanted in this one either.
        is_passed_over = any(is_extra(_column(other, field) or "") for other in mapped for field in own)
        if is_passed_over or not (mapped or (is_saved and not own)):
            raise ManifestError(
                f"{table.manifest} has no column {theirs!r}, which manifest.columns names as its {ours}. "
                f"{suggestion(theirs, table.headers())}Its columns are: {name_some(table.headers(), most=30)}. Fix "
                "data.manifest.columns, or read it by its own columns with Source(path, manifest=Manifest())."
            )
    if not absent:
        return None
    return f"{table.manifest} has no column {name_some(absent.values())}, so it is read by its format's own columns."


def _column(table: Table, header: str) -> str | None:
    columns = (column for name, column in table.facts.headers.items() if plain_name(name) == plain_name(header))
    return next(columns, None)


def _require_in_every_row(table: Table, ours: str, theirs: str, column: str) -> None:
    """A record that lacks the mapped field has been filled from the format's own."""
    others = [field for field in origins(table, ours) if field != plain_name(theirs)]
    if not others or not holds_json(column):
        return
    if (row := first_where(table.cells(column), lambda some: pc.equal(some, "null"))) is not None:
        raise ManifestError(
            f"{table.describe(row)}: it has no {theirs}, which manifest.columns names as the {ours}. Fill it in. "
            f"To skip such rows, add: {ignoring(Manifest(), others)} data.on_error=skip"
        )


def _has_other_audio(table: Table) -> bool:
    def is_member(location: str) -> bool:
        return parse_location(location)[2] is not None

    cells = (table.value(column, 0) for column in table.columns_of(Owner.MANIFEST))
    is_audio = is_member if is_member(table.first_location) else is_named_as_sound
    return any(isinstance(cell, str) and is_audio(cell) for cell in cells)
