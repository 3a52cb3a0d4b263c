"""Drafts for the decoding loop: who guesses, how far ahead, and by which rule it is judged."""

from logitkit.decoding.speculation.options import Draft, DraftOptions
from logitkit.decoding.speculation.rounds import Speculation

__all__ = ["Draft", "DraftOptions", "Speculation"]
