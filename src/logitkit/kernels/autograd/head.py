"""A head's statistics as an operator, whose backward pass computes each tile of logits again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from logitkit.kernels._gradient import differentiate
from logitkit.kernels.autograd import functions
from logitkit.kernels.autograd.backward import (
    coefficients,
    offsets_for,
    save,
    saved,
    terms_for,
)
from logitkit.kernels.autograd.library import operator
from logitkit.kernels.autograd.listed import listed_product
from logitkit.kernels.autograd.operators import (
    Three,
    fake_statistics,
    three_results,
    used,
)
from logitkit.kernels.autograd.settings import Number, unpack
from logitkit.kernels.head.blocks import even_spans
from logitkit.kernels.head.layer import Layer
from logitkit.kernels.head.matrix import TorchMatrix
from logitkit.kernels.head.tiled import SLICE_BYTES, TiledHead

# A block's gradient for the weight is summed inside one product, so blocks should be tall.
_BLOCK_POSITIONS, _BLOCK_FEATURES = 8192, 2**24
# For a GPU's tile of logits, and the sums of the states' gradient.
_DEVICE_BYTES = 240 * 10**6


def _new_gradients(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    _scale: object,
    wanted: Sequence[bool],
    *_: Any,
) -> Three:
    return (
        states.new_empty(states.shape if wanted[0] else 0),
        weight.new_empty(weight.shape if wanted[1] else 0),
        bias.new_empty(bias.shape) if wanted[2] and bias is not None else weight.new_empty(0),
    )


def _add_product(sums: Tensor, tile: Tensor, weight: Tensor) -> None:
    if sums.is_cuda and sums.dtype != tile.dtype:
        torch.addmm(sums, tile, weight, out_dtype=sums.dtype, out=sums)
    else:
        sums += tile @ weight


@operator("head_backward", _new_gradients)
def _backward(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float | None,
    wanted: Sequence[bool],
    logsumexp: Tensor,
    of_p: Tensor | None,
    of_log: Tensor | None,
    of_target: Tensor | None,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    settings = unpack(layout, numbers, tensors)
    width, flat = settings["vocab_size"], states.reshape(-1, states.shape[-1])
    own = {"of_p": of_p, "of_log": of_log, "of_target": of_target}
    scaled = {name: x * scale if scale and x is not None else x for name, x in own.items()}
    terms = terms_for(settings, logsumexp, **scaled)
    offsets = offsets_for(settings, states, (*states.shape[:-1], width))
    offsets = offsets if offsets is None else offsets.reshape(-1, width)
    to_states, to_weight, to_bias = _new_gradients(states, weight, bias, scale, wanted)
    to_weight[width if len(flat) else 0 :] = 0
    layer = Layer(TorchMatrix(weight), None, bias, scale, None)
    wide = layer.matrix.wide_dtype
    bias_sums = torch.zeros_like(to_bias, dtype=wide)
    height = max(min(_BLOCK_POSITIONS, _BLOCK_FEATURES // flat.shape[1], len(flat)), 1)
    room = (
        _DEVICE_BYTES - height * flat.shape[1] * wide.itemsize
        if states.is_cuda
        else 2 * SLICE_BYTES
    )
    spans = even_spans(width, max(room // weight.itemsize // height, 1))
    memory = states.new_empty(height * spans[0].stop)
    for rows in even_spans(len(flat), height) if len(flat) else ():
        block, own_terms = flat[rows], terms.of_rows(rows)
        sums = torch.zeros_like(block, dtype=wide) if wanted[0] else None
        for span in spans:
            tile = memory[: len(block) * (span.stop - span.start)].view(len(block), -1)
            layer.fill(block, span.start, tile)
            own_offsets = None if offsets is None else offsets[rows, span]
            differentiate(
                tile, own_terms, tile.shape[1], out=tile, offsets=own_offsets, first_id=span.start
            )
            if sums is not None:
                _add_product(sums, tile, weight[span])
            if wanted[1]:
                to_weight[span].addmm_(tile.T, block, beta=bool(rows.start))
            if wanted[2]:
                bias_sums[span] += tile.sum(0, dtype=wide)
        if sums is not None:
            to_states.view(flat.shape)[rows] = sums
    return to_states, to_weight, to_bias.copy_(bias_sums)


def _save(ctx: Any, inputs: Sequence[Any], output: Three) -> None:
    states, has_nll, has_entropy, weight, bias, ctx.scale = inputs[:6]
    ctx.has = has_nll, has_entropy
    save(ctx, inputs, states, weight, bias, output[0], output[2])


def _differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
    states, weight, bias, logsumexp, entropy, packed = saved(ctx)
    wanted = [bool(ctx.needs_input_grad[i]) for i in (0, 3, 4)]
    own = coefficients(used(ctx, gradients), entropy).values()
    found = _backward(states, weight, bias, ctx.scale, wanted, logsumexp, *own, *packed)
    to_states, *others = (
        x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True)
    )
    return to_states, None, None, *others


@operator("head_statistics", fake_statistics, _differentiate, _save)
def _statistics(
    states: Tensor,
    has_nll: bool,
    has_entropy: bool,
    weight: Tensor,
    bias: Tensor | None,
    scale: float | None,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    settings = unpack(layout, numbers, tensors)
    layer = Layer(TorchMatrix(weight), None, bias, scale, settings.pop("softcap"))
    head = TiledHead(layer, settings.pop("vocab_size"))
    head.device_rows_bytes = _DEVICE_BYTES
    found = head.whole_statistics(states, True, {"with_entropy": has_entropy, **settings})
    return three_results(found, states, has_nll)


def _operands(
    layer: Layer, hidden: Tensor, normalized: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """(states, weight, bias), all of the weight's dtype."""
    weight = layer.matrix.parameter
    if not normalized and layer.norm is not None:
        hidden = layer.norm(hidden.reshape(-1, hidden.shape[-1])).reshape(hidden.shape)
    bias = None if layer.bias is None else layer.bias.to(weight.dtype)
    return hidden.to(weight.dtype), weight, bias


def statistics(
    layer: Layer, width: int, hidden: Tensor, normalized: bool, with_entropy: bool, **settings: Any
) -> Any:
    states, *weights = _operands(layer, hidden, normalized)
    own = functions.packed({**settings, "softcap": layer.softcap, "vocab_size": width})
    return _statistics(states, "targets" in settings, with_entropy, *weights, layer.scale, *own)


def logits(
    layer: Layer, width: int, hidden: Tensor, normalized: bool, ids: Tensor | None = None
) -> Tensor:
    """Before the softcap: all of them, or those of each position's ids."""
    states, weight, bias = _operands(layer, hidden, normalized)
    if ids is None:
        with torch.autocast(weight.device.type, enabled=False):
            found = linear(states, weight[:width], None if bias is None else bias[:width])
    else:
        flat = states.reshape(-1, states.shape[-1]), weight, ids.reshape(-1, ids.shape[-1])
        found = listed_product(*flat).reshape(ids.shape)
        if bias is not None:  # Summed in half floats, a frequent token's gradient would saturate.
            found = found + bias.to(layer.matrix.wide_dtype)[ids].to(found.dtype)
    return found if layer.scale is None else found * layer.scale
