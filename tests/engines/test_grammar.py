"""The grammar object: it agrees with llama.cpp, and never lets it abort."""

import re

import numpy as np
import pytest
from llama_cpp import LlamaGrammar, llama_grammar
from support.tiny_vocabulary import IDS

import logitkit as lk
from logitkit.engines.llama_cpp.gbnf import left_recursive_rule
from logitkit.engines.llama_cpp.native import printed_errors


def follows(engine, text, gbnf=None, json_schema=None):
    grammar = engine.grammar(gbnf, json_schema=json_schema)
    try:
        for token in [*engine.tokenize(text), min(engine.end_tokens)]:
            grammar.accept(token)
    except ValueError:
        return False
    return True


def test_the_mask_holds_the_tokens_that_fit(engine):
    grammar = engine.grammar('root ::= [a-c]+ "!"')
    pieces = [engine.token_bytes(token, special=True) for token in range(engine.vocab_size)]
    mask = grammar.allowed(None)
    assert mask.tolist() == [bool(re.fullmatch(rb"[a-c]+!?", piece)) for piece in pieces]
    some = np.random.default_rng(0).permutation(engine.vocab_size)[:5000]
    assert np.array_equal(grammar.allowed(some), mask[some])
    assert grammar.allowed(some[:0]).shape == (0,)
    for token in engine.tokenize("ab!"):
        grammar.accept(token)
    assert set(np.flatnonzero(grammar.allowed(None))) == engine.end_tokens


def test_a_token_that_does_not_fit_raises_and_changes_nothing(engine):
    grammar = engine.grammar('root ::= "a"')
    for token in (*engine.tokenize("b"), *engine.end_tokens, -1, engine.vocab_size):
        with pytest.raises(ValueError, match="token"):
            grammar.accept(token)
    for token in (-1, engine.vocab_size, 2**32):
        with pytest.raises(ValueError, match="token ids"):
            grammar.allowed(np.array([token]))
    assert np.flatnonzero(grammar.allowed(None)).tolist() == engine.tokenize("a")


def test_a_grammar_outlives_its_engine(tiny_gguf):
    engine = lk.load(tiny_gguf)
    grammar = engine.grammar('root ::= "a"')
    engine.close()
    assert grammar.allowed(np.array([IDS["a"], IDS["b"]])).tolist() == [True, False]


@pytest.mark.parametrize(("first", "least"), [(b"\xe0", 0xA0), (b"\xf0", 0x90)])
def test_no_overlong_character(engine, first, least):
    ids = {engine.token_bytes(token): token for token in range(engine.vocab_size)}
    grammar = engine.grammar("root ::= .")
    grammar.accept(ids[first])
    legal = np.flatnonzero(grammar.allowed(None)).tolist()
    assert min(map(engine.token_bytes, legal))[0] == least


def test_token_sets_with_a_common_start(engine):
    grammar = engine.grammar("root ::= <[50,60]> | <[50,61]> | <[50,62]> | <[50,63-64]>")
    assert np.flatnonzero(grammar.allowed(None)).tolist() == [50, 60, 61, 62, 63, 64]


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ("root ::= (", r"expecting '\)'"),
        ('root ::= "a', "unexpected end"),
        ("root ::= missing", "missing"),
        ('start ::= "a"', "'root'"),
        ("yes or no", "expecting ::="),
        (" \n", "empty"),
        ("# only a comment", "parse"),
        ('root ::= "a"\0 "b"', "NUL"),
        ('root ::= root "a" | "b"', "'root' is left-recursive"),
        ('root ::= sum\nsum ::= ws sum "+1" | "1"\nws ::= " "*', "'sum' is left-recursive"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "depth"),
        ("#" * 2**22 + "#", "characters"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_invalid_grammars_raise_with_the_cause(engine, capfd, gbnf, cause):
    with pytest.raises(ValueError, match=f"invalid grammar: .*{cause}"):
        engine.grammar(gbnf)
    assert capfd.readouterr().err == ""


def test_other_output_on_standard_error_is_passed_on(capfd):
    with printed_errors(), open(2, "w", closefd=False) as standard_error:
        standard_error.write("from another thread")
    assert capfd.readouterr().err == "from another thread"


@pytest.mark.parametrize(
    ("gbnf", "rule"),
    [
        (llama_grammar.JSON_GBNF, None),
        (llama_grammar.C_GBNF, None),
        (llama_grammar.CHESS_GBNF, None),
        ('a ::= b a | "x"\nb ::= "y"+ "z"?', None),
        ('a ::= "(" a ")" | [#|] a | "\\"|" a | "y"{1,2} a | <[3]> a | . a # | a', None),
        ('a ::= ("x" | "") a "y"', "a"),
        ('a ::= "x"{0,2} (b)\nb ::= "y" | c c a "z"\nc ::= d\nd ::= | "w"', "a"),
    ],
    ids=range(7),
)
def test_left_recursion(gbnf, rule):
    assert left_recursive_rule(gbnf) == rule


def test_forms_of_a_grammar(engine):
    for gbnf in (LlamaGrammar.from_string('root ::= "a"'), '\ufeffroot ::= b\r\n\r\nb ::= "a"\r\n'):
        assert follows(engine, "a", gbnf)
        assert not follows(engine, "b", gbnf)
    with pytest.raises(TypeError, match="GBNF"):
        engine.grammar({"type": "string"})
    with pytest.raises(ValueError, match="not both"):
        engine.grammar('root ::= "a"', json_schema={})


def test_an_engine_gives_a_schemas_grammar_too(engine):
    schema = {"type": "integer", "minimum": 3}
    assert [follows(engine, text, None, schema) for text in "23"] == [False, True]
