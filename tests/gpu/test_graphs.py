"""Captured passes against eager ones, in float32. The emulator runs their kernels with no graph."""

import pytest
import torch
from gpu.engines import load, model_on, never_waiting
from support.device import HAS_GPU

import logitkit as lk
from logitkit import Feed
from logitkit.engine import why_eager_of

TOKENS = list(range(20, 120))
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "llama": {},
    "gpt2": {},
    "qwen2": {"hidden_size": 288, "num_attention_heads": 4},
    "qwen3": {"head_dim": 136},
    "gemma2": {"head_dim": 8, "sliding_window": 12, "attn_logit_softcapping": 0.5},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "sliding_window_pattern": 2},
    "gpt_oss": {"head_dim": 8, "sliding_window": 12, **EXPERTS},
    "gpt_neox": {},
    "llama4_text": {
        **{"head_dim": 8, "attention_chunk_size": 12, "intermediate_size_mlp": 32, **EXPERTS},
        "attn_temperature_tuning": False,
    },
}


def pair(model, **options):
    return load(model, **options), load(model, cuda_graphs=False, **options)


def count_passes(engine, monkeypatch):
    """The eager ones."""
    runner, passes = engine._parts.runner, []
    run = runner.run
    monkeypatch.setattr(
        runner, "run", lambda *given, **more: passes.append(1) or run(*given, **more)
    )
    return passes


def assert_same_feeds(engines, feeds, tolerance=1e-3):
    ours, eager = (each.feed(feeds).buffers[0] for each in engines)
    torch.testing.assert_close(ours, eager, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kind", MODELS)
def test_logits_through_forks_and_steps_back(device, kind, monkeypatch):
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    engines = pair(model_on(device, kind, **MODELS[kind], **options))
    if HAS_GPU and "waits for the GPU" in (engines[0].why_eager or ""):
        assert "num_local_experts" in MODELS[kind]  # Some ways to run experts count their tokens.
    else:
        assert engines[0].why_eager is None
    passes = count_passes(engines[0], monkeypatch)
    assert_same_feeds(engines, [Feed(0, TOKENS[:37], 30), Feed(2, TOKENS[50:53])])
    for each in engines:
        each.fork(0, 1)
        each.truncate(0, 20)
    assert_same_feeds(engines, [Feed(1, [5]), Feed(0, [6, 7, 8], 2), Feed(2, [9], 0)])
    assert_same_feeds(engines, [Feed(0, [3]), Feed(1, [4]), Feed(2, [5])])
    assert not passes or engines[0].why_eager


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats(device, dtype):
    engines = pair(model_on(device).to(dtype))
    assert engines[0].why_eager is None
    for feeds in [Feed(0, TOKENS[:9], 9)], [Feed(0, [5])]:
        assert_same_feeds(engines, feeds, 16 * torch.finfo(dtype).eps)


def test_long_prompts_run_eagerly_beside_captured_steps(device, monkeypatch):
    engines = pair(model_on(device))
    assert_same_feeds(engines, [Feed(0, TOKENS[:3])])
    passes = count_passes(engines[0], monkeypatch)
    assert_same_feeds(engines, [Feed(1, TOKENS * 3, 2), Feed(0, [5])])
    assert_same_feeds(engines, [Feed(0, [6]), Feed(1, [7])])
    assert len(passes) == 1


def test_the_pool_may_grow_under_a_graph(device):
    engines = pair(model_on(device))
    assert_same_feeds(engines, [Feed(0, TOKENS[:3])])
    assert_same_feeds(engines, [Feed(0, [4])])
    cache = engines[0]._parts.runner.cache
    cache.reserve(cache.first_pool.shape[1] + 1)
    for token in 5, 6:
        assert_same_feeds(engines, [Feed(0, [token])])
    assert_same_feeds(engines, [Feed(0, TOKENS * 3)])


def run_requests(engine):
    """They stop early, have several samples, and join midway, with too few sequences for all."""
    scheduler, streams = lk.Scheduler(engine), []
    requests = [
        {"max_tokens": 14, "top_p": 0.9, "repetition_penalty": 1.3},
        {"max_tokens": 3, "temperature": 0},
        {"max_tokens": 9, "n": 3, "mirostat": 2},
        {"max_tokens": 12, "logit_bias": {2: 5.0}, "min_tokens": 2, "dry_multiplier": 1.0},
        {"max_tokens": 4, "logprobs": 2},
        {"max_tokens": 5, "regex": "[a-h]{3,}"},
        {"max_tokens": 8, "draft": "lookup", "typical_p": 0.8},
        {"top_k": 5, "min_tokens": 30},
    ]
    for seed, options in enumerate(requests):
        streams.append(scheduler.add([*TOKENS[: 4 + seed], seed + 3], seed=seed, **options))
        for _ in range(2):
            scheduler.step()
    while scheduler.has_unfinished:
        scheduler.step()
    return [each for stream in streams for each in stream.generations]


def test_texts_are_the_eager_loops(device):
    model = model_on(device)
    ours, eager = map(run_requests, pair(model, max_sequences=4, n_ctx=32))
    assert ours == eager
    assert {each.finish_reason for each in ours} == {"length", "end", "context"}
    assert {each.why_eager for each in ours} == {None}
    assert {each.why_eager for each in eager} == {"cuda_graphs is off"}


def test_a_step_is_one_graph_and_an_early_stop_costs_the_others_nothing(device, monkeypatch):
    engine = load(model_on(device))
    scheduler, graphs, replays = lk.Scheduler(engine), engine._parts.graphs, []
    for length in 3, 6, 9:
        scheduler.add(TOKENS[length : length + 2], max_tokens=length, min_tokens=length, seed=1)
    run = graphs.run
    monkeypatch.setattr(graphs, "run", lambda *given: replays.append(len(given)) or run(*given))
    with never_waiting(device):
        for _ in range(8):
            scheduler.step()
    scheduler.step()
    assert not scheduler.has_unfinished
    assert replays == [3] + [4] * 8  # the prompts, and then draws with their passes


def test_a_bad_row_ends_its_text_alone(device):
    model = model_on(device)
    engine, options = load(model), {"max_tokens": 5, "temperature": 0, "seed": 0}
    whole = lk.generate(engine, [[4, 5], [6, 7]], **options)
    with torch.no_grad():
        model.get_input_embeddings().weight[whole[0].tokens[1]] = torch.nan
    with pytest.warns(RuntimeWarning, match="1 of 2 prompts failed"):
        bad, good = lk.generate(engine, [[4, 5], [6, 7]], **options)
    assert (bad.tokens, type(bad.error), good) == (whole[0].tokens[:2], lk.LogitsError, whole[1])


def test_graphs_follow_changes_to_the_model(device):
    model = model_on(device)
    engines, texts = pair(model), []

    def assert_same_texts():
        ours, eager = (
            lk.generate(each, TOKENS[:4], max_tokens=6, seed=0, top_k=2) for each in engines
        )
        assert ours == eager
        assert ours.tokens not in texts
        texts.append(ours.tokens)
        return ours.why_eager

    assert assert_same_texts() is None
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert assert_same_texts() is None
    with model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: -logits):
        assert "hooks" in assert_same_texts()
    model.model.layers[0].self_attn.scaling *= 8
    assert assert_same_texts() is None
    model.double()
    model.lm_head.weight.data.neg_()
    assert "float64" in assert_same_texts()


def test_graphs_under_autocast_follow_the_weights(device):
    model = model_on(device, "gpt2", tie_word_embeddings=False)
    engine, tokens = load(model), []
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16):
            ours = engine.feed([Feed(0, TOKENS[:4])]).buffers[0].float()
            wanted = model(torch.tensor([TOKENS[:4]], device=device)).logits[:, -1].float()
            torch.testing.assert_close(ours, wanted, atol=0.05 * wanted.abs().max().item(), rtol=0)
            assert why_eager_of(engine) is None
        tokens.append(ours.argmax().item())
        engine.truncate(0, 0)
        model.lm_head.weight.data.neg_()
    assert tokens[0] != tokens[1]


@pytest.mark.parametrize(
    ("kind", "config", "why"),
    [
        ("bloom", {}, ""),
        ("llama", {"head_dim": 6}, "6 features"),
        (
            "llama4_text",
            MODELS["llama4_text"]
            | {"attn_temperature_tuning": True, "floor_scale": 64, "no_rope_layers": [1, 0]},
            "length of its cache|waits",
        ),
    ],
)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why(device, kind, config, why):
    model = model_on(device, kind, **config)
    ours, eager = (lk.generate(each, TOKENS[:4], max_tokens=3, seed=0) for each in pair(model))
    assert ours == eager
    assert ours.why_eager
    for option in "cuda_graphs", "compile":
        with pytest.raises(ValueError, match=f"{option} needs a model that can be .*({why})"):
            load(model, **{option: True})


def test_compiled_passes(device):
    model = model_on(device)
    engines = load(model, compile=True), load(model, cuda_graphs=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        prompts = [TOKENS[:length] for length in (2, 5, 11)]
        ours, eager = (lk.generate(each, prompts, max_tokens=4, seed=1) for each in engines)
        assert_same_feeds(engines, [Feed(0, [5])])
    assert ours == eager
    assert engines[0].why_eager is None
