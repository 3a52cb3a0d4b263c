"""Running a model for its results alone, whatever mode its owner left it in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modules = [model]
    for module in modules:  # model.modules() spells out every name, which shows in a short pass.
        modules += [child for child in module._modules.values() if child is not None]
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        # Tensors made in inference mode, the cache's or the model's, are of no use outside it.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
