"""The kernels' results, which are NumPy's on the host and their own library's on a device."""

import math
from collections.abc import Iterable
from typing import Any

from logitkit.kernels import on_device, to_host
from logitkit.kernels.arrays import library_of
from logitkit.kernels.errors import refused_on_device


def checked_token(token: int, row: int = 0) -> int:
    """A device cannot raise, so it answers a bad row with -1."""
    if token < 0:
        raise refused_on_device(row)
    return token


def read_token(drawn: Any) -> int:
    return drawn if isinstance(drawn, int) else checked_token(int(to_host(drawn)))


def check_same_side(purpose: str, named_logits: Iterable[tuple[str, Any]]) -> None:
    names = {on_device(logits): name for name, logits in named_logits}
    if len(names) > 1:
        raise ValueError(
            f"{purpose} needs all logits in one place, but those of {names[True]} are on a GPU "
            f"and those of {names[False]} on the host: load the models on one device"
        )


def widened(logits: Any, width: int) -> Any:
    """The rows, with banned tokens added up to `width`."""
    library = library_of(logits)
    extra = library.broadcast_to(logits[..., :1], (*logits.shape[:-1], width - logits.shape[-1]))
    return library.concatenate([logits, library.full_like(extra, -math.inf)], axis=-1)
