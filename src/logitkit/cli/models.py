"""Flags that choose a model."""

import argparse
import warnings
from typing import Any

from logitkit.cli.flags import add_flag
from logitkit.cli.terminal import say
from logitkit.decoding.fusion import fuse
from logitkit.decoding.fusion.merging import Merger
from logitkit.engine import Engine
from logitkit.engines.loading import load

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LOAD_OPTIONS: dict[str, tuple[type, str]] = {
    "file": (str, "the GGUF file to take from the repo or folder"),
    "revision": (str, "the repo's branch, tag or commit"),
    "weight_type": (
        str,
        "q8_0 (default), f16 or f32; for transformers, f32 (default), bf16 or f16",
    ),
    "cache_dir": (str, "where conversions are kept (default: ~/.cache/logitkit)"),
    "n_ctx": (int, "tokens in the cache (default: room for four contexts of up to 4096)"),
    "max_sequences": (int, "texts that run together (default: 64, or as many as the job has)"),
    "n_batch": (int, "tokens evaluated in one pass (default: 512, or more on a GPU)"),
    "n_threads": (int, "threads (default: all usable cores for the prompt, then half)"),
    "n_gpu_layers": (int, "layers on the GPU (default: all, if there is one)"),
    "flash_attn": (bool, "use flash attention (default: where it is supported)"),
    "kv_type": (str, "the cache's type: f16 (default), f32, bf16 or q8_0"),
}


def add_flags(parser: argparse.ArgumentParser, *, fusion: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        action="append",
        help=f"a GGUF file, a folder or a Hugging Face repo (default: {DEFAULT_MODEL})",
    )
    for name, (kind, text) in _LOAD_OPTIONS.items():
        add_flag(group, name, kind, text)
    if fusion:
        group.add_argument(
            "--engine",
            action="append",
            choices=["llama.cpp", "transformers"],
            help="what runs the models; once, or once for each --model (default: llama.cpp)",
        )
        add_flag(group, "device", str, "for transformers: cpu (default), cuda or cuda:N")
        add_flag(group, "cuda_graphs", bool, "for transformers on a GPU (default: if it can)")
        add_flag(group, "compile", bool, "add torch.compile to those graphs (default: off)")
        _add_fusion_flags(parser)


def _add_fusion_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fusion", "repeat --model to fuse several models into one")
    group.add_argument(
        "--weights",
        type=_parse_weights,
        metavar="W,W",
        help="one for each model (default: equal); a negative one decodes by contrast",
    )
    group.add_argument(
        "--fusion-mode", choices=["logits", "probs"], help="what is averaged (default: logits)"
    )
    group.add_argument(
        "--plausibility",
        type=float,
        metavar="X",
        help="keep tokens with X times the first model's top probability "
        "(default: 0.1 with a negative weight or prompt, else off)",
    )
    group.add_argument("--fallback", action="store_true", help="go on without a model that fails")


def names(arguments: argparse.Namespace) -> list[str]:
    return list(arguments.model or [DEFAULT_MODEL])


def engine_at(arguments: argparse.Namespace, place: int) -> str | None:
    """The --engine of the --model at this place."""
    engines: list[str | None] = arguments.engine or [None]
    if len(engines) not in (1, len(names(arguments))):
        raise ValueError("give --engine once, or once for each --model")
    return engines[place % len(engines)]


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _LOAD_OPTIONS}


def load_model(
    arguments: argparse.Namespace, model: str, place: int = 0, sequences: int | None = None
) -> Engine:
    """`place` says which --model's engine it takes. Fewer `sequences` take a smaller cache."""
    more: dict[str, Any] = {"max_sequences": sequences} if arguments.max_sequences is None else {}
    more |= {name: getattr(arguments, name) for name in ("device", "cuda_graphs", "compile")}
    more["invariant"] = bool(getattr(arguments, "invariant", False))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(message)
        return load(model, engine=engine_at(arguments, place), **load_options(arguments) | more)


def load_drafter(arguments: argparse.Namespace, model: str) -> Engine:
    """It runs where the first --model does. Flags that pick that model's weights do not apply."""
    own = dict.fromkeys(["file", "revision", "weight_type", "invariant"])
    return load_model(argparse.Namespace(**vars(arguments) | own), model)


def load_engine(arguments: argparse.Namespace, sequences: int | None = None) -> Engine:
    """The model, or the fusion of several."""
    models, weights, mode = names(arguments), arguments.weights, arguments.fusion_mode
    guided = getattr(arguments, "negative_prompt", None) is not None
    plausibility = arguments.plausibility
    if len(models) == 1:
        if weights or mode or arguments.fallback:
            raise ValueError("--weights, --fusion-mode and --fallback need more than one --model")
        if plausibility is not None and not guided:
            raise ValueError("--plausibility needs more than one --model, or --negative-prompt")
        return load_model(arguments, models[0], 0, sequences)
    Merger.checked(len(models), weights, mode or "logits", plausibility)  # before any download
    return fuse(
        [load_model(arguments, model, place, sequences) for place, model in enumerate(models)],
        weights,
        mode or "logits",
        plausibility=plausibility,
        fallback=arguments.fallback,
    )


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected numbers such as 0.7,0.3, got {text!r}"
        ) from None
