from collections.abc import Mapping
from typing import Any, SupportsIndex

from numpy.typing import NDArray

from logitkit.kernels._rows import Rows
from logitkit.kernels.partial.summary import RoundQuery

def summarise(
    rows: Rows,
    k: SupportsIndex,
    weigh: bool,
    settings: Mapping[str, Any],
    targets: Any = None,
    ignore_index: SupportsIndex = -100,
    query: RoundQuery | None = None,
) -> NDArray[Any]: ...
def combine_tables(tables: list[NDArray[Any]], k: int) -> NDArray[Any]: ...
def sample_listed(
    y: NDArray[Any], ids: NDArray[Any], settings: Mapping[str, Any], noise: tuple[Any, Any, Any]
) -> NDArray[Any]: ...
def read_settings(
    batch: tuple[int, ...], settings: Mapping[str, Any]
) -> dict[str, NDArray[Any]]: ...
