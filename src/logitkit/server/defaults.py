"""The options that a request does not give: those of the server's flags, and then llama.cpp's."""

from collections.abc import Mapping
from typing import Any

from logitkit.decoding.sampling import with_llama_cpp_defaults
from logitkit.sampler.settings import SETTINGS, Works

# As in OpenAI's API, penalties count the tokens of the reply alone.
DEFAULTS = {"preset": "llama.cpp", "penalize_prompt": False}
_CUTS = ("temperature", "top_k", "top_p", "min_p")


def for_sampling(given: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    options = _merged(given, flags)
    # A stage that the order leaves out has no default.
    if isinstance(order := options.get("order"), list):
        options = {name: None for name in _CUTS if name not in order} | options
    return with_llama_cpp_defaults(options if "preset" in options else DEFAULTS | options)


def for_beams(given: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' bans and penalties hold. A search is not random, whatever the client says."""
    kept = {
        name: value
        for name, value in flags.items()
        if name in SETTINGS and Works.BEAMS in SETTINGS[name].works and name not in _CUTS
    }
    options = _merged(given, kept)
    options.pop("seed", None)
    return {name: value for name, value in options.items() if (name, value) != ("temperature", 0)}


def _merged(given: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A request adds to the flags' biases and bans, and replaces their other settings."""
    options = {**flags, **given}
    for name in flags.keys() & given.keys() & {"banned_sequences", "end_tokens"}:
        options[name] = flags[name] + (own if isinstance(own := given[name], list) else [own])
    if "logit_bias" in flags.keys() & given.keys():
        first, second = flags["logit_bias"], given["logit_bias"]
        options["logit_bias"] = {t: first.get(t, 0) + second.get(t, 0) for t in {*first, *second}}
    return options
