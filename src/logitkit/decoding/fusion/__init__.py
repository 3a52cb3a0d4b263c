"""Several models as one Engine."""

from collections.abc import Iterable, Sequence

from logitkit.checks import check_bool
from logitkit.decoding.fusion.engine import FusedEngine, Provenance, engines_in, provenance_of
from logitkit.decoding.fusion.members import assign_slots
from logitkit.decoding.fusion.merging import Merger
from logitkit.decoding.fusion.vocabulary import incompatibility, list_engines
from logitkit.decoding.prompt import Prompt
from logitkit.engine import Engine, LoadedEngine

__all__ = ["Provenance", "engines_in", "fuse", "incompatibility", "provenance_of"]


def fuse(
    engines: Iterable[Engine],
    weights: Sequence[float] | None = None,
    mode: str = "logits",
    *,
    plausibility: float | None = None,
    prompts: Sequence[Prompt | None] | None = None,
    fallback: bool = False,
) -> LoadedEngine:
    """An Engine that feeds every member the same tokens and merges their logits.

    Args:
        engines: Models with one vocabulary. One may come twice, with another prompt.
        weights: Equal by default; as for `merge`. A member of weight 0 is not run.
        mode: "logits" sums the weighted logits; "probs" averages the probabilities.
        plausibility: Keep tokens with at least this share of the first member's top probability.
            By default 0.1 if a weight is negative, and else 0, which is off.
        prompts: For each member, None, or the prompt that it sees in place of the real one.
        fallback: If a member fails, go on with the others instead of raising.

    The end tokens are those of all members of positive weight, and the suppressed tokens those of
    all. A fusion borrows its members: closing it leaves them open, and using one alone clears the
    fusion's cache. After a fallback, the remaining weights are scaled to their former sum, and the
    error is raised if they add up to 0 or less.
    """
    engines = list_engines(engines)
    merger = Merger.checked(len(engines), weights, mode, plausibility)
    check_bool("fallback", fallback)
    if reason := incompatibility(engines):
        raise ValueError(f"these models cannot be fused: {reason}")
    return FusedEngine(assign_slots(engines, merger, prompts), merger, fallback)
