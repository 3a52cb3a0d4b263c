"""The sampling arguments of a `Llama` as Sampler settings. This imports no host."""

from collections.abc import Mapping
from typing import Any

# The parameters of `Llama._init_sampler`.
SAMPLER_ARGUMENTS = frozenset(
    {
        *("temp", "top_k", "top_p", "min_p", "typical_p", "tfs_z"),
        *("repeat_penalty", "frequency_penalty", "presence_penalty", "penalize_nl"),
        *("mirostat_mode", "mirostat_tau", "mirostat_eta", "logits_processor", "grammar"),
    }
)

# The parameters of `Llama._create_completion` that an attached one reads.
COMPLETION_ARGUMENTS = frozenset(
    {"prompt", "max_tokens", "stream", "logprobs", "echo", "logit_bias", "logits_processor"}
)

# Settings that come with each call, and the host's name for each.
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
HOSTS_OWN = ("preset", "end_tokens")

_RANDOM_SEED = 0xFFFFFFFF  # LLAMA_DEFAULT_SEED


def check_attached_settings(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name in PER_CALL:
            raise TypeError(f"{name} is not for attach: give {PER_CALL[name]} to each call")
        if name in HOSTS_OWN:
            raise TypeError(f"{name} is not for attach: the host's holds")


def seed_of(host_seed: int) -> int | None:
    """llama.cpp reads 32 bits, and takes all ones, or -1, for a fresh seed."""
    seed = int(host_seed) & _RANDOM_SEED
    return None if seed == _RANDOM_SEED else seed


def settings_of(arguments: Mapping[str, Any], window: int) -> dict[str, Any]:
    """The stages that the host would put in its chain, and no others."""
    if arguments["tfs_z"] != 1:
        raise ValueError(f"tfs_z must be 1, got {arguments['tfs_z']}: llama.cpp has dropped it")
    settings = {
        "preset": "llama.cpp",
        "penalize_prompt": False,
        "penalty_window": max(window, 0),
        "repetition_penalty": arguments["repeat_penalty"],
        "frequency_penalty": arguments["frequency_penalty"],
        "presence_penalty": arguments["presence_penalty"],
    }
    if (temperature := arguments["temp"]) < 0:
        return settings
    if temperature == 0:
        return settings | {"temperature": 0}
    if (mode := arguments["mirostat_mode"]) in (1, 2):
        tuning = {name: arguments[name] for name in ("mirostat_tau", "mirostat_eta")}
        return settings | tuning | {"mirostat": mode}
    shares = {name: min(max(arguments[name], 0), 1) for name in ("top_p", "min_p", "typical_p")}
    return settings | shares | {"temperature": temperature, "top_k": arguments["top_k"]}
