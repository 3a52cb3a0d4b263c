from typing import Any

def differentiate(
    logits: Any,
    terms: Any,
    width: int,
    *,
    out: Any = None,
    sums: Any = None,
    other: Any = None,
    upstream: Any = None,
    offsets: Any = None,
    first_id: int = 0,
) -> None: ...
def multiply_listed(matrix: Any, ids: Any, factors: Any, out: Any, starts: Any = None) -> None: ...
