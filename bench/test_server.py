"""`logitkit serve` with 16 clients, beside the library's batch and llama-server."""

import json
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jobs
import numpy as np
import pytest
from jobs import CLIENTS, NEW_TOKENS, SAMPLING, THREADS

import logitkit as lk


@pytest.fixture(scope="module")
def engine():
    with closing(lk.load(jobs.MODELS["135M"], n_threads=THREADS, max_sequences=CLIENTS)) as loaded:
        yield loaded


def our_command(model):
    return [sys.executable, "-m", "logitkit", "serve", "-m", model, "--n-threads", THREADS]


@pytest.mark.parametrize(("examples", "goal"), [(0, 1), (3, 2)], ids=["no prefix", "common prefix"])
def test_16_clients(timed, record, engine, examples, goal):
    """32 prompts of 48 new tokens. The library runs 16 at a time too."""

    def library(count, seed):
        texts, bans = jobs.prompts(count, examples, seed), dict.fromkeys(engine.end_tokens, -1000)
        lk.generate(engine, texts, max_tokens=NEW_TOKENS, logit_bias=bans, **SAMPLING)

    def with_server(command):
        waits = []

        def job(count, seed):
            texts = jobs.prompts(count, examples, seed)
            waits[:] = jobs.complete(url, texts, max_tokens=NEW_TOKENS, ignore_eos=True)

        with jobs.serving(command) as (url, _):
            return timed(job, 32), waits

    found = {"logitkit": with_server(our_command(engine.path))}
    if jobs.llama_server():
        commands = (jobs.llama_server_command(engine.path, unified=each) for each in (False, True))
        found["llama-server"] = min(map(with_server, commands))
    seconds = {name: whole for name, (whole, _) in found.items()} | {"library": timed(library, 32)}
    goals = {"library": 0.95, "llama-server": goal}
    record(seconds, {name: each for name, each in goals.items() if name in seconds})
    for share in (50, 99):
        first = {name: float(np.percentile(times, share)) for name, (_, times) in found.items()}
        record(first, {}, f"percentile {share} of the time to first token")


def test_memory_over_2000_requests(benchmark, engine, capsys):
    """A third of the clients leave at a random time. The goal is flat memory after 500."""
    benchmark.pedantic(lambda: None)

    def request(index):
        rng = random.Random(index)
        fields = {"prompt": [rng.randrange(1000, 9000) for _ in range(2)], "max_tokens": 3}
        body = json.dumps(fields | {"stream": rng.random() < 0.5})
        head = "POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json"
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            if index % 3:
                assert b" 200 " in connection.makefile("rb").read().splitlines()[0]
            else:
                time.sleep(rng.random() / 10)

    with jobs.serving(our_command(engine.path)) as (url, pid), ThreadPoolExecutor(CLIENTS) as pool:
        size, sizes = 4 if benchmark.disabled else 500, []
        for start in range(0, 4 * size, size):
            list(pool.map(request, range(start, start + size)))
            sizes.append(jobs.resident_mib(pid))
    with capsys.disabled():
        print(f"\nThe server's resident MiB after each {size} requests: {sizes}")
