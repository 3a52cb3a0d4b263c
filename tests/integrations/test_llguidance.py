"""A real constraint library's bitmasks, on a real model."""

import json

import jsonschema
import llguidance
import llguidance.numpy
import pytest

import logitkit as lk

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "floors": {"type": "integer", "minimum": 3, "maximum": 40},
        "kind": {"enum": ["flat", "house"]},
    },
    "required": ["city", "floors", "kind"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("seed", range(3))
def test_the_text_follows_the_schema(engine, smol_folder, seed):
    tokenizer = llguidance.LLTokenizer((smol_folder / "tokenizer.json").read_text(), eos_token=2)
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    matcher = llguidance.LLMatcher(tokenizer, grammar)
    bitmask = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)
    sampler, fed = lk.Sampler(seed, temperature=1.5, top_p=0.95), engine.tokenize("A poem:")
    while not matcher.is_stopped():
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmask)
        fed = [sampler.sample(engine.feed([lk.Feed(0, fed)]), mask=bitmask)]
        assert matcher.consume_token(fed[0])
    jsonschema.validate(json.loads(b"".join(map(engine.token_bytes, sampler.tokens))), SCHEMA)
