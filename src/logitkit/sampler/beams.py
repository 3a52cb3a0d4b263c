"""Samplers as the histories of beams."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitkit.kernels import best_extensions
from logitkit.sampler.hints import hint
from logitkit.sampler.sampler import Sampler
from logitkit.sampler.settings import NAMES

# The settings that a beam step applies. The rest belong to a draw.
BEAM_SETTINGS = {
    *("softcap", "vocab_size", "temperature", "top_k", "top_p", "min_p", "temperature_last"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "penalty_window"),
    *("penalize_prompt", "prompt_repetition_only", "penalty_exempt"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_window", "dry_breakers"),
    *("no_repeat_ngram_size", "banned_sequences", "ban_in_prompt", "min_tokens", "end_tokens"),
    *("logit_bias", "mask"),
}


class Extension(NamedTuple):
    score: float
    logprob: float
    beam: int
    token: int


def check_beam_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None and name not in BEAM_SETTINGS:
            guess = "" if name in NAMES else hint(name, BEAM_SETTINGS)
            raise ValueError(f"{name} is no setting of beam search{guess}")
    if settings.get("temperature") == 0:
        raise ValueError("temperature must be above 0 in beam search, which is not random anyway")


def extend(
    samplers: Sequence[Sampler], logits: Any, scores: list[float], k: int
) -> list[Extension]:
    """The k best one-token extensions of all beams, best first, from one native call."""
    chains = [sampler._chain for sampler in samplers]
    return [Extension(*each) for each in best_extensions(chains, logits, scores, k)]
