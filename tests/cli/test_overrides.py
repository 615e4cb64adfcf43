import traceback

import pytest

from speech_datamodule import DataError, compose_datamodule
from speech_datamodule.cli import config_keys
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


@pytest.mark.parametrize("choice", ["fairseq", "text", "demo_chunks"])
def test_the_keys_read_from_a_choices_files_are_those_that_hydra_composes(choice):
    composed = set(config_keys.keys_in(compose_config("speech_datamodule", [f"data={choice}"])["data"], "data."))
    listed = set(config_keys.keys_of_choice("data", choice))
    groups = tuple(key.replace("/", ".") for key in listed if "/" in key)
    assert {key for key in listed if "/" not in key and key not in groups} == {
        key for key in composed if not any(f"{key}.".startswith(f"{group}.") for group in groups)
    }
