"""Arrays in, arrays out: the C kernels, over the last axis."""

import os

from logitkit.kernels._arrays import like, to_host
from logitkit.kernels._chain import (
    STAGES,
    Chain,
    best_extensions,
    report_raw,
    sample_chains,
    verify_chains,
)
from logitkit.kernels._ops import (
    argmax,
    entropy,
    filter_logits,
    log_softmax,
    logsumexp,
    merge,
    nll,
    report_tokens,
    sample,
    softcap,
    top_k,
    top_logprobs,
)
from logitkit.kernels._rows import Rows, on_device
from logitkit.kernels._settings import (
    fold_prompt,
    fresh_seed,
    get_num_threads,
    isa,
    set_isa,
    set_num_threads,
    setting_table,
    supported_isas,
    usable_cores,
)
from logitkit.kernels.errors import LogitsError

__all__ = [
    "STAGES",
    "Chain",
    "LogitsError",
    "Rows",
    "argmax",
    "best_extensions",
    "entropy",
    "filter_logits",
    "fold_prompt",
    "fresh_seed",
    "get_num_threads",
    "isa",
    "like",
    "log_softmax",
    "logsumexp",
    "merge",
    "nll",
    "on_device",
    "report_raw",
    "report_tokens",
    "sample",
    "sample_chains",
    "set_isa",
    "set_num_threads",
    "setting_table",
    "softcap",
    "supported_isas",
    "to_host",
    "top_k",
    "top_logprobs",
    "usable_cores",
    "verify_chains",
]

if _forced := os.environ.get("LOGITKIT_ISA"):
    set_isa(_forced)
