"""The training plan of rows that each have a length: they are filtered, grouped, mixed and then batched."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from speech_datamodule.corpus.reader import Reader
from speech_datamodule.formats.splits import short_name
from speech_datamodule.pipeline.costs import Costs, dropped_warning
from speech_datamodule.plan.filtering import apply_rules
from speech_datamodule.plan.mixing import (
    UNITS,
    Mixing,
    Share,
    Stratum,
    ambiguous_weight,
    draw_count,
    draw_ratios,
    require_few_draws,
    share_table,
    shares_by,
    total_lengths,
)
from speech_datamodule.plan.orders import Plan
from speech_datamodule.plan.packed import PackedPlan
from speech_datamodule.plan.partners import lacking_rules
from speech_datamodule.plan.results import Training
from speech_datamodule.plan.slots import PooledSlots, Slots, StratumSlots
from speech_datamodule.plan.stages import StagedPlan
from speech_datamodule.plan.token_caps import by_class_then_length, token_classes
from speech_datamodule.plan.training import LengthPlan
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.shared_arrays import narrowed


def plan_training(costs: Costs, rules: Mapping[str, np.ndarray], reader: Reader, version: int) -> Training:
    """`rules` marks the rows to drop, by reason."""
    kept, dropped = apply_rules(len(costs.lengths), {**rules, **lacking_rules(costs.partners), **costs.too_long})
    memo = costs.memo
    rows = memo.lasting(_rows_of, kept if costs.is_drawn is None else kept & costs.is_drawn)
    mixing = reader.config.mixing
    weighted = {name for mix in mixing.stages().values() for name in mix.weights}
    strata, earlier = _strata(costs.corpus, rows, mixing.levels[0], memo)
    were_misnamed = _mix_of(strata, weighted) != _mix_of(earlier, weighted)
    if version < 3:
        strata = earlier
    if len(mixing.levels) > 1:
        strata = _nested(strata, _strata(costs.corpus, rows, mixing.levels[1], memo)[0], len(kept), memo)
    if version >= 3 and (ambiguity := ambiguous_weight(strata, weighted)):
        reader.notices.refusals(None).append(ambiguity)

    mix = _Mix(costs.for_batches().in_partner_classes(rows), strata, rows, reader)
    warnings = [dropped_warning(dropped, len(kept))]
    plan: Plan
    if len(mix.stages) > 1:
        plan = StagedPlan(list(mix.stages), mix.stage_plan, costs.caps.row_multiple, reader.notices.tell)
        scales = plan.repeats
        warnings.append(plan.note())
    else:
        plan = mix.stage_plan(0, 1)
        scales = [1.0]
    costs.require_small_batches(lambda: plan.costliest(1))

    report, shares = mix.report(scales)
    warning = " ".join(filter(None, warnings)) or None
    training = Training(
        plan,
        rows,
        costs.lengths,
        report,
        warning,
        shares,
        row_multiple=costs.caps.row_multiple,
        unit=costs.unit,
        unit_of_shares=mix.unit,
        measures=mix.further_measures(),
        partners=costs.partners,
    )
    if mix.has_strayed:
        training = dataclasses.replace(training, version=2)
    if were_misnamed:
        training = training.corrected_in(3, "mix misreads a language with a hyphen in its name", version)
    return training


class _Mix:
    """How often each stratum is drawn in each stage of the schedule."""

    def __init__(self, costs: Costs, strata: list[Stratum], rows: np.ndarray, reader: Reader) -> None:
        self._costs = costs
        self._config = reader.config
        self._memo = costs.memo
        self.stages = self._config.mixing.stages()
        # Whether a fixed number of slots for each stratum would miss data.mixing.epoch_hours.
        self.has_strayed = False
        self._strata = strata
        self.unit: str = self._config.mixing.unit
        if self.unit == "auto":
            self.unit = costs.unit
        self._sizes = self._totals(self.unit, f"data.mixing.unit={self.unit}")
        hours = self._totals("hours", "data.mixing.epoch_hours") if self._config.mixing.epoch_hours else None
        self._ratios: list[np.ndarray] = []
        for epoch, mix in self.stages.items():
            key = f"the weights of data.mixing.schedule at epoch {epoch}"
            if not self._ratios and mix.weights == self._config.mixing.weights:
                key = "data.mixing.weights"
            self._require_sizes(mix)
            self._ratios.append(draw_ratios(strata, self._sizes, mix, key, hours))
            require_few_draws(strata, self._ratios[-1])
        self._classes = None
        self._sort_keys = None
        if costs.tokens is not None and costs.caps.counts_tokens:
            self._classes = self._memo.lasting(token_classes, costs.costs, costs.tokens, rows, costs.caps)
            self._sort_keys = self._memo.lasting(by_class_then_length, costs.costs, self._classes)
        if costs.apart is not None:
            own_keys = costs.costs if self._sort_keys is None else self._sort_keys
            ranks = np.unique(costs.apart, return_inverse=True)[1]
            self._sort_keys = self._memo.lasting(by_class_then_length, own_keys, ranks)

    def stage_plan(self, number: int, scale: float) -> LengthPlan:
        costs = self._costs
        slots = self._slots(number, scale)
        config = self._config
        kind = PackedPlan if costs.is_packed else LengthPlan
        further = costs.tokens, self._classes, self._memo, costs.apart
        return kind(costs.costs, slots, costs.caps, config.batching, config.seed, *further)

    def report(self, scales: Sequence[float]) -> tuple[str, dict[tuple[str, str], dict[str, Share]]]:
        """Returns the text for the log, and the shares as `Training` holds them."""
        shares: dict[tuple[str, str], dict[str, Share]] = {}
        reports = []
        strata = self._strata
        for (epoch, mix), ratios, scale in zip(self.stages.items(), self._ratios, scales, strict=True):
            when = f" from epoch {epoch}" if len(self.stages) > 1 else ""
            shares["group", when] = shares_by([one.group for one in strata], strata, self._sizes, ratios * scale)
            shares["source", when] = shares_by([one.split for one in strata], strata, self._sizes, ratios * scale)
            table = share_table(shares["group", when], UNITS[self.unit])
            alphas = " and ".join(f"{alpha:g}" for alpha in mix.alphas)
            reports.append(f"Training mix{when}, with alpha={alphas}:\n{table}")
        return "\n\n".join(reports), shares

    def further_measures(self) -> list[np.ndarray]:
        """Returns what a resume must compare besides the lengths, since a small change in it moves every row."""
        costs = self._costs
        measures = [costs.costs] if costs.is_packed or costs.audio is not None or costs.partners else []
        of_mix = costs.measure(self.unit)
        if of_mix is not None and self.unit not in (costs.unit, "rows"):
            measures.append(of_mix)
        return measures

    def _totals(self, unit: str, subject: str) -> np.ndarray:
        amounts = self._costs.measure(unit)
        if amounts is None or (unit != self._costs.unit and not amounts.any()):
            lacking = "audio" if unit == "hours" else "count of tokens"
            raise SettingsError(f"{subject} cannot apply, since the training rows have no {lacking}. Leave it unset.")
        return self._memo.lasting(total_lengths, [stratum.rows for stratum in self._strata], amounts)

    def _require_sizes(self, mix: Mixing) -> None:
        """A group of text has no hours, so no power of its share says how much of it to draw."""
        if self.unit != "hours" or set(mix.alphas) == {1}:
            return
        sizes = shares_by([one.group for one in self._strata], self._strata, self._sizes, np.ones(len(self._strata)))
        for group, share in sizes.items():
            if share.length <= len(self._strata) and len(sizes) > 1:
                raise SettingsError(
                    f"data.mixing counts shares in hours, but the group {group} has no audio. Set data.mixing.unit to "
                    "tokens or rows."
                )

    def _slots(self, number: int, scale: float) -> Slots:
        costs = self._costs
        ratios = zip(self._strata, self._ratios[number], strict=True)
        drawn = [(stratum, float(ratio) * scale) for stratum, ratio in ratios if ratio]
        counts = [(stratum.rows, draw_count(stratum, ratio)) for stratum, ratio in drawn]
        slots = StratumSlots(costs.costs if self._sort_keys is None else self._sort_keys, counts, self._memo)
        hours = self._config.mixing.epoch_hours
        audio = costs.measure("hours")
        if not hours or audio is None:
            return slots
        if self._memo.lasting(StratumSlots.keeps_to, slots, scale * hours * UNITS["hours"].size, audio):
            return slots
        self.has_strayed = True
        order = costs.lengths if self._sort_keys is None else self._sort_keys
        if costs.is_packed or costs.unit == "tokens" or (costs.partners and self._sort_keys is None):
            # These costs do not rise with the lengths.
            order = costs.costs
        shares = [(stratum.rows, ratio) for stratum, ratio in drawn]
        return PooledSlots(order, costs.costs, shares, self._config.seed, self._memo)


def _rows_of(mask: np.ndarray) -> np.ndarray:
    return narrowed(np.flatnonzero(mask))


def _strata(corpus: Corpus, kept_rows: np.ndarray, by: str, memo: Memo) -> tuple[list[Stratum], list[Stratum]]:
    """Returns the strata, and the same rows under the names that plans before version 3 gave them."""
    if by not in ("language", "split") and not any(table.column_for(by) for table in corpus.tables):
        raise SettingsError(
            f"data.mixing.by is {by!r}, but no training manifest has such a column. Set it to language, "
            "split or the name of a column."
        )
    columns = [_group_columns(table, by) for table in corpus.tables]
    codes = [[(own_codes, len(names)) for own_codes, names in of_table] for of_table in columns]
    found = []
    for number, source_code, target_code, rows in memo.lasting(_groups, kept_rows, codes):
        (_, source_names), (_, target_names) = columns[number]
        pair = source_names[source_code], target_names[target_code]
        found.append((corpus.tables[number].name, pair, rows))
    spellings = Counter(map(_spelled, {pair for _, pair, _ in found}))
    strata, earlier = [], []
    for split, (source, target), rows in found:
        spelled = _spelled((source, target)) or f"split {split}"
        names = [(split, "a split"), (short_name(Path(split)), "a split's file")]
        old_target = spelled.rpartition("-")[2] if by == "language" else spelled
        earlier.append(Stratum(spelled, rows, split, (*names, (spelled, ""), (old_target, ""))))
        # The pair of zh and CN is not the language zh-CN.
        group = f"{source}>{target}" if source and spellings[spelled] > 1 else spelled
        if target:
            names.append((target, "a target language" if by == "language" else f"a {by}"))
        if source or not target:
            names += [(name, f"the group {group}") for name in {spelled, group}]
        strata.append(Stratum(group, rows, split, tuple(names)))
    return strata, earlier


def _nested(outer: Sequence[Stratum], inner: Sequence[Stratum], row_count: int, memo: Memo) -> list[Stratum]:
    """Divides each of the outer strata among the inner ones."""
    overlaps = memo.lasting(_overlaps, [one.rows for one in outer], [one.rows for one in inner], row_count)
    nested = []
    for stratum, parts in zip(outer, overlaps, strict=True):
        for number, rows in parts:
            names = tuple(dict.fromkeys([*stratum.names, *inner[number].names]))
            group = f"{stratum.group} / {inner[number].group}"
            nested.append(Stratum(group, rows, stratum.split, names, outer=stratum.group))
    return nested


def _overlaps(outer: list[np.ndarray], inner: list[np.ndarray], row_count: int) -> list[list[tuple[int, np.ndarray]]]:
    """Returns, for each outer set of rows, the number of each inner set that it meets and the rows that they share."""
    inner_of_row = np.zeros(row_count, np.min_scalar_type(len(inner)))
    for number, rows in enumerate(inner):
        inner_of_row[rows] = number
    return [list(_by_code(inner_of_row[rows], rows)) for rows in outer]


def _spelled(pair: tuple[str, str]) -> str:
    return "-".join(pair) if pair[0] else pair[1]


def _mix_of(strata: Sequence[Stratum], weighted: set[str]) -> tuple[int, list[list[str]]]:
    """All that a mix takes from the names of the strata."""
    return len({stratum.group for stratum in strata}), [stratum.named_among(weighted) for stratum in strata]


def _group_columns(table: Table, by: str) -> list[tuple[np.ndarray, list[str]]]:
    """Returns the categories of the source and the target language. Any other column stands in for the target."""
    columns = ["", ""]
    if by == "language":
        columns = ["source_language", "target_language"]
    elif by != "split":
        columns = ["", table.column_for(by) or ""]
    return [table.categories(column) for column in columns]


def _groups(rows: np.ndarray, tables: list[list[tuple[np.ndarray, int]]]) -> list[tuple[int, int, int, np.ndarray]]:
    """Takes each table's two columns, as codes and their number. Returns each group's table, two codes and rows."""
    groups = []
    stop = 0
    for number, ((sources, source_count), (targets, target_count)) in enumerate(tables):
        start = stop
        stop += len(sources)
        own = rows[bisect.bisect_left(rows, start) : bisect.bisect_left(rows, stop)]
        if not len(own):
            continue
        pair_count = source_count * target_count
        if pair_count == 1:
            groups.append((number, 0, 0, own))
            continue
        # Only the pairs that occur are named, since there may be as many languages as rows.
        kind = np.min_scalar_type(pair_count)
        codes = (sources.astype(kind) * kind.type(target_count) + targets.astype(kind))[own - start]
        for code, of_pair in _by_code(codes, own):
            source, target = divmod(code, target_count)
            groups.append((number, source, target, of_pair))
    return groups


def _by_code(codes: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each code that occurs, with its rows."""
    order = np.argsort(codes, kind="stable")
    codes = codes[order]
    rows = rows[order]
    edges = np.flatnonzero(codes[1:] != codes[:-1]) + 1
    for start, stop in itertools.pairwise([0, *edges.tolist(), len(rows)]):
        yield int(codes[start]), rows[start:stop]
