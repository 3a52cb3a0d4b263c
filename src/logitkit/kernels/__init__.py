"""Arrays in, arrays out: the C kernels, over the last axis."""

import os

from logitkit.kernels._native import (
    STAGES,
    Chain,
    Rows,
    argmax,
    best_extensions,
    entropy,
    filter_logits,
    fold_prompt,
    get_num_threads,
    isa,
    like,
    log_softmax,
    logsumexp,
    merge,
    nll,
    report_raw,
    report_tokens,
    sample,
    sample_chains,
    set_isa,
    set_num_threads,
    setting_table,
    softcap,
    supported_isas,
    top_k,
    top_logprobs,
    verify_chains,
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
    "get_num_threads",
    "isa",
    "like",
    "log_softmax",
    "logsumexp",
    "merge",
    "nll",
    "report_raw",
    "report_tokens",
    "sample",
    "sample_chains",
    "set_isa",
    "set_num_threads",
    "setting_table",
    "softcap",
    "supported_isas",
    "top_k",
    "top_logprobs",
    "verify_chains",
]

if _forced := os.environ.get("LOGITKIT_ISA"):
    set_isa(_forced)
