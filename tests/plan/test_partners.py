"""Partners, against a plain search over the rows."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from speech_datamodule import DataError, Source, Task, TextToSpeechDataModule, assert_exact
from tests.support.corpora import varied, write_split, write_tsv
from tests.support.pairs import Calling, task_module, write_jsonl
from tests.support.tools import pack

PROMPT = {"prompt": {"same": "speaker"}}


@dataclass(frozen=True)
class Named(Task):
    """Gives the row and its partners as (id, seconds, tokens), and reads no audio."""

    name: str = "prompt"

    def tokens(self, row):
        return row["units"]

    def load(self, row, draw):
        partners = row.partner(self.name)
        rows = [row, *partners] if isinstance(partners, list) else [row, partners]
        return [(one.id, one.seconds, one["units"]) for one in rows]

    def collate(self, items):
        return items


def corpus(folder, count, speakers, seed=0, name="train", lengths=(3, 10)):
    chance = random.Random(seed)
    rows = []
    for index in range(count):
        seconds = round(chance.uniform(*lengths), 2)
        cells = {"speaker": f"s{chance.randrange(speakers)}", "room": chance.choice("aaab"), "units": int(seconds * 25)}
        rows.append({"id": f"{name}{index}", "audio": f"{name}{index}.wav", "duration": seconds, **cells})
    return write_jsonl(folder / f"{name}.jsonl", rows)


def data_with(folder, partners=PROMPT, **options):
    return task_module(folder, Named(), partners=partners, **{"batching": {"max_seconds": 200}} | options)


def partners_in(loader):
    return {item[0][0]: [other[0] for other in item[1:]] for batch in loader for item in batch}


@pytest.mark.parametrize("seed", range(24))
def test_partners_keep_every_rule_and_the_cap(tmp_path, seed, caplog):
    chance = random.Random(seed)
    rows = corpus(tmp_path, chance.choice([12, 60, 200]), chance.choice([2, 5, 40]), seed, lengths=(0.5, 12))
    for row in chance.sample(rows, 3):
        row["speaker"] = ""
    write_jsonl(tmp_path / "train.jsonl", rows)
    same, different = chance.choice([(["speaker"], None), ([], "speaker"), (["room"], "speaker"), ([], None)])
    options = {"same": same, "different": different, "count": chance.choice([1, 1, 3])}
    options["max_seconds"] = chance.choice([None, 9])
    excluded = [row["id"] for row in chance.sample(rows, 2)]
    (tmp_path / "exclude.txt").write_text("\n".join(excluded))
    batching = chance.choice([{"max_seconds": 120}, {"max_seconds": 120, "max_tokens": 2000}])
    batching["packed"] = chance.random() < 0.4
    mixing = chance.choice([{}, {"by": "room", "alpha": 0.3}])

    kept = [row for row in rows if row["units"] > 25 and row["id"] not in excluded and row["duration"] <= 11.5]
    possible = {}
    for row in kept:
        others = [one for one in kept if one is not row and one["duration"] <= (options["max_seconds"] or 99)]
        others = [one for one in others if all(row[key] and one[key] == row[key] for key in same)]
        if different:
            others = [one for one in others if row[different] and one[different] not in ("", row[different])]
        if len(others) >= options["count"]:
            possible[row["id"]] = {one["id"] for one in others}

    limits = {"exclude": "exclude.txt", "max_seconds": 11.5}
    source = Source("train", where="units > 25")
    data = data_with(tmp_path, {"prompt": options}, train=source, batching=batching, filter=limits, mixing=mixing)
    if not possible:
        with pytest.raises(DataError, match="with no partner 'prompt'"):
            data.train_dataloader()
        return
    loader, seen = data.train_dataloader(), set()
    for _ in range(4):
        batches = list(loader)
        assert len(batches) == len(loader)
        for batch in batches:
            for (name, *_), *others in batch:
                seen.add(name)
                assert len({one[0] for one in others} & possible[name]) == len(others) == options["count"]
            for field, cap in ((1, 120), (2, batching.get("max_tokens", np.inf))):
                totals = [sum(one[field] for one in item) for item in batch]
                assert (sum(totals) if batching["packed"] else len(totals) * max(totals)) <= cap + 1e-6
    assert mixing or seen == possible.keys()
    lacking = len(kept) - len(possible)
    assert f"{lacking} with no partner 'prompt'" in caplog.text if lacking else "no partner" not in caplog.text


@pytest.mark.parametrize(("speakers", "batching"), [(20, {}), (100, {}), (100, {"packed": True})])
def test_prompts_of_3_to_10_seconds_fill_the_cap(tmp_path, speakers, batching):
    corpus(tmp_path, 2000, speakers)
    batches = list(data_with(tmp_path, batching={"max_seconds": 200, **batching}).train_dataloader())
    assert sum(one[1] for batch in batches for item in batch for one in item) / len(batches) >= 0.85 * 200
    own, prompts = np.array([[one[1] for one in item] for batch in batches for item in batch]).T
    assert abs(np.corrcoef(own, prompts)[0, 1]) < 0.1 and abs(prompts.mean() - own.mean()) < 0.2


def test_partners_change_with_the_epoch_and_the_draw_but_not_in_evaluation(tmp_path, caplog):
    corpus(tmp_path, 300, 10)
    dev = corpus(tmp_path, 30, 12, name="dev")
    data = data_with(tmp_path, val="dev")
    first, second = (partners_in(data.train_dataloader()) for _ in range(2))
    assert len(first) == 300 and not any(first[name] == second[name] for name in first)
    fixed = partners_in(data.val_dataloader())
    assert fixed == partners_in(data_with(tmp_path, val="dev", batching={"max_rows": 2}).val_dataloader())
    sizes = Counter(row["speaker"] for row in dev)
    assert fixed.keys() == {row["id"] for row in dev if sizes[row["speaker"]] > 1}
    assert all(other.startswith("dev") for (other,) in fixed.values())
    assert f"dev leaves out {30 - len(fixed)} row(s) with no partner" in caplog.text and len(fixed) < 30

    of_copies = defaultdict(set)
    for batch in data_with(tmp_path, mixing={"epoch_hours": 4}).train_dataloader():
        for own, other in batch:
            of_copies[own].add(other)
    assert np.mean([len(others) > 1 for others in of_copies.values()]) > 0.5


def test_with_no_cap_on_length_any_row_of_the_group_may_be_picked(tmp_path):
    corpus(tmp_path, 20, 1)
    loader = data_with(tmp_path, batching={"max_seconds": None, "max_rows": 5}).train_dataloader()
    assert len({partners_in(loader)["train0"][0] for _ in range(150)}) == 19


@pytest.mark.parametrize("options", [{"same": "speaker"}, {"different": "task"}, {"same": "source"}])
def test_a_row_that_two_sources_select_is_never_its_own_partner(tmp_path, options):
    corpus(tmp_path, 4, 1)
    sources = [Source("train", name=name, constants={"task": name}) for name in "ab"]
    loader = data_with(tmp_path, {"prompt": options}, train=sources).train_dataloader()
    pairs = [(own[0], other[0]) for _ in range(30) for batch in loader for own, other in batch]
    assert len(pairs) == 240 and len(set(pairs)) == 12 and all(own != other for own, other in pairs)


def test_a_long_row_gets_a_partner_that_fits_beside_it(tmp_path):
    corpus(tmp_path, 200, 1, lengths=(1, 15))
    assert len(partners_in(data_with(tmp_path, batching={"max_seconds": 18}).train_dataloader())) == 200


def mixed(row, draw):
    other = row.partner("other")
    return row.audio(), other.audio(), row.features(draw), other.features(draw)


def test_partners_are_exact_and_a_change_to_them_is_noticed(tmp_path):
    write_split(tmp_path, "train", varied(14))

    def make(**options):
        partners = {"other": {"different": "speaker", **options}}
        return task_module(tmp_path, Calling(mixed), partners=partners, val="train", augment="specaugment")

    assert_exact(make)
    data = make()
    data.batch_at()
    with pytest.raises(DataError, match=r"data\.partners\.other\.max_seconds was None and is 5"):
        make(max_seconds=5).load_state_dict(data.state_dict())
    pack(data, tmp_path / "packed")
    packed = task_module(tmp_path / "packed", Calling(mixed), partners=data.partners)
    assert torch.equal(packed.batch_at()[0][1], data.batch_at()[0][1])


def test_an_unreadable_partner_is_named(tmp_path):
    write_split(tmp_path, "train", [0.3, 0.2])
    (tmp_path / "train_1.wav").unlink()
    data = task_module(tmp_path, Calling(mixed), partners={"other": {}}, batching={"max_rows": 1, "order": "sorted"})
    with pytest.raises(DataError, match=r"'train0': its partner 'other' is .*'train1': .*no such file"):
        data.batch_at()


@pytest.mark.parametrize(
    ("partners", "message"),
    [
        ({"same": "speaker"}, "Give each partner a name"),
        ({"prompt": {"sane": "speaker"}}, "Did you mean 'same'"),
        ({"prompt": {"same": "reader"}}, "goes by 'reader', but .* has no such column"),
        ({"prompt": {"count": 0}}, "from 1 to"),
        ({"voice": {}}, r"given 'prompt', but data.partners has \['voice'\]"),
    ],
)
def test_a_mistake_in_partners_is_named(tmp_path, partners, message):
    corpus(tmp_path, 9, 2)
    with pytest.raises(DataError, match=message):
        data_with(tmp_path, partners).batch_at()


@pytest.mark.parametrize("batching", [{"max_seconds": 4}, {"max_seconds": 4, "max_tokens": 150}, {"max_tokens": 150}])
def test_synthesis_serves_a_voice_prompt_within_the_cap(tmp_path, batching):
    rows = write_split(tmp_path, "train", [0.1 + index * 7 % 41 / 60 for index in range(90)])
    options = {"root": tmp_path, "train": "train", "val": "train", "sample_rate": 16000, "loader": {"num_workers": 0}}
    alone = {}
    for batch in TextToSpeechDataModule(**options).val_dataloader():
        for place, name in enumerate(batch.ids):
            alone[name] = batch.features[place, : batch.feature_lengths[place]], batch.texts[place]
    speakers = {row["id"]: row["speaker"] for row in rows}
    data = TextToSpeechDataModule(**options, partners=PROMPT, batching=batching, window_frames=4)
    for batch in [*data.train_dataloader(), *data.val_dataloader()]:
        prompt = batch.to("cpu").prompt
        longest = (batch.feature_lengths.max() + prompt.feature_lengths.max()) * 256 / 16000
        # Each file is 15 ms longer than it declares, and ends with a partial frame.
        assert len(batch) * (longest - 2 * 0.031) <= batching.get("max_seconds", 200)
        tokens = batch.tokens.shape[1] + prompt.tokens.shape[1]
        assert len(batch) * tokens <= batching.get("max_tokens", np.inf)
        for place, (name, other) in enumerate(zip(batch.ids, prompt.ids, strict=True)):
            features, text = alone[other]
            assert name != other and speakers[name] == speakers[other] and prompt.texts[place] == text
            assert torch.equal(prompt.features[place, : len(features)], features)
            assert prompt.waveform_lengths[place] > 4 * 256


def test_a_prompted_model_is_evaluated_on_new_speakers(tmp_path):
    write_split(tmp_path, "train", varied(6))
    write_tsv(tmp_path / "dev.tsv", [row | {"speaker": "new"} for row in write_split(tmp_path, "dev", varied(2))])
    data = TextToSpeechDataModule(root=tmp_path, train="train", val="dev", partners=PROMPT, loader={"num_workers": 0})
    (batch,) = data.val_dataloader()
    assert batch.speaker_ids.tolist() == [-100, -100] and batch.prompt.ids == batch.ids[::-1]


def test_a_window_is_never_paired_with_its_own_row(tmp_path):
    write_split(tmp_path, "train", [3, 1])
    task = Calling(lambda row, draw: (row.id, row.partner("other").id))
    data = task_module(tmp_path, task, predict="train", partners={"other": {}}, windows={"seconds": 0.5})
    assert {pair for batch in data.predict_dataloader() for pair in batch} == {
        ("train0", "train1"),
        ("train1", "train0"),
    }
