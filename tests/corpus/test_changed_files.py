"""A file that is replaced is served as it now is, or named in an error. The cache never changes a result."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import soundfile

from speech_datamodule import (
    AudioDataModule,
    DataError,
    Source,
    Task,
    TaskDataModule,
    TextDataModule,
    TextToSpeechDataModule,
)
from speech_datamodule.corpus import from_files, lengths
from speech_datamodule.formats.readers import plain_audio
from speech_datamodule.storage.blob import FileBlob, PartBlob
from speech_datamodule.storage.sounds.seek_index import SeekIndex, SeekIndexes
from speech_datamodule.table import caching
from speech_datamodule.table.facts import Facts
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ChangedError
from tests.support.corpora import module, noise, only_batch, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.remote_data import levels, opened, put, table_of, tar, texts, wav
from tests.support.servers import Handler, etag, serving


class Samples(Task):
    def load(self, row, draw):
        return row.id, row.audio().numpy().copy()

    def collate(self, items):
        return items


def write_audio(path, seconds, gain=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, (noise(round(seconds * 16000)) * gain).astype(np.int16), 16000)


def write_rows(root, *names):
    return write_tsv(root / "m.tsv", [{"id": name, "audio": f"{name}.wav", "text": "a b"} for name in names])


def own(root, **options):
    return TaskDataModule(Samples(), root=root, **{"loader": {"num_workers": 0}, **options})


def seconds_served(loader):
    seconds = {}
    for batch in loader:
        for name, samples in batch:
            seconds[name] = seconds.get(name, 0) + len(samples) / 16000
    return seconds


def failing_once(monkeypatch, name):
    failures, opening = [OSError(5, "Input/output error")], FileBlob.__init__

    def flaky(self, path, *place):
        if path.endswith(name) and failures:
            raise failures.pop()
        opening(self, path, *place)

    monkeypatch.setattr(FileBlob, "__init__", flaky)


def test_a_filter_and_a_selection_follow_a_replaced_file(tmp_path):
    write_rows(tmp_path, "a", "b")
    write_audio(tmp_path / "a.wav", 1)
    for seconds, expected in ((0.2, {"a": 1}), (0.75, {"a": 1, "b": 0.75})):
        write_audio(tmp_path / "b.wav", seconds)
        assert seconds_served(own(tmp_path, train="m.tsv", filter={"min_seconds": 0.5}).train_dataloader()) == expected
        assert seconds_served(own(tmp_path, val=Source("m.tsv", where="seconds > 0.5")).val_dataloader()) == expected


def test_a_command_follows_the_file_that_it_names(tmp_path):
    put(tmp_path / "data/wav.scp", "a cat a.wav |\n")
    for seconds in (1, 0.5):
        write_audio(tmp_path / "a.wav", seconds)
        assert seconds_served(own(tmp_path, val="data", allow_commands=True).val_dataloader()) == {"a": seconds}


def test_crops_for_evaluation_cover_a_file_that_grew_within_the_tolerance(tmp_path):
    write_tsv(tmp_path / "m.tsv", [{"id": "a", "audio": "a.wav", "duration": 1}])
    for seconds, count in ((1, 2), (1.05, 3)):
        write_audio(tmp_path / "a.wav", seconds)
        crop = {"seconds": 0.5, "evaluation": "windows"}
        data = AudioDataModule(root=tmp_path, val="m.tsv", crop=crop, loader={"num_workers": 0})
        assert sum(map(len, data.val_dataloader())) == count


@pytest.mark.parametrize("is_remote", [False, True], ids=["beyond the sample", "remote"])
def test_a_file_that_a_start_does_not_look_up_is_named_and_then_served(tmp_path, monkeypatch, is_remote):
    monkeypatch.setattr(from_files, "_MOST_ROWS_LOOKED_UP", 1)
    write_rows(corpus := tmp_path / "corpus", "a", "b")
    write_audio(corpus / "a.wav", 1)
    write_audio(corpus / "b.wav", 4)
    with serving(corpus, marks=etag) as server:

        def start():
            root = server.url if is_remote else corpus
            return own(root, predict="m.tsv", windows={"seconds": 2}, on_error="skip").predict_dataloader()

        assert seconds_served(start()) == {"a": 1, "b": 4}
        # Too small a change for a length error, and the windows would leave it out.
        write_audio(corpus / "b.wav", 4.0625)
        with pytest.raises(ChangedError, match=r"b\.wav: it has changed.*Start again"):
            list(start())
        assert seconds_served(start()) == {"a": 1, "b": 4.0625}


def test_the_check_of_a_remote_file_costs_no_request(tmp_path):
    write_rows(corpus := tmp_path / "corpus", "a", "b")
    for name in "ab":
        write_audio(corpus / f"{name}.wav", 0.25)
    with serving(corpus, marks=etag) as server:
        for _ in range(2):
            server.asked.clear()
            list(module(corpus, audio_root=server.url, train="m.tsv", normalize="global").train_dataloader())
        assert sorted(server.asked) == [("GET", "/a.wav"), ("GET", "/b.wav")]


@pytest.mark.parametrize("mode", ["global", "speaker"])
def test_statistics_follow_one_replaced_file(tmp_path, mode):
    write_split(root := tmp_path / "corpus", "train", [0.3] * 4)
    before = only_batch(module(root, normalize=mode).train_dataloader()).inputs
    write_audio(root / "train_3.wav", 0.315, gain=0.01)
    now = only_batch(module(root, normalize=mode).train_dataloader()).inputs
    fresh = only_batch(module(root, normalize=mode, cache_dir=tmp_path / "empty").train_dataloader()).inputs
    assert now.equal(fresh) and not now.equal(before)


def test_statistics_of_remote_files_are_checked_after_pickling_too(tmp_path):
    write_tsv(tmp_path / "local/train.tsv", write_split(corpus := tmp_path / "corpus", "train", [0.3] * 2))
    with serving(corpus) as server:

        def start(**options):
            return module(tmp_path / "local", audio_root=server.url, normalize="global", **options)

        start().prepare_data()
        write_audio(corpus / "train_1.wav", 0.315, gain=0.01)
        (data := start()).setup("fit")
        with pytest.raises(ChangedError, match=r"train_1\.wav: it has changed since the statistics"):
            list(pickle.loads(pickle.dumps(data)).train_dataloader())
        fresh = only_batch(start(cache_dir=tmp_path / "empty").train_dataloader())
        assert only_batch(start().train_dataloader()).inputs.equal(fresh.inputs)


def test_statistics_for_synthesis_follow_the_audio(tmp_path):
    write_rows(tmp_path, "a")
    for gain in (0.01, 1):
        write_audio(tmp_path / "a.wav", 0.5, gain)
        options = {"sample_rate": 16000, "normalize": True, "loader": {"num_workers": 0}}
        batch = only_batch(TextToSpeechDataModule(root=tmp_path, train="m.tsv", **options).train_dataloader())
        assert batch.features.mean().abs() < 1e-3


def test_statistics_tell_extractors_apart_that_differ_by_a_constant(tmp_path):
    class Level:
        sample_rate, frame_shift_ms, feature_size = 16000, 10, 1
        offset = 0

        def __call__(self, samples, *_):
            return samples[: len(samples) // 160 * 160].reshape(-1, 160).abs().mean(1, keepdim=True) + self.offset

    write_split(root := tmp_path / "corpus", "train", [0.3])
    for Level.offset in (0, 5):
        assert (
            only_batch(module(root, features=Level(), normalize="global").train_dataloader()).inputs.mean().abs() < 0.01
        )


@pytest.mark.parametrize("is_remote", [False, True])
def test_stored_features_may_be_made_again_with_another_width(tmp_path, is_remote):
    write_tsv(tmp_path / "corpus/train.tsv", [{"id": "a", "audio": "a.npy", "n_frames": 20, "tgt_text": "a"}])
    with serving(tmp_path) as server:

        def width():
            data = module(tmp_path / "corpus", audio_root=server.url if is_remote else tmp_path)
            return only_batch(data.train_dataloader()).inputs.shape[2]

        np.save(tmp_path / "a.npy", np.ones((20, 8), np.float32))
        assert width() == 8
        np.save(tmp_path / "a.npy", np.ones((20, 4), np.float32))
        if is_remote:
            with pytest.raises(DataError, match=r"a\.npy: it gives 4 bins"):
                width()
        assert width() == 4


def test_statistics_that_lack_a_row_are_not_kept(tmp_path, monkeypatch):
    write_split(root := tmp_path / "corpus", "train", [0.3] * 2)
    write_audio(root / "train_1.wav", 0.315, gain=0.01)
    options = {"normalize": "global", "on_error": "skip", "bad_rows": {"retries": 0}, "n_frames_unit": "frames"}
    failing_once(monkeypatch, "train_1.wav")
    assert only_batch(module(root, **options).train_dataloader()).inputs.mean() < -1
    assert only_batch(module(root, **options).train_dataloader()).inputs.mean().abs() < 1e-3


def test_windows_are_not_cut_from_a_length_that_could_not_be_read(tmp_path, monkeypatch):
    rows = [{"id": "a", "audio": "a.wav", "duration": 1}, {"id": "b", "audio": "b.wav", "duration": 4}]
    write_tsv(tmp_path / "m.tsv", rows)
    write_audio(tmp_path / "a.wav", 1)
    write_audio(tmp_path / "b.wav", 4.0625)
    options = {"predict": "m.tsv", "windows": {"seconds": 2}, "bad_rows": {"retries": 0}}
    monkeypatch.setattr(lengths, "_ROWS_PROBED", 1)
    failing_once(monkeypatch, "b.wav")
    with pytest.raises(DataError, match=r"b\.wav: it could not be read when the lengths"):
        list(own(tmp_path, **options).predict_dataloader())
    assert seconds_served(own(tmp_path, **options).predict_dataloader())["b"] == 4.0625


def test_a_transcript_that_could_not_be_read_is_read_again(tmp_path, monkeypatch):
    put(tmp_path / "tree/a.wav", wav(1))
    put(tmp_path / "tree/a.txt", "words")
    opening = plain_audio.Path.open

    def failing(path, *mode, **options):
        if path.name == "a.txt":
            raise OSError(5, "Input/output error")
        return opening(path, *mode, **options)

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"a\.txt: Input/output error"):
        patch.setattr(plain_audio.Path, "open", failing)
        opened(tmp_path, "tree")
    assert texts(tmp_path, "tree") == ["words"]


def test_a_link_that_is_pointed_at_training_audio_is_a_leak(tmp_path):
    for name in "ab":
        write_audio(tmp_path / f"{name}.wav", 0.25)
        write_tsv(tmp_path / f"{name}.tsv", [{"id": name, "audio": f"{name}.wav", "duration": 0.25}])
    own(tmp_path, train="a.tsv", val="b.tsv").setup("fit")
    (tmp_path / "b.wav").unlink()
    (tmp_path / "b.wav").symlink_to("a.wav")
    with pytest.raises(DataError, match="on_leak"):
        own(tmp_path, train="a.tsv", val="b.tsv").setup("fit")


def shard_of(*numbers):
    return tar({f"k{number}.wav": wav(number) for number in numbers})


def levels_served(loader):
    return {name: round(samples[0] * 32768) for batch in loader for name, samples in batch}


@pytest.mark.parametrize("marks", [None, etag, lambda path: {}], ids=["local", "ETag", "no version"])
def test_a_tar_that_is_swapped_before_its_first_read_is_named_and_never_skipped(tmp_path, marks):
    put(tmp_path / "new.tar", shard_of(2, 1))
    os.utime(tmp_path / "new.tar", (1e9, 1e9))
    put(tmp_path / "corpus/s.tar", shard_of(1, 2))
    with serving(tmp_path / "corpus", marks=marks) as server:
        root = server.url if marks else tmp_path / "corpus"
        loader = own(root, val="s.tar", on_error="skip").val_dataloader()
        os.replace(tmp_path / "new.tar", tmp_path / "corpus/s.tar")
        with pytest.raises(ChangedError, match=r"s\.tar.*rows may have moved"):
            list(loader)
        assert levels_served(own(root, val="s.tar").val_dataloader()) == {"k1": 1, "k2": 2}


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["s.tar", "m.tsv"])
def test_a_trainers_workers_notice_a_remote_file_that_changes_in_the_run(tmp_path, start, name):
    put(tmp_path / "corpus/s.tar", shard_of(1, 2))
    write_rows(tmp_path / "corpus", "a")
    write_audio(tmp_path / "corpus/a.wav", 1)
    with serving(tmp_path / "corpus", marks=etag) as server:
        data = AudioDataModule(root=server.url, train=name, loader={"num_workers": 1, "multiprocessing_context": start})
        data.plan()
        put(tmp_path / "corpus/s.tar", shard_of(2, 1))
        write_audio(tmp_path / "corpus/a.wav", 2)
        with pytest.raises(ChangedError, match=r"s\.tar|a\.wav"):
            fit(data)


def test_a_seek_index_is_not_kept_after_a_read_failed_inside_its_decoder(tmp_path):
    put(tmp_path / "long.bin", bytes(1 << 15))
    indexes = SeekIndexes(tmp_path / "cache")
    blob = FileBlob(str(tmp_path / "long.bin"))
    part = PartBlob(blob, 8, blob.size - 8)
    with pytest.raises(OSError, match="lost"), blob:
        part.fail(OSError("lost"))
        indexes.keep(part, SeekIndex({}, np.zeros((1, 2))), seconds=100)
    assert indexes.find(part) is None


def test_a_change_of_permissions_does_not_stop_a_run(tmp_path):
    put(tmp_path / "s.tar", shard_of(1, 2))
    loader = own(tmp_path, val="s.tar").val_dataloader()
    (tmp_path / "s.tar").chmod(0o444)
    assert levels_served(loader) == {"k1": 1, "k2": 2}


def test_stored_features_whose_archive_is_written_again_are_refused(tmp_path, either_arithmetic):
    def write(*values):
        with (tmp_path / "features.bin").open("wb") as file:
            for value in values:
                np.save(file, np.full((20, 4), value, np.float32))

    write(1, 2)
    os.utime(tmp_path / "features.bin", (1e9, 1e9))
    rows = [{"id": k, "audio": f"features.bin:{448 * k}:448", "n_frames": 20, "tgt_text": "a"} for k in range(2)]
    write_tsv(tmp_path / "train.tsv", rows)
    loader = module(tmp_path, normalize="none", cache_dir=None).train_dataloader()
    assert sorted(only_batch(loader).inputs[:, 0, 0].tolist()) == [1, 2]
    write(2, 1)
    with pytest.raises(ChangedError, match=r"features\.bin"):
        list(loader)


@pytest.mark.parametrize("marks", [etag, lambda path: {}], ids=["ETag", "no version"])
def test_kept_remote_bytes_do_not_outlive_their_file(tmp_path, marks):
    put(tmp_path / "corpus/m.tsv", table_of("tree/a.wav"))
    with serving(tmp_path / "corpus", marks=marks, lists=True) as server:
        for level in (1, 2):
            put(tmp_path / "corpus/tree/a.wav", wav(level))
            put(tmp_path / "corpus/s.tar", tar({"a.wav": wav(level)}))
            for name in ("m.tsv", "tree", "tree/*.wav", "s.tar"):
                assert levels(server.url, name, cache_gigabytes=1) == [level]
        server.sizes.clear()
        assert levels(server.url, "m.tsv", cache_gigabytes=1) == [2]
        assert (server.sizes == [1]) == (marks is etag)


class EndingEarly(Handler):
    def do_GET(self):
        if self.command == "GET" and self.server.is_broken:
            content = (self.server.folder / self.path[1:]).read_bytes()
            self.send_whole(content[:-11], {})
        else:
            super().do_GET()


def test_a_download_that_keeps_ending_early_is_refused_and_not_kept(tmp_path):
    put(tmp_path / "corpus/m.tsv", table_of("a.wav", "b.wav"))
    with serving(tmp_path / "corpus", EndingEarly, marks=etag, is_broken=True) as server:
        with pytest.raises(DataError, match=r"m\.tsv: .*the download has 25 bytes, but the server states 36"):
            opened(server.url, "m.tsv")
        server.is_broken = False
        assert texts(server.url, "m.tsv") == ["x", "x"]


def test_audio_whose_download_ends_early_is_not_kept(tmp_path):
    write_tsv(tmp_path / "m.tsv", [{"id": "a", "audio": "a.wav", "duration": 0.05}])
    put(tmp_path / "corpus/a.wav", wav(1))
    with serving(tmp_path / "corpus", EndingEarly, marks=etag, is_broken=True) as server:
        options = {
            "val": "m.tsv",
            "audio_root": server.url,
            "remote": {"cache_gigabytes": 1},
            "bad_rows": {"retries": 0},
        }
        with pytest.raises(DataError, match=r"a\.wav: its header needs 1,644 bytes but there are 1,633"):
            list(own(tmp_path, **options).val_dataloader())
        server.is_broken = False
        assert seconds_served(own(tmp_path, **options).val_dataloader()) == {"a": 0.05}


def test_an_entry_is_made_again_if_the_cache_is_deleted_under_its_writer(tmp_path):
    cache, answers = Cache(tmp_path / "cache"), iter(["lost", "kept"])

    def compute():
        answer = next(answers)
        if answer == "lost":
            shutil.rmtree(cache.folder)
        return answer

    assert cache.value("kind", "key", compute) == cache.value("kind", "key", compute) == "kept"


def test_a_manifest_that_changes_while_it_is_read_is_refused_and_not_kept(tmp_path):
    (path := tmp_path / "m.json").write_text('["old"]')

    def table(before_reading):
        def read():
            before_reading()
            return {"id": json.loads(path.read_text())}, Facts()

        return caching.cached_table(Cache(None), "m", path, read, None, [path])

    with pytest.raises(DataError, match=r"m\.json changed while it was being read"):
        table(lambda: path.write_text('["new"]'))
    path.write_text('["old"]')
    assert table(lambda: None).value("id", 0) == "old"


RULES = {}


def by_rules(text):
    return " ".join(RULES.get(word, word) for word in text.split())


def test_token_counts_and_binarized_text_follow_a_normalizer_that_keeps_its_name(tmp_path, monkeypatch):
    write_split(root := tmp_path / "corpus", "train", [0.3] * 2, texts=["ab", "ba"])
    module(root).tokenizer.save(tmp_path / "tokenizer")
    (root / "words.en").write_text("ba\n")
    tokenizer = {"model": tmp_path / "tokenizer.model", "normalizer": by_rules}
    for word, ids in (("ba", ["train0", "train1"]), ("babababa", ["train0"])):
        monkeypatch.setitem(RULES, "ba", word)
        speech = module(root, tokenizer=tokenizer, filter={"max_tokens": 6})
        assert sorted(only_batch(speech.train_dataloader()).ids) == ids
        text = TextDataModule(root=root, val="words", pairs=["en"], tokenizer=tokenizer, loader={"num_workers": 0})
        assert text.tokenizer.decode(only_batch(text.val_dataloader()).targets[0]) == word
