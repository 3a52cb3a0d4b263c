"""The saved form of a sampler, version 1. Every later release must open it.

It is strict JSON. The seed is a string, since many JSON readers round large integers, and a ban in
`logit_bias` is null.
"""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from logitkit.sampler.settings import ID_LISTS, PHRASE_LISTS, SCALARS

VERSION = 1
_MASK_TYPES = {"bool": "?", "bitmask": "<i4"}
# The sampler checks what is in them, but would take any iterable or truth value.
_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    "seeded": bool,
    "prompt": (list, tuple),
    "tokens": (list, tuple),
    "controls": (list, tuple, type(None)),
}


class Saved(NamedTuple):
    seed: int
    seeded: bool
    settings: dict[str, Any]
    processors: int
    prompt: list[int]
    tokens: list[int]
    controls: list[float] | None


def to_json(saved: Saved) -> dict[str, Any]:
    given = saved.settings
    # Defaults are written out, so that a state does not depend on those of the release.
    settings: dict[str, Any] = {}
    for setting in SCALARS:
        value, scalar = given.get(setting.name, setting.default), setting.scalar_type
        settings[setting.name] = scalar(value) if scalar and value is not None else None
    if not settings["min_keep_min_p_only"]:  # Version 1 reads its absence as off.
        del settings["min_keep_min_p_only"]
    for name in given.keys() & ID_LISTS:
        settings[name] = list(map(int, given[name]))
    for name in given.keys() & PHRASE_LISTS:
        settings[name] = [list(map(int, phrase)) for phrase in given[name]]
    if "max_support" in given:
        settings["max_support"] = given["max_support"]
    if "order" in given:
        settings["order"] = list(given["order"])
    if "logit_bias" in given:
        settings["logit_bias"] = [
            [int(token), None if offset == -np.inf else float(offset)]
            for token, offset in given["logit_bias"].items()
        ]
    if "mask" in given:
        kind = "bool" if given["mask"].dtype == bool else "bitmask"
        data = given["mask"].astype(_MASK_TYPES[kind]).tobytes()
        settings["mask"] = {"kind": kind, "base64": base64.b64encode(data).decode()}
    fields = saved._replace(settings=dict(sorted(settings.items())))._asdict()
    return {"version": VERSION, **fields, "seed": str(saved.seed)}


def from_json(state: Mapping[str, Any]) -> Saved:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("state must be what Sampler.state returned: it has no version")
    if state["version"] != VERSION:
        raise ValueError(
            f"state has version {state['version']!r}; this logitkit opens version {VERSION}"
        )
    try:
        saved = Saved(**{name: value for name, value in state.items() if name != "version"})
        for name, kind in _FIELD_TYPES.items():
            if not isinstance(value := getattr(saved, name), kind):
                raise TypeError(f"{name} cannot be {value!r:.60}")
        settings = dict(saved.settings)
        if "logit_bias" in settings:
            pairs = settings["logit_bias"]
            settings["logit_bias"] = {token: -np.inf if v is None else v for token, v in pairs}
        if "mask" in settings:
            data = base64.b64decode(settings["mask"]["base64"], validate=True)
            settings["mask"] = np.frombuffer(data, _MASK_TYPES[settings["mask"]["kind"]])
        steered = settings["mirostat"] or settings["adaptive_target"] is not None
        controls = saved.controls or []
        if None in controls or len(controls) != len(saved.tokens) * bool(steered):
            raise ValueError("its controls do not match its tokens")
        return saved._replace(seed=int(str(saved.seed)), settings=settings)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"state is damaged: {error}") from error
