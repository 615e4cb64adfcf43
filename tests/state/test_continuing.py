"""data.on_change=continue. tests/lightning/test_setups.py draws random changes in real processes."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from speech_datamodule import DataError, KaldiChunkDataModule, Source, TextDataModule
from speech_datamodule.state.served import pack_counts, unpack_counts
from tests.support.corpora import assert_same_batches, module, open_state, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, ids_of, trainer
from tests.support.pairs import audio_module, write_jsonl, write_pairs
from tests.support.resuming import EVERY_HOOK, SaveAt

TRAIN, MORE = [f"train{n}" for n in range(30)], [f"more{n}" for n in range(12)]


@pytest.fixture
def root(tmp_path):
    for name, count in (("train", 30), ("more", 12), ("dev", 4)):
        write_split(tmp_path / "corpus", name, varied(count))
    return tmp_path / "corpus"


def data(root, **options):
    return module(root, **{"batching": {"max_rows": 3}, "on_change": "continue", **options})


def take(datamodule, state=None, count=None):
    """The batches of a plain loop, and the state after them."""
    if state:
        datamodule.load_state_dict(json.loads(json.dumps(state)))
    batches = list(itertools.islice(datamodule.train_dataloader(), count))
    return batches, open_state(datamodule)


def test_the_error_for_a_change_offers_to_continue(root):
    _, state = take(data(root), count=2)
    with pytest.raises(DataError, match=r"max_rows was 3 and is 2.*data.on_change=continue.*new_epoch"):
        take(data(root, batching={"max_rows": 2}, on_change="raise"), state)


def test_an_epoch_is_finished_and_validated_from_a_checkpoint_at_any_hook(root, tmp_path):
    saver = SaveAt(tmp_path, EVERY_HOOK, most=10)
    first = fit(data(root, val="dev"), max_epochs=1, callbacks=[saver])
    for path, done in saver.saved.items():
        if done not in (0, 4, 9, 10):
            continue
        resumed = fit(data(root, train=["more", "train"], val="dev", batching={"max_rows": 2}), path, max_epochs=2)
        rest, later = (ids_of(resumed.batches(of=epoch)) for epoch in (0, 1))
        assert sorted(ids_of(first.batches()[:done]) + rest) == sorted(TRAIN + MORE * (done < 10)), path
        assert sorted(later) == sorted(TRAIN + MORE) and len(resumed.batches(of=1)) == 21
        assert resumed.validations == 1 + (done < 10 or "batch_end" in path.name), path


def test_a_resume_after_a_change_is_exact(root, tmp_path):
    fit(data(root), max_steps=4, callbacks=[first := SaveAt(tmp_path / "first")])
    options, saver = (
        {"batching": {"max_seconds": 1.5}, "augment": ["speed", "specaugment"]},
        SaveAt(tmp_path / "second"),
    )
    unbroken = fit(data(root, **options), list(first.saved)[-1], max_epochs=2, callbacks=[saver]).batches()
    for path, done in list(saver.saved.items())[::3]:
        resumed = fit(data(root, **options, on_change="raise"), path, max_epochs=2)
        assert_same_batches(resumed.batches(), unbroken[done:])


def test_the_log_says_what_changed_and_what_is_left(root, caplog):
    _, state = take(data(root), count=4)
    take(data(root, batching={"max_rows": 2}), state)
    assert "Epoch 0 goes on under the new settings: data.batching.max_rows was 3 and is 2" in caplog.text
    assert "served 12 draws of these sources, and 18 are left, in 9 batches" in caplog.text


def test_a_source_that_is_removed_and_comes_back_repeats_nothing(root):
    first, state = take(data(root, train=["train", "more"]), count=6)
    (root / "more.tsv").rename(root / "back.tsv")
    second, state = take(data(root), state, count=2)
    third, _ = take(data(root, train=["back", "train"]), state)
    assert set(ids_of(first)) & set(MORE) and sorted(ids_of(first + second + third)) == sorted(TRAIN + MORE)


def test_selections_can_be_narrowed_split_and_joined(root):
    parts = [Source("train", name=f"s{n}", where=f"speaker == 's{n}'") for n in range(3)]
    first, state = take(data(root, train=Source("train", part=(0, 0.7))), count=3)
    second, state = take(data(root, train=parts[:2]), state, count=2)
    assert len(state["served"]["entries"]) <= 2
    third, _ = take(data(root), state)
    assert sorted(ids_of(first + second + third)) == sorted(TRAIN)


def test_two_sources_of_the_same_rows_are_counted_apart(root):
    sources = [Source("train", name=task, constants={"task": task}) for task in ("hear", "translate")]
    first, state = take(data(root, train=sources, extras=["task"]), count=9)
    second, _ = take(data(root, train=sources[::-1], extras=["task"], batching={"max_rows": 4}), state)
    served = [pair for batch in first + second for pair in zip(batch.extras["task"], batch.ids, strict=True)]
    assert sorted(served) == sorted(itertools.product(("hear", "translate"), TRAIN))


def test_a_corrected_transcript_goes_on_and_an_edited_list_of_rows_is_refused(root):
    first, state = take(data(root), count=4)
    write_split(root, "train", varied(30), texts=["red"] * 30)
    assert sorted(ids_of(first + take(data(root), state)[0])) == sorted(TRAIN)
    rows = write_split(root, "train", varied(30))
    for name, problem in (("train", "has other rows"), ("cleaned", "looks like an edited copy of")):
        write_tsv(root / f"{name}.tsv", rows[1:])
        with pytest.raises(DataError, match=rf"{name}.tsv {problem}.*data.filter.exclude.*new_epoch"):
            take(data(root, train=name), state)


def test_copies_of_a_row_keep_different_augmentation_across_a_change(root):
    write_split(root, "one", [1.0])
    options = {"train": "one", "augment": "noise", "mixing": {"epoch_hours": 12 / 3600}}
    first, state = take(data(root, **options), count=2)
    second, _ = take(data(root, **options, batching={"max_rows": 2}), state)
    copies = [row.numpy().tobytes() for batch in first + second for row in batch.inputs]
    assert len(copies) == len(set(copies)) == 12


def test_a_finished_epoch_is_not_opened_again(root):
    _, state = take(data(root))
    changed = data(root, train=["train", "more"])
    assert sorted(ids_of(take(changed, state)[0])) == sorted(TRAIN + MORE) and changed.epoch == 1


def test_an_epoch_with_nothing_left_is_still_validated(root, tmp_path):
    first = fit(data(root, val="dev"), max_steps=9, callbacks=[saver := SaveAt(tmp_path)])
    (root / "rest.txt").write_text("\n".join(set(TRAIN) - set(ids_of(first.batches()))))
    resumed = fit(data(root, val="dev", filter={"exclude": "rest.txt"}), list(saver.saved)[-1], max_epochs=2)
    assert (resumed.batches(of=0), len(ids_of(resumed.batches(of=1))), resumed.validations) == ([], 27, 2)


@pytest.mark.parametrize("max_rows", [1, 4])
def test_an_epoch_of_a_fixed_number_of_steps_keeps_them(root, tmp_path, max_rows):
    fit(data(root), max_steps=3, limit_train_batches=6, callbacks=[first := SaveAt(tmp_path / "first")])
    options, second = {"max_epochs": 2, "limit_train_batches": 6}, SaveAt(tmp_path / "second")
    resumed = fit(data(root, batching={"max_rows": max_rows}), list(first.saved)[-1], callbacks=[second], **options)
    assert [len(resumed.batches(of=epoch)) for epoch in (0, 1)] == [3, 6]
    again = fit(data(root, batching={"max_rows": max_rows}), next(iter(second.saved)), **options)
    assert_same_batches(again.batches(), resumed.batches()[1:])


def test_a_new_length_of_epoch_is_not_taken_for_an_earlier_releases_plan(root, caplog):
    _, state = take(data(root), count=1)
    take(data(root, mixing={"epoch_hours": 2 / 3600, "by": "speaker", "weights": {"s0": 2}}), state)
    assert "earlier release" not in caplog.text and "first release" not in caplog.text
    assert "data.mixing.weights was {} and is {s0: 2.0}" in caplog.text


def test_combined_loaders_cannot_continue_in_the_middle_of_an_epoch(root, tmp_path):
    class Model(Recorder):
        def training_step(self, batch, index):
            return super().training_step(batch[0], index)

    runner = trainer(max_steps=4)
    runner.fit(Model(), [data(root).train_dataloader(), range(40)])
    runner.save_checkpoint(tmp_path / "a.ckpt")
    loaders = [data(root, batching={"max_rows": 2}).train_dataloader(), range(40)]
    with pytest.raises(DataError, match=r"several combined loaders. Undo that, or set data.on_change=new_epoch"):
        trainer(max_steps=8).fit(Model(), loaders, ckpt_path=tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("chunks", "each"), [({"by": "utterance"}, 1), ({"repeat": 20}, 20), ({"repeat": 8, "speakers_per_batch": 3}, 16)]
)
def test_chunks_give_each_item_the_turns_that_it_has_left(root, chunks, each):
    def chunked(max_rows, seed):
        options = {"chunks": {"min_frames": 5, "max_frames": 9, "same_length": True, **chunks}, "seed": seed}
        options |= {"batching": {"max_rows": max_rows}, "loader": {"num_workers": 0}, "on_change": "continue"}
        return KaldiChunkDataModule(root=root, train="train", cache_dir=root / "cache", **options)

    first, state = take(chunked(6, seed=0), count=2)
    second, _ = take(chunked(7, seed=1), state)
    items = Counter(item for batch in first + second for item in (batch.ids if each == 1 else batch.speakers))
    assert set(items.values()) == {each} and len(items) == (30 if each == 1 else 3)
    assert all(len(set(batch.input_lengths.tolist())) == 1 for batch in second)
    assert "speakers_per_batch" not in chunks or all(set(Counter(one.speakers).values()) == {2} for one in second)


def test_text_goes_on_unless_the_tokenizer_cannot_spell_it(tmp_path):
    def text(train, max_tokens, **given):
        options = {"tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}, "on_change": "continue"}
        options |= {"batching": {"max_tokens": max_tokens}, "cache_dir": tmp_path / "cache"}
        return TextDataModule(root=tmp_path, train=train, pairs="en", **options, **given)

    (tmp_path / "a.en").write_text("".join(f"{'ab ' * (1 + n % 4)}\n" for n in range(20)))
    (tmp_path / "b.en").write_text("да\n" * 5, encoding="utf-8")
    first, state = take(text("a", 30), count=2)
    with pytest.raises(DataError, match=r"cannot spell the text of .*b\.en: 5 of 5 rows"):
        take(text(["b", "a"], 20), state)
    second, _ = take(text(["b", "a"], 20, filter={"unknown_tokens": "keep"}), state)
    assert len(ids_of(first + second)) == len(set(ids_of(first + second))) == 25


def test_a_state_without_counts_goes_on_if_its_files_are_there(root):
    """As the first release wrote it."""
    first, state = take(data(root, train=["train", "more"]), count=4)
    state = {name: value for name, value in state.items() if name not in ("served", "history", "excluded")}
    second, _ = take(data(root), state)
    assert sorted(name for name in ids_of(first + second) if name in TRAIN) == sorted(TRAIN)
    (root / "more.tsv").unlink()
    with pytest.raises(DataError, match=r"earlier release.*more.*new_epoch"):
        take(data(root), state)


def test_an_option_that_a_checkpoint_did_not_have_counts_as_its_default(root):
    _, state = take(data(root, train=["train", "more"]), count=4)
    del state["fingerprint"]["settings"]["mixing"]["schedule"]
    assert len(take(data(root, train=["train", "more"], on_change="raise"), state)[0]) == 10
    with pytest.raises(DataError, match=r"data.mixing.schedule was \[\]"):
        take(data(root, train=["train", "more"], on_change="raise", mixing={"schedule": [{"epoch": 3}]}), state)


def test_only_a_state_within_a_changed_epoch_needs_format_2(root):
    _, before = take(data(root), count=4)
    _, within = take(changed := data(root, batching={"max_rows": 2}), before, count=1)
    _, after = take(changed, count=1)
    assert [state["speech_datamodule_format"] for state in (before, within, after)] == [1, 2, 1]


@pytest.mark.parametrize("largest", [0, 1, 127, 128, 40_000, 2**31])
def test_counts_come_back_from_their_packed_form(largest):
    counts = np.append(np.random.default_rng(0).integers(-min(largest, 2), largest + 1, 1001), [largest, -largest])
    np.testing.assert_array_equal(unpack_counts(pack_counts(counts), len(counts)), counts)


class Sized(Recorder):
    def __init__(self, vocab_size):
        super().__init__()
        self.output = torch.nn.Linear(1, vocab_size)


def test_a_new_corpus_keeps_the_models_sizes_and_its_unknown_text_is_named(root, tmp_path, caplog):
    def launch(train, steps, **options):
        saver = ModelCheckpoint(tmp_path / "run", save_last=True, every_n_train_steps=2, enable_version_counter=False)
        runner, datamodule = (
            trainer(max_steps=steps, enable_checkpointing=True, callbacks=[saver]),
            data(root, train=train, **options),
        )
        path = datamodule.use_checkpoint("last", runner)
        runner.fit(Sized(datamodule.vocab_size), datamodule=datamodule, ckpt_path="last")
        return path, datamodule.vocab_size

    write_split(root, "russian", varied(9), texts=["привет мир"] * 9)
    path, size = launch("train", 4)
    assert path is None and data(root, train=["train", "russian", "more"]).vocab_size > size
    with pytest.raises(DataError, match=r"cannot spell the text of .*russian\.tsv: 9 of 9 rows.*'привет'"):
        launch(["train", "russian", "more"], 8)
    resumed = launch(["train", "russian", "more"], 8, filter={"unknown_tokens": "keep"})
    assert resumed == (str(tmp_path / "run/last.ckpt"), size) and "in place of" not in caplog.text
    with pytest.raises(DataError, match="Only a Trainer knows"):
        data(root).use_checkpoint("last")


@pytest.mark.parametrize("seed", range(3))
def test_the_rest_of_an_epoch_never_has_more_batches_than_a_whole_one(tmp_path, seed):
    """With these lengths, six of the rows fall into more buckets than all seven do. Lightning's epoch cannot grow."""
    write_split(root := tmp_path / "corpus", "train", varied(7))
    first, state = take(data(root, batching={"max_rows": 1}, seed=seed), count=1)
    second, _ = take(changed := data(root, batching={"max_seconds": 1}), state)
    assert sorted(ids_of(first + second)) == TRAIN[:7] and len(second) <= len(changed.plan())
    assert all(len(batch) * batch.inputs.shape[1] <= 100 for batch in second)


def test_chunks_go_on_to_the_next_epoch_if_the_new_settings_leave_nothing(root):
    def chunked(repeat):
        chunks = {"by": "utterance", "min_frames": 5, "max_frames": 9, "repeat": repeat}
        options = {"batching": {"max_rows": 10}, "loader": {"num_workers": 0}, "on_change": "continue"}
        return KaldiChunkDataModule(root=root, train="train", chunks=chunks, **options)

    first, state = take(chunked(repeat=2), count=4)
    second, _ = take(changed := chunked(repeat=1), state)
    assert set(ids_of(first)) == set(TRAIN) and sorted(ids_of(second)) == sorted(TRAIN) and changed.epoch == 1


def test_a_corrected_copy_is_refused_until_it_has_the_originals_name(root):
    first, state = take(data(root), count=4)
    rows = write_split(root, "train", varied(30))
    write_tsv(root / "fixed.tsv", [row | {"tgt_text": "red"} for row in rows])
    with pytest.raises(DataError, match=r"fixed.tsv has the same ids and lengths.*name='train'"):
        take(data(root, train="fixed"), state)
    rest, _ = take(data(root, train=Source("fixed", name="train")), state)
    assert sorted(ids_of(first + rest)) == sorted(TRAIN) and rest[0].texts[0] == "red"


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [row | {"tgt_text": "red"} for row in rows[:0:-1]],
        lambda rows: [row | {"n_frames": row["n_frames"] + 1, "audio": f"./{row['audio']}"} for row in rows],
        lambda rows: [row | {"id": f"new-{row['id']}", "tgt_text": "red"} for row in rows],
    ],
)
def test_a_copy_is_recognised_whichever_of_its_cells_were_edited(root, edit):
    _, state = take(data(root), count=4)
    write_tsv(root / "fixed.tsv", edit(write_split(root, "train", varied(30))))
    with pytest.raises(DataError, match=r"fixed.tsv looks like an edited copy of"):
        take(data(root, train="fixed"), state)


@pytest.mark.parametrize(("train", "is_told"), [(["more"], True), (["train", "more"], False)])
def test_a_source_that_takes_anothers_place_is_announced(root, caplog, train, is_told):
    _, state = take(data(root), count=4)
    assert set(ids_of(take(data(root, train=train), state)[0])) >= set(MORE)
    assert ("'more' did not match any source" in caplog.text) == is_told


@pytest.mark.parametrize(("column", "label"), [("label", "auto"), ("speaker", "speaker"), ("speaker", "auto")])
def test_training_refuses_a_new_class_unless_it_is_only_a_speaker_by_default(tmp_path, column, label):
    rows = write_pairs(root := tmp_path / "corpus", "train", [3200] * 5)
    for name, some in (("train", rows[:4]), ("more", rows[4:5])):
        write_jsonl(root / f"{name}.jsonl", [row | {column: name} for row in some])
    next(iter((first := audio_module(root, label=label)).train_dataloader()))
    later = audio_module(root, label=label, train=["train", "more"], on_change="new_epoch")
    later.load_state_dict(first.state_dict())
    if (column, label) == ("speaker", "auto"):
        assert sorted(torch.cat([batch.labels for batch in later.train_dataloader()])) == [-100, 0, 0, 0, 0]
    else:
        with pytest.raises(DataError, match="checkpoint has no class for: 'more'"):
            list(later.train_dataloader())


def test_a_language_that_has_no_tag_cannot_join_a_run(root):
    write_split(root, "train", varied(6), language="en")
    write_split(root, "more", varied(2), language="de")
    _, state = take(data(root), count=1)
    with pytest.raises(DataError, match=r"no tag for 'de' in .*more.tsv"):
        take(data(root, train=["train", "more"]), state)
