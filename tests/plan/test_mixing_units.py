"""Mixing by rows and by tokens, and on two levels."""

from collections import Counter

import numpy as np
import pytest

from speech_datamodule import AudioDataModule, DataError, Mixing, TextDataModule, compose_datamodule
from tests.support.corpora import module, write_split, write_tsv

# For each corpus and language: its rows, and the seconds and letters of each.
PARTS = {("a", "en"): (400, 0.2, 2), ("a", "fr"): (100, 0.2, 14), ("b", "en"): (50, 0.8, 6), ("b", "de"): (200, 0.8, 2)}
OF_ROW = [part for part, (count, _, _) in PARTS.items() for _ in range(count)]


@pytest.fixture
def root(tmp_path):
    for corpus in "ab":
        own = [part for part in OF_ROW if part[0] == corpus]
        seconds, texts = [PARTS[part][1] for part in own], ["x" * PARTS[part][2] for part in own]
        rows = write_split(tmp_path / "corpus", corpus, seconds, same_audio=True, texts=texts)
        write_tsv(
            tmp_path / f"corpus/{corpus}.tsv",
            [row | {"tgt_lang": part[1]} for row, part in zip(rows, own, strict=True)],
        )
    return tmp_path / "corpus"


def amount(part, unit):
    # A target also has the mark of a word's start, and the end token.
    return {"rows": 1, "hours": PARTS[part][1], "tokens": PARTS[part][2] + 2}[unit]


def drawn(root, unit, epoch=0, **mixing):
    data = module(root, train=["a", "b"], language_tag="none", mixing={"unit": unit, **mixing})
    counts = Counter(OF_ROW[row] for row in np.concatenate(list(data.plan(epoch))))
    return np.array([counts[part] * amount(part, unit) for part in PARTS])


def natural(unit):
    return np.array([PARTS[part][0] * amount(part, unit) for part in PARTS], dtype=float)


def shares(sizes, alpha):
    return np.array(sizes) ** alpha / (np.array(sizes) ** alpha).sum()


@pytest.mark.parametrize("unit", ["hours", "rows", "tokens"])
def test_shares_and_the_epoch_are_counted_in_the_unit(root, unit):
    sizes, found = natural(unit), drawn(root, unit, alpha=0.3, by="split")
    wanted = shares([sizes[:2].sum(), sizes[2:].sum()], 0.3) * sizes.sum()
    assert [found[:2].sum(), found[2:].sum()] == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("unit", ["hours", "rows", "tokens"])
@pytest.mark.parametrize(("outer", "inner"), [(0, 1), (1, 0), (0.5, 0.2)])
def test_each_level_has_its_own_alpha(root, unit, outer, inner):
    sizes = natural(unit)
    of_corpora = shares([sizes[:2].sum(), sizes[2:].sum()], outer)
    wanted = np.concatenate([of_corpora[0] * shares(sizes[:2], inner), of_corpora[1] * shares(sizes[2:], inner)])
    assert drawn(root, unit, by=["split", "language"], alpha=[outer, inner]) == pytest.approx(
        wanted * sizes.sum(), rel=0.025
    )


def test_weights_schedules_and_epoch_hours_work_with_two_levels_in_rows(root):
    mixing = {"by": ["split", "language"], "alpha": 0, "weights": {"en": 3}}
    assert drawn(root, "rows", **mixing) == pytest.approx(np.array([3, 1, 3, 1]) / 8 * 750, abs=1)
    later = drawn(root, "rows", epoch=1, **mixing, schedule=[{"epoch": 1, "alpha": [0, 1], "weights": {}}])
    assert later / later.sum() == pytest.approx([0.4, 0.1, 0.1, 0.4], abs=0.01)
    short = drawn(root, "rows", by=["split", "language"], alpha=0, epoch_hours=100 / 3600)
    assert short == pytest.approx([50] * 4, abs=1)


def test_the_levels_can_be_given_on_the_command_line(root):
    overrides = ["data.mixing.by=[split,language]", "data.mixing.alpha=[0,0.5]", "data.mixing.unit=rows"]
    data = compose_datamodule(f"data.root={root}", "data.train=a,b", "data.tokenizer.model_type=char", *overrides)
    assert "with alpha=0 and 0.5" in data.summary() and "split b / de" in data.summary()


def test_a_unit_or_levels_that_cannot_apply_are_refused(root):
    for make, message in [
        (lambda: Mixing(alpha=[1, 1]), "has 1 level"),
        (lambda: Mixing(by=["split", "language"], schedule=[{"epoch": 1, "alpha": [1]}]), "has 2 level"),
        (lambda: Mixing(by=["split", "split"]), "one name, or a list of two"),
        (lambda: Mixing(by=["split", "language"], alpha=[1, -1]), "0 or more"),
        (lambda: AudioDataModule(root=root, train="a", mixing={"unit": "tokens"}), "have no text"),
        (lambda: TextDataModule(root=root, train="a", mixing={"unit": "hours"}), "has no seconds"),
        (lambda: module(root, train="a", mixing={"by": ["split", "room"]}).plan(), "no training manifest has such"),
    ]:
        with pytest.raises(DataError, match=message):
            make()
