"""The head of a GGUF, from its tensors and keys."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.head.file import GgufFile
from logitkit.engines.llama_cpp.head.matrix import GgmlMatrix
from logitkit.kernels.head import Layer
from logitkit.kernels.head.layer import positive
from logitkit.kernels.head.norm import Centred, Norm, RootMeanSquare, UnknownNorm

_KNOWN_TENSORS = {"output.weight", "output.bias", "output_norm.weight", "output_norm.bias"}
# What `logit_scale` means is in llama.cpp's code for each architecture, and not in the file.
_POWER_OF_SCALE = {
    **dict.fromkeys(["command-r", "cohere2", "cohere2moe"], 1),
    **dict.fromkeys(["granite", "granitemoe", "granitehybrid", "granite_swa", "graniteswitch"], -1),
}
# These ban tokens, or scale by constants that the file need not hold.
_OTHER_HEADS = {"chameleon", "grok", "minicpm", "minicpm3"}


def read_layer(path: Path) -> Layer:
    file = GgufFile(path)
    architecture = (file.value("general.architecture", bytes) or b"").decode(errors="replace")
    weight = file.tensors.get("output.weight") or file.tensors.get("token_embd.weight")
    if weight is None or not architecture:
        raise ValueError(f"{path} is no language model: it lacks an architecture or an output")
    scale = _read_constant(file, f"{architecture}.logit_scale")
    extras = {name for name in file.tensors if name.startswith(("output.", "output_norm."))}
    if extras := extras - _KNOWN_TENSORS:
        raise ValueError(f"cannot reproduce the head of {path}, which has {min(extras)}")
    if architecture in _OTHER_HEADS or (scale and architecture not in _POWER_OF_SCALE):
        raise ValueError(
            f"cannot reproduce the head of {path}: llama.cpp adjusts the logits of this "
            f"{architecture} model in a way of its own"
        )
    matrix = GgmlMatrix(weight)
    softcap = _read_constant(file, f"{architecture}.final_logit_softcapping")
    if softcap is None and architecture == "gemma2":
        softcap = 30.0  # llama.cpp's default.
    return Layer(
        matrix,
        _read_norm(file, architecture, matrix),
        _read_vector(file, "output.bias", matrix.shape[0]),
        scale ** _POWER_OF_SCALE[architecture] if scale else None,
        softcap,
        tuple(token for token in file.integers("tokenizer.ggml.suppress_tokens") if token >= 0),
    )


def _read_norm(file: GgufFile, architecture: str, matrix: GgmlMatrix) -> Norm:
    """Gemma's 1 + weight is summed in the file."""
    gain = _read_vector(file, "output_norm.weight", matrix.shape[1])
    shift = _read_vector(file, "output_norm.bias", matrix.shape[1])
    rms_eps = _read_constant(file, f"{architecture}.attention.layer_norm_rms_epsilon")
    eps = _read_constant(file, f"{architecture}.attention.layer_norm_epsilon")
    if gain is not None and eps is None and shift is None and rms_eps is not None:
        return RootMeanSquare(matrix, gain, rms_eps)
    if gain is not None and eps is not None and rms_eps is None:
        return Centred(RootMeanSquare(matrix, gain, eps), 0 if shift is None else shift)
    return UnknownNorm(f"{file.path} does not say what its final norm is")


def _read_constant(file: GgufFile, key: str) -> float | None:
    """llama.cpp takes 0 for none."""
    return positive(f"{key} in {file.path}", file.value(key, float) or None)


def _read_vector(file: GgufFile, name: str, length: int) -> NDArray[Any] | None:
    if (tensor := file.tensors.get(name)) is None:
        return None
    if tensor.shape != (1, 1, 1, length) or tensor.type_name not in ("f32", "f16", "bf16"):
        raise ValueError(f"{file.path} is damaged: {name} is not {length} floats")
    values = gguf.dequantize(tensor.mapped(), gguf.GGMLQuantizationType(tensor.type))
    return np.array(values, np.float32)
