"""Tests that drafting leaves sampled text unchanged."""

from collections.abc import Iterable
from typing import Any

from logitkit.decoding.gate.checks import run_checks
from logitkit.decoding.gate.engines import checked_length, engine_generators
from logitkit.decoding.gate.generators import Generator, Generators, Logits
from logitkit.decoding.gate.plan import Plan
from logitkit.decoding.gate.recorder import Progress
from logitkit.decoding.gate.report import GateReport
from logitkit.engine import Engine

__all__ = ["GateReport", "gate"]


def gate(
    plain: Generator | Engine,
    drafted: Generator | Engine | str,
    tests: str | Iterable[str] = "all",
    *,
    prompt: Any = None,
    rule: str = "coupled",
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    max_tokens: int | None = None,
    seeds: int | None = None,
    first_seed: int | None = None,
    positions: int | None = None,
    draft_length: int | None = None,
    logits: Logits | None = None,
    progress: Progress | None = None,
) -> GateReport:
    """Test whether two ways of generating give the same text, or the same distribution.

    Args:
        plain: Called as `plain(prompt, seed=, max_tokens=, temperature=)`, with `top_k` and `top_p`
            at times, it returns the new token ids. Or an engine, the target.
        drafted: Likewise; it may return a dict of `tokens`, `accepted` and `rejections`, or a
            `Generation`. For an engine, its draft: another engine or "lookup".
        tests: "t0", "tiny", "same", "hist", a list of those, or "all" that apply to the rule.
        prompt: Whatever the two take. By default, built-in texts.
        rule: "coupled" promises the same text, and "ratio" only the same distribution.
        temperature: For "same" and "hist"; by default 0.8.
        top_k: By default none, but 40 in "t0".
        top_p: By default none, but 0.9 in "t0".
        max_tokens: The length of the texts of "t0", "tiny" and "same"; by default 32.
        seeds: Runs in each arm of "hist"; by default 2,000.
        first_seed: "hist" takes `2 * seeds` seeds from here; by default 0.
        positions: The tokens of each text that "hist" compares; by default 4.
        draft_length: For an engine, the tokens in each draft; by default 3.
        logits: For callables: `logits(prompt, tokens)` gives the row before each of the tokens, so
            that "tiny" can tell a tie from a fault.
        progress: Called after each run with the test's name, its runs so far and their total.

    In "tiny", a text may leave the greedy one at a gap of up to 2e-5. An option that none of the
    chosen tests reads raises. A pass does not exclude faults inside the pooled cell, or in how
    positions depend on each other.
    """
    plan = Plan.checked(
        tests,
        prompt=prompt,
        rule=rule,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        max_tokens=max_tokens,
        seeds=seeds,
        first_seed=first_seed,
        positions=positions,
    )
    for name, hook in {"logits": logits, "progress": progress}.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be callable, got {type(hook).__name__}")
    if isinstance(plain, Engine):
        if logits is not None:
            raise ValueError("logits is for callables: an engine gives its own")
        generators = engine_generators(plain, drafted, plan, checked_length(draft_length))
    elif callable(plain) and callable(drafted):
        if draft_length is not None:
            raise ValueError("draft_length is for an engine: a callable chooses its own")
        generators = Generators(plain, drafted, logits)
    else:
        raise TypeError(
            "expected two callables, or an engine and its draft, "
            f"got {type(plain).__name__} and {type(drafted).__name__}"
        )
    return GateReport({check.test: check for check in run_checks(generators, plan, progress)})
