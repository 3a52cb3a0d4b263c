"""Sampling with a history."""

from logitkit.sampler.batch import BatchSampler
from logitkit.sampler.explanation import Explanation
from logitkit.sampler.reports import BatchLogprobs
from logitkit.sampler.sampler import Logprobs, Sampler, sample_batch
from logitkit.sampler.settings import Settings
from logitkit.sampler.verification import verify

__all__ = [
    "BatchLogprobs",
    "BatchSampler",
    "Explanation",
    "Logprobs",
    "Sampler",
    "Settings",
    "sample_batch",
    "verify",
]
