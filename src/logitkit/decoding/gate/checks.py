"""The four tests."""

import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from logitkit.decoding.gate.generators import Generators, Logits
from logitkit.decoding.gate.histograms import ENDED, compare, token_at
from logitkit.decoding.gate.plan import Plan
from logitkit.decoding.gate.recorder import ARMS, Progress, Recorder
from logitkit.decoding.gate.report import Check

SEEDS = (42, 7, 1234)
TINY_TEMPERATURE = 1e-6
# A token further below the best wins less than once in e^20 draws. Float32 logits can be closer.
TIE = 20 * TINY_TEMPERATURE
T0_CUTS = {"top_k": 40, "top_p": 0.9}


def run_checks(generators: Generators, plan: Plan, progress: Progress | None) -> Iterator[Check]:
    for test in plan.tests:
        recorder = Recorder(test, generators, progress)
        {"t0": _t0, "tiny": _tiny, "same": _same, "hist": _hist}[test](recorder, plan)
        yield recorder.finish()


def _t0(recorder: Recorder, plan: Plan) -> None:
    recorder.planned_runs = len(plan.prompts) * 4
    for prompt in plan.prompts:
        greedy = _greedy(recorder, plan, prompt)
        cuts = T0_CUTS | plan.cuts
        for arm, settings in (("drafted", {}), ("plain", cuts), ("drafted", cuts)):
            text = recorder.run(
                arm, prompt, plan.max_tokens, seed=SEEDS[0], temperature=0.0, **settings
            )
            run = f"The {arm} run {'with' if settings else 'without'} cuts"
            _expect_equal(recorder, prompt, run, text, "greedy", greedy)


def _tiny(recorder: Recorder, plan: Plan) -> None:
    recorder.planned_runs = len(plan.prompts) * (1 + len(SEEDS) * len(ARMS))
    for prompt in plan.prompts:
        greedy = _greedy(recorder, plan, prompt)
        for seed in SEEDS:
            for arm in ARMS:
                settings = {"seed": seed, "temperature": TINY_TEMPERATURE, **plan.cuts}
                text = recorder.run(arm, prompt, plan.max_tokens, **settings)
                _expect_top(recorder, prompt, f"The {arm} run with seed {seed}", text, greedy)


def _same(recorder: Recorder, plan: Plan) -> None:
    recorder.planned_runs = len(plan.prompts) * len(SEEDS) * len(ARMS)
    varied = False
    for prompt in plan.prompts:
        texts = set()
        for seed in SEEDS:
            settings = {"seed": seed, "temperature": plan.temperature, **plan.cuts}
            plain, drafted = (
                recorder.run(arm, prompt, plan.max_tokens, **settings) for arm in ARMS
            )
            run = f"The drafted run with seed {seed}"
            _expect_equal(recorder, prompt, run, drafted, "the plain one", plain)
            texts.add(tuple(plain))
        varied |= len(texts) > 1
    if not varied:
        recorder.doubts.append("Every seed gave the same plain text, so sampling is untested.")


def _hist(recorder: Recorder, plan: Plan) -> None:
    recorder.planned_runs = plan.seeds * len(ARMS)
    prompt = plan.prompts[0]
    texts: dict[str, list[list[int]]] = {arm: [] for arm in ARMS}
    settings = {"temperature": plan.temperature, **plan.cuts, **recorder.generators.repeating}
    # With shared seeds the arms would not be independent, and a coupled rule could not fail.
    for run in range(recorder.planned_runs):
        arm = ARMS[run % len(ARMS)]
        seed = plan.first_seed + run
        texts[arm].append(recorder.run(arm, prompt, plan.positions, seed=seed, **settings))

    for index in range(plan.positions):
        plain, drafted = (Counter(token_at(text, index) for text in texts[arm]) for arm in ARMS)
        recorder.positions.append(result := compare(index + 1, plain, drafted))
        if result.failed:
            ((token, _),) = (drafted - plain).most_common(1)
            message = (
                f"At position {index + 1}, {_name(token)} came {drafted[token]} times with "
                f"drafting and {plain[token]} times without."
            )
            example = next(text for text in texts["drafted"] if token_at(text, index) == token)
            recorder.fail(message, prompt, example, index)

    # Where every seed gives one token there is nothing to measure, and nothing was missed.
    open_positions = [each for each in recorder.positions if each.support > 1]
    if not open_positions:
        recorder.doubts.append("Every seed gave the same text, so sampling is untested.")
    elif weak := [str(each.position) for each in open_positions if not each.has_power]:
        recorder.doubts.append(
            f"Too few seeds for position {', '.join(weak)}: the tokens share one pooled cell, or "
            "only a gross fault would show. Use more seeds, or narrow the choice with top-k."
        )
    if open_positions and (
        fixed := [str(p.position) for p in recorder.positions if p.support == 1]
    ):
        recorder.remarks.append(f"Every seed gave the same at position {', '.join(fixed)}.")


def _greedy(recorder: Recorder, plan: Plan, prompt: Any) -> list[int]:
    text = recorder.run("plain", prompt, plan.max_tokens, seed=0, temperature=0.0)
    if not text:
        recorder.doubts.append("The greedy text is empty, so there was nothing to compare.")
    return text


def _first_difference(text: Sequence[int], other: Sequence[int]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip_longest(text, other)) if a != b), None)


def _expect_equal(
    recorder: Recorder, prompt: Any, run: str, text: list[int], reference: str, expected: list[int]
) -> None:
    if (index := _first_difference(text, expected)) is not None:
        message = (
            f"{run} has {_name(token_at(text, index))} at position {index + 1} after "
            f"{reprlib.repr(prompt)}, where {reference} has {_name(token_at(expected, index))}."
        )
        recorder.fail(message, prompt, text, index)


def _expect_top(
    recorder: Recorder, prompt: Any, run: str, text: list[int], greedy: list[int]
) -> None:
    if (index := _first_difference(text, greedy)) is None:
        return
    if index < min(len(text), len(greedy)):
        if recorder.generators.logits is None:
            recorder.remarks.append("A tie at the top would do that too: give logits to tell.")
        elif (at_top := _at_the_top(recorder.generators.logits, prompt, text))[index]:
            # After a tie greedy is no guide, so each later token is held to its own row.
            tie = f"{run} left greedy at a tie, at position {index + 1}"
            if all(at_top[index:]):
                recorder.remarks.append(f"{tie}.")
            else:
                later = at_top.index(False, index)
                message = f"{tie}, but {_name(text[later])} at {later + 1} is not at the top."
                recorder.fail(message, prompt, text, later)
            return
    _expect_equal(recorder, prompt, run, text, "greedy", greedy)


def _at_the_top(logits: Logits, prompt: Any, text: list[int]) -> list[bool]:
    found = []
    for token, row in zip_longest(text, map(np.asarray, logits(prompt, text))):
        if token is None or row is None or row.ndim != 1:
            raise ValueError(f"logits must give one row for each of the {len(text)} new tokens")
        found.append(bool(token < len(row) and row.max() - row[token] <= TIE))
    return found


def _name(token: int) -> str:
    return "the end of the text" if token == ENDED else f"token {token}"
