"""NumPy views of llama.cpp's own logits."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.native import Handle

Logits = NDArray[np.float32]


class Outputs:
    """The rows of a context's last decode. Arrays made of it keep it, and so the context, alive."""

    def __init__(self, context: Handle, count: int, width: int) -> None:
        self.context = context
        address = address_of(llama_cpp.llama_get_logits(context.pointer))
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.float32).str,
            "shape": (count, width),
            "data": (address, False),
        }


def address_of(pointer: object) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
