"""A Sampler for one model's tokens, and sampling under a grammar."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from logitkit.checks import bounded_list
from logitkit.constraints import Constraint
from logitkit.decoding.arrays import read_token
from logitkit.engine import Grammar, Tokenizer, UnencodableError, suppressed_tokens_of
from logitkit.kernels.bias import with_bans
from logitkit.sampler import Sampler
from logitkit.token_text import ban_sequences, breaker_sequences

DRY_BREAKERS = ("\n", ":", '"', "*")  # llama.cpp's

# llama.cpp's own. Uncut sampling, the library's default, makes a small model ramble.
_DEFAULT_CUTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
LLAMA_CPP_DEFAULTS = {"temperature": 0.8, **_DEFAULT_CUTS, "temperature_last": True}

_TOKENS_OF_STRING: dict[str, Callable[[Tokenizer, str], list[list[int]]]] = {
    "banned_sequences": ban_sequences,
    "dry_breakers": breaker_sequences,
}


def make_sampler(tokenizer: Tokenizer, seed: int | None, settings: Mapping[str, Any]) -> Sampler:
    return Sampler(seed, **settings_in_tokens(tokenizer, settings))


def settings_in_tokens(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with ids in place of strings, and the defaults that need a vocabulary."""
    result = {name: value for name, value in settings.items() if value is not None}
    result.setdefault("end_tokens", sorted(tokenizer.end_tokens))
    if result.get("dry_multiplier"):
        result.setdefault("dry_breakers", DRY_BREAKERS)
    for name, tokens_of in _TOKENS_OF_STRING.items():
        if not isinstance(entries := result.get(name), Iterable):
            continue
        result[name] = []
        for entry in [entries] if isinstance(entries, str) else bounded_list(entries, name):
            if not isinstance(entry, str):
                result[name].append(entry)
                continue
            if not entry:
                raise ValueError(f"a string in {name} must not be empty")
            # A string that the model cannot write needs no ban, and ends no repeat.
            with suppress(UnencodableError):
                result[name] += filter(None, tokens_of(tokenizer, entry))
    if suppressed := suppressed_tokens_of(tokenizer):
        result["logit_bias"] = with_bans(result.get("logit_bias"), suppressed)
    return result


def with_llama_cpp_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Mirostat takes the place of the default cuts, and a chosen order that of the default one."""
    dropped = set(_DEFAULT_CUTS) if given.get("mirostat") else set()
    if "order" in given or "preset" in given:
        dropped.add("temperature_last")
    return {
        name: value for name, value in LLAMA_CPP_DEFAULTS.items() if name not in dropped
    } | given


def check_settings(seed: int | None, settings: Mapping[str, Any]) -> None:
    """Raise for whatever is wrong with any vocabulary."""
    Sampler(seed, **{**settings, **dict.fromkeys(_TOKENS_OF_STRING), "end_tokens": [0]})


def sample_token(sampler: Sampler, row: Any, grammar: Grammar | None) -> int:
    if grammar is None:
        return read_token(sampler.sample(row))
    if isinstance(grammar, Constraint):
        token = read_token(sampler.sample(row, mask=grammar.bitmask()))
    else:
        token = read_token(sampler.sample(row, allowed=grammar.allowed))
    grammar.accept(token)
    return token
