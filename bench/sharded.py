"""What each rank runs in the benchmarks of logitkit.distributed."""

import time

import numpy as np
import torch
import torch.distributed as dist
from rows import rows_of
from support.ranks import metered

import logitkit as lk

WIDTH = 151_936


def gathering(local, kernel):
    """All ranks gather the logits, and each runs logitkit's own kernel on them."""
    shards = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    whole = local.new_empty(len(local), WIDTH)

    def call(step):
        dist.all_gather(shards, local)
        return kernel(torch.cat(shards, -1, out=whole), step)

    return call


def gathering_in_one_hop(local, kernel):
    """The same by the collective that logitkit.distributed uses."""
    copies = local.new_empty(dist.get_world_size(), *local.shape)
    shards, whole = torch.empty_like(copies), local.new_empty(len(local), WIDTH)

    def call(step):
        dist.all_to_all_single(shards, copies.copy_(local))
        return kernel(torch.cat(list(shards), -1, out=whole), step)

    return call


def gathering_on_first(local, kernel):
    """Rank 0 alone gathers and chooses, and broadcasts the tokens."""
    is_first = dist.get_rank() == 0
    shards = [torch.empty_like(local) for _ in range(dist.get_world_size())] if is_first else None
    whole = local.new_empty(len(local), WIDTH)

    def call(step):
        dist.gather(local, shards)
        tokens = torch.empty(len(local), dtype=torch.int64)
        if is_first:
            tokens = kernel(torch.cat(shards, -1, out=whole), step)
        dist.broadcast(tokens, 0)
        return tokens

    return call


def argmax_in_torch(local, offset):
    values, ids = local.max(-1)
    own = torch.stack([values.double(), ids.double() + offset])
    pairs = own.new_empty(dist.get_world_size(), *own.shape)
    dist.all_gather(list(pairs), own)
    return pairs[:, 1].gather(0, pairs[:, 0].argmax(0, keepdim=True))[0].long()


def nll_in_torch(local, offset, targets):
    """The vocabulary-parallel cross entropy, with two all-reduces."""
    best = local.amax(-1).float()
    dist.all_reduce(best, dist.ReduceOp.MAX)
    shifted, columns = local - best[:, None], targets - offset
    inside = columns.clamp(0, local.shape[-1] - 1)
    picked = shifted.gather(-1, inside[:, None])[:, 0] * (inside == columns)
    sums = torch.stack([picked, shifted.exp_().sum(-1)])
    dist.all_reduce(sums)
    return sums[1].log() - sums[0]


def contenders(name, local, offset, settings):
    targets = torch.arange(len(local)) * 2311 % WIDTH
    given = {"nll": [targets], "top_logprobs": [5]}.get(name, [])

    def run(module, *logits, step):
        noise = {"seed": 1, "step": step} if name == "sample" else {}
        return getattr(module, name)(*logits, *given, **settings, **noise)

    def on_whole(whole, step):
        return run(lk, whole, step=step)

    found = {
        "logitkit": lambda step: run(lk.distributed, local, offset, step=step),
        "all_gather": gathering(local, on_whole),
        "all_to_all": gathering_in_one_hop(local, on_whole),
    }
    if name in ("sample", "argmax"):
        found["gather"] = gathering_on_first(local, on_whole)
    if name == "argmax":
        found["torch"] = lambda step: argmax_in_torch(local, offset)
    if name == "nll":
        found["torch"] = lambda step: nll_in_torch(local, offset, targets)
    return found


def measure(name, kind, batch, settings, steps, passes):
    """(seconds by contender, our bytes a call, a shard's bytes), on this rank.

    Contenders take turns. A time is the mean, over steps with other rows and noise, of the median.
    """
    width = WIDTH // dist.get_world_size()
    offset = dist.get_rank() * width
    rows = torch.from_numpy(rows_of(kind, WIDTH)[:, offset : offset + width]).bfloat16()
    local = rows.new_empty(batch, width)
    calls = contenders(name, local, offset, settings)
    seconds, sent = {contender: np.empty((passes, steps)) for contender in calls}, []
    for step in range(steps):
        local.copy_(rows[(torch.arange(batch) + 5 * step) % len(rows)])
        wanted = calls["all_gather"](step)
        for call in calls.values():
            torch.testing.assert_close(call(step), wanted, atol=1e-4, rtol=0, check_dtype=False)
        with metered() as sizes:
            calls["logitkit"](step)
        sent.append(sum(sizes))
        for turn in range(passes):
            for contender, call in calls.items():
                dist.barrier()
                start = time.perf_counter()
                call(step)
                seconds[contender][turn, step] = time.perf_counter() - start
    means = {contender: np.median(each, axis=0).mean() for contender, each in seconds.items()}
    return means, np.mean(sent), local.nbytes
