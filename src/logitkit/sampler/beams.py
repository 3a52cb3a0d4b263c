"""Samplers as the histories of beams."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitkit.kernels import best_extensions
from logitkit.sampler.hints import hint
from logitkit.sampler.sampler import Sampler
from logitkit.sampler.settings import SETTINGS, Works, unsupported


class Candidate(NamedTuple):
    score: float
    logprob: float
    beam: int
    token: int


def check_beam_settings(settings: Mapping[str, Any]) -> None:
    unknown = (
        name for name, value in settings.items() if name not in SETTINGS and value is not None
    )
    for name in [*unsupported(settings, Works.BEAMS), *unknown]:
        guess = "" if name in SETTINGS else hint(name, SETTINGS)
        raise ValueError(f"{name} is no setting of beam search{guess}")
    if settings.get("temperature") == 0:
        raise ValueError("temperature must be above 0 in beam search, which is not random anyway")


def extend(
    samplers: Sequence[Sampler], logits: Any, scores: list[float], k: int, mask: Any = None
) -> list[Candidate]:
    """The k best one-token extensions of all beams, best first, from one native call."""
    chains = [sampler._chain for sampler in samplers]
    return [Candidate(*each) for each in best_extensions(chains, logits, scores, k, mask)]
