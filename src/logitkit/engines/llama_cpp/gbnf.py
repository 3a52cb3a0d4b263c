"""Finding what llama.cpp's GBNF parser lets through, and then hangs or aborts on."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

_LEXEME = re.compile(
    r"""\#[^\r\n]*
      | (?P<definition>[\w-]+) [ \t]* ::=
      | (?P<rule>[\w-]+)
      | (?P<tokens>!?<[^>]*>?)
      | (?P<characters>"(?:\\.|[^"\\])*"? | \[(?:\\.|[^\]\\])*\]? | \.)
      | (?P<optional>[*?] | \{\s*0+\s*(?:,\s*\d*\s*)?\}) | \{[^}]*\}?
      | (?P<mark>[()|])""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_MAX_DEPTH = 256
_EMPTY = ('""', "[]", "[^]")

_Rule = str | int
"""A name, or the place of a group's bracket."""
_Item = tuple[_Rule | None, bool]
"""A rule, or None for a terminal; and whether it may be left out."""


def parenthesize_token_sets(source: str) -> str:
    """llama.cpp factors out the common start of alternatives, and aborts if that splits a set.

    It looks through one pair of brackets, but not through two.
    """
    return _LEXEME.sub(
        lambda found: f"(({found[0]}))" if found["tokens"] and "<[" in found[0] else found[0],
        source,
    )


def left_recursive_rule(source: str) -> str | None:
    """A rule that can start with itself. Syntax errors are left for llama.cpp to report.

    llama.cpp misses those that hide behind a rule such as `ws ::= " "*`, and fills the memory.
    """
    starts: dict[_Rule | None, set[_Rule | None]] = defaultdict(set)
    may_be_empty: set[_Rule] = set()
    pending = [(rule, iter(items)) for rule, choices in _read(source).items() for items in choices]
    waiting = defaultdict(list)
    while pending:
        rule, items = pending.pop()
        for first, optional in items:
            starts[rule].add(first)
            if not optional and first not in may_be_empty:
                waiting[first].append((rule, items))  # It goes on if `first` proves to be.
                break
        else:
            may_be_empty.add(rule)
            pending += waiting.pop(rule, [])
    try:
        TopologicalSorter(starts).prepare()
    except CycleError as error:
        return min(rule for rule in error.args[1] if isinstance(rule, str))
    return None


def _read(source: str) -> dict[_Rule, list[list[_Item]]]:
    """The alternatives of each rule and group."""
    rules: dict[_Rule, list[list[_Item]]] = {}
    nest: list[list[list[_Item]]] = [[[]]]
    for found in _LEXEME.finditer(source):
        items = nest[-1][-1]
        if name := found["definition"]:
            nest = [[[]]]
            rules[name] = nest[0]
        elif found["rule"] or found["tokens"] or found["characters"]:
            items.append((found["rule"], found[0] in _EMPTY))
        elif found["optional"] and items:
            items[-1] = (items[-1][0], True)
        elif found["mark"] == "|":
            nest[-1].append([])
        elif found["mark"] == "(":
            items.append((found.start(), False))
            nest.append(rules.setdefault(found.start(), [[]]))
            if len(nest) > _MAX_DEPTH + 1:  # Older releases of llama.cpp overflow their stack.
                raise ValueError(f"invalid grammar: its brackets exceed a depth of {_MAX_DEPTH}")
        elif found["mark"] == ")" and len(nest) > 1:
            nest.pop()
    return rules
