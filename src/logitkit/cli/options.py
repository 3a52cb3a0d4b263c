"""Flags that choose a model and how to sample from it."""

import argparse
from typing import Any

from logitkit.engine import Engine
from logitkit.hosts import load
from logitkit.sampler import SETTINGS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# llama.cpp's own. Uncut sampling, the library's default, makes a small model ramble.
SAMPLING_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "temperature_last": True,
}

_LOAD_OPTIONS: dict[str, tuple[type, str]] = {
    "file": (str, "the GGUF file to take from the repo or folder"),
    "revision": (str, "the repo's branch, tag or commit"),
    "weight_type": (str, "what safetensors are converted to: q8_0 (default), f16 or f32"),
    "cache_dir": (str, "where conversions are kept (default: ~/.cache/logitkit)"),
    "n_ctx": (int, "tokens of context (default: the model's, up to 4096)"),
    "n_batch": (int, "tokens evaluated in one pass (default: 512)"),
    "n_threads": (int, "threads (default: all usable cores for the prompt, then half)"),
    "n_gpu_layers": (int, "layers on the GPU (default: all, if there is one)"),
    "flash_attn": (bool, "use flash attention (default: off)"),
    "kv_type": (str, "the cache's type: f16 (default), f32, bf16 or q8_0"),
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        action="append",
        help=f"a GGUF file, a folder or a Hugging Face repo (default: {DEFAULT_MODEL})",
    )
    for name, (kind, text) in _LOAD_OPTIONS.items():
        _add_flag(group, name, kind, text)


def load_engine(arguments: argparse.Namespace) -> Engine:
    model, *others = arguments.model or [DEFAULT_MODEL]
    if others:
        raise ValueError("--model was given more than once")
    return load(model, **{name: getattr(arguments, name) for name in _LOAD_OPTIONS})


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, metavar="N", help="repeat a run (default: a fresh seed)")
    for setting in SETTINGS:
        default = SAMPLING_DEFAULTS.get(setting.name, setting.default)
        shown = "" if default is None else f" (default: {default})"
        _add_flag(group, setting.name, setting.type, setting.help + shown)
    group.add_argument(
        "--logit-bias",
        action="append",
        type=_parse_bias,
        metavar="ID=OFFSET",
        help="add OFFSET to a token's logit; -inf bans the token (repeatable)",
    )


def sampling_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {setting.name: getattr(arguments, setting.name) for setting in SETTINGS}
    settings: dict[str, Any] = SAMPLING_DEFAULTS | {k: v for k, v in given.items() if v is not None}
    for token, offset in arguments.logit_bias or ():
        bias = settings.setdefault("logit_bias", {})
        bias[token] = bias.get(token, 0.0) + offset
    return settings


def _add_flag(group: argparse._ArgumentGroup, name: str, kind: type, text: str) -> None:
    flag, text = "--" + name.replace("_", "-"), text.replace("%", "%%")
    if kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    else:
        group.add_argument(flag, type=kind, metavar={int: "N", float: "X"}.get(kind), help=text)


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, offset = text.partition("=")
    try:
        return int(token), float(offset)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=OFFSET, got {text!r}") from None
