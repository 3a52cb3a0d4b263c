"""Defining `torch.library` operators whose eager calls do not pay for the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def operator(
    name: str,
    fake: Function,
    backward: Function | None = None,
    save: Function | None = None,
    **options: Any,
) -> Callable[[Function], Function]:
    """Registers a kernel as `torch.ops.logitkit.<name>`, and gives the function to call.

    `backward` gives the gradients of the leading arguments, and the rest get none.
    """

    def define(kernel: Function) -> Function:
        registered = torch.library.custom_op(
            f"logitkit::{name}", kernel, mutates_args=(), **options
        )
        registered.register_fake(fake)
        with_gradient: Function = registered
        if backward is not None and save is not None:
            with_gradient = _add_gradient(registered, kernel, name, backward, save)

        def call(first: Any, *others: Any) -> Any:
            # While a graph is traced, its tensors are of subclasses.
            if type(first) is not torch.Tensor or torch.compiler.is_compiling():
                return registered(first, *others)
            return (with_gradient if torch.is_grad_enabled() else kernel)(first, *others)

        return call

    return define


def _add_gradient(
    registered: Any, kernel: Function, name: str, backward: Function, save: Function
) -> Function:
    def padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        found = backward(ctx, *gradients)
        return *found, *ctx.no_gradients[len(found) :]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # An operator's "no gradient" for a list of tensors is a list.
        ctx.no_gradients = [
            [None] * len(x) if isinstance(x, list) and all(map(torch.is_tensor, x)) else None
            for x in inputs
        ]
        save(ctx, inputs, output)

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.no_gradients = [None] * len(inputs)
        save(ctx, inputs, output := kernel(*inputs))
        return output

    registered.register_autograd(padded, setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded)}
    eager: Any = type(f"logitkit_{name}", (torch.autograd.Function,), methods)
    apply: Function = eager.apply
    return apply
