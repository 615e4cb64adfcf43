"""fairseq's dictionary: symbols, their ids and their counts."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.options import PathLike
from speech_datamodule.storage.outputs import Kind, Output, readable_by, write_outputs
from speech_datamodule.text.blocks import Splitter, map_blocks
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.textfile import numbered_lines

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_ENTRY = re.compile(r"(.+) (-?\d+)( #fairseq:overwrite)?", re.DOTALL)


def count_words(words: pa.Array) -> Counter[str]:
    counted = pc.value_counts(words)
    return Counter(dict(zip(counted.field("values").to_pylist(), counted.field("counts").to_pylist(), strict=True)))


class Dictionary:
    """A fairseq dictionary: a list of symbols, each with a count, whose positions are their ids.

    Ids 0 to 3 are `<s>`, `<pad>`, `</s>` and `<unk>`, and the entries follow in order. `len(dictionary)` is the
    number of ids, `dictionary[id]` is a symbol, and `symbol in dictionary` says whether it has one. The files match
    fairseq's byte for byte.

    Members: `load`, `build`, `save`, `index`, `entries`, `symbols`, `counts`.

    Args:
        entries: The (symbol, count) pairs that follow the four special symbols.

    Attributes:
        symbols: The symbol of each id.
        counts: The count of each id.

    Example:
        dictionary = Dictionary.build("corpus/text/train.en", min_count=2)
        dictionary.save("dict.en.txt")
        assert Dictionary.load("dict.en.txt")[dictionary.index("three")] == "three"
    """

    bos_id, pad_id, eos_id, unk_id = range(4)

    def __init__(self, entries: Iterable[tuple[str, int]] = ()) -> None:
        listed = [*((symbol, 1) for symbol in SPECIALS), *entries]
        self.symbols = [symbol for symbol, _ in listed]
        self.counts = [count for _, count in listed]
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def load(cls, path: PathLike) -> "Dictionary":
        """Reads a dictionary file.

        Args:
            path: A file of `symbol count` lines. A line that repeats a symbol must end with `#fairseq:overwrite`.
        """
        entries, seen = [], set(SPECIALS)
        for number, written in numbered_lines(Path(path)):
            if not (line := written.strip(" \t")):
                continue
            # In a dictionary of characters, the symbol itself may be a space or a tab.
            entry = _ENTRY.fullmatch(line) or _ENTRY.fullmatch(written)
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
        """Counts the words of text files, and orders them by falling count and then by symbol, as fairseq does.

        Args:
            files: A text file or several, plain or `.gz`.
            min_count: Leaves out the words that occur less often than this.
            max_size: The most symbols to keep, counting the four special ones but not the padding that `multiple`
                adds. None is no limit.
            multiple: Pads the size to a multiple of this, with `madeupword0000` and so on.
            workers: The number of threads. The result does not depend on it.
            split: Your own function from a line to its words. None splits at white space.
        """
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
        taken, missing = dict(entries), -(len(entries) + len(SPECIALS)) % multiple
        fillers = ((symbol, 0) for number in itertools.count() if (symbol := f"madeupword{number:04d}") not in taken)
        return cls([*entries, *itertools.islice(fillers, missing)])

    def save(self, path: PathLike) -> None:
        """Writes the dictionary in fairseq's format, atomically.

        Args:
            path: The file to write. Its folder is made if it is missing. An existing file is replaced only if it is a
                dictionary.
        """
        write_outputs(self.as_output(Path(path)))

    def as_output(self, path: Path) -> Output:
        seen, lines = set(SPECIALS), []
        for symbol, count in self.entries():
            lines.append(f"{symbol} {count}{' #fairseq:overwrite' * (symbol in seen)}\n")
            seen.add(symbol)
        return Output(path, Kind("a dictionary", readable_by(Dictionary.load)), "".join(lines).encode())

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, index: int) -> str:
        return self.symbols[index]

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._ids

    def index(self, symbol: str) -> int:
        """Returns a symbol's id, or the id of `<unk>` if the dictionary lacks it.

        Args:
            symbol: A word or a piece.
        """
        return self._ids.get(symbol, self.unk_id)

    def entries(self) -> list[tuple[str, int]]:
        """Returns the (symbol, count) pairs in order, without the four special symbols."""
        return list(zip(self.symbols, self.counts, strict=True))[len(SPECIALS) :]
