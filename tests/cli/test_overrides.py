import traceback

import pytest

from speech_datamodule import DataError, Task, compose_datamodule
from speech_datamodule.cli.compose import compose_config


def refusal(*overrides, name="speech_datamodule"):
    with pytest.raises(DataError) as caught:
        compose_config(name, overrides)
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("data.batching.max_second=3", "Did you mean data.batching.max_seconds?"),
        ("data.batchng.max_seconds=3", "Did you mean data.batching.max_seconds?"),
        ("max_seconds=3", "Did you mean data.batching.max_seconds or data.filter.max_seconds?"),
        ("data.max_seconds=3", "Did you mean data.filter.max_seconds or data.batching.max_seconds?"),
        ("data.batching={max_second:3}", "Did you mean data.batching.max_seconds?"),
        ("data.mixing.weight.fr=2", "Did you mean data.mixing.weights.fr?"),
        ("data.batching.size=8", "The keys under data.batching are: max_seconds, max_rows,"),
        ("data.tokenizer.model_typ=char", "Did you mean data.tokenizer.model_type?"),
        ("data=text data.tokenizer.vocab_sise=9", "Did you mean data.tokenizer.vocab_size?"),
        ("data.seed.x=1", "there is no key data.seed.x."),
        ("~data.extras.5", "data.extras.5 cannot take this value"),
        ("~data.sed", "Did you mean data.seed?"),
        ("data.train=[a],[b]", "data.train has several values."),
        ("data/feature=fbank", "Did you mean data/features?"),
        ("data.features=whisper data.features.num_mel_bins=128", "Did you mean data/features=whisper?"),
        ("data.augment=musan", "Did you mean data/augment=musan?"),
        ("data=fairsek", "Did you mean data=fairseq?"),
        ("data/augment=[speed,specaugmnt]", "Did you mean data/augment=specaugment?"),
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("precision=16", "Did you mean trainer.precision?"),
        ("--data.root x", "Did you mean data.root=...?"),
        ("data.augment.specaugment.preset=sm", "exists only with data/augment=specaugment."),
        ("data.crop.seconds=2", "exists only with data=audio."),
        ("data.crop.second=2", "Did you mean data.crop.seconds (with data=audio)?"),
        ("data=text data/features=fbank", "exists only with data=audio or"),
        ("data=kaldi_chunks data.mixing.weights.x=2", "exists only with data=audio or"),
        ("data.extras={a:1}", "data.extras cannot take this value: Cannot merge"),
        ("data.train=[a,b", "data.train=... cannot be parsed"),
    ],
)
def test_a_mistake_is_explained_and_never_answered_with_a_plus(overrides, advice):
    message = refusal(*overrides.split())
    assert advice in message and "+" not in message


def test_binarize_and_normalize_explain_their_keys_too():
    assert "Did you mean dictionary?" in refusal("input=a", "output=b", "dictionnary=c", name="binarize")
    assert "Did you mean stats?" in refusal("metadata=a", "output=b", "stat=c", name="normalize")
    assert "output is required" in refusal("input=a", name="binarize")


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.remote.storage_option.key=hunter2"],
        ["data.remot={storage_options: {key: hunter2}}"],
        ["--data.remote.storage_options.key=hunter2"],
        ["data.remote.storage_options.key=", "hunter2"],
        ["data.remote.storage_options.key=${hunter2}"],
        ["data.remote.storage_options={key: 'hunter2"],
        ["data.remote.storage_options=[hunter2]", "data.remote.storage_options.key=hunter2"],
        ["https://me:hunter2@host/a.tsv?key=hunter2"],
    ],
)
def test_credentials_are_not_shown(overrides):
    assert "hunter2" not in refusal(*overrides)


def test_keys_that_the_user_chooses_need_no_plus():
    overrides = [
        "data.mixing.weights.x=2",
        "data.transforms={mine: deltas}",
        "data.extras=[a]",
        "data.extras.0=b",
        "data.manifest.columns={audio: file}",
        "data.remote.storage_options.s3.anon=true",
        "data.split_transforms.dev=[deltas]",
        "data.features.gain=0",
        "data.features._target_=my.Loudness",
        "data.augment.mine={_target_: my.Clipper, level: 1}",
    ]
    without = compose_config("speech_datamodule", overrides)
    assert without == compose_config("speech_datamodule", [f"++{override}" for override in overrides])
    assert without["data"]["mixing"]["weights"] == {"x": 2} and without["data"]["features"]["gain"] == 0


def test_features_may_still_be_given_as_a_plain_name():
    assert compose_datamodule("data.features=whisper").features == compose_datamodule("data/features=whisper").features


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ("data=task data.tokenizer.model_type=char", "tokenizer", {"model_type": "char"}),
        ("data=task data.task.gain=2", "task", {"_target_": None, "gain": 2}),
        ("data=text data.source_tokenizer.vocab_size=9", "source_tokenizer", {"vocab_size": 9}),
        ("data=text_to_speech data.tokens.level=1 data.tokens._target_=a.b", "tokens", {"level": 1, "_target_": "a.b"}),
        ("data.train=[{path:a}] data.train.0.by=speaker", "train", [{"path": "a", "by": "speaker"}]),
        ("data.extras=[a,b] ~data.extras.0", "extras", ["b"]),
        ("data.mixing.weights={a:1,b:2} ~data.mixing.weights.a data.seed=${data.mixing.weights.b}", "seed", 2),
        ("trainer.logger._target_=a.B trainer.logger.version=3 data.seed=${trainer.logger.version}", "seed", 3),
    ],
)
def test_overrides_add_change_and_remove_keys(overrides, key, value):
    assert compose_config("speech_datamodule", overrides.split())["data"][key] == value


def test_a_group_can_come_from_the_users_own_folder(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ndata: {seed: 5}\n")
    assert compose_datamodule(f"hydra.searchpath=[{tmp_path}]", "+experiment=mine").seed == 5


class Ids(Task):
    def load(self, row, draw):
        return row.id

    def collate(self, items):
        return items


def test_a_typo_under_a_tasks_tokenizer_is_explained():
    with pytest.raises(DataError, match="Did you mean 'model_type'"):
        compose_datamodule("data=task", f"data.task._target_={__name__}.Ids", "data.tokenizer.model_typ=char")
