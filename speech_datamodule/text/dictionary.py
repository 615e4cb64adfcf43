"""fairseq's dictionary: symbols, their ids and their counts."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.cache import write_whole
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.options import PathLike
from speech_datamodule.text.blocks import Splitter, map_blocks
from speech_datamodule.textfile import filled_lines

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_ENTRY = re.compile(r"(.+) (-?\d+)( #fairseq:overwrite)?", re.DOTALL)


def count_words(words: pa.Array) -> Counter[str]:
    counted = pc.value_counts(words)
    return Counter(dict(zip(counted.field("values").to_pylist(), counted.field("counts").to_pylist(), strict=True)))


class Dictionary:
    """Ids 0 to 3 are the special symbols; the entries follow in order."""

    bos_id, pad_id, eos_id, unk_id = range(4)

    def __init__(self, entries: Iterable[tuple[str, int]] = ()) -> None:
        listed = [*((symbol, 1) for symbol in SPECIALS), *entries]
        self.symbols = [symbol for symbol, _ in listed]
        self.counts = [count for _, count in listed]
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def load(cls, path: PathLike) -> "Dictionary":
        entries, seen = [], set(SPECIALS)
        for number, line in filled_lines(Path(path)):
            entry = _ENTRY.fullmatch(line)
            if not entry:
                raise ManifestError(f"{path}, line {number}: {line[:60]!r} is not `symbol count`. Fix that line.")
            symbol, count, overwrites = entry.groups()
            if symbol in seen and not overwrites:
                raise ManifestError(
                    f"{path}, line {number}: {symbol!r} is already in the dictionary. Remove the line, or end it "
                    "with #fairseq:overwrite."
                )
            seen.add(symbol)
            entries.append((symbol, int(count)))
        if not entries:
            raise ManifestError(f"{path} is empty, so every word would be unknown. Build the dictionary again.")
        return cls(entries)

    @classmethod
    def build(
        cls,
        files: PathLike | Iterable[PathLike],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        multiple: int = 8,
        workers: int = 1,
        split: Splitter | None = None,
    ) -> "Dictionary":
        """By falling count, then by symbol. `max_size` includes the specials, and comes before the padding."""
        if min(multiple, workers) < 1:
            raise SettingsError(f"multiple is {multiple} and workers is {workers}. Set both to 1 or more.")
        counts = Counter[str]()
        for path in [files] if isinstance(files, PathLike) else files:
            for part in map_blocks(Path(path), lambda block: count_words(block.words(split)[0]), workers=workers):
                counts.update(part)
        entries = sorted(
            (entry for entry in counts.items() if entry[1] >= min_count and entry[0] not in SPECIALS),
            key=lambda entry: (-entry[1], entry[0]),
        )
        entries = entries if max_size is None else entries[: max(0, max_size - len(SPECIALS))]
        fillers = (symbol for number in itertools.count() if (symbol := f"madeupword{number:04d}") not in dict(entries))
        return cls(
            [
                *entries,
                *((symbol, 0) for symbol in itertools.islice(fillers, -(len(entries) + len(SPECIALS)) % multiple)),
            ]
        )

    def save(self, path: PathLike) -> None:
        seen, lines = set(SPECIALS), []
        for symbol, count in self.entries():
            lines.append(f"{symbol} {count}{' #fairseq:overwrite' * (symbol in seen)}\n")
            seen.add(symbol)
        write_whole(Path(path), "".join(lines).encode())

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, index: int) -> str:
        return self.symbols[index]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._ids

    def index(self, symbol: str) -> int:
        """The symbol's id, or `unk_id`."""
        return self._ids.get(symbol, self.unk_id)

    def entries(self) -> list[tuple[str, int]]:
        return list(zip(self.symbols, self.counts, strict=True))[len(SPECIALS) :]
