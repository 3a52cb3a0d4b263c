"""What logitkit is timed against. Each function binds a buffer and returns the call to time."""

import ctypes
import functools
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
import transformers
from rows import CACHE, CAUSAL_MODEL

import logitkit as lk
from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

Call = Callable[[], Any]


@functools.cache
def native() -> ctypes.CDLL:
    CACHE.mkdir(parents=True, exist_ok=True)
    sources = [Path(__file__).with_name(name) for name in ("peers.c", "direct.c")]
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-I", lk.get_include()]
    library, own = CACHE / "peers.so", [lk.get_library(), "-lm", "-pthread"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *sources, *own, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def plain_read(*buffers: np.ndarray) -> Call:
    read = native().plain_read
    spans = [(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)) for x in buffers]
    if len(spans) == 1:
        return functools.partial(read, *spans[0])
    return lambda: [read(*span) for span in spans]


def tensor_of(x: np.ndarray) -> torch.Tensor:
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


@functools.cache
def any_vocabulary() -> Any:
    """DRY wants one, though with no breakers it does not read it."""
    path = find_gguf(CAUSAL_MODEL, SourceOptions(None, None, None, None))
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def llama_stages(width: int, **settings: Any) -> list[Any]:
    """The stages that are on, in llama.cpp's order."""
    s, lc = defaultdict(int, settings), llama_cpp
    temperature, keep = settings.get("temperature", 1), s["min_keep"] or 1
    if temperature == 0:
        return [lc.llama_sampler_init_greedy()]
    penalties = s["repetition_penalty"], s["frequency_penalty"], s["presence_penalty"]
    dry = s["dry_multiplier"], 1.75, 2, 64, None, 0
    stages = [
        penalties[0] and lc.llama_sampler_init_penalties(width, 64, *penalties),
        dry[0] and lc.llama_sampler_init_dry(any_vocabulary()._model.vocab, *dry),
        s["top_n_sigma"] and lc.llama_sampler_init_top_n_sigma(s["top_n_sigma"]),
        s["top_k"] and lc.llama_sampler_init_top_k(s["top_k"]),
        s["typical_p"] and lc.llama_sampler_init_typical(s["typical_p"], keep),
        s["top_p"] and lc.llama_sampler_init_top_p(s["top_p"], keep),
        s["min_p"] and lc.llama_sampler_init_min_p(s["min_p"], keep),
        s["xtc_probability"] and lc.llama_sampler_init_xtc(s["xtc_probability"], 0.1, keep, 1),
        (temperature != 1 or s["dynatemp_range"])
        and lc.llama_sampler_init_temp_ext(temperature, s["dynatemp_range"], 1),
        (s["mirostat"] == 1 and lc.llama_sampler_init_mirostat(width, 1, 5, 0.1, 100))
        or (s["mirostat"] == 2 and lc.llama_sampler_init_mirostat_v2(1, 5, 0.1))
        or (s["adaptive_target"] and lc.llama_sampler_init_adaptive_p(s["adaptive_target"], 0.9, 1))
        or lc.llama_sampler_init_dist(1),
    ]
    return [stage for stage in stages if stage]


class LlamaChain:
    """llama.cpp's sampler chain, with the candidate fill that precedes it in every draw."""

    def __init__(self, x: np.ndarray, stages: list[Any]) -> None:
        self.sampler = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_default_params()
        )
        for stage in stages:
            llama_cpp.llama_sampler_chain_add(self.sampler, stage)
        self.candidates = np.zeros((len(x), 3), np.float32)
        library = llama_cpp.llama_cpp._lib
        pointers = self.sampler, library.llama_sampler_apply, library.llama_sampler_accept
        self.fields = (ctypes.c_void_p * 6)(
            *(ctypes.cast(pointer, ctypes.c_void_p) for pointer in pointers),
            self.candidates.ctypes.data,
            x.ctypes.data,
            len(x),
        )
        self.sample = native().chain_sample

    def __call__(self) -> int:
        return self.sample(self.fields)


def llama_chain(x: np.ndarray, prompt: Sequence[int] = (), **settings: Any) -> Call:
    chain = LlamaChain(x, llama_stages(len(x), **settings))
    for token in prompt:
        llama_cpp.llama_sampler_accept(chain.sampler, token)
    return chain


def own_c_sampler(
    x: np.ndarray,
    temperature: float = 1,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    temperature_last: bool = False,
) -> Call:
    new, real = native().own_sampler, ctypes.c_double
    new.argtypes, new.restype = [real, ctypes.c_int64, real, real, ctypes.c_bool], ctypes.c_void_p
    sampler = new(temperature, top_k, top_p, min_p, temperature_last)
    call = functools.partial(
        native().own_sample, (ctypes.c_void_p * 3)(sampler, x.ctypes.data, len(x))
    )
    assert call() >= 0
    return call


def row_by_row(x: np.ndarray, peer: Callable[..., Call], **settings: Any) -> Call:
    """For a peer that takes one row of float32. torch converts other types for it."""
    if x.dtype != np.float32:
        source, wide = tensor_of(x), torch.empty(x.shape)
        call = row_by_row(wide.copy_(source).numpy(), peer, **settings)
        return lambda: (wide.copy_(source), call())
    if x.ndim == 1:
        return peer(x, **settings)
    calls = [peer(row, **settings) for row in x]
    for call in calls[1:]:
        if isinstance(call, LlamaChain):  # A server has one array of candidates, which stays warm.
            call.fields[3], call.candidates = calls[0].fields[3], None
    return lambda: [call() for call in calls]


WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_h": transformers.TopHLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


def transformers_chain(x: np.ndarray, **settings: Any) -> Call:
    stages = [warper(settings[name]) for name, warper in WARPERS.items() if settings.get(name)]
    row = torch.atleast_2d(tensor_of(x))

    def draw() -> torch.Tensor:
        scores = row.float()
        for stage in stages:
            scores = stage(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)

    return draw


def numpy_chain(
    x: np.ndarray, temperature: float = 1.0, top_k: int = 0, top_p: float = 1, min_p: float = 0, **_
) -> Call:
    rng = np.random.default_rng(1)

    def draw() -> int:
        ids = np.argpartition(x, -top_k)[-top_k:] if top_k else None
        scores = x if ids is None else x[ids]
        if top_p < 1:
            order = np.argsort(scores)[::-1]
            ids, scores = order if ids is None else ids[order], scores[order]
        weights = np.exp((scores - scores.max()) / np.float32(temperature))
        through = np.cumsum(weights)
        if top_p < 1:
            through = through[: np.searchsorted(through, top_p * through[-1]) + 1]
        if min_p:
            through = through[: np.count_nonzero(weights >= min_p)]
        place = np.searchsorted(through, np.float32(rng.random()) * through[-1])
        return place if ids is None else ids[place]

    return draw


def numpy_logsumexp(x: np.ndarray) -> np.ndarray:
    best = x.max(-1, keepdims=True)
    shifted = x - best
    return best + np.log(np.exp(shifted, out=shifted).sum(-1, keepdims=True))


def numpy_top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    pick = functools.partial(np.take_along_axis, axis=-1) if x.ndim > 1 else np.ndarray.take
    ids = np.argpartition(x, -k)[..., -k:]
    ids = pick(ids, np.argsort(pick(x, ids))[..., ::-1])
    return ids, pick(x, ids)


def numpy_softcap(x: np.ndarray, cap: float) -> np.ndarray:
    y = x * (1 / cap)
    return np.multiply(np.tanh(y, out=y), cap, out=y)


def numpy_merge(rows: list[np.ndarray], weights: list[float]) -> np.ndarray:
    total = rows[0] * weights[0]
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total += row * weight
    return total


def torch_merge(rows: list[torch.Tensor], weights: list[float]) -> torch.Tensor:
    total = rows[0] * weights[0]
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total.add_(row, alpha=weight)
    return total
