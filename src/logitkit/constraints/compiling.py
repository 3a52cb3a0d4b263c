"""From the options of a constraint to llguidance's matcher."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from logitkit.checks import bounded_list
from logitkit.constraints.constraint import ConstraintOptions
from logitkit.constraints.depth import check_lark_depth
from logitkit.constraints.forcing import may_force_forever
from logitkit.constraints.refusal import blame
from logitkit.constraints.schema import prepare_schema
from logitkit.engine import MAX_GRAMMAR_CHARACTERS

# The defaults refuse long lists of choices, and fail midway on 500 optional properties.
_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    initial_lexer_fuel=20_000_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)


def compile_matcher(tokenizer: LLTokenizer, form: Mapping[str, Any]) -> LLMatcher:
    name, grammar = _grammar_of(form)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        if name == "json_schema":
            checked_schema(form[name], name)
        raise ValueError(f"invalid {name}: {_summary(matcher.get_error())}")
    if not matcher.is_accepting():
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(f"invalid {name}: no text can begin: {_summary(matcher.get_error())}")
    return matcher


def check_form(form: Mapping[str, Any]) -> None:
    """Raise for whatever is wrong with any vocabulary."""
    name, grammar = _grammar_of(form)
    if name == "json_schema":
        checked_schema(form[name], name)
    elif "<" not in grammar and (cause := _failure(grammar)):  # It may name a special token.
        raise ValueError(f"invalid {name}: {cause}")


def checked_schema(given: object, name: str) -> dict[str, Any]:
    """The schema as llguidance should see it. A refusal names the keyword and its path."""
    schema = prepare_schema(given, name)
    if cause := _schema_failure(schema):
        raise ValueError(f"invalid {name}: {blame(schema, cause, _schema_failure)}")
    return schema


def _grammar_of(form: Mapping[str, Any]) -> tuple[str, str]:
    names = tuple(ConstraintOptions.__annotations__)
    for name in form.keys() - names:
        raise TypeError(f"unknown constraint {name!r}: give one of {', '.join(names)}")
    if len(given := [name for name in names if form.get(name) is not None]) != 1:
        raise ValueError(f"give exactly one of {', '.join(names)}")
    value = form[name := given[0]]
    if name == "json_schema":
        return name, _json_grammar(prepare_schema(value, name))
    text = _choices_grammar(value) if name == "choices" else value
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, got {type(text).__name__}")
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"invalid {name}: it has over {MAX_GRAMMAR_CHARACTERS} characters")
    if name == "lark":
        try:
            check_lark_depth(text)
        except ValueError as error:
            raise ValueError(f"invalid lark: {error}") from None
    if name == "regex":
        text = f"start: /{regex_to_lark(text, use_ascii='d')}/"
    if may_force_forever(form):
        text += '\n%llguidance {"no_forcing": true}'
    return name, LLMatcher.grammar_from_lark(text.removeprefix("\ufeff"))


def _choices_grammar(choices: Any) -> str:
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str)
    texts = bounded_list(choices, "choices", MAX_GRAMMAR_CHARACTERS) if is_list else [None]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"choices must be a list of strings, got {choices!r:.60}")
    if not texts:
        raise ValueError("choices is empty")
    # One terminal: as rules, a lexer would commit to the longest start that two choices share.
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(text) for text in texts)


def _json_grammar(schema: Mapping[str, Any]) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(schema))


def _schema_failure(schema: Mapping[str, Any]) -> str:
    try:
        return _failure(_json_grammar(schema))
    except ValueError as error:
        return str(error)


def _failure(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return _summary(messages[0]) if failed else ""


def _summary(message: str) -> str:
    """Without the excerpt of the source. A regex's cause comes after that."""
    first, *rest = message.strip().splitlines()
    causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return f"{' '.join([first, *causes]):.300}"
