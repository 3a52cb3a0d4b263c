"""NumPy views of llama.cpp's own logits."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from logitkit.hosts.llama_cpp.native import Handle, borrow, borrow_model, native_call

Logits = NDArray[np.float32]
_NOT_EVALUATED = "this Llama has no logits for its tokens yet: call its eval first"


class Outputs:
    """The rows of a context's last decode. Arrays made of it keep it, and so the context, alive."""

    def __init__(self, context: Handle, count: int, width: int) -> None:
        self.context = context
        address = _address(llama_cpp.llama_get_logits(context.pointer))
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.float32).str,
            "shape": (count, width),
            "data": (address, False),
        }


def llama_logits(llm: llama_cpp.Llama) -> Logits:
    """All rows of a `Llama`'s last evaluation."""
    if not isinstance(llm, llama_cpp.Llama):
        raise TypeError(f"expected a llama_cpp.Llama, got {type(llm).__name__}")
    context = borrow(llm._ctx, "ctx", llama_cpp.llama_free, borrow_model(llm))
    if _has_logits(llm):
        with native_call():
            first = _address(llama_cpp.llama_get_logits(context.pointer))
            last = _address(llama_cpp.llama_get_logits_ith(context.pointer, -1))
        if last:
            width = llm.n_vocab()
            count = (last - first) // (width * ctypes.sizeof(ctypes.c_float)) + 1
            return np.asarray(Outputs(context, count, width))
    raise ValueError(_NOT_EVALUATED)


def passing_row(llm: llama_cpp.Llama, index: int) -> Logits:
    """One row, counted from the end, for use at once: it keeps nothing alive."""
    if not _has_logits(llm):
        raise ValueError(_NOT_EVALUATED)
    address = _address(llama_cpp.llama_get_logits_ith(llm._ctx.ctx, index)) if index < 0 else 0
    if not address:
        raise ValueError(
            f"this Llama has no logits for position {llm.n_tokens + index} of {llm.n_tokens}: it "
            "keeps those of the last token, or with logits_all=True those of the last batch"
        )
    row = (ctypes.c_float * llm._n_vocab).from_address(address)
    return np.frombuffer(memoryview(row), np.float32)


def _has_logits(llm: llama_cpp.Llama) -> bool:
    """After `reset` or `load_state` the buffer still holds the rows of some other text."""
    return llm.n_tokens > 0 and not llm._requires_eval


def _address(pointer: object) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
