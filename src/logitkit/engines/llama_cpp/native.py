"""Calling llama.cpp safely: its log, Ctrl-C, and the lifetime of its objects."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import llama_cpp

from logitkit.base_engine import lock_across_forks
from logitkit.extras import require_version

OLDEST = "0.3.36"
require_version("llama-cpp-python", llama_cpp.__version__, OLDEST)

_ERROR_LEVEL = 4
_STANDARD_ERROR = 2
_OMP_PAUSE_SOFT = 1
_standard_error_lock = lock_across_forks()
_this_thread = threading.local()
_earlier_log, _earlier_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()


def _route_log(level: int, text: bytes, _data: int | None) -> None:
    errors: list[str] | None = getattr(_this_thread, "errors", None)
    if errors is None:
        _earlier_log(level, text, _earlier_data)
    elif level == _ERROR_LEVEL:
        errors.append(" ".join(text.decode(errors="replace").split()))


# The log is global. Lines from calls that are not ours go where they went before.
_log = llama_cpp.llama_log_callback(_route_log)
llama_cpp.llama_log_get(ctypes.pointer(_earlier_log), ctypes.pointer(_earlier_data))
llama_cpp.llama_log_set(_log, ctypes.c_void_p())

# At exit, a Llama may outlive both callbacks. This C function stays, and ignores its arguments.
_no_log = ctypes.cast(llama_cpp.llama_cpp._lib.llama_time_us, llama_cpp.llama_log_callback)
atexit.register(llama_cpp.llama_log_set, _no_log, ctypes.c_void_p())

# In a build with OpenMP, a child would wait for ever for the threads that only its parent has.
if _end_idle_threads := getattr(llama_cpp.llama_cpp._lib, "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_end_idle_threads, _OMP_PAUSE_SOFT))


@contextmanager
def native_call() -> Iterator[list[str]]:
    """Collect llama.cpp's errors in place of its log, and hold Ctrl-C back until the end.

    Raised within the log callback, a KeyboardInterrupt would be printed and then dropped.
    """
    handler = signal.getsignal(signal.SIGINT)
    holding = callable(handler) and threading.current_thread() is threading.main_thread()
    held: list[Any] = []
    if holding:
        signal.signal(signal.SIGINT, lambda _number, frame: held.append(frame))
    outer = getattr(_this_thread, "errors", None)
    _this_thread.errors = []
    try:
        yield _this_thread.errors
    finally:
        _this_thread.errors = outer
        if holding:
            signal.signal(signal.SIGINT, handler)
        if held and callable(handler):
            handler(signal.SIGINT, held[0])


@contextmanager
def printed_errors() -> Iterator[Callable[[], str]]:
    """Hold back standard error, where some of llama.cpp bypasses its log.

    The block is given a function that takes what was printed. The rest is passed on at its end.
    """
    with _standard_error_lock, tempfile.TemporaryFile(buffering=0) as held:

        def take() -> bytes:
            held.seek(0)
            data = held.readall()
            held.truncate(held.seek(0))
            return data

        original = os.dup(_STANDARD_ERROR)
        try:
            os.dup2(held.fileno(), _STANDARD_ERROR)
            yield lambda: take().decode(errors="replace")
        finally:
            os.dup2(original, _STANDARD_ERROR)
            os.close(original)
            if rest := take():
                os.write(_STANDARD_ERROR, rest)


def first_cause(errors: list[str]) -> str:
    return errors[0] if errors else "llama.cpp gave no reason"


class Closable(Protocol):
    def close(self) -> None: ...


class Handle:
    """A llama.cpp object that is freed, before its parent, when the last reference to it goes."""

    def __init__(self, pointer: Any, parent: object = None) -> None:
        self.pointer = pointer
        self.parent = parent
        self.users: weakref.WeakSet[Closable] = weakref.WeakSet()

    def own(self, free: Callable[[Any], None]) -> Handle:
        weakref.finalize(self, _free, free, self.pointer, self.parent)
        return self


def _free(free: Callable[[Any], None], pointer: Any, _parent_kept_until_now: object) -> None:
    with native_call():
        free(pointer)


_borrowed: weakref.WeakKeyDictionary[Any, Callable[[], Handle | None]] = weakref.WeakKeyDictionary()


def borrow(wrapper: Any, attribute: str, free: Callable[[Any], None], parent: object) -> Handle:
    """A handle on the pointer in one of llama-cpp-python's wrappers, which `parent` keeps alive.

    If the wrapper is closed while the handle lives, the handle's users are closed, and the handle
    takes over the duty to free: views that are still around keep pointing at live memory.
    """
    if wrapper not in _borrowed:
        wrapper._exit_stack.callback(_take_over, weakref.ref(wrapper), attribute, free)
    elif handle := _borrowed[wrapper]():
        return handle
    handle = Handle(getattr(wrapper, attribute), parent)
    _borrowed[wrapper] = weakref.ref(handle)
    return handle


def _take_over(
    reference: weakref.ref[Any],
    attribute: str,
    free: Callable[[Any], None],
    is_exiting: Callable[[], bool] = sys.is_finalizing,  # By then, the module's names may be gone.
) -> None:
    if is_exiting() or (wrapper := reference()) is None or not (handle := _borrowed[wrapper]()):
        return
    setattr(wrapper, attribute, None)
    wrapper._exit_stack.close()  # Whatever else depends on the pointer has to go before it does.
    handle.own(free)
    for user in list(handle.users):
        user.close()


def replace_borrowed(wrapper: Any, attribute: str, pointer: Any) -> None:
    """Put another pointer in a wrapper. The old one is no longer the wrapper's to free."""
    _borrowed[wrapper] = lambda: None
    setattr(wrapper, attribute, pointer)


def require_open(llm: llama_cpp.Llama) -> None:
    if llm._model.model is None:
        raise ValueError("this Llama is closed")


def borrow_model(llm: llama_cpp.Llama) -> Handle:
    require_open(llm)
    return borrow(llm._model, "model", llama_cpp.llama_model_free, llm)
