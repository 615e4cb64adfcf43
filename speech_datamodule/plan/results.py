"""The results of planning: the batches of training or of an evaluation set, and what to tell the user."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.plan.mixing import Share
from speech_datamodule.plan.orders import Plan, WorkOrder
from speech_datamodule.plan.partners import Pool


@dataclasses.dataclass(frozen=True)
class Training:
    """A training plan, the rows that it draws from, and what the user should be told about it."""

    plan: Plan
    rows: np.ndarray
    lengths: np.ndarray
    report: str
    warning: str | None = None
    # Keyed by two phrases for reports: what the rows are grouped by, and from which epoch.
    shares: Mapping[tuple[str, str], Mapping[str, Share]] = dataclasses.field(default_factory=dict)
    # The earliest PLAN_VERSION that gives this plan.
    version: int = 1
    # Where a batch is split among ranks, its parts keep a multiple of this many rows.
    row_multiple: int = 1
    # What `lengths` counts, and what the shares do. Both are keys of `UNITS`.
    unit: str = "hours"
    unit_of_shares: str = "hours"
    # Any further numbers of each row that decide the plan.
    measures: Sequence[np.ndarray] = ()
    partners: Mapping[str, Pool] = dataclasses.field(default_factory=dict)
    # Each table's `JoinedSpans`, if a row that is drawn stands for a window of several.
    joined: Sequence[Any] = ()

    def corrected_in(self, version: int, fault: str, planned_by: int) -> "Training":
        """Notes that plans before `version` have a fault with these settings, which a resumed run may have kept."""
        if planned_by >= version:
            return dataclasses.replace(self, version=max(self.version, version))
        note = (
            f"This run was started with an earlier release, whose {fault}. It keeps that plan so that it resumes "
            "exactly. To switch to the corrected plan, change data.seed and set data.on_change=continue."
        )
        return dataclasses.replace(self, warning=f"{self.warning or ''} {note}".strip())


@dataclasses.dataclass(frozen=True)
class Evaluation:
    orders: Sequence[WorkOrder]
    warning: str | None = None
    partners: Mapping[str, Pool] = dataclasses.field(default_factory=dict)
