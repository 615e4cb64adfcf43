"""A resume names each change that would alter a batch, and lets all others pass."""

import argparse
import dataclasses
import enum
import functools
import json
import logging
import shutil
import zlib

import numpy as np
import omegaconf
import pytest
import torch

from speech_datamodule import DataError, Noise, TextDataModule, TextToSpeechDataModule
from tests.support.corpora import module, open_state, varied, write_split, write_tsv


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "noises", [0.3, 0.4])
    write_split(tmp_path / "corpus", "other_noises", [0.3, 0.5])
    return tmp_path / "corpus"


def write_rows(root, **columns):
    rows = write_split(root, "train", [0.2] * 8)
    write_tsv(
        root / "train.tsv", [row | {name: cells[n] for name, cells in columns.items()} for n, row in enumerate(rows)]
    )


def state_of(data):
    next(iter(data.train_dataloader()))
    return json.loads(json.dumps(open_state(data)))


def refusal(data, state):
    with pytest.raises(DataError, match="cannot resume exactly") as caught:
        data.load_state_dict(state)
    assert "plan." not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("before", "now"), [("train1", "train2"), ("train1", "train1\ntrain2"), (None, "train1")])
def test_other_excluded_rows_are_named(root, before, now):
    write_rows(root)
    (root / "exclude.txt").write_text(before or "")
    state = state_of(module(root, filter={"exclude": before and "exclude.txt"}))
    (root / "exclude.txt").write_text(now)
    assert "data.filter.exclude" in refusal(module(root, filter={"exclude": "exclude.txt"}), state)


def test_the_exclude_file_may_move_and_gain_ids_of_other_sets(root):
    write_rows(root)
    (root / "a.txt").write_text("train1\n")
    (root / "b.txt").write_text("dev7\ntrain1\n")
    (resumed := module(root, filter={"exclude": "b.txt"})).load_state_dict(
        state_of(module(root, filter={"exclude": "a.txt"}))
    )
    assert open_state(resumed)["place"]["legs"] == [[1, 1]]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(module, extras=["topic"]),
        functools.partial(module, mixing={"by": "topic", "alpha": 0.5}),
        lambda root: TextToSpeechDataModule(root=root, train="train", tokens="topic", loader={"num_workers": 0}),
    ],
    ids=["extras", "mixing", "tokens"],
)
def test_a_further_column_counts_when_it_is_read(root, make):
    write_rows(root, topic="aaaabbbb", unread="aaaabbbb")
    state = state_of(make(root))
    write_rows(root, topic="aaaabbbb", unread="abababab")
    make(root).load_state_dict(state)
    write_rows(root, topic="abababab", unread="aaaabbbb")
    assert "train differs in its topic column" in refusal(make(root), state)


def test_extras_may_be_added_on_a_resume(root):
    write_rows(root, topic="aaaabbbb")
    (resumed := module(root, extras=["topic"])).load_state_dict(state_of(module(root)))
    assert "topic" in next(iter(resumed.train_dataloader())).extras


def test_the_channel_and_the_unit_of_lengths_are_named(root):
    def nemo(channel):
        write_split(root, "train", [0.2])
        row = {"audio": "train_0.wav", "text": "a", "duration": 0.215, "channel": channel}
        (root / "a.jsonl").write_text(json.dumps(row))
        return module(root, train="a.jsonl", manifest={"columns": {"channel": "channel"}})

    state = state_of(nemo(0))
    assert "its channel column" in refusal(nemo(1), state)
    state = state_of(module(root))
    module(root, n_frames_unit="frames").load_state_dict(state)
    assert "data.n_frames_unit was 'auto' and is 'samples'" in refusal(module(root, n_frames_unit="samples"), state)


def test_durations_in_metadata_count_and_its_paths_do_not(tmp_path):
    def metadata(name, durations):
        np.save(tmp_path / f"{name}.npy", np.arange(24, dtype=np.float32).reshape(6, 4))
        record = {
            "utt_id": "a",
            "feats": f"{name}.npy",
            "feats_lengths": 6,
            "phones": ["a", "b"],
            "durations": durations,
        }
        (tmp_path / "metadata.jsonl").write_text(json.dumps(record))
        return TextToSpeechDataModule(train="metadata.jsonl", blank="none", loader={"num_workers": 0})

    state = state_of(metadata("here", [2, 4]))
    metadata("moved", [2, 4]).load_state_dict(state)
    assert "durations" in refusal(metadata("here", [3, 3]), state)


def test_other_noises_are_named_and_moved_ones_are_not(root):
    write_rows(root)
    state = state_of(module(root, augment=Noise(manifest="noises")))
    shutil.copy(root / "noises.tsv", root / "moved.tsv")
    module(root, augment=Noise(manifest="moved")).load_state_dict(state)
    for manifest in ("other_noises", None):
        assert "data.augment[0].manifest" in refusal(module(root, augment=Noise(manifest=manifest)), state)


def test_what_the_checkpoints_tokenizer_does_not_hold_is_named(root):
    def make(**options):
        return module(root, tokenizer={"vocab_size": 22, "normalizer": str.lower} | options)

    write_rows(root)
    state = state_of(make())
    make(normalizer=lambda text: text.lower()).load_state_dict(state)
    assert "data.tokenizer.sampling was None and is 0.1" in refusal(make(sampling=0.1), state)
    assert "data.tokenizer.normalizer" in refusal(make(normalizer=str.upper), state)


class Scale:
    def __init__(self, factor, folder="/data/a", api_key="hidden-key"):
        self._factor, self.folder, self.api_key, self.calls, self._cache = factor, folder, api_key, 0, {}

    def __call__(self, values):
        self.calls += 1
        self._cache[self.calls] = len(values)
        return values * self._factor


@dataclasses.dataclass(slots=True)
class SlottedScale:
    factor: float

    def __call__(self, values):
        return values * self.factor


class ArrayScale:
    def __init__(self, factor):
        self.factor = torch.full((80,), float(factor))

    def __call__(self, values):
        return values * self.factor


class Holding:
    def __init__(self, setting):
        self.setting = setting

    def __call__(self, values):
        return values


class Strength(enum.Enum):
    WEAK, STRONG = 0.2, 0.3


def scale(values, factor):
    return values * factor


@pytest.mark.parametrize(
    ("component", "key"),
    [
        (Scale, "factor was 0.2 and is 0.3"),
        (SlottedScale, "factor was 0.2 and is 0.3"),
        (ArrayScale, "factor was 'an array"),
        (lambda factor: functools.partial(scale, factor=factor), "factor was 0.2 and is 0.3"),
        (lambda factor: lambda values: values * factor, "factor was 0.2 and is 0.3"),
        (lambda given: lambda values, factor=given: values * factor, "factor was 0.2 and is 0.3"),
        (lambda factor: Scale(factor).__call__, "factor was 0.2 and is 0.3"),
        (lambda share: torch.nn.Sequential(torch.nn.Dropout(share)), "0.p was 0.2 and is 0.3"),
        (lambda factor: Scale(np.float32(factor)), "factor was 0.2000"),
        (lambda factor: Holding(Strength(factor)), "setting was 'WEAK' and is 'STRONG'"),
        (lambda factor: Holding(argparse.Namespace(value=factor)), "setting[value] was 0.2"),
    ],
    ids=["class", "slots", "array", "partial", "closure", "default", "method", "module", "numpy", "enum", "namespace"],
)
def test_a_users_component_is_known_by_its_settings(root, component, key):
    write_rows(root)
    state = state_of(module(root, augment=component(0.2)))
    module(root, augment=component(0.2)).load_state_dict(state)
    assert f"data.augment[0].{key}" in refusal(module(root, augment=component(0.3)), state)


class Drawing:
    def __init__(self, most):
        self.gains, self.log = torch.distributions.Uniform(0, most), logging.getLogger(__name__)

    def __call__(self, values):
        return values * self.gains.sample()


@pytest.mark.parametrize("kind", [dict, omegaconf.OmegaConf.create, lambda keys: argparse.Namespace(**keys)])
def test_a_whole_programs_config_is_neither_compared_nor_stored(root, kind):
    def make(gain, **trainer):
        config = kind({"augment": {"gain": gain}, "trainer": trainer, "database": "me:hunter2@db"})
        return module(root, augment=[Holding(config), Drawing(gain)])

    write_rows(root)
    state = state_of(make(2, ckpt_path=None, max_epochs=1))
    assert "hunter2" not in json.dumps(state)
    make(2, ckpt_path="last", max_epochs=2).load_state_dict(state)
    assert "data.augment[1].gains.high" in refusal(make(3, ckpt_path=None, max_epochs=1), state)


def test_a_released_state_is_compared_by_the_keys_that_it_holds(root):
    def make(gain):
        return module(root, augment=Holding({"gain": gain, "unused": 1}))

    write_rows(root)
    state = state_of(make(2))
    del state["input_version"]
    key = "data.augment[0]"
    state["fingerprint"]["components"] = {key: "Holding", f"{key}.setting": "1 items", f"{key}.setting[gain]": 2}
    make(2).load_state_dict(state)
    assert "setting[gain] was 2 and is 3" in refusal(make(3), state)


def test_a_counter_inside_a_component_is_no_setting(root):
    write_rows(root)
    state = state_of(module(root, transforms=(used := Scale(2))))
    (resumed := module(root, transforms=used)).load_state_dict(state)
    assert used.calls and open_state(resumed)["place"] == state["place"]


def test_a_components_paths_may_change_and_its_secrets_are_not_stored(root):
    write_rows(root)
    state = state_of(module(root, transforms=Scale(2)))
    module(root, transforms=Scale(2, folder="/moved")).load_state_dict(state)
    assert "hidden-key" not in json.dumps(state)


@pytest.mark.parametrize("dtype", ["<i4", "<i8"], ids=["NumPy 1", "NumPy 2"])
def test_a_text_state_of_the_first_release_resumes_whichever_numpy_made_it(tmp_path, dtype):
    def make():
        return TextDataModule(train="a.txt", tokenizer={"model_type": "char"}, loader={"num_workers": 0})

    (tmp_path / "a.txt").write_text("ab\nabba\n")
    state = state_of(make())
    # A character each, one for the start of the word, and the end token.
    today, released = (f"{zlib.crc32(np.array([4, 6], kind).tobytes()):08x}" for kind in ("<i8", dtype))
    assert state["fingerprint"]["plan"]["lengths"] == today
    state["fingerprint"]["plan"] = {"draws": 2, "batches": 1, "lengths": released}
    make().load_state_dict(state)
    state["fingerprint"]["plan"]["draws"] = 3
    assert "an epoch was 3 rows in 1 batches and is 2 rows" in refusal(make(), state)


def test_evaluating_with_other_features_than_in_training_is_refused(root):
    write_split(root, "train", varied(4))
    with pytest.raises(DataError, match=r"trained on: data\.normalize\.mode was 'utterance' and is 'none'"):
        module(root, train=None, normalize="none").load_state_dict(state_of(module(root)))
