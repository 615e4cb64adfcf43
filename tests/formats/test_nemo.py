"""NeMo's spans, and its tarred sets wherever their manifests are."""

import pytest

from speech_datamodule import DataError, Source
from tests.formats.test_more_layouts import encoded, served, sound, write
from tests.storage.test_remote import write_tar
from tests.support.servers import serving


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def heard(root, split, **options):
    return [row.samples.tolist() for row in served(root, split, **options)]


def test_a_duration_of_zero_runs_to_the_end(root):
    samples = sound(root / "a.wav", 0, 16000).tolist()
    spans = [{"offset": 0.25, "duration": 0}, {"duration": "0.0"}, {"offset": 0.5, "duration": 0.25}]
    write(root / "m.json", *({"audio_filepath": "a.wav", "text": "a"} | span for span in spans))
    assert heard(root, "m.json") == [samples[4000:], samples, samples[8000:12000]]


@pytest.fixture
def kept(root):
    """Writes two tars of two clips, and manifests elsewhere that keep the second of each. Returns those clips."""
    clips = [sound(root / f"{number}.wav", number, 4000) for number in range(4)]
    (root / "tars").mkdir()
    for shard in range(2):
        members = {f"{number}.wav": encoded(clips[number] / 32768) for number in (shard, shard + 2)}
        write_tar(root / f"tars/audio_{shard}.tar", members)
        row = {"audio_filepath": f"{shard + 2}.wav", "duration": 0.25, "text": "a", "shard_id": shard}
        write(root / f"filtered/manifest_{shard}.json", row)
    return [clip.tolist() for clip in clips[2:]]


@pytest.mark.parametrize("split", ["filtered", "filtered/manifest__OP_0..1_CL_.json"])
def test_tars_are_found_in_the_audio_root_or_the_root(root, kept, split):
    with pytest.raises(DataError, match=r"audio_0\.tar, but there is no such file .*data\.audio_root"):
        heard(root, split)
    assert heard(root, split, audio_root="tars") == kept
    assert heard(root, Source(root / split, root="tars")) == kept


def test_the_tars_that_are_indexed_are_those_that_are_read(root, kept):
    for shard in range(2):
        write_tar(root / f"filtered/audio_{shard}.tar", {f"{shard + 2}.wav": (root / "0.wav").read_bytes()})
    assert heard(root, "filtered/manifest_*.json") != kept
    assert heard(root, "filtered/manifest_*.json", audio_root="tars") == kept


def test_either_the_manifests_or_the_tars_may_be_remote(root, kept):
    split = "filtered/manifest_{0..1}.json"
    with serving(root) as server:
        url = server.url.rstrip("/")
        assert heard(root, split, audio_root=f"{url}/tars") == kept
        assert heard(root, f"{url}/{split}", audio_root=f"{url}/tars") == kept
        assert heard(root, f"{url}/{split}", audio_root="tars") == kept
