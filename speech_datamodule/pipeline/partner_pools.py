"""Finds which of a split's rows may be partners of which, from its columns."""

import functools
import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.pipeline.costs import Costs
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.batching import ticks
from speech_datamodule.plan.partners import Classes, Partner, Pool, choose_classes
from speech_datamodule.table.columns import SETTABLE, holds_json
from speech_datamodule.table.facts import MANIFEST_ROW, PARENT
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.rng import keyed_integer
from speech_datamodule.util.shared_arrays import ShareArray, narrowed


def pools_of(
    split: Split, costs: Costs, left_out: list[np.ndarray], share: ShareArray, *, needs_text: bool
) -> dict[str, Pool]:
    """`left_out` are masks of the rows that may not be partners."""
    corpus = split.corpus
    partners: Mapping[str, Partner] = split.config.partners
    is_good = ~functools.reduce(np.logical_or, left_out, _bad_rows(corpus, needs_text))
    is_good[split.audio.unmeasured()] = False
    identities = _identities(corpus)
    sizes, cap = costs.capped_sizes()
    rooms = None
    if sizes is not None and cap:
        rooms = (cap - sizes) // sum(one.count for one in partners.values())
    pools = {}
    for name, options in partners.items():
        is_member = is_good.copy()
        if options.min_seconds:
            is_member &= split.audio.lengths() >= ticks(options.min_seconds)
        if options.max_seconds:
            is_member &= split.audio.lengths() <= ticks(options.max_seconds)
        groups = np.zeros(len(corpus), np.int32)
        for column in options.same_columns:
            groups = _combined(groups, _codes(corpus, column, name))
        codes = identities
        spare = 0
        if options.different:
            codes = _codes(corpus, options.different, name)
            spare = _most_copies_apart(identities, codes)
        arguments = [groups, np.arange(len(corpus)) if codes is None else codes, is_member, sizes, rooms]
        key = keyed_integer(split.config.seed, name)
        classes = Classes(*costs.memo.lasting(choose_classes, *arguments, options.count + spare, key))
        pools[name] = Pool(
            name=name,
            options=options,
            classes=classes,
            codes=None if codes is None else share(codes),
            identities=share(identities) if identities is not None and spare else None,
            spare=spare,
        )
    return pools


def column_of(table: Table, name: str) -> str | None:
    return table.own_column(name) or table.own_column(SETTABLE.get(name, name))


def _bad_rows(corpus: Corpus, needs_text: bool) -> np.ndarray:
    is_bad = np.zeros(len(corpus), dtype=bool)
    for table, start in zip(corpus.tables, corpus.starts, strict=False):
        for column in table.problem_columns(needs_text=needs_text):
            is_bad[start : start + len(table)] |= pc.not_equal(table.columns[column], "").to_numpy(False)
    return is_bad


def _identities(corpus: Corpus) -> np.ndarray | None:
    """Returns one number for all the copies and the windows of a row, or None if no row has several."""
    firsts: dict[str, int] = {}
    size = 0
    manifests = [table.selected_from or table for table in corpus.uncut.tables]
    for whole in manifests:
        if whole.cached.name not in firsts:
            firsts[whole.cached.name] = size
            size += len(whole)
    if len(firsts) == len(manifests) and not any(table.cut_from for table in corpus.tables):
        return None
    parts = []
    for table, whole in zip(corpus.tables, manifests, strict=True):
        rows = np.arange(len(whole)) if table.uncut is whole else table.uncut.columns[MANIFEST_ROW].to_numpy()
        if table.cut_from:
            rows = rows[table.columns[PARENT].to_numpy()]
        parts.append(firsts[whole.cached.name] + rows)
    identities = narrowed(np.concatenate(parts))
    return identities if np.bincount(identities).max() > 1 else None


def _most_copies_apart(identities: np.ndarray | None, codes: np.ndarray) -> int:
    """Returns at most how many copies of a row have another code than it, which constants can give them."""
    if identities is None:
        return 0
    one_code = np.zeros(identities.max() + 1, codes.dtype)
    one_code[identities] = codes
    return 0 if (one_code[identities] == codes).all() else int(np.bincount(identities).max()) - 1


def _codes(corpus: Corpus, name: str, partner: str) -> np.ndarray:
    """Returns a number for each row's value, which is -1 for an empty cell."""
    columns = [column_of(table, name) for table in corpus.tables]
    sizes = list(map(len, corpus.tables))
    if not any(columns) and name == "source":
        return np.unique([table.name for table in corpus.tables], return_inverse=True)[1].astype(np.int32).repeat(sizes)
    if not all(columns):
        table = corpus.tables[columns.index(None)]
        raise SettingsError(
            f"data.partners.{partner} goes by {name!r}, but {table.manifest} has no such column. Its columns are: "
            f"{', '.join(table.headers())}. Add it, as with Source(constants=...), or change data.partners."
        )
    coded = [_coded(table, str(column)) for table, column in zip(corpus.tables, columns, strict=True)]
    values = pa.concat_arrays([own_values for _, own_values in coded])
    numbers = pc.dictionary_encode(pc.if_else(pc.equal(values, ""), None, values)).indices.fill_null(-1).to_numpy()
    of_tables = np.split(numbers, np.cumsum([len(own_values) for _, own_values in coded])[:-1])
    return np.concatenate([own[indices] for own, (indices, _) in zip(of_tables, coded, strict=True)])


def _coded(table: Table, column: str) -> tuple[np.ndarray, pa.Array]:
    """A value is the same whether its manifest has it as text or as JSON."""
    cells = table.cells(column)
    if not pa.types.is_dictionary(cells.type):
        cells = pc.dictionary_encode(cells)
    values = cells.dictionary.cast(pa.large_string())
    if holds_json(column):
        decoded = (json.loads(cell) if cell[0] in '"n' else cell for cell in values.to_pylist())
        values = pa.array(decoded, pa.large_string()).fill_null("")
    return cells.indices.to_numpy(), values


def _combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if not first.any():
        return second
    pairs = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.where((first < 0) | (second < 0), -1, np.unique(pairs, return_inverse=True)[1])
