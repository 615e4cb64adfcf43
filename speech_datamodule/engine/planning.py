"""Plans for corpora whose rows each have a length: filters, then mixing, then batches."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.splits import short_name
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.sampling.batching import TICKS_PER_SECOND, Batching, Caps, ticks
from speech_datamodule.sampling.buckets import Bucket
from speech_datamodule.sampling.dealing import evaluation_batches
from speech_datamodule.sampling.filtering import Filter, apply_rules, list_dropped
from speech_datamodule.sampling.mixing import (
    Mixing,
    Stratum,
    draw_count,
    draw_ratios,
    share_table,
    shares_by,
    total_lengths,
)
from speech_datamodule.sampling.orders import WorkOrder, cut
from speech_datamodule.sampling.plans import Evaluation, Training
from speech_datamodule.sampling.slots import PooledSlots, Slots, StratumSlots
from speech_datamodule.sampling.stages import StagedPlan
from speech_datamodule.sampling.token_caps import by_class_then_length, token_classes
from speech_datamodule.sampling.training import LengthPlan
from speech_datamodule.shared_arrays import ShareArray, narrowed

_OVERHANG_SECONDS = 0.025
_OLD_PLAN = (
    "This run was started with an earlier release, whose epochs can differ from data.mixing.epoch_hours in length. It "
    "keeps that plan so that it resumes exactly. To switch to the corrected plan, change epoch_hours a little and set "
    "data.on_change=new_epoch."
)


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
        cls, corpus: Corpus, lengths: np.ndarray, batching: Batching, step_seconds: float, stretch: float
    ) -> "Measured":
        longest = lengths
        if stretch != 1:
            # A declared number of frames leaves out the last window's overhang, which is stretched too.
            longest = np.ceil((lengths + ticks(_OVERHANG_SECONDS)) * stretch).astype(np.int64)
        costs = batching.padded_lengths(longest, step_seconds * TICKS_PER_SECOND)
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
        share: ShareArray,
    ) -> Training:
        """Plans training. `rules` marks the rows to drop, by reason. Arrays that the plan keeps go through `share`."""
        kept, dropped = apply_rules(len(self.lengths), {**rules, **self.too_long})
        rows, stages = share(narrowed(np.flatnonzero(kept))), mixing.stages()
        strata = _strata(self.corpus, kept, mixing)
        if len(stages) > 1:
            strata = [stratum._replace(rows=share(stratum.rows)) for stratum in strata]
        sizes, mixes = total_lengths(strata, self.lengths), list(stages.values())
        keys = [f"the weights of data.mixing.schedule at epoch {epoch}" for epoch in stages]
        keys[0] = "data.mixing.weights" if mixes[0].weights == mixing.weights else keys[0]
        ratios = [draw_ratios(strata, sizes, mix, key) for mix, key in zip(mixes, keys, strict=True)]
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

        plan = StagedPlan(list(stages), stage_plan, self.caps.row_multiple) if len(stages) > 1 else stage_plan(0, 1)
        shares, reports = {}, []
        for number, scale in enumerate(plan.scales if isinstance(plan, StagedPlan) else [1]):
            when, scaled = f" from epoch {list(stages)[number]}" * (len(stages) > 1), ratios[number] * scale
            shares["group", when] = shares_by([stratum.group for stratum in strata], strata, sizes, scaled)
            shares["source", when] = shares_by([stratum.aliases[0] for stratum in strata], strata, sizes, scaled)
            table = share_table(shares["group", when], self.unit, self.unit_length)
            reports.append(f"Training mix{when}, with alpha={mixes[number].alpha:g}:\n{table}")
        warnings = [dropped_warning(dropped, len(kept)), _OLD_PLAN if strayed and version < 2 else None]
        return Training(
            plan,
            rows,
            self.lengths,
            "\n\n".join(reports),
            " ".join(filter(None, warnings)) or None,
            shares,
            version=2 if strayed and version >= 2 else 1,
            row_multiple=self.caps.row_multiple,
        )

    def evaluation(self, excluded: np.ndarray | None = None) -> Evaluation:
        name, warnings = self.corpus.tables[0].name, []
        rows = np.arange(len(self.costs)) if excluded is None else np.flatnonzero(~excluded)
        if excluded is not None and not len(rows):
            raise SettingsError(
                f"data.filter.exclude lists all {len(excluded)} row(s) of {name}, so it has nothing to evaluate. "
                "Remove some of its ids from that file, or stop using this set."
            )
        if left_out := len(self.costs) - len(rows):
            warnings.append(f"{name} leaves out {left_out} row(s) that are listed in data.filter.exclude.")
        if counts := {reason: count for reason, broken in self.too_long.items() if (count := int(broken[rows].sum()))}:
            warnings.append(f"{name} has rows that are too long, but are still served whole: {list_dropped(counts)}.")
        tokens = self.tokens if self.caps.counts_tokens else None
        return Evaluation(evaluation_batches(self.costs, rows, self.caps, tokens), " ".join(warnings))


def rows_per_batch(batching: Batching, seconds: float, step_seconds: float, subject: str) -> int:
    """Returns how many rows of one length a batch may hold. `subject` names such a row in the error message."""
    cost = int(batching.padded_lengths(np.array([ticks(seconds)]), step_seconds * TICKS_PER_SECOND)[0])
    cap = ticks(batching.max_seconds) if batching.max_seconds else None
    if cost > (cap or cost) or seconds > (batching.pad_to_seconds or seconds):
        raise SettingsError(f"{subject} exceeds data.batching.max_seconds or pad_to_seconds. Raise that limit.")
    return Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1).rows_within(cost)


def window_batches(counts: np.ndarray, batch_rows: int) -> Sequence[WorkOrder]:
    """Batches each row once for each of its windows, in order. A draw's number is then its window's index."""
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


def _strata(corpus: Corpus, kept: np.ndarray, mixing: Mixing) -> list[Stratum]:
    if mixing.columns and not any(table.column_for(mixing.by) for table in corpus.tables):
        raise SettingsError(
            f"data.mixing.by is {mixing.by!r}, but no training manifest has such a column. Set it to language, "
            "split or the name of a column."
        )
    strata = []
    for table, start in zip(corpus.tables, corpus.starts, strict=False):
        for group, rows in _groups(table, narrowed(np.flatnonzero(kept[start : start + len(table)])), mixing.by):
            target = group.rpartition("-")[2] if mixing.by == "language" else group
            strata.append(
                Stratum(
                    group,
                    narrowed(np.add(rows, start, dtype=np.int64)),
                    (table.name, short_name(Path(table.name)), target),
                )
            )
    return strata


def _groups(table: Table, rows: np.ndarray, by: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each group's name and rows. Rows with no language form one group, named after their split."""
    if by != "language":
        codes, names = table.categories((by != "split" and table.column_for(by)) or "")
    else:
        (sources, source_names), (targets, target_names) = map(table.categories, ("source_language", "target_language"))
        codes = sources * len(target_names) + targets
        names = [f"{source}-{target}" if source else target for source in source_names for target in target_names]
    if len(names) == 1:
        parts = [rows]
    else:
        codes = codes.astype(np.min_scalar_type(len(names)))[rows]
        parts = np.split(
            rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes, minlength=len(names)))[:-1]
        )
    return ((name or f"split {table.name}", part) for name, part in zip(names, parts, strict=True) if len(part))
