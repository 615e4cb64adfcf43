"""Optional C kernels. Each has a slower fallback in torch, NumPy or libsndfile, used when they are not loaded."""

import ctypes
import functools
import os
from typing import NamedTuple

import numpy as np

from speech_datamodule.native import build
from speech_datamodule.util.reporting import log

_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
_SIGNATURES = {
    "fbank": (ctypes.c_int, [_POINTER, _POINTER, _INT, _INT, _POINTER]),
    "all_finite": (ctypes.c_int, [_POINTER, _INT]),
    "decode_flac": (_INT, [_POINTER, _INT, _INT, _INT, _POINTER, _INT, _INT]),
    "decode_opus": (_INT, [_POINTER, _POINTER, _POINTER, _INT, _POINTER, _INT, _POINTER, _INT, _INT]),
    "find_flac_frame": (ctypes.c_int, [_POINTER, _INT, _INT, _INT, _POINTER]),
    "fill_columns": (None, [_POINTER, _INT, _INT, _INT, _INT, _FLOAT]),
    "read_stored": (ctypes.c_int, [_POINTER, _INT, _INT, _INT, _FLOAT, _POINTER, _INT, _INT, _FLOAT, _POINTER]),
    "read_wavs": (None, [ctypes.c_char_p, _POINTER, _POINTER, _INT, _INT, _FLOAT, _POINTER, _POINTER]),
    "widen_rows": (None, [_POINTER, _POINTER, _INT, _INT, _POINTER]),
    "convolve": (ctypes.c_int, [_POINTER, _INT, _POINTER, _INT, _INT, _POINTER]),
    "polyphase": (ctypes.c_int, [_POINTER, _INT, _POINTER, _INT, _INT, _INT, _INT, _POINTER, _INT]),
    "interpolate": (None, [_POINTER, _FLOAT, _POINTER, _POINTER, _INT]),
    "from_int16": (None, [_POINTER, _INT, _POINTER]),
    "energy": (_FLOAT, [_POINTER, _INT]),
    "add_scaled": (None, [_POINTER, _POINTER, _FLOAT, _INT, _POINTER]),
    "normal_numbers": (None, [_POINTER, _INT, _POINTER]),
    "normalize": (None, [_POINTER, _POINTER, _INT, _INT, _FLOAT, _FLOAT]),
}
# Set once the warning is logged. It is in the environment so that workers and spawned ranks inherit it.
_WARNED = "SPEECH_DATAMODULE_WARNED_OF_KERNELS"
# Where torchrun, SLURM and Lightning put a rank's number. They are set before there is a process group.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


class _Loaded(NamedTuple):
    library: ctypes.CDLL | None
    why_not: str | None = None


@functools.cache
def kernels() -> ctypes.CDLL | None:
    return _load().library


def why_no_kernels() -> str | None:
    """Returns the cause and the remedy, or None if the kernels are in use."""
    return _load().why_not


def warn_if_no_kernels() -> None:
    """Logs one line for a whole run, on its first rank."""
    is_first_rank = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
    if is_first_rank and _WARNED not in os.environ and (why_not := why_no_kernels()):
        os.environ[_WARNED] = "1"
        log.warning("Running without the C kernels, so loading is slower: %s", why_not)


@functools.cache
def _load() -> _Loaded:
    if os.environ.get("SPEECH_DATAMODULE_KERNELS") == "0":
        return _Loaded(None, "they are turned off. Unset SPEECH_DATAMODULE_KERNELS to use them.")
    if build.is_x86() and not _has_avx2():
        if "ATEN_CPU_CAPABILITY" in os.environ:
            return _Loaded(None, "they need AVX2, which is turned off in torch. Unset ATEN_CPU_CAPABILITY to use them.")
        return _Loaded(None, "this CPU lacks AVX2. Run on one that has it to use them.")
    if not (path := build.library_path()).exists():
        return _Loaded(None, f"they were not compiled. Install a C compiler, and run: python {build.__file__}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        # For example, they were compiled on a machine that shares this folder and has a newer system.
        return _Loaded(None, f"they cannot be loaded ({error}). Compile them here with: python {build.__file__}")
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return _Loaded(library)


def _has_avx2() -> bool:
    import torch

    # "AVX2" or "AVX512". torch reports neither unless the CPU has FMA too.
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def all_finite(values: np.ndarray) -> bool:
    library = kernels_for(values)
    return bool(library.all_finite(values.ctypes.data, values.size) if library else np.isfinite(values).all())


def kernels_for(*arrays: np.ndarray) -> ctypes.CDLL | None:
    """Returns the kernels if they are loaded and can take these arrays."""
    return kernels() if all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays) else None
