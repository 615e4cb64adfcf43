"""fairseq's `.bin` and `.idx`, made with `struct` from the format's description."""

import itertools
import struct

TYPE_CODES = {"B": 1, "h": 3, "i": 4, "q": 5, "H": 8, "I": 9}


def indexed_files(sequences, kind="H"):
    """Returns the bytes of each file, by suffix. `kind` is the `struct` letter of one id."""
    ids, lengths = [token for sequence in sequences for token in sequence], list(map(len, sequences))
    offsets = [0, *itertools.accumulate(length * struct.calcsize(f"<{kind}") for length in lengths[:-1])]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, TYPE_CODES[kind], count := len(sequences))
    return {
        ".bin": struct.pack(f"<{len(ids)}{kind}", *ids),
        ".idx": header + struct.pack(f"<{count}i{count}q", *lengths, *offsets),
    }


def write_indexed(prefix, sequences, kind="H"):
    for suffix, content in indexed_files(sequences, kind).items():
        prefix.with_name(prefix.name + suffix).write_bytes(content)
