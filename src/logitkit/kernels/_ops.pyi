from collections.abc import Mapping, Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias

from numpy.typing import NDArray

from logitkit.kernels._rows import _Logits, _Weights

_Real: TypeAlias = SupportsFloat | Sequence[Any] | None
_Integer: TypeAlias = SupportsIndex | Sequence[Any] | None
_Flag: TypeAlias = bool | Sequence[bool] | NDArray[Any]
_Bias: TypeAlias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
_Errors: TypeAlias = Literal["raise", "mark"]

def sample(
    logits: _Logits,
    *,
    temperature: _Real = 1.0,
    top_k: _Integer = None,
    top_p: _Real = None,
    min_p: _Real = None,
    temperature_last: _Flag = False,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    seed: _Integer = None,
    step: _Integer = None,
    sequence: _Integer = None,
    draw: _Real = None,
    errors: _Errors = "raise",
) -> Any: ...
def argmax(
    logits: _Logits,
    *,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> Any: ...
def top_k(
    logits: _Logits,
    k: SupportsIndex,
    *,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> tuple[Any, Any]: ...
def top_logprobs(
    logits: _Logits,
    n: SupportsIndex,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> tuple[Any, Any]: ...
def logsumexp(
    logits: _Logits,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> Any: ...
def entropy(
    logits: _Logits,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    errors: _Errors = "raise",
) -> Any: ...
def nll(
    logits: _Logits,
    targets: Any,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    ignore_index: int = -100,
    errors: _Errors = "raise",
) -> Any: ...
def filter_logits(
    logits: _Logits,
    *,
    temperature: _Real = 1.0,
    top_k: _Integer = None,
    top_p: _Real = None,
    min_p: _Real = None,
    temperature_last: _Flag = False,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    out: Any = None,
    errors: _Errors = "raise",
) -> Any: ...
def softcap(
    logits: _Logits,
    cap: SupportsFloat | Sequence[Any],
    *,
    vocab_size: _Integer = None,
    out: Any = None,
    errors: _Errors = "raise",
) -> Any: ...
def log_softmax(
    logits: _Logits,
    *,
    temperature: _Real = 1.0,
    softcap: _Real = None,
    logit_bias: _Bias = None,
    mask: Any = None,
    vocab_size: _Integer = None,
    out: Any = None,
    errors: _Errors = "raise",
) -> Any: ...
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
