"""The folder that `PredictionWriter` writes: ordinary Parquet pieces, and a file that lists them.

While it is being written, it has the file UNFINISHED. Arrow takes that for a damaged piece, and refuses it too.
Each piece's footer says which draws it holds, and where its arrays' numbers are, so that they can be read in place.
"""

import base64
import io
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from speech_datamodule.table.array_cells import arrays_of, is_array_type
from speech_datamodule.table.array_links import hashes_of, links
from speech_datamodule.util.errors import ManifestError

FORMAT = 1
LIST, UNFINISHED = "_pieces.json", "UNFINISHED"
# Each line's place in the input.
ORDER = "_row"
# Columns that say more of a line's audio than its start and end. The first is true if it is its whole file.
WHOLE, CHANNEL = "_whole", "_channel"

_NOTES_KEY = b"speech_datamodule piece"
# The output, the run, the rank and a number.
_NAME = re.compile(r"piece-([0-9a-f]{12})-[0-9a-f]{8}-\d+-\d+\.parquet")
_ONE_PAGE = 1 << 30


class Piece(NamedTuple):
    name: str
    size: int


def piece_name(output: str, run: str, rank: int, number: int) -> str:
    return f"piece-{output[:12]}-{run[:8]}-{rank}-{number:05}.parquet"


def is_piece(name: str, output: str = "") -> bool:
    """Whether it is the name of a piece of that output, or by default of any."""
    found = _NAME.fullmatch(name)
    return found is not None and found[1].startswith(output[:12])


def unfinished(folder: object) -> ManifestError:
    return ManifestError(
        f"{folder} is unfinished: PredictionWriter has not written all its rows. Run the program that began it again, "
        "and it will go on where it stopped."
    )


def parsed(content: bytes, where: object) -> dict[str, Any]:
    """Reads LIST or UNFINISHED."""
    try:
        saved = json.loads(content)
        is_later = saved["format"] > FORMAT
    except (ValueError, TypeError, KeyError) as error:
        raise ManifestError(f"{where} is not as PredictionWriter wrote it. Write its folder again.") from error
    if is_later:
        raise ManifestError(f"{where} was written by a later release. Upgrade speech_datamodule.")
    return saved


def piece_content(table: pa.Table, draws: Any) -> bytes:
    """Arrays are written as one page with no compression, so that their numbers lie end to end in the file."""
    table = table.combine_chunks()
    arrays = [field.name for field in table.schema if is_array_type(field.type)]
    compression = {name: "zstd" for name in table.column_names if name not in arrays}
    sink = io.BytesIO()
    with pyarrow.parquet.ParquetWriter(
        sink,
        table.schema,
        compression=compression,
        use_dictionary=False,
        write_statistics=False,
        data_page_size=_ONE_PAGE,
        write_page_checksum=True,
    ) as writer:
        writer.write_table(table)
        written = sink.getvalue()
        places = {name: _place_of(table[name].chunk(0), written) for name in arrays}
        writer.add_key_value_metadata({_NOTES_KEY: json.dumps({"draws": draws, "arrays": places})})
    return sink.getvalue()


def _place_of(column: pa.Array, written: bytes) -> dict[str, Any] | None:
    """Returns None if Parquet has not kept the numbers as they are, so that a reader must decode them."""
    arrays = arrays_of(column)
    numbers = arrays.numbers
    if numbers.dtype == bool or not arrays.has_shape.all():
        return None
    # Parquet has no narrower whole numbers.
    if numbers.dtype.kind in "iu" and numbers.itemsize < 4:
        numbers = numbers.astype("<i4")
    offset = written.find(numbers.view(np.uint8).data)
    if offset < 0:
        return None
    return {
        "type": arrays.numbers.dtype.str,
        "stored_as": numbers.dtype.str,
        "offset": offset,
        "shapes": base64.b64encode(arrays.shapes.astype("<u4").tobytes()).decode(),
        "hashes": base64.b64encode(hashes_of(arrays).tobytes()).decode(),
    }


def notes_in(footer: pyarrow.parquet.FileMetaData) -> dict[str, Any]:
    return json.loads((footer.metadata or {}).get(_NOTES_KEY, "{}"))


def links_into(place: Mapping[str, Any], file: int) -> pa.Array:
    """Takes one of the notes' `arrays`."""
    hashes = np.frombuffer(base64.b64decode(place["hashes"]), "<u8")
    shapes = np.frombuffer(base64.b64decode(place["shapes"]), "<u4").reshape(len(hashes), -1)
    stored_as = np.dtype(place["stored_as"])
    sizes = shapes.prod(axis=1, dtype=np.int64) * stored_as.itemsize
    offsets = place["offset"] + np.cumsum(sizes) - sizes
    return links(np.dtype(place["type"]), shapes, hashes, stored_as=stored_as, file=file, offsets=offsets)
