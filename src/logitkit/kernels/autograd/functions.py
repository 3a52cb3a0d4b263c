"""The public functions, in terms of the operators. torch.compile traces these."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from logitkit import kernels
from logitkit.checks import check_integer
from logitkit.kernels.arrays import refuse_gradient, refuse_gradient_of_settings
from logitkit.kernels.autograd import operators
from logitkit.kernels.autograd.settings import Packed, pack
from logitkit.kernels.support import nll_with_options


def packed(settings: Mapping[str, Any], *logits: Any) -> Packed:
    """The settings of a call that may be differentiated with respect to these logits alone."""
    refuse_gradient_of_settings(settings)
    for each in logits:
        if isinstance(each, kernels.Rows):
            refuse_gradient("Rows", each)
        if not isinstance(each, Tensor):
            raise TypeError(
                "with a gradient or under torch.compile, logits must be tensors, "
                f"got {type(each).__name__}"
            )
    return pack(settings)


def _refuse_out(out: object) -> None:
    if out is not None:
        raise ValueError("out cannot be used with a gradient, or under torch.compile")


def _only(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The operator of all statistics takes more than each of its functions does."""
    for name in ("targets", "ignore_index", "with_entropy"):
        if name in settings:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    return settings


def sample(logits: Tensor, **settings: Any) -> Any:
    return operators.sample(logits.detach(), False, *pack(settings))


def argmax(logits: Tensor, **settings: Any) -> Any:
    return operators.sample(logits.detach(), True, *pack(settings))


def _without_gradient(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def function(*arguments: Any, **settings: Any) -> Any:
        refuse_gradient(kernel.__name__, *arguments, *settings.values())
        refuse_gradient_of_settings(settings)
        return kernel(*arguments, **settings)

    return function


top_k = _without_gradient(kernels.top_k)
filter_logits = _without_gradient(kernels.filter_logits)


def top_logprobs(logits: Tensor, n: int, **settings: Any) -> Any:
    own = packed(settings, logits)
    values, ids = operators.top_logprobs(logits, check_integer("n", n, 0, logits.shape[-1]), *own)
    return ids, values


def logsumexp(logits: Tensor, **settings: Any) -> Any:
    return operators.statistics(logits, False, False, *packed(_only(settings), logits))[0]


def entropy(logits: Tensor, **settings: Any) -> Any:
    return operators.statistics(logits, False, True, *packed(_only(settings), logits))[2]


def _statistics(logits: Tensor, targets: Any, with_entropy: bool, **settings: Any) -> Any:
    own = packed({"targets": targets, **settings}, logits)
    return operators.statistics(logits, True, with_entropy, *own)


def nll(
    logits: Tensor,
    targets: Any,
    *,
    support: Any = None,
    return_entropy: bool = False,
    **settings: Any,
) -> Any:
    packed({}, logits)
    return nll_with_options(_statistics, logits, targets, support, return_entropy, **settings)


def softcap(logits: Tensor, cap: Any, *, out: Any = None, **settings: Any) -> Any:
    _refuse_out(out)
    return operators.softcap(logits, *packed(dict(softcap=cap, **settings), logits))


def log_softmax(logits: Tensor, *, out: Any = None, **settings: Any) -> Any:
    _refuse_out(out)
    return operators.log_softmax(logits, *packed(settings, logits))


def merge(
    rows: Sequence[Tensor],
    weights: Any = None,
    mode: str = "logits",
    *,
    out: Any = None,
    **settings: Any,
) -> Any:
    _refuse_out(out)
    weights = [1.0] * len(rows) if weights is None else list(weights)
    refuse_gradient("weights", *weights)
    own = packed(settings, *rows)
    return operators.merge(list(rows), [float(each) for each in weights], str(mode), *own)


def kl_divergence(
    p_logits: Tensor,
    q_logits: Tensor,
    *,
    temperature: Any = 1.0,
    vocab_size: int | None = None,
    errors: str = "raise",
) -> Any:
    settings = {"temperature": temperature, "vocab_size": vocab_size, "errors": errors}
    return operators.kl_divergence(p_logits, q_logits, *packed(settings, p_logits, q_logits))[0]
