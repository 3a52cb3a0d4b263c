"""Views of a `Llama`'s logits, in llama.cpp's own memory."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np

from logitkit.engines.llama_cpp import memory
from logitkit.engines.llama_cpp.native import (
    Handle,
    borrow,
    borrow_model,
    first_cause,
    native_call,
    replace_borrowed,
)
from logitkit.engines.llama_cpp.outputs import Logits, Outputs, address_of

_NOT_EVALUATED = "this Llama has no logits for its tokens yet: call its eval first"


def llama_logits(llm: llama_cpp.Llama) -> Logits:
    """All rows of a `Llama`'s last evaluation. Their memory lasts as long as any view of them."""
    if not isinstance(llm, llama_cpp.Llama):
        raise TypeError(f"expected a llama_cpp.Llama, got {type(llm).__name__}")
    context = borrow(llm._ctx, "ctx", llama_cpp.llama_free, borrow_model(llm))
    count = _count_rows(llm)
    if not isinstance(guard := llm._ctx.decode, _GuardedDecode):
        guard = vars(llm._ctx)["decode"] = _GuardedDecode(llm)
    guard.watch(context, count)
    return np.asarray(Outputs(context, count, llm._n_vocab))


class _GuardedDecode:
    """Stands in for the `decode` of a `Llama`'s context, whose logits have been viewed.

    To grow its output buffer, llama.cpp frees the old one. So before that could happen under a
    view, the `Llama` moves to a new context, and the views keep the old one.
    """

    def __init__(self, llm: llama_cpp.Llama) -> None:
        self._llm = weakref.ref(llm)
        self._viewed: Callable[[], Handle | None] = lambda: None
        self._reserved_rows = 0

    def watch(self, context: Handle, rows: int) -> None:
        self._viewed, self._reserved_rows = weakref.ref(context), max(self._reserved_rows, rows)

    def __call__(self, batch: Any) -> None:
        llm = self._llm()
        assert llm is not None
        count = batch.batch.n_tokens
        rows = count if llm.context_params.embeddings else sum(batch.batch.logits[:count])
        if rows > self._reserved_rows and (viewed := self._viewed()):
            _move_to_new_context(llm, viewed)
            self._viewed, self._reserved_rows = lambda: None, 0
        type(llm._ctx).decode(llm._ctx, batch)
        self._reserved_rows = max(self._reserved_rows, rows)


def _move_to_new_context(llm: llama_cpp.Llama, old: Handle) -> None:
    with native_call() as errors:
        new = llama_cpp.llama_init_from_model(llm.model, llm.context_params)
        if new is None:
            raise MemoryError(
                f"no context for a longer batch: drop the views of logits ({first_cause(errors)})"
            )
        try:
            memory.apply_lora(new, llm)
            memory.copy_state(old.pointer, new)
        except BaseException:
            llama_cpp.llama_free(new)
            raise
        replace_borrowed(llm._ctx, "ctx", new)
        llm._ctx.memory = llama_cpp.llama_get_memory(new)
        old.own(llama_cpp.llama_free)


def borrow_rows(llm: llama_cpp.Llama) -> Logits:
    """All rows of the last evaluation, for use at once: they keep nothing alive."""
    return np.asarray(Outputs(Handle(llm._ctx.ctx), _count_rows(llm), llm._n_vocab))


def _count_rows(llm: llama_cpp.Llama) -> int:
    if _has_logits(llm):
        with native_call():
            first = address_of(llama_cpp.llama_get_logits(llm.ctx))
            last = address_of(llama_cpp.llama_get_logits_ith(llm.ctx, -1))
        if last:
            return (last - first) // (llm._n_vocab * ctypes.sizeof(ctypes.c_float)) + 1
    raise ValueError(_NOT_EVALUATED)


def borrow_row(llm: llama_cpp.Llama, index: int) -> Logits:
    """One row, counted from the end, for use at once: it keeps nothing alive."""
    if not _has_logits(llm):
        raise ValueError(_NOT_EVALUATED)
    address = address_of(llama_cpp.llama_get_logits_ith(llm._ctx.ctx, index)) if index < 0 else 0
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
