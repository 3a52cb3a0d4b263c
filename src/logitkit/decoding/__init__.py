"""Decoding methods, written once for every Engine."""

from logitkit.decoding.beam import Hypothesis, beam_search
from logitkit.decoding.fusion import fuse, incompatibility
from logitkit.decoding.generation import Stream, generate, stream
from logitkit.decoding.result import Drafting, Generation, Timings

__all__ = [
    "Drafting",
    "Generation",
    "Hypothesis",
    "Stream",
    "Timings",
    "beam_search",
    "fuse",
    "generate",
    "incompatibility",
    "stream",
]
