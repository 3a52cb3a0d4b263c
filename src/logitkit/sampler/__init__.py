"""Sampling with a history."""

from logitkit.kernels import STAGES
from logitkit.sampler.presets import PRESETS
from logitkit.sampler.sampler import Logprobs, Sampler, sample_batch
from logitkit.sampler.settings import SETTINGS, Setting
from logitkit.sampler.verification import verify

__all__ = [
    "PRESETS",
    "SETTINGS",
    "STAGES",
    "Logprobs",
    "Sampler",
    "Setting",
    "sample_batch",
    "verify",
]
