"""A relative path that leads to one file from the root, and to another from its manifest's folder."""

import shutil

import fsspec
import pytest

from speech_datamodule import DataError, Source, read_manifest
from tests.formats.test_more_layouts import served, sound, write


@pytest.fixture
def sounds(tmp_path):
    """Two files of one size under the same path. It is in the middle of a manifest whose other rows are clear."""
    for name in ("0", "2"):
        sound(tmp_path / f"test/wavs/{name}.wav", 5)
    write(tmp_path / "test/m.csv", "audio,text", *(f"wavs/{name}.wav,a" for name in "012"))
    return sound(tmp_path / "wavs/1.wav", 0).tolist(), sound(tmp_path / "test/wavs/1.wav", 1).tolist()


def second(root, source, **options):
    return served(root, source, **options)[1].samples.tolist()


def test_it_is_refused_until_the_folder_is_named(tmp_path, sounds):
    with pytest.raises(DataError, match=r"id 'm-2': wavs/1\.wav is one file under .*, and another under"):
        served(tmp_path, "test/m.csv")
    with pytest.raises(DataError, match="is one file under"):
        read_manifest("test/m.csv", root=tmp_path)
    assert second(tmp_path, "test/m.csv", audio_root=tmp_path) == sounds[0]
    assert second(tmp_path, "test/m.csv", audio_root=tmp_path / "test") == sounds[1]
    assert second(tmp_path, Source("m.csv", root=tmp_path / "test")) == sounds[1]


@pytest.mark.parametrize("twin", ["copy", "link"])
def test_the_same_file_in_both_places_is_read(tmp_path, sounds, twin):
    (tmp_path / "wavs/1.wav").unlink()
    if twin == "copy":
        shutil.copy(tmp_path / "test/wavs/1.wav", tmp_path / "wavs")
    else:
        (tmp_path / "wavs/1.wav").symlink_to(tmp_path / "test/wavs/1.wav")
    assert second(tmp_path, "test/m.csv") == sounds[1]


def test_a_format_that_says_where_its_paths_start_is_obeyed(tmp_path, sounds):
    write(tmp_path / "test/metadata.csv", "file_name,text", "wavs/0.wav,a", "wavs/1.wav,a")
    assert second(tmp_path, "test/metadata.csv") == sounds[1]


def test_it_is_refused_by_url(tmp_path, sounds):
    write(tmp_path / "test/m.csv", "audio,text", "wavs/1.wav,a")
    store = fsspec.filesystem("memory")
    for name in ("test/m.csv", "test/wavs/1.wav", "wavs/1.wav"):
        store.pipe(f"/{tmp_path.name}/{name}", (tmp_path / name).read_bytes())
    with pytest.raises(DataError, match="is one file under memory:"):
        read_manifest("test/m.csv", root=f"memory://{tmp_path.name}", cache_dir=tmp_path / "cache")
