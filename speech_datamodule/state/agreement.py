"""Checks that all ranks have the same data.

Each plans for itself, so a difference would silently lose or repeat rows.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed

from speech_datamodule.state.fingerprint import BETWEEN_RANKS, differences
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import RanksDifferError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.workers.ranks import Ranks, is_distributed, job_store

_MOST_DIFFERENCES_SHOWN = 4


def summarize_assets(assets: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a digest of each asset. Floats are kept separately, since CPUs can round statistics differently."""

    def summary(asset: Any) -> dict[str, Any]:
        floats: list[float] = []
        rest = json.loads(json.dumps(asset, skipkeys=True), parse_float=lambda text: floats.append(float(text)))
        return {"digest": digest(rest), "floats": floats}

    return {name: summary(asset) for name, asset in assets.items()}


def require_same_on_all_ranks(summary: dict[str, Any], strategy: Any) -> dict[str, Any]:
    """Returns the first rank's summary, or raises on every rank."""
    if not is_distributed():
        return summary
    first = strategy.broadcast(summary)
    found: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(found, _difference(first, summary))
    if any(found):
        ranks = {text: [rank for rank, own in enumerate(found) if own == text] for text in set(found) - {""}}
        raise _error(dict(sorted(ranks.items(), key=lambda item: item[1])), first_rank=0)
    return first


def require_same_as_first_rank_here(summary: dict[str, Any]) -> None:
    """Compares this rank with whichever got here first, and raises only on the ranks that differ.

    It is for loops that we do not control, where waiting for the other ranks could hang.
    """
    if (store := job_store()) is None:
        return
    rank = torch.distributed.get_rank()
    key, own = f"pass {store.add(f'passes of rank {rank}', 1)}", json.dumps(summary | {"rank": rank})
    first = json.loads(store.compare_set(key, "", own))
    if text := _difference(first, json.loads(own)):
        raise _error({text: [rank]}, first_rank=first["rank"])


def require_share_is_free(ranks: Ranks) -> None:
    """Raises if too many processes name this share, since another is then left out. It waits for no rank."""
    store = job_store()
    if store is None:
        return
    processes = torch.distributed.get_world_size()
    turn = store.add(f"shares named by rank {torch.distributed.get_rank()}", 1)
    takers = store.add(f"turn {turn}/takers of share {ranks.rank}", 1)
    if takers > -(-processes // ranks.world_size):
        raise RanksDifferError(
            f"{takers} of the {processes} processes have data.loader.rank={ranks.rank}, so some of the "
            f"{ranks.world_size} shares would never be served. Give each replica of the model its own rank, or unset "
            "data.loader.rank and data.loader.world_size."
        )


def _difference(first: dict[str, Any], own: dict[str, Any]) -> str:
    # A user's component may hold its rank or device, and decides nothing about which rank takes which rows.
    prints = [{**summary["fingerprint"], "components": {}} for summary in (first, own)]
    found = differences(*prints, wording=BETWEEN_RANKS, role=own["role"])
    for name, asset in own.get("assets", {}).items():
        other = first["assets"].get(name, asset)
        if asset["digest"] != other["digest"] or not np.allclose(asset["floats"], other["floats"], 1e-3, 1e-4):
            found.append(f"the {name} is not the same" if name[-1] != "s" else f"the {name} are not the same")
    if own.get("place") != first.get("place"):
        before, now = (_in_words(summary["place"]) for summary in (first, own))
        found.append(BETWEEN_RANKS.value.format(key="the position in training", before=before, now=now))
    return "; ".join(found)


def _in_words(position: dict[str, Any]) -> str:
    since = " since its settings changed" * ("earlier" in position)
    return f"step {sum(steps for _, steps in position['legs'])} of epoch {position['epoch']}{since}"


def _error(ranks_by_difference: Mapping[str, list[int]], first_rank: int) -> RanksDifferError:
    lines = [
        f"Compared with rank {first_rank}, on rank {name_some(ranks)}: {text}."
        for text, ranks in list(ranks_by_difference.items())[:_MOST_DIFFERENCES_SHOWN]
    ]
    return RanksDifferError(
        f"The ranks do not agree on the data, so rows would be lost or repeated. {' '.join(lines)} Give every rank the "
        "same files, settings and checkpoint. That includes data.seed: the ranks get different batches without "
        "different seeds."
    )
