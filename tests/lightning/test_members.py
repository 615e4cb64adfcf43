"""The DataModules' own members, where no other test reaches them."""

import pytest
import torch

from speech_datamodule import (
    DataError,
    KaldiChunkDataModule,
    OnWaveform,
    SpeechToTextDataModule,
    TextToSpeechDataModule,
    demo_corpus,
)
from tests.support.corpora import write_split
from tests.support.jobs import Recorder, trainer


class Sized(SpeechToTextDataModule):
    def __init__(self, folder, rows):
        super().__init__(root=folder, train="train", tokenizer={"model_type": "char"}, batching={"max_rows": rows})
        self.save_hyperparameters()


def test_a_subclass_is_loaded_from_an_open_file(tmp_path):
    write_split(tmp_path, "train", [0.2] * 6)
    (runner := trainer(max_steps=1)).fit(Recorder(), datamodule=Sized(str(tmp_path), rows=2))
    runner.save_checkpoint("a.ckpt")
    with open("a.ckpt", "rb") as file:
        assert Sized.load_from_checkpoint(file).batching.max_rows == 2


def test_denormalize_leaves_features_alone_that_were_not_normalised():
    data = TextToSpeechDataModule(root=demo_corpus(), train="train_de")
    features = torch.linspace(-5, 5, 160).reshape(2, 80)
    assert torch.equal(data.denormalize(features), features)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpeechToTextDataModule().split_names("dev"), "Give one of train, val, test, predict"),
        (lambda: SpeechToTextDataModule.from_fairseq(root=None), "data.root is not set"),
        (lambda: TextToSpeechDataModule(hop_length=0), "data.hop_length is 0"),
        (lambda: KaldiChunkDataModule(augment=[OnWaveform(abs, stretch=(0.9, 1))]), "change a chunk's length"),
    ],
)
def test_a_wrong_argument_is_explained(call, message):
    with pytest.raises(DataError, match=message):
        call()
