"""mlx-lm's `generate_step` with `for_mlx` against its own sampler.

The model's pass is the same for both, and its noise would hide the difference. So `replayed` puts
recorded logits in its place and times all the rest, mlx-lm's log-softmax included; `with_model`
times everything.
"""

import functools
import itertools

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from rows import CAUSAL_MODEL

import logitkit as lk

STORY = "Once upon a time, in a village by the sea"
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
# A temperature, cuts and penalties.
SETTINGS = {
    "greedy": (0, {}, {}),
    "greedy_penalties": (0, {}, PENALTIES),
    "uncut": (0.8, {}, {}),
    "top_p": (0.8, {"top_p": 0.95}, {}),
    "k_p_min_p": (0.8, {"top_k": 40, "top_p": 0.95, "min_p": 0.05}, {}),
    "top_p_penalties": (0.8, {"top_p": 0.95}, PENALTIES),
}


class Replay:
    layers = ()

    def __init__(self, logits):
        rows = [logits[:, place : place + 1] for place in range(logits.shape[1])]
        mx.eval(rows)
        self.rows = itertools.cycle(rows)

    def __call__(self, _tokens, cache):
        # mlx-lm's penalties rebind the array that they are given.
        return mx.array(next(self.rows))


@pytest.fixture(scope="module")
def smol():
    model, tokenizer = mlx_lm.load(CAUSAL_MODEL)
    return model, mx.array(tokenizer.encode(STORY))


@pytest.fixture(scope="module")
def replay(smol):
    model, prompt = smol
    return Replay(model(prompt[None]))


def contenders(model, prompt, count, setting):
    temperature, cuts, penalties = SETTINGS[setting]

    def complete(**hooks):
        steps = generate_step(prompt, model, max_tokens=count, **hooks)
        assert sum(1 for _ in steps) == count
        # mlx-lm leaves a step running ahead, which must not be charged to the next call.
        mx.synchronize(generation_stream)

    return {
        "logitkit": functools.partial(
            complete, **lk.for_mlx(1, temperature=temperature, **cuts, **penalties)
        ),
        "stock": functools.partial(
            complete,
            sampler=make_sampler(temperature, **cuts),
            logits_processors=make_logits_processors(**penalties),
        ),
    }


@pytest.mark.parametrize("setting", SETTINGS)
def test_mlx_replayed_22_steps(race, benchmark, smol, replay, setting):
    count = 1 if benchmark.disabled else 21  # and the step ahead: twice through the rows
    race(contenders(replay, smol[1][-1:], count, setting), goals={"stock": 1})


@pytest.mark.parametrize("setting", ["greedy", "top_p"])
def test_mlx_with_model_4_steps(race, benchmark, smol, setting):
    model, prompt = smol
    race(contenders(model, prompt[:1], 0 if benchmark.disabled else 3, setting))
