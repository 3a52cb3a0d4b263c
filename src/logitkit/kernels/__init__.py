"""Arrays in, arrays out: the C kernels, over the last axis."""

import os

from logitkit.kernels._arrays import like as like
from logitkit.kernels._arrays import to_host as to_host
from logitkit.kernels._chain import STAGES as STAGES
from logitkit.kernels._chain import Chain as Chain
from logitkit.kernels._chain import best_extensions as best_extensions
from logitkit.kernels._chain import report_raw as report_raw
from logitkit.kernels._chain import sample_chains as sample_chains
from logitkit.kernels._chain import verify_chains as verify_chains
from logitkit.kernels._ops import argmax as argmax
from logitkit.kernels._ops import entropy as entropy
from logitkit.kernels._ops import filter_logits as filter_logits
from logitkit.kernels._ops import log_softmax as log_softmax
from logitkit.kernels._ops import logsumexp as logsumexp
from logitkit.kernels._ops import merge as merge
from logitkit.kernels._ops import nll as nll
from logitkit.kernels._ops import report_tokens as report_tokens
from logitkit.kernels._ops import sample as sample
from logitkit.kernels._ops import softcap as softcap
from logitkit.kernels._ops import top_k as top_k
from logitkit.kernels._ops import top_logprobs as top_logprobs
from logitkit.kernels._rows import Rows as Rows
from logitkit.kernels._rows import on_device as on_device
from logitkit.kernels._settings import fold_prompt as fold_prompt
from logitkit.kernels._settings import fresh_seed as fresh_seed
from logitkit.kernels._settings import get_num_threads as get_num_threads
from logitkit.kernels._settings import isa as isa
from logitkit.kernels._settings import set_isa as set_isa
from logitkit.kernels._settings import set_num_threads as set_num_threads
from logitkit.kernels._settings import setting_table as setting_table
from logitkit.kernels._settings import supported_isas as supported_isas
from logitkit.kernels._settings import usable_cores as usable_cores
from logitkit.kernels.errors import LogitsError as LogitsError

if _forced := os.environ.get("LOGITKIT_ISA"):
    set_isa(_forced)
