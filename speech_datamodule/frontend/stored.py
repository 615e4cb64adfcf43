"""Decides whether a manifest's stored features are the ones that data.features asks for."""

from speech_datamodule.corpus.lengths import probe_rows
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.components import extractor_name
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.fbank import Fbank
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.reporting import name_some

MAKER_COLUMN = "features_from"


def probed_widths(reader: SpeechReader, table: Table) -> list[int]:
    """Returns the width of a few rows' stored features, with 0 for audio."""

    def probe() -> list[int]:
        if not table.has_audio or is_named_as_sound(table.first_location):
            return [0]
        try:
            headers = probe_rows(table, reader.locator(table), reader.config.cache)
        except RowError:
            # A task may read only the joined columns.
            if table.facts.joined:
                return [0]
            raise
        return [header.width for header in headers.values()]

    return reader.stages.once(("widths", table.cached.name), probe)


def _makers_of(table: Table) -> set[str]:
    makers = {table.facts.features_from}
    if column := table.column_for(MAKER_COLUMN):
        makers = set(map(str, table.categories(column)[1]))
    return makers - {""}


def model_maker(reader: SpeechReader) -> str:
    """Returns the name of the extractor whose features the model takes.

    `fbank` also serves Lhotse's stored features, which are on another scale. The first manifest says which it is.
    """

    def of_first_table() -> str:
        if not any(reader.splits.values()):
            return "fbank"
        table = reader.first_corpus().tables[0]
        if _makers_of(table) == {"lhotse"} and any(probed_widths(reader, table)):
            return "lhotse"
        return "fbank"

    name = extractor_name(reader.extractor)
    if name != "fbank":
        return name
    return reader.assets.get("feature maker", of_first_table)


def audio_refusal(reader: SpeechReader) -> str | None:
    """Returns why data.features may not be computed from audio."""
    if model_maker(reader) == extractor_name(reader.extractor):
        return None
    return (
        "The model takes Lhotse's stored features, but data.features would compute Kaldi's from audio, which are on "
        "another scale. Choose data/features=lhotse. For a model that is already trained, make the DataModule with "
        "that, and call its use_checkpoint."
    )


def maker_refusal(reader: SpeechReader, table: Table) -> str | None:
    """Returns why stored features in this table may not be served, should it have any."""
    wanted = model_maker(reader)
    makers = _makers_of(table)
    # The default extractor stands for any filterbank of Kaldi's kind, since those say nothing of their maker.
    if makers == {wanted} or (wanted == "fbank" and not makers):
        return None
    if makers:
        return (
            f"{table.manifest} has stored features from {name_some(sorted(makers))}, but the model takes {wanted!r}. "
            "Choose the extractor that made them, or give a manifest of the audio."
        )
    source = reader.sources.get(table.key)
    path = source.path if source and isinstance(source.path, str) else str(table.manifest)
    return (
        f"{table.manifest} has stored features, and nothing shows that {wanted!r} made them. Give a manifest of the "
        f"audio, such as a Kaldi folder's wav.scp. If it did make them, name the source as Source({path!r}, "
        f"constants={{{MAKER_COLUMN!r}: {wanted!r}}}), or in a config as "
        f'{{path: "{path}", constants: {{{MAKER_COLUMN}: {wanted}}}}}.'
    )


def stored_features_refusal(reader: SpeechReader, table: Table) -> str | None:
    """Returns a refusal if the table has stored features of another maker or width than the settings ask for."""
    extractor = reader.extractor
    if isinstance(extractor, Waveform):
        return None
    from_audio = audio_refusal(reader)
    if from_audio and 0 in probed_widths(reader, table):
        return f"{table.manifest} has audio. {from_audio}"
    other_maker = maker_refusal(reader, table)
    # A checkpoint spells out every option, and holds the width that each row is then checked against.
    takes_any_width = reader.assets.are_restored or (type(extractor) is Fbank and not extractor.states_width)
    if takes_any_width and not other_maker:
        return None
    widths = set(probed_widths(reader, table)) - {0}
    if not widths:
        return None
    if other_maker or extractor.feature_size in widths:
        return other_maker
    return (
        f"{table.manifest} has stored features of {max(widths)} bins, but data.features asks for "
        f"{extractor.feature_size}. Give a manifest of the audio, such as a Kaldi folder's wav.scp, or set "
        f"data.features.num_mel_bins={max(widths) - getattr(extractor, 'use_energy', False)}."
    )
