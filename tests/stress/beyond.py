"""Goes beyond each limit with little memory to spare, and prints what was raised."""

import contextlib
import io
import json
import mmap
import resource
import sys
from itertools import repeat
from pathlib import Path

import numpy as np

import logitkit as lk
from logitkit.cli import main

model = sys.argv[1]
engine = lk.load(model, n_threads=1, n_ctx=64)
row, vast = np.zeros(8, np.float32), range(2**40)


def wide(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


def nested():
    rows = row
    for _ in range(4):
        rows = lk.Rows.merged([rows] * 1024)


def command(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stderr(printed), contextlib.suppress(SystemExit):
        main([*arguments, "-m", model])
    raise ValueError(printed.getvalue())


def endless_input(*arguments):
    with Path("/dev/zero").open() as sys.stdin:
        command(*arguments)


def schema(**keywords):
    engine.grammar(json_schema=keywords)


UNEVEN = np.lib.stride_tricks.as_strided(row, (2**40, 0, 2, 4), (0, 0, 4, 4))
# What each error must say, and the calls that must raise it.
CASES = {
    "last axis of 1 to 16777216": [
        lambda: lk.sample(wide(2**24 + 1)),
        lambda: lk.sample(wide(2**40, dtype=np.int8)),
        lambda: lk.sample(row, mask=wide(2**40, dtype=bool)),
    ],
    "at most 268435456 rows": [
        lambda: lk.sample(wide(2**40, 8)),
        lambda: lk.argmax(wide(2**28 + 1, 8, dtype=np.int8)),
        lambda: lk.log_softmax(wide(2**20, 2**20, 8)),
        lambda: lk.logsumexp(UNEVEN),
        lambda: lk.merge([wide(2**40, 8)] * 2),
        lambda: lk.sample(row, mask=wide(2**40, 8, dtype=bool)),
        lambda: lk.Head(np.ones((4, 8), np.float32)).argmax(wide(2**40, 8)),
    ],
    "at most 16777216": [
        lambda: lk.sample(vast),
        lambda: lk.nll(wide(2, 8), vast),
        lambda: lk.sample(wide(2, 8), seed=1, step=vast),
        lambda: lk.sample(wide(2, 8), temperature=wide(2**40)),
        lambda: lk.Sampler().reset(repeat(1)),
        lambda: lk.Sampler().reset(wide(2**24 + 1, dtype=int)),
        lambda: lk.Sampler(penalty_exempt=vast),
        lambda: lk.Sampler(order=repeat("dry", 2**40)),
        lambda: lk.Sampler(banned_sequences=[wide(2**23, dtype=np.int8)] * 999),
        lambda: lk.Sampler(mask=wide(2**40, dtype=bool)),
        lambda: lk.Sampler(processors=repeat(print, 2**40)),
        lambda: lk.sample_batch(repeat(lk.Sampler(), 2**40), row),
        lambda: lk.verify(lk.Sampler(), row, vast),
        lambda: engine.feed([lk.Feed(0, vast)]),
        lambda: lk.generate(engine, repeat(1)),
        lambda: lk.generate(engine, "a", stop=repeat("a", 2**40)),
        lambda: lk.generate(engine, "a", end_tokens=repeat(1, 2**40)),
        lambda: lk.generate(engine, "a", banned_sequences=repeat([1], 2**40)),
        lambda: lk.score(engine, [vast]),
        lambda: lk.score(engine, repeat("a b", 2**40)),
    ],
    "1024": [
        lambda: lk.merge(wide(2**40, 8)),
        lambda: lk.merge([row, row], vast),
        nested,
        lambda: lk.fuse(repeat(engine)),
    ],
    "rows for each": [lambda: lk.verify(lk.Sampler(), row, wide(2**40, dtype=np.int8))],
    "at most 64 sequences": [lambda: lk.beam_search(engine, "a", 2**40)],
    "must be from 1 to": [
        lambda: lk.generate(engine, "a", n=2**40),
        lambda: lk.load(model, max_sequences=257),
        lambda: lk.load(model, n_ctx=2**40),
        lambda: lk.gate(engine, "lookup", tests="hist", positions=2**40),
    ],
    "--samples must be from 1 to": [lambda: command("generate", "a", "--samples", "4097")],
    "--beams must be from 1 to 128": [
        lambda: command("generate", "a", "--beams", "129", "--negative-prompt", "b")
    ],
    "NUL bytes": [
        lambda: command("score", "/dev/zero"),
        lambda: command("generate", "a", "--grammar-file", "/dev/zero"),
        lambda: command("generate", "a", "--json-schema-file", "/dev/zero"),
        lambda: endless_input("generate", "-"),
    ],
    "line 1 has over 16777216 bytes": [lambda: endless_input("score", "--format", "jsonl")],
    "over 16777216 characters": [lambda: command("score", sys.argv[2])],
    "over 4194304 characters": [
        lambda: engine.grammar("#" * (2**22 + 1)),
        lambda: schema(title="a" * 2**22),
        lambda: lk.Constraint(engine, regex="a" * (2**22 + 1)),
    ],
    "choices must hold at most": [lambda: lk.Constraint(engine, choices=range(2**40))],
}


def outcome(call):
    try:
        call()
    except (ValueError, MemoryError) as error:
        return repr(error)[:300]
    return "it was accepted"


mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
print(json.dumps([(words, outcome(call)) for words, calls in CASES.items() for call in calls]))
