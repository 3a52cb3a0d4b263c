"""Whatever the logits, a finished text validates. What cannot be enforced is refused."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings, strategies as st
from support.scripted import END, ScriptedEngine

import logitkit as lk

# Noise alone would seldom close a string or a number.
CLOSING = {b'"': 4, b'",': 3, b'"}': 3, b",": 4, b"}": 4, b"]": 4, b"\\": 2, b"</s>": 4}
ENGINE = ScriptedEngine(bias=CLOSING)


def follows(schema, text):
    constraint = lk.Constraint(ENGINE, json_schema=schema)
    try:
        for token in [*ENGINE.tokenize(text), END]:
            constraint.accept(token)
    except ValueError:
        return False
    return True


def typed(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords)


COUNT, BOUND = st.integers(0, 4), st.integers(-30, 30)
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
KEYS = st.sampled_from(["a", "ab", "name", 'q"', "é", "/", "\n"])
PATTERNS = ["^.{1,20}$", "^[^@]+@[^@]+$", "^yes|no$", r"^\d{2}$", '"', r"^\\+$", r"^\w+$"]
LEAVES = st.one_of(
    typed("string", minLength=COUNT, maxLength=COUNT, pattern=st.sampled_from(PATTERNS)),
    typed("string", format=st.sampled_from(["date", "ipv4", "uuid", "colour"])),
    typed("integer", minimum=BOUND, exclusiveMaximum=BOUND, multipleOf=st.integers(1, 7)),
    typed("number", **dict.fromkeys(BOUNDS, st.integers(-8, 8).map(lambda n: n / 4))),
    st.builds(lambda values: {"enum": values}, st.lists(KEYS | BOUND | st.none(), min_size=1)),
    st.sampled_from([{}, {"type": ["boolean", "null"]}, {"$ref": "#/$defs/tree"}]),
)


def containers(inner):
    members = {
        "properties": st.dictionaries(KEYS, inner, max_size=3),
        "required": st.lists(KEYS, unique=True, max_size=2),
        "additionalProperties": st.booleans() | inner,
        "minProperties": COUNT,
    }
    branches = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        typed("object", **members),
        st.fixed_dictionaries({}, optional=members),
        typed("array", items=inner, prefixItems=branches, minItems=COUNT, maxItems=COUNT),
        st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), branches, max_size=1),
    )


TREE = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]}
SCHEMAS = st.recursive(LEAVES, containers, max_leaves=6).map(
    lambda s: s | {"$defs": {"tree": TREE}}
)


def test_finished_texts_validate():
    finished = []

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(SCHEMAS, st.integers(0, 2**32))
    def check(schema, seed):
        try:
            chunks = lk.stream(ENGINE, "x", json_schema=schema, seed=seed, max_tokens=120)
        except ValueError as error:
            finished.append("cannot be enforced" in str(error) and None)
            return
        text = "".join(chunks)
        finished.append(chunks.generation.finish_reason == "end" or None)
        if finished[-1]:
            assert chunks.generation.parsed == json.loads(text)
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())

    check()
    assert False not in finished
    assert finished.count(True) > len(finished) / 2


NUMBERED = {"type": "object", "properties": {"a": {"type": "integer"}}}
COLOUR = {"$defs": {"c": {"enum": ["red"]}}, "allOf": [{"$ref": "#/$defs/c"}]}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string"}, ['"a\\n"', '"é"'], ['"a\n"', '"\t"', "1"]),
        (
            {"enum": ['a"b', "c\\d", "\x01", "🦙"]},
            ['"a\\"b"', '"c\\\\d"', '"\\u0001"', '"🦙"'],
            ['"e"'],
        ),
        ({"type": "string", "pattern": "^.{1,20}$"}, ['"a"'], ['""', '"a"b"']),
        ({"type": "string", "pattern": "^yes|no$"}, ['"yes!"', '"oh no"'], ['no" ', '"a"']),
        (COLOUR, ['"red"'], ["{}"]),
        (NUMBERED, ['{"a": 1}'], ['{"a": 1, "z": {}}']),
        ({"allOf": [NUMBERED, {"properties": {"b": {}}}]}, ['{"a": 1, "b": 2}'], ['{"a": []}']),
        ({"$defs": {"n": NUMBERED}, "$ref": "#/$defs/n", "required": ["b"]}, ['{"b": 2}'], ["{}"]),
        (
            NUMBERED | {"additionalProperties": True},
            ['{"a": 1, "z": {}}'],
            ['{"a": 1"z": {}}', '{"a": 1, "\\u0061": "x"}'],
        ),
        (NUMBERED | {"allOf": [{"required": ["a"]}]}, ['{"a": 1}'], ["{}"]),
        ({"properties": {"a": {}}, "required": ["a"]}, ['{"a": 1}'], ["1", "{}"]),
        ({"type": "object", "required": ["b"]}, ['{"b": 1}'], ["{}"]),
        ({"type": "array", "maxItems": 1.0, "uniqueItems": False}, ["[1]"], ["[1, 2]", "[ ]"]),
        (
            {"type": "string", "format": "date"},
            ['"2024-02-29"', '"2000-02-29"', '"2023-12-31"'],
            ['"2023-02-30"', '"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2023-04-31"'],
        ),
        ({"format": "date-time"}, ['"2024-01-01T00:00:59Z"'], ['"2024-01-01T00:00:60Z"']),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.001"], ["0", "0.0", "-0"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.1"], ["-0", "0"]),
        ({"maximum": 1, "exclusiveMaximum": True}, ["0.9"], ["1", "1.0"]),
        (
            {"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 2.5},
            ["1", "2"],
            ["0", "3"],
        ),
        ({"minimum": -3.4e38, "maximum": 3.4e38}, ["1.5"], ["9" * 40]),
        ({"$ref": "#/x/y", "x": {"y": {"format": "date"}}}, ['"2024-02-29"'], ['"2023-02-29"']),
        (NUMBERED | {"additionalProperties": {}, "title": "\0"}, ["{}"], ['{"\\u0061": "x"}']),
        ({"properties": {f"p{i}": {} for i in range(600)}}, ['{"p7": 1, "p599": 2}'], ["1"]),
        ({}, ["1", '"a"', "[]", "null"], ["", "a"]),
        ({"type": "string", "maxLength": 500}, [f'"{"a" * 500}"'], [f'"{"a" * 501}"']),
        ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, [str(2**62)], [str(2**63), "-1"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
    ],
)
def test_what_a_schema_allows(schema, valid, invalid):
    text = json.dumps(schema)
    for form in (schema, text, f"\ufeff{text}\r\n"):
        assert [each for each in valid + invalid if follows(form, each)] == valid
    assert json.dumps(schema) == text


def inside(schema):
    return {"type": "object", "properties": {"fine": {"type": "null"}, "a/b": {"items": schema}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            inside({"type": "array", "uniqueItems": True}),
            "'uniqueItems' at #/properties/a~1b/items",
        ),
        (inside({"enum": [[2**53 + 1]]}), "'enum' at #/.*items .*rounded"),
        (inside({"not": {}}), "'not' at #/properties/a~1b/items"),
        (inside({"oneOf": [{"type": "integer"}, {"minimum": 1}]}), "'oneOf' at #/.*items .*anyOf"),
        (inside({"type": "string", "pattern": "(?!a)"}), "'pattern' at #/.*items .*look-around"),
        (inside({"type": "text"}), "'type' at #/.*items"),
        (inside({"format": "regex"}), "'format' at #/.*items"),
        (inside({"$ref": "#/absent"}), r"'\$ref' at #/.*items"),
        (inside({"minProperties": 2}), "'minProperties' at #/.*items"),
        (inside({"$ref": "#/$defs/d"}) | {"$defs": {"d": {"if": {}}}}, r"'if' at #/\$defs/d"),
        ({"prefixItems": [{}] * 500 + [{"contains": {}}]}, "'contains' at #/prefixItems/500"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "'x-guidance' at #"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "maxLength": "4"}, "'maxLength' at #"),
        ({"required": 3, "minProperties": 2}, ""),
        ({"$ref": "#"}, ""),
        ('{"minimum": NaN}', ""),
        ("{", "not JSON"),
        ("[]", "expected an object"),
        ('{"items": ' * 5000 + "{}" + "}" * 5000, "recursion"),
        ('{"items": ' * 200 + "{}" + "}" * 200, "recursion"),
        (" " * 2**22 + "{}", "characters"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_refusals(schema, message):
    passes = ENGINE.passes
    with pytest.raises(ValueError, match=f"invalid json_schema: .*{message}"):
        lk.generate(ENGINE, "x", json_schema=schema)
    assert ENGINE.passes == passes


def test_a_recursive_any_of_goes_deep():
    node = {"type": "object", "properties": {"a": {"$ref": "#"}}, "additionalProperties": False}
    schema = {"anyOf": [node, node | {"required": ["a"]}, {"type": "null"}]}
    assert follows(schema, '{"a": ' * 40 + "null" + "}" * 40)


class Size(enum.Enum):
    SMALL = "small"
    LARGE = 2


class Part(pydantic.BaseModel):
    size: Size
    parts: list["Part"] = pydantic.Field([], max_length=1)


class Order(pydantic.BaseModel):
    key: uuid.UUID = pydantic.Field(alias="id")
    count: int = pydantic.Field(ge=1, le=99)
    kind: Literal["a", "b"] | None
    day: datetime.date
    at: datetime.datetime
    link: pydantic.HttpUrl
    code: str = pydantic.Field(pattern=r"^\d{3}$")
    anything: Any
    bare: list
    pair: tuple[bool, float]
    part: Part


def test_pydantic_models():
    engine = ScriptedEngine(bias=CLOSING | {b".": 3})
    results = lk.generate(engine, "x", json_schema=Order, n=8, seed=1, max_tokens=600)
    orders = [each.parsed for each in results if each.finish_reason == "end"]
    assert len(orders) > 4
    assert all(isinstance(each, Order) and each.link.scheme.startswith("http") for each in orders)
    with pytest.raises(TypeError, match="pydantic model's class"):
        lk.generate(engine, "x", json_schema=orders[0])


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


@pytest.mark.parametrize(
    "field",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[float, pydantic.Field(gt=0, le=0.5)],
        decimal.Decimal,
        pydantic.condecimal(max_digits=4, decimal_places=2),
        pydantic.condecimal(max_digits=3),
        dict[int, bool],
        dict[Literal["a", "b"], bool],
        dict[enum.StrEnum("Key", ["c", "d"]), bool],
        dict[uuid.UUID, bool],
        dict[pydantic.constr(pattern="^k[0-9]$"), bool],
        pydantic.NaiveDatetime,
        pydantic.IPvAnyAddress,
        pydantic.UUID4,
        datetime.timedelta,
        datetime.time,
    ],
    ids=lambda field: str(field)[:40],
)
def test_pydantic_accepts_each_finished_text(field):
    model, engine = pydantic.create_model("One", x=(field, ...)), ScriptedEngine(bias={b"}": 1})
    texts = (
        lk.generate(engine, str(i), json_schema=model, seed=i, max_tokens=80) for i in range(12)
    )
    assert len([each.parsed for each in texts if each.finish_reason == "end"]) > 3


@pytest.mark.parametrize("field", [pydantic.PastDate, pydantic.Json, pydantic.IPvAnyNetwork, set])
def test_pydantic_rules_that_cannot_be_enforced(field):
    with pytest.raises(ValueError, match="cannot be enforced"):
        lk.Constraint(ENGINE, json_schema=pydantic.create_model("One", x=(field, ...)))


def chain_of(count):
    links = {f"a{i}": {"items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(count)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {"type": "null"}}}


@pytest.mark.parametrize(
    "form",
    [
        lambda count: {"json_schema": chain_of(count)},
        lambda count: {"lark": f"start: %json {json.dumps(chain_of(count))}"},
        lambda count: {
            "lark": "".join(f'a{i}: "x" a{i + 1}\n' for i in range(count))
            + f'a{count}: "y"\nstart: a0'
        },
    ],
)
def test_references_too_deep_for_the_stack_are_refused(form):
    assert not lk.Constraint(ENGINE, **form(400)).is_finished
    with pytest.raises(ValueError, match="more than 1000 levels"):
        lk.Constraint(ENGINE, **form(5000))
