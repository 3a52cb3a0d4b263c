"""libFuzzer, through atheris, on saved sampler state.

Each input damages one of the stored states. It must then be refused in words, or be a sampler that
draws valid tokens and can be saved again.
"""

import inspect
import json
import math
import sys
from pathlib import Path

import atheris
import numpy as np

import logitkit as lk
from logitkit.kernels import STAGES
from logitkit.sampler.settings import SETTINGS

STORED = Path(__file__).parents[1] / "sampler" / "stored_states_v1.json"
TEXTS = [json.dumps(case["state"]) for case in json.loads(STORED.read_text())]
ROW = (np.arange(200) * 7919 % 1009 / 64 - 8).astype(np.float32)
WORDS = [*SETTINGS, *STAGES, "seed", "preset", "processors", "kind", "base64", "bool", "bitmask"]
EDGES = [None, True, False, "", "1", "AAAA", math.nan, math.inf, -math.inf, 5e-324, 1e308, -1e308]
EDGES += [10**400, *(2**bits + nudge for bits in (24, 31, 32, 63, 64) for nudge in (-1, 0))]


def pick(data, choices):
    return data.PickValueInList(list(choices))


def any_value(data, depth=0):
    size = range(data.ConsumeIntInRange(0, 4))
    makers = [
        lambda: data.ConsumeIntInRange(-2, 201),
        data.ConsumeProbability,
        data.ConsumeFloat,
        lambda: pick(data, EDGES),
        lambda: pick(data, WORDS),
        lambda: data.ConsumeUnicode(len(size)),
        lambda: [any_value(data, depth + 1) for _ in size],
        lambda: {pick(data, WORDS): any_value(data, depth + 1) for _ in size},
    ]
    return pick(data, makers if depth < 3 else makers[:-2])()


def damage(data, node):
    """Replaces, drops or adds one value somewhere under `node`."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    action = data.ConsumeIntInRange(0, 7) if keys else 0
    if action == 0:
        key = pick(data, WORDS) if isinstance(node, dict) else slice(0)
        node[key] = any_value(data) if isinstance(node, dict) else [any_value(data)]
        return
    key = pick(data, keys)
    if action == 1:
        del node[key]
    elif action > 2 and isinstance(node[key], dict | list):
        damage(data, node[key])
    else:
        node[key] = any_value(data)


def saved(sampler):
    return json.loads(json.dumps(sampler.state(), allow_nan=False))


def draw(sampler):
    """A sampler may be made for wider rows, or ban all of this one."""
    try:
        token = sampler.sample(ROW)
    except ValueError as error:
        return str(error)
    assert 0 <= token < len(ROW)
    return token


def open_state(raw):
    data = atheris.FuzzedDataProvider(raw)
    state = json.loads(pick(data, TEXTS))
    for _ in range(data.ConsumeIntInRange(1, 4)):
        damage(data, state["settings"] if is_whole(state) and data.ConsumeBool() else state)
    try:
        sampler = lk.Sampler.from_state(state)
    except (TypeError, ValueError) as error:
        if not any(word in str(error) for word in (*WORDS, "state", "prompt", "token", "control")):
            raise AssertionError("the error does not say what is wrong") from error
        return
    # What was opened is what the state said, and not something like it.
    again = saved(sampler)
    for name in "seeded", "prompt", "tokens":
        assert again[name] == state[name], name
    assert (again["controls"] or []) == list(map(float, state["controls"] or []))
    twin = lk.Sampler.from_state(again)
    assert [draw(twin) for _ in range(3)] == [draw(sampler) for _ in range(3)]
    assert saved(lk.Sampler.from_state(saved(twin))) == saved(sampler)
    sampler.rewind(len(sampler.tokens))


def is_whole(state):
    return isinstance(state.get("settings"), dict)


if __name__ == "__main__":
    # An editable install's loader hides the package from atheris.instrument_imports.
    modules = [
        module for name, module in sys.modules.items() if name.startswith("logitkit.sampler.")
    ]
    for owner in *modules, lk.Sampler, sys.modules[__name__]:
        for _, function in inspect.getmembers(owner, inspect.isfunction):
            atheris.instrument_func(function)
    atheris.Setup(sys.argv, open_state)
    atheris.Fuzz()
