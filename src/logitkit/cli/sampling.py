"""Flags that say how to sample."""

import argparse
from collections.abc import Container, Mapping
from typing import Any

from logitkit.cli.flags import add_flag
from logitkit.kernels import STAGES
from logitkit.sampler.presets import PRESETS
from logitkit.sampler.settings import SCALARS


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, offset = text.partition("=")
    try:
        return int(token), float(offset)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=OFFSET, got {text!r}") from None


def _repeatable(flag: str, metavar: str, kind: object, text: str) -> tuple[str, dict[str, Any]]:
    text += " (repeatable)"
    return flag, {"action": "append", "type": kind, "metavar": metavar, "help": text}


# The flags of the settings that are no scalars.
_OTHER_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "preset": (
        "--preset",
        {"choices": list(PRESETS), "help": "use that library's order and scope of penalties"},
    ),
    "order": (
        "--order",
        {
            "type": lambda text: [stage.strip() for stage in text.split(",")],
            "metavar": "STAGE,...",
            "help": f"the order of the stages, from: {', '.join(STAGES)}",
        },
    ),
    "logit_bias": _repeatable(
        "--logit-bias", "ID=OFFSET", _parse_bias, "add OFFSET to a token's logit; -inf bans it"
    ),
    "banned_sequences": _repeatable("--ban", "TEXT", str, "ban the tokens that spell TEXT"),
    "dry_breakers": _repeatable(
        "--dry-breaker", "TEXT", str, 'ends a repeat for DRY, in place of newline, :, " and *'
    ),
    "penalty_exempt": _repeatable("--penalty-exempt", "ID", int, "a token that is not penalised"),
    "xtc_exempt": _repeatable("--xtc-exempt", "ID", int, "a token that XTC never drops"),
    "end_tokens": _repeatable("--end-token", "ID", int, "a further token that ends the text"),
}


def add_flags(
    group: argparse._ArgumentGroup, defaults: Mapping[str, object], without: Container[str] = ()
) -> None:
    """`defaults` are those to show, where they are not the library's."""
    for setting in SCALARS:
        if setting.scalar_type and setting.name not in without:
            default = defaults.get(setting.name, setting.default)
            shown = "" if default is None else f" (default: {default})"
            add_flag(group, setting.name, setting.scalar_type, setting.help + shown)
    for name, (flag, options) in _OTHER_FLAGS.items():
        if name not in without:
            group.add_argument(flag, dest=name, **options)
    group.add_argument(
        "--no-dry-breakers",
        dest="dry_breakers",
        action="store_const",
        const=[],
        help="nothing ends a repeat for DRY",
    )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = [*(setting.name for setting in SCALARS), *_OTHER_FLAGS]
    settings = {name: value for name in names if (value := vars(arguments).get(name)) is not None}
    for token, offset in settings.pop("logit_bias", ()):
        bias = settings.setdefault("logit_bias", {})
        bias[token] = bias.get(token, 0.0) + offset
    return settings
