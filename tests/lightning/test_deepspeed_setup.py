"""DeepSpeed asks for the training loader while it fills in its config, whatever the stage."""

import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy

from speech_datamodule import DataError
from tests.support.corpora import module, write_split
from tests.support.jobs import Recorder, ids_of, trainer


class SetUpAsDeepSpeed(Recorder):
    def configure_model(self):
        assert DeepSpeedStrategy._auto_select_batch_size(self.trainer.strategy) == 1


class Enrolling(Recorder):
    def on_test_start(self):
        self.enrolled = ids_of(self.trainer.datamodule.train_dataloader())


def test_a_checkpoint_is_tested_where_there_is_no_training_data(tmp_path):
    write_split(tmp_path, "train", [0.3, 0.4])
    write_split(tmp_path, "dev", [0.5])
    (run := trainer(max_steps=1)).fit(Recorder(), data := module(tmp_path))
    run.save_checkpoint("last.ckpt")
    trainer().test(model := Enrolling(), type(data).from_checkpoint("last.ckpt", test="dev"))
    assert sorted(model.enrolled) == ["train0", "train1"]

    (tmp_path / "train.tsv").unlink()
    for overrides, cause in [({}, "no manifest 'train'"), ({"train": None}, "data.train is not set")]:
        trainer().test(model := SetUpAsDeepSpeed(), type(data).from_checkpoint("last.ckpt", test="dev", **overrides))
        assert ids_of(model.batches("test")) == ["dev0"]
        with pytest.raises(DataError, match=cause):
            trainer().test(Enrolling(), type(data).from_checkpoint("last.ckpt", test="dev", **overrides))
