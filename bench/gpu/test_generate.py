"""Tokens per second on a random model of Qwen2.5-0.5B's shape, beside transformers' `generate`."""

import copy
from functools import partial
from statistics import median
from time import perf_counter

import torch
import transformers
from gpu.engines import Unpipelined
from support.tiny_transformers import make_tokenizer
from support.tiny_vocabulary import IDS
from tokenizers.models import BPE
from torch.nn.attention import SDPBackend, sdpa_kernel

import logitkit as lk

QWEN = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TINY = QWEN | {"vocab_size": 512, "hidden_size": 28, "intermediate_size": 8, "num_hidden_layers": 1}
PROMPT = list(range(10, 42))
CUTS = {"temperature": 0.8, "top_p": 0.95, "top_k": 0}
# cuDNN's attention makes a plan for each new length, which would be most of so short a run.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def contenders(model):
    """Each takes the numbers of samples and of steps, and returns the tokens, on the host."""
    words = IDS | {f"w{token}": token for token in range(len(IDS), model.config.vocab_size)}
    pipelined = lk.load(model, tokenizer=make_tokenizer(BPE(words, [], byte_fallback=True)))
    pipelined.end_tokens = frozenset()
    unpipelined = copy.copy(pipelined)
    unpipelined.__class__ = Unpipelined
    ids = torch.tensor([PROMPT], device=model.device)

    def ours(engine, samples, steps):
        results = lk.generate(engine, PROMPT, n=samples, max_tokens=steps, seed=0, **CUTS)
        return [each.tokens for each in results]

    def with_transformers(prepare, samples, steps):
        given = {"max_new_tokens": steps, "num_return_sequences": samples, **CUTS}
        found = prepare(model).generate(ids, do_sample=True, **given)
        return found[:, len(PROMPT) :].tolist()

    return {
        "logitkit": partial(ours, pipelined),
        "unpipelined": partial(ours, unpipelined),
        "attached": partial(with_transformers, lk.attach),
        "stock": partial(with_transformers, lk.detach),
    }


def test_tokens_per_second(device, benchmark, capsys):
    is_full = device.type == "cuda" and not benchmark.disabled
    shape, steps, rounds = (QWEN, 32, 3) if is_full else (TINY, 4, 1)
    torch.manual_seed(0)
    with device:
        config = transformers.Qwen2Config(**shape, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    calls = contenders(model)

    def measure(samples):
        seconds, texts = {name: [] for name in calls}, {}
        for call in calls.values():
            call(samples, 3)
        for _ in range(rounds):
            for name, call in calls.items():
                started = perf_counter()
                texts[name] = call(samples, steps)
                seconds[name].append(perf_counter() - started)
                assert [len(text) for text in texts[name]] == [steps] * samples
        assert texts["logitkit"] == texts["unpipelined"]
        return {name: samples * steps / median(times) for name, times in seconds.items()}

    with sdpa_kernel(ATTENTION):
        rates = benchmark.pedantic(lambda: {samples: measure(samples) for samples in (1, 16)})
    benchmark.extra_info.update(transformers=transformers.__version__, tokens_per_second=rates)
    with capsys.disabled():
        print(f"\ntokens/s over {steps} steps, transformers {transformers.__version__}, {CUTS}")
        for samples, found in rates.items():
            cells = (
                f"{name} {rate:.1f} ({rate / found['stock']:.2f}x)" for name, rate in found.items()
            )
            print(f"{samples:3} samples:", "  ".join(cells))
