"""Corpora in the shapes that datasets, webdataset and Lhotse write, and the folders of LibriSpeech and LJSpeech."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile

from speech_datamodule import DataError
from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.formats.splits import find_manifest, split_names
from speech_datamodule.util.cache import Cache
from tests.formats.test_formats import rows_of
from tests.storage.test_remote import write_tar
from tests.support.corpora import noise

SAMPLES = [noise(4000, seed).tolist() for seed in range(2)]


def wav(seed):
    content = io.BytesIO()
    soundfile.write(content, noise(4000, seed), 16000, format="WAV")
    return content.getvalue()


@pytest.fixture
def cells(tmp_path):
    def cells(name, *fields, **options):
        path = find_manifest(name, tmp_path)
        table = read_speech_manifest(Cache(tmp_path / "cache"), name, path, Manifest(**options), True, None)
        return [[table.value(table.column_for(field) or "", row) for row in range(len(table))] for field in fields]

    return cells


@pytest.fixture
def heard(tmp_path):
    def heard(name, **options):
        rows, _ = rows_of(tmp_path, name, tmp_path / "cache", **options)
        return [(text, samples.tolist()) for _, text, samples in rows]

    return heard


def write_parquet(path, features=None, sound="audio", **columns):
    columns = {sound: [{"bytes": wav(seed), "path": f"{seed}.wav"} for seed in range(2)], **columns}
    notes = {"info": {"features": {sound: {"_type": "Audio"}, **(features or {})}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns, metadata={"huggingface": json.dumps(notes)}), path)


def classes(*names):
    return {"names": names, "_type": "ClassLabel"}


def test_fleurs_repeats_its_ids_and_numbers_its_classes(tmp_path, cells):
    features = {"gender": classes("male", "female")}
    write_parquet(tmp_path / "m.parquet", features, id=[0, 0], transcription=["a", "a"], gender=[1, -1])
    assert cells("m", "id", "text", "gender") == [[0, 0], ["a", "a"], ["female", None]]
    assert [row[0] for row in rows_of(tmp_path, "m", tmp_path / "cache")[0]] == ["0", "0#2"]


@pytest.mark.parametrize(
    "columns",
    [
        {"audio_id": ["u", "v"], "normalized_text": ["a", "b"], "speaker_id": [0, 19], "language": [1, 0]},
        {"id": ["u", "v"], "sentence": ["a", "b"], "client_id": ["0", "19"], "locale": ["de", "en"]},
        {"audio_id": ["r", "r"], "segment_id": ["u", "v"], "text": ["a", "b"], "speaker": [0, 19], "language": [1, 0]},
    ],
    ids=["voxpopuli", "common_voice", "gigaspeech"],
)
def test_the_hubs_names_for_columns(tmp_path, cells, columns):
    write_parquet(tmp_path / "m.parquet", {"language": classes("en", "de")}, **columns)
    assert cells("m", "id", "text", "speaker", "target_language") == [["u", "v"], ["a", "b"], ["0", "19"], ["de", "en"]]


def test_parquet_audio_under_another_name_or_as_samples_or_as_a_span(tmp_path, heard, cells):
    expected = list(zip("ab", SAMPLES, strict=True))
    write_parquet(tmp_path / "m.parquet", sound="speech", text=["a", "b"], start=[50.0, 60.0], image=[b"x", b"y"])
    assert heard("m") == expected and cells("m", "start", "image") == [[50, 60], [None, None]]
    arrays = [{"array": [value / 32768 for value in samples], "sampling_rate": 16000} for samples in SAMPLES]
    write_parquet(tmp_path / "n.parquet", audio=arrays, text=["a", "b"])
    assert heard("n") == expected
    (tmp_path / "a.wav").write_bytes(wav(0))
    write_parquet(tmp_path / "o.parquet", audio=["a.wav"], text=["a"], start=[0.1])
    assert heard("o") == [("a", SAMPLES[0][1600:])]


def test_splits_in_one_folder_are_found_by_name_and_never_mixed(tmp_path, cells):
    for name in ("train-00000-of-00002", "train-00001-of-00002-3fa9", "other-00000-of-00001"):
        write_parquet(tmp_path / f"data/{name}.parquet", text=[name[:5]] * 2)
    assert cells("train", "text") == cells("data/train", "text") == [["train"] * 4]
    with pytest.raises(DataError, match=r"several splits: 'other', 'train'\. .* data/other\."):
        cells("data")
    (tmp_path / "data/train-00000-of-00002.parquet").unlink()
    with pytest.raises(DataError, match=r"1 shard.* is one of 2.* train-\*\.parquet"):
        cells("train")
    assert cells("data/train-*.parquet", "text") == [["train"] * 2]


def test_tars_are_named_by_pattern_and_their_splits_are_never_mixed(tmp_path, cells):
    (tmp_path / "w").mkdir()
    for name in ("train-008", "train-009", "train-010", "dev-008"):
        write_tar(tmp_path / f"w/{name}.tar", {"0.wav": wav(0), "0.txt": name.encode()})
    assert cells("w/train-{009..010}.tar", "id", "text") == [["0", "0#2"], ["train-009", "train-010"]]
    assert split_names("train", "w/{train,dev}-008.tar, x", tmp_path) == ["w/{train,dev}-008.tar", "x"]
    assert cells("w/{train,dev}-{008..008}.tar", "text") == [["train-008", "dev-008"]]
    with pytest.raises(DataError, match=r"lacks 'train-011\.tar'"):
        cells("w/train-{009..011}.tar")
    with pytest.raises(DataError, match=r"several splits.* w/dev-\*\.tar"):
        cells("w")


@pytest.mark.parametrize(
    "members",
    [
        {"k.WAV": wav(0), "k.TXT": b"x\r\n"},
        {"k.wav": wav(0), "k.transcript": b"x"},
        {"k.wav": wav(0), "k.normalized.txt": b"x"},
        {"k.txt": b"x", "k.wav": wav(0), "k.zh.txt": b"y", "k.xvector.npy": b"?", "k.words.json": b"[1]"},
        {"k.txt": b"x", "k.wav": wav(0), "k.json": b'{"text": "y"}'},
        {"__meta__/a.json": b"{}", "._k.wav": b"?", "k.wav": wav(0), "._k.txt": b"\xff", "k.txt": b"x"},
        {"k.json": b'{"wav": "a/b.mp3", "text": "x", "start": 80, "duration": 0.25}', "k.wav": wav(0)},
    ],
    ids=lambda members: " ".join(members),
)
def test_a_webdataset_sample_gives_its_own_sound_and_text(tmp_path, heard, members):
    write_tar(tmp_path / "s.tar", members)
    assert heard("s.tar") == [("x", SAMPLES[0])]


def test_webdataset_members_are_columns_in_any_order(tmp_path, cells):
    members = {"a.wav": wav(0), "b.wav": wav(1), "b.cls": b"7\n", "a.cls": b"3", "a.fr.txt": b"un", "b.fr.txt": b"deux"}
    write_tar(tmp_path / "s.tar", members)
    assert cells("s.tar", "id", "label", "fr.txt") == [["a", "b"], ["3", "7"], ["un", "deux"]]


def test_one_of_several_sounds_must_be_chosen(tmp_path, heard):
    write_tar(tmp_path / "s.tar", {"k.clean.wav": wav(0), "k.noisy.wav": wav(1), "k.txt": b"x"})
    with pytest.raises(DataError, match=r"s\.tar, k: .* 'clean\.wav', 'noisy\.wav'.*columns\.audio"):
        heard("s.tar")
    assert heard("s.tar", manifest={"columns": {"audio": "clean.wav"}}) == [("x", SAMPLES[0])]


def test_a_shar_folder_gives_its_texts(tmp_path, heard):
    (shar := tmp_path / "shar").mkdir()
    for seed in range(2):
        span = {"id": f"c_sp1.{seed}", "start": 0, "duration": 0.25, "channel": 0}
        recording = {"id": "r", "sources": [{"type": "shar", "channels": [0], "source": ""}]}
        cut = span | {"supervisions": [span | {"text": "ab"[seed]}], "recording": recording, "type": "MonoCut"}
        (shar / f"cuts.00000{seed}.jsonl.gz").write_bytes(gzip.compress(json.dumps(cut).encode()))
        write_tar(shar / f"recording.00000{seed}.tar", {f"{cut['id']}.wav": wav(seed), f"{cut['id']}.json": b"{}"})
    assert heard("shar") == [("a", SAMPLES[0]), ("b", SAMPLES[1])]
    (shar / "recording.000001.tar").unlink()
    with pytest.raises(DataError, match=r"cuts\.000001\.jsonl\.gz has no file of the Shar field 'recording'"):
        heard("shar")


def test_librispeechs_subsets_are_not_mixed_and_links_are_followed(tmp_path, cells):
    for subset, speaker in (("train-clean-100", 19), ("test-clean", 61), ("train-other-500", 20)):
        (chapter := tmp_path / f"all/{subset}/{speaker}/1").mkdir(parents=True)
        (chapter / f"{speaker}-1.trans.txt").write_text(f"{speaker}-1-0000 A B\n")
        (chapter / f"._{speaker}-1.trans.txt").write_bytes(b"\0\5")
    with pytest.raises(DataError, match="several splits: 'test-clean', 'train-clean-100'"):
        cells("all")
    (tmp_path / "train").mkdir()
    for subset in ("train-clean-100", "train-other-500"):
        (tmp_path / "train" / subset).symlink_to(tmp_path / "all" / subset)
    assert cells("train", "speaker", "text") == [["19", "20"], ["A B", "A B"]]


def write_ljspeech(root, content):
    (root / "lj/wavs").mkdir(parents=True)
    (root / "lj/metadata.csv").write_text(content)


@pytest.mark.parametrize(
    "content",
    [
        'a|"1" b|"one" b\nb|"c"|"c"\n',
        'a|"""1"" b"|"""one"" b"\nb|"""c"""|"""c"""\n',
        '||\nwavs/a.wav | "1" b | "one" b |\nb|"c"||\n',
    ],
)
def test_ljspeech_as_it_is_published_or_saved_again(tmp_path, cells, content):
    write_ljspeech(tmp_path, content)
    expected = [["wavs/a.wav", "wavs/b.wav"], ['"one" b', '"c"'], ['"1" b', '"c"']]
    assert cells("lj", "audio", "text", "raw_text") == expected


def test_an_ljspeech_folder_with_another_separator_is_refused_with_the_names_to_give(tmp_path, cells):
    write_ljspeech(tmp_path, "a;one;one\n")
    with pytest.raises(DataError, match=r"(?s)metadata\.csv has no header.*columns=\[audio,text"):
        cells("lj")


@pytest.mark.parametrize("separator", "|,")
def test_another_table_called_metadata_csv_is_not_ljspeech(tmp_path, cells, separator):
    write_ljspeech(tmp_path, "audio|text|speaker\nwavs/a.wav|one|0\n".replace("|", separator))
    assert cells("lj/metadata.csv", "audio", "text", "speaker") == [["wavs/a.wav"], ["one"], ["0"]]
