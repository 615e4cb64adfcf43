"""Every format: how it is recognised, which files it has, how they are read, and whether that works by URL."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats import pieces
from speech_datamodule.formats.places import LocalPlace, Place
from speech_datamodule.formats.readers import (
    columns,
    datasets,
    fairseq,
    kaldi_folder,
    layouts,
    lhotse,
    lhotse_shar,
    librispeech,
    ljspeech,
    mustc,
    nemo,
    paddle_tts,
    path_list,
    plain_audio,
    predictions,
    speechbrain,
    tar_shards,
)
from speech_datamodule.formats.readers.arrow_files import open_arrow, open_parquet
from speech_datamodule.formats.shards import linked
from speech_datamodule.formats.shards.published import with_present_shards
from speech_datamodule.formats.shards.store import Sharded, ShardStore
from speech_datamodule.formats.shards.tables import Open
from speech_datamodule.formats.splits import TABLES_INSIDE, shard_files, shards_in
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.shards import Shard
from speech_datamodule.storage.sounds.opening import starts_as_sound
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.columns import Kind
from speech_datamodule.table.facts import Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError


class Site(NamedTuple):
    """Where a manifest's shards are."""

    store: ShardStore
    # The manifest's own folder, also if a copy of it is read.
    folder: Place
    # The folder of NeMo's tars, if that is another.
    tars: str | None = None
    # For a remote manifest: its URL, and its shards and format if the look-up has come upon them.
    url: str = ""
    shards: Sequence[str] = ()
    format: str = ""


@dataclasses.dataclass(frozen=True)
class Request:
    """A local manifest to read. `labels` is a label file for Kaldi data."""

    cache: Cache
    name: str
    path: Path
    format: str
    options: Manifest
    wants_audio: bool
    labels: Path | None
    site: Site

    @property
    def origin(self) -> Path | str:
        return self.site.url or self.path

    def table(self, read: Callable[[], Reading], files: Sequence[Path], surroundings: Any = None) -> Table:
        """The table is made again when any of the files changes, or when `surroundings` does."""
        self.require(files)
        return self._cached(read, files, surroundings)

    def shards(self, places: Sequence[Path | str]) -> list[Shard]:
        self.require(places)
        return self.site.store.look_up(places)

    def table_of(self, sharded: Sharded, files: Sequence[Path] = ()) -> Table:
        return self._cached(sharded.read, files, sharded.key)

    def require(self, files: Sequence[object]) -> None:
        if not files:
            raise ManifestError(f"{self.path} holds no {self.format} files. Check the path, and data.manifest.format.")

    def _cached(self, read: Callable[[], Reading], files: Sequence[Path], surroundings: Any) -> Table:
        options = self.options
        key = [self.format, options.quoting, options.mapping, options.positions, options.ignore, options.lhotse_source]
        return cached_table(
            self.cache, self.name, self.origin, read, [key, options.audio_is_optional, surroundings], files
        )


def _never(*_: object) -> Any:
    return ()


@dataclasses.dataclass(frozen=True)
class Format:
    read: Callable[[Request], Table]

    # How a file is recognised, in the order in which these are tried: by its name, by the suffix of a pattern, by its
    # first bytes, and by the column that the user maps as the audio, among the others.
    has_name: Callable[[str], bool] = _never
    pattern_suffixes: tuple[str, ...] = ()
    has_start: Callable[[bytes], bool] = _never
    has_mapped_audio: Callable[[str, set[str]], bool] = _never
    # Then JSON, by having all the fields of one of these.
    signatures: Sequence[Sequence[str]] = ()
    # Any other text, by its lines. `resembles` is asked only if no format has them.
    has_lines: Callable[[columns.Lines], bool] = _never
    resembles: Callable[[columns.Lines], bool] = _never

    # How a folder is recognised. It returns the files to copy, if the folder is remote.
    in_folder: Callable[[Place, Manifest], Sequence[str]] = _never
    # Whether its reader takes no folder, so that a folder stands for the file that is found in it.
    is_one_file: bool = False

    # By URL: the names of the files to copy with a manifest of that name, and why a folder or a copy cannot be read.
    beside: Callable[[str, Place], Sequence[str]] = _never
    folder_refusal: str = ""
    file_refusal: Callable[[Path], str] = _never
    # Its files with this suffix are not copied.
    shard_suffix: str = ""

    # The fields that could each be the text, if the format does not say which one is. Synthesis may have more.
    rival_texts: Sequence[str] = ()
    rival_texts_to_speak: Sequence[str] = ()
    # Whether its reader applies every field that the format defines.
    is_closed: bool = False


def _reader(
    read: Callable[[Path, Manifest], Reading],
    files: Callable[[Path], list[Path]] = lambda path: [path],
    surroundings: Callable[[Path], Any] = _never,
    *,
    has_variables: bool = True,
) -> Callable[[Request], Table]:
    """For a reader that needs only the path and the options. `has_variables` allows paths such as `$data_root/a`."""

    def read_table(request: Request) -> Table:
        def read_rows() -> Reading:
            cells, facts = read(request.path, request.options)
            if has_variables and facts.rows_are != "packed":
                cells["audio"] = speechbrain.without_path_variable(cells["audio"])
            facts.format = request.format
            return cells, facts

        return request.table(read_rows, files(request.path), surroundings(request.path))

    return read_table


def _read_tars(request: Request) -> Table:
    shards = request.shards(request.site.shards or shard_files(request.path, ".tar"))
    return request.table_of(tar_shards.webdataset(request.site.store, shards, request.options))


def _read_list(request: Request) -> Table:
    listed = path_list.listed_shards(request.path)
    if not listed:
        return _reader(path_list.read_path_list, has_variables=False)(request)
    sharded = tar_shards.webdataset(request.site.store, request.shards(listed), request.options, are_beside=False)
    return request.table_of(sharded)


def _read_parquet(request: Request) -> Table:
    site = request.site
    files = site.shards or ([site.url] if site.url else shard_files(request.path, ".parquet"))
    if files and pieces.is_piece(os.path.basename(files[0])) and site.folder.has_file(pieces.UNFINISHED):
        raise pieces.unfinished(site.folder.where)
    return _read_tables(request, files, open_parquet)


def _read_predictions(request: Request) -> Table:
    if request.path.is_file():
        return _reader(predictions.read_lines)(request)
    found = linked.of_pieces(request.site.store, request.site.folder)
    rows = Sharded(found.key, lambda: predictions.read_pieces(request.origin, found.rows(), request.options))
    table = request.table_of(rows)
    table.links = {name: found.files for name in table.columns if table.kind(name) is Kind.ARRAY}
    return table


def _read_saved(request: Request) -> Table:
    return _read_tables(request, datasets.saved_files(request.path, request.site.folder), open_arrow)


def _read_tables(request: Request, files: Sequence[Path | str], open_file: Open) -> Table:
    store = request.site.store
    sharded = datasets.tables(store, request.origin, request.shards(files), open_file, request.options)
    return with_present_shards(request.cache, store, request.table_of(sharded), request.site.folder)


def _read_lhotse(request: Request) -> Table:
    files, sharded = lhotse.manifests(request.path, request.site.store, request.site.folder, request.options)
    request.require(files)
    return request.table_of(sharded, files)


def _read_audio(request: Request) -> Table:
    path = request.path
    if path.exists() and not path.is_dir():
        return plain_audio.read_audio_files(
            request.cache, request.name, path, [(path.name, str(path))], request.options
        )
    return plain_audio.read_audio_tree(request.cache, request.name, path, LocalPlace(path), request.options)


def _read_kaldi(request: Request) -> Table:
    scps = kaldi_folder.scp_names(request.options.kaldi_source, request.wants_audio)
    data = kaldi_folder.KaldiData.at(request.path, scps, request.labels)
    return request.table(data.read, data.files())


def _read_nemo(request: Request) -> Table:
    site = request.site
    files = nemo.nemo_manifests(request.path)
    request.require(files)
    sharded = nemo.manifests(request.path, site.store, site.folder, site.tars, request.options)
    return request.table_of(sharded, files)


def _layout(name: str, surroundings: Callable[[Path], Any] = _never, **fields: Any) -> Format:
    layout = layouts.LAYOUTS[name]
    read = _reader(
        functools.partial(layouts.read_layout, layout),
        lambda path: [path, *layout.beside(path)],
        # Its languages may be in its path.
        lambda path: [path.absolute().parts[-3:], surroundings(path)],
    )
    return Format(read, has_lines=layout.has_lines, is_one_file=True, **fields)


def _tables_in(folder: Place) -> list[str]:
    return [name for name in TABLES_INSIDE if folder.has_file(name)][:1]


def _table_in(folder: Place, options: Manifest) -> list[str]:
    tables = _tables_in(folder)
    is_librispeech = tables and folder.path and librispeech.librispeech_files(folder.path)
    return [] if is_librispeech else tables


def _saved_dataset_in(folder: Place, options: Manifest) -> list[str]:
    is_beside_table = options.format == "auto" and _tables_in(folder)
    return [] if is_beside_table else datasets.saved_in(folder)


def _mls_in(folder: Place, options: Manifest) -> list[str]:
    name = "transcripts.txt"
    if not folder.has_file(name):
        return []
    is_mls = layouts.LAYOUTS["mls"].header_of(folder.path / name) if folder.path else folder.has_folder("audio")
    return [name] if is_mls else []


def must_be_local(what: str) -> str:
    return f"is {what}, which cannot be read by URL. Copy it to a local disk, or pack it and name the pack."


_USUAL_TEXTS = columns.USUAL_NAMES["text"]

# A file of text has the first format whose `has_lines` accepts it.
FORMATS = {
    "fairseq": Format(
        _reader(fairseq.read_fairseq_tsv),
        has_lines=lambda lines: lines.has_header(*fairseq.REQUIRED),
        resembles=fairseq.has_mistyped_header,
    ),
    "ljspeech": Format(
        _reader(ljspeech.read_ljspeech, ljspeech.ljspeech_files, ljspeech.wav_folder),
        has_lines=lambda lines: ljspeech.is_ljspeech(lines.path, lines.options),
        in_folder=ljspeech.metadata_in,
        rival_texts=[*_USUAL_TEXTS, "normalized_transcription"],
    ),
    "speechbrain": Format(
        _reader(speechbrain.read_speechbrain),
        has_mapped_audio=speechbrain.has_mapped_audio,
        signatures=[["wav"]],
        has_lines=lambda lines: lines.has_header("id", "wav"),
        rival_texts=["wrd", "words", "transcript", "text", "normalized_text"],
    ),
    "covost": _layout("covost"),
    "common_voice": _layout(
        "common_voice",
        resembles=lambda lines: (
            not (lines.audio_header or lines.options.mapping) and lines.has_header("client_id", "path")
        ),
    ),
    "voxpopuli": _layout("voxpopuli"),
    "audiofolder": _layout(
        "audiofolder",
        has_mapped_audio=lambda audio, names: audio.endswith("_file_name") and "start" not in names,
        signatures=layouts.LAYOUTS["audiofolder"].signatures,
        rival_texts=_USUAL_TEXTS,
    ),
    "coqui": _layout("coqui"),
    "wenet": _layout("wenet", signatures=layouts.LAYOUTS["wenet"].signatures),
    "fleurs": _layout("fleurs"),
    "mls": _layout(
        "mls",
        layouts.mls_suffix,
        in_folder=_mls_in,
        folder_refusal=must_be_local("an MLS folder"),
        file_refusal=lambda _: must_be_local("an MLS manifest"),
    ),
    "wav2vec": _layout(
        "wav2vec", beside=lambda name, _: [os.path.splitext(name)[0] + suffix for suffix in layouts.LABEL_SUFFIXES]
    ),
    "list": Format(
        _read_list,
        has_lines=lambda lines: path_list.is_path_list(lines.path),
        file_refusal=path_list.refusal_by_url,
        rival_texts=_USUAL_TEXTS,
    ),
    "predictions": Format(
        _read_predictions,
        signatures=predictions.SIGNATURES,
        has_lines=predictions.has_lines,
        in_folder=lambda folder, _: list(filter(folder.has_file, (pieces.LIST, pieces.UNFINISHED))),
        is_closed=True,
    ),
    "columns": Format(
        _reader(columns.read_columns),
        signatures=[["audio"]],
        in_folder=_table_in,
        is_one_file=True,
        rival_texts=_USUAL_TEXTS,
    ),
    "kaldi": Format(
        _read_kaldi,
        has_name=kaldi_folder.is_scp,
        in_folder=lambda folder, _: list(filter(folder.has_file, kaldi_folder.scp_names("auto", True))),
        beside=lambda name, _: kaldi_folder.FILES_BESIDE_SCP if kaldi_folder.is_scp(name) else (),
    ),
    "mustc": Format(
        _reader(mustc.read_mustc, mustc.mustc_files, mustc.has_flac_talks),
        has_name=lambda name: name.endswith((".yaml", ".yml")),
        in_folder=mustc.segments_in,
        is_one_file=True,
        folder_refusal=must_be_local("a MuST-C folder"),
        file_refusal=lambda _: must_be_local("a MuST-C manifest"),
    ),
    "lhotse": Format(
        _read_lhotse,
        signatures=[["supervisions"], ["tracks"], ["sources"], ["recording_id", "start", "duration"], ["storage_type"]],
        in_folder=lhotse_shar.cuts_in,
        beside=lambda name, folder: [lhotse.name_of_other_half(name), *lhotse_shar.small_files(name, folder)],
        shard_suffix=".tar",
        is_closed=True,
    ),
    "nemo": Format(
        _read_nemo,
        pattern_suffixes=(".json", ".jsonl"),
        signatures=[["audio_filepath"], ["audio_file"], ["audio_filename"]],
        in_folder=nemo.manifests_in,
        # NeMo's recognisers read text, Canary reads answer, and its synthesis models prefer a normalised text.
        rival_texts=["answer"],
        rival_texts_to_speak=["normalized_text", "text_normalized"],
    ),
    "paddlespeech": Format(
        _reader(paddle_tts.read_paddle_tts, has_variables=False),
        signatures=[["feats_lengths"], ["speech_lengths"]],
        is_closed=True,
    ),
    "arrow": Format(
        _read_saved,
        shard_suffix=".arrow",
        has_name=lambda name: name.endswith(".arrow"),
        in_folder=_saved_dataset_in,
    ),
    "parquet": Format(
        _read_parquet,
        shard_suffix=".parquet",
        has_name=lambda name: name.endswith(".parquet"),
        has_start=lambda start: start.startswith(b"PAR1"),
        in_folder=lambda folder, _: shards_in(folder, ".parquet"),
    ),
    "webdataset": Format(
        _read_tars,
        shard_suffix=".tar",
        has_name=lambda name: name.endswith((".tar", ".tar.gz", ".tgz")),
        in_folder=lambda folder, _: shards_in(folder, ".tar"),
        rival_texts=_USUAL_TEXTS,
    ),
    "librispeech": Format(
        _reader(librispeech.read_librispeech, librispeech.librispeech_files),
        in_folder=librispeech.transcripts_in,
        folder_refusal=must_be_local("a LibriSpeech folder"),
    ),
    "audio": Format(_read_audio, has_name=is_named_as_sound, has_start=starts_as_sound),
}
# Where several formats fit a folder, a JSON record, lines or a near miss, these come first, in this order.
FIRST_FOR_FOLDERS = (
    "predictions",
    "kaldi",
    "mustc",
    "mls",
    "arrow",
    "ljspeech",
    "lhotse",
    "parquet",
    "webdataset",
    "columns",
)
FIRST_FOR_RECORDS = ("predictions", "nemo", "paddlespeech", "wenet", "speechbrain", "columns", "audiofolder")
FIRST_FOR_LINES = ("predictions",)
FIRST_FOR_RESEMBLANCE = ("common_voice",)
