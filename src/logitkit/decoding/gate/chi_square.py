"""The chi-square distribution, as far as the gate needs it."""

import math


def tail(x: float, degrees: int) -> float:
    """P(X > x) for x > 0. With whole degrees of freedom it is a finite sum."""
    half, odd = x / 2, degrees % 2
    powers = (i + odd / 2 for i in range(degrees // 2))
    terms = (math.exp(a * math.log(half) - half - math.lgamma(a + 1)) for a in powers)
    return math.fsum(terms) + odd * math.erfc(math.sqrt(half))


def quantile(probability: float, degrees: int) -> float:
    low, high = 0.0, float(degrees)
    while tail(high, degrees) > 1 - probability:
        low, high = high, 2 * high
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if tail(middle, degrees) > 1 - probability else (low, middle)
    return high
