"""From the fields of a request to logitkit's options. Each one takes effect or is refused."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from logitkit.checks import check_bool, check_integer, check_real, check_tokens
from logitkit.constraints.constraint import bitmask_of
from logitkit.decoding.options import GenerationOptions
from logitkit.decoding.reply.format import CHAT_ONLY
from logitkit.engine import Engine
from logitkit.integrations.llama_cpp.arguments import seed_of
from logitkit.integrations.response_format import schema_of
from logitkit.sampler.hints import hint
from logitkit.server.errors import ApiError

MAX_TOP_LOGPROBS = 128
MAX_CHOICES = 1024
_MAX_STRINGS, _MAX_STRING_LENGTH = 256, 1024

BEAM_OPTIONS = (
    *("beams", "length_penalty", "length_form", "early_stopping", "diversity_penalty", "groups"),
)
_NOT_SERVED = ("processors", "mask", "max_support", "explain")
_COMMON = {
    *GenerationOptions.__annotations__.keys() - {*_NOT_SERVED, *CHAT_ONLY},
    *BEAM_OPTIONS,
    *("n", "best_of", "use_beam_search", "stream", "stream_options", "reuse_prompt"),
    *("response_format", "structured_outputs", "allowed_token_ids", "ignore_eos"),
}
COMPLETION = frozenset({*_COMMON, "prompt", "echo", "suffix"})
CHAT = frozenset(
    {*_COMMON, *CHAT_ONLY, "messages", "top_logprobs", "reasoning_effort", "parallel_tool_calls"}
)

# The names of OpenAI, llama-server, llama-cpp-python and vLLM that mean just what ours do.
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "n_probs": "logprobs",
    "post_sampling_probs": "final_logprobs",
    "typ_p": "typical_p",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "dry_penalty_last_n": "dry_window",
    "dry_sequence_breakers": "dry_breakers",
    "mirostat_mode": "mirostat",
    "samplers": "order",
    "cache_prompt": "reuse_prompt",
    "stop_token_ids": "end_tokens",
    "bad_words": "banned_sequences",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "thinking_token_budget": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
}
_WITHOUT_BEARING = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"),
}
# Fields that are accepted with the one value that describes what the server does.
_FIXED: dict[str, object] = {
    "modalities": ["text"],
    "verbosity": "medium",
    "logit_bias_type": "input_ids",
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}
_OFF = {"n_probs": 0, "thinking_budget_tokens": -1}  # As llama-server spells them.
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}


class Fields:
    """A request's fields under our names. `names` has the client's name for each."""

    def __init__(self, body: Mapping[str, Any], known: frozenset[str]) -> None:
        self.values: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        body = {name: value for name, value in body.items() if value is not None}
        fixed = _FIXED | {"add_generation_prompt": not body.get("continue_final_message")}
        for given, value in body.items():
            if given in fixed and value != fixed[given]:
                raise ApiError(f"{given} is supported only as {fixed[given]!r}", given)
            if given in fixed or given in _WITHOUT_BEARING or _OFF.get(given, ...) == value:
                continue
            if (name := _ALIASES.get(given, given)) not in known:
                guess = hint(given[:60], known)
                raise ApiError(f"{given:.60} is no field that this endpoint supports{guess}", given)
            self.set(name, value, given)

    def set(self, name: str, value: Any, given: str) -> None:
        if name in self.values and self.values[name] != value:
            raise ApiError(f"{self.names[name]} and {given} contradict each other", given)
        self.values[name], self.names[name] = value, given

    def take(self, name: str, check: Callable[[str, Any], Any] | None = None) -> Any:
        """Remove a field, and give its checked value, or None."""
        value = self.values.pop(name, None)
        try:
            return value if value is None or check is None else check(name, value)
        except (TypeError, ValueError, OverflowError) as error:
            given = self.names[name]
            raise ApiError(f"{'' if given in str(error) else f'{given}: '}{error}", given) from None

    def convert(self, name: str, check: Callable[[str, Any], Any], into: str | None = None) -> None:
        if (value := self.take(name, check)) is not None:
            self.set(into or name, value, self.names[name])


def boolean(name: str, value: Any) -> bool:
    check_bool(name, value)
    return bool(value)


def of_type(kind: type, words: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {words}, got {value!r:.60}")
        return value

    return check


def read_stream_options(fields: Fields) -> bool:
    """Whether the stream ends with its usage."""
    options = fields.take("stream_options", of_type(dict, "an object")) or {}
    for name in options.keys() - {"include_usage", "include_obfuscation"}:
        raise ApiError(f"stream_options.{name:.60} is not supported", "stream_options")
    return bool(options.get("include_usage"))


def convert_options(fields: Fields, engine: Engine, *, is_chat: bool) -> None:
    """Leaves values that `generate` or `beam_search` takes."""
    size = engine.vocab_size
    fields.convert("max_tokens", lambda name, n: None if n == -1 else check_integer(name, n, 0))
    fields.convert("seed", lambda _, seed: seed_of(seed))
    # The preset would put these in their ranges, as llama.cpp does.
    fields.convert("temperature", lambda name, value: check_real(name, value, 0))
    for each in ("top_p", "min_p", "typical_p", "xtc_threshold"):
        fields.convert(each, lambda name, value: check_real(name, value, 0, 1))
    for each in ("stop", "banned_sequences", "dry_breakers"):
        fields.convert(each, _few_strings)
    fields.convert("draft", _draft)
    fields.convert("logit_bias", lambda _, bias: _bias(bias, size))
    fields.convert(
        "allowed_token_ids", lambda _, ids: bitmask_of(check_tokens(ids, size), size), "mask"
    )
    if fields.take("ignore_eos", boolean):
        bias = fields.values.get("logit_bias", {})
        fields.values["logit_bias"] = bias | dict.fromkeys(engine.end_tokens, -math.inf)
    fields.convert("response_format", lambda _, form: schema_of(form), "json_schema")
    for key, value in (fields.take("structured_outputs", of_type(dict, "an object")) or {}).items():
        if key not in _STRUCTURED:
            raise ApiError(f"structured_outputs.{key:.60} is not supported", "structured_outputs")
        fields.set(_STRUCTURED[key], value, "structured_outputs")
    if fields.names.get("order") == "samplers":
        fields.convert("order", lambda _, names: [_ALIASES.get(each, each) for each in names])
    if is_chat:
        _convert_chat_options(fields)
    fields.convert("logprobs", lambda name, n: check_integer(name, n, 0, MAX_TOP_LOGPROBS))


def _convert_chat_options(fields: Fields) -> None:
    top = fields.take("top_logprobs", lambda name, n: check_integer(name, n, 0, MAX_TOP_LOGPROBS))
    if fields.names.get("logprobs") != "n_probs":
        fields.convert("logprobs", lambda name, on: (top or 0) if boolean(name, on) else None)
    if top and fields.values.get("logprobs") != top:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    if (effort := fields.take("reasoning_effort", of_type(str, "a string"))) is not None:
        others = fields.take("chat_template_kwargs", of_type(dict, "an object")) or {}
        fields.values["chat_template_kwargs"] = others | {"reasoning_effort": effort}
    fields.convert("tools", of_type(list, "a list"))
    functions = (
        each.get("function") for each in fields.values.get("tools", ()) if type(each) is dict
    )
    is_strict = any(isinstance(each, dict) and each.get("strict") for each in functions)
    if is_strict and fields.values.get("tool_choice", "auto") == "auto":
        raise ApiError(
            'strict tools are enforced only under tool_choice "required" or a named tool', "tools"
        )


def _few_strings(name: str, value: Any) -> Any:
    """Each costs time at every token, and that time is all requests'."""
    items = value if isinstance(value, list) else [value]
    lengths = (len(each) for each in items if isinstance(each, str | list))
    if len(items) > _MAX_STRINGS or max(lengths, default=0) > _MAX_STRING_LENGTH:
        raise ValueError(
            f"{name} takes at most {_MAX_STRINGS} strings of {_MAX_STRING_LENGTH} characters"
        )
    if isinstance(value, dict):
        raise TypeError(f"{name} must be a string or a list")
    return value


def _draft(name: str, value: Any) -> Any:
    if value != "lookup":
        raise ValueError(f'{name} must be "lookup": a draft model is a flag of the server')
    return value


def _bias(given: Any, vocab_size: int) -> dict[int, float]:
    """OpenAI's object, or llama-server's pairs. There, false bans a token."""
    try:
        pairs = {int(token): offset for token, offset in dict(given).items()}
    except (TypeError, ValueError):
        raise TypeError("logit_bias must map token ids to numbers") from None
    check_tokens(pairs, vocab_size)
    return {
        token: -math.inf if offset is False else check_real("logit_bias", offset)
        for token, offset in pairs.items()
    }
