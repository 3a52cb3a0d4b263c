"""An operator for each kernel. Its last three arguments are the packed settings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitkit import kernels
from logitkit.kernels._rows import merge_weights
from logitkit.kernels.autograd.backward import coefficients, gradient_of, save, saved
from logitkit.kernels.autograd.library import operator
from logitkit.kernels.autograd.settings import Number, unpack
from logitkit.kernels.divergence import divergence_and_sums

Three = tuple[Tensor, Tensor, Tensor]
Gradients = tuple[Any, ...]


def _wide(*arrays: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in arrays) else torch.float32


def _per_row(logits: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=dtype)


def three_results(found: Sequence[Any], like: Tensor, has_nll: bool) -> Three:
    """(logsumexp, nll, entropy) from what the kernel gave. One that is not asked for is empty."""
    results = [torch.as_tensor(each, dtype=torch.float64) for each in found]
    if not has_nll:
        results.insert(1, like.new_empty(0, dtype=torch.float64))
    if len(results) < 3:
        results.append(like.new_empty(0, dtype=torch.float64))
    return results[0], results[1], results[2]


def fake_statistics(like: Tensor, has_nll: bool, has_entropy: bool, *_others: Any) -> Three:
    return three_results([_per_row(like) for _ in range(1 + has_nll + has_entropy)], like, has_nll)


def _save_statistics(ctx: Any, inputs: Sequence[Any], output: Three) -> None:
    ctx.has = inputs[1:3]
    save(ctx, inputs, inputs[0], output[0], output[2])


def used(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """None for the statistics that were not asked for."""
    return tuple(x if has else None for x, has in zip(gradients, (True, *ctx.has), strict=True))


def _statistics_backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
    logits, logsumexp, entropy, packed = saved(ctx)
    return (gradient_of(logits, logsumexp, packed, **coefficients(used(ctx, gradients), entropy)),)


@operator("statistics", fake_statistics, _statistics_backward, _save_statistics)
def statistics(
    logits: Tensor,
    has_nll: bool,
    has_entropy: bool,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    settings = unpack(layout, numbers, tensors)
    if has_nll and logits.ndim == 1 and not kernels.on_device(logits):
        settings["targets"] = torch.as_tensor(settings["targets"]).item()
    found = kernels.statistics(logits, with_entropy=has_entropy, **settings)
    return three_results(found, logits, has_nll)


def _save_logits(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    save(ctx, inputs, inputs[0])


def _fake_rows(logits: Tensor, *_others: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=_wide(logits))


def _through_log_softmax(logits: Tensor, upstream: Tensor, total: Tensor, packed: Any) -> Tensor:
    logsumexp = statistics(logits, False, False, *packed)[0]
    return gradient_of(logits, logsumexp, packed, of_p=-total, upstream=upstream)


def _log_softmax_backward(ctx: Any, upstream: Tensor | None) -> Gradients:
    if upstream is None:
        return ()
    logits, packed = saved(ctx)
    return (_through_log_softmax(logits, upstream, upstream.sum(-1), packed),)


@operator("log_softmax", _fake_rows, _log_softmax_backward, _save_logits)
def log_softmax(
    logits: Tensor, layout: str, numbers: Sequence[Number], tensors: Sequence[Tensor]
) -> Tensor:
    found: Tensor = kernels.log_softmax(logits, **unpack(layout, numbers, tensors))
    return found


def _softcap_backward(ctx: Any, upstream: Tensor | None) -> Gradients:
    logits, packed = saved(ctx)
    return (gradient_of(logits, _per_row(logits).zero_(), packed, upstream=upstream),)


@operator("softcap", _fake_rows, _softcap_backward, _save_logits)
def softcap(
    logits: Tensor, layout: str, numbers: Sequence[Number], tensors: Sequence[Tensor]
) -> Tensor:
    settings = unpack(layout, numbers, tensors)
    found: Tensor = kernels.softcap(logits, settings.pop("softcap"), **settings)
    return found


def _fake_top(logits: Tensor, n: int, *_others: Any) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:-1], n
    return logits.new_empty(shape, dtype=_wide(logits)), logits.new_empty(shape, dtype=torch.int64)


def _save_top(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    save(ctx, inputs, inputs[0], output[1])


def _top_backward(ctx: Any, to_values: Tensor | None, _to_ids: object) -> Gradients:
    if to_values is None:
        return ()
    logits, ids, packed = saved(ctx)
    to_values = to_values.where(ids >= 0, 0)
    upstream = to_values.new_zeros(logits.shape).scatter_add_(-1, ids.clamp(min=0), to_values)
    return (_through_log_softmax(logits, upstream, to_values.sum(-1), packed),)


@operator("top_logprobs", _fake_top, _top_backward, _save_top)
def top_logprobs(
    logits: Tensor, n: int, layout: str, numbers: Sequence[Number], tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    ids, values = kernels.top_logprobs(logits, n, **unpack(layout, numbers, tensors))
    return values, ids


def _fake_merge(rows: Sequence[Tensor], *_others: Any) -> Tensor:
    return rows[0].new_empty(rows[0].shape, dtype=_wide(*rows))


def _save_merge(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    rows, weights, mode = inputs[:3]
    ctx.weights = merge_weights(weights, len(rows))
    ctx.dtypes = [each.dtype for each in rows]
    save(ctx, inputs, output, *(rows if mode == "probs" else ()))


def _merge_backward(ctx: Any, upstream: Tensor | None) -> Gradients:
    merged, *rows, packed = saved(ctx)
    found: list[Tensor | None] = [None] * len(ctx.weights)
    is_kept = merged != -torch.inf
    for i, weight in enumerate(ctx.weights):
        if upstream is None or not weight or not ctx.needs_input_grad[0][i]:
            continue
        if rows:  # Each token passes on the share of its probability that came from this array.
            share = log_softmax(rows[i], *packed).sub(merged).exp_()
            own = (upstream * share * weight).where(is_kept, 0)
            found[i] = _through_log_softmax(rows[i], own, own.sum(-1), packed)
        else:
            found[i] = (upstream * weight).where(is_kept, 0).to(ctx.dtypes[i])
    return (found,)


@operator("merge", _fake_merge, _merge_backward, _save_merge)
def merge(
    rows: Sequence[Tensor],
    weights: Sequence[float],
    mode: str,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> Tensor:
    settings = {"mode": mode, **unpack(layout, numbers, tensors)}
    found: Tensor = kernels.merge(rows, weights, **settings)
    return found


def _save_divergence(ctx: Any, inputs: Sequence[Any], output: Three) -> None:
    ctx.mark_non_differentiable(*output[1:])
    save(ctx, inputs, *inputs[:2], *output)


def _divergence_backward(ctx: Any, upstream: Tensor | None, *_to_sums: object) -> Gradients:
    p, q, divergence, sum_p, sum_q, packed = saved(ctx)
    to_p = to_q = None
    if upstream is not None and ctx.needs_input_grad[0]:
        # An infinite divergence stays so however p moves.
        own = upstream.where(divergence != torch.inf, 0)
        of_p = -own * divergence.nan_to_num(posinf=0)
        to_p = gradient_of(p, sum_p, packed, other=q, other_logsumexp=sum_q, of_p=of_p, of_log=own)
    if upstream is not None and ctx.needs_input_grad[1]:
        to_q = gradient_of(
            q, sum_q, packed, other=p, other_logsumexp=sum_p, of_p=upstream, of_q=-upstream
        )
    return to_p, to_q


def _fake_divergence(p: Tensor, *_others: Any) -> Three:
    return fake_statistics(p, True, True)


@operator("kl_divergence", _fake_divergence, _divergence_backward, _save_divergence)
def kl_divergence(
    p: Tensor, q: Tensor, layout: str, numbers: Sequence[Number], tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    return three_results(divergence_and_sums(p, q, **unpack(layout, numbers, tensors)), p, True)


# The tag keeps two unseeded draws from being merged into one.
@operator(
    "sample", lambda x, *_: _per_row(x, torch.int64), tags=[torch.Tag.nondeterministic_seeded]
)
def sample(
    logits: Tensor,
    is_greedy: bool,
    layout: str,
    numbers: Sequence[Number],
    tensors: Sequence[Tensor],
) -> Tensor:
    kernel = kernels.argmax if is_greedy else kernels.sample
    return torch.as_tensor(kernel(logits, **unpack(layout, numbers, tensors)))
