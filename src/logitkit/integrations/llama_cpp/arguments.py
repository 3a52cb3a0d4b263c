"""The sampling arguments of a `Llama` as Sampler settings. The CLI imports this early."""

from collections.abc import Mapping
from typing import Any

from logitkit.checks import check_integer, check_real

# The parameters of `Llama._init_sampler`.
SAMPLER_ARGUMENTS = frozenset(
    {
        *("temp", "top_k", "top_p", "min_p", "typical_p", "tfs_z"),
        *("repeat_penalty", "frequency_penalty", "presence_penalty", "penalize_nl"),
        *("mirostat_mode", "mirostat_tau", "mirostat_eta", "logits_processor", "grammar"),
    }
)

# The parameters that `Llama._create_completion` hands to `generate` as they are, and all of them.
PASSED_TO_GENERATE = SAMPLER_ARGUMENTS - {"temp", "penalize_nl", "logits_processor"} | {
    "stopping_criteria"
}
COMPLETION_ARGUMENTS = PASSED_TO_GENERATE | {
    *("prompt", "suffix", "max_tokens", "temperature", "logprobs", "echo", "stop", "stream"),
    *("seed", "model", "logits_processor", "logit_bias"),
}

# Settings that come with each call, and llama-cpp-python's name for each.
PER_CALL = {
    **{
        name: name
        for name in (
            *("seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "logit_bias"),
            *("frequency_penalty", "presence_penalty", "mirostat_tau", "mirostat_eta"),
            *("logprobs", "grammar"),
        )
    },
    "repetition_penalty": "repeat_penalty",
    "mirostat": "mirostat_mode",
    "final_logprobs": "logprobs",
    "json_schema": "response_format",
    "processors": "logits_processor",
}
FIXED_SETTINGS = ("preset", "end_tokens")

_RANDOM_SEED = 0xFFFFFFFF  # LLAMA_DEFAULT_SEED


def check_attached_settings(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name in PER_CALL:
            raise TypeError(f"{name} is not for attach: give {PER_CALL[name]} to each call")
        if name in FIXED_SETTINGS:
            raise TypeError(f"{name} is not for attach: llama-cpp-python's holds")


def listed(callables: Any) -> list[Any]:
    if callables is None:
        return []
    return list(callables) if hasattr(callables, "__iter__") else [callables]


def seed_of(given: int) -> int | None:
    """llama.cpp reads 32 bits, and takes all ones, or -1, for a fresh seed."""
    seed = check_integer("seed", given, -(2**64)) & _RANDOM_SEED
    return None if seed == _RANDOM_SEED else seed


def settings_of(arguments: Mapping[str, Any], window: int) -> dict[str, Any]:
    """The stages that llama-cpp-python would put in its chain, and no others."""
    if arguments["tfs_z"] != 1:
        raise ValueError(f"tfs_z must be 1, got {arguments['tfs_z']}: llama.cpp has dropped it")
    mode = check_integer("mirostat_mode", arguments["mirostat_mode"], 0, 2)
    settings = {
        "preset": "llama.cpp",
        "penalty_window": check_integer("last_n_tokens_size", window, -1),
        "repetition_penalty": arguments["repeat_penalty"],
        "frequency_penalty": arguments["frequency_penalty"],
        "presence_penalty": arguments["presence_penalty"],
    }
    if (temperature := check_real("temperature", arguments["temp"])) < 0:
        return settings
    if temperature == 0:
        return settings | {"temperature": 0}
    if mode:
        tuning = {name: arguments[name] for name in ("mirostat_tau", "mirostat_eta")}
        return settings | tuning | {"mirostat": mode}
    cuts = {name: arguments[name] for name in ("top_k", "top_p", "min_p", "typical_p")}
    return settings | cuts | {"temperature": temperature}
