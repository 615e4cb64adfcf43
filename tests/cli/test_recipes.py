import re
import signal

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule import DataError, TextDataModule, TextToSpeechDataModule
from speech_datamodule.cli import commands
from speech_datamodule.recipes.training import reference_model, train
from tests.support.corpora import module, write_split
from tests.support.kaldi_data import chunk_module, numbered, write_folder

ALONE = {"num_workers": 0}


def fit(data, ckpt_path=None, **options):
    trainer = {"default_root_dir": "runs", "max_epochs": 1, "max_steps": -1, "accelerator": "cpu", "devices": 1}
    trainer |= {"enable_progress_bar": False, **options}
    train(data, model={"width": 8, "learning_rate": 0.01}, trainer=trainer, ckpt_path=ckpt_path)


def chunks(root):
    write_folder(root / "train", {f"s{n % 2}-u{n}": numbered(12, base=n) for n in range(4)})
    return chunk_module(root, val="train", test="train", chunks={"min_frames": 4, "max_frames": 6})


def text(root):
    for language in ("en", "fr"):
        (root / f"train.{language}").write_text("a b\nb a a\n")
    options = {"pairs": ["en-fr"], "tokenizer": {"model_type": "char"}, "loader": ALONE}
    return TextDataModule(root=root, train="train", val="train", test="train", **options)


def synthesis(root):
    write_split(root, "train", [0.2, 0.3])
    return TextToSpeechDataModule(root=root, train="train", val="train", test="train", sample_rate=16000, loader=ALONE)


@pytest.mark.parametrize(("make", "score"), [(chunks, "accuracy"), (text, "accuracy"), (synthesis, "loss")])
def test_each_reference_model_trains_validates_and_tests(tmp_path, capsys, make, score):
    fit(make(tmp_path))
    printed = capsys.readouterr().out
    assert re.search(rf"epoch 0 .* train_loss \d\S* +val_{score} \d", printed) and f"test_{score}" in printed


def test_a_run_resumes_with_its_own_tokenizer_and_can_be_replayed(tmp_path, capsys):
    write_split(root := tmp_path / "corpus", "train", [0.5, 0.5], texts=["a b", "b"])
    write_split(root, "more", [0.5], texts=["x y z"])
    fit(first := module(root, targets="ctc"), "last")
    # The new letters would make a larger model, which the checkpoint's weights would not fit.
    fit(second := module(root, targets="ctc", train="train,more", on_change="continue"), "last", max_epochs=2)
    assert second.vocab_size == first.vocab_size
    assert re.findall(r"epoch (\d) ", capsys.readouterr().out) == ["0", "1"]

    commands.replay(["ckpt_path=last", "step=0"])
    assert sorted((tmp_path / "replay.ids.txt").read_text().split()) == ["train0", "train1"]
    with pytest.raises(DataError, match="needs a checkpoint and a step"):
        commands.replay(["ckpt_path=last"])


def test_a_pre_empted_run_does_not_exit_as_if_it_had_finished(tmp_path):
    class PreEmpted(Callback):
        def on_train_batch_start(self, *_):
            raise SIGTERMException

    write_split(tmp_path, "train", [0.5])
    with pytest.raises(SystemExit) as stop:
        fit(module(tmp_path, targets="ctc"), callbacks=[PreEmpted()])
    assert stop.value.code == 128 + signal.SIGTERM


def test_error_rates_are_against_the_normalised_text(tmp_path):
    write_split(tmp_path / "corpus", "train", [0.5], texts=["Red, GREEN"])
    data = module(
        tmp_path / "corpus", val="train", targets="ctc", tokenizer={"model_type": "char", "normalizer": "lower"}
    )
    (batch,) = data.val_dataloader()
    assert reference_model(data, {"width": 8, "learning_rate": 0.01}).score(batch)["wer"][1] == ["red, green"]
