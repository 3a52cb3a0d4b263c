"""`logprobs` and `echo` of an attached Llama, with the model's passes."""

import functools

import pytest
from llama_cpp import Llama
from rows import CAUSAL_MODEL

import logitkit as lk
from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

STORY = "Once upon a time, in a village by the sea, there lived a girl who counted boats. "
# Stock takes tens of milliseconds for each echoed token, and the race makes five calls.
ECHOED = 48


@pytest.fixture(scope="module")
def llama():
    path = str(find_gguf(CAUSAL_MODEL, SourceOptions(None, None, None, None)))
    return functools.partial(Llama, path, n_ctx=256, n_threads=1, n_threads_batch=2, verbose=False)


def completion(llm, prompt, count, **arguments):
    def complete():
        llm.reset()
        result = llm(prompt, max_tokens=count, temperature=0, **arguments)
        chunks = list(result) if arguments.get("stream") else [result]
        assert chunks[-1]["choices"][0]["finish_reason"] == "length", "the contenders' work differs"

    return complete


def test_echo_of_48_tokens(race, benchmark, llama):
    ours, stock = lk.attach(llama()), llama(logits_all=True)
    tokens = ours.tokenize(STORY.encode() * 4)[: 2 if benchmark.disabled else ECHOED]
    echo = functools.partial(completion, prompt=ours.detokenize(tokens).decode(), count=1)
    contenders = {"logitkit": ours, "stock": stock}
    race(
        {name: echo(llm, echo=True, logprobs=5) for name, llm in contenders.items()},
        goals={"stock": 15},
    )


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_logprobs_of_24_tokens(race, benchmark, llama, stream):
    count = 2 if benchmark.disabled else 24
    generate = functools.partial(completion, lk.attach(llama()), "Once upon a", count)
    race(
        {"logitkit": generate(stream=stream, logprobs=5), "without": generate(stream=stream)},
        goals={"without": 1 / 1.05},
    )
