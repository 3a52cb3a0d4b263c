"""A GGUF's tensor as an output matrix: mapped, and multiplied in its own type by ggml."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.head import ggml
from logitkit.engines.llama_cpp.head.file import Tensor
from logitkit.engines.llama_cpp.native import native_call
from logitkit.kernels import get_num_threads, usable_cores
from logitkit.kernels.head import Matrix

_ALIGNMENT = 64
_NODES = 4


class GgmlMatrix(Matrix):
    def __init__(self, tensor: Tensor) -> None:
        *others, tokens, features = tensor.shape
        if others != [1, 1]:
            raise ValueError(f"{tensor.path} is damaged: {tensor.name} is not a matrix")
        if not ggml.cpu_traits(tensor.type).contents.vec_dot:
            raise ValueError(
                f"{tensor.name} in {tensor.path} is {tensor.type_name}, which ggml cannot multiply"
            )
        self.shape = tokens, features
        self._type, self._weight = tensor.type, tensor.mapped().reshape(tokens, -1)
        self._cores = usable_cores()

    def multiply(self, states: NDArray[Any], first: int, out: NDArray[Any]) -> None:
        if not len(states):
            return
        # ggml quantises the states, which can turn NaN into a number.
        sound = np.isfinite(states).all(axis=1)
        if not sound.all():
            states = np.where(sound[:, None], states, np.float32(0))
        product = out if out.flags.c_contiguous else np.empty_like(out, order="C")
        with native_call(), ExitStack() as stack:
            self._compute(stack, states, self._weight[first : first + out.shape[1]], product)
        if product is not out:
            out[...] = product
        out[~sound] = np.nan

    def _compute(
        self, stack: ExitStack, states: NDArray[Any], rows: NDArray[Any], out: NDArray[Any]
    ) -> None:
        """Nothing of ggml's outlives a call, so threads may share the matrix."""
        size = _NODES * ggml.tensor_overhead() + ggml.graph_overhead(_NODES, False)
        context = ggml.new_context(ggml.InitParams(size, None, True))
        stack.callback(ggml.free_context, context)
        left = ggml.new_matrix(context, self._type, self.shape[1], len(rows))
        right = ggml.new_matrix(context, ggml.F32, self.shape[1], len(states))
        product = ggml.multiply(context, left, right)
        for tensor, array in ((left, rows), (right, states), (product, out)):
            address = array.ctypes.data
            slack = address % _ALIGNMENT  # A buffer must be aligned; a tensor in it need not be.
            buffer = ggml.wrap_memory(address - slack, array.nbytes + slack)
            stack.callback(ggml.free_buffer, buffer)
            ggml.place_tensor(buffer, tensor, address)
        graph = ggml.new_graph(context, _NODES, False)
        ggml.add_to_graph(graph, product)
        backend = ggml.new_backend()
        stack.callback(ggml.free_backend, backend)
        ggml.set_threads(backend, min(get_num_threads(), self._cores))
        if status := ggml.compute(backend, graph):
            raise RuntimeError(f"ggml failed with status {status}")
