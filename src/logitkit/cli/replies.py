"""What `logitkit generate` and `logitkit chat` share: the reply's form, and printing it."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from logitkit.checks import check_integer
from logitkit.cli.flags import add_flag
from logitkit.cli.inputs import read_file
from logitkit.cli.terminal import printable, write
from logitkit.decoding.reply import Answer
from logitkit.decoding.reply.format import CONSTRAINTS
from logitkit.decoding.result import Generation
from logitkit.decoding.streams import Stream
from logitkit.extras import needs_extra

_FROM_FILES = {
    "json_schema": ("JSON", "a JSON schema that the answer follows"),
    "lark": ("LARK", "a Lark grammar that the answer follows"),
    "grammar": ("GBNF", "a llama.cpp grammar that the answer follows"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, metavar="N", help="end after N tokens")
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before TEXT (repeatable)"
    )
    form = parser.add_argument_group("the answer's form").add_mutually_exclusive_group()
    for name, (metavar, text) in _FROM_FILES.items():
        flag = "--" + name.replace("_", "-")
        form.add_argument(flag, metavar=metavar, help=text)
        form.add_argument(f"{flag}-file", type=Path, metavar="FILE", help="the same, from a file")
    form.add_argument("--regex", help="a regular expression that the whole answer matches")
    form.add_argument(
        "--choice", dest="choices", action="append", metavar="TEXT", help="one answer (repeatable)"
    )
    chat = parser.add_argument_group("chat")
    add_flag(chat, "reasoning_budget", int, "close the model's thought after N tokens")
    chat.add_argument(
        "--chat-template-kwargs", metavar="JSON", help='such as {"enable_thinking": false}'
    )


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `ReplyOptions`, checked as far as that needs no model."""
    check_integer("--max-tokens", arguments.max_tokens or 0, 0)
    check_integer("--reasoning-budget", arguments.reasoning_budget or 0, 0)
    options = {name: getattr(arguments, name) for name in CONSTRAINTS}
    for name in _FROM_FILES:
        if file := getattr(arguments, f"{name}_file"):
            options[name] = read_file(file)
    options = {name: value for name, value in options.items() if value is not None}
    if options.keys() - {"grammar"}:
        with needs_extra("constraints"):
            from logitkit.constraints.compiling import check_form
        check_form(options)
    if arguments.reasoning_budget is not None:
        options["reasoning_budget"] = arguments.reasoning_budget
    if (text := arguments.chat_template_kwargs) is not None:
        try:
            options["chat_template_kwargs"] = dict(**json.loads(text))
        except (TypeError, ValueError, RecursionError):
            raise ValueError(f"--chat-template-kwargs is no JSON object: {text:.60}") from None
    return options


def print_stream(chunks: Stream, results: list[Generation]) -> None:
    """A thought goes to standard error. However the stream ends, its result is added."""
    written, is_thinking = 0, False
    try:
        for reasoning, chunk in chunks.with_reasoning():
            if reasoning or is_thinking:
                is_thinking = not chunk
                end = "" if is_thinking else "\n"
                print(printable(reasoning, "\n\t"), end=end, file=sys.stderr, flush=True)
            written += len(chunk)
            write(chunk, flush=True)
    finally:
        if is_thinking:
            print(file=sys.stderr)
        results.append(chunks.generation)
        text = results[-1].text
        write(text[written:] + ("\n" if text and not text.endswith("\n") else ""), flush=True)


def public_fields(answer: Answer) -> dict[str, Any]:
    """For JSON output. Only a line of `--input` can give a model tools."""
    fields = {
        k: v
        for k, v in vars(answer).items()
        if not k.startswith("_") and k not in ("tool_calls", "explanations")
    }
    return fields | {k: v for k, v in answer.message.items() if k == "tool_calls"}


def check_complete(reasons: Sequence[str], options: Mapping[str, Any]) -> None:
    """A script must not take half of a constrained answer for the whole."""
    causes = {"length": "--max-tokens", "context": "the context (--n-ctx)", "stop": "--stop"}
    if options.keys() & CONSTRAINTS:
        for reason in filter(causes.get, reasons):
            raise ValueError(f"the answer is incomplete: {causes[reason]} cut it short")
