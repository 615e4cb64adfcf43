import csv
import functools
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, SpeechToTextDataModule, TextDataModule, TextToSpeechDataModule
from speech_datamodule.workers.builder import BatchBuilder
from tests.support.corpora import assert_same_batches, module, noise, only_batch, varied, write_split
from tests.support.jobs import command
from tests.support.kaldi_data import chunk_module, numbered, write_archive, write_folder, write_table
from tests.support.tools import pack

OPTIONS = {"augment": "specaugment", "batching": {"max_seconds": 2}, "tokenizer": {"model_type": "char"}}
SAMPLE = Path(__file__).parents[1] / "samples/pack-1"


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(14), language="en")
    return tmp_path / "corpus"


def batches(root, workers=0, **options):
    return SpeechToTextDataModule(
        root=root, **{"train": "train", "loader": {"num_workers": workers}, **OPTIONS, **options}
    ).train_dataloader()


@pytest.mark.parametrize("content", ["audio", "features"])
@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_pack_gives_the_same_batches(root, tmp_path, content, rate):
    features = {"sample_rate": rate, "num_mel_bins": 30}
    pack(
        module(root, features=features, loader={"num_workers": 2}),
        tmp_path / "packed",
        content=content,
        shard_hours=2 / 3600,
    )
    shards = list((tmp_path / "packed").glob("*.zip"))
    assert len(shards) == 3 and sum(len(zipfile.ZipFile(shard).namelist()) for shard in shards) == 14
    assert_same_batches(batches(tmp_path / "packed", features=features), batches(root, features=features))


@pytest.mark.long
def test_the_command_packs_spans_of_another_format(reference, tmp_path):
    result = command("pack", f"data.root={reference}/prompts", "data.train=formats/nemo_offsets.json", "output=out")
    assert result.returncode == 0, result.stderr
    assert_same_batches(
        batches(tmp_path / "out", train="nemo_offsets"),
        batches(reference / "prompts", train="formats/nemo_offsets.json"),
    )


def test_packing_goes_on_where_it_stopped(root, tmp_path):
    expected = list(batches(root))
    (root / "train_13.wav").rename(tmp_path / "away.wav")
    with pytest.raises(DataError, match="train13"):
        pack(module(root), tmp_path / "packed", shard_hours=2 / 3600)
    assert not (tmp_path / "packed/train.tsv").exists()
    (tmp_path / "away.wav").rename(root / "train_13.wav")
    (root / "train_0.wav").unlink()
    pack(module(root), tmp_path / "packed", shard_hours=2 / 3600)
    assert_same_batches(batches(tmp_path / "packed"), expected)


def test_a_finished_shard_is_written_again_if_its_audio_is_replaced(root, tmp_path):
    (root / "train_13.wav").rename(tmp_path / "away.wav")
    with pytest.raises(DataError, match="train13"):
        pack(module(root), tmp_path / "packed", shard_hours=2 / 3600)
    (tmp_path / "away.wav").rename(root / "train_13.wav")
    soundfile.write(root / "train_0.wav", noise(soundfile.info(root / "train_0.wav").frames, 99), 16000)
    pack(module(root), tmp_path / "packed", shard_hours=2 / 3600)
    assert_same_batches(batches(tmp_path / "packed"), batches(root))


def test_a_row_that_was_left_out_is_packed_once_it_is_mended(root, tmp_path):
    (root / "train_3.wav").rename(tmp_path / "away.wav")
    pack(module(root, on_error="skip"), tmp_path / "packed")
    assert sum(map(len, batches(tmp_path / "packed"))) == 13
    (tmp_path / "away.wav").rename(root / "train_3.wav")
    pack(module(root, on_error="skip"), tmp_path / "packed")
    assert_same_batches(batches(tmp_path / "packed"), batches(root))


def test_a_finished_shard_is_written_again_if_a_row_that_it_lacks_is_fixed(root, tmp_path):
    write_split(root, "dev", [1, 1])
    (root / "train_3.wav").rename(tmp_path / "away.wav")
    (root / "dev_0.wav").unlink()
    limit = {"always_allowed": 0, "max_share": 0.1}
    with pytest.raises(DataError, match="1 of the 2 rows to pack cannot be read"):
        pack(module(root, val="dev", on_error="skip", bad_rows=limit), tmp_path / "packed")
    assert list((tmp_path / "packed").rglob(".train-*.json"))
    (tmp_path / "away.wav").rename(root / "train_3.wav")
    pack(module(root, on_error="skip"), tmp_path / "packed")
    assert sum(map(len, batches(tmp_path / "packed"))) == 14


def write_records(root, texts):
    root.mkdir(exist_ok=True)
    lines = []
    for n, text in enumerate(texts):
        soundfile.write(root / f"{n}.wav", noise(4000 + 77 * n, n), 16000)
        record = {"audio_filepath": f"{n}.wav", "text": text, "lang": "fr", "snr": [n, 0.5], "Room Name": f"r{n % 2}"}
        lines.append(json.dumps(record | {"tgt_text": "other"}))
    (root / "train.json").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("texts", "quoting"),
    [
        (['"Yes, no"', '"a ""b"""', "c\\"], csv.QUOTE_NONE),
        (["a\tb", "c\r\nd", '"e'], csv.QUOTE_MINIMAL),
    ],
)
def test_any_text_and_extra_column_survives(tmp_path, texts, quoting):
    write_records(root := tmp_path / "corpus", texts)
    options = {
        "extras": ["snr", "Room Name", "tgt_text", "lang", "id"],
        "mixing": {"by": "Room Name", "weights": {"r1": 2}},
    }
    pack(module(root, **options), tmp_path / "packed")
    assert_same_batches(batches(tmp_path / "packed", **options), batches(root, **options))
    with (tmp_path / "packed/train.tsv").open(newline="") as file:
        assert [row["tgt_text"] for row in csv.DictReader(file, delimiter="\t", quoting=quoting)] == texts


def test_a_pack_whose_quotes_could_be_a_spreadsheets_quotes_every_cell(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.5, 0.5])
    texts = ['"Yes, no"', '"a ""b"""']
    audio = [line.split("\t")[1] for line in (root / "train.tsv").read_text().splitlines()[1:]]
    (root / "quoted.json").write_text(
        "\n".join(json.dumps({"audio_filepath": path, "text": text}) for path, text in zip(audio, texts, strict=True))
    )
    pack(module(root, train="quoted"), packed := tmp_path / "packed")
    with (packed / "quoted.tsv").open(newline="") as file:
        assert [row["tgt_text"] for row in csv.DictReader(file, delimiter="\t")] == texts
    assert sorted(only_batch(module(packed, train="quoted", val="quoted").val_dataloader()).texts) == sorted(texts)


def test_a_pack_that_another_program_saved_with_quotes_is_not_misread(tmp_path):
    write_records(root := tmp_path / "corpus", texts := ['he said "no"', "b"])
    pack(module(root), packed := tmp_path / "packed")
    rows = [line.split("\t") for line in (packed / "train.tsv").read_text().splitlines()]
    with (packed / "train.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    with pytest.raises(DataError, match=r"train.tsv, line 2: .*data.manifest.quoting"):
        module(packed).plan()
    settled = module(packed, val="train", manifest={"quoting": "spreadsheet"})
    assert sorted(only_batch(settled.val_dataloader()).texts) == sorted(texts)


def test_packed_features_are_read_a_batch_at_a_time(tmp_path, kernels, monkeypatch):
    write_records(root := tmp_path / "corpus", "abc")
    expected = list(batches(root))
    pack(module(root), tmp_path / "packed", content="features")
    monkeypatch.delattr(BatchBuilder, "load_all")
    assert_same_batches(batches(tmp_path / "packed"), expected)


def test_splits_of_one_name_are_told_apart(tmp_path):
    for language in ("en", "fr"):
        write_split(tmp_path / "corpus" / language, "train", [0.2, 0.3], language=language)
    manifests = pack(module(tmp_path / "corpus", train="en/train.tsv,fr/train"), tmp_path / "packed")
    assert {name: path.name for name, path in manifests.items()} == {
        "en/train.tsv": "en_train.tsv",
        "fr/train": "fr_train.tsv",
    }
    assert_same_batches(
        batches(tmp_path / "packed", train="en_train,fr_train"), batches(tmp_path / "corpus", train="en/train,fr/train")
    )


def write_kaldi(folder):
    write_folder(folder, {"a-1": numbered(6), "a-2": numbered(9, base=10), "b-1": numbered(8, base=20)})
    write_table(folder / "label2utt", {7: "a-1 b-1", 10: "a-2"})
    # Means of 2 and 20, and deviations of 2 and 1, which are not those of the rows.
    sums = {"a": np.array([[20.0] * 3 + [10], [80] * 3 + [0]]), "b": np.array([[20.0] * 3 + [1], [401] * 3 + [0]])}
    write_table(folder / "cmvn.scp", write_archive(folder / "cmvn.ark", sums, "DM"))


def test_a_kaldi_folder_keeps_its_label_numbers_statistics_and_windows(tmp_path):
    write_kaldi(tmp_path / "corpus/train")
    chunks = {"min_frames": 4, "max_frames": 6, "window_frames": 4, "short": "drop", "repeat": 3}
    make = functools.partial(chunk_module, val="train", labels="label2utt", normalize="speaker", chunks=chunks)
    pack(source := make(tmp_path / "corpus"), tmp_path / "packed")
    expected = [*source.train_dataloader(), *source.val_dataloader()]
    shutil.rmtree(tmp_path / "corpus")
    ours = make(tmp_path / "packed")
    assert_same_batches([*ours.train_dataloader(), *ours.val_dataloader()], expected)
    assert ours.num_classes == 11


@pytest.mark.parametrize("train", ["metadata.jsonl", "expected/blank"])
def test_synthesis_metadata_raw_and_normalised(reference, tmp_path, train):
    make = functools.partial(TextToSpeechDataModule, loader={"num_workers": 0}, window_frames=8)
    (manifest,) = pack(source := make(root=reference / "tts", train=train), tmp_path / "packed").values()
    assert_same_batches(make(train=manifest).train_dataloader(), source.train_dataloader())
    first = json.loads(manifest.read_text().splitlines()[0])
    assert np.load(manifest.parent / first["feats"].split(":")[0])["0.feats.npy"].shape == (first["feats_lengths"], 129)


def test_synthesis_from_audio(root, tmp_path):
    make = functools.partial(TextToSpeechDataModule, train="train", loader={"num_workers": 0})
    pack(make(root=root), tmp_path / "packed")
    assert_same_batches(make(root=tmp_path / "packed").train_dataloader(), make(root=root).train_dataloader())


def test_what_cannot_be_packed_is_refused(root, tmp_path):
    with pytest.raises(DataError, match="binarize"):
        pack(TextDataModule(), tmp_path / "packed")
    with pytest.raises(DataError, match="overwrite its sources"):
        pack(module(root), root)
    pack(module(root), tmp_path / "packed")
    shutil.copy(tmp_path / "packed/train.tsv", root)
    with pytest.raises(DataError, match="overwrite its sources"):
        pack(module(root, audio_root=tmp_path / "packed"), tmp_path / "packed")


def test_a_stored_pack_still_opens():
    options = {"loader": {"num_workers": 0}, "cache_dir": Path.cwd()}
    chunks = only_batch(
        chunk_module(SAMPLE, train="kaldi", val="kaldi", normalize="speaker", **options).val_dataloader()
    )
    assert chunks.ids == ["a-2", "b-1", "a-1"] and chunks.labels.tolist() == [10, 7, 7]
    assert chunks.inputs[:, :2, 0].tolist() == [[4, 4.5], [0, 1], [-1, -0.5]]
    speech = only_batch(module(SAMPLE, val="train", features="waveform", extras=["snr"], **options).val_dataloader())
    assert speech.texts == ['"c', "a\tb"] and speech.extras == {"snr": [[1, 0.5], [0, 0.5]]}
    assert speech.input_lengths.tolist() == [4077, 4000] and speech.inputs[1, :4000].eq(0.25).all()


def test_a_pack_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "train.tsv").write_text((SAMPLE / "kaldi.tsv").read_text().replace("\t1\n", "\t3\n"))
    with pytest.raises(DataError, match=r"train.tsv, line 2: the pack has format '3'.*Upgrade"):
        chunk_module(tmp_path).setup("fit")


def test_a_pack_refuses_labels_that_it_was_not_made_with(tmp_path):
    write_kaldi(tmp_path / "corpus/train")
    pack(chunk_module(tmp_path / "corpus"), tmp_path / "packed")
    assert chunk_module(tmp_path / "packed", labels="utt2spk").labels == {"a": 0, "b": 1}
    with pytest.raises(DataError, match=r"data.labels is label2utt.*those of utt2spk"):
        chunk_module(tmp_path / "packed", labels="label2utt").setup("fit")


def test_packing_again_takes_changed_audio_and_leaves_only_what_is_used(root, tmp_path):
    for shard_hours in (2 / 3600, 1):
        pack(module(root), tmp_path / "packed", shard_hours=shard_hours)
    soundfile.write(root / "train_0.wav", noise(3440, 99), 16000)
    (tmp_path / "packed/.train.tsv.partial").mkdir()
    (tmp_path / "packed/.train.tsv.partial/train-000000007.zip").touch()
    pack(module(root), tmp_path / "packed")
    assert_same_batches(batches(tmp_path / "packed"), batches(root))
    assert sorted(path.name for path in (tmp_path / "packed").iterdir()) == [
        ".train.tsv.written",
        "train-000000000.zip",
        "train.tsv",
    ]


def test_excluded_rows_are_not_read_and_n_frames_counts_frames(tmp_path):
    write_records(root := tmp_path / "corpus", "abc")
    (root / "1.wav").unlink()
    (root / "exclude.txt").write_text("1\n")
    (manifest,) = pack(module(root, filter={"exclude": "exclude.txt"}), tmp_path / "packed").values()
    assert [line.split("\t")[:3:2] for line in manifest.read_text().splitlines()[1:]] == [["0", "23"], ["2", "24"]]


@pytest.mark.long
def test_a_url_is_no_output(root, tmp_path):
    result = command("pack", f"data.root={root}", "data.train=train", "output=s3://bucket/out")
    assert result.returncode == 1 and "Give a local path" in result.stderr and not (tmp_path / "s3:").exists()


def test_a_pack_of_flac_rounds_resampled_audio_to_16_bits(root, tmp_path):
    features = {"_target_": "speech_datamodule.Waveform", "sample_rate": 8000}
    for content in ("audio", "flac"):
        pack(module(root, features=features), tmp_path / content, content=content)
    exact, rounded = (next((tmp_path / content).glob("*.zip")) for content in ("audio", "flac"))
    assert rounded.stat().st_size < 0.5 * exact.stat().st_size
    with zipfile.ZipFile(rounded) as archive, archive.open(archive.namelist()[0]) as file:
        assert (found := soundfile.info(file)).samplerate == 8000 and (found.format, found.subtype) == (
            "FLAC",
            "PCM_16",
        )
    options = {"features": features, "augment": None}
    for ours, source in zip(batches(tmp_path / "flac", **options), batches(root, **options), strict=True):
        assert ours.ids == source.ids
        np.testing.assert_allclose(ours.inputs, source.inputs, rtol=0, atol=0.501 / 32768)


def test_spans_of_a_commands_output_suggest_a_pack(root, caplog):
    (root / "kaldi").mkdir()
    tables = {
        "wav.scp": {"r": f"cat {next(root.rglob('*.wav'))} |"},
        "segments": {"u": "r 0.05 0.15"},
        "text": {"u": "a"},
    }
    for name, table in tables.items():
        write_table(root / "kaldi" / name, table)
    assert len(only_batch(batches(root, train="kaldi", allow_commands=True))) == 1
    assert "speech-datamodule pack" in caplog.text
