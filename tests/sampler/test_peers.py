"""The presets against the installed llama.cpp and transformers, on a real model's logits."""

import ctypes

import llama_cpp as lc
import numpy as np
import pytest
import torch
import transformers as hf

import logitkit as lk

pytestmark = pytest.mark.model

TEXT = (
    "The cat sat on the mat. The dog sat on the log, and the cat sat on the mat again.\n"
    "Note: the cat sat on the mat, the dog sat on the log, and the bird sat on the"
)
PROMPT_LENGTH = 9
# The peers sum 49,152 weights in float32.
FLOAT32_SUM = 3e-4


@pytest.fixture(scope="module")
def text(shared_engine):
    """(history, logits) at each position."""
    tokens = shared_engine.tokenize(TEXT)
    shared_engine.truncate(0, 0)
    rows = shared_engine.feed([lk.Feed(0, tokens, len(tokens))]).buffers[0].copy()
    return [(tokens[: end + 1], rows[end]) for end in range(PROMPT_LENGTH, len(tokens), 2)]


def started(preset, history, width, **settings):
    sampler = lk.Sampler(1, preset, logprobs=width, final_logprobs=True, **settings)
    sampler.reset(history[:PROMPT_LENGTH])
    for token in history[PROMPT_LENGTH:]:
        sampler.accept(token)
    return sampler


def probabilities(sampler, logits):
    sampler.sample(logits)
    found = np.full(len(logits), np.nan)
    found[sampler.logprobs.top_ids] = np.exp(sampler.logprobs.top_logprobs)
    return found


def assert_same(ours, theirs):
    """NaN marks a token that was cut."""
    np.testing.assert_allclose(ours, theirs, rtol=FLOAT32_SUM, atol=1e-9)


def assert_preset_gives(theirs, preset, history, logits, settings):
    """Where the peer's rounding moves a top-p cut, that rounding must explain the difference."""
    found = [probabilities(started(preset, history, len(logits), **settings), logits)]
    for error in (-FLOAT32_SUM, FLOAT32_SUM) if settings.get("top_p", 1) < 1 else ():
        moved = settings | {"top_p": settings["top_p"] * (1 + error)}
        found.append(probabilities(started(preset, history, len(logits), **moved), logits))
    assert_same(min(found, key=lambda ours: np.sum(np.isnan(ours) != np.isnan(theirs))), theirs)


class LlamaChain:
    def __init__(self, *stages):
        self.chain = lc.llama_sampler_chain_init(lc.llama_sampler_chain_default_params())
        for stage in stages:
            lc.llama_sampler_chain_add(self.chain, stage)

    def __del__(self):
        lc.llama_sampler_free(self.chain)

    def apply(self, logits, history=()):
        """(the token that it chose, every token's probability)"""
        for token in history:
            lc.llama_sampler_accept(self.chain, token)
        data = np.zeros(len(logits), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"], data["logit"] = np.arange(len(logits)), logits
        pointer = data.ctypes.data_as(lc.llama_token_data_p)
        array = lc.llama_token_data_array(pointer, len(logits), -1, False)
        lc.llama_sampler_apply(self.chain, ctypes.byref(array))
        start = (ctypes.addressof(array.data.contents) - data.ctypes.data) // data.itemsize
        data = data[start : start + array.size]  # XTC moves the start
        kept = data[data["logit"] > -np.inf]
        found = np.full(len(logits), np.nan)
        found[kept["id"]] = kept["p"]
        return int(data["id"][array.selected]), found


def llama_stages(s, width, vocab=None, breakers=()):
    """llama.cpp's default chain, with its own values for what is off."""
    keep = s.get("min_keep", 1)
    penalties = [s.get("repetition_penalty", 1), s.get("frequency_penalty", 0)]
    stages = {
        "penalties": lc.llama_sampler_init_penalties(
            width, s.get("penalty_window", 64), *penalties, s.get("presence_penalty", 0)
        ),
        "dry": vocab
        and lc.llama_sampler_init_dry(
            vocab,
            s.get("dry_multiplier", 0),
            s.get("dry_base", 1.75),
            s.get("dry_allowed_length", 2),
            s.get("dry_window", 64),
            (ctypes.c_char_p * len(breakers))(*breakers),
            len(breakers),
        ),
        "top_n_sigma": lc.llama_sampler_init_top_n_sigma(s.get("top_n_sigma", -1)),
        "top_k": lc.llama_sampler_init_top_k(s.get("top_k", 0)),
        "typical_p": lc.llama_sampler_init_typical(s.get("typical_p", 1), keep),
        "top_p": lc.llama_sampler_init_top_p(s.get("top_p", 1), keep),
        "min_p": lc.llama_sampler_init_min_p(s.get("min_p", 0), keep),
        "xtc": lc.llama_sampler_init_xtc(
            s.get("xtc_probability", 0), s.get("xtc_threshold", 0.1), keep, 1
        ),
        "temperature": lc.llama_sampler_init_temp_ext(
            s.get("temperature", 1), s.get("dynatemp_range", 0), s.get("dynatemp_exponent", 1)
        ),
    }
    return [stages[name] for name in s.get("order", stages) if stages[name]]


@pytest.fixture(scope="module")
def llama_vocab(smol_gguf):
    llm = lc.Llama(str(smol_gguf), vocab_only=True, verbose=False)
    yield llm._model.vocab
    llm.close()


DEFAULT = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.6}


@pytest.mark.parametrize(
    "settings",
    [
        DEFAULT,
        DEFAULT | PENALTIES,
        PENALTIES | {"penalty_window": 7, "top_k": 100},
        {"top_k": -5, "top_p": 1.5, "min_p": -1, "top_n_sigma": -1, "dry_base": 0.5},
        {"temperature": -1, "top_k": 40},
        {"top_p": 0.8, "temperature": 1.5},
        {"top_p": 0.1, "min_p": 0.9, "min_keep": 5},
        {"typical_p": 0.7, "top_k": 200, "top_p": 0.9},
        {"typical_p": 0.2, "min_keep": 4},
        {"top_n_sigma": 1.5, "temperature": 2},
        {"xtc_probability": 1, "xtc_threshold": 0.05, "min_p": 0.01},
        {"xtc_probability": 1, "top_k": 3, "min_keep": 3},
        {"dynatemp_range": 0.6, "dynatemp_exponent": 0.7, "top_k": 50},
        {"dry_multiplier": 0.8, "top_k": 40},
        {
            "dry_multiplier": 2,
            "dry_base": 1.2,
            "dry_allowed_length": 1,
            "dry_window": 20,
            "top_k": 40,
        },
        DEFAULT
        | PENALTIES
        | {"dry_multiplier": 0.8}
        | {"order": ["top_k", "top_p", "min_p", "temperature", "dry", "penalties"]},
    ],
    ids=str,
)
def test_llama_cpp(text, llama_vocab, settings):
    for history, logits in text:
        stages = llama_stages(settings, len(logits), llama_vocab)
        _, theirs = LlamaChain(*stages, lc.llama_sampler_init_dist(1)).apply(logits, history)
        assert_preset_gives(theirs, "llama.cpp", history, logits, settings)


def test_llama_cpps_dry_breakers(text, llama_vocab, shared_engine):
    with_comma = [
        t
        for t in range(shared_engine.vocab_size)
        if b"," in shared_engine.token_bytes(t, special=True)
    ]
    settings = {"dry_multiplier": 0.8, "dry_allowed_length": 1, "top_k": 40}
    for history, logits in text:
        stages = llama_stages(settings, len(logits), llama_vocab, [b","])
        _, theirs = LlamaChain(*stages, lc.llama_sampler_init_dist(1)).apply(logits, history)
        sampler = started("llama.cpp", history, len(logits), dry_breakers=with_comma, **settings)
        assert_same(probabilities(sampler, logits), theirs)


@pytest.mark.parametrize(
    ("settings", "make_stage"),
    [
        (
            {"mirostat": 1, "mirostat_tau": 3},
            lambda width: lc.llama_sampler_init_mirostat(width, 1, 3, 0.1, 100),
        ),
        (
            {"mirostat": 2, "mirostat_tau": 3},
            lambda _: lc.llama_sampler_init_mirostat_v2(1, 3, 0.1),
        ),
        (
            {"adaptive_target": 0.3, "min_p": 0.01},
            lambda _: lc.llama_sampler_init_adaptive_p(0.3, 0.9, 1),
        ),
    ],
    ids=["mirostat 1", "mirostat 2", "adaptive-p"],
)
def test_llama_cpps_steering(text, settings, make_stage):
    """The two have different noise, so ours is made to draw llama.cpp's token at each step."""
    width = len(text[0][1])
    chain = LlamaChain(*llama_stages(settings, width), make_stage(width))
    sampler = started("llama.cpp", [], width, **settings)
    for _, logits in text:
        token, theirs = chain.apply(logits)
        lc.llama_sampler_accept(chain.chain, token)
        assert_same(probabilities(sampler, logits), theirs)
        report = sampler.logprobs
        shares, rank = np.exp(report.top_logprobs), report.top_ids.index(token)
        sampler.rewind(1)
        assert sampler.sample(logits, draw=shares[:rank].sum() + shares[rank] / 2) == token


@pytest.fixture(scope="module")
def any_model():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=49_152))


@pytest.mark.parametrize(
    "settings",
    [
        DEFAULT,
        {"temperature": 1.4, "top_p": 0.7, "repetition_penalty": 1.5},
        {"top_k": 30, "no_repeat_ngram_size": 3},
        {"typical_p": 0.8, "top_k": 100, "top_p": 0.9},
        {"top_h": 0.5, "temperature": 1.3},
        {"epsilon_cutoff": 3e-3, "temperature": 0.9},
        {"eta_cutoff": 2e-3, "min_p": 0.001},
        {"top_k": 9, "bad_words_ids": "mat"},
        {"min_new_tokens": 20, "top_k": 9},
    ],
    ids=str,
)
def test_transformers(text, any_model, settings):
    """Its own code turns a GenerationConfig into processors, so the order is its own too."""
    whole = text[-1][0]
    ours, theirs = dict(settings), {"top_k": 0, **settings}
    if "bad_words_ids" in ours:
        del ours["bad_words_ids"]
        ours["banned_sequences"] = theirs["bad_words_ids"] = [whole[3:6], whole[2:3]]
    if "min_new_tokens" in ours:
        ours["min_tokens"] = ours.pop("min_new_tokens")
        ours["end_tokens"] = theirs["eos_token_id"] = whole[3:5]
    config = hf.GenerationConfig(do_sample=True, **theirs)
    any_model._prepare_special_tokens(config, device="cpu")
    processors = any_model._get_logits_processor(config, PROMPT_LENGTH, device="cpu")
    for history, logits in text:
        scores = processors(torch.tensor([history]), torch.tensor(logits[None]))[0]
        wanted = torch.where(scores > -np.inf, scores.softmax(0), np.nan).numpy()
        assert_preset_gives(wanted, "transformers", history, logits, ours)


def test_the_comparison_rejects_another_order(text):
    history, logits = text[0]
    settings = {"temperature": 1.5, "top_p": 0.8}
    chain = LlamaChain(*llama_stages(settings, len(logits)), lc.llama_sampler_init_dist(1))
    with pytest.raises(AssertionError):
        assert_preset_gives(chain.apply(logits)[1], "transformers", history, logits, settings)
