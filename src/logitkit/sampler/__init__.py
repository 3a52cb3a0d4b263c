"""Sampling with a history."""

from logitkit.sampler.sampler import Logprobs, Sampler, sample_batch
from logitkit.sampler.settings import Settings
from logitkit.sampler.verification import verify

__all__ = ["Logprobs", "Sampler", "Settings", "sample_batch", "verify"]
