"""sample, argmax, nll and top_logprobs, over the shards of a group."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from torch.distributed import ProcessGroup

from logitkit.checks import Errors, check_integer
from logitkit.distributed.call import Call
from logitkit.kernels.arrays import refuse_gradient
from logitkit.kernels.partial import Draw, Partial, RoundQuery, Slice, combine
from logitkit.kernels.partial.summary import ID

_P = ParamSpec("_P")


def _collective(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Tells the other ranks of a call that does not even fit the signature."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> Any:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            try:
                inspect.signature(function).bind(*arguments, **keywords)
            except TypeError as misfit:
                Call(keywords.get("group"), *arguments[:1]).fail(misfit)
            raise

    return call


def _run(work: Callable[..., Any], logits: Any, offset: int, group: Any, **arguments: Any) -> Any:
    call = Call(group, logits)
    if work in (_nll, _top_logprobs):
        try:
            refuse_gradient("logitkit.distributed", logits)
        except RuntimeError as error:
            call.fail(error)
    return call.run(work, offset, **arguments)


@_collective
def sample(
    logits: Any,
    offset: int,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    temperature_last: Any = False,
    softcap: Any = None,
    logit_bias: Any = None,
    mask: Any = None,
    vocab_size: Any = None,
    seed: Any = None,
    step: Any = None,
    sequence: Any = None,
    errors: Errors = "raise",
    group: ProcessGroup | None = None,
) -> Any:
    """The token that `lk.sample` draws from each whole row. Without a seed, ranks still agree."""
    return _run(_sample, **locals())


def _sample(call: Call, shard: Slice, errors: Errors, **settings: Any) -> Any:
    draw = Draw(call.batch, **settings)
    draw.fresh_seed = call.fresh_seed
    # Some engines say "off" with a top_k of the vocabulary's size, which must not send it all.
    top_k = draw.cuts["top_k"]
    top_k[top_k >= max(call.full_width, 2)] = 0

    def gather(query: RoundQuery) -> list[Partial]:
        rows = None if query.limits is None else query.limits[..., ID] >= 0
        return call.exchange(lambda: shard.candidates(query), rows)

    return draw.decide(gather, errors)


@_collective
def argmax(
    logits: Any,
    offset: int,
    *,
    softcap: Any = None,
    logit_bias: Any = None,
    mask: Any = None,
    vocab_size: Any = None,
    errors: Errors = "raise",
    group: ProcessGroup | None = None,
) -> Any:
    """The best token of each whole row; among ties, the lowest id."""
    return _run(_argmax, **locals())


def _argmax(call: Call, shard: Slice, errors: Errors) -> Any:
    return combine(call.exchange(lambda: shard.reduce(k=1))).argmax(errors)


@_collective
def nll(
    logits: Any,
    offset: int,
    targets: Any,
    *,
    temperature: Any = 1.0,
    softcap: Any = None,
    logit_bias: Any = None,
    mask: Any = None,
    vocab_size: Any = None,
    ignore_index: int = -100,
    errors: Errors = "raise",
    group: ProcessGroup | None = None,
) -> Any:
    """The negative log-probability of each row's target, an id of the whole vocabulary."""
    return _run(_nll, **locals())


def _nll(call: Call, shard: Slice, errors: Errors, **settings: Any) -> Any:
    if settings["targets"] is None:
        raise TypeError("targets must be token ids, got None")
    return combine(call.exchange(lambda: shard.reduce(**settings))).nll(errors)


@_collective
def top_logprobs(
    logits: Any,
    offset: int,
    n: int,
    *,
    temperature: Any = 1.0,
    softcap: Any = None,
    logit_bias: Any = None,
    mask: Any = None,
    vocab_size: Any = None,
    errors: Errors = "raise",
    group: ProcessGroup | None = None,
) -> Any:
    """(ids, log-probabilities) of each whole row's n best tokens, best first."""
    return _run(_top_logprobs, **locals())


def _top_logprobs(call: Call, shard: Slice, errors: Errors, n: Any, temperature: Any) -> Any:
    count = check_integer("n", n, 0, call.full_width)
    k = min(count, call.width)
    parts = call.exchange(lambda: shard.reduce(k=k, weigh=True, temperature=temperature))
    return combine(parts, count).top_logprobs(errors, wide=call.is_wide)
