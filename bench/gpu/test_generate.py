"""Whole jobs on random models of Qwen2.5's shapes, beside transformers' own ways to generate."""

from itertools import product
from time import perf_counter

import numpy as np
import pytest
import torch
import transformers
from support.tiny_transformers import make_tokenizer
from support.tiny_vocabulary import IDS
from tokenizers.models import BPE
from torch.nn.attention import SDPBackend, sdpa_kernel

import logitkit as lk

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "0.5B": dict(zip(SIZES, (896, 4864, 24, 14), strict=True))
    | {"vocab_size": 151_936, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "7B": dict(zip(SIZES, (3584, 18_944, 28, 28), strict=True))
    | {"vocab_size": 152_064, "num_key_value_heads": 4},
}
TINY = dict(zip(SIZES, (16, 8, 1, 2), strict=True)) | {"vocab_size": 512, "num_key_value_heads": 1}
CUTS = {"temperature": 0.8, "top_p": 0.95, "top_k": 0}
PROMPT_LENGTH, MIXED_COUNT, MIXED_LENGTHS = 32, 128, (16, 400)
# cuDNN's attention makes a plan for each new length, which would be most of transformers' time.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


# Each takes the model, and gives a job: from prompts and a number of steps to tokens on the host.
def ours(**options):
    def prepare(model):
        engine = lk.load(model, tokenizer=model.tokenizer, **options)
        engine.end_tokens = frozenset()
        assert not engine.why_eager, engine.why_eager
        return lambda prompts, steps: [
            each.tokens for each in lk.generate(engine, prompts, max_tokens=steps, seed=0, **CUTS)
        ]

    return prepare


def stock(**options):
    def prepare(model):
        def job(prompts, steps):
            longest = max(map(len, prompts))
            padded = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
            ids = torch.tensor(padded, device=model.device)
            found = model.generate(
                ids,
                attention_mask=ids.sign(),
                do_sample=True,
                max_new_tokens=steps,
                **CUTS,
                **options,
            )
            return found[:, ids.shape[1] :].tolist()

        return job

    return prepare


def continuous_batching(model):
    def job(prompts, steps):
        config = transformers.GenerationConfig(
            do_sample=True, max_new_tokens=steps, eos_token_id=-1, **CUTS
        )
        batching = transformers.ContinuousBatchingConfig(
            use_cuda_graph=True, max_memory_percent=0.3
        )
        found = model.generate_batch(prompts, config, batching, persistent_manager=True)
        return [each.generated_tokens for each in found.values()]

    return job


# the contenders, and the least ratio of a peer's time to ours on the small shape
RACES = {
    "default": ({"logitkit": ours(), "stock": stock()}, {"stock": 7}),
    "mixed": ({"logitkit": ours(), "stock": stock()}, {"stock": 2}),
    "compiled": (
        {"logitkit": ours(compile=True), "static": stock(cache_implementation="static")},
        {"static": 2},
    ),
    "batching": ({"logitkit": ours(), "continuous": continuous_batching}, {"continuous": 1}),
}


@pytest.mark.parametrize(
    ("race", "count"),
    [*product(["default", "compiled", "batching"], [1, 32]), ("mixed", MIXED_COUNT)],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_gpu_generate(device, benchmark, record, capsys, shape, race, count):
    is_full = device.type == "cuda" and not benchmark.disabled
    steps = 128 if is_full else 3
    torch.manual_seed(0)
    with device:
        config = transformers.Qwen2Config(**SHAPES[shape] if is_full else TINY, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    words = IDS | {f"w{token}": token for token in range(len(IDS), config.vocab_size)}
    model.tokenizer = make_tokenizer(BPE(words, [], byte_fallback=True))
    contenders, goals = RACES[race if is_full else "default"]
    rng, seconds, warm_ups = np.random.default_rng(0), {}, {}

    def run(job):
        lengths = (
            rng.integers(*MIXED_LENGTHS, count) if race == "mixed" else [PROMPT_LENGTH] * count
        )
        lengths = lengths if is_full else [2, 3][:count]
        prompts = [rng.integers(10, config.vocab_size, length).tolist() for length in lengths]
        started = perf_counter()
        texts = job(prompts, steps)
        assert [len(text) for text in texts] == [steps] * len(prompts)
        return perf_counter() - started

    with sdpa_kernel(ATTENTION):
        for name, prepare in contenders.items():
            started = perf_counter()
            run(job := prepare(model))
            first = perf_counter() - started
            seconds[name] = min(run(job), run(job))
            warm_ups[name] = first - seconds[name]
    benchmark.pedantic(lambda: None)
    if not is_full:
        return
    record(seconds, goals if shape == "0.5B" else {})
    with capsys.disabled():
        for name, taken in seconds.items():
            print(
                f"\n{shape}, {race}, {count} x {steps} tokens: {name} {count * steps / taken:.0f} "
                f"a second, after {warm_ups[name]:.1f} s to load and warm up"
            )
