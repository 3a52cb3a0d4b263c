"""`logitkit generate`."""

import argparse
import io
import sys
from contextlib import closing

from logitkit.cli import options
from logitkit.decoding import Generation, Stream, stream
from logitkit.decoding.request import Prompt
from logitkit.engine import check_integer
from logitkit.sampler import Sampler

SUMMARY = "stream a model's answer to standard output"
_MAX_INPUT_CHARACTERS = 2**24


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("prompt", help="what to answer; - reads it from standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    form.add_argument("--system", metavar="TEXT", help="the chat's system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="end after N tokens")
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before TEXT (repeatable)"
    )
    parser.add_argument(
        "--stats", action="store_true", help="report the seed and the speed on standard error"
    )
    options.add_sampling_flags(parser)
    options.add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    settings = options.sampling_settings(arguments)
    Sampler(arguments.seed, **settings)
    check_integer("--max-tokens", arguments.max_tokens or 0, 0)
    prompt = _read_prompt(arguments)

    with closing(options.load_engine(arguments)) as engine:
        chunks = stream(
            engine,
            prompt,
            max_tokens=arguments.max_tokens,
            stop=arguments.stop,
            seed=arguments.seed,
            **settings,
        )
        try:
            _print(chunks)
        finally:
            if arguments.stats:
                print(_describe(chunks.generation), file=sys.stderr)
        if chunks.generation.finish_reason == "context":
            print(
                f"logitkit: cut short by the context of {engine.context_length} tokens (--n-ctx)",
                file=sys.stderr,
            )


def _read_prompt(arguments: argparse.Namespace) -> Prompt:
    text: str = arguments.prompt
    if text == "-":
        try:
            text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(_MAX_INPUT_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            raise ValueError(f"standard input is not UTF-8: {error}") from error
        if len(text) > _MAX_INPUT_CHARACTERS:
            raise ValueError(f"standard input has over {_MAX_INPUT_CHARACTERS} characters")
        # The newline that ends a file is no part of a question.
        text = text if arguments.raw else text.strip("\n")
    if arguments.raw:
        return text
    if not text.strip():
        raise ValueError("the prompt is empty")
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return [*system, {"role": "user", "content": text}]


def _print(chunks: Stream) -> None:
    """However the stream ends, all its text is written, and the last line is ended."""
    written = 0
    try:
        for chunk in chunks:
            written += len(chunk)
            _write(chunk)
    finally:
        text = chunks.generation.text
        _write(text[written:] + ("\n" if text and not text.endswith("\n") else ""))


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _describe(generation: Generation) -> str:
    return (
        f"seed {generation.seed}; "
        f"{len(generation.prompt_tokens)} prompt tokens in {generation.timings.prompt:.2f} s; "
        f"{len(generation.tokens)} tokens at {generation.tokens_per_second:.1f} a second; "
        f"finish reason: {generation.finish_reason}"
    )
