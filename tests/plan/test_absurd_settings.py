"""Numbers past any real use are refused before anything is allocated for them."""

import pytest

from speech_datamodule import (
    AudioDataModule,
    Batching,
    Crop,
    DataError,
    Fbank,
    KaldiChunkDataModule,
    Loader,
    Mixing,
    Source,
    SpecAugment,
    SpeechToTextDataModule,
)
from tests.support.corpora import write_split
from tests.support.pairs import write_jsonl


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        (Batching, "max_seconds", 1e300),
        (Batching, "max_seconds", 1e-300),
        (Batching, "max_rows", 10**400),
        (Batching, "pad_to_multiple", 10**12),
        (Mixing, "weights", {"fr": 1e308}),
        (Mixing, "schedule", [{"epoch": 1, "alpha": 1e9}]),
        (Mixing, "schedule", [{"epoch": epoch} for epoch in range(1001)]),
        (Crop, "samples", 10**12),
        (Fbank, "num_mel_bins", 10**8),
        (SpecAugment, "time_masks", 10**9),
        (Loader, "num_workers", 10**5),
    ],
)
def test_a_number_out_of_range_is_named(group, name, value):
    with pytest.raises(DataError, match=rf"{name}.* at (most|least) \d"):
        group(**{name: value})


def test_a_seed_or_a_name_may_be_any_number():
    assert AudioDataModule(seed=2**80, train=Source("a", constants={"code": 10**30})).seed == 2**80


NO_CAP = {"max_seconds": None, "max_rows": 10**9}


@pytest.mark.parametrize(
    ("cls", "role", "options", "message"),
    [
        (AudioDataModule, "train", {"mixing": {"epoch_hours": 1e9}}, "draws would number.*epoch_hours"),
        (AudioDataModule, "train", {"mixing": {"epoch_hours": 100}, "batching": NO_CAP}, "over 6 hours"),
        (AudioDataModule, "train", {"batching": NO_CAP | {"pad_to_seconds": 3600}}, "over 2 GiB"),
        (AudioDataModule, "val", {"val": "long", "batching": NO_CAP}, "over 6 hours"),
        (AudioDataModule, "val", {"val": "long", "crop": {"samples": 9, "evaluation": "windows"}}, "windows would"),
        (KaldiChunkDataModule, "train", {"chunks": {"repeat": 10**9}, "batching": NO_CAP}, "over 6 hours"),
        (KaldiChunkDataModule, "train", {"chunks": {"max_frames": 10**6, "short": "repeat"}}, "over 6 hours"),
        (KaldiChunkDataModule, "val", {"val": "long", "chunks": {"window_frames": 9}}, "windows would"),
        (SpeechToTextDataModule, "predict", {"predict": "long", "windows": {"seconds": 30}}, "windows of long.*'b'"),
    ],
)
def test_a_pass_or_a_batch_of_absurd_size_is_refused(tmp_path, cls, role, options, message):
    write_split(root := tmp_path / "corpus", "train", [0.3] * 40, same_audio=True)
    rows = [{"id": "a", "audio": "train_0.wav", "duration": 1}, {"id": "b", "audio": "b.wav", "duration": 1e9}]
    write_jsonl(root / "long.jsonl", rows)
    sets = {"train": "train"} if role == "train" else {}
    data = cls(root=root, on_error="skip", loader={"num_workers": 0}, **sets, **options)
    with pytest.raises(DataError, match=message):
        next(iter(getattr(data, f"{role}_dataloader")()))
