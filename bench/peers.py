"""What logitkit is timed against. Each function binds a buffer and returns the call to time."""

import ctypes
import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
import transformers
from rows import CACHE

Call = Callable[[], Any]


@functools.cache
def native() -> ctypes.CDLL:
    CACHE.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_name("peers.c"), CACHE / "peers.so"
    flags = ["-O3", "-march=native", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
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


def llama_stages(temperature: float = 1.0, top_k: int = 0, top_p: float = 1, min_p: float = 0, **_):
    if temperature == 0:
        return [llama_cpp.llama_sampler_init_greedy()]
    stages = [
        top_k and llama_cpp.llama_sampler_init_top_k(top_k),
        top_p < 1 and llama_cpp.llama_sampler_init_top_p(top_p, 1),
        min_p and llama_cpp.llama_sampler_init_min_p(min_p, 1),
        temperature != 1 and llama_cpp.llama_sampler_init_temp(temperature),
        llama_cpp.llama_sampler_init_dist(1),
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


def transformers_chain(
    x: np.ndarray, temperature: float = 1.0, top_k: int = 0, top_p: float = 1, min_p: float = 0, **_
) -> Call:
    stages = [
        temperature != 1 and transformers.TemperatureLogitsWarper(temperature),
        top_k and transformers.TopKLogitsWarper(top_k),
        top_p < 1 and transformers.TopPLogitsWarper(top_p),
        min_p and transformers.MinPLogitsWarper(min_p),
    ]
    stages, row = [stage for stage in stages if stage], tensor_of(x)[None]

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


def numpy_logsumexp(x: np.ndarray) -> float:
    best = x.max()
    shifted = x - best
    return best + np.log(np.exp(shifted, out=shifted).sum())


def numpy_top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.argpartition(x, -k)[-k:]
    ids = ids[np.argsort(x[ids])[::-1]]
    return ids, x[ids]


def numpy_softcap(x: np.ndarray, cap: float) -> np.ndarray:
    y = x * np.float32(1 / cap)
    return np.multiply(np.tanh(y, out=y), np.float32(cap), out=y)


def numpy_merge(rows: list[np.ndarray], weights: list[float]) -> np.ndarray:
    total = rows[0] * np.float32(weights[0])
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total += row * np.float32(weight)
    return total


def torch_merge(rows: list[torch.Tensor], weights: list[float]) -> torch.Tensor:
    total = rows[0] * weights[0]
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total.add_(row, alpha=weight)
    return total
