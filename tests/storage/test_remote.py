"""Tar shards, and reading by URL from real servers."""

import functools
import io
import json
import tarfile
import traceback

import pytest
import soundfile
import torch

from speech_datamodule import DataError, Noise, SpeechToTextDataModule, TextToSpeechDataModule, compose_datamodule
from tests.support.corpora import assert_same_batches, module, noise, varied, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.kaldi_data import chunk_module, numbered, write_archive
from tests.support.resuming import SaveAt, assert_resumes_from_every_step
from tests.support.servers import Handler, serving
from tests.support.tools import pack
from tests.tools.test_pack import OPTIONS, batches, write_kaldi


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(14), language="en")
    return tmp_path / "corpus"


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def tars(root):
    rows = [line.split("\t") for line in (root / "train.tsv").read_text().splitlines()[1:]]
    (root / "wds").mkdir()
    (root / "nemo").mkdir()
    lines = []
    for shard, part in enumerate((rows[:7], rows[7:])):
        sounds = {f"{row[0]}.wav": (root / row[1]).read_bytes() for row in part}
        texts = {
            f"{row[0]}.{'txt' if shard else 'json'}": (row[3] if shard else json.dumps({"text": row[3]})).encode()
            for row in part
        }
        write_tar(root / f"wds/s-0{shard}.tar", dict(sorted((sounds | texts).items())))
        write_tar(root / f"nemo/audio_{shard}.tar", sounds)
        lines += [json.dumps({"audio_filepath": f"{row[0]}.wav", "text": row[3], "shard_id": shard}) for row in part]
    (root / "nemo/tarred_audio_manifest.json").write_text("\n".join(lines))
    return root


def by_id(root, name, **options):
    data = SpeechToTextDataModule(
        root=root, train=name, val=name, tokenizer={"model_type": "char"}, loader={"num_workers": 0}, **options
    )
    return {
        i: (text, row[:n].tolist())
        for b in data.val_dataloader()
        for i, text, row, n in zip(b.ids, b.texts, b.inputs, b.input_lengths, strict=True)
    }


def test_tar_shards_are_read_in_place_here_and_by_url(tars):
    expected = by_id(tars, "train")
    assert by_id(tars, "wds") == by_id(tars, "nemo") == expected
    with serving(tars) as server:
        assert (
            by_id(server.url, "wds/s-{00..01}.tar") == by_id(server.url, "nemo/tarred_audio_manifest.json") == expected
        )
    (tars / "wds/s-00.tar").write_bytes((tars / "wds/s-00.tar").read_bytes()[:20_000])
    with pytest.raises(DataError, match=r"s-00.tar is not a whole"):
        by_id(tars, "wds")


def test_a_kaldi_archive_is_read_by_range(root):
    location = write_archive(root / "a.ark", {"x": numbered(50), "u": numbered(300)}, "CM")["u"]
    (root / "ark.tsv").write_text(f"id\taudio\tn_frames\ttgt_text\nu\t{location}\t300\ta\n")
    with serving(root) as server:
        assert by_id(server.url, "ark") == by_id(root, "ark")


def remote_module(url, workers):
    return SpeechToTextDataModule(root=url, train="train", loader={"num_workers": workers}, **OPTIONS)


@pytest.mark.long
def test_dropped_connections_lose_nothing_and_resume_stays_exact(root, tmp_path):
    pack(module(root), tmp_path / "packed")
    with serving(tmp_path / "packed") as server:
        server.drops = True
        assert_same_batches(batches(server.url, 2), batches(root))
        assert len(server.requests) >= 2 * 14
        assert (
            assert_resumes_from_every_step(
                functools.partial(remote_module, server.url), tmp_path, ["on_train_batch_end"]
            )
            >= 6
        )


def test_the_local_cache_spares_requests_and_keeps_to_its_size(root, tmp_path):
    with serving(root) as server:
        for gigabytes, is_enough in ((1, True), (5e-5, False)):
            loader = batches(server.url, remote={"cache_gigabytes": gigabytes}, cache_dir=tmp_path / str(gigabytes))
            list(loader)
            server.requests.clear()
            assert sum(map(len, loader)) == 14 and (not server.requests) == is_enough
            assert (
                0
                < sum(path.stat().st_size for path in (tmp_path / f"{gigabytes}/remote").rglob("*") if path.is_file())
                <= gigabytes * 1e9
            )


def test_credentials_reach_the_server_and_no_log_or_checkpoint(root, tmp_path, caplog):
    with serving(root) as server:
        server.query = "token=hunter2"
        url = server.url.replace("://", "://me:hunter2@")
        added = Noise(manifest=f"{url}/train.tsv?token=hunter2")
        options = OPTIONS | {"augment": added, "loader": {"num_workers": 0}}
        data = SpeechToTextDataModule(root=f"{url}?token=hunter2", train="train", **options)
        fit(data, max_epochs=1, callbacks=[SaveAt(tmp_path)])
        server.query = "token=changed"
        with pytest.raises(DataError, match="denied") as refusal:
            list(data.train_dataloader())
    said = caplog.text + "".join(traceback.format_exception(refusal.value)) + data.summary()
    assert "hunter2" not in said + str(torch.load(tmp_path / "1-on_train_batch_end.ckpt"))


def write_recording(root, name):
    """Ten minutes, and three spans of it."""
    samples = noise(600 * 16000) // 16
    soundfile.write(root / name, samples, 16000)
    spans = [{"audio_filepath": name, "offset": start, "duration": 2, "text": "x"} for start in (0, 301.5, 598)]
    (root / "spans.json").write_text("\n".join(map(json.dumps, spans)))
    return [(samples[int(start * 16000) :][:32000] / 32768).tolist() for start in (0, 301.5, 598)]


@pytest.mark.parametrize("name", ["long.wav", "long.flac"])
def test_a_span_fetches_little_more_than_itself(tmp_path, name):
    expected = write_recording(tmp_path, name)
    with serving(tmp_path) as server:
        assert [samples for _, samples in by_id(server.url, "spans", features="waveform").values()] == expected
        assert sum(server.sizes) < (tmp_path / name).stat().st_size / 8


def test_a_request_that_fails_inside_the_decoder_is_retried_and_never_taken_for_the_end(tmp_path):
    expected = write_recording(tmp_path, "long.flac")
    with serving(tmp_path) as server:
        server.drops, server.drops_from = True, 1
        assert [samples for _, samples in by_id(server.url, "spans", features="waveform").values()] == expected
        server.requests.clear()
        with pytest.raises(DataError, match=r"long.flac: .*Check the file and the storage"):
            by_id(server.url, "spans", features="waveform", bad_rows={"retries": 0})


def test_a_server_that_ignores_ranges_serves_files_and_is_refused_for_archives(root, tmp_path):
    expected = write_recording(root, "long.wav")
    pack(module(root), root / "packed")
    with serving(root) as server:
        server.honours_ranges = False
        assert [samples for _, samples in by_id(server.url, "spans", features="waveform").values()] == expected
        with pytest.raises(DataError, match="ignores ranges"):
            by_id(f"{server.url}/packed", "train")


def test_a_kaldi_folder_by_url(tmp_path):
    write_kaldi(tmp_path / "corpus/train")
    make = functools.partial(
        chunk_module, labels="label2utt", normalize="speaker", chunks={"min_frames": 2, "max_frames": 5, "repeat": 4}
    )
    with serving(tmp_path / "corpus") as server:
        assert_same_batches(
            (remote := make(server.url)).train_dataloader(), make(tmp_path / "corpus").train_dataloader()
        )
        assert remote.num_classes == 11


@pytest.mark.parametrize("form", ["lhotse_supervisions.jsonl.gz", "hub.parquet", "common_voice/dev", "kaldi_segments"])
def test_other_formats_by_url(reference, form):
    with serving(reference / "prompts") as server:
        assert by_id(server.url, f"formats/{form}") == by_id(reference / "prompts", f"formats/{form}")


def test_a_fairseq_folder_and_normalised_metadata_by_url(reference):
    options = {"loader": {"num_workers": 0}}
    makers = {
        "prompts": functools.partial(
            SpeechToTextDataModule.from_fairseq, config_yaml="config_gcmvn.yaml", val="mini_fbank_zip", **options
        ),
        "tts": functools.partial(TextToSpeechDataModule, val="expected/blank", **options),
    }
    with serving(reference) as server:
        for folder, make in makers.items():
            assert_same_batches(
                make(root=f"{server.url}/{folder}").val_dataloader(), make(root=reference / folder).val_dataloader()
            )


def test_errors_name_the_url_and_not_its_copy(root):
    (root / "train_2.wav").unlink()
    (root / "short.tsv").write_text("id\taudio\tn_frames\nu\ta.wav\n")
    with serving(root) as server:
        for name, message in (
            ("train", "train.tsv, id 'train2'"),
            ("short", "short.tsv, line 2"),
            ("absent", "absent"),
        ):
            with pytest.raises(DataError, match=f"{server.url}/{message}"):
                by_id(server.url, name)


@pytest.mark.parametrize("name", ["wds/s-{00..01}.tar", "nemo"])
def test_indexing_survives_dropped_connections_and_notices_a_tar_written_anew(tars, name):
    expected = by_id(tars, "train")
    with serving(tars) as server:
        server.drops = True
        assert by_id(server.url, name) == expected
        for path in tars.glob("*/*0.tar"):
            with tarfile.open(path) as archive:
                files = {member.name: archive.extractfile(member).read() for member in archive}
            write_tar(path, dict(reversed(files.items())))
        assert by_id(server.url, name) == expected
        for path in tars.glob("*/*1.tar"):
            path.unlink()
        with pytest.raises(DataError, match=r"1.tar: there is no such file"):
            by_id(server.url, name)


def test_a_busy_server_is_not_taken_to_lack_the_file(tmp_path):
    write_recording(tmp_path, "long.wav")
    with serving(tmp_path) as server:
        loader = batches(server.url, train="spans", on_error="skip", batching={}, remote={"concurrency": 1})
        server.failures = [502] * 3
        assert sum(map(len, loader)) == 3 and not server.failures


def test_each_signed_url_keeps_its_own_signature(root, tmp_path):
    for name in ("a", "b"):
        write_tsv(root / f"{name}.tsv", [{"id": name, "audio": root / "train_0.wav", "n_frames": 20, "tgt_text": "x"}])
    with serving(root) as server:
        server.query = "signature={name}"
        urls = [f"{server.url}/{name}.tsv?signature={name}.tsv" for name in ("a", "b")]
        assert sorted(name for batch in batches(None, train=urls) for name in batch.ids) == ["a", "b"]


def test_a_server_that_denies_what_it_lacks(tmp_path, caplog):
    write_kaldi(tmp_path / "corpus/train")
    with serving(tmp_path / "corpus") as server:
        server.status_of_missing = 403
        assert chunk_module(server.url).num_classes == 2 and "segments" in caplog.text


def test_a_denied_file_beside_a_manifest_is_not_taken_to_be_absent(tmp_path):
    class Denying(Handler):
        def send_error(self, status):
            super().send_error(403 if self.path.endswith("/segments") else status)

    write_kaldi(tmp_path / "corpus/train")
    with serving(tmp_path / "corpus", Denying) as server, pytest.raises(DataError, match="Access to segments in"):
        chunk_module(server.url).setup("fit")


def test_a_denied_manifest_and_files_that_a_signature_leaves_out_may_exist(root):
    class Denying(Handler):
        def do_GET(self):
            self.send_error(403) if self.path == "/train.tsv" else super().do_GET()

        do_HEAD = do_GET

    (root / "kaldi").mkdir()
    (root / "kaldi/wav.scp").write_text("a train_0.wav\n")
    (root / "train.csv").write_text("audio,text\ntrain_0.wav,a\n")
    with serving(root, Denying) as server:
        with pytest.raises(DataError, match=r"train.tsv: access is denied"):
            by_id(server.url, "train")
        server.query = "signature={name}"
        with pytest.raises(DataError, match=r"segments.* its signature does not open them"):
            by_id(None, f"{server.url}/kaldi/wav.scp?signature=wav.scp")


def test_storage_options_can_be_keyed_by_protocol(root):
    options = {"endpoint_url": "http://127.0.0.1:1"}
    with serving(root) as server:
        assert by_id(server.url, "train", remote={"storage_options": {"s3": options}}) == by_id(root, "train")
        with pytest.raises(DataError, match="key them by protocol"):
            by_id(server.url, "train", remote={"storage_options": options})
        with pytest.raises(DataError, match="chained URL"):
            by_id(f"simplecache::{server.url}", "train")


def test_a_checkpoint_by_url_and_no_secret_in_a_refusal(root):
    (data := module(root)).setup("fit")
    torch.save(data.state_dict(), root / "a.ckpt")
    with serving(root) as server:
        server.query = "token=hunter2"
        restored = SpeechToTextDataModule.from_checkpoint(f"{server.url}/a.ckpt?token=hunter2")
        assert restored.tokenizer.pieces == data.tokenizer.pieces
        mistakes = [
            functools.partial(SpeechToTextDataModule.from_checkpoint, f"{server.url}/b.ckpt?token=hunter2"),
            functools.partial(compose_datamodule, "data.remote.storage_option.secret=hunter2"),
            functools.partial(compose_datamodule, f"data.rot={server.url}?token=hunter2"),
            functools.partial(compose_datamodule, f"data.cache_dir={server.url}?token=hunter2"),
        ]
        for mistake in mistakes:
            with pytest.raises(DataError) as refusal:
                mistake()
            assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
