"""The sampler's stages. Each takes the survivors and the temperature so far."""

from collections.abc import Collection

import numpy as np

from logitkit.reference.contract import Floats, Row, keep_first, log_weights, within_top_p

HEAD = 100


def log_probabilities(row: Row, temperature: float) -> Floats:
    z = log_weights(row, temperature)
    return np.asarray(z - np.log(np.exp(z).sum()))


def entropy_terms(row: Row, temperature: float) -> Floats:
    logs = log_probabilities(row, temperature)
    return np.where(np.exp(logs) > 0, -np.exp(logs) * logs, 0)


def dynamic_temperature(row: Row, middle: float, spread: float, exponent: float) -> float:
    if len(row.ranked) < 2:
        return 1.0
    low, evenness = max(middle - spread, 0), entropy_terms(row, 1).sum() / np.log(len(row.ranked))
    return float(low + (middle + spread - low) * min(evenness, 1) ** exponent)


def top_n_sigma(row: Row, sigmas: float) -> Row:
    under = log_weights(row, 1)
    return keep_first(row, len(under) - np.count_nonzero(under < -sigmas * under.std()))


def top_h(row: Row, temperature: float, share: float) -> Row:
    row = keep_first(row, HEAD)
    through = np.cumsum(entropy_terms(row, temperature))
    return keep_first(row, np.count_nonzero(through <= share * through[-1]))


def top_p(row: Row, temperature: float, share: float, min_keep: int) -> Row:
    return keep_first(
        row, max(within_top_p(np.exp(log_weights(row, temperature)), share), min_keep)
    )


def min_p(row: Row, temperature: float, share: float, min_keep: int) -> Row:
    count = np.count_nonzero(np.exp(log_weights(row, temperature)) >= share)
    return keep_first(row, max(int(count), min_keep))


def count_with_probability(row: Row, temperature: float, cutoff: float) -> int:
    return int(np.count_nonzero(np.exp(log_probabilities(row, temperature)) >= cutoff))


def epsilon_cutoff(row: Row, temperature: float, cutoff: float, min_keep: int) -> Row:
    return keep_first(row, max(count_with_probability(row, temperature, cutoff), min_keep))


def eta_cutoff(row: Row, temperature: float, cutoff: float, min_keep: int) -> Row:
    lowered = np.sqrt(cutoff) * np.exp(-entropy_terms(row, temperature).sum())
    return epsilon_cutoff(row, temperature, min(cutoff, lowered), min_keep)


def typical_p(row: Row, temperature: float, share: float, min_keep: int) -> Row:
    distance = np.abs(-log_probabilities(row, temperature) - entropy_terms(row, temperature).sum())
    nearest = np.argsort(distance, kind="stable")
    count = within_top_p(np.exp(log_weights(row, temperature))[nearest], share)
    return Row(row.y, row.ranked[np.sort(nearest[: max(count, min_keep)])])


def xtc(
    row: Row, temperature: float, threshold: float, exempt: Collection[int], min_keep: int
) -> Row:
    dropped = count_with_probability(row, temperature, threshold) - 1
    if len(row.ranked) - dropped < min_keep:
        return row
    kept = (np.arange(len(row.ranked)) >= dropped) | np.isin(row.ranked, list(exempt))
    return Row(row.y, row.ranked[kept])


def mirostat_1(row: Row, temperature: float, mu: float, vocab_size: int) -> Row:
    drops = -np.diff(row.y[row.ranked[:HEAD]]) / temperature
    steps = np.log(np.arange(2, len(drops) + 2) / np.arange(1, len(drops) + 1))
    zipf = steps @ drops / (steps @ steps)
    k = ((zipf - 1) * np.exp2(mu) / (1 - vocab_size ** (1 - zipf))) ** (1 / zipf)
    return keep_first(row, int(k)) if k < len(row.ranked) else row


def adaptive_logits(row: Row, temperature: float, target: float) -> Floats:
    distance = np.abs(np.exp(log_probabilities(row, temperature)) - target) / 0.3
    return np.asarray(5 - 10 * distance**2 / (1 + distance))
