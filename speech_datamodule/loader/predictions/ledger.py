"""The first rank's view of a folder of pieces: which belong to the output, and which draws they hold."""

import contextlib
import json
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from speech_datamodule.formats import pieces
from speech_datamodule.loader.predictions.origin import differences
from speech_datamodule.storage.output_folders import OutputFolder
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log, name_some

_NOTE = "PredictionWriter has not written all the rows. Run the same program again to finish them."
_FOOTER_END_BYTES = 8
_THREADS = 16


class Start(NamedTuple):
    """What every rank needs to know. `done` has a bit for each draw."""

    output: str
    run: str
    done: np.ndarray
    schema: pa.Schema | None
    is_finished: bool = False


class _Held(NamedTuple):
    piece: pieces.Piece
    # Each row has the first and the end of a range.
    draws: np.ndarray
    schema: pa.Schema


class Ledger:
    def __init__(self, folder: OutputFolder, draw_count: int) -> None:
        self._folder = folder
        self._draw_count = draw_count
        self._state: dict[str, Any] = {}
        self._earlier: list[_Held] = []

    def begin(self, origin: Any, *, is_scratch: bool) -> Start:
        """A scratch folder is ours alone, so what does not fit in it is removed. In any other, that is refused."""
        origin = json.loads(json.dumps(origin))
        sizes = self._folder.sizes()
        saved = self._saved(pieces.LIST if pieces.LIST in sizes else pieces.UNFINISHED)
        names = [name for name in sizes if not name.startswith(".") and name not in (pieces.LIST, pieces.UNFINISHED)]
        output = saved["output"] if saved else uuid.uuid4().hex
        if saved and (names or "pieces" in saved) and (changes := "; ".join(differences(saved["origin"], origin))):
            if not is_scratch:
                raise SettingsError(
                    f"{self._folder.where} holds the predictions of another run: {changes}. Undo that to go on with "
                    "it, or else remove the folder or choose another."
                )
            log.warning("The predictions in %s are made again, since %s.", self._folder.where, changes)
            output = uuid.uuid4().hex
        others = [name for name in names if not pieces.is_piece(name, output)]
        run = uuid.uuid4().hex
        done = np.zeros(self._draw_count, dtype=bool)
        if saved and "pieces" in saved and all(sizes.get(name) == size for name, size in saved["pieces"]):
            self._folder.remove(pieces.UNFINISHED)
            return Start(output, run, np.packbits(~done), None, is_finished=True)
        if others and not is_scratch:
            raise SettingsError(
                f"{self._folder.where} holds {name_some(others)}, which PredictionWriter did not write for these "
                "predictions. Move that, or choose an empty folder."
            )
        self._state = {"format": pieces.FORMAT, "output": output, "origin": origin}
        self._folder.write(pieces.UNFINISHED, json.dumps({"note": _NOTE, "run": run, **self._state}).encode())
        if pieces.LIST in sizes:
            self._folder.remove(pieces.LIST)
        for held in self._read(pieces.Piece(name, sizes[name]) for name in sorted(set(names) - set(others))):
            # A rank that outlived its run may have written the same rows as the next run.
            if not any(done[first:end].any() for first, end in held.draws):
                self._earlier.append(held)
                for first, end in held.draws:
                    done[first:end] = True
        self._remove_all_but(self._earlier, sizes)
        schema = unified([held.schema for held in self._earlier]) if self._earlier else None
        return Start(output, run, np.packbits(done), schema)

    def all_pieces(self, written: Iterable[pieces.Piece]) -> list[_Held]:
        """Returns the earlier pieces and this run's, in the order of their draws."""
        new = list(written)
        held = [*self._earlier, *self._read(new)]
        sizes = self._folder.sizes()
        if len(held) < len(self._earlier) + len(new) or any(sizes.get(one.piece.name) is None for one in held):
            raise DataError(f"Some pieces have gone from {self._folder.where}. Run this again to write their rows.")
        if not held:
            raise DataError(f"No row could be read, so there is nothing to write in {self._folder.where}.")
        return sorted(held, key=lambda one: one.draws[0, 0])

    def table_of(self, piece: pieces.Piece) -> pa.Table:
        content = pa.BufferReader(self._folder.read(piece.name) or b"")
        try:
            table = pyarrow.parquet.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
        except (OSError, pa.ArrowException) as error:
            self._folder.remove(piece.name)
            raise DataError(
                f"A piece in {self._folder.where} was damaged. Run this again to write its rows."
            ) from error
        return _with_ends(table)

    def finish(self, held: list[_Held]) -> None:
        """Other tools take a folder's types from its first file, so all must have the same."""
        schema = unified([one.schema for one in held])
        listed = []
        for piece, draws, own_schema in held:
            if own_schema != schema:
                table = pa.concat_tables([schema.empty_table(), self.table_of(piece)], promote_options="permissive")
                content = pieces.piece_content(table, draws.tolist())
                self._folder.write(piece.name, content)
                piece = piece._replace(size=len(content))
            listed.append(piece)
        self._remove_all_but(held, self._folder.sizes())
        self._folder.write(pieces.LIST, json.dumps(self._state | {"pieces": listed}).encode())
        self._folder.remove(pieces.UNFINISHED)

    def _saved(self, name: str) -> dict[str, Any] | None:
        content = self._folder.read(name)
        return None if content is None else pieces.parsed(content, f"{self._folder.where}/{name}")

    def _read(self, some: Iterable[pieces.Piece]) -> list[_Held]:
        """Leaves out those that are damaged."""
        schemas: dict[bytes, pa.Schema] = {}

        def read(piece: pieces.Piece) -> _Held | None:
            end = self._folder.read(piece.name, max(piece.size - _FOOTER_END_BYTES, 0)) or b""
            start = piece.size - _FOOTER_END_BYTES - int.from_bytes(end[:4], "little")
            content = self._folder.read(piece.name, max(start, 0)) or b""
            with contextlib.suppress(OSError, pa.ArrowException, KeyError, ValueError):
                footer = pyarrow.parquet.read_metadata(pa.BufferReader(b"PAR1" + content))
                schema = footer.schema.to_arrow_schema().remove_metadata()
                draws = np.array(pieces.notes_in(footer)["draws"], np.int64)
                return _Held(piece, draws, schemas.setdefault(schema.serialize().to_pybytes(), schema))
            return None

        return [held for held in map_in_order(read, some, _THREADS) if held]

    def _remove_all_but(self, held: Iterable[_Held], sizes: dict[str, int]) -> None:
        kept = {one.piece.name for one in held}
        for name in sizes.keys() - kept:
            if pieces.is_piece(name) or (name.startswith(".") and name.endswith(".partial")):
                self._folder.remove(name)


def _with_ends(table: pa.Table) -> pa.Table:
    """A piece of format 1 need not have `end_seconds`."""
    names = table.column_names
    if "end_seconds" in names or not {"start_seconds", "start", "end"} <= set(names):
        return table
    ends = table["start_seconds"].to_numpy() + table["end"].to_numpy() - table["start"].to_numpy()
    column = pa.array(np.round(ends, 9), from_pandas=True)
    return table.add_column(names.index("start_seconds") + 1, "end_seconds", column)


def is_current(folder: OutputFolder, run: str) -> bool:
    """Whether the folder is that run's to write in."""
    content = folder.read(pieces.UNFINISHED)
    return content is not None and pieces.parsed(content, folder.where).get("run") == run


def unified(schemas: list[pa.Schema]) -> pa.Schema:
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise SettingsError(
            f"predict_step returned another kind of value than it did before ({error}). Give every row the same kind. "
            "If you have changed predict_step, remove the unfinished output."
        ) from error
