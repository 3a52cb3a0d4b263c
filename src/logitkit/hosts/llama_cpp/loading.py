"""From the arguments of `load` to an engine."""

import os

import llama_cpp

from logitkit.engine import Engine, check_integer
from logitkit.hosts.llama_cpp.context import ContextOptions
from logitkit.hosts.llama_cpp.engine import LlamaEngine
from logitkit.hosts.llama_cpp.model import Model, has_gpu, load_model, share_model
from logitkit.hosts.llama_cpp.source import SourceOptions, find_gguf


def load_engine(
    model: object,
    source: SourceOptions,
    context: ContextOptions,
    n_gpu_layers: int | None,
) -> Engine:
    if isinstance(model, llama_cpp.Llama):
        source.allow_only(for_a="Llama")
        if n_gpu_layers is not None:
            raise ValueError("n_gpu_layers does not apply to a Llama: its weights are in place")
        return LlamaEngine(share_model(model), context)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            "model must be a path, a Hugging Face repo or a llama_cpp.Llama, "
            f"got {type(model).__name__}"
        )
    return LlamaEngine(open_model(model, source, n_gpu_layers), context)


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
