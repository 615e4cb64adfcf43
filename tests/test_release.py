"""Today's code against what a released commit gave. tests/release.py made the record."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import speech_datamodule
from tests import release

SAMPLES = Path(__file__).parent / "samples/release-ccc7275"
RECORD = json.loads((SAMPLES / "record.json").read_text())
# The release gave this set-up epochs of the wrong length.
CORRECTED = {"short epochs"}


@pytest.fixture(autouse=True)
def corpus(own_folders):
    release.write_corpus()


def assert_holds(recorded, today, place="the record"):
    """All that was recorded is still so. Mappings may have gained keys."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert name in today, f"{place} has lost {name}"
            if name == "means" and "shape" in recorded:
                np.testing.assert_allclose(today[name], value, rtol=1e-4, atol=1e-3, err_msg=place)
            else:
                assert_holds(value, today[name], f"{place}/{name}")
    elif isinstance(recorded, list) and recorded and isinstance(recorded[0], dict):
        assert len(today) == len(recorded), place
        for index, pair in enumerate(zip(recorded, today, strict=True)):
            assert_holds(*pair, f"{place}/{index}")
    else:
        assert today == recorded, place


def checkpoint_of(name):
    return SAMPLES / f"{name.replace(' ', '-')}.ckpt"


@pytest.mark.parametrize("name", [name for name in release.SETUPS if name not in CORRECTED])
def test_a_fresh_run_gives_the_released_batches(name):
    assert_holds(RECORD["runs"][name], release.fresh_run(name))


@pytest.mark.parametrize("name", release.SETUPS)
def test_a_released_checkpoint_finishes_with_the_released_batches(name):
    rest = RECORD["runs"][name]["training"][release.SAVED_AFTER :]
    assert_holds(rest, release.trained(release.make(name), resume_from=checkpoint_of(name), save_to="again.ckpt"))
    assert_holds(rest[release.SAVED_AFTER :], release.trained(release.make(name), resume_from="again.ckpt"))


@pytest.mark.parametrize("name", release.SETUPS)
def test_a_released_checkpoint_makes_its_datamodule(name):
    data = getattr(speech_datamodule, release.SETUPS[name][0]).from_checkpoint(checkpoint_of(name))
    assert_holds(RECORD["runs"][name]["validation"], [release.fields_of(batch) for batch in data.val_dataloader()])


def test_a_released_synthesis_checkpoint_encodes_text_as_its_batches_hold_it():
    data = speech_datamodule.TextToSpeechDataModule.from_checkpoint(checkpoint_of("synthesis"))
    batch = next(iter(data.val_dataloader()))
    assert data.encode(batch.texts[0]) == batch.tokens[0, : batch.token_lengths[0]].tolist()


@pytest.mark.parametrize("content", release.PACKS)
def test_a_released_pack_opens_and_a_new_one_equals_it(content):
    release.pack(content, "new")
    for folder in (SAMPLES / f"pack-{content}", "new"):
        assert_holds(RECORD["packs"][content], release.pack_contents(folder))


@pytest.mark.parametrize("name", RECORD["names"])
def test_a_released_name_keeps_its_arguments_and_members(name):
    value, recorded = getattr(speech_datamodule, name), RECORD["names"][name]
    today = release.arguments_of(value)
    assert name in speech_datamodule.__all__
    assert_holds(recorded["arguments"], today, name)
    assert [new for new, default in today.items() if default == "required" and new not in recorded["arguments"]] == []
    assert [member for member in recorded["members"] if not hasattr(value, member)] == []


def test_the_released_config_keys_keep_their_defaults(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["speech-datamodule"])
    assert_holds(RECORD["config"], release.config_keys())
