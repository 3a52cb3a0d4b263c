"""`logitkit generate --color`, `--top` and `--explain`."""

import argparse
from typing import Any

from logitkit.checks import check_integer
from logitkit.cli.score.figures import token_figures
from logitkit.cli.score.output import write_colored, write_tokens
from logitkit.cli.terminal import printable, write, write_texts
from logitkit.decoding.result import Generation
from logitkit.decoding.scoring import score
from logitkit.engine import Engine

_CANDIDATES = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("views", "these are printed when the answer is complete")
    group.add_argument("--color", action="store_true", help="show the answer, coloured by surprise")
    group.add_argument(
        "--top", type=int, metavar="N", help="list every token, and the N best there"
    )
    group.add_argument(
        "--explain", action="store_true", help="show what each stage did, for every token"
    )


def wanted(arguments: argparse.Namespace) -> list[str]:
    given = {
        "color": arguments.color,
        "top": arguments.top is not None,
        "explain": arguments.explain,
    }
    return [name for name, is_given in given.items() if is_given]


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Checks the flags, and gives the options of `generate` that they need."""
    others = [name for name in ("json", "input", "beams") if getattr(arguments, name)]
    if others and (views := wanted(arguments)):
        raise ValueError(f"--{views[0]} does not apply to --{others[0]}")
    if arguments.top is not None:
        check_integer("--top", arguments.top, 1)
    return {"explain": arguments.top or _CANDIDATES} if arguments.explain else {}


def check_against(engine: Engine, arguments: argparse.Namespace) -> None:
    if arguments.top is not None:
        check_integer("--top", arguments.top, 1, engine.vocab_size)


def _length_before_stop(engine: Engine, result: Generation, stops: list[str] | None) -> int:
    """The tokens also hold the stop string, which is no part of the answer."""
    whole = b"".join(map(engine.token_bytes, result.tokens)).decode(errors="replace")
    start = max((whole.rfind(result.text + stop) for stop in stops or ()), default=-1)
    return start + len(result.text) if result.finish_reason == "stop" and start >= 0 else len(whole)


def write_views(engine: Engine, result: Generation, arguments: argparse.Namespace) -> None:
    """The answer is scored afterwards, since asking for logprobs could change a constrained one."""
    scored = None
    if result.tokens and (arguments.color or arguments.top):
        scored = score(engine, result.tokens, result.prompt_tokens, arguments.top or 0)
    if scored and arguments.color:
        write_colored(scored, engine, _length_before_stop(engine, result, arguments.stop))
    else:
        write_texts([result.text])
        write("\n")
    if scored and arguments.top:
        write_tokens(token_figures(scored, engine))
    for step, explanation in enumerate(result.explanations):
        table = explanation or _forced(engine, result.tokens[step])
        write(printable(f"token {step + 1}\n{table}\n\n", keep="\n"))


def _forced(engine: Engine, token: int) -> str:
    text = engine.token_bytes(token, special=True).decode(errors="replace")
    return f"{text!r} was forced, and not drawn"
