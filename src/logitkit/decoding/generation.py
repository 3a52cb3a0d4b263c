"""`generate` and `stream`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar, Unpack, overload

from logitkit.checks import bounded_list
from logitkit.decoding.options import MAX_SAMPLES, GenerationOptions, Request, with_defaults
from logitkit.decoding.progress import Progress, reporting
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply.format import CHAT_ONLY
from logitkit.decoding.result import Generation
from logitkit.decoding.scheduling import QUEUE_LENGTH
from logitkit.decoding.streams import Scheduler, Stream, make_samples
from logitkit.engine import Engine

Key = TypeVar("Key")
Result = Generation | list[Generation]


class CallOptions(GenerationOptions, total=False):
    """The keywords of `generate` and `stream`."""

    reuse_prompt: bool


def stream(engine: Engine, prompt: Prompt | Request, **options: Unpack[CallOptions]) -> Stream:
    """Like `generate`, but yield the text as it is made. The arguments are checked at once."""
    scheduler, rest = _scheduler_for(engine, options)
    if with_defaults(prompt, rest)[1].get("n") is not None:
        raise TypeError("stream takes no n: use generate, or a Scheduler")
    return scheduler.add(prompt, **rest)


@overload
def generate(  # type: ignore[overload-overlap]  # A str is a sequence of prompts too.
    engine: Engine,
    prompt: Prompt | Request,
    *,
    n: None = None,
    progress: Progress = None,
    **options: Unpack[CallOptions],
) -> Generation: ...
@overload
def generate(  # type: ignore[overload-overlap]
    engine: Engine,
    prompt: Prompt | Request,
    *,
    n: int,
    progress: Progress = None,
    **options: Unpack[CallOptions],
) -> list[Generation]: ...
@overload
def generate(
    engine: Engine,
    prompt: Iterable[Prompt | Request],
    *,
    n: None = None,
    progress: Progress = None,
    **options: Unpack[CallOptions],
) -> list[Generation]: ...
@overload
def generate(
    engine: Engine,
    prompt: Iterable[Prompt | Request],
    *,
    n: int,
    progress: Progress = None,
    **options: Unpack[CallOptions],
) -> list[list[Generation]]: ...
def generate(
    engine: Engine,
    prompt: Any,
    *,
    n: int | None = None,
    progress: Progress = None,
    **options: Unpack[CallOptions],
) -> Any:
    """Continue a text or a list of token ids, or answer a list of chat messages.

    A list of such prompts is decoded together, and gives a list of results in the same order. A
    `Request` among them has options of its own. One that fails has the finish reason "error" and
    an `error`, and the others go on. `progress` is True for a bar, or a function of the number of
    prompts that are finished and their total.

    A text ends at an end token, at a `stop` string, after `max_tokens` or when the context is full.
    It follows one of `json_schema`, `regex`, `choices`, `lark` and `grammar` (GBNF).
    A chat takes `tools`, `tool_choice`, `chat_template_kwargs`, `continue_final_message` and
    `reasoning_budget`. `seed`, `preset` and the settings are those of `Sampler`, and
    `dry_breakers` and `banned_sequences` may hold strings.
    The engine's cache is cleared first, but with `reuse_prompt` it keeps what the last call
    left, which may change a seeded text unless the engine is invariant.
    `draft` is a smaller engine or "lookup", whose guesses are checked several at a time, by
    `draft_rule`. `draft_length` fixes their number in a round; by default it adapts.
    `explain=N` records what each stage of each draw did, with its N best candidates.
    With `n`, each prompt gives a list of that many samples.
    An exception on the way, Ctrl-C included, carries the result so far as `.generation`.

    In a chat, the role "developer" becomes "system" unless the template knows it, and a "tool"
    message or a template variable that the template would drop raises. A stream holds back all from
    the first tool call on until it ends. With `n`, sample i draws with `sequence=i`.
    """
    scheduler, defaults = _scheduler_for(engine, {**options, "n": n})
    prompts, is_batch = _read_prompts(prompt)
    if is_batch:
        check_shared_options(engine, defaults)
    results: dict[int, Result] = {}
    running: dict[Stream, int] = {}

    def result_of(index: int, outcome: Stream | Exception | None) -> Result:
        count = with_defaults(prompts[index], defaults)[1].get("n")
        if isinstance(outcome, Stream):
            return outcome.generation if count is None else outcome.generations
        nothing = Generation.without_text(engine.name, outcome)
        is_valid = type(count) is int and 0 < count <= MAX_SAMPLES
        return nothing if count is None else [nothing] * (count if is_valid else 1)

    def all_results() -> Any:
        results.update({index: result_of(index, each) for each, index in running.items()})
        ordered = [results.get(index) or result_of(index, None) for index in range(len(prompts))]
        return ordered if is_batch else ordered[0]

    errors: dict[int, Exception] = {}
    try:
        with reporting(progress, len(prompts), "prompts") as report:
            for index, outcome in run_all(scheduler, enumerate(prompts), defaults, running):
                results[index] = result_of(index, outcome)
                if error := outcome.error if isinstance(outcome, Stream) else outcome:
                    errors[index] = error
                    if not is_batch:
                        raise error
                report(1)
    except BaseException as error:
        vars(error)["generation"] = all_results()
        raise
    if errors:
        warnings.warn(
            f'{len(errors)} of {len(prompts)} prompts failed, and have the finish reason "error". '
            f"The first is prompt {min(errors)}: {errors[min(errors)]}",
            RuntimeWarning,
            stacklevel=2,
        )
    return all_results()


def run_all(
    scheduler: Scheduler,
    prompts: Iterable[tuple[Key, Prompt | Request] | None],
    defaults: Mapping[str, Any],
    running: dict[Stream, Key],
) -> Iterator[tuple[Key, Stream | Exception]]:
    """Each prompt's stream as it finishes, or why it could not start.

    The prompts are read as they are needed. At a None, all before it are finished first.
    """

    def step() -> Iterator[tuple[Key, Stream]]:
        for each in scheduler.step():
            if each.finished:
                yield running[each], each
                del running[each]

    for item in chain(prompts, [None]):
        while item is None and running:
            yield from step()
        if item is None:
            continue
        key, prompt = item
        try:
            running[scheduler.add(prompt, **defaults)] = key
        except Exception as error:
            yield key, error
        while scheduler.num_waiting >= QUEUE_LENGTH:
            yield from step()


def check_shared_options(engine: Engine, options: Mapping[str, Any]) -> None:
    """A mistake in the options of the call raises, and does not fail each prompt in turn."""
    shared = {name: value for name, value in options.items() if name not in CHAT_ONLY}
    make_samples(engine, [0], **shared)[0].stop()


def _scheduler_for(engine: Engine, options: Mapping[str, Any]) -> tuple[Scheduler, dict[str, Any]]:
    """With the other options. Any iterator among them is read now, as each prompt needs it."""
    rest: dict[str, Any] = {
        name: bounded_list(value, name) if isinstance(value, Iterator) else value
        for name, value in options.items()
    }
    return Scheduler(engine, reuse_prompt=rest.pop("reuse_prompt", False)), rest


def _read_prompts(given: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list."""
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | bytearray | Mapping):
        return [given], False
    items = bounded_list(given, "prompt")
    if not items or isinstance(items[0], Mapping | int) or not any(map(_is_prompt, items)):
        return [items], False
    if isinstance(given, set | frozenset):
        raise TypeError("the prompts must be a list, since results come in their order, got a set")
    return items, True


def _is_prompt(item: object) -> bool:
    return isinstance(item, Request | Iterable) and getattr(item, "ndim", None) != 0
