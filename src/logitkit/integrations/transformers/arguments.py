"""Splitting a `generate` call into Sampler settings and processors that transformers still runs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

# Settings that come with each call, and transformers' name for each.
_PER_CALL = {
    **{
        name: name
        for name in (
            *("seed", "temperature", "top_h", "top_k", "top_p", "min_p", "typical_p"),
            *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "no_repeat_ngram_size"),
        )
    },
    "min_tokens": "min_new_tokens",
    "end_tokens": "eos_token_id",
    "logit_bias": "sequence_bias",
    "sequence": "num_return_sequences",
    "logprobs": "output_scores",
    "final_logprobs": "output_scores",
    "processors": "logits_processor",
}
# In transformers' order: each warper's setting, and the attribute that holds its value.
_WARPERS = {
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopHLogitsWarper: ("top_h", "top_h"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
    transformers.TypicalLogitsWarper: ("typical_p", "mass"),
    transformers.EpsilonLogitsWarper: ("epsilon_cutoff", "epsilon"),
    transformers.EtaLogitsWarper: ("eta_cutoff", "epsilon"),
}
# Like transformers' own cuts, these need `do_sample`.
_SAMPLING_ONLY = {
    *("top_n_sigma", "xtc_probability", "dynatemp_range", "mirostat", "adaptive_target"),
    *("order", "temperature_last"),
}
# transformers' repetition penalty cannot follow these.
_PENALTY_SCOPE = {"penalty_window", "penalize_prompt", "penalty_exempt", "order", "softcap"}


class Plan(NamedTuple):
    processors: transformers.LogitsProcessorList
    """These run first, as in the transformers."""
    settings: dict[str, Any]
    renormalize: bool


def check_attached_settings(settings: Mapping[str, Any]) -> None:
    if "preset" in settings:
        raise TypeError("preset is not for attach: transformers' holds")
    if taken := settings.keys() & _PER_CALL.keys():
        name = min(taken)
        raise TypeError(f"{name} is not for attach: give {_PER_CALL[name]} to each generate")


def plan_call(
    prepared: list[Any], config: Any, attached: Mapping[str, Any], *, padded: bool
) -> Plan:
    """Reads transformers' own list, so its defaults, checks and spellings of "off" all hold."""
    processors = transformers.LogitsProcessorList(prepared)
    if renormalize := bool(processors) and type(processors[-1]) is transformers.LogitNormalization:
        processors.pop()
    if config.do_sample:
        settings = {**attached, **_take_warpers(processors)}
    else:
        settings = {name: attached[name] for name in attached.keys() - _SAMPLING_ONLY}
        settings["temperature"] = 0
    if attached.keys() & _PENALTY_SCOPE or (
        padded and config.do_sample and _penalizes_padding(processors)
    ):
        settings |= _take_repetition_penalty(processors, config.repetition_penalty)
    return Plan(processors, settings | {"preset": "transformers"}, renormalize)


def _take_warpers(processors: list[Any]) -> dict[str, Any]:
    """Only from the end of the list: what precedes a processor that stays must stay too."""
    settings = {}
    for kind, (setting, attribute) in reversed(_WARPERS.items()):
        if processors and type(processors[-1]) is kind and _is_stock(processors[-1]):
            value = getattr(processors[-1], attribute)
            value = value.item() if hasattr(value, "item") else value
            processors.pop()
            settings[setting] = value
    return settings


def _is_stock(warper: Any) -> bool:
    """A warper of the caller's own may keep more tokens, or only lower those that it cuts."""
    return bool(
        getattr(warper, "min_tokens_to_keep", 1) == 1
        and getattr(warper, "filter_value", -math.inf) == -math.inf
    )


def _penalizes_padding(processors: list[Any]) -> bool:
    """Before transformers 5.23 it does, and a seed's tokens would depend on the batch."""
    return any(
        type(each) is transformers.RepetitionPenaltyLogitsProcessor
        and each.prompt_ignore_length is None
        for each in processors
    )


def _take_repetition_penalty(processors: list[Any], penalty: float | None) -> dict[str, Any]:
    for each in processors:
        if type(each) is transformers.RepetitionPenaltyLogitsProcessor and each.penalty == penalty:
            processors.remove(each)
            return {"repetition_penalty": penalty}
    return {}
