from typing import Any

def attend(
    queries: Any,
    keys: Any,
    values: Any,
    key_pool: Any,
    value_pool: Any,
    out: Any,
    places: Any,
    cell_table: Any,
    sinks: Any,
    window: int,
    chunk: int,
    scale: float,
    softcap: float,
) -> None: ...
