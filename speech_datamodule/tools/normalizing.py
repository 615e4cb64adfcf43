"""PaddleSpeech's text-to-speech normaliser."""

import array
import contextlib
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from speech_datamodule.cache import atomic, write_whole
from speech_datamodule.errors import DataError, ManifestError, RowError, SettingsError
from speech_datamodule.features.normalize import Moments
from speech_datamodule.manifests.labels import read_id_map, write_id_map
from speech_datamodule.manifests.paddle_tts import ARRAY_FIELDS, FILES_BESIDE, paddle_records
from speech_datamodule.options import PathLike, checked, local_path
from speech_datamodule.parallel import map_in_order
from speech_datamodule.reporting import progress
from speech_datamodule.storage.locations import Locator
from speech_datamodule.tasks.text_to_speech.utterances import Scaler, UtteranceMaker, read_scaler
from speech_datamodule.text.phones import Blank, number_phones

Result = TypeVar("Result")
Record = dict[str, Any]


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

    The new metadata is written last and atomically, and nothing is written outside `output`. Any of `stats`, `phones`
    and `speakers` that is None is computed in one pass, and saved in `output`. The `normalize` command takes these
    arguments as keys, or the PaddleSpeech flags named below. See docs/text-to-speech.md.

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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (stats and phones and speakers):
            stats, phones, speakers = _survey(
                Path(train or source).absolute(), folder, stats, phones, speakers, workers
            )
        maker = _maker(
            source,
            Scaler(read_scaler(Path(stats).absolute())),
            read_id_map(Path(phones)),
            read_id_map(Path(speakers)),
            blank,
        )
        # Until the end, no metadata may point at arrays that are being replaced.
        (result := folder / "metadata.jsonl").unlink(missing_ok=True)
        records = _each(source, lambda record: _write_one(record, maker, folder, copy_waves), workers)
        _write_longest_first(progress(records, "Normalising", total=count), result)
    except OSError as error:
        raise DataError(f"Cannot write in {folder}: {error}. Check the folder and its free space.") from error
    return result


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


def _survey(
    train: Path, folder: Path, stats: PathLike | None, phones: PathLike | None, speakers: PathLike | None, workers: int
) -> tuple[PathLike, PathLike, PathLike]:
    """Computes and saves what is missing, in one pass."""
    reader = _maker(train, None, {}, {}, "none")
    moments, symbols, names = Moments(), set[str](), set[str]()
    surveyed = _each(train, lambda record: (record, None if stats else Moments.of(reader.features(record))), workers)
    for record, part in progress(surveyed, "Computing statistics"):
        if part and moments.count and len(part.mean) != len(moments.mean):
            raise RowError(
                f"{train}, id {record['utt_id']!r}: it has {len(part.mean)} bins, but earlier records have "
                f"{len(moments.mean)}. Extract its features again."
            )
        moments += part or Moments()
        symbols.update(record.get("phones", ()))
        names.update([str(record["speaker"])] if "speaker" in record else [])
    if not stats:
        np.save(content := io.BytesIO(), np.array(moments.scaler(), dtype=np.float32))
        write_whole(stats := folder / FILES_BESIDE["stats"], content.getvalue())
    if not phones:
        write_id_map(phones := folder / FILES_BESIDE["phones"], number_phones(symbols))
    if not speakers:
        numbers = {name: index for index, name in enumerate(sorted(names) or ["default"])}
        write_id_map(speakers := folder / FILES_BESIDE["speakers"], numbers)
    return stats, phones, speakers


def _write_one(record: Record, maker: UtteranceMaker, folder: Path, copy_waves: bool) -> tuple[int, bytes]:
    def saved(field: str, values: np.ndarray) -> str:
        path = os.path.join(folder, f"{record['utt_id']}_{field}.npy")
        # Removed first, so that a link of that name cannot lead outside the folder.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "xb") as file:
            np.lib.format.write_array(file, values)
        return path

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
    with tempfile.TemporaryFile(dir=path.parent) as waiting, atomic(path) as partial, partial.open("wb") as file:
        for length, line in lines:
            lengths.append(-length)
            offsets.append(offsets[-1] + waiting.write(line))
        waiting.flush()
        for index in np.argsort(lengths, kind="stable"):
            file.write(os.pread(waiting.fileno(), offsets[index + 1] - offsets[index], offsets[index]))
