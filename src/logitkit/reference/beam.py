"""What a beam search adds to a beam's score for each token."""

import numpy as np
from numpy.typing import ArrayLike

from logitkit.reference import contract, functions, history
from logitkit.reference.contract import Floats
from logitkit.reference.sampler import Sampler


def beam_logprobs(sampler: Sampler, logits: ArrayLike) -> Floats:
    """Temperature and cuts, the log-softmax, and then the adjustments, with no renormalising."""
    s, past, prompt_length = sampler.settings, sampler.prompt + sampler.tokens, len(sampler.prompt)
    names = ("softcap", "vocab_size", "temperature", "top_k", "top_p", "min_p", "temperature_last")
    survivors = functions.filter_logits(logits, **{name: getattr(s, name) for name in names})
    bias = {**(s.logit_bias or {}), **dict.fromkeys(history.bans(past, prompt_length, s), -np.inf)}
    logprobs = functions.log_softmax(survivors, temperature=s.temperature)
    adjusted = contract.adjust(logprobs, None, bias, s.mask)[1]
    history.penalise(adjusted, past, prompt_length, 1, s)
    if s.dry_multiplier:
        history.dry(adjusted, past, 1, s)
    return adjusted
