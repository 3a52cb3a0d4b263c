"""Reducing slices of the vocabulary apart, and combining them exactly.

    parts = [Slice(tile, start, width).reduce(k=1) for start, tile in tiles]
    tokens = combine(parts).argmax()

| result | each slice | then |
|-|-|-|
| argmax | `reduce(k=1)` | `combine(parts).argmax()` |
| nll | `reduce(targets=targets)` | `.nll()` |
| top logprobs | `reduce(k=n, weigh=True)` | `.top_logprobs()` |
| a draw | `candidates(query)` | `Draw(batch, ...).decide(gather)` |

`combine` takes parts in any order, and its own results too, so tiles can be folded as they come.
Results are NumPy's, with the batch's shape. A slice on a GPU is reduced there, and waited for.
"""

from logitkit.kernels.partial.draw import Draw
from logitkit.kernels.partial.slices import Slice
from logitkit.kernels.partial.summary import Partial, RoundQuery, combine

__all__ = ["Draw", "Partial", "RoundQuery", "Slice", "combine"]
