"""The Hadamard transform, as float32 operations in a fixed order so that every back end gives the same bits."""

import numpy as np

from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.transforms import Hadamard


def hadamard(x: Buffer, transform: Hadamard, axis: int, inverse: bool = False) -> Buffer:
    """Multiplies by sign / 4 and applies butterflies 1, 2, 4 and 8 apart. The inverse applies the signs last."""
    result = np.array(np.moveaxis(x, axis, -1))
    whole = result[..., : result.shape[-1] // transform.size * transform.size]
    signs = np.array(transform.signs, np.float32)
    runs = whole.reshape(-1, transform.size) * (np.float32(0.25) if inverse else signs / 4)
    for distance in (1, 2, 4, 8):
        pairs = runs.reshape(-1, 2, distance)
        runs = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1).reshape(runs.shape)
    whole[...] = (runs * signs if inverse else runs).reshape(whole.shape)
    return np.moveaxis(result, -1, axis)
