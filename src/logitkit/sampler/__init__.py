"""Sampling with a history."""

from logitkit.sampler.sampler import Sampler
from logitkit.sampler.settings import SETTINGS, Setting

__all__ = ["SETTINGS", "Sampler", "Setting"]
