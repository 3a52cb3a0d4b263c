"""How long a draft is worth its cost. Costs are counted in single steps of the target."""

from collections import deque
from itertools import islice
from statistics import median

from logitkit.decoding.speculation.drafter import Drafter

# What more tokens add to a step of llama.cpp on a few cores, where batches gain least.
_BATCH_COST = 0.4
_TOKEN_COST = 0.3
_LEAST_GAIN = 0.05
_HORIZON = 128  # The tokens over which a drafter must earn back the reading of its backlog.
_READINGS = 5
_STEPS_TO_FORGET = 32


class Pacer:
    """Without readings of the clock, its choices depend on the tokens alone."""

    def __init__(self) -> None:
        self._steps: deque[float] = deque(maxlen=_READINGS)
        self._batches: deque[float] = deque(maxlen=_READINGS)
        self._batch_costs: deque[float] = deque(maxlen=_READINGS)
        self._guesses: deque[float] = deque(maxlen=_READINGS)
        self._steps_in_a_row = 0

    def time_target(self, tokens: int, seconds: float) -> None:
        if tokens > 1:
            self._batches.append(seconds)
            self._batch_costs.append(_extra_cost(tokens - 1))
            self._steps_in_a_row = 0
            return
        self._steps.append(seconds)
        self._steps_in_a_row += 1
        if self._steps_in_a_row % _STEPS_TO_FORGET == 0:
            # Else one slow moment could end the drafting, and with it the readings, for good.
            for readings in (self._batches, self._batch_costs, self._guesses):
                if len(readings) > 1:
                    readings.popleft()

    def time_guess(self, seconds: float) -> None:
        self._guesses.append(seconds)

    def length(self, drafter: Drafter, longest: int, remaining: int, replay: int) -> int:
        """The draft with the most tokens for its cost. A miss makes the target reread `replay`."""
        scale, guess = self._rates(drafter)
        reread = scale * _TOKEN_COST
        backlog = drafter.backlog * reread * guess / min(remaining, _HORIZON)
        miss = (replay + drafter.replay * guess) * reread
        best, least = 0, 1 - _LEAST_GAIN - backlog
        expected = all_hit = 1.0
        for length, chance in enumerate(islice(drafter.chances(), longest), 1):
            all_hit *= chance
            expected += all_hit
            cost = 1 + scale * _extra_cost(length) + length * guess
            cost += (1 - all_hit) * miss
            if cost / expected < least:
                best, least = length, cost / expected
        return best

    def _rates(self, drafter: Drafter) -> tuple[float, float]:
        """The cost of batches as a multiple of the assumed one, and that of a guess."""
        if not (self._steps and self._batches and (step := median(self._steps))):
            return 1.0, drafter.step_cost
        batches = zip(self._batches, self._batch_costs, strict=True)
        scale = median(max(seconds / step - 1, 0) / cost for seconds, cost in batches)
        return scale, median(self._guesses) / step if self._guesses else drafter.step_cost


def _extra_cost(length: int) -> float:
    return _BATCH_COST + _TOKEN_COST * length
