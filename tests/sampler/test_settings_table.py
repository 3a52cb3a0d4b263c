"""The typed settings, against the table in C and against what each setting does."""

import pickle
import pydoc
import typing

import numpy as np
import pytest

import logitkit as lk
from logitkit.kernels import setting_table
from logitkit.sampler.presets import PRESETS
from logitkit.sampler.settings import SCALARS, SETTINGS, PresetName, Works

# What turns on the stage that a setting tunes.
SWITCHES = {
    "dry": {"dry_multiplier": 1},
    "xtc": {"xtc_probability": 1},
    "min_keep": {"min_keep": 2, "min_p": 0.1},
    "dynatemp": {"dynatemp_range": 1},
    "mirostat": {"mirostat": 2},
    "adaptive": {"adaptive_target": 0.5},
    "min_tokens": {"end_tokens": [0]},
    "final": {"logprobs": 1},
}


def test_the_types_are_those_of_the_c_table():
    hints = typing.get_type_hints(lk.Settings)
    assert [(each.name, hints[each.name]) for each in SCALARS] == [
        (name, kind | None) for name, kind, _, _ in setting_table()
    ]
    assert set(typing.get_args(PresetName)) == set(PRESETS)


@pytest.mark.parametrize("setting", SCALARS, ids=lambda each: each.name)
def test_the_gpu_column_is_what_the_kernels_say(setting):
    given = {setting.name: {float: 0.5, int: 1, bool: True}[setting.scalar_type]}
    given |= {"dry_base": 2} if setting.name == "dry_base" else {}
    for prefix, switch in SWITCHES.items():
        given |= switch if setting.name.startswith(prefix) else {}
    assert (lk.Sampler(**given).missing_on_device is None) == (Works.GPU in setting.works)


def test_help_lists_every_setting():
    text = pydoc.render_doc(lk.Sampler)
    assert [name for name in SETTINGS if f" {name}:" not in text and f" {name} =" not in text] == []
    assert "top_p: float = 1.0" in text


def test_settings_are_shown_and_cannot_be_changed():
    sampler = lk.Sampler(7, top_k=5, min_p=None, logit_bias={1: 2.0}, banned_sequences=[[1, 2]])
    assert sampler.settings == {"top_k": 5, "logit_bias": {1: 2.0}, "banned_sequences": ((1, 2),)}
    assert (
        repr(sampler) == "Sampler(seed=7, top_k=5, logit_bias={1: 2.0}, banned_sequences=[[1, 2]])"
    )
    for container, key in ((sampler.settings, "top_k"), (sampler.settings["logit_bias"], 1)):
        with pytest.raises(TypeError):
            container[key] = 0
    with pytest.raises(ValueError, match="read-only"):
        lk.Sampler(mask=np.ones(3, bool)).settings["mask"][0] = False


def test_settings_make_an_equal_sampler():
    sampler = lk.Sampler(7, "mlx", top_p=0.5, end_tokens=[3], processors=[max])
    assert lk.Sampler(7, **sampler.settings).state() == sampler.state()
    assert pickle.loads(pickle.dumps(sampler)).settings["processors"] == (max,)
