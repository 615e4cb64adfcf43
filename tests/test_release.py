"""Today's code against what each released commit gave. tests/support/release.py made the records."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import speech_datamodule
from speech_datamodule.state.fingerprint import identity
from tests.support import release
from tests.support.corpora import open_state

FIRST, LATEST = RELEASES = "ccc7275", "36481c7"
SAMPLES = {commit: Path(__file__).parent / f"samples/release-{commit}" for commit in RELEASES}
RECORDS = {commit: json.loads((folder / "record.json").read_text()) for commit, folder in SAMPLES.items()}
RUNS = [(commit, name) for commit, record in RECORDS.items() for name in record["runs"]]
# The first release gave this set-up epochs of the wrong length.
CORRECTED = {(FIRST, "short epochs")}
# Both releases trained this set-up's tokenizer on its excluded rows too.
OF_TOKENS = {"recognition": ("targets", "target_lengths", "prev_output_tokens")}
# These mean what the released defaults meant.
NEW_DEFAULTS = {"Batching": {"max_seconds": "'auto'"}}
# The record has every member whose name was in any page. These were only in architecture.md, as free to change.
NEVER_PUBLIC = {
    "Task": "check_split check_transcript costliest_settings files_beside_pack plan_evaluation plan_training "
    "preview_batch reads_only_mono_audio sampled_coverage summary_sections tokenizer_coverage unsaved_settings",
    "Row": "source",
    "Split": "plan_evaluation plan_training",
}
# What 36481c7's checkpoints call each set-up, when corpora take turns and one is waiting for its next epoch.
IDENTITIES = {
    "recognition": "95d839847a3d9585ff31ecd9",
    "waveform": "928e496769720e1dd97c78da",
    "chunks": "0459a396c9b8ab0bf1ebbfe6",
    "synthesis": "ab32fd5b15d7ef153089006d",
    "translation": "739c712aa36c86e0d2c6a058",
    "short epochs": "2fec70482a8200b98480a55c",
    "crops": "ee4ded5a3c366a986ab6c532",
    "prompts": "f27e99a48123d732ce7f0e1d",
}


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


def checkpoint_of(commit, name):
    return SAMPLES[commit] / f"{name.replace(' ', '-')}.ckpt"


def without(names, run):
    batches = {
        part: [{key: one[key] for key in one if key not in names} for one in run[part]]
        for part in ("training", "validation")
    }
    return run | batches


@pytest.mark.parametrize("name", release.SETUPS)
def test_a_fresh_run_gives_the_released_batches(name):
    today = release.fresh_run(name)
    for commit in (commit for commit in RELEASES if (commit, name) in set(RUNS) - CORRECTED):
        assert_holds(without(OF_TOKENS.get(name, ()), RECORDS[commit]["runs"][name]), today)


@pytest.mark.parametrize(("commit", "name"), [run for run in RUNS if run not in CORRECTED])
def test_a_released_checkpoint_finishes_with_the_released_batches(commit, name):
    rest, checkpoint = RECORDS[commit]["runs"][name]["training"][release.SAVED_AFTER :], checkpoint_of(commit, name)
    assert_holds(rest, release.trained(release.make(name), resume_from=checkpoint, save_to="again.ckpt"))
    assert_holds(rest[release.SAVED_AFTER :], release.trained(release.make(name), resume_from="again.ckpt"))


@pytest.mark.parametrize("on_change", ["raise", "continue"])
def test_a_checkpoint_of_the_removed_plan_goes_on_from_the_next_epoch_of_the_corrected_one(on_change, caplog):
    data = release.make("short epochs", on_change=on_change)
    seen = release.trained(data, resume_from=checkpoint_of(FIRST, "short epochs"), save_to="again.ckpt")
    recorded = without(["epoch"], RECORDS[LATEST]["runs"]["short epochs"])["training"]
    # As with on_change=new_epoch, the Trainer's first epoch begins again, with the data's second.
    assert len(seen) == len(recorded) == 8
    assert_holds(recorded[4:], seen[:4])
    assert_holds(seen[release.SAVED_AFTER :], release.trained(release.make("short epochs"), resume_from="again.ckpt"))
    assert caplog.text.count("Starting a new epoch, because the checkpoint has the first release's plan") == 1


def test_a_step_of_the_removed_plan_is_not_replayed_with_other_rows():
    content = torch.load(checkpoint_of(LATEST, "short epochs"))
    content["SpeechToTextDataModule"]["fingerprint"]["plan"]["version"] = 1
    torch.save(content, "first.ckpt")
    with pytest.raises(speech_datamodule.DataError, match=r"cannot be made again.*Use release 36481c7"):
        speech_datamodule.replay("first.ckpt", step=0)


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_corpus_that_awaits_its_turn_is_known_as_in_the_release(name):
    data = release.make(name)
    data.setup("fit")
    assert identity(open_state(data)["fingerprint"]) == IDENTITIES[name]


def test_a_released_checkpoint_of_a_changed_epoch_finishes_it():
    data, checkpoint = release.make("waveform", **release.CONTINUED), checkpoint_of(LATEST, "continued")
    assert torch.load(checkpoint)["SpeechToTextDataModule"]["speech_datamodule_format"] == 2
    assert_holds(RECORDS[LATEST]["continued"][release.SAVED_AFTER :], release.trained(data, resume_from=checkpoint))


@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_a_released_checkpoint_makes_its_datamodule(commit, name):
    data = getattr(speech_datamodule, release.SETUPS[name][0]).from_checkpoint(checkpoint_of(commit, name))
    assert_holds(RECORDS[commit]["runs"][name]["validation"], list(map(release.fields_of, data.val_dataloader())))


@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_synthesis_checkpoint_encodes_text_as_its_batches_hold_it(commit):
    data = speech_datamodule.TextToSpeechDataModule.from_checkpoint(checkpoint_of(commit, "synthesis"))
    batch = next(iter(data.val_dataloader()))
    assert data.encode(batch.texts[0]) == batch.tokens[0, : batch.token_lengths[0]].tolist()


@pytest.mark.parametrize("content", release.PACKS)
def test_a_released_pack_opens_and_a_new_one_equals_it(content):
    release.pack(content, "new")
    for commit in RELEASES:
        for folder in (SAMPLES[commit] / f"pack-{content}", "new"):
            assert_holds(RECORDS[commit]["packs"][content], release.pack_contents(folder))


def test_a_released_tokenizer_and_its_binarized_text_open_and_new_ones_equal_them(tmp_path):
    (new := tmp_path / "new").mkdir()
    release.store_text(new)
    for folder in (SAMPLES[LATEST] / "text", new):
        assert_holds(RECORDS[LATEST]["text"], release.text_contents(folder))


@pytest.mark.parametrize("name", RECORDS[LATEST]["names"])
def test_a_released_name_keeps_its_arguments_and_members(name):
    value, recorded = getattr(speech_datamodule, name), RECORDS[LATEST]["names"][name]
    assert name in speech_datamodule.__all__
    # Users are handed these, and never construct them.
    if name not in ("Row", "Split"):
        today = release.arguments_of(value)
        assert_holds(recorded["arguments"] | NEW_DEFAULTS.get(name, {}), today, name)
        assert [new for new in today if today[new] == "required" and new not in recorded["arguments"]] == []
    members = set(recorded["members"]) - set(NEVER_PUBLIC.get(name, "").split())
    assert [member for member in members if not hasattr(value, member)] == []


def test_the_released_config_keys_keep_their_defaults(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["speech-datamodule"])
    today = release.config_keys()
    # Null leaves augmentation to the folder as the released mapping did, and a list can replace it.
    fairseq = today["prepare data=fairseq"]["data"]
    assert fairseq["augment"] is None
    fairseq["augment"] = {"from_folder": True}
    assert_holds(RECORDS[LATEST]["config"], today)
