"""`logitkit gate`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Any, get_args

from logitkit.cli import models
from logitkit.cli.flags import add_flag
from logitkit.cli.terminal import printable, progress_bar, to_json, write
from logitkit.decoding.gate.checks import run_checks
from logitkit.decoding.gate.engines import DRAFT_LENGTH, checked_length, engine_generators
from logitkit.decoding.gate.plan import TESTS, Plan
from logitkit.decoding.gate.recorder import Progress
from logitkit.decoding.gate.report import Check, GateReport
from logitkit.engine import Engine
from logitkit.sampler.verification import Rule

SUMMARY = "test that drafting leaves a model's sampled text unchanged"

_EXIT_STATUS = {"fail": 1, "inconclusive": 3}
_PLAN_FLAGS: dict[str, tuple[type, str]] = {
    "temperature": (float, f"for same and hist (default: {Plan.temperature})"),
    "top_k": (int, "keep the N best tokens (default: all, but 40 in t0)"),
    "top_p": (float, "keep the best tokens that hold X (default: 1, but 0.9 in t0)"),
    "max_tokens": (int, f"tokens in a text of t0, tiny and same (default: {Plan.max_tokens})"),
    "seeds": (int, f"runs in each arm of hist (default: {Plan.seeds})"),
    "first_seed": (int, f"the first of hist's seeds (default: {Plan.first_seed})"),
    "positions": (int, f"tokens that hist compares (default: {Plan.positions})"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, invariant=True)
    parser.usage = f"%(prog)s TARGET --draft MODEL|lookup [{'|'.join(TESTS)}|all] [options]"
    parser.add_argument(
        "target", metavar="TARGET", help="a GGUF file, a folder or a Hugging Face repo"
    )
    # argparse fills an optional positional at once, and would refuse one that follows --draft.
    parser.add_argument(
        "test", choices=[*TESTS, "all"], default="all", help="which to run (default: all)"
    ).required = False

    group = parser.add_argument_group("drafting")
    group.add_argument(
        "--draft", required=True, metavar="MODEL", help="a model with TARGET's tokens, or lookup"
    )
    group.add_argument(
        "--rule",
        "--draft-rule",
        choices=get_args(Rule),
        default=Plan.rule,
        help="how drafts are verified; ratio leaves out same (default: %(default)s)",
    )
    add_flag(group, "draft_length", int, f"tokens in each draft (default: {DRAFT_LENGTH})")
    add_flag(group, "invariant", bool, "logits that batching leaves alone (default: on)")

    group = parser.add_argument_group("tests")
    prompt = group.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="the text to continue (default: built in)")
    prompt.add_argument(
        "--prompt-ids", dest="prompt", type=_parse_ids, metavar="ID,ID", help="the same, as tokens"
    )
    for name, (kind, text) in _PLAN_FLAGS.items():
        add_flag(group, name, kind, text)

    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print one line of JSON, at the end")
    add_flag(group, "progress", bool, "show a bar on standard error (default: if a terminal)")
    models.add_flags(parser)
    # TARGET is the first model, so --model has no default here.
    parser.add_argument_group("fusion as the target", conflict_handler="resolve").add_argument(
        "-m", "--model", action="append", help="a further model, to fuse with TARGET"
    )


def run(arguments: argparse.Namespace) -> None:
    # Mistakes that need no model are reported before one is downloaded.
    options = {name: getattr(arguments, name) for name in ("prompt", "rule", *_PLAN_FLAGS)}
    plan = Plan.checked(arguments.test, **options)
    draft_length = checked_length(arguments.draft_length)

    with ExitStack() as resources:
        target, draft = _load(arguments, resources)
        subject = engine_generators(target, draft, plan, draft_length)
        setup = {
            "target": target.name,
            "draft": draft if isinstance(draft, str) else draft.name,
            "invariant": target.invariant,
            "draft_length": draft_length,
        }
        if not arguments.json:
            _print(_heading(setup, plan, requested=arguments.invariant))
        checks: dict[str, Check] = {}
        try:
            with _progress(arguments.progress) as progress:
                for check in run_checks(subject, plan, progress):
                    checks[check.test] = check
                    if not arguments.json:
                        _print(str(check))
        finally:
            # An unfinished gate has no verdict, but its finished tests are not lost.
            verdict = GateReport(checks).verdict if len(checks) == len(plan.tests) else None
            if arguments.json:
                results = {name: asdict(check) for name, check in checks.items()}
                _print(to_json({"verdict": verdict, **setup, **asdict(plan), "checks": results}))
            elif verdict:
                _print(f"gate: {verdict}")
    if verdict in _EXIT_STATUS:
        sys.exit(_EXIT_STATUS[verdict])


def _load(arguments: argparse.Namespace, resources: ExitStack) -> tuple[Engine, Engine | str]:
    arguments.model = [arguments.target, *(arguments.model or ())]
    target = resources.enter_context(closing(models.load_engine(arguments)))
    if arguments.draft == "lookup":
        return target, "lookup"
    return target, resources.enter_context(closing(models.load_drafter(arguments, arguments.draft)))


def _heading(setup: dict[str, Any], plan: Plan, *, requested: bool) -> str:
    invariance = "turned on, and measured: it holds"
    if not setup["invariant"]:
        cause = "turned on, but it does not hold" if requested else "off"
        invariance = f"{cause}, so a correct rule may fail"
    return (
        f"target: {setup['target']}\n"
        f"draft: {setup['draft']}, {setup['draft_length']} tokens at a time, {plan.rule} rule\n"
        f"batch invariance: {invariance}"
    )


def _print(text: str) -> None:
    write(printable(text, keep="\n") + "\n")
    write("", flush=True)


@contextmanager
def _progress(shown: bool | None) -> Iterator[Progress]:
    """A bar for each test, gone before its result is printed."""

    with progress_bar("runs", shown) as bar:

        def advance(test: str, done: int, total: int) -> None:
            if done == 1:
                bar.set_description(test, refresh=False)
                bar.reset(total)
            bar.update()
            if done == total:
                bar.clear()

        yield advance


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(token) for token in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,504,3, got {text!r}") from None
