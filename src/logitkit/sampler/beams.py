"""Samplers as the histories of beams."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitkit.kernels import best_extensions, on_device, to_host
from logitkit.kernels.errors import refused_on_device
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
    samplers: Sequence[Sampler], logits: Any, scores: list[float], k: int
) -> list[Candidate]:
    """The k best one-token extensions of all beams, best first, from one native call."""
    chains = [sampler._chain for sampler in samplers]
    found = best_extensions(chains, logits, scores, k)
    if not on_device(logits):
        return [Candidate(*each) for each in found]
    totals, logprobs, beams, tokens = map(to_host, found)
    if np.isnan(totals).any():
        raise refused_on_device(int(beams[0]))
    columns = (column[tokens >= 0].tolist() for column in (totals, logprobs, beams, tokens))
    return [Candidate(*each) for each in zip(*columns, strict=True)]
