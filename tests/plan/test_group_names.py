"""A weight or a group means the same rows, whatever the languages are called and however many there are."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from speech_datamodule import AudioDataModule, DataError, Source
from tests.support.pairs import write_jsonl


def manifest(name, pairs):
    """A row of one second for each (source, target). Plans need no audio."""
    rows = [
        {"id": f"{name}{number}", "audio": "a.wav", "duration": 1, "source_language": source, "target_language": target}
        for number, (source, target) in enumerate(pairs)
    ]
    return write_jsonl(Path(f"{name}.jsonl"), rows)


def audio(train, **options):
    return AudioDataModule(root=".", train=train, loader={"num_workers": 0}, **options)


def draws(pairs, **mixing):
    manifest("train", pairs)
    return Counter(pairs[row] for row in np.concatenate(audio("train", mixing=mixing).plan()))


@pytest.mark.parametrize("language", ["de", "zh-CN", "sr-Latn-RS"])
def test_a_target_languages_weight_applies_under_any_source(language):
    others = [("en", "fr"), (language, "fr"), ("en", "CN"), ("", "RS")]
    pairs = [("", language), ("en", language), ("pt-BR", language), *others]
    assert draws(pairs * 4, weights={language: 0}) == dict.fromkeys(others, 7)


def test_a_region_is_not_a_language():
    assert set(draws([("", "fr-ca"), ("", "ca")], weights={"ca": 0})) == {("", "fr-ca")}


def test_groups_that_are_spelled_alike_are_mixed_apart():
    pairs = [("", "pt-br")] * 9 + [("pt", "br")] * 3
    assert draws(pairs, alpha=0) == {("", "pt-br"): 6, ("pt", "br"): 6}
    with pytest.raises(DataError, match="'pt-br', which could mean a target language or the group pt>br"):
        draws(pairs, weights={"pt-br": 2})
    assert set(draws(pairs, weights={"pt>br": 0})) == {("", "pt-br")}


def test_a_split_named_like_a_language_is_refused_only_if_their_rows_differ():
    manifest("de", [("de", "de")])
    manifest("fr", [("fr", "de")])
    manifest("en", [("en", "en")])
    assert np.concatenate(audio(["de", "en"], mixing={"weights": {"de": 0}}).plan()).tolist() == [1, 1]
    with pytest.raises(DataError, match=r"'de', which could mean a split or .*target language.*name=\.\.\."):
        audio(["de", "fr"], mixing={"weights": {"de": 0.5}}).plan()
    renamed = audio([Source("de", name="german"), "fr"], mixing={"weights": {"german": 0}})
    assert np.concatenate(renamed.plan()).tolist() == [1, 1]


def test_memory_grows_with_the_pairs_that_occur():
    manifest("train", [(f"s{number}", f"t{number}") for number in range(1500)])
    data = audio("train", mixing={"alpha": 0.5})
    tracemalloc.start()
    rows = np.concatenate(data.plan())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(rows) == list(range(1500)) and peak < 30 << 20


def faulty_run(**options):
    """Release 36481c7 gave the weight only to the rows with no source, and dropped the long row with a warning."""
    rows = manifest("train", [("", "zh-CN"), ("en", "zh-CN"), ("en", "de")] * 4)
    write_jsonl(Path("train.jsonl"), [*rows, rows[-1] | {"id": "long", "duration": 210}])
    return audio("train", mixing={"weights": {"zh-CN": 0}}, batching={"max_rows": 3}, **options)


def test_a_released_run_keeps_its_plan_until_it_is_changed(caplog):
    saved = json.loads((Path(__file__).parents[1] / "samples/plan-2-hyphen.json").read_text())
    data = faulty_run()
    data.load_state_dict(saved["state"])
    assert [rows.tolist() for rows in data.plan()] == saved["plan"]
    assert "misreads a language with a hyphen" in caplog.text
    data = faulty_run(on_change="continue", filter={"max_seconds": 200})
    data.load_state_dict(saved["state"])
    assert set(np.concatenate(data.plan())) == {2, 5, 8, 11}
