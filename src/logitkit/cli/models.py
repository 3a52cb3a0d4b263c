"""Flags that choose a model."""

import argparse
from typing import Any

from logitkit.cli.flags import add_flag
from logitkit.engine import Engine
from logitkit.hosts import load

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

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


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        action="append",
        help=f"a GGUF file, a folder or a Hugging Face repo (default: {DEFAULT_MODEL})",
    )
    for name, (kind, text) in _LOAD_OPTIONS.items():
        add_flag(group, name, kind, text)


def names(arguments: argparse.Namespace) -> list[str]:
    return list(arguments.model or [DEFAULT_MODEL])


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _LOAD_OPTIONS}


def load_engine(arguments: argparse.Namespace) -> Engine:
    model, *others = names(arguments)
    if others:
        raise ValueError("--model was given more than once")
    return load(model, **load_options(arguments))
