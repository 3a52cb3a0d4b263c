"""How probable a model finds a text."""

from logitkit.decoding.scoring.result import Comparison, Score
from logitkit.decoding.scoring.scorer import score

__all__ = ["Comparison", "Score", "score"]
