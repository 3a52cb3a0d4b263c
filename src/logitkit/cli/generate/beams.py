"""`logitkit generate --beams`."""

import argparse
from typing import Any

from logitkit.cli.flags import add_flag
from logitkit.cli.replies import check_complete, public_fields
from logitkit.cli.terminal import to_json, write, write_texts
from logitkit.decoding.beam import Hypothesis, beam_search
from logitkit.decoding.beam.rules import Rules
from logitkit.decoding.prompt import Prompt
from logitkit.engine import Engine
from logitkit.sampler.beams import check_beam_settings

_STOPPING = {"true": True, "false": False, "never": "never"}
_OPTIONS: dict[str, tuple[type, str]] = {
    "results": (int, "how many hypotheses to print (default: 1)"),
    "length_penalty": (float, "the exponent of the length (default: 1, or 0.6 for gnmt)"),
    "diversity_penalty": (float, "what a token loses for each earlier group that took it"),
    "groups": (int, "groups of beams (default: one, or with a diversity penalty one a beam)"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("beam search", "the default temperature and cuts are off")
    group.add_argument("--beams", type=int, metavar="N", help="search with N beams; do not sample")
    for name, (kind, text) in _OPTIONS.items():
        add_flag(group, name, kind, text)
    group.add_argument("--length-form", choices=["transformers", "gnmt"], help="of the penalty")
    group.add_argument("--early-stopping", choices=list(_STOPPING), help="as in transformers")


def given_options(arguments: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The checked arguments of `beam_search`, or None without --beams."""
    names = [*_OPTIONS, "length_form", "early_stopping"]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.beams is None:
        for name in given:
            raise ValueError(f"--{name.replace('_', '-')} needs --beams")
        return None
    if arguments.samples is not None:
        raise ValueError("samples is no setting of beam search; did you mean --results?")
    check_beam_settings(settings | {"seed": arguments.seed, "stats": arguments.stats or None})
    given["early_stopping"] = _STOPPING[given.get("early_stopping", "false")]
    options = {"beams": arguments.beams, "results": 1, **given}
    Rules.checked(**options)
    return options


def run(engine: Engine, prompt: Prompt, options: dict[str, Any], *, as_json: bool) -> None:
    """However the search ends, the best so far are written."""
    found: list[Hypothesis] = []
    try:
        found = beam_search(engine, prompt, **options)
    except BaseException as error:
        found = getattr(error, "hypotheses", [])
        raise
    finally:
        if as_json:
            for each in found:
                fields = {
                    k: v for k, v in public_fields(each).items() if not k.endswith("_history")
                }
                write(to_json(fields) + "\n")
        else:
            write_texts([each.text for each in found])
    check_complete([each.finish_reason for each in found], options)
