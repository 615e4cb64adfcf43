import numpy as np
import pytest
import torch

from speech_datamodule import DataError, pad


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (5,), (3, 4)])
def test_it_equals_torchs_padding(dtype, shape):
    rows = [torch.rand(length, *shape).mul(9).to(dtype) for length in (30, 9000, 0, 12)]
    padded, lengths = pad(rows)
    assert padded.dtype == dtype and torch.equal(padded, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
    assert lengths.tolist() == [30, 9000, 0, 12] and lengths.dtype == torch.int64


@pytest.mark.parametrize(("lengths", "dim"), [([1600, 800], None), ([1600, 1600], -1), ([40, 30], -1)])
def test_channels_and_samples_are_padded_along_the_samples(lengths, dim):
    padded, found = pad((torch.ones(2, length) for length in lengths), dim=dim)
    assert found.tolist() == lengths == padded[:, 1].sum(dim=1).tolist() and padded.shape == (2, 2, max(lengths))


@pytest.mark.parametrize("width", [80, 1024, 32000])
def test_short_wide_rows_never_get_their_width_as_their_length(width):
    assert pad([torch.ones(3, width), torch.ones(5, width)])[1].tolist() == [3, 5]
    for frames in (1, 2, 8, 10, 11, 400):
        rows = [torch.ones(frames, width)] * 2
        assert pad(rows, dim=0)[1].tolist() == [frames] * 2
        if width < 100 * frames:
            assert pad(rows)[1].tolist() == [frames] * 2
        else:
            with pytest.raises(DataError, match="Give dim=0"):
                pad(rows)


def test_its_options_and_lists_of_ids():
    padded, _ = pad([[1, 2, 3], [], np.array([4])], value=-100, multiple=2)
    assert padded.tolist() == [[1, 2, 3, -100], [-100] * 4, [4, -100, -100, -100]] and padded.dtype == torch.int64
    assert pad([torch.ones(80, 30), torch.ones(80, 20)], dim=-1)[1].tolist() == [30, 20]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [([], "one or more"), ([1, 2], "torch.tensor"), ([torch.ones(80, 30), torch.ones(80, 20)], "name it in dim=")],
)
def test_what_cannot_be_padded_is_refused(tensors, message):
    with pytest.raises(DataError, match=message):
        pad(tensors)


def test_an_axis_that_the_tensors_lack_is_refused():
    with pytest.raises(DataError, match=r"dim=1, but the shapes are \(3,\)"):
        pad([torch.ones(3)], dim=1)
