"""Running a model whatever mode its owner left it in, and noticing when the owner changes it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        # Tensors made in inference mode, the cache's or the model's, are of no use outside it.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def casting_afresh() -> Iterator[None]:
    """A graph that read autocast's cached weights would miss updates, and outlive that memory."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()


def has_hooks(model: torch.nn.Module) -> bool:
    """transformers' own collect outputs that no pass here asks for."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    for module in model.modules():
        tables += module._forward_hooks, module._forward_pre_hooks
    hooks = (hook for table in tables for hook in table.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


class Snapshot:
    """All that decides which kernels a pass runs, and on which memory. It keeps that memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tensors: list[torch.Tensor] = []
        kind = next(model.parameters()).device.type
        self._state: list[object] = [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            torch.backends.cuda.matmul.fp32_precision,
            has_hooks(model),
        ]
        for module in model.modules():
            own = [value for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES]
            self._state.append(
                (id(module), self._summary([module._parameters, module._buffers, own]))
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._state == other._state

    def _summary(self, value: object) -> object:
        """PEFT keeps which adapters are on, and their scales, in plain attributes."""
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            self._tensors.append(value.data)
            return value.data_ptr(), value.dtype
        if isinstance(value, dict):
            return list(value), self._summary(list(value.values()))
        return list(map(self._summary, value)) if isinstance(value, list | tuple) else id(value)
