"""Whole jobs beside the best alternatives, on the same weights and threads. Each is run once."""

import time
from contextlib import closing

import jobs
import llama_cpp
import pytest
import torch
from jobs import NEW_TOKENS, SAMPLING, THREADS
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import logitkit as lk
from logitkit.integrations.lm_eval import LogitkitLM


@pytest.fixture(scope="module", params=jobs.MODELS)
def engine(request):
    with closing(lk.load(jobs.MODELS[request.param], n_threads=THREADS)) as loaded:
        yield loaded


@pytest.fixture
def model_seconds(monkeypatch):
    """The seconds of each `llama_decode` from now on."""
    seconds, decode = [], llama_cpp.llama_decode

    def timed_decode(*arguments):
        started = time.perf_counter()
        status = decode(*arguments)
        seconds.append(time.perf_counter() - started)
        return status

    monkeypatch.setattr(llama_cpp, "llama_decode", timed_decode)
    return seconds


GENERATION = {
    "no prefix": (0, None, {"llama-cpp-python": 2.7, "llama-server": 1}),
    "common prefix": (3, None, {"llama-server": 2}),
    "common prefix and schema": (3, jobs.SCHEMA, {"llama-server": 2}),
}


@pytest.mark.parametrize("case", GENERATION)
def test_32_prompts(timed, record, engine, case):
    """Without a schema, each text has 48 tokens. llama-server takes its faster cache layout."""
    examples, schema, goals = GENERATION[case]
    form = {"json_schema": schema} if schema else {}
    bans = {} if schema else dict.fromkeys(engine.end_tokens, -1000.0)
    settings = {"max_tokens": NEW_TOKENS, "logit_bias": bans}

    def ours(count, seed):
        texts = jobs.prompts(count, examples, seed)
        lk.generate(engine, texts, temperature_last=True, **SAMPLING, **settings, **form)

    def with_stock(count, seed):
        for text in jobs.prompts(count, examples, seed):
            stock.create_completion(text, **SAMPLING, **settings)

    def with_server(count, seed):
        fields = form or {"ignore_eos": True}
        jobs.complete(url, jobs.prompts(count, examples, seed), max_tokens=NEW_TOKENS, **fields)

    seconds = {"logitkit": timed(ours, 32)}
    if not schema:
        options = {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": True}
        with closing(llama_cpp.Llama(str(engine.path), verbose=False, **options)) as stock:
            seconds["llama-cpp-python"] = timed(with_stock, 32)
    layouts = []
    for unified in (False, True) if jobs.llama_server() else ():
        with jobs.serving(jobs.llama_server_command(engine.path, unified=unified)) as (url, _):
            layouts.append(timed(with_server, 32))
    seconds |= {"llama-server": min(layouts)} if layouts else {}
    record(seconds, {name: goal for name, goal in goals.items() if name in seconds})


@pytest.mark.parametrize("examples", [0, 5])
def test_multiple_choice(timed, record, benchmark, engine, examples):
    """60 questions through the harness. Its `hf` model takes its faster type."""
    torch.set_num_threads(THREADS)

    def with_harness(model):
        def job(count, seed):
            pairs = jobs.multiple_choice(count, examples, seed)
            requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
            model.loglikelihood(requests, disable_tqdm=True)

        return timed(job, 60)

    def prefill():
        """As many tokens as the job has distinct ones, in full batches, with one row each."""
        pairs = jobs.multiple_choice(1 if benchmark.disabled else 60, examples, 1)
        texts = [tuple(engine.tokenize(context + choice)) for context, choice in pairs]
        count = len({text[: end + 1] for text in texts for end in range(len(text))})
        for sequence in range(engine.max_sequences):
            engine.truncate(sequence, 0)
        started = time.perf_counter()
        for start in range(0, count, engine.max_outputs):
            engine.feed([lk.Feed(0, range(start, min(start + engine.max_outputs, count)))])
            engine.truncate(0, 0)
        return time.perf_counter() - started

    seconds = {"logitkit": with_harness(LogitkitLM(engine)), "prefill": prefill()}
    goals = {"prefill": 1 / 1.2}
    if examples:
        kind = "bfloat16" if has_fast_bfloat16() else "float32"
        peer = HFLM(engine.name, dtype=kind, batch_size=8, device="cpu")
        seconds["lm-eval hf"], goals["lm-eval hf"] = with_harness(peer), 6
    record(seconds, goals)


def has_fast_bfloat16():
    """Without such instructions, it is many times slower than float32."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.mark.parametrize("engine", ["135M"], indirect=True)
@pytest.mark.parametrize("count", [100, 10_000])
def test_time_outside_the_model(timed, record, engine, model_seconds, count):
    """For each request, of 4 tokens and 2 more. The goal is 3%, and the same for both counts."""

    def job(count, seed):
        model_seconds.clear()
        texts = [[1000 + i % 9000, 1000 + i // 9000, 30, 198] for i in range(count)]
        lk.generate(engine, texts, max_tokens=2, min_tokens=2, **SAMPLING)

    whole = timed(job, count) / count
    record({"logitkit": whole, "decode": sum(model_seconds) / count}, {"decode": 0.97})
