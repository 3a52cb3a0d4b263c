from collections.abc import Mapping, Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias, TypedDict, Unpack

from numpy.typing import NDArray

from logitkit.kernels._rows import _Logits, _Weights

_Real: TypeAlias = SupportsFloat | Sequence[Any] | None
_Integer: TypeAlias = SupportsIndex | Sequence[Any] | None
_Flag: TypeAlias = bool | Sequence[bool] | NDArray[Any]
_Bias: TypeAlias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
_Errors: TypeAlias = Literal["raise", "mark"]

class _Adjustments(TypedDict, total=False):
    softcap: _Real
    logit_bias: _Bias
    mask: Any
    vocab_size: _Integer
    errors: _Errors

class _Tempered(_Adjustments, total=False):
    temperature: _Real

class _Cuts(_Tempered, total=False):
    top_k: _Integer
    top_p: _Real
    min_p: _Real
    temperature_last: _Flag

def sample(
    logits: _Logits,
    *,
    seed: _Integer = None,
    step: _Integer = None,
    sequence: _Integer = None,
    draw: _Real = None,
    **settings: Unpack[_Cuts],
) -> Any: ...
def argmax(logits: _Logits, **settings: Unpack[_Adjustments]) -> Any: ...
def top_k(
    logits: _Logits, k: SupportsIndex, **settings: Unpack[_Adjustments]
) -> tuple[Any, Any]: ...
def top_logprobs(
    logits: _Logits, n: SupportsIndex, **settings: Unpack[_Tempered]
) -> tuple[Any, Any]: ...
def logsumexp(logits: _Logits, **settings: Unpack[_Tempered]) -> Any: ...
def entropy(logits: _Logits, **settings: Unpack[_Tempered]) -> Any: ...
def nll(
    logits: _Logits,
    targets: Any,
    *,
    ignore_index: int = -100,
    support: Any = None,
    return_entropy: bool = False,
    **settings: Unpack[_Tempered],
) -> Any: ...
def statistics(
    logits: _Logits,
    targets: Any = None,
    with_entropy: bool = False,
    *,
    ignore_index: int = -100,
    **settings: Unpack[_Tempered],
) -> tuple[Any, ...]: ...
def filter_logits(logits: _Logits, *, out: Any = None, **settings: Unpack[_Cuts]) -> Any: ...
def softcap(
    logits: _Logits,
    cap: SupportsFloat | Sequence[Any],
    *,
    vocab_size: _Integer = None,
    out: Any = None,
    errors: _Errors = "raise",
) -> Any: ...
def log_softmax(logits: _Logits, *, out: Any = None, **settings: Unpack[_Tempered]) -> Any: ...
def merge(
    rows: Sequence[_Logits],
    weights: _Weights = None,
    mode: Literal["logits", "probs"] = "logits",
    *,
    vocab_size: _Integer = None,
    out: Any = None,
    errors: _Errors = "raise",
) -> Any: ...
def report_tokens(
    logits: _Logits,
    targets: Any,
    n: SupportsIndex = 0,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]: ...
