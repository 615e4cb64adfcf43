"""A cap that the user never set may drop only a little of the training data."""

import dataclasses
import json
import re

import numpy as np
import pytest

from speech_datamodule import Batching, DataError, KaldiChunkDataModule, TextDataModule, compose_datamodule
from tests.support.corpora import module, write_split
from tests.support.jobs import fit
from tests.support.plans import planned


def rows_planned(root, seconds, **options):
    return len(np.concatenate(planned(root, {"train": seconds}, **options)[0].plan()))


def test_the_limit_is_five_per_cent_of_the_hours(tmp_path, caplog):
    assert rows_planned(tmp_path / "under", [210] + [10] * 400) == 400
    assert "1 longer than data.batching.max_seconds=200" in caplog.text
    with pytest.raises(DataError, match=r"1 training row.*5% of the data.*train\.tsv.*'train0'"):
        rows_planned(tmp_path / "over", [210] + [10] * 398)


@pytest.mark.parametrize(
    ("long", "options"),
    [
        (210, {"batching": {"max_rows": 4}}),
        (210, {"batching": Batching()}),
        (210, {"filter": {"max_seconds": 300}}),
        (190, {"augment": "speed"}),
        (90, {"batching": {"quadratic_seconds": 30}}),
    ],
)
def test_both_remedies_of_the_error_work(tmp_path, long, options):
    seconds = [long, long + 5, 3, 3]
    with pytest.raises(DataError, match="2 training row") as error:
        rows_planned(tmp_path / "corpus", seconds, **options)
    cap, limit = map(int, re.findall(r"set data\.\w+\.max_seconds=(\d+)", str(error.value)))
    batching = vars(Batching.of(options.get("batching"))) | {"max_seconds": cap}
    assert rows_planned(tmp_path / "corpus", seconds, **options | {"batching": batching}) == 4
    assert rows_planned(tmp_path / "corpus", seconds, **options | {"filter": {"max_seconds": limit}}) == 2


@pytest.mark.parametrize("batching", [{"max_seconds": 200}, Batching(max_seconds=200.0), {"max_seconds": 20}])
def test_the_users_own_cap_drops_what_it_must(tmp_path, batching):
    assert rows_planned(tmp_path / "corpus", [210, 3, 3], batching=batching) == 2


def test_a_configs_default_is_not_the_users_choice(tmp_path):
    write_split(tmp_path / "corpus", "train", [210, 3], has_audio=False)
    overrides = ["data.root=corpus", "data.train=train", "data.n_frames_unit=frames", "data.tokenizer.model_type=char"]
    with pytest.raises(DataError, match=r"default data\.batching\.max_seconds=200"):
        compose_datamodule(*overrides).summary()
    assert len(compose_datamodule(*overrides, "data.batching.max_seconds=100").plan()) == 1


def test_text_has_the_same_rule_for_its_tokens(tmp_path):
    (tmp_path / "train.txt").write_text("a b\n" + "a" * 5000 + "\n")
    options = {"root": tmp_path, "train": "train", "tokenizer": {"model_type": "char"}}
    with pytest.raises(DataError, match=r"default data\.batching\.max_tokens=4096"):
        TextDataModule(**options).plan()
    assert len(TextDataModule(**options, batching={"max_tokens": 4096}).plan()) == 1


def test_a_default_and_a_chosen_cap_stay_apart_in_a_file_and_on_the_command_line():
    def caps(data):
        return data.batching.max_seconds, data.batching.max_rows

    for given, expected in [(Batching(), (None, 128)), (Batching(max_seconds=200), (200, None))]:
        assert caps(KaldiChunkDataModule(batching=json.loads(json.dumps(dataclasses.asdict(given))))) == expected
    assert caps(compose_datamodule("data=kaldi_chunks", "data.train=a", "data.batching.max_seconds=200")) == (200, 128)


def test_a_run_cannot_take_on_such_rows_from_a_checkpoint(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.2, 0.3])
    write_split(root, "long", [210], has_audio=False)
    model = fit(data := module(root, n_frames_unit="frames"), max_steps=1)
    model.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    options = {"train": ["train", "long"], "on_change": "continue", "loader": {"num_workers": 0}}
    for use in (lambda later: fit(later, path, max_epochs=2), lambda later: list(later.train_dataloader())):
        with pytest.raises(DataError, match="at the default"):
            use(type(data).load_from_checkpoint(path, **options))
