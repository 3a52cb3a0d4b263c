"""Arrays in, arrays out: the C kernels, over the last axis."""

import os

from logitkit.kernels._arrays import like as like, to_host as to_host
from logitkit.kernels._attention import attend as attend
from logitkit.kernels._chain import (
    STAGES as STAGES,
    Chain as Chain,
    best_extensions as best_extensions,
    report_raw as report_raw,
    sample_chains as sample_chains,
    verify_chains as verify_chains,
)
from logitkit.kernels._ops import (
    argmax as argmax,
    entropy as entropy,
    filter_logits as filter_logits,
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    merge as merge,
    nll as nll,
    report_tokens as report_tokens,
    sample as sample,
    softcap as softcap,
    statistics as statistics,
    top_k as top_k,
    top_logprobs as top_logprobs,
)
from logitkit.kernels._rows import (
    Rows as Rows,
    on_device as on_device,
    rows_on_host as rows_on_host,
)
from logitkit.kernels._settings import (
    fold_prompt as fold_prompt,
    fresh_seed as fresh_seed,
    get_num_threads as get_num_threads,
    isa as isa,
    set_isa as set_isa,
    set_num_threads as set_num_threads,
    setting_table as setting_table,
    supported_isas as supported_isas,
    usable_cores as usable_cores,
)
from logitkit.kernels._slots import Slots as Slots
from logitkit.kernels.errors import LogitsError as LogitsError

if _forced := os.environ.get("LOGITKIT_ISA"):
    set_isa(_forced)
