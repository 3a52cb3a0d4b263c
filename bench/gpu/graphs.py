"""Timing on a GPU: calls are replayed in a CUDA graph, over inputs that take turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from rows import rows_of

WIDTH = 151_936
OTHER_ROWS = [
    ("real", WIDTH, "bfloat16"),
    ("real", 32_000, "float32"),
    ("real", 262_144, "float32"),
    ("flat", WIDTH, "float32"),
]
INPUTS = 8

# (logits, a step on the device)
Call = Callable[[torch.Tensor, torch.Tensor], Any]


def inputs_of(kind: str, batch: int, width: int, dtype: torch.dtype) -> list[torch.Tensor]:
    source = torch.from_numpy(rows_of(kind, width)).to("cuda", dtype)
    picks = torch.arange(INPUTS * batch, device="cuda") * 5 % len(source)
    return [source[each] for each in picks.view(INPUTS, batch)]


def replayed(call: Call, inputs: Sequence[torch.Tensor], replays: int = 7) -> float:
    """Seconds a call. Every call of every replay has a step of its own."""
    count = INPUTS * (8 if len(inputs[0]) < 32 else 2)
    steps = torch.arange(count, device="cuda")
    call(inputs[0], steps[0])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for i in range(count):
            call(inputs[i % INPUTS], steps[i])
        graph.capture_end()
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(replays + 1)]
    for start, end in events:
        steps += count
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[1:]) / 1e3 / count


def eagerly(call: Callable[[torch.Tensor, int], Any], inputs: Sequence[torch.Tensor]) -> float:
    """Seconds a call from Python, with the wait for its result."""
    times = np.empty((25, INPUTS))
    for step in range(times.size):
        start = time.perf_counter()
        call(inputs[step % INPUTS], step)
        torch.cuda.synchronize()
        times.flat[step] = time.perf_counter() - start
    return float(np.median(times, axis=0).mean())


@triton.jit
def _read(items, maxima, count, size: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    tl.store(maxima + tl.program_id(0), tl.max(tl.load(items + places, places < count, 0.0)))


def plain_read(logits: torch.Tensor, _step: Any = None) -> None:
    """Loads every logit once, and answers nothing."""
    size = 16_384 // logits.element_size()
    programs = triton.cdiv(logits.numel(), size)
    _read[(programs,)](logits, torch.empty(programs, device="cuda"), logits.numel(), size)
