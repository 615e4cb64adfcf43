"""Optional C kernels. Each has a twin in torch, NumPy or libsndfile, which is used where these were not compiled."""

import ctypes
import functools
import os

import numpy as np

_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
_SIGNATURES = {
    "fbank": (ctypes.c_int, [_POINTER, _POINTER, _INT, _INT, _POINTER]),
    "all_finite": (ctypes.c_int, [_POINTER, _INT]),
    "decode_flac": (_INT, [_POINTER, _INT, _INT, _INT, _POINTER, _INT, _INT]),
    "find_flac_frame": (ctypes.c_int, [_POINTER, _INT, _INT, _INT, _POINTER]),
    "fill_columns": (None, [_POINTER, _INT, _INT, _INT, _INT, _FLOAT]),
    "read_stored": (ctypes.c_int, [_POINTER, _INT, _INT, _INT, _FLOAT, _POINTER, _INT, _INT, _FLOAT, _POINTER]),
    "normalize": (None, [_POINTER, _POINTER, _INT, _INT, _FLOAT, _FLOAT]),
}


@functools.cache
def kernels() -> ctypes.CDLL | None:
    import torch

    from speech_datamodule.native.build import IS_X86, library_path

    if os.environ.get("SPEECH_DATAMODULE_KERNELS") == "0" or not library_path().exists():
        return None
    if IS_X86 and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return None
    library = ctypes.CDLL(str(library_path()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def all_finite(values: np.ndarray) -> bool:
    library = kernels_for(values)
    return bool(library.all_finite(values.ctypes.data, values.size) if library else np.isfinite(values).all())


def kernels_for(*arrays: np.ndarray) -> ctypes.CDLL | None:
    """The kernels, if they can take these arrays."""
    return kernels() if all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays) else None
