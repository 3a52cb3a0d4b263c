"""What each preset changes, on rows small enough to work out by hand."""

import numpy as np
import pytest

import logitkit as lk
from logitkit.kernels import STAGES
from logitkit.sampler.presets import PRESETS

ROW = np.log([0.4, 0.3, 0.2, 0.1])


def survivors(preset, prompt=(), tokens=(), **settings):
    sampler = lk.Sampler(1, preset, logprobs=4, final_logprobs=True, **settings)
    sampler.reset(prompt)
    for token in tokens:
        sampler.accept(token)
    sampler.sample(ROW)
    return sampler.logprobs.top_ids


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_orders_every_stage_and_turns_none_on(preset):
    assert sorted(PRESETS[preset].order.split()) == sorted(STAGES)
    assert survivors(preset, prompt=[0]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        # llama.cpp, transformers, vllm, mlx
        ({"top_k": 2, "top_p": 0.5}, [1, 1, 1, 2]),
        ({"min_p": 0.6, "top_p": 0.5}, [2, 2, 1, 2]),
        ({"temperature": 9, "min_p": 0.6}, [2, 4, 4, 2]),
        ({"temperature": 9, "min_p": 0.6, "temperature_last": True}, [2, 2, 2, 2]),
        ({"temperature": 9, "min_p": 0.6, "temperature_last": False}, [4, 4, 4, 4]),
        ({"top_p": 0}, [1, 1, 1, 4]),
        ({"top_k": 1, "min_keep": 3}, [1, 3, 1, 1]),
    ],
)
def test_order_and_off(settings, counts):
    assert [len(survivors(preset, **settings)) for preset in PRESETS] == counts


@pytest.mark.parametrize(
    ("history", "settings", "best"),
    [
        ({"prompt": [0]}, {"presence_penalty": 1}, [1, 1, 0, 1]),
        ({"prompt": [0]}, {"repetition_penalty": 2}, [1, 1, 1, 1]),
        ({"tokens": [0] + [3] * 20}, {"presence_penalty": 1}, [1, 1, 1, 0]),
        ({"tokens": [0] + [3] * 64}, {"presence_penalty": 1}, [0, 1, 1, 0]),
        ({"tokens": [0]}, {"presence_penalty": 1, "penalty_window": 0}, [0, 0, 0, 1]),
        ({"prompt": [2]}, {"banned_sequences": [[2, 0]]}, [1, 1, 0, 1]),
    ],
)
def test_scope(history, settings, best):
    assert [survivors(preset, **history, **settings)[0] for preset in PRESETS] == best


@pytest.mark.parametrize(("preset", "seed"), [("llama.cpp", 0xFFFFFFFF), ("vllm", -1)])
def test_spellings_of_no_seed(preset, seed):
    assert lk.Sampler(seed, preset).seed != lk.Sampler(seed, preset).seed


@pytest.mark.parametrize("beyond", [{"min_p": 1.05}, {"top_p": -1}, {"temperature": -1}])
def test_llama_cpp_keeps_the_best_token_beyond_a_range(beyond):
    assert survivors("llama.cpp", **beyond) == [0]


def test_a_saved_mlx_sampler_keeps_the_scope_of_min_keep():
    state = lk.Sampler(1, "mlx", top_p=0.1, min_keep=3).state()
    assert np.isfinite(lk.Sampler.from_state(state).filter_logits(ROW)).sum() == 1
    del state["settings"]["min_keep_min_p_only"]  # As 0.2.0 wrote it.
    assert np.isfinite(lk.Sampler.from_state(state).filter_logits(ROW)).sum() == 3
