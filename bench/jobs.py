"""The inputs of whole jobs, and llama-server as their peer."""

import json
import mmap
import os
import random
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
THREADS, CLIENTS, NEW_TOKENS = 2, 16, 48
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
SCHEMA = {
    "type": "object",
    "properties": {"reasoning": {"type": "string"}, "answer": {"type": "integer"}},
    "required": ["reasoning", "answer"],
    "additionalProperties": False,
}
_NAMES = ["Ana", "Ben", "Chloe", "Dev", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jon", "Kira"]
_GOODS = ["apples", "bricks", "candles", "eggs", "lemons", "nails", "pencils", "stamps", "tiles"]
_PLACES = ["market", "harbour", "school", "library", "bakery", "station", "farm", "workshop"]


def question(rng: random.Random) -> str:
    """A word problem of about 60 tokens."""
    (first, second), goods = rng.sample(_NAMES, 2), rng.choice(_GOODS)
    a, b, c, d = (rng.randrange(2, 90) for _ in range(4))
    steps = [
        f"Later {second} brings {b} more from the {rng.choice(_PLACES)}.",
        f"On the way home, {c} of them are lost or given away.",
        f"The next morning a neighbour leaves {d} {goods} at the door.",
    ]
    rng.shuffle(steps)
    return f"{first} has {a} {goods}. {' '.join(steps)} How many {goods} are there in the end?"


def prompts(count: int, examples: int, seed: int) -> list[str]:
    """Each seed gives other prompts, so that no contender finds them in its cache."""
    rng = random.Random(seed)
    prefix = "".join(
        f"{question(rng)}\nAnswer: Add what comes in, and take away what goes. That leaves "
        f"{rng.randrange(99)}.\n\n"
        for _ in range(examples)
    )
    return [f"{prefix}{question(rng)}\nAnswer:" for _ in range(count)]


def multiple_choice(count: int, examples: int, seed: int) -> list[tuple[str, str]]:
    """(context, choice) pairs as long as ARC-Easy's: about 22 tokens, and four of about 4."""
    rng = random.Random(seed)

    def ask() -> str:
        who, what, where = map(rng.choice, (_NAMES, _GOODS, _PLACES))
        return (
            f"Question: {who} needs {rng.randrange(99)} {what} at the {where}. "
            "Which of these would help most?\nAnswer:"
        )

    def choices() -> list[str]:
        return [f" {goods} from the {rng.choice(_PLACES)}" for goods in rng.sample(_GOODS, 4)]

    prefix = "".join(f"{ask()}{choices()[0]}\n\n" for _ in range(examples))
    return [(prefix + asked, each) for _ in range(count) for asked in [ask()] for each in choices()]


def llama_server() -> str | None:
    """Build it from the llama.cpp within llama-cpp-python's source, or it is no fair peer."""
    return os.environ.get("LOGITKIT_BENCH_SERVER") or shutil.which("llama-server")


@contextmanager
def serving(command: Sequence[object]) -> Iterator[tuple[str, int]]:
    """Runs a server on a free port of the loopback address, and gives its URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            assert server.returncode is None, f"{arguments} did not start"
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            server.terminate()


def resident_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20


def llama_server_command(model: object, *, unified: bool) -> list[object]:
    layout = "--kv-unified" if unified else "--no-kv-unified"
    return [llama_server(), "-m", model, "-t", THREADS, "-np", CLIENTS, "-c", 16384, layout]


def complete(url: str, texts: Sequence[str], **fields: object) -> list[float]:
    """Streams a completion of each text from 16 clients, and gives the times to first token."""

    def one(prompt: str) -> float:
        body = json.dumps({"prompt": prompt, "stream": True, **SAMPLING, **fields}).encode()
        headers, started = {"Content-Type": "application/json"}, time.perf_counter()
        request = urllib.request.Request(f"{url}/v1/completions", body, headers)
        with urllib.request.urlopen(request) as reply:
            first, waited = reply.readline(), time.perf_counter() - started
            assert b'"error"' not in first + reply.read()
        return waited

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(one, texts))
