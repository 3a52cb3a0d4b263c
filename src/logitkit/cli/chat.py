"""`logitkit chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from typing import Any

from logitkit.cli import drafts, models, replies, sampling
from logitkit.cli.generate.output import describe
from logitkit.cli.inputs import read_lines, standard_input
from logitkit.cli.terminal import say
from logitkit.decoding.generation import stream
from logitkit.decoding.result import Generation
from logitkit.decoding.sampling import LLAMA_CPP_DEFAULTS, check_settings, with_llama_cpp_defaults
from logitkit.engine import Engine

SUMMARY = "hold a conversation in the terminal"
_HELP = "/clear starts anew, and /exit or Ctrl-D leaves. A line that ends in \\ goes on."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, beams=None)
    parser.epilog = _HELP
    parser.add_argument("--system", metavar="TEXT", help="the chat's system message")
    parser.add_argument(
        "--stats", action="store_true", help="report the seed and the speed on standard error"
    )
    replies.add_flags(parser)
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", type=int, metavar="N", help="repeat a run (default: a fresh seed)")
    sampling.add_flags(group, LLAMA_CPP_DEFAULTS, without=("logprobs", "final_logprobs"))
    drafts.add_flags(parser)
    models.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = with_llama_cpp_defaults(sampling.given_settings(arguments))
    check_settings(arguments.seed, settings)
    options = settings | replies.given_options(arguments)
    drafts.check_flags(arguments, options)
    options |= {name: getattr(arguments, name) for name in ("seed", "max_tokens", "stop")}
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    is_terminal = standard_input().isatty()

    with ExitStack() as resources:
        engine = resources.enter_context(closing(models.load_engine(arguments, 1)))
        options |= drafts.load_options(arguments, engine, resources)
        # A mistake in the options shows before the user has typed anything.
        stream(engine, [*system, {"role": "user", "content": "Hi"}], **options)
        if is_terminal:
            say(_HELP)
        messages: list[dict[str, Any]] = list(system)
        lines = _typed_lines() if is_terminal else read_lines(standard_input(), "standard input")
        for text in _messages(lines):
            if text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                messages = list(system)
                continue
            asked, results = [*messages, {"role": "user", "content": text}], list[Generation]()
            try:
                _answer(engine, asked, options, results, stats=arguments.stats)
            except (KeyboardInterrupt, ValueError) as error:
                if not is_terminal:
                    raise
                say(str(error) or "interrupted")
            if results:
                messages = [*asked, results[0].message]


def _answer(
    engine: Engine,
    messages: list[dict[str, Any]],
    options: dict[str, Any],
    results: list[Generation],
    *,
    stats: bool,
) -> None:
    replies.print_stream(stream(engine, messages, reuse_prompt=True, **options), results)
    if stats:
        print(describe(results[0]), file=sys.stderr)
    replies.check_complete([results[0].finish_reason], options)
    if results[0].finish_reason == "context":
        say(f"the context of {engine.context_length} tokens is full: /clear, or raise --n-ctx")


def _messages(lines: Iterator[str]) -> Iterator[str]:
    """A blank line is no message."""
    parts: list[str] = []
    for line in chain(lines, [""]):
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if (text := "\n".join(parts)).strip():
                yield text.strip("\n")
            parts = []


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` a history and editing keys.
    with suppress(EOFError):
        while True:
            yield input("> ")
    print(file=sys.stderr)
