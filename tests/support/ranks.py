"""Processes that form a torch.distributed group on this machine, and run functions on request."""

import datetime
import multiprocessing
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from support.device import kernels_device, put

import logitkit as lk

PATIENCE = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _serve(pipe, rank, size, store, backend, on_device):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    lk.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, store.as_uri(), timeout, size, rank)
    with ExitStack() as stack:
        if on_device:
            stack.enter_context(kernels_device())
        for function, arguments, keywords in iter(pipe.recv, None):
            try:
                pipe.send(function(*arguments, **keywords))
            except Exception as error:
                pipe.send(error)
    dist.destroy_process_group()


class Ranks:
    def __init__(self, pipes):
        self._pipes, self.size = pipes, len(pipes)

    def each(self, requests):
        """Each rank's result or exception, for its own (function, arguments, keywords)."""
        for pipe, request in zip(self._pipes, requests, strict=True):
            pipe.send(request)
        for rank, pipe in enumerate(self._pipes):
            assert pipe.poll(PATIENCE), f"rank {rank} hangs"
        return [pipe.recv() for pipe in self._pipes]

    def all(self, function, *arguments, **keywords):
        results = self.each([(function, arguments, keywords)] * self.size)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def agreed(self, requests):
        """The result, or the exception, that all ranks must share."""
        first, *others = self.each(requests)
        for other in others:
            assert type(other) is type(first), (first, other)
            if isinstance(first, Exception):
                assert str(other) == str(first)
            else:
                np.testing.assert_equal(other, first)
        if isinstance(first, Exception):
            raise first
        return first


@contextmanager
def started(size, backend="gloo", on_device=False):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, Path(folder) / "store", backend, on_device)
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            yield Ranks(pipes)
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(10)
        finally:
            for process in processes:
                process.kill()


def requests(name, logits, edges, *arguments, through=None, **keywords):
    """A call of logitkit.distributed for each rank, on the columns between these edges."""
    spans = zip([0, *edges], [*edges, logits.shape[-1]], strict=True)
    return [
        (through or directly, [name, logits[..., start:end], start, *arguments], dict(keywords))
        for start, end in spans
    ]


def directly(name, *arguments, **keywords):
    return getattr(lk.distributed, name)(*arguments, **keywords)


def from_device(name, *arguments, **keywords):
    """Puts every array on the device, where the results must be too."""

    def moved(value):
        return put(value) if isinstance(value, np.ndarray) else value

    found = directly(name, *map(moved, arguments), **{k: moved(v) for k, v in keywords.items()})
    parts = found if isinstance(found, tuple) else (found,)
    assert all(map(lk.kernels.on_device, parts))
    parts = tuple(map(lk.kernels.to_host, parts))
    return parts if isinstance(found, tuple) else parts[0]


def with_gradient(name, logits, *arguments, **keywords):
    return directly(name, torch.tensor(logits, requires_grad=True), *arguments, **keywords)


def from_torch(name, logits, *arguments, **keywords):
    found = directly(name, torch.from_numpy(logits).bfloat16(), *arguments, **keywords)
    assert isinstance(found, torch.Tensor)
    return found.numpy()


def in_pairs(name, *arguments, **keywords):
    """Ranks 0 and 1 form one group, 2 and 3 another, and so on."""
    return directly(name, *arguments, **keywords, group=dist.new_subgroups(2)[0])


@contextmanager
def metered():
    """Lists the bytes that this rank sends to each other one, for every collective meanwhile."""
    sizes, all_to_all = [], dist.all_to_all_single

    def counted(output, copies, **keywords):
        sizes.append(copies[0].nbytes)
        return all_to_all(output, copies, **keywords)

    with mock.patch.object(dist, "all_to_all_single", counted):
        yield sizes


def with_bytes(name, *arguments, **keywords):
    with metered() as sizes:
        return directly(name, *arguments, **keywords), sum(sizes)
