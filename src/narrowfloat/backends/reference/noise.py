"""The random bits of stochastic rounding: Philox4x32-10 (Salmon et al., SC 2011)."""

import numpy as np

from narrowfloat.backends.interface import Buffer

_LOW = 0xFFFFFFFF


def philox(counter: list[Buffer], key: int) -> list[Buffer]:
    """Returns four 32-bit words from a counter of four such words, held as uint64, and a 64-bit key."""
    a, b, c, d = counter
    key0, key1 = key & _LOW, key >> 32
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = second >> 32 ^ b ^ key0, second & _LOW, first >> 32 ^ d ^ key1, first & _LOW
        key0, key1 = (key0 + 0x9E3779B9) & _LOW, (key1 + 0xBB67AE85) & _LOW
    return [a, b, c, d]


def noise(size: int, seed: int, stream: int) -> Buffer:
    """Returns 16 bits for each row-major index i: half-word i % 8, low half first, of counter (i // 8, stream, 0)."""
    group = np.arange(-(-size // 8), dtype=np.uint64)
    words = philox([group & _LOW, group >> 32, np.full_like(group, stream), np.zeros_like(group)], seed)
    return np.stack(words, axis=-1).astype("<u4").view("<u2").ravel()[:size]
