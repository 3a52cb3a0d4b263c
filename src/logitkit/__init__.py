"""Fast, reproducible kernels that turn LLM logits into tokens."""

from importlib import import_module
from typing import TYPE_CHECKING

from logitkit.kernels import (
    LogitsError,
    Rows,
    argmax,
    entropy,
    filter_logits,
    get_num_threads,
    isa,
    log_softmax,
    logsumexp,
    merge,
    nll,
    sample,
    set_num_threads,
    softcap,
    top_k,
    top_logprobs,
)

if TYPE_CHECKING:
    from logitkit.decoding import Drafting, Generation, generate, stream
    from logitkit.decoding.beam import Hypothesis, beam_search
    from logitkit.decoding.fusion import fuse, incompatibility
    from logitkit.decoding.gate import GateReport, gate
    from logitkit.decoding.scoring import Score, score
    from logitkit.engine import Engine, Feed
    from logitkit.hosts import attach, detach, for_transformers, load, logits_view
    from logitkit.hosts.head import Head
    from logitkit.hosts.mlx import for_mlx
    from logitkit.kernels.installed import get_include, get_library
    from logitkit.sampler import Logprobs, Sampler, sample_batch, verify

__version__ = "0.2.0"

# Imported on first use, so that the kernels alone start quickly.
_MODULE_OF = {
    "Drafting": "decoding",
    "Engine": "engine",
    "Feed": "engine",
    "GateReport": "decoding.gate",
    "Generation": "decoding",
    "Head": "hosts.head",
    "Hypothesis": "decoding.beam",
    "Logprobs": "sampler",
    "Sampler": "sampler",
    "Score": "decoding.scoring",
    "attach": "hosts",
    "detach": "hosts",
    "beam_search": "decoding.beam",
    "for_mlx": "hosts.mlx",
    "for_transformers": "hosts",
    "fuse": "decoding.fusion",
    "gate": "decoding.gate",
    "generate": "decoding",
    "get_include": "kernels.installed",
    "get_library": "kernels.installed",
    "incompatibility": "decoding.fusion",
    "load": "hosts",
    "logits_view": "hosts",
    "sample_batch": "sampler",
    "score": "decoding.scoring",
    "stream": "decoding",
    "verify": "sampler",
}

__all__ = [
    "Drafting",
    "Engine",
    "Feed",
    "GateReport",
    "Generation",
    "Head",
    "Hypothesis",
    "LogitsError",
    "Logprobs",
    "Rows",
    "Sampler",
    "Score",
    "argmax",
    "attach",
    "beam_search",
    "detach",
    "entropy",
    "filter_logits",
    "for_mlx",
    "for_transformers",
    "fuse",
    "gate",
    "generate",
    "get_include",
    "get_library",
    "get_num_threads",
    "incompatibility",
    "isa",
    "load",
    "log_softmax",
    "logits_view",
    "logsumexp",
    "merge",
    "nll",
    "sample",
    "sample_batch",
    "score",
    "set_num_threads",
    "softcap",
    "stream",
    "top_k",
    "top_logprobs",
    "verify",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("distributed", "reference"):
            return import_module(f"logitkit.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'logitkit' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"logitkit.{_MODULE_OF[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
