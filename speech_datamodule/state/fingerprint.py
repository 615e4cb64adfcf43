"""What a set's batches are made from, so that a difference from a checkpoint or from another rank can be named.

A key that only one side has does not count as a difference, since a later release added it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.state.secrets import HIDDEN
from speech_datamodule.state.upgrade import in_form_for_digest
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import checksum, digest
from speech_datamodule.util.memo import Memo


class Wording(NamedTuple):
    value: str
    rows: str


SINCE_CHECKPOINT = Wording("{key} was {before} and is {now}", "{key} had {before} rows and has {now}")
BETWEEN_RANKS = Wording("{key} is {now} and not {before}", "{key} has {now} rows and not {before}")


def table_fingerprint(table: Table, further_columns: Mapping[str, str | None]) -> dict[str, Any]:
    return {"name": table.name, "rows": len(table), "columns": table.content_digests() | dict(further_columns)}


def of_training(training: Training, memo: Memo) -> dict[str, Any]:
    lengths, kept, *further = memo.lasting(_checksums, [training.lengths, training.rows, *training.measures])
    measures: dict[str, Any] = {"measures": further} if further else {}
    if training.joined:
        measures["joined"] = [one.digest() for one in training.joined]
    return measures | {
        "version": training.version,
        "draws": training.plan.draw_count,
        "batches": training.plan.batch_count,
        # Lengths may come from the audio's headers, which the manifests' digests do not cover.
        "lengths": lengths,
        "kept": kept,
    }


def _checksums(arrays: list[np.ndarray]) -> list[str]:
    return list(map(checksum, arrays))


def of_evaluation(sets: Iterable[Evaluation]) -> dict[str, Any]:
    """The rows are sorted by length, so their order stands for their lengths."""
    rows = [order.rows for evaluation in sets for order in evaluation.orders]
    return {"draws": sum(map(len, rows)), "batches": len(rows), "lengths": checksum(np.concatenate(rows))}


def identity(fingerprint: Mapping[str, Any]) -> str:
    """Returns a digest that is the same for two DataModules with the same settings and manifests."""
    tables = [[table["rows"], *map(table["columns"].get, ("id", "text", "target"))] for table in fingerprint["data"]]
    return digest([in_form_for_digest(fingerprint["settings"]), tables])


def differences(
    first: Mapping[str, Any], second: Mapping[str, Any], *, wording: Wording = SINCE_CHECKPOINT, role: str = "train"
) -> list[str]:
    """Describes each difference. The plan follows from the rest, so it is mentioned only if nothing else differs."""
    found = list(_of_manifests(first["data"], second["data"], f"data.{role}", wording))
    plans = first["plan"], second["plan"]
    if not found and _differ(*plans, "excluded"):
        found.append("the file in data.filter.exclude names other rows, or data.on_leak drops others")
    found += setting_differences(first["settings"], second["settings"], wording)
    if not found:
        for key in sorted(first["sounds"].keys() & second["sounds"].keys()):
            found += _of_manifests(first["sounds"][key], second["sounds"][key], key, wording)
        for key, value in first["components"].items():
            found += _of_values(value, second["components"].get(key, value), key, wording)
    return found or list(_of_plans(first, second, wording))


def setting_differences(
    first: Mapping[str, Any], second: Mapping[str, Any], wording: Wording = SINCE_CHECKPOINT
) -> list[str]:
    return [text for name in first for text in _of_values(first[name], second.get(name), f"data.{name}", wording)]


def _differ(first: Mapping[str, Any], second: Mapping[str, Any], name: str) -> bool:
    return name in first and name in second and first[name] != second[name]


def _of_plans(first: Mapping[str, Any], second: Mapping[str, Any], wording: Wording) -> Iterator[str]:
    before, now = first["plan"], second["plan"]
    if before.get("windows") != now.get("windows"):
        yield from _of_values(before.get("windows"), now.get("windows"), "data.windows.seconds in training", wording)
    elif _differ(before, now, "joined"):
        yield "data.long_form makes other windows, which happens when data.val or data.test has other spans"
    elif _differ(before, now, "n_frames_unit") and _differ(before, now, "lengths"):
        yield from _of_values(before["n_frames_unit"], now["n_frames_unit"], "data.n_frames_unit", wording)
    elif _differ(before, now, "lengths"):
        yield (
            "the rows' lengths differ (either an audio file is missing, unreadable or changed, or data.n_frames_unit "
            "reads the lengths in another unit, or tokens are counted in another way)"
        )
    elif _differ(before, now, "kept"):
        yield "data.filter keeps other rows, which happens when the tokenizer gives other numbers of tokens"
    elif _differ(before, now, "measures"):
        yield "the rows' numbers of tokens, or the lengths of their clips, are not the same"
    elif _differ(before, now, "draws") or _differ(before, now, "batches"):
        sizes = [f"{plan['draws']} rows in {plan['batches']} batches" for plan in (before, now)]
        changed = wording.value.format(key="an epoch", before=sizes[0], now=sizes[1])
        yield f"{changed} (check the file in data.filter.exclude, and the names in data.mixing.weights)"


def _of_values(before: Any, now: Any, key: str, wording: Wording) -> Iterator[str]:
    both = (before, now)
    if all(isinstance(side, dict) for side in both) and (
        _class_name(before) == _class_name(now) if _class_name(before) else before.keys() == now.keys()
    ):
        # Only a later release adds an option to one of our groups, but a user may add a field to a task at any time.
        for name in before | now if "_task" in before else before:
            inner = key if name in ("_object", "_task") else f"{key}.{name}"
            yield from _of_values(before.get(name), now.get(name), inner, wording)
    elif all(isinstance(side, list) for side in both) and len(before) == len(now):
        for place, pair in enumerate(zip(before, now, strict=True)):
            yield from _of_values(pair[0], pair[1], f"{key}[{place}]", wording)
    elif HIDDEN not in both and before != now and repr(before) != repr(now):  # NaN differs from itself.
        yield wording.value.format(key=key, before=_brief(before), now=_brief(now))


def _class_name(described: Mapping[str, Any]) -> str | None:
    return described.get("_group") or described.get("_task")


def _brief(described: Any) -> str:
    if isinstance(described, list):
        return f"[{', '.join(map(_brief, described))}]"
    if isinstance(described, dict):
        items = (f"{name}: {_brief(item)}" for name, item in described.items())
        return _class_name(described) or described.get("_object") or f"{{{', '.join(items)}}}"
    return repr(described)


def _of_manifests(
    first: Sequence[Mapping[str, Any]], second: Sequence[Mapping[str, Any]], key: str, wording: Wording
) -> Iterator[str]:
    """Compares the manifests' contents. Their names and paths may change freely."""
    if len(first) != len(second):
        names = [[table["name"] for table in tables] for tables in (first, second)]
        yield wording.value.format(key=key, before=names[0], now=names[1])
        return
    for before, now in zip(first, second, strict=True):
        manifest = f"the manifest {now['name']}" + ("" if key.count(".") == 1 else f" in {key}")
        renamed = "" if before["name"] == now["name"] else f" (it is in place of {before['name']})"
        if before["rows"] != now["rows"]:
            yield wording.rows.format(key=manifest, before=before["rows"], now=now["rows"]) + renamed
        elif changed := [name for name in before["columns"] if _differ(before["columns"], now["columns"], name)]:
            yield f"{manifest} differs in its {', '.join(changed)} column(s){renamed}"
