import pytest
import torch

from speech_datamodule import AudioDataModule, DataError, SpecAugment, replay
from tests.features.test_features import jitter
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import Recorder, fit, trainer
from tests.support.kaldi_data import chunk_module
from tests.tasks.test_batches import needs_gpu
from tests.tasks.test_task_contract import made

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
WAVEFORM_STEPS = ["speed", "reverb", "noise", "gain", "band_limit", "mu_law"]
# Rows of up to 30 frames are too short for this warp, and a fifth of the others are left alone.
FULL = {"augment": [*WAVEFORM_STEPS, SpecAugment(time_warp=15, probability=0.8)], "batching": {"max_rows": 5}}


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(9))
    return tmp_path / "corpus"


def assert_close(on_device, on_cpu, tolerance=1e-2):
    for ours, expected in zip(on_device, on_cpu, strict=True):
        error = (ours.inputs.cpu().float() - expected.inputs.float()).abs()
        assert ours.ids == expected.ids and ours.input_lengths.tolist() == expected.input_lengths.tolist()
        assert ours.inputs.dtype == expected.inputs.dtype and error.mean() <= 1e-4 and error.max() <= tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"augment": "specaugment"},
        {"augment": ["speed", "specaugment"], "normalize": "global", "transforms": ["deltas"], "n_frames_per_step": 3},
        {
            "augment": SpecAugment(mask_value=1.0, freq_masks=0),
            "normalize": "speaker",
            "batching": {"pad_to_multiple": 16},
        },
        {
            "features": {"snip_edges": False, "window_type": "hamming", "use_energy": True},
            "normalize": {"means": False},
        },
    ],
    ids=range(4),
)
def test_the_batch_is_the_cpu_paths_with_the_same_masks(root, options, device):
    waiting = list(module(root, features_on_device=True, loader={"num_workers": 1}, **options).train_dataloader())
    assert waiting[0]._pending.tensors["samples"].dtype == (torch.float32 if "transforms" in options else torch.int16)
    assert_close([batch.to(device) for batch in waiting], module(root, **options).train_dataloader())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"features": "nemo"},
        {"features": "lhotse", "normalize": "none"},
        {"features": "whisper"},
        {"features": "whisper", "batching": {"pad_to_seconds": 1}},
        {"transforms": ["deltas"], "n_frames_per_step": 2, "normalize": "global"},
    ],
    ids=range(6),
)
def test_full_augmentation_makes_the_same_choices(root, options, device):
    waiting = list(module(root, features_on_device=True, **FULL | options).train_dataloader())
    warps = torch.cat([value for one in waiting for name, value in one._pending.tensors.items() if "warp" in name])
    assert 2 < (warps[:, 0] != warps[:, 1]).sum() < 9
    assert_close([batch.to(device) for batch in waiting], module(root, **FULL | options).train_dataloader())


@pytest.mark.parametrize("device", DEVICES)
def test_long_rows_are_warped_alike_even_twice(tmp_path, device):
    write_split(root := tmp_path / "corpus", "train", [30, 17.3, 1.61, 1.6])
    options = {"augment": [SpecAugment(preset="icefall"), SpecAugment(time_warp=1)]}
    ours = [batch.to(device) for batch in module(root, features_on_device=True, **options).train_dataloader()]
    assert_close(ours, module(root, **options).train_dataloader())


def test_full_augmentation_in_other_tasks_and_in_a_replay(root, tmp_path):
    def audio(**options):
        return AudioDataModule(root=root, train="train", features="fbank", **FULL, **options).batch_at(1, 1)

    assert_close([audio(features_on_device=True)], [audio()])
    ours, expected = (made(root, features_on_device=flag, **FULL).batch_at(1, 1)["inputs"] for flag in (True, False))
    torch.testing.assert_close(ours, expected, atol=1e-2, rtol=0)
    model, runner = Recorder(), trainer(max_steps=3)
    runner.fit(model, module(root, features_on_device=True, loader={"num_workers": 2}, **FULL))
    runner.save_checkpoint(path := tmp_path / "last.ckpt")
    (again,) = replay(path, step=2, features_on_device=True, cache_dir=tmp_path / "cache")[0]
    assert torch.equal(again.inputs, model.batches()[2].inputs)
    assert_close([again], [module(root, **FULL).batch_at(1, 0)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_low_precision_does_not_round_the_waveform(root, precision, device):
    def batches(accelerator, on_device):
        data = module(root, augment=["gain", "specaugment"], features_on_device=on_device)
        return fit(data, max_epochs=1, precision=precision, accelerator=accelerator).batches()

    # One step of bfloat16, where a value lies on the edge between two.
    assert_close(batches(device, True), batches("cpu", False), tolerance=2**-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("switch", ["all", "cuda", "mkldnn", "older"])
def test_tf32_does_not_change_the_features(root, switch, device):
    switches = {}
    if hasattr(torch.backends, "fp32_precision"):
        switches = {"all": torch.backends, "cuda": torch.backends.cuda.matmul, "mkldnn": torch.backends.mkldnn.matmul}
    elif switch != "older":
        pytest.skip("This torch has only the older switch.")
    expected = list(module(root).train_dataloader())
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            switches[switch].fp32_precision = "tf32"
        ours = [batch.to(device) for batch in module(root, features_on_device=True).train_dataloader()]
    finally:
        torch.set_float32_matmul_precision("highest")
        for holder in switches.values():
            holder.fp32_precision = "none"
    assert_close(ours, expected)


def test_autocast_and_chunks(root):
    options = {
        "chunks": {"min_frames": 10, "max_frames": 30, "channels_first": True, "repeat": 4},
        "normalize": "utterance",
    }
    with torch.autocast("cpu", torch.bfloat16):
        ours = [batch.to("cpu") for batch in chunk_module(root, features_on_device=True, **options).train_dataloader()]
    assert_close(ours, chunk_module(root, **options).train_dataloader())


def test_what_cannot_run_on_the_device_is_refused(root):
    with pytest.raises(DataError, match=r"features_on_device.*your own transforms"):
        module(root, features_on_device=True, augment=jitter).setup("fit")
