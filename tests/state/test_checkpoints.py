import json
import shutil
from pathlib import Path

import pytest
import soundfile
import torch

import speech_datamodule
from speech_datamodule import DataError, SpeechToTextDataModule, compose_datamodule
from tests.features.test_features import jitter
from tests.support.corpora import assert_same_batches, module, only_batch, open_state, varied, write_split
from tests.support.jobs import Recorder, fit, trainer
from tests.support.resuming import SaveAt
from tests.text.test_tokenizer_training import Bytes

SAMPLES = Path(__file__).parents[1] / "samples"
OPTIONS = {"normalize": "global", "batching": {"max_rows": 3}, "transforms": ["deltas"], "augment": "specaugment"}


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "dev", varied(2), language="en")
    write_split(tmp_path / "corpus", "train", varied(12), language="en")
    return tmp_path / "corpus"


def train_and_save(data, folder):
    model = fit(data, max_epochs=2, callbacks=[SaveAt(folder, ("on_train_batch_end", "on_train_epoch_end"))])
    return model.batches(), folder / "1-on_train_batch_end.ckpt"


def test_a_hydra_made_state_holds_only_plain_values(root, tmp_path):
    overrides = [
        "data.train=[train]",
        "data.tokenizer.vocab_size=25",
        "data/augment=[specaugment]",
        "data/normalize=global",
    ]
    _, path = train_and_save(compose_datamodule(f"data.root={root}", *overrides), tmp_path)
    state = torch.load(path, weights_only=True)["SpeechToTextDataModule"]
    assert json.loads(json.dumps(state)) == state and state["speech_datamodule_format"] == 1


def test_from_checkpoint_needs_no_corpus_and_no_cache(root, tmp_path):
    data = module(root, **OPTIONS, predict="dev")
    _, path = train_and_save(data, tmp_path)
    expected = only_batch(data.predict_dataloader())
    (tmp_path / "new").mkdir()
    for file in root.glob("dev*"):
        shutil.move(file, tmp_path / "new")
    shutil.rmtree(root)
    shutil.rmtree(tmp_path / "cache")

    alone = SpeechToTextDataModule.from_checkpoint(path)
    assert (alone.feature_size, alone.vocab_size, alone.speakers) == (240, data.vocab_size, {"s0": 0, "s1": 1, "s2": 2})
    assert alone.tokenizer.decode(expected.targets[0]) == expected.texts[0]
    assert torch.equal(alone.inputs_from(*soundfile.read(tmp_path / "new/dev_1.wav")), expected.inputs[0])
    model = Recorder()
    trainer().predict(
        model, datamodule=SpeechToTextDataModule.from_checkpoint(path, root=tmp_path / "new"), ckpt_path=path
    )
    assert_same_batches(model.batches("predict"), [expected])


def test_evaluating_a_checkpoint_uses_its_assets_whatever_the_training_data(root, tmp_path):
    data = module(root, **OPTIONS, test="dev")
    _, path = train_and_save(data, tmp_path)
    write_split(root, "other", [0.5], texts=["xyz"])
    for train in (None, "other"):
        model = Recorder()
        trainer().test(
            model, datamodule=module(root, **OPTIONS, train=train, test="dev"), ckpt_path=path, verbose=False
        )
        assert_same_batches(model.batches("test"), data.test_dataloader())


def test_a_moved_corpus_resumes_with_the_checkpoints_tokenizer(root, tmp_path, caplog):
    whole, path = train_and_save(module(root, **OPTIONS), tmp_path)
    moved = root.rename(tmp_path / "moved")
    text = (moved / "train.tsv").read_text().replace("\ttrain_", f"\t{moved}/train_")
    (moved / "renamed.tsv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    data = module(moved, **OPTIONS, train="renamed", cache_dir=tmp_path / "empty", tokenizer={"vocab_size": 25})
    assert_same_batches(fit(data, path, max_epochs=2).batches(), whole[1:])
    assert "the checkpoint's tokenizer" in caplog.text


def test_a_loader_made_before_the_state_was_loaded_uses_its_tokenizer(root):
    first, second = module(root), module(root, tokenizer={"vocab_size": 25}, loader={"num_workers": 1})
    first.setup("fit")
    loader = second.train_dataloader()
    list(loader)
    second.load_state_dict(first.state_dict())
    assert_same_batches(loader, first.train_dataloader())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batching": {"max_rows": 2}}, "data.batching.max_rows was 3 and is 2"),
        ({"seed": 1}, "data.seed was 0 and is 1"),
        ({"mixing": {"alpha": 0.5}}, "data.mixing.alpha was 1.0 and is 0.5"),
        ({"augment": None}, r"data.augment was \[SpecAugment\] and is \[\]"),
        ({"train": "dev"}, "had 12 rows and has 2"),
        ({"train": "train,dev"}, "data.train was"),
        ({"train": "edited"}, "edited differs in its text"),
    ],
)
@pytest.mark.parametrize("saved_at", ["1-on_train_batch_end", "4-on_train_batch_end", "4-on_train_epoch_end"])
def test_a_change_is_named_or_starts_a_new_epoch(root, tmp_path, change, message, saved_at):
    train_and_save(module(root, **OPTIONS), tmp_path)
    (root / "edited.tsv").write_text((root / "train.tsv").read_text().replace("red", "rid", 1))
    with pytest.raises(DataError, match=f"{message}.*on_change=new_epoch"):
        fit(module(root, **OPTIONS | change), tmp_path / f"{saved_at}.ckpt", max_epochs=2)

    data = module(root, **OPTIONS | change, val="dev", on_change="new_epoch")
    model = fit(data, tmp_path / f"{saved_at}.ckpt", max_epochs=2)
    epochs = (1, 2) if saved_at.startswith("1") else (1,)
    assert [sorted(b.rows.tolist()) for b in model.batches()] == [
        sorted(r.tolist()) for e in epochs for r in data.plan(e)
    ]
    is_validation_owed = saved_at == "4-on_train_batch_end"
    assert model.validations == len(epochs) + is_validation_owed


def test_a_users_objects_are_asked_for_again_and_checked(root, tmp_path):
    _, path = train_and_save(module(root, tokenizer=Bytes(), augment=jitter, batching={"max_rows": 3}), tmp_path)
    with pytest.raises(DataError, match=r"jitter.*augment="):
        SpeechToTextDataModule.from_checkpoint(path, tokenizer=Bytes())
    assert SpeechToTextDataModule.from_checkpoint(path, tokenizer=Bytes(), augment=None).vocab_size == 260
    with pytest.raises(DataError, match="only with the tokenizer that its checkpoint holds"):
        SpeechToTextDataModule.from_checkpoint(path, tokenizer=Bytes(shift=1), augment=None).tokenizer.encode("a")


def test_what_is_not_our_checkpoint_is_refused_by_name(root, tmp_path):
    state = open_state(module(root))
    cases = {
        "Upgrade": state | {"speech_datamodule_format": 4},
        "holds no DataModule state": {"state_dict": {}},
        "cannot hold": state | {"settings": {"features": {"_target_": "builtins.print"}}},
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "a.ckpt")
        with pytest.raises(DataError, match=message):
            SpeechToTextDataModule.from_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("state-*.json")), ids=lambda path: path.stem)
def test_a_stored_state_still_resumes_with_the_same_batches(tmp_path, path):
    """Each sample was saved in the middle of an epoch of the demo corpus, beside the batches that came next."""
    sample = json.loads(path.read_text(encoding="utf-8"))
    data = compose_datamodule(*sample["overrides"], "data.loader.num_workers=0")
    data.load_state_dict(sample["state"])
    batches = [batch for _, batch in zip(sample["next"], data.train_dataloader(), strict=False)]
    assert [{name: _listed(getattr(b, name)) for name in sample["next"][0]} for b in batches] == sample["next"]
    torch.save(sample["state"], tmp_path / "a.ckpt")
    restored = getattr(speech_datamodule, sample["state"]["kind"]).from_checkpoint(tmp_path / "a.ckpt")
    assert open_state(restored)["assets"] == sample["state"]["assets"]


def test_a_stored_history_still_replays_the_same_rows(tmp_path):
    sample = json.loads((SAMPLES / "state-2-continued.json").read_text(encoding="utf-8"))
    torch.save(sample["state"], tmp_path / "a.ckpt")
    root = compose_datamodule("data=demo").root
    steps = [speech_datamodule.replay(tmp_path / "a.ckpt", step=step, root=root) for step in range(4)]
    assert [batch.ids for (batches,) in steps for batch in batches] == sample["trained"]


def _listed(value):
    return value.tolist() if torch.is_tensor(value) else value
