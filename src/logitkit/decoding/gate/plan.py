"""The gate's options, checked before anything runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from logitkit.checks import bounded_list, check_choice, check_integer
from logitkit.sampler import Sampler
from logitkit.sampler.verification import Rule

TESTS = ("t0", "tiny", "same", "hist")
_MOST = {"seeds": 2**24, "positions": 2**16}

# Each repeats some phrases and varies others, so that lookup too is both right and wrong.
PROMPTS = (
    "Anna went to the market and bought some apples. Ben went to the park and saw some ducks. "
    "Clara went to the",
    "def area(width, height):\n    return width * height\n\n\ndef perimeter(width, height):\n",
)

# The options that each test reads, besides the prompt, the cuts and the rule.
_READS = {
    "t0": {"max_tokens"},
    "tiny": {"max_tokens"},
    "same": {"max_tokens", "temperature"},
    "hist": {"temperature", "seeds", "first_seed", "positions"},
}


@dataclass(frozen=True)
class Plan:
    tests: tuple[str, ...]
    prompt: Any = None
    rule: str = "coupled"
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    max_tokens: int = 32
    seeds: int = 2000
    first_seed: int = 0
    positions: int = 4

    @classmethod
    def checked(cls, tests: str | Iterable[str], **options: Any) -> "Plan":
        """None stands for an option's default."""
        given = {name: value for name, value in options.items() if value is not None}
        rule = given.get("rule", cls.rule)
        check_choice("rule", rule, Rule)
        for name in given.keys() & {"max_tokens", "seeds", "positions"}:
            given[name] = check_integer(name, given[name], 1, _MOST.get(name))
        if "first_seed" in given:
            last = 2**64 - 2 * given.get("seeds", cls.seeds)
            given["first_seed"] = check_integer("first_seed", given["first_seed"], 0, last)
        plan = cls(_chosen(tests, rule), **given)
        for name in given:
            readers = [test for test in TESTS if name in _READS[test]]
            if readers and not set(readers) & set(plan.tests):
                raise ValueError(f"{name} applies only to {' and '.join(readers)}")
        Sampler(0, temperature=plan.temperature, **plan.cuts)
        if not plan.temperature:
            raise ValueError("temperature must be above 0: the test t0 covers 0")
        return plan

    @property
    def prompts(self) -> tuple[Any, ...]:
        return PROMPTS if self.prompt is None else (self.prompt,)

    @property
    def cuts(self) -> dict[str, Any]:
        cuts = {"top_k": self.top_k, "top_p": self.top_p}
        return {name: value for name, value in cuts.items() if value is not None}


def _chosen(tests: str | Iterable[str], rule: str) -> tuple[str, ...]:
    is_lone = isinstance(tests, str) or not isinstance(tests, Iterable)
    names = [tests] if is_lone else bounded_list(tests, "tests")
    if not names or any(name not in (*TESTS, "all") for name in names):
        raise ValueError(f"tests must be among {', '.join(TESTS)} and all, got {tests!r}")
    if rule == "ratio" and "same" in names:
        raise ValueError("same needs the coupled rule: ratio keeps the distribution, not the text")
    applicable = [test for test in TESTS if test != "same" or rule == "coupled"]
    return tuple(test for test in applicable if test in names or "all" in names)
