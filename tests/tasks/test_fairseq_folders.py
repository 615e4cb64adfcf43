import shutil

import hydra
import numpy as np
import pytest
import torch
import torchaudio
import yaml

from speech_datamodule import DataError, SpeechToTextDataModule, compose_datamodule
from tests.support.corpora import assert_same_batches, only_batch, write_split


def prompts(reference, *overrides):
    return compose_datamodule(
        "data=fairseq", f"data.root={reference / 'prompts'}", "data.loader.num_workers=0", *overrides
    )


@pytest.mark.parametrize(
    ("split", "config", "stack", "is_computed"),
    [
        ("mini", "config", 1, True),
        ("mini_fbank_zip", "config_gcmvn", 3, False),
        ("mini_flac_zip", "config_wave", 1, False),
    ],
)
def test_batches_equal_fairseqs(reference, either_arithmetic, split, config, stack, is_computed):
    expected = np.load(reference / f"prompts/expected/{split}.npz")
    data = prompts(reference, f"data.val={split}", f"data.config_yaml={config}.yaml", f"data.n_frames_per_step={stack}")
    batch = only_batch(data.val_dataloader())
    ours = batch.as_fairseq()
    ours |= ours.pop("net_input")
    order = [batch.ids.index(name) for name in expected["utt_id"]]

    assert batch.input_lengths.tolist() == expected["src_lengths"].tolist()
    for key in ("id", "src_lengths", "prev_output_tokens", "target", "target_lengths"):
        assert ours[key][order].tolist() == expected[key].tolist(), key
    assert (ours["ntokens"], ours["nsentences"]) == (expected["ntokens"], expected["nsentences"])
    assert (
        ours["speaker"][order].tolist() == expected["speaker"].tolist()
        if "speaker" in expected
        else not ours["speaker"]
    )
    error = np.abs(ours["src_tokens"][order].numpy() - expected["src_tokens"])
    assert error.mean() <= 1e-4 and error.max() <= (1e-2 if is_computed else 1e-4)
    assert data.feature_size == (expected["src_tokens"].shape[2] if expected["src_tokens"].ndim == 3 else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"augment": ["speed", "specaugment"]},
        {"augment": []},
        {"augment": {"a": "speed"}},
        {"normalize": {"mode": "none"}},
    ],
)
def test_an_apps_config_takes_the_same_values_as_python(reference, tmp_path, options):
    def inputs(data):
        return data.batch_at().inputs

    usual = {"root": str(reference / "prompts"), "train": "mini", "cache_dir": str(tmp_path / "cache")}
    config = {"defaults": [{"data": "fairseq"}, "_self_"], "data": usual | options}
    (tmp_path / "app.yaml").write_text(yaml.safe_dump(config))
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        ours = inputs(hydra.utils.instantiate(hydra.compose("app").data))
    assert torch.equal(ours, inputs(SpeechToTextDataModule.from_fairseq(**usual, **options)))
    assert not torch.equal(ours, inputs(SpeechToTextDataModule.from_fairseq(**usual)))


def test_an_override_beats_the_folder_which_beats_the_default(reference):
    assert prompts(reference).mixing.alpha == 0.5
    assert prompts(reference, "data.mixing.alpha=1").mixing.alpha == 1
    assert prompts(reference, "data.config_yaml=config_wave.yaml").mixing.alpha == 1
    assert prompts(reference, "data.batching.max_seconds=null").batching.max_seconds is None

    def inputs(role, *overrides):
        data = prompts(reference, f"data.{role}=mini", "data.mixing.alpha=1", *overrides)
        batch = only_batch(getattr(data, f"{role}_dataloader")())
        return batch.inputs[batch.rows.argsort()]

    assert not torch.equal(inputs("train"), inputs("val"))
    assert torch.equal(inputs("train", "data/augment=none"), inputs("val"))
    assert inputs("val", "data/normalize=none").mean() > 3
    assert inputs("val", "data/features=waveform").ndim == 2
    assert inputs("val", "data.features.num_mel_bins=40").shape[2] == 40
    assert prompts(reference, "data.train=train_en", "data.tokenizer.vocab_size=120").vocab_size == 120


@pytest.fixture
def folder(tmp_path):
    """Makes a DataModule from a config, over a corpus whose text is already split."""
    root = tmp_path / "corpus"
    write_split(root, "train", [0.5, 0.4], language="fr", texts=["b a", "a zz"])
    write_split(root, "dev", [0.5], language="fr", texts=["b"])
    (root / "dict.txt").write_text("<lang:fr> 1\na 1\nb 1\n")

    def make(config, **overrides):
        (root / "config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        options = {"train": "train", "val": "dev", "loader": {"num_workers": 0}, **overrides}
        return SpeechToTextDataModule.from_fairseq(root=root, **options)

    make.root = root
    return make


@pytest.mark.parametrize(
    ("config", "target", "previous"),
    [
        ({}, [6, 5, 2], [2, 6, 5]),
        ({"prepend_tgt_lang_tag": True}, [4, 6, 5, 2], [2, 4, 6, 5]),
        ({"prepend_bos_and_append_tgt_lang_tag": True}, [0, 6, 5, 2, 4], [4, 0, 6, 5, 2]),
    ],
)
def test_language_tags(folder, config, target, previous):
    batch = only_batch(folder(config).train_dataloader())
    assert batch.targets[0].tolist() == target and batch.prev_output_tokens[0].tolist() == previous
    assert 3 in batch.targets[1]


def test_a_missing_tag_is_an_error_at_set_up(folder):
    (folder.root / "dict.txt").write_text("a 1\n")
    with pytest.raises(DataError, match="<lang:fr>"):
        folder({"prepend_tgt_lang_tag": True}).setup("fit")


def test_paths_of_another_machine_are_found_beside_the_config(folder):
    (folder.root / "sound").mkdir()
    for file in folder.root.glob("*.wav"):
        shutil.move(file, folder.root / "sound")
    (folder.root / "names.txt").write_text("s2\ns1\ns0\n")
    config = {
        "vocab_filename": "/gone/dict.txt",
        "audio_root": "/gone/sound",
        "speaker_set_filename": r"C:\a\names.txt",
    }
    assert only_batch(folder(config).train_dataloader()).speaker_ids.tolist() == [2, 1]


def test_a_speaker_that_the_folders_list_lacks_is_an_error(folder):
    (folder.root / "names.txt").write_text("s0\n")
    with pytest.raises(DataError, match=r"train.tsv has 1 speaker.*'s1'.*names.txt"):
        list(folder({"speaker_set_filename": "names.txt"}).train_dataloader())


def test_features_that_are_named_in_python_keep_the_folders_rate(folder):
    config = {"use_sample_rate": 8000, "transforms": {"*": ["delta_deltas"]}}
    assert only_batch(folder(config, features="waveform").val_dataloader()).inputs.shape == (1, 4120)


def test_transforms_are_looked_up_by_name_then_role_then_star(folder):
    def mean(transforms):
        return abs(only_batch(folder({"transforms": transforms}).val_dataloader()).inputs.mean())

    assert mean({}) > 1
    assert mean({"*": ["utterance_cmvn"]}) < 1e-4
    assert mean({"*": ["utterance_cmvn"], "_eval": []}) > 1
    assert mean({"_eval": [], "dev": ["utterance_cmvn"]}) < 1e-4


def test_deltas_follow_torchaudio(folder):
    plain = only_batch(folder({}).val_dataloader()).inputs[0]
    data = folder({"feature_transforms": {"*": ["delta_deltas"]}, "delta_deltas": {"win_length": 7}})
    first = torchaudio.functional.compute_deltas(plain.T, win_length=7)
    expected = torch.cat([plain.T, first, torchaudio.functional.compute_deltas(first, win_length=7)]).T
    torch.testing.assert_close(only_batch(data.val_dataloader()).inputs[0], expected, atol=1e-4, rtol=0)
    assert data.feature_size == 240


def test_waveforms_are_standardised_unless_the_config_says_not(folder):
    config = {"use_audio_input": True, "use_sample_rate": 8000}
    standardised = only_batch(folder(config).val_dataloader()).inputs
    assert standardised.shape == (1, 4120) and standardised.std() == pytest.approx(1, abs=1e-2)
    assert only_batch(folder(config | {"standardize_audio": False}).val_dataloader()).inputs.abs().max() < 0.5


def test_fairseqs_misspelt_warp_is_ignored_with_a_warning(folder, caplog):
    config = {"transforms": {"_train": ["specaugment"]}, "specaugment": {"time_wrap_W": 5}}
    assert_same_batches(folder(config).train_dataloader(), folder({}).train_dataloader())
    assert "time_wrap_W" in caplog.text


def test_moses_runs_before_the_dictionary(folder):
    (folder.root / "dict.txt").write_text("a 1\n, 1\nb 1\n")
    tokenizer = folder({"pre_tokenizer": {"tokenizer": "moses"}}).tokenizer
    assert tokenizer.encode("a, b") == [4, 5, 6] and tokenizer.decode([4, 5, 6]) == "a, b"


def test_shuffle_false_sorts(folder):
    assert folder({"shuffle": False}).batching.order == "sorted" and folder({}).batching.order == "bucketed"


@pytest.mark.parametrize("text", ["\ufeffsampling_alpha: 0.5\r\n", "---\n# mix\nsampling_alpha: 5e-1\t\n\n"])
def test_yaml_as_people_type_it(folder, text):
    assert folder(text).mixing.alpha == 0.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("transforms:\n  '*': [reverb]\n", "reverb"),
        ("transforms:\n\t_train: []\n", "line 2"),
        ("sampling_alpha: 0,5\n", "sampling_alpha is '0,5'"),
        ("sampling_alpha: 1\nsampling_alpha: 0\n", "line 2.*twice"),
        ("Sampling_Alpha: 0.5\n", "Write 'sampling_alpha'"),
        ("use_audio_input: 'false'\n", "true or false"),
        ("sampling_alpha:0.5\n", "not a YAML mapping"),
        ("bpe_tokenizer: {bpe: fastbpe}\n", "fastbpe"),
        ("bpe_tokenizer: {bpe: sentencepiece}\n", "no sentencepiece_model"),
        ("waveform_transforms: {_train: [noiseaugment]}\n", "waveform_transforms is not supported"),
        ("prepend_tgt_lang_tag: true\nprepend_bos_and_append_tgt_lang_tag: true\n", "turns on both"),
    ],
)
def test_a_config_that_cannot_be_honoured_names_the_cause(folder, text, cause):
    with pytest.raises(DataError, match=f"config.yaml.*{cause}"):
        folder(text)
