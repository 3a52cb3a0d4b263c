"""`logitkit generate`."""

import argparse
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from logitkit.checks import check_integer
from logitkit.cli import beams, drafts, models, replies, sampling
from logitkit.cli.inputs import read_text, standard_input
from logitkit.cli.terminal import say, to_json, write, write_texts
from logitkit.decoding.fusion import fuse
from logitkit.decoding.generation import generate, stream
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.result import Generation
from logitkit.decoding.sampling import check_settings
from logitkit.engine import MAX_SEQUENCES, Engine, Tokenizer
from logitkit.sampler import Logprobs

SUMMARY = "stream a model's answer to standard output"
_DEFAULT_GUIDANCE = 1.5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("prompt", help="what to answer; - reads it from standard input")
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
    replies.add_flags(parser)
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, metavar="N", help="repeat a run (default: a fresh seed)")
    group.add_argument("--samples", type=int, metavar="N", help="draw N answers at once")
    sampling.add_flags(group, sampling.DEFAULTS)
    drafts.add_flags(parser)
    beams.add_flags(parser)
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    settings = sampling.given_settings(arguments)
    forms = replies.given_options(arguments)
    search = beams.given_options(arguments, settings)
    if search is None:
        settings = sampling.with_defaults(settings)
    check_settings(arguments.seed, settings)
    if "logprobs" in settings and not arguments.json:
        raise ValueError("--logprobs needs --json, which prints them")
    samples = 1 if arguments.samples is None else check_integer("--samples", arguments.samples, 1)
    if arguments.guidance is not None and arguments.negative_prompt is None:
        raise ValueError("--guidance needs --negative-prompt")
    drafts.check_flags(arguments, settings | forms, samples)
    slots = 1 if arguments.negative_prompt is None else 2
    flag = "--beams" if arguments.beams else "--samples"
    sequences = slots * check_integer(flag, arguments.beams or samples, 1, MAX_SEQUENCES // slots)
    prompt = _read_prompt(arguments)
    settings |= {"max_tokens": arguments.max_tokens, "stop": arguments.stop}

    with ExitStack() as resources:
        loaded = resources.enter_context(closing(models.load_engine(arguments, sequences)))
        engine = _guided(loaded, arguments)
        if search is None:
            settings |= drafts.load_options(arguments, engine, resources)
            _sample(engine, prompt, settings | forms | {"seed": arguments.seed}, arguments)
        else:
            beams.run(engine, prompt, settings | forms | search, as_json=arguments.json)


def _sample(
    engine: Engine, prompt: Prompt, options: dict[str, Any], arguments: argparse.Namespace
) -> None:
    """However it ends, the text so far is written."""
    results: list[Generation] = []
    streaming = arguments.samples is None and not arguments.json
    try:
        if streaming:
            replies.print_stream(stream(engine, prompt, **options), results)
        else:
            results = generate(engine, prompt, n=arguments.samples or 1, **options)
    except BaseException as error:
        results = getattr(error, "generation", results)
        raise
    finally:
        if arguments.json:
            write("".join(_as_json(result, engine) + "\n" for result in results))
        elif not streaming:
            write_texts([result.text for result in results])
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
        prompts=[None, _as_prompt(arguments.negative_prompt, arguments)],
    )


def _read_prompt(arguments: argparse.Namespace) -> Prompt:
    text: str = arguments.prompt
    if text == "-":
        text = read_text(standard_input(), "standard input")
        # The newline that ends a file is no part of a question.
        text = text if arguments.raw else text.strip("\n")
    if not arguments.raw and not text.strip():
        raise ValueError("the prompt is empty")
    return _as_prompt(text, arguments)


def _as_prompt(text: str, arguments: argparse.Namespace) -> Prompt:
    if arguments.raw:
        return text
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return [*system, {"role": "user", "content": text}]


def _as_json(result: Generation, tokenizer: Tokenizer) -> str:
    logprobs = [_describe_logprobs(entry, tokenizer) for entry in result.logprobs]
    fields = {"timings": asdict(result.timings), "logprobs": logprobs}
    return to_json(
        replies.public_fields(result) | fields | {"drafting": drafts.as_fields(result.drafting)}
    )


def _describe_logprobs(entry: Logprobs, tokenizer: Tokenizer) -> dict[str, Any]:
    def entry_of(token: int, logprob: float) -> dict[str, Any]:
        text = tokenizer.token_bytes(token, special=True).decode(errors="replace")
        return {"token": int(token), "text": text, "logprob": logprob}

    top = list(map(entry_of, entry.top_ids, entry.top_logprobs))
    return entry_of(entry.token, entry.logprob) | {"rank": entry.rank, "top": top}


def describe(generation: Generation) -> str:
    return (
        f"seed {generation.seed}; "
        f"{len(generation.prompt_tokens)} prompt tokens in {generation.timings.prompt:.2f} s; "
        f"{len(generation.tokens)} tokens at {generation.tokens_per_second:.1f} a second; "
        f"{' + '.join(generation.models)} ({generation.method}); "
        f"{drafts.describe(generation.drafting)}"
        f"finish reason: {generation.finish_reason}"
    )
