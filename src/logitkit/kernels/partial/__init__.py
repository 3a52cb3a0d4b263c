"""Reducing slices of the vocabulary apart, and combining them exactly.

    parts = [Slice(tile, start, width).reduce(k=1) for start, tile in tiles]
    tokens = combine(parts).argmax()

| result | each slice | then |
|-|-|-|
| argmax | `reduce(k=1)` | `combine(parts).argmax()` |
| nll | `reduce(targets=targets)` | `.nll()` |
| top logprobs | `reduce(k=n, weigh=True)` | `.top_logprobs()` |
| a draw | `candidates(heat)` | `Draw(batch, ...).decide(gather)` |

`combine` takes parts in any order, and its own results too, so tiles can be folded as they come.
Results have the batch's shape. On the host they are NumPy's. On a device they stay there, nothing
waits and a bad row gives -1 or NaN, except that a Draw reads its few numbers a row.
"""

from logitkit.kernels.partial.draw import Draw
from logitkit.kernels.partial.slices import Slice
from logitkit.kernels.partial.summary import Heat, Partial, combine

__all__ = ["Draw", "Heat", "Partial", "Slice", "combine"]
