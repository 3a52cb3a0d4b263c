"""The public names. `__init__.py` reads this file, and imports each at its first use."""

from . import distributed as distributed, reference as reference
from .constraints import Constraint as Constraint
from .decoding.beam import Hypothesis as Hypothesis, beam_search as beam_search
from .decoding.fusion import fuse as fuse, incompatibility as incompatibility
from .decoding.gate import GateReport as GateReport, gate as gate
from .decoding.generation import generate as generate, stream as stream
from .decoding.options import Request as Request
from .decoding.reply import IncompleteError as IncompleteError, ToolCall as ToolCall
from .decoding.result import Drafting as Drafting, Generation as Generation
from .decoding.scoring import Score as Score, score as score
from .decoding.streams import Scheduler as Scheduler, Stream as Stream
from .engine import Engine as Engine, Feed as Feed
from .engines.head import Head as Head
from .engines.loading import load as load
from .integrations import (
    attach as attach,
    detach as detach,
    for_mlx as for_mlx,
    for_transformers as for_transformers,
    logits_view as logits_view,
)
from .kernels import (
    LogitsError as LogitsError,
    Rows as Rows,
    get_num_threads as get_num_threads,
    isa as isa,
    set_num_threads as set_num_threads,
)
from .kernels.installed import get_include as get_include, get_library as get_library
from .kernels.public import (
    argmax as argmax,
    entropy as entropy,
    filter_logits as filter_logits,
    kl_divergence as kl_divergence,
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    merge as merge,
    nll as nll,
    sample as sample,
    softcap as softcap,
    top_k as top_k,
    top_logprobs as top_logprobs,
)
from .sampler import (
    BatchLogprobs as BatchLogprobs,
    BatchSampler as BatchSampler,
    Explanation as Explanation,
    Logprobs as Logprobs,
    Sampler as Sampler,
    Settings as Settings,
    sample_batch as sample_batch,
    verify as verify,
)

__version__: str
