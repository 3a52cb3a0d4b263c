"""`Head`, which also finds its weights in models and files."""

import os
import sys
from pathlib import Path
from typing import Any

from logitkit.checks import refuse_options
from logitkit.engines.wrappers import unwrap_for_passes
from logitkit.extras import needs_extra
from logitkit.kernels.head import Layer, TiledHead, layer_of_arrays


class Head(TiledHead):
    """A model's last step, from hidden states to tokens or losses, without storing the logits.

    logits = softcap(scale * (norm(hidden) @ weight.T + bias)). The weight is never copied.

    Args:
        weight: A NumPy or torch matrix of (tokens, hidden size); a transformers model; or the path
            of a GGUF. The last two bring their own norm, bias, scale and softcap.
        norm_weight: The gains of an RMS norm. Without it there is no norm.
        eps: The norm's; by default 1e-6.
        norm_offset: Added to `norm_weight`: 1 for Gemma.
        vocab_size: Later tokens are padding, and are left out.

    `hidden` is [..., hidden_size]. Results and errors are those of the kernel of the same name, and
    `normalized=True` skips the norm. `argmax` and `sample` never give a token that the model
    suppresses. The product has the weight's dtype, or float32 for NumPy's half floats, and its last
    bits can depend on the number of positions. A tile takes 16 to 80 MB on the CPU, and 118 MB on a
    GPU, or 240 MB with a gradient. Give CuPy arrays as `torch.from_dlpack(array)`.
    """

    def __init__(
        self,
        weight: Any,
        norm_weight: Any = None,
        eps: float | None = None,
        bias: Any = None,
        softcap: float | None = None,
        *,
        scale: float | None = None,
        norm_offset: float | None = None,
        vocab_size: int | None = None,
    ) -> None:
        parts = {
            "norm_weight": norm_weight,
            "eps": eps,
            "norm_offset": norm_offset,
            "bias": bias,
            "scale": scale,
            "softcap": softcap,
        }
        torch = sys.modules.get("torch")
        if isinstance(weight, str | os.PathLike) or (torch and isinstance(weight, torch.nn.Module)):
            refuse_options("a model, which has its own", **parts)
            layer = _read_layer(weight)
        elif hasattr(weight, "shape") or isinstance(weight, list | tuple):
            layer = layer_of_arrays(weight, **parts)
        else:
            raise TypeError(
                "weight must be a matrix, a transformers model or the path of a GGUF, "
                f"got {type(weight).__name__}"
            )
        super().__init__(layer, vocab_size)


def _read_layer(model: Any) -> Layer:
    if isinstance(model, str | os.PathLike):
        if not (path := Path(model).expanduser()).is_file():
            raise FileNotFoundError(
                f"there is no GGUF file at {path} (for a repo, give logitkit.load(repo).path)"
            )
        with needs_extra("llama"):
            from logitkit.engines.llama_cpp.head import read_layer

        return read_layer(path)
    from logitkit.engines.transformers import head

    return head.read_layer(unwrap_for_passes(model))
