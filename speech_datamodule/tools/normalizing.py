"""PaddleSpeech's text-to-speech normaliser."""

import array
import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from speech_datamodule.config.options import PathLike, checked, local_path
from speech_datamodule.features.normalize import Moments
from speech_datamodule.formats.parsers.label_files import read_id_map, write_id_map
from speech_datamodule.formats.readers.paddle_tts import ARRAY_FIELDS, FILES_BESIDE, paddle_records
from speech_datamodule.storage import outputs
from speech_datamodule.storage.locations import Locator
from speech_datamodule.tasks.text_to_speech.utterances import Scaler, UtteranceMaker, read_scaler
from speech_datamodule.text.phones import Blank, number_phones
from speech_datamodule.util.errors import ManifestError, RowError, SettingsError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress

Result = TypeVar("Result")
Record = dict[str, Any]

_METADATA = outputs.Kind(
    "normalised metadata as it was written",
    outputs.starts_with(rb'\{"utt_id": "(?:[^"\\]|\\.)*", "text": \['),
    is_signed=True,
)
_ARRAY = outputs.Kind("an array of normalised metadata")
# For the statistics and the maps. Users also put their own beside the metadata.
BESIDE_METADATA = outputs.Kind("a file as normalize or pack wrote it", is_signed=True)


def normalize(
    metadata: PathLike,
    output: PathLike,
    *,
    stats: PathLike | None = None,
    phones: PathLike | None = None,
    speakers: PathLike | None = None,
    train: PathLike | None = None,
    blank: Blank = "syllable",
    copy_waves: bool = True,
    workers: int = 4,
) -> Path:
    """Normalises text-to-speech features, and writes what PaddleSpeech's VITS normaliser writes.

    An earlier result in `output` is replaced once the new one is complete, and no other file is. Any of `stats`,
    `phones` and `speakers` that is None is computed in one pass, and saved in `output`. The `normalize` command takes
    these arguments as keys, or the PaddleSpeech flags named below.

    Args:
        metadata: The raw `metadata.jsonl` from preprocessing. PaddleSpeech's flag is `--metadata`.
        output: The local folder to write to, which must not hold the raw data. The flag is `--dumpdir`.
        stats: The `.npy` file of the features' means and standard deviations. The flag is `--feats-stats`.
        phones: The file that maps phones to ids. The flag is `--phones-dict`.
        speakers: The file that maps speakers to ids. The flag is `--speaker-dict`.
        train: The raw metadata that missing statistics and maps are computed from. None means `metadata`. For dev and
            test sets, give this or the files that were saved for the training set.
        blank: Where blank tokens go between the phones, as for `TextToSpeechDataModule`: `syllable`, `phone` or
            `none`. The flag `--add-blank` takes true for `syllable` and false for `none`.
        copy_waves: Whether to copy each waveform to `output`. If not, the new metadata points to the original. The flag
            `--skip-wav-copy` turns this off.
        workers: The number of threads.

    Returns:
        The path of the new `metadata.jsonl`.

    Example:
        # Needs the raw dump of PaddleSpeech's preprocessing.
        normalize("dump/train/raw/metadata.jsonl", "dump/train/norm")
        normalize("dump/dev/raw/metadata.jsonl", "dump/dev/norm", train="dump/train/raw/metadata.jsonl")
    """
    source = Path(checked("metadata", metadata, PathLike)).absolute()
    folder = local_path("output", output).resolve()
    blank, copy_waves = checked("blank", blank, Blank), checked("copy_waves", copy_waves, bool)
    workers = max(1, checked("workers", workers, int))
    count = _check_names(source, folder)
    result = folder / "metadata.jsonl"
    outputs.require_replaceable(result, _METADATA, [source, train or source])
    given = {"stats": stats, "phones": phones, "speakers": speakers}
    files = {name: Path(path).absolute() for name, path in given.items() if path}
    with outputs.explained(folder), _staging_folder(result) as staging:
        computed = _survey(Path(train or source).absolute(), staging, FILES_BESIDE.keys() - files.keys(), workers)
        files |= computed
        scaler = Scaler(read_scaler(files["stats"]))
        maker = _maker(source, scaler, read_id_map(files["phones"]), read_id_map(files["speakers"]), blank)
        beside = []
        for name, path in files.items():
            target = folder / FILES_BESIDE[name]
            # Training reads the files beside the metadata, so one from an earlier run must not stay.
            if name in computed or target.exists():
                beside.append(outputs.Output(target, BESIDE_METADATA, path.read_bytes()))
                outputs.require_replaceable(target, BESIDE_METADATA, content=beside[-1].content)
        for path in computed.values():
            path.unlink()
        save = functools.partial(_save_array, str(folder), str(staging), _METADATA.is_ours(result))
        records = _each(source, lambda record: _write_one(record, maker, save, copy_waves), workers)
        _write_longest_first(progress(records, "Normalising", total=count), outputs.staged(result))
        outputs.move_into_place(result, beside=beside)
    return result


@contextlib.contextmanager
def _staging_folder(result: Path) -> Iterator[Path]:
    folder = outputs.staged(result).parent
    # A killed run leaves it.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _maker(
    source: Path, scaler: Scaler | None, phones: dict[str, int], speakers: dict[str, int], blank: Blank
) -> UtteranceMaker:
    locator = Locator([source.parent, Path.cwd()], retries=3)
    return UtteranceMaker(
        locator=locator, scalers={"feats": scaler} if scaler else {}, phones=phones, speakers=speakers, blank=blank
    )


def _each(source: Path, work: Callable[[Record], Result], workers: int) -> Iterator[Result]:
    def named(placed: tuple[str, Record]) -> Result:
        try:
            return work(placed[1])
        except RowError as error:
            raise RowError(f"{source}, {placed[0]}, id {placed[1]['utt_id']!r}: {error}") from error

    return map_in_order(named, paddle_records(source), workers, batch=16)


def _check_names(source: Path, folder: Path) -> int:
    """Output files are named after the ids, so this comes before anything is written. Returns the number of records."""
    hashes, inputs = array.array("q"), {str(source.parent)}
    for place, record in paddle_records(source):
        name = record["utt_id"]
        if any(character in name for character in "/\\\0") or len(name.encode(errors="replace")) > 240:
            raise ManifestError(
                f"{source}, {place}: the id {name[:60]!r} cannot be a file's name. Rename it, with no slashes."
            )
        if "phones" not in record:
            raise ManifestError(
                f"{source}, {place}: {name!r} has no phones; it is normalised already. Give the raw metadata."
            )
        hashes.append(hash(name))
        inputs.update(os.path.dirname(record[field]) for field in ARRAY_FIELDS if isinstance(record.get(field), str))
    values, counts = np.unique(hashes, return_counts=True)
    for repeated in values[counts > 1].tolist():
        place, record = [
            (place, record) for place, record in paddle_records(source) if hash(record["utt_id"]) == repeated
        ][1]
        raise ManifestError(f"{source}, {place}: the id {record['utt_id']!r} is repeated. Give each record its own.")
    if not hashes:
        raise ManifestError(f"{source} has no records. Check that preprocessing finished.")
    if any((base / name).resolve() == folder for name in inputs for base in (source.parent, Path.cwd()) if name):
        raise SettingsError(f"{folder} holds the raw data, which would be overwritten. Choose another output folder.")
    return len(hashes)


def _survey(train: Path, folder: Path, missing: set[str], workers: int) -> dict[str, Path]:
    """Computes the missing files in one pass, and saves them in `folder`."""
    files = {name: folder / FILES_BESIDE[name] for name in missing}
    if not files:
        return files
    reader = _maker(train, None, {}, {}, "none")
    moments, symbols, names = Moments(), set[str](), set[str]()

    def measured(record: Record) -> tuple[Record, Moments | None]:
        return record, Moments.of(reader.features(record)) if "stats" in files else None

    for record, part in progress(_each(train, measured, workers), "Computing statistics"):
        if part and moments.count and len(part.mean) != len(moments.mean):
            raise RowError(
                f"{train}, id {record['utt_id']!r}: it has {len(part.mean)} bins, but earlier records have "
                f"{len(moments.mean)}. Extract its features again."
            )
        moments += part or Moments()
        symbols.update(record.get("phones", ()))
        names.update([str(record["speaker"])] if "speaker" in record else [])
    if "stats" in files:
        np.save(files["stats"], np.array(moments.scaler(), dtype=np.float32))
    if "phones" in files:
        write_id_map(files["phones"], number_phones(symbols))
    if "speakers" in files:
        write_id_map(files["speakers"], {name: index for index, name in enumerate(sorted(names) or ["default"])})
    return files


def _save_array(folder: str, staging: str, has_earlier_result: bool, name: str, values: np.ndarray) -> str:
    """Returns the path that the array will have."""
    with open(f"{staging}/{name}", "wb") as file:
        np.lib.format.write_array(file, values)
    path = os.path.join(folder, name)
    if not has_earlier_result and os.path.exists(path):
        outputs.require_replaceable(Path(path), _ARRAY, content=Path(staging, name).read_bytes())
    return path


def _write_one(
    record: Record, maker: UtteranceMaker, save: Callable[[str, np.ndarray], str], copy_waves: bool
) -> tuple[int, bytes]:
    def saved(field: str, values: np.ndarray) -> str:
        return save(f"{record['utt_id']}_{field}.npy", values)

    def found(path: Any) -> Any:
        if not isinstance(path, str):
            return path
        candidates = [os.path.abspath(os.path.join(base, path)) for base in maker.locator.folders]
        return candidates[0] if len(candidates) == 1 else next(filter(os.path.exists, candidates), candidates[0])

    utterance = maker.make(record, maker.features(record))
    result = {"utt_id": record["utt_id"], "text": utterance.tokens.tolist(), "text_lengths": len(utterance.tokens)}
    result |= {"feats": saved("feats", utterance.features), "feats_lengths": len(utterance.features)}
    if "wave" in record:
        result["wave"] = saved("wave", maker.array(record["wave"], "wave")) if copy_waves else found(record["wave"])
    optional = {
        "spk_id": utterance.speaker_id,
        "spk_emb": found(record.get("spk_emb")),
        "durations": None if utterance.durations is None else utterance.durations.tolist(),
        **{
            field: saved(field, values)
            for field in ("pitch", "energy")
            if (values := getattr(utterance, field)) is not None
        },
        "language": record.get("language"),
    }
    result |= {field: value for field, value in optional.items() if value is not None}
    return record["feats_lengths"], json.dumps(result, ensure_ascii=False).encode() + b"\n"


def _write_longest_first(lines: Iterable[tuple[int, bytes]], path: Path) -> None:
    """The lines wait in a file, so that memory holds only two numbers for each."""
    lengths, offsets = array.array("q"), array.array("q", [0])
    with tempfile.TemporaryFile(dir=path.parent) as waiting, path.open("wb") as file:
        for length, line in lines:
            lengths.append(-length)
            offsets.append(offsets[-1] + waiting.write(line))
        waiting.flush()
        for index in np.argsort(lengths, kind="stable"):
            file.write(os.pread(waiting.fileno(), offsets[index + 1] - offsets[index], offsets[index]))
