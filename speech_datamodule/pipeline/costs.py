"""What each row costs in a batch, and the batches of an evaluation set that follow from that."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from speech_datamodule.config.options import require_plannable
from speech_datamodule.plan.batching import TICKS_PER_SECOND, Batching, Caps, ticks
from speech_datamodule.plan.buckets import Bucket
from speech_datamodule.plan.dealing import evaluation_batches
from speech_datamodule.plan.filtering import Filter, list_dropped
from speech_datamodule.plan.orders import WorkOrder, cut
from speech_datamodule.plan.packed import evaluation_packs
from speech_datamodule.plan.partners import Pool, lacking_rules
from speech_datamodule.plan.results import Evaluation
from speech_datamodule.plan.token_caps import partner_classes
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_BATCH_SECONDS, MAX_WINDOWS_PER_ROW
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.shared_arrays import ShareArray

MOST_SHARE_DROPPED_BY_DEFAULT = 0.05
_OVERHANG_SECONDS = 0.025


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """A corpus's lengths, what each row costs once padded, and the caps, all in one unit."""

    corpus: Corpus
    memo: Memo
    lengths: np.ndarray
    costs: np.ndarray
    caps: Caps
    too_long: Mapping[str, np.ndarray]
    # "hours" if the lengths are in ticks, or else "tokens".
    unit: str
    is_packed: bool
    # Where the lengths are in tokens, the ticks of each row's audio, if the rows have any.
    audio: np.ndarray | None = None
    # The length of each row's target, where the settings need it.
    tokens: np.ndarray | None = None
    # Each name's partners. `costs` and `tokens` count them, unless they are padded `apart` from the rows.
    partners: Mapping[str, Pool] = dataclasses.field(default_factory=dict)
    apart: np.ndarray | None = None
    tokens_apart: np.ndarray | None = None
    # The rows that are drawn, if some are served with others.
    is_drawn: np.ndarray | None = None

    @classmethod
    def in_seconds(
        cls,
        corpus: Corpus,
        memo: Memo,
        lengths: np.ndarray,
        batching: Batching,
        step_seconds: float,
        stretch: float,
        spare_seconds: float,
    ) -> "Costs":
        cap = ticks(batching.seconds_cap) if batching.seconds_cap else None
        if batching.packed and batching.pad_to_multiple:
            # A pack is padded once, at its end.
            cap = cap and max(cap - cap % ticks(batching.pad_to_multiple * step_seconds), 1)
            batching = dataclasses.replace(batching, pad_to_multiple=None)
        # The caps are left out, so that trying other caps does not put the same costs in the cache again.
        padding = Batching(
            max_seconds=None,
            pad_to_seconds=batching.pad_to_seconds,
            pad_to_multiple=batching.pad_to_multiple,
            quadratic_seconds=batching.quadratic_seconds,
        )
        costs, is_over_fixed = memo.lasting(_padded, lengths, padding, step_seconds, stretch, spare_seconds)
        too_long = {f"longer than data.batching.max_seconds={batching.max_seconds:g}": costs > cap} if cap else {}
        if is_over_fixed is not None:
            too_long[f"longer than data.batching.pad_to_seconds={batching.pad_to_seconds:g}"] = is_over_fixed
        caps = Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1)
        return cls(
            corpus=corpus,
            memo=memo,
            lengths=lengths,
            costs=costs,
            caps=caps,
            too_long=too_long,
            unit="hours",
            is_packed=batching.packed,
        )

    @classmethod
    def in_tokens(cls, corpus: Corpus, memo: Memo, lengths: np.ndarray, batching: Batching) -> "Costs":
        cap = batching.max_tokens
        multiple = batching.pad_to_multiple or 1
        costs = lengths
        if batching.packed and cap:
            # A pack is padded once, at its end.
            cap = max(cap - cap % multiple, 1)
        elif multiple > 1:
            costs = memo.lasting(_rounded_up, lengths, multiple)
        return cls(
            corpus=corpus,
            memo=memo,
            lengths=lengths,
            costs=costs,
            caps=Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1),
            too_long={f"longer than data.batching.max_tokens={batching.max_tokens}": costs > cap} if cap else {},
            unit="tokens",
            is_packed=batching.packed,
        )

    def with_audio(self, audio: np.ndarray, padded: np.ndarray, batching: Batching) -> "Costs":
        """Adds the cap on seconds to costs in tokens. `audio` and `padded` are in ticks."""
        costs = dataclasses.replace(self, audio=audio)
        if not batching.seconds_cap or not padded.any():
            return costs
        cap = ticks(batching.seconds_cap)
        too_long = {
            **self.too_long,
            f"with more audio than data.batching.max_seconds={batching.seconds_cap:g}": padded > cap,
        }
        return dataclasses.replace(costs._also_capped(padded, cap), too_long=too_long)

    def for_batches(self) -> "Costs":
        """Returns costs that packing can add up, which stand for the cap on tokens too."""
        if not (self.is_packed and self.caps.tokens and self.tokens is not None):
            return self
        costs = self._also_capped(self.tokens, self.caps.tokens)
        return dataclasses.replace(costs, caps=dataclasses.replace(costs.caps, tokens=None))

    def measure(self, unit: str) -> np.ndarray | None:
        """Returns how much of that unit each row has, if that is known."""
        if unit == "rows":
            return np.broadcast_to(np.int8(1), len(self.lengths))
        if unit == self.unit:
            return self.lengths
        return self.audio if unit == "hours" else self.tokens

    def _also_capped(self, amounts: np.ndarray, cap: int) -> "Costs":
        """A row then costs the greater of its shares of the two caps, so one cap keeps to both."""
        own_cap = self.caps.cost
        if own_cap is None:
            return dataclasses.replace(self, costs=amounts, caps=dataclasses.replace(self.caps, cost=cap))
        return dataclasses.replace(self, costs=self.memo.lasting(_greater_shares, self.costs, own_cap, amounts, cap))

    def with_targets(self, tokens: np.ndarray, batching: Batching, step_seconds: float) -> "Costs":
        tokens = self.memo.lasting(_widened, tokens)
        too_long = dict(self.too_long)
        joint = None
        if most := batching.max_tokens:
            too_long[f"with more tokens than data.batching.max_tokens={most}"] = tokens > most
        if most := batching.max_joint_size:
            joint = round(most * step_seconds * TICKS_PER_SECOND)
            is_larger = self.memo.lasting(_products_exceed, self.costs, tokens, joint)
            too_long[f"larger than data.batching.max_joint_size={most}"] = is_larger
        caps = dataclasses.replace(self.caps, tokens=batching.max_tokens, joint=joint)
        return dataclasses.replace(self, tokens=tokens, too_long=too_long, caps=caps)

    def capped_sizes(self) -> tuple[np.ndarray | None, int | None]:
        """Returns the size of each row that matters most to the caps, and its cap. Both are None if none does."""
        packed = self.for_batches()
        if packed.caps.cost or packed.caps.joint:
            return packed.costs, packed.caps.cost
        return (packed.tokens, packed.caps.tokens) if packed.caps.tokens else (None, None)

    def with_partners(self, pools: Mapping[str, Pool], *, are_padded_apart: bool) -> "Costs":
        """Each row then costs as much more as its partners may."""

        def most(values: np.ndarray) -> np.ndarray:
            return np.sum([pool.most(values) for pool in pools.values()], axis=0)

        extra = most(self.costs)
        costs = self.costs + extra
        tokens = None if self.tokens is None else self.tokens + most(self.tokens)
        is_over = costs > (self.caps.cost or math.inf)
        if tokens is not None:
            is_over |= tokens > (self.caps.tokens or math.inf)
            is_over |= costs.astype(float) * tokens > (self.caps.joint or math.inf)
        too_long = {**self.too_long, "that with their partners do not fit the caps in data.batching": is_over}
        if are_padded_apart and not self.is_packed:
            further = None if self.tokens is None else most(self.tokens)
            return dataclasses.replace(self, too_long=too_long, partners=pools, apart=extra, tokens_apart=further)
        return dataclasses.replace(self, costs=costs, tokens=tokens, too_long=too_long, partners=pools)

    def in_partner_classes(self, rows: np.ndarray, *, has_one_class: bool = False) -> "Costs":
        """Rounds what is padded apart up to the longest in a class, whose rows then share batches."""
        if self.apart is None:
            return self
        cap = math.inf if has_one_class else self.caps.cost or math.inf
        apart = self.memo.lasting(partner_classes, self.costs, self.apart, rows, cap)
        if self.tokens is None or self.tokens_apart is None:
            return dataclasses.replace(self, apart=apart)
        longest, classes = np.unique(apart, return_inverse=True)
        most = np.zeros(len(longest), np.int64)
        np.maximum.at(most, classes[rows], self.tokens_apart[rows])
        return dataclasses.replace(self, apart=apart, tokens=self.tokens + most[classes])

    def shared(self, share: ShareArray) -> "Costs":
        lengths = share(self.lengths)
        costs = lengths if self.costs is self.lengths else share(self.costs)
        tokens = None if self.tokens is None else share(self.tokens)
        audio = None if self.audio is None else share(self.audio)
        return dataclasses.replace(self, lengths=lengths, costs=costs, tokens=tokens, audio=audio)

    def default_cap_refusal(
        self, rules: Mapping[str, np.ndarray], whole_lengths: Callable[[], np.ndarray]
    ) -> str | None:
        """Returns a refusal if the cap on cost drops much of what the user's own limits keep."""
        cap = self.caps.cost
        if not cap or self.costs.max() <= cap:
            return None
        # The cap's own rule is the first.
        is_dropped, *others = self.too_long.values()
        is_wanted = ~np.any([np.zeros_like(is_dropped), *others, *rules.values()], axis=0)
        rows = np.flatnonzero(is_wanted & is_dropped)
        share = self.lengths[rows].sum(dtype=float) / max(self.lengths.sum(dtype=float, where=is_wanted), 1)
        if share <= MOST_SHARE_DROPPED_BY_DEFAULT:
            return None
        name = "max_tokens"
        unit = 1
        if self.unit == "hours":
            name = "max_seconds"
            unit = TICKS_PER_SECOND
        costliest = int(rows[self.costs[rows].argmax()])
        # Padding and augmentation count against the cap, and not against the filter.
        below_all = min(cap, int(whole_lengths()[rows].min()) - 1) // unit
        return (
            f"{len(rows):,} training row(s), with {share:.0%} of the data, do not fit in a batch at the default "
            f"data.batching.{name}={cap // unit}. The longest is {self.corpus.describe(costliest)}. To train on them, "
            f"cut them shorter or set data.batching.{name}={math.ceil(self.costs[costliest] / unit)}. To leave them "
            f"out, set data.filter.{name}={max(below_all, 1)}."
        )

    def evaluation(self, excluded: np.ndarray | None = None) -> Evaluation:
        name = self.corpus.tables[0].name
        warnings = [exclusion_note(self.corpus, excluded)]
        is_kept = np.ones(len(self.costs), dtype=bool) if excluded is None else ~excluded
        for reason, lacking in lacking_rules(self.partners).items():
            count = int(np.count_nonzero(is_kept & lacking))
            is_kept &= ~lacking
            if not is_kept.any():
                raise SettingsError(f"{name} has only rows {reason}. Add rows to it, or change data.partners.")
            if count:
                warnings.append(f"{name} leaves out {count} row(s) {reason}.")
        rows = np.flatnonzero(is_kept if self.is_drawn is None else is_kept & self.is_drawn)
        if counts := {reason: count for reason, broken in self.too_long.items() if (count := int(broken[rows].sum()))}:
            warnings.append(f"{name} has rows that are too long, but are still served whole: {list_dropped(counts)}.")
        if self.is_packed:
            packed = self.for_batches()
            orders = evaluation_packs(packed.costs, rows, packed.caps)
        else:
            alike = self.in_partner_classes(rows, has_one_class=True)
            costs = alike.costs if alike.apart is None else alike.costs + alike.apart
            orders = evaluation_batches(costs, rows, self.caps, alike.tokens if self.caps.counts_tokens else None)
        self.require_small_batches(lambda: orders)
        return Evaluation(orders, " ".join(filter(None, warnings)), self.partners)

    def require_small_batches(self, orders: Callable[[], Sequence[WorkOrder]]) -> None:
        """The batches are looked at only if the caps allow one that is too large."""
        if self.unit != "hours":
            return
        longest = int(self.lengths.max(initial=0))
        allowed = min(self.caps.cost or math.inf, (self.caps.rows or sys.maxsize) * longest)
        for order in orders() if allowed > ticks(MAX_BATCH_SECONDS) else ():
            seconds = self.lengths[order.rows] / TICKS_PER_SECOND
            require_small_batch(len(order.rows), seconds.mean() if self.is_packed else seconds.max())


def _padded(
    lengths: np.ndarray, padding: Batching, step_seconds: float, stretch: float, spare_seconds: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each row's cost, and whether it can be longer than `pad_to_seconds`, if that is set."""
    longest = lengths
    if stretch != 1:
        # A declared number of frames leaves out the last window's overhang, which is stretched too.
        longest = np.ceil((lengths + ticks(_OVERHANG_SECONDS)) * stretch).astype(np.int64)
    with_spare = longest + ticks(spare_seconds) if spare_seconds else longest
    costs = padding.padded_lengths(with_spare, step_seconds * TICKS_PER_SECOND)
    if not padding.pad_to_seconds:
        return costs, None
    return costs, longest > ticks(padding.pad_to_seconds)


def _widened(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.int64)


def _rounded_up(lengths: np.ndarray, multiple: int) -> np.ndarray:
    return lengths.astype(np.int64) + -lengths % multiple


def _greater_shares(costs: np.ndarray, cost_cap: int, amounts: np.ndarray, cap: int) -> np.ndarray:
    # An amount that equals its cap must give exactly the other cap, so the division comes first.
    return np.maximum(costs, np.ceil(np.minimum(amounts / cap, 2) * cost_cap).astype(np.int64))


def _products_exceed(costs: np.ndarray, tokens: np.ndarray, limit: int) -> np.ndarray:
    return costs.astype(float) * tokens > limit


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
