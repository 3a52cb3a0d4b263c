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
