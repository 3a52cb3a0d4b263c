"""Many requests at once on real engines, in caches so small that they wait and are preempted."""

import ctypes
import random
from contextlib import closing

import llama_cpp
import pytest
from support.families import ALL_KINDS, GGUFS, load_kind, tolerance

import logitkit as lk
from logitkit.decoding.scheduling import JobScheduler
from logitkit.engines import loading
from logitkit.engines.invariance import find_variation
from logitkit.engines.llama_cpp.cell_order import CellOrder


def prompts(count, longest, vocab_size=280):
    """Each is the start of one of two texts, and then a few tokens of its own."""
    rng = random.Random(0)
    stems = [rng.choices(range(20, vocab_size), k=longest) for _ in range(2)]
    return [
        rng.choice(stems)[: rng.randrange(longest - 5)] + rng.choices(range(20, vocab_size), k=5)
        for _ in range(count)
    ]


def counting(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(None) or method(*given))
    return calls


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_batch_draws_from_each_prompts_own_logits(tmp_path, kind):
    engine, reference = load_kind(tmp_path, kind, n_ctx=96), load_kind(tmp_path, kind)
    given = prompts(14, 50)
    extras = [{}, {"n": 2}, {"draft": "lookup", "draft_length": 3}, {"regex": "[a-h ]+"}]
    requests = [lk.Request(each, **{"n": 1} | extras[i % 4]) for i, each in enumerate(given)]
    options = {"seed": 1, "max_tokens": 24, "min_tokens": 24, "logprobs": 0}
    found = lk.generate(engine, requests, **options)
    assert lk.generate(engine, requests, **options) == found
    samples = [each for result in found for each in result]
    tokens, contexts = [each.tokens for each in samples], [each.prompt_tokens for each in samples]
    for sample, score in zip(samples, lk.score(engine, tokens, contexts=contexts), strict=True):
        alone = -lk.score(reference, sample.tokens, sample.prompt_tokens).nll
        drawn = [entry.logprob for entry in sample.logprobs]
        assert drawn == pytest.approx(alone, abs=tolerance(kind))
        assert -score.nll == pytest.approx(alone, abs=tolerance(kind))


def quantized(folder, kind):
    GGUFS[kind](source := folder / "f32.gguf")
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, True
    path = folder / "q8.gguf"
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params))
    return path


def with_logprobs(results):
    return [(each, each.logprobs) for each in results]


@pytest.mark.parametrize("kind", ["llama.cpp", "qwen3.gguf", "gemma3.gguf", "lfm2.gguf"])
def test_an_invariant_engine_gives_the_same_bits_in_any_batch(tmp_path, kind, monkeypatch):
    engine = lk.load(quantized(tmp_path, kind), n_ctx=256, invariant=True)
    assert engine.invariant
    given, options = prompts(30, 70), {"seed": 1, "max_tokens": 50, "min_tokens": 50, "logprobs": 2}
    alone = with_logprobs(lk.generate(engine, each, **options) for each in given)
    compactions = counting(monkeypatch, CellOrder, "compact")
    preemptions = counting(monkeypatch, JobScheduler, "_preempt")
    assert with_logprobs(lk.generate(engine, given, **options)) == alone
    drafted = lk.generate(engine, given[::-1], draft="lookup", draft_length=2, **options)
    assert with_logprobs(drafted) == alone[::-1]
    assert compactions
    assert preemptions


def test_the_real_model_gives_the_same_text_in_any_batch(smol_gguf, monkeypatch):
    with closing(lk.load(smol_gguf, n_ctx=128, invariant=True)) as engine:
        given = prompts(8, 40, engine.vocab_size)
        options = {"seed": 1, "max_tokens": 30, "min_tokens": 30, "logprobs": 1}
        preemptions = counting(monkeypatch, JobScheduler, "_preempt")
        found = with_logprobs(lk.generate(engine, given * 2, **options))
        assert found == with_logprobs(lk.generate(engine, each, **options) for each in given) * 2
        assert preemptions


def test_the_measurement_notices_cells_out_of_order(smol_gguf):
    with closing(lk.load(smol_gguf, n_ctx=512, kv_type="q8_0")) as engine:
        assert "a batch of several sequences" in find_variation(engine)


def test_a_verdict_is_kept_for_its_file_and_options(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITKIT_CACHE", str(tmp_path))
    path, measured = (
        quantized(tmp_path, "llama.cpp"),
        counting(monkeypatch, loading, "find_variation"),
    )

    def count_after(**options):
        assert lk.load(path, invariant=True, **options).invariant
        return len(measured)

    assert [count_after(), count_after(), count_after(n_batch=64)] == [1, 1, 2]
    path.write_bytes(path.read_bytes())
    assert [count_after(), count_after()] == [3, 3]
    for verdict in tmp_path.glob("invariance/*"):
        verdict.write_text('{"variation": ')
    assert count_after() == 4


def test_the_default_cache_holds_a_batch(smol_gguf):
    with closing(lk.load(smol_gguf)) as engine:
        assert (engine.context_length, engine.cache_size, engine.max_sequences) == (4096, 16384, 64)
