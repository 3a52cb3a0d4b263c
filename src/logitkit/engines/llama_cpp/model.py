"""Weights in memory: loaded from a file, or shared with a `Llama`."""

import os
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from logitkit.engines.llama_cpp.native import Handle, borrow_model, first_cause, native_call


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    handle: Handle
    owner: llama_cpp.Llama | None = None

    def __post_init__(self) -> None:
        pointer = self.handle.pointer
        vocab_type = llama_cpp.llama_vocab_type(llama_cpp.llama_model_get_vocab(pointer))
        if (
            llama_cpp.llama_model_has_encoder(pointer)
            or llama_cpp.llama_model_is_diffusion(pointer)
            or not llama_cpp.llama_model_has_decoder(pointer)
            or vocab_type == llama_cpp.LLAMA_VOCAB_TYPE_NONE
        ):
            raise not_a_generator(self.name)


def not_a_generator(name: str) -> ValueError:
    return ValueError(f"{name} is not a decoder-only language model with a tokenizer")


def load_model(name: str, path: Path, n_gpu_layers: int) -> Model:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(
                f"{path} is not a GGUF file (for safetensors, give the model's folder or repo)"
            )
    with native_call() as errors:
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = n_gpu_layers
        pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if pointer is None:
            raise ValueError(
                f"cannot load {path}, which may be truncated or damaged: {first_cause(errors)}"
            )
        return Model(name, path, Handle(pointer).own(llama_cpp.llama_model_free))


def share_model(llm: llama_cpp.Llama) -> Model:
    handle = borrow_model(llm)
    if llm.model_params.vocab_only:
        raise ValueError("this Llama has no weights: it was made with vocab_only=True")
    return Model(llm.model_path, Path(llm.model_path), handle, llm)


def has_gpu() -> bool:
    with native_call():
        return bool(llama_cpp.llama_supports_gpu_offload())
