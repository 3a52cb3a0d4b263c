"""The head of a transformers model, found by watching one pass."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from logitkit.engines.transformers.modes import evaluating
from logitkit.kernels.head import Layer
from logitkit.kernels.head.matrix import TorchMatrix
from logitkit.kernels.head.norm import Norm, UnknownNorm

_TOKENS = 4
_TINY, _HUGE = 2.0**-10, 2.0**40


class UnsupportedHead(ValueError):
    """The model's logits are not a softcap of a scaled linear layer's."""


@dataclass(frozen=True)
class ModuleNorm:
    """The model's own, of whatever form."""

    module: nn.Module
    dtype: torch.dtype

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        normal: torch.Tensor = self.module(states.to(self.dtype)[None])[0]
        return normal

    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())


class _Step(NamedTuple):
    module: nn.Module
    before: torch.Tensor
    after: torch.Tensor


def read_layer(model: nn.Module) -> Layer:
    """Raises UnsupportedHead unless the layer reproduces the model's logits."""
    try:
        return _measure(model, plain_linear(model))
    except UnsupportedHead as error:
        raise UnsupportedHead(
            f"cannot reproduce the head of {type(model).__name__}: {error}"
        ) from None


def plain_linear(model: Any) -> nn.Linear:
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    if layer is None:
        raise UnsupportedHead("it has no output layer (load it with AutoModelForCausalLM)")
    # Adapters, quantisation, sharding and offloading each replace one of these.
    if (
        getattr(layer.forward, "__func__", None) is not nn.Linear.forward
        or type(layer.weight) is not nn.Parameter
        or layer.weight.is_meta
    ):
        raise UnsupportedHead(
            f"its output layer, a {type(layer).__name__}, is no plain linear layer"
        )
    if layer._forward_hooks or layer._forward_pre_hooks or model._forward_hooks:
        raise UnsupportedHead("hooks on it or on its output layer may change its logits")
    linear: nn.Linear = layer
    return linear


def suppressed_tokens(generation_config: Any) -> list[int]:
    tokens = getattr(generation_config, "suppress_tokens", None)
    return [] if tokens is None else [int(token) for token in tokens if token >= 0]


def weights_of(layer: nn.Linear) -> dict[str, Any]:
    return {"matrix": TorchMatrix(layer.weight), "bias": layer.bias}


@contextmanager
def capturing_hidden_states(model: Any) -> Iterator[list[torch.Tensor]]:
    """Collects the output layer's inputs, and gives it no position to compute."""
    taken: list[torch.Tensor] = []

    def take(_layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        taken.append(inputs[0])
        return inputs[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(_in_this_thread(take)):
        yield taken


def _in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads may be running the same model."""
    thread = threading.get_ident()
    return lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None


def _measure(model: Any, layer: nn.Linear) -> Layer:
    """The layer's output is swapped for a probe, whose range shows what real logits would hide."""
    inputs: list[torch.Tensor] = []
    probes: list[torch.Tensor] = []
    steps: list[_Step] = []
    finals: list[torch.Tensor] = []

    def swap(_layer: nn.Module, given: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        inputs.append(given[0])
        probes.append(_probe(output))
        return probes[-1].clone()

    def note(module: nn.Module, given: tuple[Any, ...], output: object) -> None:
        if len(given) == 1 and torch.is_tensor(given[0]) and torch.is_tensor(output):
            steps.append(_Step(module, given[0].clone(), output.clone()))

    def note_final(_module: nn.Module, _given: object, output: object) -> None:
        if torch.is_tensor(states := getattr(output, "last_hidden_state", None)):
            finals.append(states.clone())

    with ExitStack() as stack, evaluating(model):
        stack.enter_context(layer.register_forward_hook(_in_this_thread(swap)))
        # With `output_hidden_states`, transformers would leave hooks of its own on the model.
        for module in model.modules():
            hook = note if _may_be_a_norm(module) else note_final
            stack.enter_context(module.register_forward_hook(_in_this_thread(hook)))
        try:
            device = model.get_input_embeddings().weight.device
            ids = torch.arange(10, 10 + _TOKENS, device=device)[None] % layer.out_features
            logits = model(input_ids=ids, use_cache=False, return_dict=True).logits
        except Exception as error:  # The model's own code may raise anything.
            raise UnsupportedHead(f"a trial pass failed: {error}") from error
    if len(inputs) != 1 or not finals or not _same(inputs[0], finals[-1]):
        raise UnsupportedHead("its output layer does not read the last hidden states as they are")
    scale, softcap = _fit(probes[0], logits)
    norm = _find_norm(model, steps, finals[-1])
    suppressed = tuple(suppressed_tokens(getattr(model, "generation_config", None)))
    return Layer(
        norm=norm, scale=scale, softcap=softcap, suppressed=suppressed, **weights_of(layer)
    )


def _probe(like: torch.Tensor) -> torch.Tensor:
    """Of both signs, from 0.01 to 1,000, after a tiny value and a huge one."""
    places = torch.arange(like.numel(), dtype=torch.float64, device=like.device)
    probe = 10 ** (places * 0.618034 % 1 * 5 - 2) * (1 - places % 2 * 2)
    probe[0], probe[1] = _TINY, _HUGE
    return probe.view(like.shape)


def _fit(probe: torch.Tensor, logits: torch.Tensor) -> tuple[float | None, float | None]:
    """The scale and softcap that make the one into the other."""
    if logits.shape == probe.shape:
        logits = logits.to(probe)
        low, high = logits.flatten()[:2].tolist()
        if 0 < low < high < math.inf:
            softcap = high if high < low / _TINY * _HUGE / 2 else None
            scale = (softcap * math.atanh(low / softcap) if softcap else low) / _TINY
            expected = softcap * (probe * scale / softcap).tanh() if softcap else probe * scale
            if torch.allclose(logits, expected, rtol=1e-5, atol=0):
                return (None if math.isclose(scale, 1, rel_tol=1e-6) else scale), softcap
    raise UnsupportedHead("it does more to its output layer's result than to scale and softcap it")


def _may_be_a_norm(module: nn.Module) -> bool:
    return not any(module.children()) and all(each.ndim == 1 for each in module.parameters())


def _find_norm(model: nn.Module, steps: list[_Step], last: torch.Tensor) -> Norm:
    """The module that made the last hidden states, if it treats each position on its own."""
    for module, before, after in steps:
        if before.shape == last.shape and _same(after, last) and not _same(before, last):
            norm = ModuleNorm(module, before.dtype)
            if torch.allclose(norm(before[0, -1:]).float(), last[0, -1:].float(), 0.02, 1e-3):
                return norm
    return UnknownNorm(f"{type(model).__name__} ends in no norm that could be found")


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.equal(one, other.to(one))
