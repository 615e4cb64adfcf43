"""A whole fairseq speech-to-text folder, written from the format's description, against plain NumPy and Python."""

import io
import zipfile

import numpy as np
import pytest
import sentencepiece
import soundfile
import torch
import yaml

from speech_datamodule import SpeechToTextDataModule, compose_datamodule
from tests.support.corpora import WORDS, noise, only_batch, write_tsv

BINS = 6
FRAMES = [31, 47, 40]
FEATURES = [np.random.default_rng(n).normal(9, 3, (frames, BINS)).astype(np.float32) for n, frames in enumerate(FRAMES)]
SOUNDS = [noise(160 * frames, n) for n, frames in enumerate(FRAMES)]
MEAN, STD = np.linspace(7, 10, BINS), np.linspace(2, 4, BINS)
TEXTS, LANGUAGES, SPEAKERS = ["red one", "little green 語", "north"], ["fr", "de", "fr"], ["ann", "bob", "cy"]
LONGEST_FIRST = [1, 2, 0]
PAD, EOS, UNK = 1, 2, 3
# fairseq writes the absolute paths of the machine that prepared the folder.
CONFIG = {
    "vocab_filename": "spm.txt",
    "bpe_tokenizer": {"bpe": "sentencepiece", "sentencepiece_model": "/gone/spm.model"},
    "prepend_tgt_lang_tag": True,
    "speaker_set_filename": "speakers.txt",
    "input_channels": 1,
    "input_feat_per_channel": BINS,
    "sampling_alpha": 0.5,
    "global_cmvn": {"stats_npz_path": "/gone/gcmvn.npz"},
    "specaugment": {"freq_mask_N": 0, "time_mask_N": 2, "time_mask_T": 8, "time_mask_p": 1.0, "mask_value": 99},
    "transforms": {"*": ["global_cmvn"], "_train": ["global_cmvn", "specaugment"]},
}


def write_zip(path, members):
    """Returns each member's `archive:offset:length`."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED) as archive:
        for number, member in enumerate(members):
            archive.writestr(str(number), member)
    return [f"{path.name}:{path.read_bytes().index(member)}:{len(member)}" for member in members]


def as_bytes(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fairseq")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS), model_prefix=root / "spm", model_type="bpe", vocab_size=30, minloglevel=2
    )
    # The dictionary's order is not the model's, so ids that skipped the dictionary would be wrong.
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(root / "spm.model")).id_to_piece(list(range(3, 30)))
    (root / "spm.txt").write_text("".join(f"{piece} 1\n" for piece in ["<lang:fr>", *pieces[::-1], "<lang:de>"]))
    (root / "speakers.txt").write_text("cy\nann\nbob\n")
    np.savez(root / "gcmvn.npz", mean=MEAN, std=STD)
    stored = {
        "features": [as_bytes(lambda file, one=one: np.save(file, one)) for one in FEATURES],
        "flac": [as_bytes(lambda file, one=one: soundfile.write(file, one, 16000, format="FLAC")) for one in SOUNDS],
    }
    for name, lengths in (("features", FRAMES), ("flac", list(map(len, SOUNDS)))):
        cells = zip(write_zip(root / f"{name}.zip", stored[name]), lengths, TEXTS, SPEAKERS, LANGUAGES, strict=True)
        header = ("id", "audio", "n_frames", "tgt_text", "speaker", "tgt_lang")
        rows = [dict(zip(header, (f"u{number}", *row), strict=True)) for number, row in enumerate(cells)]
        for role in ("train", "dev"):
            write_tsv(root / f"{role}_{name}.tsv", rows)
    configs = {
        "config": CONFIG,
        "config_utterance": CONFIG | {"transforms": {"*": ["utterance_cmvn"]}, "utterance_cmvn": {"norm_vars": False}},
        "config_wave": CONFIG | {"use_audio_input": True, "sampling_alpha": None},
    }
    for name, config in configs.items():
        (root / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return root


def from_folder(root, **options):
    return SpeechToTextDataModule.from_fairseq(root=root, loader={"num_workers": 0}, **options)


def expected_targets(root):
    symbols = ["<s>", "<pad>", "</s>", "<unk>", *(root / "spm.txt").read_text().split()[::2]]
    model = sentencepiece.SentencePieceProcessor(model_file=str(root / "spm.model"))
    rows = [[f"<lang:{LANGUAGES[row]}>", *model.encode(TEXTS[row], out_type=str), "</s>"] for row in LONGEST_FIRST]
    return [[symbols.index(piece) if piece in symbols else UNK for piece in pieces] for pieces in rows]


def padded(rows, value):
    longest = max(map(len, rows))
    return np.stack([np.concatenate([row, np.full((longest - len(row), *np.shape(row)[1:]), value)]) for row in rows])


def stacked_by_three(frames):
    return frames[: len(frames) // 3 * 3].reshape(-1, 3 * BINS)


@pytest.mark.parametrize(
    ("split", "config", "stack", "inputs"),
    [
        ("features", "config", 1, [(one - MEAN) / STD for one in FEATURES]),
        ("features", "config", 3, [stacked_by_three((one - MEAN) / STD) for one in FEATURES]),
        ("features", "config_utterance", 1, [one - one.mean(0) for one in FEATURES]),
        ("flac", "config_wave", 1, [(x - x.mean()) / np.sqrt(x.var() + 1e-5) for x in (s / 32768 for s in SOUNDS)]),
    ],
    ids=["global", "stacked", "utterance", "waveform"],
)
def test_the_dict_that_fairseqs_models_take(root, either_arithmetic, split, config, stack, inputs):
    data = from_folder(root, val=f"dev_{split}", config_yaml=f"{config}.yaml", n_frames_per_step=stack)
    ours = only_batch(data.val_dataloader()).as_fairseq()
    inputs, targets = [inputs[row] for row in LONGEST_FIRST], expected_targets(root)
    net_input = ours.pop("net_input")

    np.testing.assert_allclose(net_input.pop("src_tokens"), padded(inputs, 0), atol=1e-4)
    assert {key: value.tolist() for key, value in net_input.items()} == {
        "src_lengths": list(map(len, inputs)),
        "prev_output_tokens": padded([[EOS, *ids[:-1]] for ids in targets], PAD).tolist(),
    }
    assert {key: value.tolist() if torch.is_tensor(value) else value for key, value in ours.items()} == {
        "id": LONGEST_FIRST,
        "speaker": [[2], [0], [1]],
        "target": padded(targets, PAD).tolist(),
        "target_lengths": list(map(len, targets)),
        "ntokens": sum(map(len, targets)),
        "nsentences": 3,
    }
    assert UNK in targets[0] and data.tokenizer.decode(ours["target"][2]) == TEXTS[0]


def test_training_masks_after_normalising(root):
    batch = only_batch(from_folder(root, train="train_features", mixing={"alpha": 1}).train_dataloader())
    for row, ours in zip(batch.rows.tolist(), batch.inputs.numpy(), strict=True):
        ours = ours[: FRAMES[row]]
        is_masked = (ours == 99).all(1)
        assert is_masked.sum() <= 2 * 7
        np.testing.assert_allclose(ours[~is_masked], ((FEATURES[row] - MEAN) / STD)[~is_masked], atol=1e-4)
    assert (batch.inputs == 99).any()


def test_an_override_beats_the_folder_which_beats_the_default(root):
    def composed(*overrides):
        return compose_datamodule("data=fairseq", f"data.root={root}", "data.loader.num_workers=0", *overrides)

    assert composed().mixing.alpha == 0.5 and composed("data.config_yaml=config_wave.yaml").mixing.alpha == 1
    overrides = ["data.mixing.alpha=1", "data/augment=none", "data/normalize=none", "data.tokenizer.model_type=char"]
    data = composed("data.train=train_features", *overrides)
    batch = only_batch(data.train_dataloader())
    assert np.array_equal(batch.inputs, padded([FEATURES[row] for row in LONGEST_FIRST], 0))
    # A new tokenizer is trained, and the folder's dictionary is not used with it.
    assert data.tokenizer.decode(batch.targets[0]) == TEXTS[1] and batch.target_lengths[2] == len(" red one") + 2
