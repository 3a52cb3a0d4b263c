"""Prints the bytes that each job adds to the process: `growth.py draws|errors COUNT WIDTH`."""

import itertools
import json
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import logitkit as lk

count, width = map(int, sys.argv[2:])
row = np.random.default_rng(0).normal(size=width).astype(np.float32)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(call, times):
    for _ in range(min(times // 10, 1000)):
        call()
    before = resident()
    for _ in range(times):
        call()
    return resident() - before


def draws():
    steps = itertools.count()
    yield "sample", growth(lambda: lk.sample(row, top_p=0.9, seed=1, step=next(steps)), count)
    plain = lk.Sampler(1, top_k=4)
    yield "history", growth(lambda: plain.sample(row), count)
    sampler = lk.Sampler(1, repetition_penalty=1.1, dry_multiplier=0.8, mirostat=2, logprobs=2)

    def text():
        sampler.reset([1, 2, 3])
        for _ in range(50):
            sampler.sample(row)
        lk.verify(lk.Sampler(1), [row, row], [0])
        lk.Sampler.from_state(sampler.copy().state()).rewind(9)

    yield "texts", growth(text, count // 1000)


def errors():
    """Each call has new inputs, so that a reference that is kept keeps much memory."""
    import torch

    class Foreign:
        """DLPack with no C interface."""

        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    def refused(call):
        def attempt():
            with suppress(ValueError, TypeError, RuntimeError):
                call()
                sys.exit(f"line {call.__code__.co_firstlineno} was not refused")

        return attempt

    def bad():
        return np.append(row, np.float32("nan"))

    def tensor(*shape):
        return torch.ones(*shape, width)

    def used():
        sampler = lk.Sampler(dry_multiplier=1, mask=np.ones(width, bool))
        sampler.reset([1] * 500)
        return sampler

    accepted = {
        "torch": lambda: lk.sample(tensor(2), mask=tensor() > 0, temperature=torch.ones(2)),
        "bfloat16": lambda: lk.top_logprobs(tensor().bfloat16(), width // 8),
        "grad": lambda: lk.nll(tensor(2).requires_grad_(), torch.tensor([0, 1])),
        "integers": lambda: lk.argmax(tensor().long()),
        "out": lambda: lk.log_softmax(tensor(), out=tensor()),
        "merged": lambda: lk.merge([tensor(), lk.Rows(tensor())], mode="probs"),
        "foreign": lambda: lk.filter_logits(Foreign(row.copy()), top_k=3),
        "marked": lambda: lk.sample(bad(), errors="mark"),
        "verified": lambda: lk.verify(used(), tensor(2), [0], rule="ratio", draft_logits=tensor(1)),
    }
    failing = {
        "nan": lambda: lk.sample(torch.from_numpy(bad())),
        "nan rows": lambda: lk.log_softmax(Foreign(bad())),
        "setting": lambda: lk.sample(tensor(2), top_p=[0.5, 2]),
        "mask": lambda: lk.sample(tensor(), mask=np.ones(width + 1, bool)),
        "complex": lambda: lk.sample(tensor().to(torch.complex64)),
        "out shape": lambda: lk.softcap(tensor(), 1.0, out=tensor(2)),
        "plan": lambda: lk.Sampler(mask=np.ones(width, bool), end_tokens=[1] * 2000, min_keep=-1),
        "phrases": lambda: lk.Sampler(banned_sequences=[[1] * 2000, []]),
        "prompt": lambda: used().reset([1] * 2000 + [-1]),
        "sampler": lambda: used().sample(tensor() * np.nan),
        "twice": lambda: lk.sample_batch([used()] * 2, tensor(2)),
        "draft": lambda: lk.verify(used(), tensor(2), [width]),
    }
    for name, call in (accepted | {key: refused(each) for key, each in failing.items()}).items():
        yield name, growth(call, count)


print(json.dumps(dict({"draws": draws, "errors": errors}[sys.argv[1]]())))
