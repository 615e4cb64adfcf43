"""Plans for corpora whose rows each have a length: filters, then mixing, then batches."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from speech_datamodule.config.options import require_plannable
from speech_datamodule.corpus.store import Store
from speech_datamodule.formats.splits import short_name
from speech_datamodule.plan.batching import TICKS_PER_SECOND, Batching, Caps, ticks
from speech_datamodule.plan.buckets import Bucket
from speech_datamodule.plan.dealing import evaluation_batches
from speech_datamodule.plan.filtering import Filter, apply_rules, list_dropped
from speech_datamodule.plan.mixing import (
    Mixing,
    Stratum,
    ambiguous_weight,
    draw_count,
    draw_ratios,
    require_few_draws,
    share_table,
    shares_by,
    total_lengths,
)
from speech_datamodule.plan.orders import Plan, WorkOrder, cut
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.plan.slots import PooledSlots, Slots, StratumSlots
from speech_datamodule.plan.stages import StagedPlan
from speech_datamodule.plan.token_caps import by_class_then_length, token_classes
from speech_datamodule.plan.training import LengthPlan
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_BATCH_SECONDS, MAX_WINDOWS_PER_ROW
from speech_datamodule.util.shared_arrays import ShareArray, narrowed

MOST_SHARE_DROPPED_BY_DEFAULT = 0.05
_OVERHANG_SECONDS = 0.025


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    """A corpus's lengths, what each row costs once padded, and the caps, all in one unit."""

    corpus: Corpus
    lengths: np.ndarray
    costs: np.ndarray
    caps: Caps
    too_long: Mapping[str, np.ndarray]
    unit: str
    unit_length: float
    # The length of each row's target, where the settings need it.
    tokens: np.ndarray | None = None

    @classmethod
    def in_seconds(
        cls,
        corpus: Corpus,
        lengths: np.ndarray,
        batching: Batching,
        step_seconds: float,
        stretch: float,
        spare_seconds: float,
    ) -> "Measured":
        longest = lengths
        if stretch != 1:
            # A declared number of frames leaves out the last window's overhang, which is stretched too.
            longest = np.ceil((lengths + ticks(_OVERHANG_SECONDS)) * stretch).astype(np.int64)
        with_spare = longest + ticks(spare_seconds) if spare_seconds else longest
        costs = batching.padded_lengths(with_spare, step_seconds * TICKS_PER_SECOND)
        cap = ticks(batching.max_seconds) if batching.max_seconds else None
        too_long = {f"longer than data.batching.max_seconds={batching.max_seconds:g}": costs > cap} if cap else {}
        if fixed := batching.pad_to_seconds:
            too_long[f"longer than data.batching.pad_to_seconds={fixed:g}"] = longest > ticks(fixed)
        caps = Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1)
        hour = 3600 * TICKS_PER_SECOND
        return cls(
            corpus=corpus,
            lengths=lengths,
            costs=costs,
            caps=caps,
            too_long=too_long,
            unit="hours",
            unit_length=hour,
        )

    def with_targets(self, tokens: np.ndarray, batching: Batching, step_seconds: float) -> "Measured":
        tokens, too_long, joint = tokens.astype(np.int64), dict(self.too_long), None
        if most := batching.max_tokens:
            too_long[f"with more tokens than data.batching.max_tokens={most}"] = tokens > most
        if most := batching.max_joint_size:
            joint = round(most * step_seconds * TICKS_PER_SECOND)
            too_long[f"larger than data.batching.max_joint_size={most}"] = self.costs.astype(float) * tokens > joint
        caps = dataclasses.replace(self.caps, tokens=batching.max_tokens, joint=joint)
        return dataclasses.replace(self, tokens=tokens, too_long=too_long, caps=caps)

    def shared(self, share: ShareArray) -> "Measured":
        lengths = share(self.lengths)
        costs = lengths if self.costs is self.lengths else share(self.costs)
        tokens = None if self.tokens is None else share(self.tokens)
        return dataclasses.replace(self, lengths=lengths, costs=costs, tokens=tokens)

    def training(
        self,
        rules: Mapping[str, np.ndarray],
        mixing: Mixing,
        batching: Batching,
        seed: int,
        version: int,
        store: Store,
    ) -> Training:
        """Plans training. `rules` marks the rows to drop, by reason."""
        share = store.share
        kept, dropped = apply_rules(len(self.lengths), {**rules, **self.too_long})
        rows, stages = share(narrowed(np.flatnonzero(kept))), mixing.stages()
        weighted = {name for mix in stages.values() for name in mix.weights}
        strata, earlier = _strata(self.corpus, kept, mixing)
        were_misnamed = _mix_of(strata, weighted) != _mix_of(earlier, weighted)
        if version < 3:
            strata = earlier
        ambiguity = ambiguous_weight(strata, weighted)
        if ambiguity and version >= 3:
            store.refusals().append(ambiguity)
        if len(stages) > 1:
            strata = [stratum._replace(rows=share(stratum.rows)) for stratum in strata]
        sizes, mixes = total_lengths(strata, self.lengths), list(stages.values())
        keys = [f"the weights of data.mixing.schedule at epoch {epoch}" for epoch in stages]
        keys[0] = "data.mixing.weights" if mixes[0].weights == mixing.weights else keys[0]
        ratios = [draw_ratios(strata, sizes, mix, key) for mix, key in zip(mixes, keys, strict=True)]
        for own_ratios in ratios:
            require_few_draws(strata, own_ratios)
        classes = sort_keys = None
        if self.tokens is not None and self.caps.counts_tokens:
            classes = share(token_classes(self.costs, self.tokens, rows, self.caps))
            sort_keys = share(by_class_then_length(self.costs, classes))
        strayed: set[int] = set()

        def stage_plan(number: int, scale: float) -> LengthPlan:
            drawn = [(one, float(ratio) * scale) for one, ratio in zip(strata, ratios[number], strict=True) if ratio]
            counts = [(stratum.rows, draw_count(stratum, ratio)) for stratum, ratio in drawn]
            slots: Slots = (own := StratumSlots(self.costs if sort_keys is None else sort_keys, counts))
            if mixing.epoch_hours and not own.keeps_to(scale * mixing.epoch_hours * self.unit_length, self.lengths):
                strayed.add(number)
                if version >= 2:
                    order = self.lengths if sort_keys is None else sort_keys
                    slots = PooledSlots(order, self.costs, [(stratum.rows, ratio) for stratum, ratio in drawn], seed)
            slots.share(share)
            (made := LengthPlan(self.costs, slots, self.caps, batching, seed, self.tokens, classes)).share(share)
            return made

        plan: Plan
        scales = [1.0]
        warnings = [dropped_warning(dropped, len(kept))]
        if len(stages) > 1:
            plan = StagedPlan(list(stages), stage_plan, self.caps.row_multiple, store.tell)
            scales = plan.repeats
            warnings.append(plan.note())
        else:
            plan = stage_plan(0, 1)
        self._require_small_batches(lambda: plan.costliest(1))
        shares, reports = {}, []
        for number, scale in enumerate(scales):
            when, scaled = f" from epoch {list(stages)[number]}" * (len(stages) > 1), ratios[number] * scale
            shares["group", when] = shares_by([stratum.group for stratum in strata], strata, sizes, scaled)
            shares["source", when] = shares_by([stratum.split for stratum in strata], strata, sizes, scaled)
            table = share_table(shares["group", when], self.unit, self.unit_length)
            reports.append(f"Training mix{when}, with alpha={mixes[number].alpha:g}:\n{table}")
        training = Training(
            plan,
            rows,
            self.lengths,
            "\n\n".join(reports),
            " ".join(filter(None, warnings)) or None,
            shares,
            row_multiple=self.caps.row_multiple,
        )
        if strayed:
            training = training.corrected_in(2, "epochs can differ from data.mixing.epoch_hours in length", version)
        if were_misnamed:
            training = training.corrected_in(3, "mix misreads a language with a hyphen in its name", version)
        return training

    def default_cap_refusal(self, rules: Mapping[str, np.ndarray], whole_lengths: np.ndarray) -> str | None:
        """Returns a refusal if the cap on cost drops much of what the user's own limits keep."""
        cap = self.caps.cost
        if not cap or self.costs.max() <= cap:
            return None
        # The cap's own rule is the first.
        is_dropped, *others = self.too_long.values()
        is_wanted = ~np.any([np.zeros_like(is_dropped), *others, *rules.values()], axis=0)
        rows = np.flatnonzero(is_wanted & is_dropped)
        share = self.lengths[rows].sum(dtype=float) / max(self.lengths[is_wanted].sum(dtype=float), 1)
        if share <= MOST_SHARE_DROPPED_BY_DEFAULT:
            return None
        name = "max_tokens"
        unit = 1
        if self.unit == "hours":
            name = "max_seconds"
            unit = TICKS_PER_SECOND
        costliest = int(rows[self.costs[rows].argmax()])
        # Padding and augmentation count against the cap, and not against the filter.
        below_all = min(cap, int(whole_lengths[rows].min()) - 1) // unit
        return (
            f"{len(rows):,} training row(s), with {share:.0%} of the data, do not fit in a batch at the default "
            f"data.batching.{name}={cap // unit}. The longest is {self.corpus.describe(costliest)}. To train on them, "
            f"cut them shorter or set data.batching.{name}={math.ceil(self.costs[costliest] / unit)}. To leave them "
            f"out, set data.filter.{name}={max(below_all, 1)}."
        )

    def evaluation(self, excluded: np.ndarray | None = None) -> Evaluation:
        name, warnings = self.corpus.tables[0].name, [exclusion_note(self.corpus, excluded)]
        rows = np.arange(len(self.costs)) if excluded is None else np.flatnonzero(~excluded)
        if counts := {reason: count for reason, broken in self.too_long.items() if (count := int(broken[rows].sum()))}:
            warnings.append(f"{name} has rows that are too long, but are still served whole: {list_dropped(counts)}.")
        tokens = self.tokens if self.caps.counts_tokens else None
        orders = evaluation_batches(self.costs, rows, self.caps, tokens)
        self._require_small_batches(lambda: orders)
        return Evaluation(orders, " ".join(warnings).strip())

    def _require_small_batches(self, orders: Callable[[], Sequence[WorkOrder]]) -> None:
        """The batches are looked at only if the caps allow one that is too large."""
        longest = int(self.lengths.max(initial=0))
        allowed = min(self.caps.cost or math.inf, self.caps.rows_within(0) * longest)
        if self.unit == "hours" and allowed > ticks(MAX_BATCH_SECONDS):
            for order in orders():
                require_small_batch(len(order.rows), self.lengths[order.rows].max() / TICKS_PER_SECOND)


def require_small_batch(rows: int, seconds: float) -> None:
    """Refuses a batch before its rows fill the memory. A single row has a limit of its own."""
    if rows > 1 and rows * seconds > MAX_BATCH_SECONDS:
        raise SettingsError(
            f"A batch would hold {rows:,} rows of up to {seconds:g} s, which is over {MAX_BATCH_SECONDS // 3600} "
            "hours. Lower data.batching.max_seconds or max_rows."
        )


def exclusion_note(corpus: Corpus, excluded: np.ndarray | None) -> str:
    """Says how many rows an evaluation set leaves out, and refuses one that has none left."""
    if excluded is None or not excluded.any():
        return ""
    name = corpus.tables[0].name
    if excluded.all():
        raise SettingsError(
            f"data.filter.exclude lists all {len(excluded)} row(s) of {name}, so it has nothing to evaluate. "
            "Remove some of its ids from that file, or stop using this set."
        )
    return f"{name} leaves out {excluded.sum()} row(s) that are listed in data.filter.exclude."


def rows_per_batch(batching: Batching, seconds: float, step_seconds: float, subject: str) -> int:
    """Returns how many rows of one length a batch may hold. `subject` names such a row in the error message."""
    cost = int(batching.padded_lengths(np.array([ticks(seconds)]), step_seconds * TICKS_PER_SECOND)[0])
    cap = ticks(batching.max_seconds) if batching.max_seconds else None
    if cost > (cap or cost) or seconds > (batching.pad_to_seconds or seconds):
        raise SettingsError(f"{subject} exceeds data.batching.max_seconds or pad_to_seconds. Raise that limit.")
    return Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1).rows_within(cost)


def window_batches(counts: np.ndarray, batch_rows: int, seconds: float) -> Sequence[WorkOrder]:
    """Batches each row once for each of its windows, in order. A draw's number is then its window's index."""
    total = counts.sum(dtype=float)
    require_plannable(total, len(counts), MAX_WINDOWS_PER_ROW, "A set's windows", "Set their starts further apart.")
    require_small_batch(min(batch_rows, int(total)), seconds)
    rows = np.arange(len(counts)).repeat(counts)
    return cut(rows, np.array(Bucket(len(rows), batch_rows).batch_sizes()), epoch=0)


def dropped_warning(dropped: Mapping[str, int], total: int) -> str | None:
    return f"Dropped {sum(dropped.values())} of {total} training rows: {list_dropped(dropped)}." if dropped else None


def duration_rules(lengths: np.ndarray, limits: Filter) -> dict[str, np.ndarray]:
    rules = {}
    if limits.min_seconds is not None:
        rules[f"shorter than data.filter.min_seconds={limits.min_seconds:g}"] = lengths < ticks(limits.min_seconds)
    if limits.max_seconds is not None:
        rules[f"longer than data.filter.max_seconds={limits.max_seconds:g}"] = lengths > ticks(limits.max_seconds)
    return rules


def token_rules(tokens: np.ndarray, limits: Filter) -> dict[str, np.ndarray]:
    most = limits.max_tokens
    return {f"with more tokens than data.filter.max_tokens={most}": tokens > most} if most else {}


def _strata(corpus: Corpus, kept: np.ndarray, mixing: Mixing) -> tuple[list[Stratum], list[Stratum]]:
    """Returns the strata, and the same rows under the names that plans before version 3 gave them."""
    if mixing.columns and not any(table.column_for(mixing.by) for table in corpus.tables):
        raise SettingsError(
            f"data.mixing.by is {mixing.by!r}, but no training manifest has such a column. Set it to language, "
            "split or the name of a column."
        )
    found = []
    for table, start in zip(corpus.tables, corpus.starts, strict=False):
        for pair, rows in _groups(table, narrowed(np.flatnonzero(kept[start : start + len(table)])), mixing.by):
            found.append((table.name, pair, narrowed(np.add(rows, start, dtype=np.int64))))
    spellings = Counter(map(_spelled, {pair for _, pair, _ in found}))
    strata, earlier = [], []
    for split, (source, target), rows in found:
        spelled = _spelled((source, target)) or f"split {split}"
        names = [(split, "a split"), (short_name(Path(split)), "a split's file")]
        old_target = spelled.rpartition("-")[2] if mixing.by == "language" else spelled
        earlier.append(Stratum(spelled, rows, split, (*names, (spelled, ""), (old_target, ""))))
        # The pair of zh and CN is not the language zh-CN.
        group = f"{source}>{target}" if source and spellings[spelled] > 1 else spelled
        if target:
            names.append((target, "a target language" if mixing.by == "language" else f"a {mixing.by}"))
        if source or not target:
            names += [(name, f"the group {group}") for name in {spelled, group}]
        strata.append(Stratum(group, rows, split, tuple(names)))
    return strata, earlier


def _spelled(pair: tuple[str, str]) -> str:
    return "-".join(pair) if pair[0] else pair[1]


def _mix_of(strata: Sequence[Stratum], weighted: set[str]) -> tuple[int, list[list[str]]]:
    """All that a mix takes from the names of the strata."""
    return len({stratum.group for stratum in strata}), [stratum.named_among(weighted) for stratum in strata]


def _groups(table: Table, rows: np.ndarray, by: str) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """Yields each group's source and target language, and its rows. Any other column stands in for the target."""
    columns = ["", ""]
    if by == "language":
        columns = ["source_language", "target_language"]
    elif by != "split":
        columns = ["", table.column_for(by) or ""]
    sources, source_names = table.categories(columns[0])
    targets, target_names = table.categories(columns[1])
    pair_count = len(source_names) * len(target_names)
    if not len(rows):
        return
    if pair_count == 1:
        yield (source_names[0], target_names[0]), rows
        return
    # Only the pairs that occur are named, since there may be as many languages as rows.
    kind = np.min_scalar_type(pair_count)
    codes = (sources.astype(kind) * kind.type(len(target_names)) + targets.astype(kind))[rows]
    order = np.argsort(codes, kind="stable")
    codes, rows = codes[order], rows[order]
    edges = np.flatnonzero(codes[1:] != codes[:-1]) + 1
    for start, stop in itertools.pairwise([0, *edges.tolist(), len(rows)]):
        source, target = divmod(int(codes[start]), len(target_names))
        yield (source_names[source], target_names[target]), rows[start:stop]
