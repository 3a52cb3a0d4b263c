"""Draws under a JSON schema, and a whole extraction against stock llama-cpp-python."""

import json
import time

import numpy as np
import pytest
from llama_cpp import Llama
from rows import CAUSAL_MODEL

import logitkit as lk

WIDTH = 151_936
DEFAULT_CHAIN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
STAGES = {
    "default": DEFAULT_CHAIN,
    "greedy": {"temperature": 0},
    "temperature": {},
    "top_p": {"top_p": 0.95},
    "typical": {"typical_p": 0.9},
    "top_n_sigma": {"top_n_sigma": 1.0},
    "penalties": DEFAULT_CHAIN | {"repetition_penalty": 1.1, "dry_multiplier": 0.8},
    "mirostat": {"mirostat": 2},
    "adaptive_p": {"adaptive_target": 0.5},
}
RECORDS = {
    "person": (
        "Maria Lopez, 34, is a married engineer at Acme in Madrid, Spain. She has 2 children and "
        "speaks Spanish.",
        {
            **{"first_name": "Maria", "last_name": "Lopez", "age": 34, "is_married": True},
            **{"job_title": "engineer", "company_name": "Acme", "city": "Madrid"},
            **{"country": "Spain", "number_of_children": 2, "native_language": "Spanish"},
        },
    ),
    "order": (
        "Order 5521: Tom bought 3 red cotton shirts, size L, for 45 euros, paid by card, to Oslo.",
        {
            **{"id": 5521, "buyer": "Tom", "count": 3, "color": "red", "item": "shirt"},
            **{"size": "L", "price": 45, "currency": "euro", "paid": True, "city": "Oslo"},
        },
    ),
}


def schema_of(record):
    types = {str: "string", int: "integer", bool: "boolean"}
    fields = {name: {"type": types[type(value)]} for name, value in record.items()}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


@pytest.fixture(scope="module")
def engine():
    return lk.load(CAUSAL_MODEL, n_ctx=512)


class Widened:
    """The model's tokenizer, filled up to a large vocabulary with pairs of its tokens."""

    vocab_size = WIDTH

    def __init__(self, engine):
        self.end_tokens, self.tokenize = engine.end_tokens, engine.tokenize
        self._pieces = list(map(engine.token_bytes, range(engine.vocab_size)))
        pairs = np.random.default_rng(0).integers(17, 3000, (2 * WIDTH, 2))
        known = set(self._pieces)
        joined = dict.fromkeys(self._pieces[a] + self._pieces[b] for a, b in pairs.tolist())
        self._pieces += [piece for piece in joined if piece not in known]

    def token_bytes(self, token, *, special=False):
        return self._pieces[token]


@pytest.fixture(scope="module")
def widened(engine):
    return Widened(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_a_draw_with_its_mask(record, benchmark, widened, stage):
    """The mean over a record's tokens, forced ones too. Each text starts from a new constraint.

    The goal is 100 us, in all for the default chain and above an unconstrained draw for the rest.
    """
    values = RECORDS["person"][1]
    tokens = widened.tokenize(json.dumps(values))
    noise = np.random.default_rng(0).normal(0, 2, WIDTH).astype(np.float32)

    def mean_draw(constraint):
        sampler, seconds = lk.Sampler(1, **STAGES[stage]), 0.0
        for token in tokens:
            row = noise.copy()
            row[token] = 16
            started = time.perf_counter()
            sampler.sample(row, mask=constraint and constraint.bitmask())
            if constraint:
                constraint.accept(token)
            seconds += time.perf_counter() - started
        return seconds / len(tokens)

    runs = range(1 if benchmark.disabled else 9)
    ours = np.median(
        [mean_draw(lk.Constraint(widened, json_schema=schema_of(values))) for _ in runs]
    )
    free = np.median([mean_draw(None) for _ in runs])
    benchmark.pedantic(mean_draw, [None])
    budget = 100e-6 + free * (stage != "default")
    record({"logitkit": ours, "budget": budget, "unconstrained": free}, {"budget": 1})


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", RECORDS)
def test_extracting_ten_fields(race, engine, name, threads):
    """Both read the whole prompt, with the same weights and threads, and draw greedily."""
    text, values = RECORDS[name]
    chat, schema = [{"role": "user", "content": f"Extract as JSON: {text}"}], schema_of(values)
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    stock = Llama(str(engine.path), n_ctx=512, verbose=False, **settings)
    ours = lk.load(stock)

    def with_stock():
        stock.reset()
        form = {"type": "json_object", "schema": schema}
        reply = stock.create_chat_completion(chat, response_format=form, temperature=0)
        assert json.loads(reply["choices"][0]["message"]["content"]).keys() == values.keys()

    def with_logitkit():
        result = lk.generate(ours, chat, json_schema=schema, temperature=0)
        assert result.parsed.keys() == values.keys()

    race({"logitkit": with_logitkit, "stock": with_stock}, goals={"stock": 2})
