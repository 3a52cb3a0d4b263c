"""An attached transformers model, against the stock one."""

import copy
import functools
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from packaging.version import Version
from scipy.stats import chi2_contingency

import logitkit as lk

PAD, END, WIDTH = 0, 1, 64
IDS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 7], [0, 3, 3, 4]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != PAD).long()}
SCORES = {"return_dict_in_generate": True, "output_scores": True}
ROW = torch.linspace(2, -4, WIDTH)[torch.randperm(WIDTH, generator=torch.manual_seed(0))]
TEXTS = ["The capital of France is", "Once"]


def tiny_model(seed=0, kind=hf.LlamaForCausalLM):
    torch.manual_seed(seed)
    sizes = {"vocab_size": WIDTH, "pad_token_id": PAD, "eos_token_id": END}
    if kind is hf.T5ForConditionalGeneration:
        config = hf.T5Config(d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=PAD, **sizes)
    else:
        sizes |= {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.4}
        config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = kind(config).eval()
    model.generation_config.max_new_tokens = 8
    return model


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(params=[hf.LlamaForCausalLM, hf.T5ForConditionalGeneration], ids=["llama", "t5"])
def either(request):
    return tiny_model(kind=request.param)


def fix_logits(model, row=ROW):
    """Batches of other shapes would give other logits."""
    model.lm_head.register_forward_hook(lambda _layer, _inputs, out: row.expand_as(out))
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("openai-community/gpt2", hf.AutoModelForCausalLM),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
    ],
)
def test_real_models(name, loader):
    real = loader.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)

    def generate(**given):
        return real.generate(**inputs, **given)

    greedy = {"max_new_tokens": 8, "repetition_penalty": 1.2}
    cuts = {"max_new_tokens": 1, "do_sample": True, "temperature": 0.8, "top_p": 0.9, **SCORES}
    tokens, scores = generate(**greedy), generate(**cuts).scores[0]
    lk.attach(real)
    assert torch.equal(generate(**greedy), tokens)
    torch.testing.assert_close(generate(**cuts).scores[0], scores)

    word = tokenizer.decode(tokens[0, -8:], skip_special_tokens=True).split()[0]
    lk.attach(real, banned_sequences=[word], dry_multiplier=1.0)
    text = tokenizer.decode(generate(**greedy)[0, -8:], skip_special_tokens=True)
    assert text.split()[0] != word


def test_pipeline_and_streamer(smol_repo):
    real = lk.attach(hf.AutoModelForCausalLM.from_pretrained(smol_repo, dtype=torch.float32))
    tokenizer = hf.AutoTokenizer.from_pretrained(smol_repo)
    pipe = hf.pipeline("text-generation", model=real, tokenizer=tokenizer, device="cpu")
    write = functools.partial(pipe, "Once", max_new_tokens=6, temperature=1.5)
    streamer = hf.TextIteratorStreamer(tokenizer, timeout=10)
    text = write(seed=1, streamer=streamer)[0]["generated_text"]
    assert "".join(streamer) == text == write(seed=1)[0]["generated_text"]
    assert text != write(seed=2)[0]["generated_text"]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"repetition_penalty": 5.0, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 4, "bad_words_ids": [[5], [6, 7]], "forced_eos_token_id": END},
        {"sequence_bias": [[[END], 4.0]], "renormalize_logits": True},
        {"logits_processor": [hf.TypicalLogitsWarper(0.2)]},
        {"use_cache": False, "suppress_tokens": list(range(2, 40))},
    ],
    ids=lambda given: "-".join(given),
)
def test_greedy_matches_stock(either, given):
    given = BATCH | given | SCORES | {"output_logits": True}
    stock = either.generate(**given)
    ours = lk.attach(either).generate(**given)
    assert type(ours) is type(stock)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close((ours.scores, ours.logits), (stock.scores, stock.logits))
    assert all(type(step) is torch.Tensor for step in ours.scores)


CUTS = [
    {},
    {"temperature": 0.7, "top_k": 0, "top_p": 0.8},
    {"temperature": 2.0, "top_k": 1000, "min_p": 0.2},
    {"top_k": 9, "typical_p": 0.6, "repetition_penalty": 3.0},
    {"top_h": 0.5},
    {"epsilon_cutoff": 0.02, "eta_cutoff": 0.5, "renormalize_logits": True},
    {"top_k": 5, "watermarking_config": hf.WatermarkingConfig(bias=1.0)},
    {"top_k": 0, "logits_processor": [hf.TopKLogitsWarper(3, filter_value=-1.0)]},
    {"top_k": 0, "logits_processor": [hf.TopPLogitsWarper(0.1, min_tokens_to_keep=9)]},
    {"top_k": 20, "logits_processor": [hf.TopPLogitsWarper(0.7)]},
]


@pytest.mark.parametrize("given", CUTS, ids=lambda given: "-".join(given))
def test_scores_match_stock(either, given):
    # Before 5.23, the stock repetition penalty counts left padding.
    rows = slice(1, 2) if Version(hf.__version__) < Version("5.23") else slice(None)
    batch = {name: value[rows] for name, value in BATCH.items()}
    given = batch | SCORES | {"do_sample": True, "num_return_sequences": 2} | given
    ours = lk.attach(either).generate(**given, seed=3)
    transitions = either.compute_transition_scores(
        ours.sequences, ours.scores, normalize_logits=True
    )
    assert transitions[:, 0].isfinite().all()
    assert transitions[:, 0].min() < 0

    # The stock scores along the same text.
    steps = iter(ours.sequences[:, -len(ours.scores) :].T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "multinomial", lambda *_, **__: next(steps)[:, None])
        stock = lk.detach(either).generate(**given)
    torch.testing.assert_close(ours.scores, stock.scores)
    plain = lk.attach(either).generate(**given | {"output_scores": False}, seed=3)
    assert torch.equal(plain.sequences, ours.sequences)


def frequencies(model, **given):
    hf.set_seed(0)
    given = {"num_return_sequences": 250, "max_new_tokens": 16, "do_sample": True} | given
    return np.bincount(model.generate(IDS[1:2], **given)[:, 4:].flatten(), minlength=WIDTH)


def agreement(a, b):
    common = a + b >= 10
    table = np.array([[*each[common], each[~common].sum()] for each in (a, b)])
    return chi2_contingency(table[:, table.any(axis=0)]).pvalue


@pytest.mark.parametrize("given", [*CUTS[:6], CUTS[7]], ids=lambda given: "-".join(given))
def test_frequencies_match_stock(model, given):
    stock = frequencies(fix_logits(model), **given)
    assert agreement(stock, frequencies(lk.attach(model), **given)) > 1e-3
    planted = [[[int(stock.argmax())], 0.5]]
    assert agreement(stock, frequencies(model, **given, sequence_bias=planted)) < 1e-3


def test_torch_neither_sorts_nor_draws(model, monkeypatch):
    for name in ("sort", "topk", "multinomial"):
        monkeypatch.setattr(torch, name, None)
    assert lk.attach(model).generate(**BATCH, do_sample=True, top_p=0.9).shape[0] == 3
    with pytest.raises(TypeError, match="not callable"):
        lk.detach(model).generate(**BATCH, do_sample=True)


def test_set_seed_repeats_a_run(either):
    def run(seed):
        hf.set_seed(seed)
        return [either.generate(**BATCH, do_sample=True).tolist() for _ in range(2)]

    lk.attach(fix_logits(either))
    assert run(1) == run(1) != run(2)
    assert run(1)[0] != run(1)[1]
    state = torch.get_rng_state()
    either.generate(**BATCH)
    either.generate(**BATCH, do_sample=True, seed=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_seed_per_prompt(either):
    lk.attach(fix_logits(either), presence_penalty=1.0)
    given = {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.5}
    together = either.generate(**BATCH, **given, seed=torch.tensor([5, 5, 9]))[:, -8:]
    assert len({tuple(row) for row in together.tolist()}) == 6
    for place, seed in enumerate([5, 5, 9]):
        alone = either.generate(IDS[place][IDS[place] != PAD][None], **given, seed=seed)
        assert torch.equal(alone[:, -8:], together[2 * place : 2 * place + 2])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shared_noise": True},
        {"dry_multiplier": 2.0, "dry_allowed_length": 1, "dry_breakers": []},
        {"xtc_probability": 0.5, "xtc_threshold": 0.05, "temperature_last": True},
        {"penalty_window": 2, "frequency_penalty": 0.5},
        {"penalize_prompt": False, "banned_sequences": [[int(ROW.argmax())]]},
        {"mirostat": 2, "mirostat_tau": 3.0},
        {"dynatemp_range": 0.5},
        {"adaptive_target": 0.05},
        {"order": ["top_k", "temperature", "penalties"]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_settings_give_a_samplers_tokens_and_scores(model, settings):
    given = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 2.0}
    lk.attach(fix_logits(model), **settings)
    out = model.generate(**BATCH, **given, **SCORES, do_sample=True, seed=[4, 5, 6])
    transitions = model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True)
    for row, seed in enumerate([4, 5, 6]):
        sampler = lk.Sampler(seed, **given, **settings, logprobs=0, final_logprobs=True)
        sampler.reset(IDS[row][IDS[row] != PAD].tolist())
        for token, logprob in zip(out.sequences[row, 4:], transitions[row], strict=True):
            assert sampler.sample(ROW) == token
            assert sampler.logprobs.logprob == pytest.approx(float(logprob), abs=1e-5)


def test_greedy_takes_penalties_but_no_cuts(model):
    lk.attach(fix_logits(model), presence_penalty=9.0, penalize_prompt=False, dynatemp_range=5.0)
    out = model.generate(IDS[1:2], **SCORES)
    best = ROW.argsort(descending=True)[:8]
    assert torch.equal(out.sequences[0, 4:], best)
    torch.testing.assert_close(out.scores[-1][0], ROW.index_add(0, best[:7], torch.full([7], -9.0)))


def test_the_callers_processors_and_criteria(model):
    seen = []

    def stop_at_six(ids, scores):
        seen.append(scores[-1])
        return torch.full([len(ids)], ids.shape[1] == 6)

    def odd_only(_ids, scores):
        return scores.masked_fill(torch.arange(WIDTH) % 2 == 0, -torch.inf)

    out = lk.attach(fix_logits(model)).generate(
        **BATCH,
        **SCORES,
        do_sample=True,
        top_k=4,
        logits_processor=[odd_only],
        stopping_criteria=[stop_at_six],
    )
    assert (out.sequences[:, 4:] % 2).tolist() == [[1, 1]] * 3
    assert [int(step.isfinite().sum()) for step in seen] == [12, 12]


def test_embeddings_and_a_cache(model):
    embedded = {"inputs_embeds": model.get_input_embeddings()(IDS).detach()}
    embedded["attention_mask"] = BATCH["attention_mask"]
    first = model.generate(IDS[1:2], return_dict_in_generate=True, min_new_tokens=8)

    def run():
        name = "cache" if "cache" in first else "past_key_values"
        resumed = model.generate(first.sequences, **{name: copy.deepcopy(first[name])})
        return model.generate(**embedded).tolist(), resumed.tolist()

    stock = run()
    lk.attach(model)
    assert run() == stock


def ends_row_0_then_spoils(row, value):
    def process(ids, scores):
        scores = scores.clone()
        scores[:, END] = -torch.inf
        if ids.shape[1] == 4:
            scores[0, END] = 100
        else:
            scores[row] = value
        return scores

    return process


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("route", ["plain", "scores", "reports", "processor"])
def test_only_a_live_row_needs_an_answer(model, value, do_sample, route):
    def generate(row):
        processors = [ends_row_0_then_spoils(row, value)]
        if route == "processor":
            processors.append(lk.for_transformers(end_tokens=[END]))
        else:
            lk.attach(model, mirostat=2 if route == "reports" else None)
        given = SCORES | {"output_scores": route != "plain", "renormalize_logits": True}
        return model.generate(**BATCH, **given, do_sample=do_sample, logits_processor=processors)

    assert generate(0).sequences[0, 4:].tolist() == [END] + [PAD] * 7
    with pytest.raises(lk.LogitsError, match=r"row 2: .*(NaN|no token)"):
        generate(2)


def custom_loop(model, input_ids, logits_processor, **_):
    return logits_processor(input_ids, ROW.expand(len(input_ids), -1))


@pytest.mark.parametrize("mode", ["beams", "beam_sample", "assistant", "lookup", "custom"])
def test_other_modes_stay_with_transformers(model, mode):
    assistant = tiny_model(1)
    given = {
        "beams": {"num_beams": 3, "do_sample": False},
        "beam_sample": {"num_beams": 3},
        "assistant": {"assistant_model": assistant},
        "lookup": {"prompt_lookup_num_tokens": 2},
        "custom": {"custom_generate": custom_loop},
    }[mode]

    def run(**more):
        hf.set_seed(0)
        return model.generate(IDS[1:2], **{"do_sample": True} | given, **more)

    stock = run()
    lk.attach(model)
    drafter_alone = lk.attach(assistant).generate(IDS[1:2], do_sample=True, seed=1).tolist()
    assert torch.equal(run(), stock)
    assert assistant.generate(IDS[1:2], do_sample=True, seed=1).tolist() == drafter_alone
    with pytest.raises(ValueError, match="seed cannot take effect"):
        run(seed=1)
    lk.attach(model, top_n_sigma=1.0)
    with pytest.raises(ValueError, match="top_n_sigma cannot take effect"):
        run()


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ({"seed": [1, 2]}, ValueError, r"one per prompt \(3\), got 2"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": "123"}, TypeError, "seed"),
        ({"seed": [1, None, 3]}, TypeError, "seed"),
        ({"temperature": 0.0}, ValueError, "do_sample=False"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"dry_multiplier": 1.0}, ValueError, "dry_multiplier"),
    ],
)
def test_bad_calls(model, given, error, cause):
    with pytest.raises(error, match=cause):
        lk.attach(model).generate(**BATCH, do_sample=True, **given)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"temperature": 1.0}, TypeError, "temperature to each generate"),
        ({"min_tokens": 2}, TypeError, "min_new_tokens"),
        ({"preset": "vllm"}, TypeError, "preset"),
        ({"dry_multipler": 1}, TypeError, "dry_multipler"),
        ({"xtc_probability": 2}, ValueError, "xtc_probability"),
        ({"banned_sequences": ["cat"]}, TypeError, "tokenizer="),
        ({"dry_multiplier": 1.0}, TypeError, "tokenizer="),
        ({"tokenizer": 3}, TypeError, "tokenizer"),
    ],
)
def test_bad_settings_change_nothing(model, settings, error, cause):
    with pytest.raises(error, match=cause):
        lk.attach(model, **settings)
    assert type(model) is hf.LlamaForCausalLM


def test_a_device_without_kernels_is_refused(model, monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "device", torch.device("mps"))
    with pytest.raises(ValueError, match="the model is on mps"):
        lk.attach(model)


def test_models_without_the_stock_loop_are_refused(model):
    with pytest.raises(TypeError, match="can generate, got LlamaModel"):
        lk.attach(model.model)
    model.__class__ = type("Speech", (type(model),), {"_sample": lambda self: None})
    with pytest.raises(TypeError, match="Speech has a decoding loop of its own"):
        lk.attach(model)


@pytest.mark.parametrize("hook", ["_sample", "_get_logits_processor", "_validate_generation_mode"])
def test_a_hook_has_gone(model, monkeypatch, hook):
    monkeypatch.setattr(hf.GenerationMixin, hook, lambda self: None)
    with pytest.raises(RuntimeError, match=f"{hf.__version__}: .*{hook} differs.*>=5.17"):
        lk.attach(model)
    monkeypatch.delattr(hf.GenerationMixin, hook)
    with pytest.raises(RuntimeError, match=f"no GenerationMixin.{hook}"):
        lk.attach(model)
    assert type(model) is hf.LlamaForCausalLM


def test_a_loop_that_picks_in_another_way_is_refused(model, monkeypatch):
    monkeypatch.setattr(torch, "argmax", lambda scores, dim: scores.max(dim).indices)
    with pytest.raises(RuntimeError, match="with max, not argmax"):
        lk.attach(model).generate(**BATCH, do_sample=True)


def test_detach_leaves_no_trace(model):
    def run():
        hf.set_seed(0)
        return model.generate(**BATCH, do_sample=True).tolist(), model.generation_config.to_dict()

    names, stock = set(vars(model)), run()
    assert lk.attach(lk.attach(model, top_n_sigma=0.1)) is model
    assert run()[0] != stock[0]
    assert lk.detach(lk.detach(model)) is model
    assert (type(model), set(vars(model)), run()) == (hf.LlamaForCausalLM, names, stock)


def test_it_saves_copies_records_and_is_freed(tmp_path):
    model = lk.attach(tiny_model(), presence_penalty=2.0)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_bytes())
    assert saved["architectures"] == ["LlamaForCausalLM"]
    given = BATCH | {"do_sample": True, "seed": 1}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.generate(**given), model.generate(**given))
        assert type(lk.detach(twin)) is hf.LlamaForCausalLM
    out = model.generate(**given, return_dict_in_generate=True, output_hidden_states=True)
    assert len(out.hidden_states[0]) == 2
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_threads_keep_their_own_seeds(model):
    @torch.inference_mode()
    def run(seed):
        return model.generate(**BATCH, do_sample=True, seed=seed).tolist()

    lk.attach(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(map(run, range(8)))


@pytest.mark.parametrize("stock", [{}, {"do_sample": True, "top_k": 2, "temperature": 9.0}])
def test_the_processor_draws_as_attach_does(model, stock):
    settings = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 2.0}
    stock = stock | {"num_return_sequences": 2} if stock else stock
    processor = lk.for_transformers([1, 2, 3], pad_token_id=PAD, **settings)
    assert isinstance(processor, hf.LogitsProcessor)
    first, second = (model.generate(**BATCH, **stock, logits_processor=[processor]) for _ in "12")
    given = stock | settings | {"do_sample": True, "top_k": 0, "seed": [1, 2, 3]}
    assert first.tolist() == second.tolist() == lk.attach(model).generate(**BATCH, **given).tolist()


def test_the_processor_without_a_seed(model):
    processor = lk.for_transformers()

    def run(seed):
        hf.set_seed(seed)
        return model.generate(**BATCH, logits_processor=[processor]).tolist()

    assert run(1) == run(1) != run(2)


def test_the_processor_goes_on_with_its_own_text_until_reset(model):
    fix_logits(model)

    def run(ids, count, processor):
        return model.generate(ids, max_new_tokens=count, logits_processor=[processor])

    whole, processor = run(IDS[1:2], 12, lk.for_transformers(7)), lk.for_transformers(7)
    assert torch.equal(run(run(IDS[1:2], 4, processor), 8, processor), whole)
    start = run(IDS[1:2], 4, processor)
    processor.reset()
    assert torch.equal(run(start, 8, processor), run(start, 8, lk.for_transformers(7)))


@pytest.mark.parametrize("rows", [slice(1, 2), slice(None)])
def test_the_processor_starts_anew_on_a_prompt_that_is_one_token_longer(model, rows):
    fix_logits(model)
    processor, settings = (
        lk.for_transformers(7, min_tokens=3, end_tokens=[END]),
        {"max_new_tokens": 9},
    )
    prompt = model.generate(IDS[rows], max_new_tokens=1, logits_processor=[processor])
    prompt[-1, -1] = (prompt[-1, -1] + 1) % (WIDTH - 2) + 2
    new = lk.for_transformers(7, min_tokens=3, end_tokens=[END])
    used, fresh = (
        model.generate(prompt, **settings, logits_processor=[each]) for each in (processor, new)
    )
    assert torch.equal(used[-1], fresh[-1])


def test_the_processor_takes_no_assignment():
    with pytest.raises(AttributeError, match="temperature"):
        lk.for_transformers().temperature = 0


@pytest.mark.parametrize("given", [{"top_q": 1}, {"logprobs": 1}, {"pad_token_id": "<pad>"}])
def test_the_processor_refuses_bad_settings(given):
    with pytest.raises(TypeError, match=next(iter(given))):
        lk.for_transformers(**given)
