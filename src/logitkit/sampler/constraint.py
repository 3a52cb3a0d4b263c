"""Drawing under a constraint, such as a grammar, whose full mask is costly to make.

The token is always the one that masking first would give.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitkit.kernels import Chain, LogitsError

Allowed = Callable[[NDArray[np.int64] | None], Any]

# After this many illegal picks, the legal tokens are too unlikely to be found by redrawing.
MAX_REDRAWS = 4
# How many of the best tokens have been tested after each round.
ROUNDS = (16, 64, 256, 1024, 4096)


class Row(NamedTuple):
    """One row, and what the chain needs to read it."""

    chain: Chain
    logits: Any
    width: int
    logit_bias: Mapping[int, float] | None
    adjusted: bool

    def sample(self, mask: Any, draw: float | None) -> int:
        return self.chain.sample(self.logits, mask, self.logit_bias, draw, "raise", self.adjusted)

    def peek(self, mask: Any) -> int:
        token = self.sample(mask, None)
        self.chain.rewind(1)
        return token

    def count_survivors(self, mask: NDArray[np.bool_]) -> int:
        return self.chain.count_survivors(self.logits, mask, self.logit_bias, self.adjusted)


def sample_allowed(row: Row, allowed: Allowed, draw: float | None) -> int:
    kind = row.chain.kind
    try:
        if kind == "greedy" or (kind == "uncut" and draw is None):
            token = _redraw_until_legal(row, allowed, draw)
            if token is not None:
                return token
        if kind in ("greedy", "plain", "leading"):
            mask = _mask_from_top_tokens(row, allowed, by_winner=kind == "plain" and draw is None)
            if mask is not None:
                return row.sample(mask, draw)
    except LogitsError:
        pass  # The bad logit may belong to a token that the full mask forbids.
    if (mask := allowed(None)) is None:
        raise TypeError("allowed(None) must return the mask of the whole row, got None")
    return row.sample(mask, draw)


def _ask(allowed: Allowed, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    verdicts = np.asarray(allowed(ids.copy()))
    if verdicts.dtype != bool or verdicts.shape != ids.shape:
        raise TypeError(
            f"allowed must return {len(ids)} booleans for {len(ids)} ids, "
            f"got {verdicts.dtype} of shape {verdicts.shape}"
        )
    return verdicts


def _redraw_until_legal(row: Row, allowed: Allowed, draw: float | None) -> int | None:
    """With no cut, a token's score does not depend on the others, so the best legal one wins."""
    mask = None
    for _ in range(MAX_REDRAWS):
        token = row.sample(mask, draw)
        legal = False
        try:
            legal = _ask(allowed, np.array([token]))[0]
        finally:
            if not legal:
                row.chain.rewind(1)
        if legal:
            return token
        mask = np.ones(row.width, bool) if mask is None else mask
        mask[token] = False
    return None


def _mask_from_top_tokens(
    row: Row, allowed: Allowed, *, by_winner: bool
) -> NDArray[np.bool_] | None:
    """A mask that gives the same token as the full one, from the best tokens alone.

    The leading cuts keep no fewer of the tested tokens when more untested ones are legal. Once they
    keep no untested token even with all of those legal, the true survivors lie between the two
    extremes. So it is enough that both keep the same tokens or, `by_winner`, draw the same.
    """
    fewest, most = np.zeros(row.width, bool), np.ones(row.width, bool)
    tested = legal = 0
    for count in ROUNDS:
        ids = row.chain.top_ids(row.logits, count, row.logit_bias, row.adjusted)
        if len(new := ids[tested:]):
            fewest[new] = most[new] = verdicts = _ask(allowed, new)
            legal += int(verdicts.sum())
        tested = len(ids)
        if tested < count:
            return fewest
        if not legal or (kept := row.count_survivors(most)) > legal:
            continue
        if kept == row.count_survivors(fewest) or (
            by_winner and row.peek(most) == row.peek(fewest)
        ):
            return fewest
    return None
