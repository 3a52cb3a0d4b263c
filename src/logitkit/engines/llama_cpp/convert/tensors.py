"""One tensor's way from a safetensors file into a GGUF."""

import math

import gguf
import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.convert.supported import UnsupportedError

WEIGHT_TYPES = {
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
}
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class Tensor:
    def __init__(self, name: str, source: LocalTensor, weight_type: str) -> None:
        self._name = name
        self._source = source
        self.shape = source.shape
        # llama.cpp wants the norms in float32.
        self.type, _ = WEIGHT_TYPES[weight_type if len(self.shape) > 1 else "f32"]
        if source.dtype not in _STORED_AS:
            raise UnsupportedError(f"{name} is stored as {source.dtype}")
        span = source.data_range
        if (
            span.size != math.prod(self.shape) * np.dtype(_STORED_AS[source.dtype]).itemsize
            or span.offset + span.size > span.filename.stat().st_size
        ):
            raise ValueError(f"{span.filename.name} is truncated or damaged at {name}")
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        if self.shape[-1] % block:
            raise ValueError(
                f'{weight_type} needs widths that {block} divides: use weight_type "f16"'
            )
        self.nbytes: int = math.prod(self.shape) // block * block_bytes

    def convert(self, rotary_head_size: int | None) -> NDArray[np.generic]:
        values = self._read()
        limit = np.inf if self.type == gguf.GGMLQuantizationType.F32 else _FLOAT16_MAX
        if not -limit < values.min() <= values.max() < limit:
            raise ValueError(f"{self._name} has NaN, or a value too large for {self.type.name}")
        if rotary_head_size:
            # transformers pairs row i of a head with row i + size / 2; llama.cpp pairs neighbours.
            halves = values.reshape(-1, 2, rotary_head_size // 2, self.shape[-1])
            values = halves.swapaxes(1, 2).reshape(self.shape)
        return gguf.quantize(values, self.type)

    def _read(self) -> NDArray[np.float32]:
        span, dtype = self._source.data_range, self._source.dtype
        stored = np.fromfile(
            span.filename, _STORED_AS[dtype], math.prod(self.shape), offset=span.offset
        ).reshape(self.shape)
        if dtype == "BF16":
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)
