from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias, final

from numpy.typing import NDArray

# An array, a buffer, a DLPack tensor, a list or Rows. One row gives a Python number, a batch gives
# an array, and a torch tensor gives tensors; a shape is no type, so results are Any.
_Logits: TypeAlias = Any
_Real: TypeAlias = SupportsFloat | Sequence[Any] | None
_Integer: TypeAlias = SupportsIndex | Sequence[Any] | None
_Flag: TypeAlias = bool | Sequence[bool] | NDArray[Any]
_Bias: TypeAlias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
_Weights: TypeAlias = Sequence[float] | NDArray[Any] | None
_Errors: TypeAlias = Literal["raise", "mark"]

@final
class Rows:
    def __init__(self, logits: _Logits, *, vocab_size: int | None = None) -> None: ...
    @staticmethod
    def merged(
        rows: Sequence[_Logits],
        weights: _Weights = None,
        *,
        vocab_size: int | None = None,
        plausibility: float = 0.0,
    ) -> Rows: ...
    @property
    def plausibility(self) -> float: ...
    @property
    def buffers(self) -> tuple[Any, ...]: ...
    @property
    def weights(self) -> tuple[float, ...]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def vocab_size(self) -> int: ...
    def expire(self) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Rows: ...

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
def fold_prompt(seed: int | None, prompt: Iterable[int]) -> int: ...
def setting_table() -> list[tuple[str, Any, Any, str]]: ...
def isa() -> str: ...
def supported_isas() -> tuple[str, ...]: ...
def set_isa(name: str) -> None: ...
def set_num_threads(count: int | None) -> None: ...
def get_num_threads() -> int: ...
def usable_cores() -> int: ...

STAGES: tuple[str, ...]
_Report: TypeAlias = tuple[int, float, int, list[int], list[float]]

@final
class Chain:
    bitmask_words: int
    @property
    def kind(self) -> Literal["greedy", "uncut", "plain", "leading", "other"]: ...
    @property
    def missing_on_device(self) -> str | None: ...
    @property
    def report(self) -> _Report | None: ...
    @property
    def seed(self) -> int: ...
    def __init__(self, settings: dict[str, Any]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def copy(self) -> Chain: ...
    def reset(self, seed: int, prompt: Iterable[int]) -> None: ...
    def accept(self, token: SupportsIndex, control: float | None = None) -> None: ...
    def rewind(self, count: SupportsIndex) -> None: ...
    def history(self) -> tuple[NDArray[Any], NDArray[Any], list[float] | None]: ...
    def adjust(self, logits: _Logits, mask: Any, logit_bias: _Bias) -> NDArray[Any]: ...
    def filter(self, logits: _Logits, adjusted: bool) -> NDArray[Any]: ...
    def top_ids(
        self, logits: _Logits, k: int, logit_bias: _Bias, adjusted: bool
    ) -> NDArray[Any]: ...
    def count_leaders(
        self, logits: _Logits, mask: Any, logit_bias: _Bias, adjusted: bool
    ) -> int: ...
    def sample(
        self,
        logits: _Logits,
        mask: Any,
        logit_bias: _Bias,
        draw: float | None,
        errors: _Errors,
        adjusted: bool,
    ) -> int: ...

def sample_chains(chains: list[Chain], logits: _Logits, mask: Any, errors: _Errors) -> Any: ...
def report_raw(chains: list[Chain | None], logits: _Logits) -> None: ...
def on_device(value: Any) -> bool: ...
def to_host(array: Any) -> NDArray[Any]: ...
def use_backend(path: Path | None) -> None: ...
def set_launch_shape(team: int = 0, split: bool = False) -> None: ...
def like(source: Any, result: NDArray[Any]) -> Any: ...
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
def best_extensions(chains: list[Chain], logits: _Logits, scores: list[float], k: int) -> Any: ...
def verify_chains(
    chains: list[Chain], logits: _Logits, tokens: Any, by_ratio: bool, draft_logits: Any
) -> NDArray[Any]: ...
def shard(logits: Any, first_id: SupportsIndex, full_width: SupportsIndex) -> Rows: ...
def summarise(
    rows: Rows,
    k: SupportsIndex,
    weigh: bool,
    settings: Mapping[str, Any],
    targets: Any = None,
    ignore_index: SupportsIndex = -100,
    noise: tuple[Any, Any, Any] | None = None,
    limits: NDArray[Any] | None = None,
    exactly: bool = False,
) -> NDArray[Any]: ...
def combine_tables(tables: list[NDArray[Any]], k: int) -> NDArray[Any]: ...
def sample_listed(
    y: NDArray[Any], ids: NDArray[Any], settings: Mapping[str, Any], noise: tuple[Any, Any, Any]
) -> NDArray[Any]: ...
def fresh_seed() -> int: ...
def read_settings(
    batch: tuple[int, ...], settings: Mapping[str, Any]
) -> dict[str, NDArray[Any]]: ...
