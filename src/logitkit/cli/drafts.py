"""`logitkit generate --draft`."""

import argparse
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, get_args

from logitkit.cli import models
from logitkit.cli.flags import add_flag
from logitkit.cli.terminal import say
from logitkit.decoding.result import Drafting
from logitkit.decoding.speculation import DraftOptions
from logitkit.engine import Engine
from logitkit.sampler.verification import Rule


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculative decoding")
    group.add_argument(
        "--draft", metavar="MODEL|lookup", help="guess ahead with a smaller model, or by copying"
    )
    group.add_argument(
        "--draft-rule",
        choices=get_args(Rule),
        help="what accepts a guess (default: coupled, which keeps the text of plain sampling)",
    )
    add_flag(group, "draft_length", int, "guesses in each round (default: as many as pay)")
    add_flag(group, "invariant", bool, "logits that batching leaves alone (default: with --draft)")


def check_flags(arguments: argparse.Namespace, settings: dict[str, Any]) -> None:
    """It also settles `arguments.invariant`."""
    if arguments.draft is None:
        if arguments.draft_rule or arguments.draft_length is not None:
            raise ValueError("--draft-rule and --draft-length need --draft")
        return
    if arguments.beams is not None:
        raise ValueError("--draft does not apply to --beams")
    rule: Rule = arguments.draft_rule or "coupled"
    DraftOptions(arguments.draft, rule, arguments.draft_length).check(settings)
    if arguments.invariant is None:
        arguments.invariant = True
        say("--draft turns on --invariant (--no-invariant leaves it off)")


def load_options(
    arguments: argparse.Namespace, target: Engine, resources: ExitStack
) -> dict[str, Any]:
    """The arguments of `generate`."""
    if (draft := arguments.draft) is None:
        return {}
    if draft != "lookup":
        draft = resources.enter_context(closing(models.load_drafter(arguments, draft)))
    rule = arguments.draft_rule or "coupled"
    if rule == "coupled" and not target.invariant:
        say("without invariant logits, the text may differ from that of a run without --draft")
    return {"draft": draft, "draft_rule": rule, "draft_length": arguments.draft_length}


def as_fields(drafting: Drafting | None) -> dict[str, Any] | None:
    if drafting is None:
        return None
    rates = {"acceptance": drafting.acceptance, "tokens_per_call": drafting.tokens_per_call}
    return asdict(drafting) | rates


def describe(drafting: Drafting | None) -> str:
    if drafting is None:
        return ""
    return (
        f"{drafting.accepted} of {drafting.proposed} draft tokens accepted "
        f"({drafting.acceptance:.0%}), {drafting.tokens_per_call:.2f} tokens a target call; "
    )
