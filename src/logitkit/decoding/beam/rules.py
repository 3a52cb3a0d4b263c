"""How wide a search is, how it scores a hypothesis and when it ends."""

import math
from typing import Literal, NamedTuple, Self

from logitkit.checks import check_choice, check_integer, check_real

LengthForm = Literal["transformers", "gnmt"]
EarlyStopping = bool | Literal["never"]

_DEFAULT_EXPONENTS = {"transformers": 1.0, "gnmt": 0.6}
_MOST_EXPONENT = 20  # Beyond it, a length's power leaves float64.


class Rules(NamedTuple):
    beams: int
    results: int
    exponent: float
    form: LengthForm
    early_stopping: EarlyStopping
    diversity_penalty: float
    groups: int

    @classmethod
    def checked(
        cls,
        beams: int,
        results: int | None,
        length_penalty: float | None = None,
        length_form: LengthForm = "transformers",
        early_stopping: EarlyStopping = False,
        diversity_penalty: float = 0.0,
        groups: int | None = None,
    ) -> Self:
        form = length_form
        beams = check_integer("beams", beams, 1)
        results = beams if results is None else check_integer("results", results, 1, beams)
        check_choice("length_form", form, LengthForm)
        exponent = _DEFAULT_EXPONENTS[form] if length_penalty is None else length_penalty
        exponent = check_real("length_penalty", exponent, -_MOST_EXPONENT, _MOST_EXPONENT)
        if not isinstance(early_stopping, bool) and early_stopping != "never":
            raise ValueError(
                f'early_stopping must be True, False or "never", got {early_stopping!r}'
            )
        diversity_penalty = check_real("diversity_penalty", diversity_penalty, 0, math.inf)
        if groups is None:
            groups = beams if diversity_penalty else 1
        if beams % (groups := check_integer("groups", groups, 1, beams)):
            raise ValueError(f"groups must divide beams ({beams}), got {groups}")
        if (groups > 1) != (diversity_penalty > 0):
            raise ValueError(
                "diversity_penalty and groups work only together, with at least two of the latter: "
                f"got {diversity_penalty} and {groups}"
            )
        return cls(beams, results, exponent, form, early_stopping, diversity_penalty, groups)

    @property
    def group_size(self) -> int:
        return self.beams // self.groups

    def score(self, logprob: float, length: int) -> float:
        base = (5 + length) / 6 if self.form == "gnmt" else max(length, 1)
        return logprob / math.pow(base, self.exponent)

    def is_settled(self, worst_kept: float, best_live: float, length: int, most: int) -> bool:
        """For a group that has finished enough hypotheses: whether it looks for no better ones."""
        if self.early_stopping is True:
            return True
        hopeful = self.early_stopping == "never" and self.exponent > 0
        return self.score(best_live, most if hopeful else length) <= worst_kept
