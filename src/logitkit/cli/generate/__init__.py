"""`logitkit generate`."""

import argparse
import sys
from contextlib import ExitStack, closing
from typing import Any

from logitkit.checks import check_integer
from logitkit.cli import drafts, models, replies, sampling
from logitkit.cli.generate import batch, beams, views
from logitkit.cli.generate.output import as_fields, describe
from logitkit.cli.generate.prompts import as_prompt, checked_text
from logitkit.cli.inputs import read_text, standard_input
from logitkit.cli.terminal import say, to_json, write, write_texts
from logitkit.decoding.fusion import fuse
from logitkit.decoding.generation import generate, stream
from logitkit.decoding.options import MAX_SAMPLES
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.result import Generation
from logitkit.decoding.sampling import LLAMA_CPP_DEFAULTS, check_settings, with_llama_cpp_defaults
from logitkit.engine import MAX_SEQUENCES, Engine

SUMMARY = "stream a model's answer to standard output, or answer a file of prompts"
_DEFAULT_GUIDANCE = 1.5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, usage_error=parser.error)
    parser.add_argument("prompt", nargs="?", help="what to answer; - reads it from standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    form.add_argument("--system", metavar="TEXT", help="the chat's system message")
    parser.add_argument(
        "--negative-prompt", metavar="TEXT", help="steer away from the answer to TEXT"
    )
    parser.add_argument(
        "--guidance",
        type=float,
        metavar="X",
        help=f"how far; 1 is not at all (default: {_DEFAULT_GUIDANCE})",
    )
    parser.add_argument(
        "--stats", action="store_true", help="report the seed and the speed on standard error"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the whole result as JSON, when it is complete"
    )
    views.add_flags(parser)
    batch.add_flags(parser)
    replies.add_flags(parser)
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, metavar="N", help="repeat a run (default: a fresh seed)")
    group.add_argument("--samples", type=int, metavar="N", help="draw N answers at once")
    sampling.add_flags(group, LLAMA_CPP_DEFAULTS)
    drafts.add_flags(parser)
    beams.add_flags(parser)
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    batch.check_flags(arguments)
    settings = sampling.given_settings(arguments)
    forms = replies.given_options(arguments) | views.given_options(arguments)
    search = beams.given_options(arguments, settings)
    if search is None:
        settings = with_llama_cpp_defaults(settings)
    check_settings(arguments.seed, settings)
    if "logprobs" in settings and not arguments.json and arguments.input is None:
        raise ValueError("--logprobs needs --json, which prints them")
    samples = 1 if arguments.samples is None else arguments.samples
    check_integer("--samples", samples, 1, MAX_SAMPLES)
    if arguments.guidance is not None and arguments.negative_prompt is None:
        raise ValueError("--guidance needs --negative-prompt")
    drafts.check_flags(arguments, settings | forms)
    slots = 1 if arguments.negative_prompt is None else 2
    most = (MAX_SEQUENCES - bool(arguments.invariant)) // slots
    width = check_integer("--beams", arguments.beams, 1, most) if arguments.beams else samples
    settings |= forms | {"max_tokens": arguments.max_tokens, "stop": arguments.stop}

    with ExitStack() as resources:
        many = None if arguments.input is None else batch.Batch(arguments, resources)
        prompt = "" if many else _read_prompt(arguments)
        sequences = None if many else slots * min(width, most)
        loaded = resources.enter_context(closing(models.load_engine(arguments, sequences)))
        engine = _guided(loaded, arguments)
        views.check_against(engine, arguments)
        if search is not None:
            return beams.run(engine, prompt, settings | search, as_json=arguments.json)
        settings |= drafts.load_options(arguments, engine, resources) | {"seed": arguments.seed}
        if many:
            return many.run(engine, settings | {"n": arguments.samples})
        return _sample(engine, prompt, settings, arguments)


def _sample(
    engine: Engine, prompt: Prompt, options: dict[str, Any], arguments: argparse.Namespace
) -> None:
    """However it ends, the text so far is written."""
    results: list[Generation] = []
    has_views = bool(views.wanted(arguments))
    streaming = arguments.samples is None and not arguments.json and not has_views
    shown = 0
    try:
        if streaming:
            replies.print_stream(stream(engine, prompt, **options), results)
        else:
            results = generate(engine, prompt, n=arguments.samples or 1, **options)
        for result in results if has_views else ():
            write("---\n" if shown else "")
            views.write_views(engine, result, arguments)
            shown += 1
    except BaseException as error:
        results = getattr(error, "generation", results)
        raise
    finally:
        if arguments.json:
            write("".join(to_json(as_fields(result, engine)) + "\n" for result in results))
        elif not streaming:
            write_texts([result.text for result in results[shown:]])
        for result in results if arguments.stats else ():
            print(describe(result), file=sys.stderr)
    for reason in dict.fromkeys(reason for result in results for reason in result.fallbacks):
        say(f"went on without a model: {reason}")
    replies.check_complete([result.finish_reason for result in results], options)
    if any(result.finish_reason == "context" for result in results):
        say(f"cut short by the context of {engine.context_length} tokens (--n-ctx)")


def _guided(engine: Engine, arguments: argparse.Namespace) -> Engine:
    if arguments.negative_prompt is None:
        return engine
    scale = _DEFAULT_GUIDANCE if arguments.guidance is None else arguments.guidance
    return fuse(
        [engine, engine],
        [scale, 1 - scale],
        plausibility=arguments.plausibility,
        prompts=[None, as_prompt(arguments.negative_prompt, arguments)],
    )


def _read_prompt(arguments: argparse.Namespace) -> Prompt:
    text: str = arguments.prompt
    if text == "-":
        text = read_text(standard_input(), "standard input")
        # The newline that ends a file is no part of a question.
        text = text if arguments.raw else text.strip("\n")
    return as_prompt(checked_text(text, arguments), arguments)
