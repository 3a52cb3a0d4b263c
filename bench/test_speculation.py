"""Adaptive drafts on an invariant engine, beside plain decoding on a default one."""

import functools

import pytest
from rows import CAUSAL_MODEL

import logitkit as lk
from logitkit.kernels import usable_cores

NOTICE = (
    "The community garden on Mill Lane opens at eight on Saturdays. Members should bring their own "
    "gloves, return the tools to the shed, and close the gate so that the rabbits stay out. "
    "Compost is delivered on the first Monday of each month, and the water is turned off from "
    "November until the last frost. Questions go to the committee, which meets in the school hall."
)
RECIPE = (
    "Rinse the lentils and leave them to drain. Soften a chopped carrot and two sticks of celery "
    "in olive oil, then add the lentils, a bay leaf and a litre of water. Simmer for half an hour, "
    "take out the leaf, and blend half of the soup before you stir it back in with some lemon "
    "juice."
)
CODE = """def mean_price(orders):
    total = 0
    count = 0
    for order in orders:
        if order["status"] == "paid":
            total += order["price"] * order["quantity"]
            count += order["quantity"]
    if count == 0:
        raise ValueError("there are no paid orders")
    return total / count
"""
PROMPTS = {
    "quoting": (f'The notice says:\n"{NOTICE}"\n\nShe read it aloud, word for word:\n"The', 2),
    "editing": (
        f"{CODE}\n\n# The same, with another name\ndef average_price(orders):\n    total",
        2,
    ),
    "new_prompt": (
        [{"role": "user", "content": f"Repeat this exactly: {RECIPE}"}],
        2,
    ),
    "prose": ("The train left the valley at dawn, and", 0.93),
    "explaining": ("Question: Why do the tides follow the moon?\nAnswer:", 0.93),
    "summary": (f"{NOTICE}\n\nWhat a new member should know about gardening:", 0.93),
}


@pytest.fixture(scope="module")
def load():
    """Steps and batches get the same threads: by default steps get half, which flatters drafts."""
    return functools.cache(functools.partial(lk.load, n_ctx=512, n_threads=usable_cores()))


@pytest.fixture
def compare(record, pytestconfig, load):
    quick = pytestconfig.getoption("benchmark_disable")

    def run(model, draft, prompt, goal):
        """The two take turns, so that a busy moment slows both. Times are per token."""
        count = 4 if quick else 64
        options = {"max_tokens": count, "min_tokens": count, "temperature": 0.3, "seed": 1}
        streams = {
            "logitkit": lk.stream(load(model, invariant=True), prompt, draft=draft, **options),
            "plain": lk.stream(load(model), prompt, **options),
        }
        running = list(streams.values())
        while running:
            behind = min(running, key=lambda each: len(each.generation.tokens))
            if next(behind, None) is None:
                running.remove(behind)
        assert streams["logitkit"].generation.drafting.identical
        if not quick:
            rates = {name: each.generation.tokens_per_second for name, each in streams.items()}
            record({name: 1 / rate for name, rate in rates.items()}, {"plain": goal})

    return run


@pytest.mark.parametrize("task", PROMPTS)
def test_lookup_drafts(compare, task):
    compare(CAUSAL_MODEL, "lookup", *PROMPTS[task])


@pytest.mark.parametrize("task", ["editing", "prose"])
def test_135m_drafts_for_360m(compare, load, task):
    compare(CAUSAL_MODEL.replace("135", "360"), load(CAUSAL_MODEL), PROMPTS[task][0], 0.93)
