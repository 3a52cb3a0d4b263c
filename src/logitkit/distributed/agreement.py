"""What the ranks of a call must agree on, and errors in a form that travels."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitkit.distributed.communicator import Message
from logitkit.kernels.partial.summary import MAX_VOCABULARY

_KINDS = {kind.__name__: kind for kind in (TypeError, ValueError, MemoryError, RuntimeError)}


def _canonical(value: Any) -> str:
    """Alike for equal numbers, in whatever type or container."""
    if value is None or isinstance(value, int | str):
        return repr(value)
    if hasattr(value, "tolist"):
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            return repr(value.tolist())
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(_canonical, value))}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def fingerprint(value: Any) -> int:
    return zlib.crc32(_canonical(value).encode())


def check_fingerprints(names: Sequence[str], by_rank: Sequence[Sequence[float]]) -> None:
    for rank, prints in enumerate(by_rank):
        for name, first, own in zip(names, by_rank[0], prints, strict=False):
            if own != first:
                raise ValueError(f"{name} must be the same on all ranks, but 0 and {rank} differ")


def full_width_of(spans: Sequence[tuple[int, int]]) -> int:
    """The vocabulary's width, from each rank's (offset, width)."""
    end = 0
    for rank, (offset, width) in sorted(enumerate(spans), key=lambda each: each[1]):
        if width and offset != end:
            raise ValueError(
                f"the shards must cover the vocabulary once, from id 0, but rank {rank}'s offset "
                f"is {offset} where {end} comes next; (offset, width) by rank: {list(spans)}"
            )
        end += width
    if not 1 <= end <= MAX_VOCABULARY:
        raise ValueError(f"the shards must have 1 to {MAX_VOCABULARY} tokens in all, got {end}")
    return end


def pack_error(error: Exception) -> Message:
    kind = next((name for name, known in _KINDS.items() if isinstance(error, known)), None)
    text = json.dumps([kind or "RuntimeError", (str(error) if kind else repr(error))[:2000]])
    return np.frombuffer(text.encode(), np.uint8).astype(np.float64)


def unpack_error(message: Message, rank: int) -> Exception:
    kind, text = json.loads(message.astype(np.uint8).tobytes())
    return _KINDS[kind](f"rank {rank}: {text}")
