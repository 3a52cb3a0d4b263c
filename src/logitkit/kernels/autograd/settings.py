"""Settings as the arguments of an operator, whose schema has no mappings or nested lists.

Numbers and tensors travel in two lists, and a Python literal says where each belongs. Since that
does not hold their values, torch.compile need not compile again for a new seed or step.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Number = int | float | bool
Packed = tuple[str, list[Number], list[torch.Tensor]]


def pack(settings: Mapping[str, Any]) -> Packed:
    numbers: list[Number] = []
    tensors: list[torch.Tensor] = []
    return _pack(settings, numbers, tensors), numbers, tensors


def _pack(value: Any, numbers: list[Number], tensors: list[torch.Tensor]) -> str:
    if value is None or isinstance(value, str | bool):
        return repr(value)
    if isinstance(value, Mapping):
        pairs = [
            _pack(key, numbers, tensors) + ":" + _pack(each, numbers, tensors)
            for key, each in value.items()
        ]
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join([_pack(each, numbers, tensors) for each in value]) + "]"
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # A seed may exceed int64.
        return (
            "("
            + _pack(value >> 32, numbers, tensors)
            + ","
            + _pack(value % 2**32, numbers, tensors)
            + ")"
        )
    if isinstance(value, int | float | np.generic):
        numbers.append(value.item() if isinstance(value, np.generic) else value)
        return str(len(numbers) - 1)
    tensors.append(value if isinstance(value, torch.Tensor) else torch.tensor(value))
    return str(-len(tensors))


_parse = functools.lru_cache(64)(ast.literal_eval)


def unpack(
    layout: str, numbers: Sequence[Number], tensors: Sequence[torch.Tensor]
) -> dict[str, Any]:
    def fill(place: Any) -> Any:
        if isinstance(place, dict):
            return {fill(key): fill(each) for key, each in place.items()}
        if isinstance(place, list):
            return [fill(each) for each in place]
        if isinstance(place, tuple):
            return fill(place[0]) << 32 | fill(place[1])
        if type(place) is not int:
            return place
        return numbers[place] if place >= 0 else tensors[~place]

    settings: dict[str, Any] = fill(_parse(layout))
    return settings
