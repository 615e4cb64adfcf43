"""The arithmetic of a mel filterbank, stated once for the C kernel, for torch and for the device."""

import dataclasses

import numpy as np

EPSILON = float(np.finfo(np.float32).eps)
INT16_SCALE = 32768.0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FbankSpec:
    """`filters` is (FFT bins, filters). A filter's result is log(max(energy + `offset`, `floor`))."""

    window: np.ndarray
    shift: int
    fft_size: int
    filters: np.ndarray
    # The value of a full-scale sample.
    scale: float = 1.0
    removes_mean: bool = False
    preemphasis: float = 0.0
    dither: float = 0.0
    use_power: bool = True
    use_log: bool = True
    offset: float = 0.0
    floor: float = EPSILON
    # If this is set, each frame's log energy is an extra first column.
    energy_floor: float | None = None

    def scale_of(self, is_int16: bool) -> float:
        return self.scale / INT16_SCALE if is_int16 else self.scale
