"""A Sampler's settings: their types, and where each one works.

The defaults, ranges and help of the scalars are in C, in `logitkit_settings.h`.
"""

import enum
import textwrap
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitkit.checks import MAX_ITEMS, bounded_list
from logitkit.kernels import setting_table
from logitkit.sampler.hints import hint

Processor = Callable[[NDArray[np.int64], NDArray[Any]], Any]
PresetName = Literal["llama.cpp", "transformers", "vllm", "mlx"]
# Strings need a tokenizer, so `generate` and `attach` take them and a bare Sampler does not.
Phrases = Iterable[Iterable[int] | int | str]


class Works(enum.Flag):
    """Where a setting works, besides plain sampling on the CPU."""

    CPU_ONLY = 0
    GPU = enum.auto()
    BEAMS = enum.auto()
    DRAFTS = enum.auto()
    """In `verify`, under the ratio rule, and in a drafter's copy of the Sampler."""


GPU, BEAMS, DRAFTS = Works.GPU, Works.BEAMS, Works.DRAFTS
ANYWHERE = GPU | BEAMS | DRAFTS
NEEDS_ROW = object()
"""Marks a setting that may forbid a forced token or needs its logits: the token is then drawn."""


class Settings(TypedDict, total=False):
    """The keywords of `Sampler`. None stands for a setting's default."""

    temperature: Annotated[float | None, ANYWHERE]
    top_k: Annotated[int | None, ANYWHERE]
    top_p: Annotated[float | None, ANYWHERE]
    min_p: Annotated[float | None, ANYWHERE]
    temperature_last: Annotated[bool | None, ANYWHERE]
    softcap: Annotated[float | None, ANYWHERE]
    vocab_size: Annotated[int | None, ANYWHERE, NEEDS_ROW]
    repetition_penalty: Annotated[float | None, ANYWHERE]
    frequency_penalty: Annotated[float | None, ANYWHERE]
    presence_penalty: Annotated[float | None, ANYWHERE]
    penalty_window: Annotated[int | None, ANYWHERE]
    penalize_prompt: Annotated[bool | None, ANYWHERE]
    prompt_repetition_only: Annotated[bool | None, ANYWHERE]
    dry_multiplier: Annotated[float | None, ANYWHERE]
    dry_base: Annotated[float | None, ANYWHERE]
    dry_allowed_length: Annotated[int | None, ANYWHERE]
    dry_window: Annotated[int | None, ANYWHERE]
    no_repeat_ngram_size: Annotated[int | None, ANYWHERE, NEEDS_ROW]
    ban_in_prompt: Annotated[bool | None, ANYWHERE]
    min_tokens: Annotated[int | None, ANYWHERE, NEEDS_ROW]
    top_n_sigma: Annotated[float | None, GPU | DRAFTS]
    top_h: Annotated[float | None, GPU | DRAFTS]
    typical_p: Annotated[float | None, GPU | DRAFTS]
    epsilon_cutoff: Annotated[float | None, GPU | DRAFTS]
    eta_cutoff: Annotated[float | None, GPU | DRAFTS]
    xtc_probability: Annotated[float | None, GPU | DRAFTS]
    xtc_threshold: Annotated[float | None, GPU | DRAFTS]
    min_keep: Annotated[int | None, GPU | DRAFTS]
    dynatemp_range: Annotated[float | None, GPU | DRAFTS]
    dynatemp_exponent: Annotated[float | None, GPU | DRAFTS]
    mirostat: Annotated[int | None, GPU | DRAFTS, NEEDS_ROW]
    mirostat_tau: Annotated[float | None, GPU | DRAFTS]
    mirostat_eta: Annotated[float | None, GPU | DRAFTS]
    adaptive_target: Annotated[float | None, GPU | DRAFTS, NEEDS_ROW]
    adaptive_decay: Annotated[float | None, GPU | DRAFTS]
    logprobs: Annotated[int | None, GPU, NEEDS_ROW]
    final_logprobs: Annotated[bool | None, GPU]
    sequence: Annotated[int | None, GPU | DRAFTS]
    shared_noise: Annotated[bool | None, GPU | DRAFTS]
    min_keep_min_p_only: Annotated[bool | None, GPU | DRAFTS]
    logit_bias: Annotated[Mapping[int, float] | None, ANYWHERE, "an offset for each id; -inf bans"]
    mask: Annotated[
        ArrayLike | None, ANYWHERE, "the allowed tokens, as booleans or a bitmask", NEEDS_ROW
    ]
    penalty_exempt: Annotated[Iterable[int] | None, ANYWHERE, "ids that the penalties leave alone"]
    xtc_exempt: Annotated[Iterable[int] | None, GPU | DRAFTS, "ids that XTC never drops"]
    end_tokens: Annotated[Iterable[int] | None, ANYWHERE, "ids that end a text"]
    banned_sequences: Annotated[
        Phrases | None, ANYWHERE, "lists of ids that are never completed", NEEDS_ROW
    ]
    dry_breakers: Annotated[Phrases | None, ANYWHERE, "ids, or lists, that end a repeat"]
    order: Annotated[Iterable[str] | None, GPU | DRAFTS, "the names of the stages, in order"]
    processors: Annotated[
        Iterable[Processor] | None,
        Works.CPU_ONLY,
        "functions of (tokens, logits) that edit a row",
        NEEDS_ROW,
    ]


class SamplerOptions(Settings, total=False):
    """The keywords of a function that makes Samplers."""

    preset: PresetName | None


class Setting(NamedTuple):
    name: str
    needs_row: bool
    works: Works
    help: str
    scalar_type: type[float] | type[int] | type[bool] | None = None
    """None unless it is a scalar."""
    default: float | int | bool | None = None


def _read_table() -> dict[str, Setting]:
    scalars = {name: (text, kind, default) for name, kind, default, text in setting_table()}
    table = {}
    for name, annotated in get_type_hints(Settings, include_extras=True).items():
        columns = [each for each in annotated.__metadata__ if each is not NEEDS_ROW]
        needs_row = NEEDS_ROW in annotated.__metadata__
        table[name] = Setting(name, needs_row, *columns, *scalars.get(name, ()))
    return table


SETTINGS = _read_table()
SCALARS = [each for each in SETTINGS.values() if each.scalar_type]
ID_LISTS = ("penalty_exempt", "xtc_exempt", "end_tokens")
PHRASE_LISTS = ("banned_sequences", "dry_breakers")


def unsupported(settings: Mapping[str, Any], where: Works) -> list[str]:
    """The names of the given settings that do not work there. Other names are passed over."""
    return [
        name
        for name, value in settings.items()
        if name in SETTINGS and where not in SETTINGS[name].works and value is not None
    ]


def describe_settings() -> str:
    """The table, as the end of a docstring."""
    lines = ["", "    Settings, with their defaults and where else they work:"]
    for name, _, works, text, kind, default in SETTINGS.values():
        places = ", ".join(str(place.name).lower() for place in works) or "CPU only"
        line = f"{name}{f': {kind.__name__}' if kind else ''} = {default}: {text} ({places})"
        lines += textwrap.wrap(line, 96, initial_indent=" " * 8, subsequent_indent=" " * 12)
    return "\n".join(lines)


def copy_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not None, in containers that the caller can no longer change."""
    for name in given.keys() - SETTINGS.keys():
        raise TypeError(f"unknown setting {name!r}{hint(name, SETTINGS)}")
    settings = {name: value for name, value in given.items() if value is not None}
    for name in settings.keys() & {*ID_LISTS, *PHRASE_LISTS, "order"}:
        settings[name] = _as_list(name, settings[name])
    for name in settings.keys() & PHRASE_LISTS:
        total = 0
        for index, phrase in enumerate(phrases := settings[name]):
            phrases[index] = _as_list(name, phrase, lone=name == "dry_breakers")
            if (total := total + len(phrases[index])) > MAX_ITEMS:
                raise ValueError(f"{name} must hold at most {MAX_ITEMS} tokens in all")
    if isinstance(settings.get("logit_bias"), Mapping):
        settings["logit_bias"] = dict(settings["logit_bias"])
    if "mask" in settings:
        if (mask := np.asarray(settings["mask"])).size > MAX_ITEMS:
            raise ValueError(f"mask must hold at most {MAX_ITEMS} items, got shape {mask.shape}")
        settings["mask"] = mask.copy()
        settings["mask"].flags.writeable = False
    if processors := _as_callables(settings.pop("processors", ())):
        settings["processors"] = processors
    return settings


def read_only(value: Any) -> Any:
    """A view of copied settings, through which nothing in them can be changed."""
    if isinstance(value, dict):
        return MappingProxyType({key: read_only(each) for key, each in value.items()})
    return tuple(map(read_only, value)) if isinstance(value, list) else value


def _as_list(name: str, values: Any, *, lone: bool = False) -> list[Any]:
    if hasattr(values, "tolist") and not getattr(values, "ndim", 0):
        values = values.tolist()
    if lone and isinstance(values, int):
        return [values]
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        items = {"order": "stage names", "banned_sequences": "lists of ids"}.get(name, "token ids")
        raise TypeError(f"{name} takes a list of {items}, got {values!r}")
    return bounded_list(values, name)


def _as_callables(processors: object) -> tuple[Processor, ...]:
    listed = bounded_list(processors, "processors") if isinstance(processors, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"processors must be a list of callables, got {processors!r}")
    return tuple(listed)
