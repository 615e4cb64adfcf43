"""Caps and orders that count the targets."""

import numpy as np
import pytest
import soundfile

from speech_datamodule import AudioDataModule, DataError, Fbank, KaldiChunkDataModule, TextDataModule
from tests.support.corpora import WORDS, module, noise, varied, write_split
from tests.support.pairs import write_jsonl
from tests.support.plans import LENGTH_SHAPES
from tests.text.test_tokenizer_training import Bytes


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each row has a token for each letter, and one for the start of its word."""
    root, rng = tmp_path_factory.mktemp("tokens") / "corpus", np.random.default_rng(0)
    frames = np.rint(100 * LENGTH_SHAPES["long-tailed"](rng, 12_000)).astype(int)
    tokens = 1 + np.ceil(frames / 100 * rng.lognormal(1.2, 0.4, len(frames))).astype(int)
    for name, rows in (("a", slice(10_000)), ("b", slice(10_000, None))):
        write_split(root, name, frames[rows] / 100, has_audio=False, texts=["a" * (n - 1) for n in tokens[rows]])

    def make(batching, **options):
        return module(root, train=["a", "b"], n_frames_unit="frames", targets="ctc", batching=batching, **options)

    def costs(plan):
        rows, longest, most = np.array([(len(one), frames[one].max(), tokens[one].max()) for one in plan]).T
        return {"length": rows * longest, "tokens": rows * most, "joint": rows * longest * most}

    return make, costs, frames, tokens


@pytest.mark.parametrize("mixing", [{}, {"alpha": 0.3}, {"epoch_hours": 1}, {"schedule": [{"epoch": 1, "alpha": 0}]}])
@pytest.mark.parametrize("order", ["bucketed", "sorted", "random"])
def test_no_batch_of_any_epoch_exceeds_a_cap(corpus, mixing, order):
    make, costs, frames, tokens = corpus
    data = make({"max_seconds": 200, "max_tokens": 700, "max_joint_size": 600_000, "order": order}, mixing=mixing)
    plans = [list(data.plan(epoch, 2)) for epoch in (0, 1, 2, 7)]
    found = costs([rows for plan in plans for rows in plan])
    assert found["length"].max() <= 20_000 and found["tokens"].max() <= 700 and found["joint"].max() <= 600_000
    assert len(set(map(len, plans))) == 1
    if not mixing:
        assert sorted(np.concatenate(plans[1])) == np.flatnonzero(frames * tokens <= 600_000).tolist()


@pytest.mark.parametrize(
    ("cap", "measure", "most"), [("max_tokens", "tokens", 900), ("max_joint_size", "joint", 10**6)]
)
def test_batches_come_near_a_cap(corpus, cap, measure, most):
    make, costs, *_ = corpus
    assert costs(make({"max_seconds": None, cap: most}).plan())[measure].mean() > 0.8 * most


def test_a_cap_that_never_binds_changes_nothing(corpus):
    make, *_ = corpus
    assert list(map(list, make({"max_tokens": 10**8, "max_joint_size": 10**12}).plan())) == list(
        map(list, make({}).plan())
    )


@pytest.mark.parametrize("measure", ["tokens", "joint"])
@pytest.mark.parametrize("balance_ranks", [False, True])
def test_the_first_step_has_the_costliest_batch_by_the_measure_asked_for(corpus, measure, balance_ranks):
    make, costs, *_ = corpus
    found = costs(make({"costliest_first": measure, "balance_ranks": balance_ranks}).plan(3, 4))[measure]
    by_length = costs(make({"costliest_first": True, "balance_ranks": balance_ranks}).plan(3, 4))[measure]
    assert found[:4].max() == found.max() > by_length[:4].max()


def test_the_first_steps_have_the_costliest_batch_for_each_cap(corpus):
    make, costs, *_ = corpus
    found = costs(make({"max_tokens": 900, "max_joint_size": 10**6, "costliest_first": True}).plan(1))
    assert all(one[:3].max() == one.max() for one in found.values())


def test_real_batches_keep_to_the_caps_in_evaluation_too(tmp_path, caplog):
    write_split(
        root := tmp_path / "corpus", "train", varied(40), texts=["a" * (1 + n % 11) for n in range(39)] + ["a" * 50]
    )
    data = module(root, val="train", batching={"max_tokens": 40, "max_joint_size": 1500})
    training, evaluation = list(data.train_dataloader()), list(data.val_dataloader())
    assert (sum(map(len, training)), sum(map(len, evaluation))) == (39, 40)
    for batch in training + evaluation:
        assert batch.ids == ["train39"] or batch.targets.numel() <= min(40, 1500 / batch.inputs.shape[1])
    assert "1 with more tokens than data.batching.max_tokens=40" in caplog.text


@pytest.mark.parametrize("cls", [AudioDataModule, KaldiChunkDataModule, TextDataModule])
@pytest.mark.parametrize("batching", [{"max_joint_size": 9}, {"costliest_first": "joint"}])
def test_rows_without_both_frames_and_tokens_refuse_them(cls, batching):
    with pytest.raises(DataError, match=next(iter(batching))):
        cls(batching=batching)


def test_caps_and_filters_hold_for_every_sampled_split(tmp_path):
    choices = np.random.default_rng(0)
    texts = [" ".join(choices.choice(WORDS, 1 + n % 4)) for n in range(60)]
    write_split(root := tmp_path / "corpus", "train", varied(60), texts=texts)
    limits = {
        "batching": {"max_tokens": 40, "max_joint_size": 1500},
        "filter": {"max_tokens": 18, "ctc_subsampling": 3},
    }
    data = module(root, tokenizer={"vocab_size": 30, "sampling": 0.01}, targets="ctc", **limits)
    splits = set()
    for batch in (batch for _ in range(5) for batch in data.train_dataloader()):
        assert batch.targets.numel() <= min(40, 1500 / batch.inputs.shape[1]) and batch.targets.shape[1] <= 18
        for name, padded, length, frames in zip(
            batch.ids, batch.targets, batch.target_lengths, batch.input_lengths, strict=True
        ):
            ids = padded[:length]
            assert length + (ids[1:] == ids[:-1]).sum() <= frames // 3
            splits.add((name, int(length)))
    assert len(splits) > len({name for name, _ in splits}) > 10


@pytest.mark.parametrize(
    "options", [{"features": Fbank(snip_edges=False)}, {"features": "nemo"}, {"n_frames_per_step": 4}]
)
def test_a_last_partial_frame_counts_against_the_joint_cap(tmp_path, options):
    (root := tmp_path / "corpus").mkdir()
    soundfile.write(root / "a.wav", noise(4950), 16000)
    write_jsonl(root / "train.jsonl", [{"id": f"r{n}", "audio": "a.wav", "text": "a"} for n in range(80)])
    for cap in (1240, 310):
        for batch in module(
            root, val="train", batching={"max_joint_size": cap}, targets="ctc", **options
        ).val_dataloader():
            assert batch.targets.numel() * batch.inputs.shape[1] <= cap


class Dropping(Bytes):
    """Gives one text more tokens each time, as a tokenizer with dropout may."""

    calls = 0

    def encode(self, text, language=None):
        Dropping.calls += text == "dropped"
        return [1] * Dropping.calls if text == "dropped" else super().encode(text, language)


def test_a_tokenizer_with_its_own_randomness_cannot_break_a_cap(tmp_path):
    write_split(root := tmp_path / "corpus", "train", varied(3), texts=["dropped"] * 3)
    with pytest.raises(DataError, match=r"'train\d' has more tokens than when it was counted"):
        list(module(root, tokenizer=Dropping(), batching={"max_tokens": 10**5}).train_dataloader())
