"""Random microscaled matrices, with the values that they stand for. Products and sums of them are exact."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

_ELEMENTS = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Microscaled(NamedTuple):
    """Each has K last."""

    codes: np.ndarray
    scales: np.ndarray
    elements: np.ndarray

    @property
    def values(self):
        scales = self.scales.view(ml_dtypes.float8_e8m0fnu) if self.scales.dtype == np.uint8 else self.scales
        return self.elements * scales.astype(float).repeat(self.elements.shape[1] // scales.shape[1], axis=1)


def microscaled(rows, depth, format, block=32, seed=0):
    """Blocks of 32 get exponents for scales, and blocks of 16 get e4m3."""
    rng = np.random.default_rng(seed)
    elements = rng.choice(_MAGNITUDES, (rows, depth)) * rng.choice([-1, 1], (rows, depth))
    codes = elements.astype(_ELEMENTS[format]).view(np.uint8)
    if block == 32:
        scales = rng.integers(126, 130, (rows, depth // block), np.uint8)
    else:
        scales = rng.choice([0.5, 1, 1.5, 2, 3], (rows, depth // block)).astype(ml_dtypes.float8_e4m3fn)
    return Microscaled(codes[:, ::2] | codes[:, 1::2] << 4 if format == "e2m1" else codes, scales, elements)


def in_tiles_of_512(scales):
    """The order in which libraries store scales for Blackwell: tiles of 128 rows by 4, with rows 32 apart together."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(0, 3, 2, 1, 4).copy()
