"""The operator behind every backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from logitkit.kernels import filter_logits
from logitkit.kernels._gradient import differentiate
from logitkit.kernels.autograd.library import operator
from logitkit.kernels.autograd.settings import Number, unpack
from logitkit.kernels.terms import Terms, make_terms


def terms_for(settings: Mapping[str, Any], logsumexp: Tensor, **terms: Any) -> Terms:
    terms |= {name: settings.get(name) for name in ("temperature", "softcap", "vocab_size")}
    if (targets := settings.get("targets")) is not None:
        terms |= {"target": targets, "ignore_index": settings.get("ignore_index", -100)}
    return make_terms(logsumexp, **terms)


def offsets_for(settings: Mapping[str, Any], like: Tensor, shape: Sequence[int]) -> Tensor | None:
    """The biases and the mask as a row to add, or as one for each row if they differ by row."""
    own: dict[str, Any] = {
        name: settings.get(name) for name in ("logit_bias", "mask", "vocab_size")
    }
    if own["logit_bias"] is None and own["mask"] is None:
        return None
    is_shared = (
        not isinstance(own["logit_bias"], list)
        and getattr(own["mask"], "ndim", 2 * (own["mask"] is not None)) < 2
        and isinstance(own["vocab_size"], int | None)
    )
    zeros = like.new_zeros(shape[-1], dtype=torch.promote_types(like.dtype, torch.float32))
    found: Tensor = filter_logits(zeros if is_shared else zeros.expand(shape), errors="mark", **own)
    return found.expand(shape)


def coefficients(gradients: Sequence[Tensor | None], entropy: Tensor) -> dict[str, Any]:
    """The `of_` terms, given the gradients with respect to a row's statistics."""
    to_logsumexp, to_nll, to_entropy = gradients
    parts = [each for each in (to_logsumexp, to_nll) if each is not None]
    if to_entropy is not None:
        # A bad row that the loss leaves out must not spoil its own zeros.
        parts.append(-to_entropy * entropy.nan_to_num())
    return {
        "of_p": sum(parts[1:], parts[0]) if parts else None,
        "of_log": None if to_entropy is None else -to_entropy,
        "of_target": to_nll,
    }


@operator("softmax_backward", lambda logits, *_: logits.new_empty(logits.shape))
def softmax_backward(
    logits: Tensor,
    logsumexp: Tensor,
    of_p: Tensor | None,
    of_log: Tensor | None,
    of_target: Tensor | None,
    upstream: Tensor | None,
    other: Tensor | None,
    other_logsumexp: Tensor | None,
    of_q: Tensor | None,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> Tensor:
    settings = unpack(layout, numbers, tensors)
    terms = terms_for(
        settings,
        logsumexp,
        other_logsumexp=other_logsumexp,
        of_p=of_p,
        of_log=of_log,
        of_q=of_q,
        of_target=of_target,
    )
    out, width = logits.new_empty(logits.shape), logits.shape[-1]
    offsets = offsets_for(settings, logits, logits.shape)
    if other is not None and other.shape[-1] < width:
        width = other.shape[-1]
        out[..., width:] = 0
    arrays: dict[str, Any] = {"out": out, "other": other, "upstream": upstream, "offsets": offsets}
    if logits.ndim > 3:  # The kernel follows the strides of three axes.
        logits = logits.contiguous()
        arrays = {name: x if x is None else x.contiguous() for name, x in arrays.items()}
    differentiate(logits, terms, width, **arrays)
    return out


def gradient_of(
    logits: Tensor,
    logsumexp: Tensor,
    packed: Sequence[Any],
    *,
    of_p: Tensor | None = None,
    of_log: Tensor | None = None,
    of_target: Tensor | None = None,
    upstream: Tensor | None = None,
    other: Tensor | None = None,
    other_logsumexp: Tensor | None = None,
    of_q: Tensor | None = None,
) -> Tensor:
    """The operator, with keywords."""
    found: Tensor = softmax_backward(
        logits, logsumexp, of_p, of_log, of_target, upstream, other, other_logsumexp, of_q, *packed
    )
    return found


def save(context: Any, inputs: Sequence[Any], *tensors: Tensor | None) -> None:
    """Keeps these tensors, and the packed settings with which the inputs end."""
    *_, layout, numbers, own = inputs
    context.settings, context.count = (layout, numbers), len(tensors)
    context.set_materialize_grads(False)
    context.save_for_backward(*tensors, *own)


def saved(context: Any) -> tuple[Any, ...]:
    """Those tensors, and then the packed settings."""
    tensors = context.saved_tensors
    return *tensors[: context.count], (*context.settings, list(tensors[context.count :]))
