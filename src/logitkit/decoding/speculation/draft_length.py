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
_STEPS = 3
_RECOVERY = 0.02  # Else one slow moment could end the drafting, and with it the readings, for good.


class _Cost:
    """A cost that starts as assumed, and follows the clock if it is given readings."""

    def __init__(self, assumed: float) -> None:
        self.value = self._settled = self._assumed = assumed
        self._readings: deque[tuple[float, int, float]] = deque(maxlen=_READINGS)

    def add(self, seconds: float, steps: int, units: float) -> None:
        """So many plain steps and units of this cost took these seconds together."""
        self._readings.append((seconds, steps, units))

    def compare(self, step: float) -> None:
        costs = (max(seconds / step - steps, 0) / units for seconds, steps, units in self._readings)
        self.value = median([self._settled, *costs])

    def rest(self) -> None:
        """A machine's load changes, so readings are compared only with steps close to them."""
        self._readings.clear()
        if self.value > self._assumed:
            self.value -= _RECOVERY * self._assumed
        self._settled = self.value


class DraftLengthChooser:
    """Without readings of the clock, its choices depend on the tokens alone."""

    def __init__(self, drafter: Drafter, *, in_pairs: bool = False) -> None:
        """With `in_pairs`, a pass over an odd number of tokens costs as much as one more would."""
        self._drafter, self._in_pairs = drafter, in_pairs
        self._batch, self._guess = _Cost(1.0), _Cost(drafter.step_cost)
        self._steps: deque[float] = deque(maxlen=_STEPS)
        self._steps_in_a_row = 0

    def time_target(self, tokens: int, seconds: float) -> None:
        if tokens > 1:
            self._batch.add(seconds, 1, self._pass_cost(tokens - 1))
            self._steps_in_a_row = 0
        else:
            self._steps.append(seconds)
            self._steps_in_a_row += 1
        for cost in (self._batch, self._guess):
            if self._steps_in_a_row > _STEPS:
                cost.rest()
            elif self._steps and (step := median(self._steps)):
                cost.compare(step)

    def time_guess(self, seconds: float) -> None:
        self._guess.add(seconds, 0, 1)

    def length(self, longest: int, remaining: int, replay: int, batch_size: int) -> int:
        """The draft with the most tokens for its cost. A miss makes the target reread `replay`."""
        drafter, scale, guess = self._drafter, self._batch.value, self._guess.value
        reread = scale * _TOKEN_COST
        backlog = drafter.backlog * reread * guess / min(remaining, _HORIZON)
        miss = (replay + drafter.replay * guess) * reread
        best, least = 0, 1 - _LEAST_GAIN - backlog
        expected = all_hit = 1.0
        for length, chance in enumerate(islice(drafter.chances(), longest), 1):
            all_hit *= chance
            expected += all_hit
            if batch_size == 1:
                cost = 1 + scale * self._pass_cost(length) + length * guess
            else:  # The batch has already spread the fixed cost of a pass, so drafts save less.
                share = (1 + _extra_cost(batch_size - 1)) / batch_size
                cost = 1 + length * (_TOKEN_COST / share + guess)
            cost += (1 - all_hit) * miss
            if cost / expected < least:
                best, least = length, cost / expected
        return best

    def _pass_cost(self, length: int) -> float:
        is_odd_pass = self._in_pairs and length % 2 == 0  # The last token drawn is in it too.
        return _extra_cost(length + is_odd_pass)


def _extra_cost(length: int) -> float:
    return _BATCH_COST + _TOKEN_COST * length
