"""The product of hidden states with listed rows of a head's weight, as an operator."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from logitkit.kernels import on_device
from logitkit.kernels._gradient import multiply_listed
from logitkit.kernels.autograd.library import operator
from logitkit.kernels.head.blocks import even_spans

_GATHERED_BYTES = 2**21  # They stay in a core's cache until they are multiplied.


def _has_kernel(*matrices: Tensor) -> bool:
    """On a GPU, torch's own operations take several times as long as reading the rows."""
    return all(
        on_device(x)
        and x.itemsize <= 4
        and x.stride(1) == 1
        and (x.data_ptr() | x.stride(0) * x.itemsize | x.shape[1] * x.itemsize) % 16 == 0
        for x in matrices
    )


def _sum_bags(matrix: Tensor, ids: Tensor, shares: Tensor, starts: Tensor) -> Tensor:
    if _has_kernel(matrix) and len(ids):
        out = matrix.new_empty(len(starts) - 1, matrix.shape[1])
        multiply_listed(matrix, ids, shares, out, starts)
        return out
    return embedding_bag(ids, matrix, starts[:-1], mode="sum", per_sample_weights=shares)


def _fake_gradient(
    _upstream: Tensor, states: Tensor, weight: Tensor, _ids: Tensor, for_weight: bool
) -> Tensor:
    return states.new_empty(weight.shape if for_weight else states.shape)


@operator("listed_product_backward", _fake_gradient)
def _backward(
    upstream: Tensor, states: Tensor, weight: Tensor, ids: Tensor, for_weight: bool
) -> Tensor:
    """Either gradient is a bag of rows for each of its own, so nothing is stored for each id."""
    shares, flat, k = upstream.contiguous().view(-1), ids.contiguous().view(-1), ids.shape[1]
    if not for_weight:
        return _sum_bags(weight, flat, shares, torch.arange(0, len(flat) + 1, k, device=ids.device))
    # Padding has no share, and is spread out so that no bag gets long.
    spread = torch.arange(len(flat), device=ids.device) % len(weight)
    keys, order = flat.where(shares != 0, spread).int().sort(stable=True)
    tokens = torch.arange(len(weight) + 1, dtype=keys.dtype, device=ids.device)
    return _sum_bags(states, order // k, shares[order], torch.searchsorted(keys, tokens))


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors  # Under checkpointing, they can be read only once.
    return tuple(
        _backward(upstream, *saved, bool(i)) if ctx.needs_input_grad[i] else None for i in range(2)
    )


@operator(
    "listed_product",
    lambda states, _weight, ids: states.new_empty(ids.shape),
    _differentiate,
    lambda ctx, inputs, _output: ctx.save_for_backward(*inputs),
)
def listed_product(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """[position, k]: each state times the rows of the weight that its ids name."""
    out = states.new_empty(ids.shape)
    if _has_kernel(weight, states):
        multiply_listed(weight, ids.contiguous(), states, out)
        return out
    for rows in even_spans(len(ids), max(_GATHERED_BYTES // (ids.shape[1] * weight[0].nbytes), 1)):
        torch.bmm(embedding(ids[rows], weight), states[rows, :, None], out=out[rows, :, None])
    return out
