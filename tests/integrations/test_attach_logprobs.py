"""`logprobs` and `echo` of an attached Llama, against the stock one and against SciPy."""

import functools
import itertools
import random
import tracemalloc
import weakref

import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LlamaRAMCache
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from scipy.special import log_softmax
from support.tiny_gguf import write_mamba
from support.tiny_vocabulary import IDS

import logitkit as lk

FIELDS = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
FACT = "The capital of France is Paris, and that of Italy"
CHAT = [{"role": "user", "content": "Name a fruit."}]
LETTERS = "hi a cab hi a cab hi a"


@pytest.fixture(scope="module")
def smol(smol_gguf):
    return functools.partial(Llama, str(smol_gguf), n_ctx=128, n_threads=1, verbose=False)


@pytest.fixture(scope="module")
def stock(smol):
    return smol(logits_all=True)


@pytest.fixture(scope="module")
def ours(smol):
    return lk.attach(smol())


@pytest.fixture
def tiny(tiny_gguf):
    """It adds a BOS, an EOS and a leading space to a text."""
    return functools.partial(Llama, str(tiny_gguf), n_ctx=256, n_threads=1, verbose=False)


def complete(llm, prompt, *, cold=True, **arguments):
    """The text and the lists of logprobs, joined if they come in chunks."""
    if cold:
        llm.reset()
    result = llm(prompt, **{"temperature": 0, "max_tokens": 4, "logprobs": 3} | arguments)
    choices = [chunk["choices"][0] for chunk in (result if arguments.get("stream") else [result])]
    assert [choice["finish_reason"] for choice in choices[:-1]] == [None] * (len(choices) - 1)
    listed = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    joined = {field: [value for each in listed for value in each[field]] for field in FIELDS}
    return joined | {"text": "".join(choice["text"] for choice in choices)}


def assert_same(found, wanted, tolerance=1e-5):
    for field in ("text", "tokens", "text_offset"):
        assert found[field] == wanted[field]
    assert found["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=tolerance)
    for top, wanted_top in zip(found["top_logprobs"], wanted["top_logprobs"], strict=True):
        assert top == pytest.approx(wanted_top, abs=tolerance)


def by_scipy(keeping_all, tokens):
    """The logprob of each token but the first."""
    keeping_all.reset()
    keeping_all.eval(tokens)
    rows = log_softmax(keeping_all.scores[: len(tokens) - 1].astype(float), axis=1)
    return rows[np.arange(len(rows)), tokens[1:]].tolist()


def saying(tokens):
    """Arguments that make the tiny model say these tokens, and end."""
    script = itertools.chain(tokens, itertools.repeat(IDS["</s>"]))

    def force(_tokens, scores):
        return np.where(np.arange(len(scores)) == next(script), 0, -np.inf)

    return {"logits_processor": [force], "max_tokens": 99}


def byte_tokens(data):
    return [IDS[f"<0x{byte:02X}>"] for byte in data]


@pytest.mark.parametrize(
    "arguments",
    [
        {"stream": True},
        {"logprobs": 0, "max_tokens": 1},
        {"stop": "Rome", "repeat_penalty": 1.3},
        {"logit_bias": {314: -100}, "grammar": LlamaGrammar.from_string('root ::= " was " .*')},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_generated_tokens_are_listed_as_by_stock(stock, ours, arguments):
    wanted = complete(stock, FACT, **arguments)
    for top in wanted["top_logprobs"]:
        if "" in top:  # The stock name for every special token.
            top["<|im_end|>"] = top.pop("")
    assert_same(complete(ours, FACT, **arguments), wanted)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_matches_stock(stock, ours, stream):
    def entries(llm):
        llm.reset()
        result = llm.create_chat_completion(
            CHAT, temperature=0, max_tokens=2, logprobs=True, top_logprobs=2, stream=stream
        )
        listed = [chunk["choices"][0]["logprobs"] for chunk in (result if stream else [result])]
        own = [entry for each in listed if each for entry in each["content"]]
        return own + [rival for entry in own for rival in entry.pop("top_logprobs")]

    wanted = entries(stock)
    assert len(wanted) == 6
    found = entries(ours)
    for entry in found:
        assert entry["bytes"] == list(entry["token"].encode())
        entry["bytes"] = None  # As the stock library has it.
    assert found == [pytest.approx(entry, abs=1e-5) for entry in wanted]


def test_echo_without_a_bos_is_aligned(stock, ours):
    tokens = stock.tokenize(FACT.encode())
    wanted = pytest.approx([None, *by_scipy(stock, tokens)], abs=1e-5)
    found = complete(ours, FACT, echo=True, max_tokens=1)
    assert found["token_logprobs"][:-1] == wanted
    assert found["text"] == "".join(found["tokens"]) == FACT + " is"
    assert [next(iter(found["top_logprobs"][at])) for at in (5, -1)] == [" Paris", " is"]
    assert_same(complete(ours, tokens, echo=True, max_tokens=1, stream=True), found)
    theirs = complete(stock, FACT, echo=True, max_tokens=1)
    assert theirs["text_offset"] == found["text_offset"][:-1]
    assert theirs["token_logprobs"] != wanted


def test_echo_after_a_bos_has_the_stock_values(tiny):
    found = complete(lk.attach(tiny()), "hi a cab", echo=True)
    wanted = complete(tiny(logits_all=True), "hi a cab", echo=True)
    assert found["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=1e-5)
    assert found["tokens"][:7] == [" hi", " a", " ", "c", "a", "b", "</s>"]
    assert found["text_offset"][:8] == [0, 2, 4, 5, 6, 7, 8, 8]


@pytest.mark.parametrize("shift", [0, 430])
@pytest.mark.parametrize("bos", [False, True])
def test_each_token_is_scored_on_the_row_before_it(tiny, bos, shift):
    llm, (a, b) = lk.attach(tiny(n_batch=2)), (IDS["a"], IDS["b"])
    table = [[9, 0]] * bos + [[5, 0], [0, 5], [5, 0]]

    def evaluate(tokens):
        Llama.eval(llm, tokens)
        rows = lk.logits_view(llm, None)
        rows[:] = -np.inf
        rows[:, [a, b]] = np.add(table[llm.n_tokens - len(rows) : llm.n_tokens], shift)

    llm.eval, llm.tokenize = evaluate, lambda *_, **__: [b, a, b]
    llm._model.add_eos_token = lambda: False
    found = complete(llm, "bab" if bos else [b, a, b], echo=True, max_tokens=0)
    assert found["token_logprobs"] == pytest.approx([None, -0.0067, -0.0067], abs=2e-5)
    assert found["top_logprobs"][1] == pytest.approx({"a": -0.0067, "b": -5.0067}, abs=2e-5)


def test_control_tokens_and_split_characters_in_a_prompt(stock, ours):
    prompt = "<|im_start|>user\n🦩 é" + " " * 40 + "x<|im_end|>\n<|im_start|>"
    found = complete(ours, prompt, echo=True, max_tokens=0, logprobs=20)
    wanted = by_scipy(stock, stock.tokenize(prompt.encode(), special=True))
    assert found["token_logprobs"] == pytest.approx([None, *wanted], abs=1e-5)
    assert found["text"] == "".join(found["tokens"]) == prompt
    assert "" in found["tokens"]
    assert found["text_offset"] == [0, *itertools.accumulate(map(len, found["tokens"][:-1]))]
    for token, logprob, top in zip(
        found["tokens"][1:], found["token_logprobs"][1:], found["top_logprobs"][1:], strict=True
    ):
        assert top[token] == logprob
        assert len(top) == 20 + (logprob < sorted(top.values())[-20])


@pytest.mark.parametrize("n_batch", [1, 2, 7, 8, 9])
def test_batches_of_any_size(tiny, n_batch):
    tokens = list(range(260, 276))
    found = complete(lk.attach(tiny(n_batch=n_batch)), tokens, echo=True, max_tokens=0)
    wanted = by_scipy(tiny(n_batch=n_batch, logits_all=True), tokens)
    assert found["token_logprobs"] == pytest.approx([None, *wanted], abs=1e-5)


@pytest.mark.parametrize("kind", ["attention", "recurrent", "saved states", "logits_all"])
def test_a_prompt_that_is_cached(tiny, tmp_path, kind):
    if kind == "recurrent":
        llm = Llama(str(write_mamba(tmp_path / "mamba.gguf")), n_threads=1, verbose=False)
    else:
        llm = tiny(logits_all=kind == "logits_all")
    tokens = list(range(260, 270))
    wanted = {echo: complete(lk.attach(llm), tokens, echo=echo) for echo in (False, True)}
    llm.set_cache(LlamaRAMCache() if kind == "saved states" else None)
    for earlier, echo in itertools.product([tokens, tokens[:4], [*tokens, 9], [9]], wanted):
        complete(llm, earlier, echo=True, max_tokens=0)
        assert_same(complete(llm, tokens, echo=echo, cold=False), wanted[echo], 0.01)


def test_logits_all_still_fills_scores(tiny):
    llm, other = lk.attach(tiny(logits_all=True)), tiny(logits_all=True)
    for each in (llm, other):
        complete(each, LETTERS, echo=True)
    assert np.array_equal(llm.eval_logits, other.eval_logits)


@pytest.mark.parametrize("echo", [False, True])
def test_a_draft_changes_nothing(tiny, echo):
    script = tiny().tokenize(b"cab hi a cab hi b cab hi a")[1:-1]
    drafting = lk.attach(tiny(draft_model=LlamaPromptLookupDecoding(num_pred_tokens=4), n_batch=8))
    passes, decode = [], drafting._ctx.decode
    drafting._ctx.decode = lambda batch: passes.append(decode(batch))
    found = complete(drafting, LETTERS, echo=echo, **saying(script))
    assert_same(found, complete(lk.attach(tiny()), LETTERS, echo=echo, **saying(script)), 0.01)
    assert len(passes) < len(script)


def test_a_split_character_is_nothing_and_then_whole(tiny):
    chunks = lk.attach(tiny())("a", logprobs=0, stream=True, **saying(byte_tokens("€x".encode())))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["text"] for choice in choices] == ["", "", "€", "x", ""]
    assert [choice["logprobs"]["text_offset"] for choice in choices[:-1]] == [[1], [1], [1], [2]]


def test_a_stream_adds_up_to_the_whole(tiny):
    llm, keeping_all, draws = lk.attach(tiny()), tiny(logits_all=True), random.Random(0)
    words = [byte_tokens(word) for word in ("€".encode(), "🦩".encode(), b"\xff", b"<")]
    words += [[IDS[name]] for name in ("a", "▁hi", "▁a", "<s>", "x" * 200)]
    for _ in range(150):
        script = [IDS["b"], *itertools.chain(*draws.choices(words, k=draws.randrange(9)))]
        arguments = {"stop": draws.choice([[], "i", "€a", "<€", "i a", "🦩"])}
        arguments["echo"] = draws.random() < 0.5
        prompt = [1, *byte_tokens("é".encode())]
        whole = complete(llm, prompt, **arguments, **saying(script))
        streamed = complete(llm, prompt, stream=True, **arguments, **saying(script))
        assert "".join(whole["tokens"]).startswith(whole["text"])
        assert streamed == whole
        drawn = whole["token_logprobs"][3 * arguments["echo"] :]
        wanted = by_scipy(keeping_all, prompt + script[: len(drawn)])[2:]
        assert drawn == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_an_empty_prompt(tiny, ours, stream):
    found = complete(lk.attach(tiny()), "", stream=stream, **saying([IDS["▁hi"], IDS["a"]]))
    assert found["tokens"] == ["hi", "a"]
    assert found["text"] == "".join(found["tokens"])
    with pytest.raises(ValueError, match="prompt is empty"):
        complete(ours, "", echo=True, stream=stream)


def test_max_tokens_of_0_scores_a_prompt_and_is_otherwise_no_limit(tiny):
    llm, script = lk.attach(tiny()), saying([IDS["a"]] * 40) | {"max_tokens": 0}
    scored = llm([IDS["b"]], echo=True, logprobs=1, **script)
    assert (scored["choices"][0]["text"], scored["usage"]["completion_tokens"]) == ("b", 0)
    assert scored["choices"][0]["logprobs"]["token_logprobs"] == [None]
    assert complete(llm, "b", **script)["text"] == "a" * 40


@pytest.mark.parametrize("stream", [False, True])
def test_echo_alone(tiny, stream):
    arguments = {"echo": True, "logprobs": None, "stream": stream} | saying([IDS["a"]])
    found = complete(lk.attach(tiny()), [IDS["b"]], **arguments)
    assert (found["text"], found["tokens"]) == ("ba", [])


def test_every_token_has_a_name_of_its_own(tiny):
    (top,) = complete(lk.attach(tiny()), "a", logprobs=10**6, max_tokens=1)["top_logprobs"]
    assert len(top) == len(IDS)
    assert np.exp(list(top.values())).sum() == pytest.approx(1, abs=1e-5)
    assert {"</s>", "a", "bytes:\\x61", "bytes:\\xe2"} <= top.keys()


@pytest.mark.parametrize(
    ("prompt", "arguments", "cause"),
    [
        ("a", {"logprobs": -1}, "logprobs"),
        ("a", {"logprobs": 1.5}, "logprobs"),
        ([5, len(IDS)], {}, f"id {len(IDS)}"),
        ([5, -1], {}, "id -1"),
        ([5] * 256, {}, "context window"),
        ("a", {"grammar": LlamaGrammar.from_string("root ::= (")}, "invalid grammar"),
    ],
)
def test_a_failure_leaves_the_llama_as_it_was(tiny, prompt, arguments, cause):
    llm = lk.attach(tiny())
    names, before = set(vars(llm)), complete(llm, "a", echo=True)
    with pytest.raises(ValueError, match=cause):
        complete(llm, prompt, echo=True, **arguments)
    assert complete(llm, "a", echo=True) == before
    assert set(vars(llm)) == names


def test_a_stream_keeps_its_logprobs_after_detach_and_del_frees_the_model(tiny):
    llm = lk.attach(tiny())
    arguments = {"echo": True, "logprobs": 1, "stream": True, "temperature": 0}
    wanted = [chunk["choices"] for chunk in llm("a", **arguments)]
    unstarted = llm("a", **arguments)
    lk.detach(llm)
    assert [chunk["choices"] for chunk in unstarted] == wanted
    lk.attach(llm)("a", logprobs=1, echo=True)
    alive = weakref.ref(llm)
    del llm
    assert alive() is None


def test_logits_are_neither_kept_nor_copied(smol):
    llm = lk.attach(smol(n_batch=16))
    lk.top_logprobs(np.zeros((16, llm.n_vocab()), np.float32), 3)  # The kernels keep their scratch.
    tracemalloc.start()
    try:
        complete(llm, list(range(1000, 1048)), echo=True, max_tokens=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * llm.n_vocab()  # One row.
    assert len(lk.logits_view(llm, None)) <= 16
