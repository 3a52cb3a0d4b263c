"""The kernels as users call them: a tensor goes to a torch operator if autograd or torch.compile
must see the call. They are Python functions, since torch.compile cannot trace a compiled one."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from numpy import ndarray

from logitkit.kernels import _ops, divergence
from logitkit.kernels._arrays import call_unless_gradient
from logitkit.kernels.arrays import is_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _public(kernel: Callable[_P, _R], *, gives_tokens: bool = False) -> Callable[_P, _R]:
    name = kernel.__name__
    is_unary = name not in ("merge", "kl_divergence")

    @functools.wraps(kernel)
    def function(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        is_numpy = is_unary and len(arguments) > 0 and type(arguments[0]) is ndarray
        if is_numpy or not is_compiling():
            result: _R = call_unless_gradient(kernel, arguments, keywords, gives_tokens or is_numpy)
            if result is not None:
                return result
        from logitkit.kernels.autograd import functions

        result = getattr(functions, name)(*arguments, **keywords)
        return result

    function.__module__ = __name__  # For pickle.
    return function


sample = _public(_ops.sample, gives_tokens=True)
argmax = _public(_ops.argmax, gives_tokens=True)
top_k = _public(_ops.top_k)
top_logprobs = _public(_ops.top_logprobs)
logsumexp = _public(_ops.logsumexp)
entropy = _public(_ops.entropy)
nll = _public(_ops.nll)
filter_logits = _public(_ops.filter_logits)
softcap = _public(_ops.softcap)
log_softmax = _public(_ops.log_softmax)
merge = _public(_ops.merge)
kl_divergence = _public(divergence.kl_divergence)
