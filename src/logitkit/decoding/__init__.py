"""Decoding methods, written once for every Engine."""

from logitkit.decoding.fusion import fuse, incompatibility
from logitkit.decoding.generation import Stream, generate, stream
from logitkit.decoding.result import Generation, Timings

__all__ = ["Generation", "Stream", "Timings", "fuse", "generate", "incompatibility", "stream"]
