"""An attached Llama against the stock one, on the real model."""

import ctypes
import functools
import json
import pickle
import weakref

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList
from llama_cpp.llama_speculative import LlamaDraftModel
from scipy.stats import chi2_contingency

import logitkit as lk
from logitkit.integrations.llama_cpp import sampler as attached_sampler

STORY = "Once upon a time"
LOOP = "a b c a b c a b c a b"
CHAT = [{"role": "user", "content": "Describe a cat in JSON."}]
YES_OR_NO = LlamaGrammar.from_string('root ::= "yes, yes" | "no, no"')


@pytest.fixture(scope="module")
def shared_llm(smol_gguf):
    return Llama(str(smol_gguf), n_ctx=256, n_threads=1, verbose=False)


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    lk.detach(shared_llm)._sampler = None
    shared_llm.last_n_tokens_size = 64


@pytest.fixture
def tiny(tiny_gguf):
    return functools.partial(Llama, str(tiny_gguf), n_ctx=256, n_threads=1, verbose=False)


def text(llm, prompt=STORY, max_tokens=10, **arguments):
    llm.reset()  # Logits depend on how the cache was filled.
    return llm(prompt, max_tokens=max_tokens, **arguments)["choices"][0]["text"]


def take(tokens, count):
    return [next(tokens) for _ in range(count)]


def force_logits(llm, logits):
    """Every evaluation leaves these first logits, and -inf for the rest."""

    def evaluate(tokens):
        Llama.eval(llm, tokens)
        rows = lk.logits_view(llm, None)
        rows[:] = -np.inf
        rows[:, : len(logits)] = logits

    llm.eval = evaluate
    return llm


def halve_odd_ids(_tokens, scores):
    return np.where(np.arange(len(scores)) % 2, scores / 2, scores)


@pytest.mark.parametrize(
    "arguments",
    [
        {"typical_p": 0.1, "mirostat_mode": 2},
        {"repeat_penalty": 1.8},
        {"frequency_penalty": 4, "presence_penalty": -2},
        {"logit_bias": {"265": -5.0, 278: -100}},
        {"logits_processor": LogitsProcessorList([halve_odd_ids]), "presence_penalty": 9},
        {"grammar": YES_OR_NO},
        {"grammar": LlamaGrammar.from_string("")},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_greedy_text_matches_stock(llm, arguments):
    stock = text(llm, LOOP, temperature=0, **arguments)
    assert text(lk.attach(llm), LOOP, temperature=0, **arguments) == stock


def test_greedy_chat_with_a_schema_has_the_stock_keys(llm):
    schema = {"properties": {"legs": {"type": "integer"}}, "required": ["legs"]}

    def answer():
        llm.reset()
        form = {"type": "json_object", "schema": schema}
        chunks = llm.create_chat_completion(CHAT, temperature=0, response_format=form, stream=True)
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    stock = answer()
    lk.attach(llm)
    assert json.loads(answer()).keys() == json.loads(stock).keys() == {"legs"}


ROW = [2.0, 1.7, 1.5, 1.0, 0.4, 0.0, -0.5, -1.0, -2.0, -3.0]


def frequencies(llm, **arguments):
    """Of the first 200 tokens under each of 10 seeds."""
    tokens = []
    for seed in range(10):
        llm.set_seed(seed)
        tokens += take(llm.generate([1, 1, 1], **arguments), 200)
    return np.bincount(tokens, minlength=len(ROW))


def agreement(a, b):
    seen = a + b > 0
    return chi2_contingency([a[seen], b[seen]]).pvalue


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"temp": 3.0, "top_p": 0.8},
        {"temp": 2.0, "top_k": 4, "typical_p": 0.6, "top_p": 0.9},
        {"temp": 2.0, "top_k": -7, "top_p": 1.5, "min_p": -1.0, "typical_p": 2.0},
        {"top_p": -1.0},
        {"temp": -1.0, "top_k": 1},
        {"temp": 0.1, "top_k": 1, "mirostat_mode": 2, "mirostat_tau": 2.0},
        {"temp": 0.1, "top_k": 1, "mirostat_mode": 1, "mirostat_tau": 2.0},
        {"top_k": 3, "min_p": 1.05},
        {"repeat_penalty": 2.0, "frequency_penalty": 0.05, "top_k": 5},
    ],
    ids=str,
)
def test_frequencies_match_stock(tiny, arguments):
    # Mirostat 1 fits the best 100 logits, which must be finite.
    llm = force_logits(tiny(), [*ROW, *np.linspace(-6, -9, 100)])
    stock, ours = (
        frequencies(each(llm), **arguments)[: len(ROW)] for each in (lk.detach, lk.attach)
    )
    assert agreement(stock, ours) > 1e-3


def test_frequencies_tell_a_wrong_order(tiny):
    llm = force_logits(tiny(), ROW)
    stock = frequencies(llm, temp=3.0, top_p=0.8)
    lk.attach(llm, order=["penalties", "temperature", "top_k", "top_p", "min_p"])
    assert agreement(stock, frequencies(llm, temp=3.0, top_p=0.8)) < 1e-6


@pytest.mark.parametrize("penalty", ["repeat_penalty", "frequency_penalty", "presence_penalty"])
def test_a_penalty_sees_the_window_and_not_the_prompt(tiny, penalty):
    llm = lk.attach(force_logits(tiny(), [2, 1.9, 1.8]))
    for window, tokens in {64: [0, 1, 2], 1: [0, 1, 0], 0: [0, 0, 0], -1: [0, 1, 2]}.items():
        llm.last_n_tokens_size = window
        assert take(llm.generate([0], temp=0, **{penalty: 5}), 3) == tokens
    lk.attach(llm, penalize_prompt=True, penalty_window=-1)
    assert next(llm.generate([0], temp=0, **{penalty: 5})) == 1


def test_arguments_that_stock_ignores(llm):
    arguments = {"temp": 0, "presence_penalty": 50}
    prompt = llm.tokenize(b"1\n2\n3\n4\n5")
    lk.attach(llm)
    assert take(llm.generate(prompt, **arguments), 3).count(llm.token_nl()) == 1
    assert take(llm.generate(prompt, **arguments, penalize_nl=False), 3).count(llm.token_nl()) == 2
    with pytest.raises(ValueError, match="tfs_z"):
        text(llm, tfs_z=0.5)


def test_a_seed_gives_the_tokens_of_generate(llm):
    cuts = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    expected = lk.generate(lk.load(llm), STORY, max_tokens=10, seed=7, preset="llama.cpp", **cuts)
    lk.attach(llm)
    assert text(llm, seed=7) == expected.text != text(llm, seed=8)
    llm.reset()
    chunks = llm(STORY, max_tokens=10, seed=7, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text


def test_seeds(tiny):
    llm = lk.attach(force_logits(tiny(), ROW))

    def tokens(seed, prompt=(1,)):
        llm.set_seed(seed)
        return take(llm.generate(prompt), 40)

    assert tokens(0) == tokens(0) != tokens(0, prompt=[3])
    assert tokens(-2) == tokens(2**32 - 2)
    for fresh in (-1, llama_cpp.LLAMA_DEFAULT_SEED):
        assert tokens(fresh) != tokens(fresh)


def test_bias_and_processors_both_apply(llm):
    a, b = llm.tokenize(b"a")[0], llm.tokenize(b"b")[0]

    def ban_a(_tokens, scores):
        scores[a] = -np.inf
        return scores

    processors = LogitsProcessorList([ban_a])
    arguments = {"logit_bias": {a: 200, b: 100}, "logits_processor": processors}
    assert text(lk.attach(llm), max_tokens=3, **arguments) == "bbb"
    answer = llm.create_chat_completion(CHAT, max_tokens=3, **arguments)
    assert answer["choices"][0]["message"]["content"] == "bbb"
    unstarted = llm(STORY, max_tokens=1, stream=True, **arguments)
    lk.detach(llm)
    assert next(unstarted)["choices"][0]["text"] == "b"
    assert processors == [ban_a]


def test_logits_are_read_in_place_and_never_written(llm, monkeypatch):
    addresses, draw = [], attached_sampler.sample_token

    def spy(sampler, row, grammar):
        addresses.append(row.ctypes.data)
        return draw(sampler, row, grammar)

    monkeypatch.setattr(attached_sampler, "sample_token", spy)
    text(lk.attach(llm), max_tokens=1, logit_bias={5: 1}, grammar=YES_OR_NO)
    assert addresses == [ctypes.addressof(llama_cpp.llama_get_logits(llm.ctx).contents)]
    before = lk.logits_view(llm).copy()
    llm.sample(logits_processor=[lambda _tokens, scores: scores.fill(0)])
    assert np.array_equal(lk.logits_view(llm), before)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"logits_processor": [lambda _tokens, _scores: 1 / 0]}, ZeroDivisionError, "zero"),
        ({"logits_processor": [lambda _tokens, _scores: 0.0]}, ValueError, "logits_processor"),
        ({"logits_processor": [lambda _, scores: scores * np.nan]}, lk.LogitsError, "NaN"),
        ({"grammar": LlamaGrammar.from_string("root ::= (")}, ValueError, "invalid grammar"),
        ({"logit_bias": {10**6: 1}}, ValueError, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, ValueError, "logit_bias"),
        ({"top_p": float("nan")}, ValueError, "top_p"),
        ({"mirostat_mode": 3}, ValueError, "mirostat_mode"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"stop": ""}, ValueError, "stop string"),
        ({"stop": ["a</s>"]}, ValueError, "cannot match"),
    ],
)
def test_a_failure_raises_and_the_next_call_works(tiny, arguments, error, cause):
    llm = lk.attach(tiny())
    before = text(llm, seed=1)
    with pytest.raises(error, match=cause):
        text(llm, **arguments)
    assert text(llm, seed=1) == before


class Guessing(LlamaDraftModel):
    def __call__(self, input_ids, /, **_):
        return np.array([0, 1, 0, 2], np.intc)


def test_rejected_draft_tokens_leave_no_trace(tiny):
    def run(llm):
        seen = []

        def watch(tokens, scores):
            seen.append(tokens.tolist())
            return scores

        lk.attach(force_logits(llm, ROW), dry_multiplier=0.3).set_seed(3)
        return take(llm.generate([1], frequency_penalty=0.1, logits_processor=[watch]), 60), seen

    drafting = tiny(draft_model=Guessing(), logits_all=True)
    tokens, seen = run(drafting)
    assert (tokens, seen) == run(tiny())
    assert seen[-1] == [1, *tokens[:-1]]


def test_a_draft_with_a_grammar_and_an_end_token_in_the_block(smol_gguf, llm):
    answer = [*llm.tokenize(b"yes, yes"), llm.token_eos()]

    class Overshooting(LlamaDraftModel):
        def __call__(self, input_ids, /, **_):
            return np.array([*answer[1:], *answer], np.intc)

    drafting = Llama(str(smol_gguf), n_ctx=64, draft_model=Overshooting(), verbose=False)
    bias = dict.fromkeys(answer, 50)
    result = lk.attach(drafting)(STORY, grammar=YES_OR_NO, logit_bias=bias, temperature=0)
    assert result["choices"][0]["text"] == "yes, yes"
    assert result["choices"][0]["finish_reason"] == "stop"
    assert drafting.n_tokens > result["usage"]["total_tokens"] + 1


def test_settings_that_stock_lacks(llm):
    plain = text(lk.attach(llm), LOOP, temperature=0)
    assert plain.startswith(" c a b")
    for settings in (
        {"dry_multiplier": 5},
        {"no_repeat_ngram_size": 2},
        {"banned_sequences": ["a b"]},
    ):
        assert " c a b" not in text(lk.attach(llm, **settings), LOOP, temperature=0)
    assert (
        text(lk.attach(llm, dry_multiplier=5, dry_breakers=["b"]), LOOP, 1, temperature=0) == " c"
    )
    assert text(lk.attach(llm), LOOP, temperature=0) == plain


def test_min_tokens_and_xtc(tiny):
    llm = force_logits(tiny(), [0, 1, 5])
    assert take(lk.attach(llm, min_tokens=1).generate([1], temp=0), 2) == [1, llm.token_eos()]
    llm = lk.attach(force_logits(llm, [2, 1.9]), xtc_probability=1)
    assert set(take(llm.generate([1]), 20)) == {1}


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"temperature": 1}, TypeError, "temperature to each call"),
        ({"repetition_penalty": 2}, TypeError, "repeat_penalty"),
        ({"logprobs": 2}, TypeError, "logprobs"),
        ({"preset": "vllm"}, TypeError, "preset"),
        ({"dry_multipler": 1}, TypeError, "dry_multipler"),
        ({"xtc_probability": 2}, ValueError, "xtc_probability"),
        ({"banned_sequences": [""]}, ValueError, "banned_sequences"),
    ],
)
def test_bad_settings_change_nothing(llm, settings, error, cause):
    with pytest.raises(error, match=cause):
        lk.attach(llm, **settings)
    assert type(llm) is Llama


def test_twice_attached_and_twice_detached(tiny):
    llm = tiny()
    names, stock = set(vars(llm)), text(llm, seed=1)
    assert lk.attach(lk.attach(llm, min_tokens=1)) is llm
    assert text(llm, seed=1) != stock
    assert lk.detach(lk.detach(llm)) is llm
    assert (type(llm), set(vars(llm)), llm._sampler) == (Llama, names, None)
    assert text(llm, seed=1) == stock
    for function in (lk.attach, lk.detach):
        with pytest.raises(TypeError, match=r"llama_cpp\.Llama"):
            function("model.gguf")


@pytest.mark.parametrize(("before", "after"), [(lk.attach, lk.detach), (lk.detach, lk.attach)])
def test_a_stream_ends_as_it_began(llm, before, after):
    chunks = before(llm)(STORY, grammar=YES_OR_NO, stream=True)
    first = next(chunks)
    after(llm)
    whole = "".join(chunk["choices"][0]["text"] for chunk in [first, *chunks])
    assert whole in ("yes, yes", "no, no")


def test_sample_takes_its_own_arguments(tiny):
    llm = force_logits(tiny(), [0, 0.1, 0])
    next(llm.generate([1, 1], logits_processor=[lambda _tokens, scores: -np.abs(scores)], temp=0))
    assert lk.attach(llm).sample(temp=0) == 1
    next(llm.generate([3, 3]))
    with pytest.raises(ValueError, match="position 0 of 2"):
        llm.sample(idx=0)
    llm.load_state(llm.save_state())
    with pytest.raises(ValueError, match="eval"):
        llm.sample()


def test_a_closed_llama(tiny):
    llm = lk.attach(tiny(), min_tokens=9)
    chunks, tokens = llm("hi", stream=True), llm.generate([1])
    next(chunks), next(tokens)
    llm.close()
    for use in (chunks.__next__, tokens.__next__, llm.sample, lambda: llm("hi")):
        with pytest.raises(ValueError, match="closed"):
            use()
    with pytest.raises(ValueError, match="closed"):
        lk.attach(lk.detach(llm))


def test_del_frees_the_model_at_once(tiny):
    llm = lk.attach(tiny(), dry_multiplier=1)
    text(llm, grammar=YES_OR_NO)
    alive = weakref.ref(llm)
    del llm
    assert alive() is None


def test_a_subclass_and_a_pickle(tiny, tiny_gguf):
    class Shouting(Llama):
        def generate(self, tokens, **arguments):
            yield from (7 for _ in super().generate(tokens, **arguments))

    llm = lk.attach(Shouting(str(tiny_gguf), verbose=False))
    assert next(llm.generate([1])) == 7
    assert type(lk.detach(llm)) is Shouting
    llm = lk.attach(tiny(), no_repeat_ngram_size=1)
    assert text(pickle.loads(pickle.dumps(llm)), seed=1) == text(llm, seed=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch, llm: patch.delattr(Llama, "_init_sampler"), "Llama._init_sampler"),
        (lambda patch, llm: patch.setattr(Llama, "_init_sampler", lambda self, a: 0), "'a'"),
        (lambda patch, llm: patch.setattr(Llama, "_create_completion", lambda self: 0), "echo"),
        (lambda patch, llm: patch.delattr(llm, "_seed"), "Llama._seed"),
    ],
)
def test_a_hook_has_gone(llm, monkeypatch, change, cause):
    change(monkeypatch, llm)
    with pytest.raises(RuntimeError, match=f"{llama_cpp.__version__}: .*{cause}.*>=0.3.36"):
        lk.attach(llm)
