"""Noise, version 1."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LOW = 0xFFFFFFFF
TOKEN_USE, XTC_USE, RATIO_USE, RESIDUAL_USE, BONUS_USE = range(5)


def philox(counter: Iterable[ArrayLike], seed: int) -> NDArray[np.uint64]:
    """Philox4x32-10 of four counter words, or arrays of them. Axis 0 is the four outputs."""
    c0, c1, c2, c3 = np.broadcast_arrays(*(np.array(word, np.uint64, ndmin=1) for word in counter))
    k0, k1 = int(seed) & _LOW, int(seed) >> 32
    for _ in range(10):
        left, right = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = right >> 32 ^ c1 ^ k0, right & _LOW, left >> 32 ^ c3 ^ k1, left & _LOW
        k0, k1 = k0 + 0x9E3779B9 & _LOW, k1 + 0xBB67AE85 & _LOW
    return np.array([c0, c1, c2, c3])


def exponentials(
    ids: ArrayLike, seed: int, step: int, sequence: int, use: int = TOKEN_USE
) -> NDArray[np.float64]:
    """Each token's Exp(1) variate."""
    tokens = np.array(ids, np.int64, ndmin=1)

    def word(stream: int, index: NDArray[np.int64]) -> NDArray[np.int64]:
        words = philox((index >> 2, step, sequence, 4 * use + stream), seed)
        return np.asarray(words[index & 3, np.arange(len(index))], np.int64)

    high, low = word(0, tokens >> 6), word(1, tokens >> 6)
    first = -np.log1p(-(high * 2**20 + (low >> 12) + 0.5) * 2.0**-52) / 64
    excess = -np.log1p(-(word(2, tokens) + 0.5) * 2.0**-32)
    return np.where(tokens & 63 == low & 63, first, first + excess)


def fold_prompt(seed: int, prompt: Iterable[int]) -> int:
    for position, token in enumerate(prompt):
        words = philox((token, position, 0, _LOW), seed)[:, 0]
        seed = int(words[0]) | int(words[1]) << 32
    return seed
