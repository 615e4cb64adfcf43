"""Turns what a task says about a split's rows into batches: filters, then mixing, then caps."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.formats.mapping import missing_audio
from speech_datamodule.pipeline.costs import Costs, duration_rules, exclusion_note, token_rules, window_batches
from speech_datamodule.pipeline.mixed_plan import plan_training
from speech_datamodule.pipeline.partner_pools import pools_of
from speech_datamodule.pipeline.split import EarlierStages, Split
from speech_datamodule.pipeline.task_tokens import TaskTokens
from speech_datamodule.pipeline.unknown_tokens import MOST_SHARE_OF_ROWS, mask_of
from speech_datamodule.plan.batching import TICKS_PER_SECOND, Caps, ticks
from speech_datamodule.plan.filtering import apply_rules
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.reporting import name_some

_LONGEST_PLANNED_SECONDS = 1e9
_MOST_ROWS_UNCAPPED = 1000
_CAP_OF_UNIT = {"hours": "max_seconds", "tokens": "max_tokens"}


class Planner:
    """Plans the batches of one split. `Task.plan_batches` is given one, and returns what one of its methods gives.

    Members: `by_length`, `needs_tokens`, `count_tokens`, `by_tokens`, `in_windows`, `rows_per_batch`, `filter_rules`,
    `kept_rows`, `sparing_bad_rows`, `corrects`.

    Example:
        def plan_batches(self, split, planner):
            is_quiet = np.array(split.column("loudness"), dtype=float) < -40
            return planner.by_length(self.lengths(split), drop={"too quiet": is_quiet})
    """

    def __init__(
        self, split: Split, stages: EarlierStages, version: int, task_tokens: Callable[[], TaskTokens] | None
    ) -> None:
        self._split = split
        self._task_tokens = task_tokens
        self._stages = stages
        self._reader = stages.reader
        self._config = stages.reader.config
        self._memo = Memo.for_rows(self._config.cache, len(split))
        self._version = version
        self._corrected: list[str] = []

    def by_length(
        self,
        seconds: Any = None,
        *,
        tokens: np.ndarray | None = None,
        drop: Mapping[str, np.ndarray] | None = None,
        filtered_tokens: np.ndarray | None = None,
        rounds_up: bool = False,
        pads_partners_apart: bool = False,
        drawn: np.ndarray | None = None,
    ) -> Training | Evaluation:
        """Batches rows of similar length, under the caps in `data.batching`. Training is also filtered and mixed.

        Args:
            seconds: What each row takes up in a batch. None is the whole row.
            tokens: Each row's number of tokens, which is needed if `needs_tokens` is true. None asks `Task.tokens`.
            drop: Masks of further rows to leave out of training. A key is the reason that the log gives.
            filtered_tokens: The numbers that `filter.max_tokens` applies to, if they are not `tokens`.
            rounds_up: Whether the features may have one frame more than fits whole in a row.
            pads_partners_apart: Whether the cap must hold for the longest row plus the batch's longest partners, and
                not only for each row plus its own. Batches then have partners of similar length too.
            drawn: A mask of the rows to draw, if `load` serves others with them. They must fit the caps. None is all.
        """
        if tokens is not None:
            tokens = self._whole_numbers(tokens, "tokens")
        elif self.needs_tokens and (self._task_tokens or self._split.is_training):
            tokens = self.count_tokens()
        costs = dataclasses.replace(self._costs(seconds, tokens, rounds_up), is_drawn=drawn)
        if not self._split.is_training:
            return self._evaluation(self._with_partners(costs, {}, pads_partners_apart))
        for reason, is_too_long in costs.too_long.items():
            if drawn is not None and (is_too_long & drawn).any():
                row = self._split.corpus.describe(int(np.argmax(is_too_long & drawn)))
                raise SettingsError(f"{row} is joined into a window {reason}. Raise that, or make the windows shorter.")
        rules = self._rules(costs, tokens if filtered_tokens is None else filtered_tokens, drop)
        return self._training(self._with_partners(costs, rules, pads_partners_apart), rules)

    def kept_rows(
        self, *, tokens: np.ndarray | None = None, drop: Mapping[str, np.ndarray] | None = None, rounds_up: bool = False
    ) -> np.ndarray:
        """Returns a mask of the rows that `by_length` would serve, if each were whole and had no partners.

        Args:
            tokens: As for `by_length`.
            drop: As for `by_length`.
            rounds_up: As for `by_length`.
        """
        excluded = self._split.excluded
        if not self._split.is_training:
            return np.ones(len(self._split), bool) if excluded is None else ~excluded
        costs = self._costs(None, tokens, rounds_up)
        return apply_rules(len(self._split), {**self._rules(costs, tokens, drop), **costs.too_long})[0]

    @property
    def needs_tokens(self) -> bool:
        """Whether the settings cap, group, mix or filter this split by its tokens."""
        if self._split.is_training:
            config = self._config
            return bool(config.filter.max_tokens) or config.batching.needs_tokens or config.mixing.unit == "tokens"
        return self._config.batching.caps_tokens

    def count_tokens(self) -> np.ndarray:
        """Returns what the task's `tokens` gives for each row. It is computed on the workers, and cached."""
        if self._task_tokens is None:
            raise SettingsError(
                "The plan needs each row's number of tokens. Give your task a method tokens(row), or pass tokens= to "
                "planner.by_length."
            )
        return self._task_tokens().counts()

    def by_tokens(
        self,
        lengths: np.ndarray,
        seconds: Any = None,
        *,
        padded_seconds: Any = None,
        drop: Mapping[str, np.ndarray] | None = None,
        may_pack: bool = True,
    ) -> Training | Evaluation:
        """Batches rows by their tokens, under `batching.max_tokens`. `pad_to_multiple` then counts tokens too.

        Args:
            lengths: Each row's number of tokens.
            seconds: How much audio each row has in all, for `data.filter` and for mixing in hours. None is no audio.
            padded_seconds: What each row's audio takes up against `batching.max_seconds`. None is `seconds`.
            drop: Masks of further rows to leave out of training. A key is the reason that the log gives.
            may_pack: False plans for padded batches, even with `batching.packed`. Their sums keep to the caps too.
        """
        batching = self._config.batching
        if not may_pack:
            batching = dataclasses.replace(batching, packed=False, fixed_length=False)
        costs = Costs.in_tokens(self._split.corpus, self._memo, self._whole_numbers(lengths, "lengths"), batching)
        if seconds is not None:
            audio = self._as_ticks(seconds)
            costs = costs.with_audio(
                audio, audio if padded_seconds is None else self._as_ticks(padded_seconds), batching
            )
        self._require_a_cap(costs)
        if not self._split.is_training:
            return self._with_partners(costs, {}).evaluation(self._split.excluded)
        rules = token_rules(costs.lengths, self._config.filter) | self._unknown_token_rules()
        if isinstance(self._reader, SpeechReader):
            rules = self._reader.left_out.by_reason(self._split.corpus) | rules
        if costs.audio is not None:
            # A row of text alone is not too short.
            for reason, broken in duration_rules(costs.audio, self._config.filter).items():
                rules[reason] = broken & (costs.audio > 0)
        rules |= self._masks({} if drop is None else drop)
        return self._training(self._with_partners(costs, rules), rules)

    def in_windows(self, counts: np.ndarray, seconds: float, subject: str = "A window") -> Evaluation:
        """Serves each row of an evaluation set once for each of its windows.

        `draw.number` counts all the set's windows. So a window's place in its row is that, less the sum of the counts
        of the rows before. Work those sums out in `for_split`.

        Args:
            counts: Each row's number of windows, which must be 0 for an excluded row.
            seconds: The length of a window.
            subject: What an error calls a window.
        """
        if self._config.partners:
            raise SettingsError("planner.in_windows cannot count data.partners in its batches. Use planner.by_length.")
        counts = self._whole_numbers(counts, "counts")
        excluded = self._split.excluded
        if excluded is not None and counts[excluded].any():
            raise SettingsError(
                "planner.in_windows was given windows for rows that are left out. Where split.excluded is not None, "
                "set counts[split.excluded] = 0."
            )
        orders = window_batches(counts, self.rows_per_batch(seconds, subject), seconds)
        return Evaluation(orders, exclusion_note(self._split.corpus, self._split.excluded))

    def rows_per_batch(self, seconds: float, subject: str = "A row") -> int:
        """Returns how many rows of one length a batch may hold, and refuses a length that fits in none.

        Args:
            seconds: That length.
            subject: What the error calls such a row.
        """
        batching = self._config.batching
        cost = int(batching.padded_lengths(np.array([ticks(seconds)]), self._step_seconds() * TICKS_PER_SECOND)[0])
        cap = ticks(batching.seconds_cap) if batching.seconds_cap else None
        if cost > (cap or cost) or seconds > (batching.pad_to_seconds or seconds):
            raise SettingsError(f"{subject} exceeds data.batching.max_seconds or pad_to_seconds. Raise that limit.")
        return Caps(cost=cap, rows=batching.max_rows, row_multiple=batching.row_multiple or 1).rows_within(cost)

    def filter_rules(self) -> dict[str, np.ndarray]:
        """Returns masks of the rows that `data.filter` drops for their id or their whole length, by reason."""
        return self._filter_rules(None)

    def sparing_bad_rows(self, rules: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the masks without the rows that cannot be measured. Those are counted as bad when they are read.

        Args:
            rules: Masks of rows to drop, by reason.
        """
        if not any(broken.any() for broken in rules.values()):
            return dict(rules)
        rows = self._split.audio.unmeasured()
        excluded = self._split.excluded
        if excluded is not None:
            rows = rows[~excluded[rows]]
        if not any(broken[rows].any() for broken in rules.values()):
            return dict(rules)
        if not self.corrects("limits on length drop unreadable rows as short"):
            return dict(rules)
        is_measured = np.ones(len(self._split), dtype=bool)
        is_measured[rows] = False
        return {reason: broken & is_measured for reason, broken in rules.items()}

    def corrects(self, fault: str) -> bool:
        """Whether to correct a fault of release 0.1.0's plans. A run that began with it keeps it, to resume exactly.

        Args:
            fault: What the warning about such a run says of its plan.
        """
        self._corrected.append(fault)
        return self._version >= 3 or not self._split.is_training

    def _rules(
        self, costs: Costs, tokens: np.ndarray | None, drop: Mapping[str, np.ndarray] | None
    ) -> dict[str, np.ndarray]:
        rules = self._filter_rules(costs) | self._unknown_token_rules()
        if tokens is not None:
            rules |= token_rules(tokens, self._config.filter)
        return self.sparing_bad_rows(rules | self._masks({} if drop is None else drop))

    def _filter_rules(self, costs: Costs | None) -> dict[str, np.ndarray]:
        corpus = self._split.corpus
        by_name = self._speech().left_out.by_reason(corpus)
        if self._config.filter.min_seconds is None and self._config.filter.max_seconds is None:
            return by_name
        lengths = self._split.audio.lengths()
        if not any(table.facts.lacks_audio for table in corpus.tables):
            return by_name | duration_rules(lengths, self._config.filter)
        # A row with no length of its own has the one that the task gives it. With none at all, it is not too short.
        is_unmeasured = corpus.without_audio() & (lengths == 0)
        if costs is not None and costs.unit == "hours":
            lengths = np.where(is_unmeasured, costs.lengths, lengths)
            is_unmeasured &= lengths == 0
        rules = duration_rules(lengths, self._config.filter)
        return by_name | {reason: broken & ~is_unmeasured for reason, broken in rules.items()}

    def _with_partners(self, costs: Costs, rules: Mapping[str, np.ndarray], are_padded_apart: bool = False) -> Costs:
        split = self._split
        # Text that is to be spoken has no audio to be a prompt.
        if not self._config.partners or split.corpus.tables[0].facts.is_text_only:
            return costs
        left_out = [*rules.values(), *costs.too_long.values()] if split.is_training else []
        if split.excluded is not None:
            left_out.append(split.excluded)
        pools = pools_of(split, costs, left_out, self._reader.share, needs_text=split.needs_targets)
        return costs.with_partners(pools, are_padded_apart=are_padded_apart)

    def _with_corrections(self, training: Training) -> Training:
        for fault in self._corrected:
            training = training.corrected_in(3, fault, self._version)
        return training

    def _speech(self) -> SpeechReader:
        assert isinstance(self._reader, SpeechReader)
        return self._reader

    def _step_seconds(self) -> float:
        front_end = self._stages.front_end
        return front_end.config.step_seconds if front_end else self._speech().step_seconds()

    def _costs(self, seconds: Any, tokens: np.ndarray | None, rounds_up: bool) -> Costs:
        lengths = self._split.audio.lengths() if seconds is None else self._as_ticks(seconds)
        batching = self._config.batching
        step = self._step_seconds()
        stretch = 1.0
        if self._stages.front_end and self._split.is_training:
            stretch = self._stages.front_end.config.stretches()[1]
        spare = 0.0
        if rounds_up and batching.fixed_length:
            spare = step
        if rounds_up and batching.max_joint_size and self.corrects("batches can exceed data.batching.max_joint_size"):
            spare = step
        if tokens is not None and not lengths.any():
            # With no audio, rows of similar numbers of tokens belong together.
            costs = Costs.in_tokens(self._split.corpus, self._memo, tokens, batching)
        else:
            costs = Costs.in_seconds(self._split.corpus, self._memo, lengths, batching, step, stretch, spare)
            costs = costs if tokens is None else costs.with_targets(tokens, batching, step)
        self._require_a_cap(costs)
        return costs

    def _require_a_cap(self, costs: Costs) -> None:
        """The default cap is on seconds, and would put all the rows that have none into one batch."""
        caps = costs.caps
        if caps.rows or caps.tokens or not self._config.batching.seconds_cap:
            return
        uncapped = len(costs.costs)
        if caps.cost:
            uncapped = int(np.count_nonzero(costs.costs[costs.corpus.without_audio()] == 0))
        if uncapped > _MOST_ROWS_UNCAPPED:
            tables = costs.corpus.tables
            message = (
                f"{uncapped:,} rows of {name_some(table.manifest for table in tables)} have no audio, so "
                "data.batching.max_seconds cannot size their batches. Set data.batching.max_rows, or give the task a "
                "method tokens(row) and set data.batching.max_tokens. For lists of clips, have its `lengths` return "
                "split.clip_seconds(column)."
            )
            silent = next((table for table in tables if not table.has_audio), None)
            if silent is not None:
                message += f"\nIf the rows should have audio: {missing_audio(silent)}"
            raise SettingsError(message)

    def _whole_numbers(self, given: Any, argument: str) -> np.ndarray:
        values = np.asarray(given)
        if values.dtype.kind == "f" and (values % 1 == 0).all():
            values = values.astype(np.int64)
        if values.shape != (len(self._split),) or values.dtype.kind not in "iu" or values.min(initial=0) < 0:
            raise SettingsError(
                f"The planner's `{argument}` is {values.dtype} of shape {values.shape}. Give a whole number of 0 or "
                f"more for each of the {len(self._split)} rows."
            )
        return values

    def _masks(self, given: Any) -> dict[str, np.ndarray]:
        if not isinstance(given, Mapping):
            raise SettingsError('The planner\'s `drop` needs a reason for each mask, as in {"too quiet": is_quiet}.')
        masks = {reason: np.asarray(mask) for reason, mask in given.items()}
        for reason, mask in masks.items():
            if mask.shape != (len(self._split),) or mask.dtype != bool:
                raise SettingsError(
                    f"The planner's drop[{reason!r}] is {mask.dtype} of shape {mask.shape}. Give True or False for "
                    f"each of the {len(self._split)} rows."
                )
        return masks

    def _as_ticks(self, given: Any) -> np.ndarray:
        seconds = np.asarray(given, dtype=np.float64)
        rows = len(self._split)
        if seconds.shape != (rows,) or not ((seconds >= 0) & (seconds <= _LONGEST_PLANNED_SECONDS)).all():
            raise SettingsError(
                f"The task's lengths returned an array of shape {seconds.shape} for {rows} rows. Return one number of "
                "seconds for each row, which is finite and not negative."
            )
        return self._memo.lasting(_in_ticks, seconds)

    def _unknown_token_rules(self) -> dict[str, np.ndarray]:
        """Applies data.filter.unknown_tokens. Returns the rows to drop, by reason."""
        if not self._stages.tokenizers:
            return {}
        split = self._split
        found = self._stages.tokenizers.unknown_rows(split.corpus, "training")
        choice = self._config.filter.unknown_tokens
        if choice == "drop":
            return {"with unknown tokens": split._spread(mask_of(found, split.kept.corpus))}
        for are_too_many, description in (finding for one in found for finding in one.findings()):
            if are_too_many and choice == "refuse":
                split.refuse(
                    f"{description} Training allows {MOST_SHARE_OF_ROWS:.0%}. To leave such rows out, set "
                    "data.filter.unknown_tokens=drop, or to train on them data.filter.unknown_tokens=keep."
                )
            else:
                self._reader.notices.tell(description, is_warning=choice == "refuse")
        return {}

    def _training(self, costs: Costs, rules: Mapping[str, np.ndarray]) -> Training:
        costs = costs.shared(self._reader.share)
        training = plan_training(costs, rules, self._reader, self._version)
        has_default_cap = self._config.has_default_cap and self._config.default_cap == _CAP_OF_UNIT[costs.unit]
        if has_default_cap and len(training.rows) < len(self._split):
            whole_lengths = self._split.audio.lengths if costs.unit == "hours" else lambda: costs.lengths
            self._split.refuse(costs.default_cap_refusal(rules, whole_lengths))
        return training

    def _evaluation(self, costs: Costs) -> Evaluation:
        excluded = self._split.excluded
        evaluation = costs.evaluation(excluded)
        most = self._stages.front_end.config.most_seconds if self._stages.front_end else None
        if not most or costs.unit != "hours":
            return evaluation
        is_long = costs.lengths > ticks(most)
        rows = np.flatnonzero(is_long if excluded is None else is_long & ~excluded)
        if not len(rows):
            return evaluation
        remedy = f"To predict them in windows, set data.windows.seconds={most:g}."
        if self._split.needs_targets:
            remedy = f'Cut them into segments, or leave them out: give their Source where="seconds <= {most:g}".'
        self._split.refuse(
            f"{costs.corpus.describe(int(rows[0]))} lasts {costs.lengths[rows[0]] / TICKS_PER_SECOND:g} s, and is "
            f"the first of {len(rows):,} row(s) over data.batching.pad_to_seconds={most:g}. Whisper's encoder takes "
            f"no longer batch. {remedy}"
        )
        return dataclasses.replace(evaluation, warning=None)


def _in_ticks(seconds: np.ndarray) -> np.ndarray:
    return np.rint(seconds * TICKS_PER_SECOND).astype(np.int64)
