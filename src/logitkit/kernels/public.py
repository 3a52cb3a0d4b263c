"""The kernels as users call them: a tensor goes to a torch operator if autograd or torch.compile
must see the call. They are Python functions, since torch.compile cannot trace a compiled one."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from numpy import ndarray

from logitkit.kernels import _ops, divergence
from logitkit.kernels.arrays import is_compiling, needs_gradient

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _public(kernel: Callable[_P, _R], *, gives_tokens: bool = False) -> Callable[_P, _R]:
    name = kernel.__name__
    is_unary = name not in ("merge", "kl_divergence")

    @functools.wraps(kernel)
    def function(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if arguments and type(arguments[0]) is ndarray and is_unary:
            return kernel(*arguments, **keywords)
        if is_compiling() or (not gives_tokens and _any_needs_gradient(name, arguments, keywords)):
            from logitkit.kernels.autograd import functions

            result: _R = getattr(functions, name)(*arguments, **keywords)
            return result
        return kernel(*arguments, **keywords)

    function.__module__ = __name__  # For pickle.
    return function


def _any_needs_gradient(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    values = [*arguments, *keywords.values()]
    if name == "merge":
        values += [each for value in values if isinstance(value, list | tuple) for each in value]
    return needs_gradient(*values)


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
