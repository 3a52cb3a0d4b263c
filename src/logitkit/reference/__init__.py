"""The specification: the kernels again, in plain float64 NumPy. Slow, and trusts its settings."""

from logitkit.reference.beam import beam_logprobs
from logitkit.reference.functions import (
    argmax,
    entropy,
    filter_logits,
    log_softmax,
    logsumexp,
    merge,
    nll,
    sample,
    softcap,
    top_k,
    top_logprobs,
)
from logitkit.reference.noise import exponentials, fold_prompt, philox
from logitkit.reference.sampler import Sampler
from logitkit.reference.verification import verify

__all__ = [
    "Sampler",
    "argmax",
    "beam_logprobs",
    "entropy",
    "exponentials",
    "filter_logits",
    "fold_prompt",
    "log_softmax",
    "logsumexp",
    "merge",
    "nll",
    "philox",
    "sample",
    "softcap",
    "top_k",
    "top_logprobs",
    "verify",
]
