from typing import Any

def attend(
    arrays: tuple[Any, ...],
    places: Any,
    cell_table: Any,
    sinks: Any,
    window: int,
    chunk: int,
    scale: float,
    softcap: float,
) -> None: ...
