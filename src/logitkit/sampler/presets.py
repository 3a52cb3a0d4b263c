"""Other libraries' order of stages, scope of penalties and values for "off"."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from logitkit.kernels import STAGES


class Preset(NamedTuple):
    # Stages that the library lacks stand where other libraries have them.
    order: str
    scope: Mapping[str, Any]
    # For a setting, the library's values that mean "off" or "the default".
    off: Mapping[str, Callable[[float], bool]]


PRESETS = {
    "llama.cpp": Preset(
        "penalties dry top_n_sigma top_h top_k typical_p top_p min_p epsilon_cutoff eta_cutoff xtc "
        "temperature",
        {"penalty_window": 64, "dry_window": 64},
        {
            "seed": lambda seed: seed in (-1, 0xFFFFFFFF),
            "top_k": lambda k: k <= 0,
            "top_p": lambda p: p >= 1,
            "min_p": lambda p: p <= 0,
            "typical_p": lambda p: p >= 1,
            "top_n_sigma": lambda n: n <= 0,
            "xtc_probability": lambda p: p <= 0,
            "dynatemp_range": lambda delta: delta <= 0,
            "adaptive_target": lambda target: target < 0,
        },
    ),
    "transformers": Preset(
        " ".join(STAGES),
        {},
        {
            "top_p": lambda p: p >= 1,
            "typical_p": lambda p: p >= 1,
            "epsilon_cutoff": lambda cutoff: cutoff >= 1,
            "eta_cutoff": lambda cutoff: cutoff >= 1,
        },
    ),
    "vllm": Preset(
        "penalties dry temperature top_n_sigma top_h min_p top_k top_p typical_p epsilon_cutoff "
        "eta_cutoff xtc",
        {"prompt_repetition_only": True, "ban_in_prompt": False},
        {"seed": lambda seed: seed == -1},
    ),
    "mlx": Preset(
        "penalties dry top_n_sigma top_h typical_p top_p min_p epsilon_cutoff eta_cutoff xtc top_k "
        "temperature",
        {"penalty_window": 20, "min_keep_min_p_only": True},
        {
            "top_k": lambda k: k <= 0,
            "top_p": lambda p: p == 0 or p >= 1,
            "repetition_penalty": lambda penalty: penalty == 0,
            "penalty_window": lambda size: size == 0,
        },
    ),
}

# Beyond these ends, llama.cpp acts as it does at them.
_LLAMA_CPP_RANGES = {
    "temperature": (0.0, math.inf),
    **dict.fromkeys(["top_p", "min_p", "typical_p"], (0.0, 1.0)),
    **dict.fromkeys(["xtc_threshold", "adaptive_target"], (0.0, 1.0)),
    "adaptive_decay": (0.0, 0.99),
}


def apply_preset(
    name: str, seed: int | None, given: dict[str, Any]
) -> tuple[int | None, dict[str, Any]]:
    """The seed and the settings in logitkit's own terms."""
    if name not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, got {name!r}")
    preset = PRESETS[name]
    settings: dict[str, Any] = {**preset.scope, **given, "seed": seed}
    for setting, is_off in preset.off.items():
        if isinstance(settings.get(setting), Real) and is_off(settings[setting]):
            del settings[setting]
    if name == "llama.cpp":
        _clamp_as_llama_cpp(settings)
    if name == "transformers" and _is_in(settings, "top_k", 1, settings.get("min_keep", 1)):
        settings["top_k"] = settings["min_keep"]
    if name == "mlx" and settings.get("temperature") == 0 and not settings.get("dynatemp_range"):
        settings.pop("xtc_probability", None)  # mlx-lm's greedy sampler has no stages.
    if "order" not in settings:
        order = settings["order"] = preset.order.split()
        if (last := settings.get("temperature_last")) is not None:
            order.remove("temperature")
            order.insert(len(order) if last else STAGES.index("temperature"), "temperature")
    return settings.pop("seed", None), settings


def _clamp_as_llama_cpp(settings: dict[str, Any]) -> None:
    for name, (low, high) in _LLAMA_CPP_RANGES.items():
        value: Any = settings.get(name)
        if isinstance(value, Real) and (float(value) < low or float(value) > high):
            settings[name] = min(max(float(value), low), high)
    if _is_in(settings, "dry_base", float("-inf"), 1):
        settings.update(dry_base=1.0, dry_multiplier=0.0)


def _is_in(settings: dict[str, Any], name: str, low: float, high: Any) -> bool:
    """A value of the wrong type is left for the sampler to name."""
    value: Any = settings.get(name)
    return all(isinstance(each, Real) for each in (value, high)) and bool(low <= value < high)
