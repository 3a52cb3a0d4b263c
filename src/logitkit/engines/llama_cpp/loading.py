"""From the arguments of `load` to an engine."""

import os
from contextlib import suppress
from dataclasses import replace

import llama_cpp

from logitkit.checks import check_integer
from logitkit.engines.llama_cpp.context import ContextOptions
from logitkit.engines.llama_cpp.engine import LlamaEngine
from logitkit.engines.llama_cpp.model import Model, has_gpu, load_model, share_model
from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

_INVARIANT_KV_TYPES = ("q8_0", "bf16")


def load_engine(
    model: object,
    source: SourceOptions,
    context: ContextOptions,
    n_gpu_layers: int | None,
    invariant: bool,
) -> LlamaEngine:
    *preferred, last = _invariant_choices(context) if invariant else [context]
    weights = _weights(model, source, n_gpu_layers)
    for options in preferred:
        with suppress(ValueError):  # q8_0 needs heads of whole blocks.
            return LlamaEngine(weights, options)
    return LlamaEngine(weights, last)


def _invariant_choices(context: ContextOptions) -> list[ContextOptions]:
    """With these, llama.cpp attends to a single token as it does to a batch."""
    if context.flash_attn is False:
        raise ValueError("invariant logits need flash_attn")
    if context.kv_type not in (None, *_INVARIANT_KV_TYPES):
        raise ValueError(
            f"invariant logits need a kv_type of {' or '.join(_INVARIANT_KV_TYPES)}, "
            f"got {context.kv_type!r}"
        )
    kv_types = [context.kv_type] if context.kv_type else _INVARIANT_KV_TYPES
    return [replace(context, flash_attn=True, kv_type=each, invariant=True) for each in kv_types]


def _weights(model: object, source: SourceOptions, n_gpu_layers: int | None) -> Model:
    if isinstance(model, llama_cpp.Llama):
        source.allow_only(for_a="Llama")
        if n_gpu_layers is not None:
            raise ValueError("n_gpu_layers does not apply to a Llama: its weights are in place")
        return share_model(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            "model must be a path, a Hugging Face repo or a llama_cpp.Llama, "
            f"got {type(model).__name__}"
        )
    return open_model(model, source, n_gpu_layers)


def open_model(
    model: str | os.PathLike[str], source: SourceOptions, n_gpu_layers: int | None
) -> Model:
    layers = (
        -1 if n_gpu_layers is None else check_integer("n_gpu_layers", n_gpu_layers, -1, 2**31 - 1)
    )
    if layers > 0 and not has_gpu():
        raise ValueError(
            f"n_gpu_layers is {layers}, but this build of llama-cpp-python finds no GPU"
        )
    name = f"{os.fspath(model)}/{source.file}" if source.file else os.fspath(model)
    return load_model(name, find_gguf(model, source), layers)
