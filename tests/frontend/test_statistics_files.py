import io
import json
import struct

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError
from tests.support.corpora import module, noise, only_batch, write_split

FRAMES = np.random.default_rng(0).normal(np.linspace(5, 15, 80), np.linspace(1, 4, 80), (50, 80))
SUMS, SQUARES = FRAMES.sum(0).tolist(), (FRAMES**2).sum(0).tolist()
ROWS = " ".join(map(repr, [*SUMS, 50])), " ".join(map(repr, [*SQUARES, 0]))
BINARY = b"\0BDM " + struct.pack("<bibi162d", 4, 2, 4, 81, *SUMS, 50, *SQUARES, 0)


def wenet(indent=None, **changes):
    return json.dumps({"mean_stat": SUMS, "var_stat": SQUARES, "frame_num": 50} | changes, indent=indent).encode()


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def root(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.2])
    return root


def inputs(root, normalize):
    return only_batch(module(root, val="train", normalize=normalize).val_dataloader()).inputs[0].numpy()


GOOD = {
    "wenet": wenet(),
    "wenet from an editor": b"\xef\xbb\xbf" + wenet(indent=2, frame_num=50.0).replace(b"\n", b"\r\n"),
    "kaldi text": f" [\n  {ROWS[0]} \n  {ROWS[1]} ]\n".encode(),
    "kaldi text on one line": f"[ {ROWS[0]} {ROWS[1]} ]\n".encode(),
    "kaldi binary": BINARY,
    "in an archive": b"global " + BINARY,
    "npz": written(lambda file: np.savez(file, mean=FRAMES.mean(0), std=FRAMES.std(0))),
}


@pytest.mark.parametrize("kind", GOOD)
def test_every_kind_gives_the_mean_and_deviation_of_its_frames(root, kind):
    (root / "global_cmvn").write_bytes(GOOD[kind])
    normalized = inputs(root, {"mode": "global", "stats": f"{root}/global_cmvn" + ":7" * (kind == "in an archive")})
    np.testing.assert_allclose(normalized, (inputs(root, "none") - FRAMES.mean(0)) / FRAMES.std(0), atol=1e-4)


BAD = {
    "empty": (b"", "not an .npz, a Kaldi matrix or JSON"),
    "words": (b"<Nnet>\n<Splice> 560 560\n", "not an .npz, a Kaldi matrix or JSON"),
    "sound": (written(lambda file: soundfile.write(file, noise(99), 16000, format="WAV")), "not an .npz"),
    "npy": (written(lambda file: np.save(file, FRAMES[:2])), "not an .npz"),
    "cut npz": (GOOD["npz"][:200], "not an .npz"),
    "other npz": (written(lambda file: np.savez(file, sum=SUMS)), "mean"),
    "cut json": (wenet()[:200], "line 1"),
    "other json": (b'{"mean_stat": [1]}', "no var_stat, frame_num"),
    "json number": (b"5", "no mean_stat"),
    "json list": (b"[[1, 2], [3, 4]]", "bracket"),
    "cut kaldi": (BINARY[:100], "needs"),
    "kaldi vector": (b"[ 1 2 3 4 ]", "not CMVN"),
    "empty kaldi vector": (b"\0BFV \4\0\0\0\0", "not CMVN"),
    "no frames": (wenet(frame_num=0), "1 or more"),
    "counts": (wenet(frame_num=[50]), "1 or more"),
    "two lengths": (wenet(var_stat=SQUARES[1:]), "equally long"),
    "no bins": (wenet(mean_stat=[], var_stat=[]), "lists"),
    "nested": (wenet(mean_stat=[SUMS], var_stat=[SQUARES]), "lists"),
    "nan": (wenet(mean_stat=[float("nan")] * 80), "finite"),
    "null": (wenet(mean_stat=None), "lists"),
    "negative": (wenet(var_stat=[-1] * 80), "not negative"),
}


@pytest.mark.parametrize("kind", BAD)
def test_any_other_file_gets_an_error_about_statistics(root, kind):
    content, cause = BAD[kind]
    (root / "global_cmvn").write_bytes(content)
    with pytest.raises(DataError, match=rf"global_cmvn does not hold (usable )?statistics.*{cause}.*WeNet") as caught:
        inputs(root, {"mode": "global", "stats": "global_cmvn"})
    assert "WAV" not in str(caught.value) and "scp" not in str(caught.value)


def test_a_missing_file_is_named(root):
    with pytest.raises(DataError, match=r"global_cmvn: No such file"):
        inputs(root, {"mode": "global", "stats": "global_cmvn"})
