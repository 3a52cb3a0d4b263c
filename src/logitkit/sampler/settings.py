"""A sampler's settings: the scalars of the C table, and those that are lists."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from logitkit.checks import MAX_ITEMS, bounded_list
from logitkit.kernels import setting_table
from logitkit.sampler.hints import hint

Settings = dict[str, Any]


class Setting(NamedTuple):
    name: str
    type: type[float] | type[int] | type[bool]
    default: float | int | bool | None
    help: str


SETTINGS = tuple(Setting(*entry) for entry in setting_table())
ID_LISTS = ("penalty_exempt", "xtc_exempt", "end_tokens")
PHRASE_LISTS = ("banned_sequences", "dry_breakers")
NAMES = (*(each.name for each in SETTINGS), *ID_LISTS, *PHRASE_LISTS, "order", "logit_bias", "mask")


def own_copy(given: Mapping[str, Any]) -> Settings:
    """The settings that are not None, in containers that the caller can no longer change."""
    for name in given.keys() - NAMES:
        raise TypeError(f"unknown setting {name!r}{hint(name, NAMES)}")
    settings = {name: value for name, value in given.items() if value is not None}
    for name in settings.keys() & {*ID_LISTS, *PHRASE_LISTS, "order"}:
        settings[name] = _as_list(name, settings[name])
    for name in settings.keys() & PHRASE_LISTS:
        total = 0
        for place, phrase in enumerate(phrases := settings[name]):
            phrases[place] = _as_list(name, phrase, lone=name == "dry_breakers")
            if (total := total + len(phrases[place])) > MAX_ITEMS:
                raise ValueError(f"{name} must hold at most {MAX_ITEMS} tokens in all")
    if isinstance(settings.get("logit_bias"), Mapping):
        settings["logit_bias"] = dict(settings["logit_bias"])
    if "mask" in settings:
        if (mask := np.asarray(settings["mask"])).size > MAX_ITEMS:
            raise ValueError(f"mask must hold at most {MAX_ITEMS} items, got shape {mask.shape}")
        settings["mask"] = mask.copy()
    return settings


def _as_list(name: str, values: Any, *, lone: bool = False) -> list[Any]:
    if hasattr(values, "tolist") and not getattr(values, "ndim", 0):
        values = values.tolist()
    if lone and isinstance(values, int):
        return [values]
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        items = {"order": "stage names", "banned_sequences": "lists of ids"}.get(name, "token ids")
        raise TypeError(f"{name} takes a list of {items}, got {values!r}")
    return bounded_list(values, name)
