"""Timing torch's calls from Python."""

import statistics
import time

import torch


def measure(call, device, repeats):
    """The median seconds of a call from Python with the wait for it, and the bytes it allocates."""
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start, 0
    call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times), torch.cuda.max_memory_allocated() - before
