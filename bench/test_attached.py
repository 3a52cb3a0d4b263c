"""Whole completions of an attached Llama against the stock one.

The model's pass is the same for both, and its noise would hide most differences. So `completion`
replays recorded logits in its place and times all the rest; `with_model` times everything.
"""

import functools
import itertools
import json

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList
from llama_cpp.llama_grammar import JSON_GBNF
from rows import CAUSAL_MODEL

import logitkit as lk
from logitkit.engines.llama_cpp.source import SourceOptions, find_gguf

STORY = "Once upon a time, in a village by the sea, there"
RECORD = (
    "Ada is 36, lives in London and likes chess, tea and long walks. Her friends are Bo, Cy and "
    "Di. All of this, with a short biography, as JSON:\n"
)
TEXTS = {"type": "array", "items": {"type": "string"}, "minItems": 3}
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
FIELDS |= {"likes": TEXTS, "friends": TEXTS, "biography": {"type": "string", "minLength": 100}}
GRAMMARS = {
    "json": LlamaGrammar.from_string(JSON_GBNF),
    "schema": LlamaGrammar.from_json_schema(
        json.dumps({"properties": FIELDS, "required": list(FIELDS)})
    ),
}
UNCUT = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
SETTINGS = {
    "default": {},
    "greedy": {"temperature": 0},
    "uncut": UNCUT,
    "top_p": UNCUT | {"top_p": 0.95},
    "min_p": UNCUT | {"min_p": 0.05},
    "typical": {"typical_p": 0.9},
    "typical_alone": UNCUT | {"typical_p": 0.9},
    "penalties": {"repeat_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    "mirostat_1": {"mirostat_mode": 1},
    "mirostat_2": {"mirostat_mode": 2},
    "logit_bias": {"logit_bias": dict.fromkeys(range(1000, 1100), -1.0)},
    "processor": {"logits_processor": LogitsProcessorList([lambda _tokens, scores: scores])},
}
CONTENDERS = {"logitkit": lk.attach, "stock": lk.detach}


@pytest.fixture(scope="module")
def llamas():
    path = str(find_gguf(CAUSAL_MODEL, SourceOptions(None, None, None, None)))
    return {
        name: prepare(Llama(path, n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False))
        for name, prepare in CONTENDERS.items()
    }


@pytest.fixture
def completion(benchmark):
    def complete(llm, prompt, count, **arguments):
        count = 2 if benchmark.disabled else count
        llm.reset()
        result = llm(prompt, max_tokens=count, seed=1, **arguments)
        assert result["usage"]["completion_tokens"] == count, "the contenders' work differs"

    return complete


def replayed(llm, call):
    """The call, with a copy of the row that it left the first time in place of each pass."""
    context, rows = llm._ctx, []

    def run(decode):
        context.decode = decode
        try:
            call()
        finally:
            del context.decode

    def record(batch):
        type(context).decode(context, batch)
        rows.append(np.ctypeslib.as_array(context.get_logits(), [llm.n_vocab()]).copy())

    run(record)
    buffer = np.ctypeslib.as_array(llama_cpp.llama_get_logits(llm.ctx), [llm.n_vocab()])

    def replay():
        recorded = iter(rows)
        run(lambda _batch: np.copyto(buffer, next(recorded)))

    return replay


def replays(llamas, complete, *arguments, **keywords):
    return {
        name: replayed(llm, functools.partial(complete, llm, *arguments, **keywords))
        for name, llm in llamas.items()
    }


@pytest.mark.parametrize("setting", SETTINGS)
def test_completion_of_24_tokens(race, llamas, completion, setting):
    race(replays(llamas, completion, STORY, 24, **SETTINGS[setting]), goals={"stock": 1})


@pytest.mark.parametrize("setting", ["default", "greedy"])
def test_completion_of_1_token(race, llamas, completion, setting):
    race(replays(llamas, completion, STORY, 1, **SETTINGS[setting]), goals={"stock": 1})


@pytest.mark.parametrize(
    ("grammar", "setting"),
    # Without the schema, mirostat's text ends too early to compare.
    [
        *itertools.product(GRAMMARS, ["default", "greedy", "uncut", "top_p"]),
        ("schema", "mirostat_2"),
    ],
)
def test_completion_of_40_json_tokens(race, llamas, completion, grammar, setting):
    arguments = SETTINGS[setting] | {"grammar": GRAMMARS[grammar]}
    race(replays(llamas, completion, RECORD, 40, **arguments), goals={"stock": 5})


@pytest.mark.parametrize("arguments", [{}, {"grammar": GRAMMARS["json"]}], ids=["default", "json"])
def test_with_model_16_tokens(race, llamas, completion, arguments):
    race(
        {
            name: functools.partial(completion, llm, "As JSON, Ada, 36:", 16, **arguments)
            for name, llm in llamas.items()
        }
    )
