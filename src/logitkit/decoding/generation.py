"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any, overload

from logitkit.decoding.drawing import make_sampler
from logitkit.decoding.loop import Continuation, decode
from logitkit.decoding.request import Prompt, Request, Stop
from logitkit.decoding.result import Generation, Timings
from logitkit.engine import Engine, JsonSchema, check_integer
from logitkit.sampler import Sampler


class Stream(Iterator[str]):
    """The chunks of one continuation. None is empty; by the end they add up to its text."""

    def __init__(self, request: Request, continuations: list[Continuation]) -> None:
        self._continuations = continuations
        self._timings = Timings()
        self._chunks = decode(request, continuations, self._timings)

    def __next__(self) -> str:
        try:
            return next(self._chunks)[1]
        except StopIteration:
            raise
        except Exception:
            for continuation in self._continuations:
                continuation.finish_reason = continuation.finish_reason or "error"
            raise

    @property
    def generation(self) -> Generation:
        """The result so far. Until the stream ends, its finish reason is "interrupted"."""
        return self._generations()[0]

    def _generations(self) -> list[Generation]:
        return [continuation.result(self._timings) for continuation in self._continuations]


def stream(
    engine: Engine,
    prompt: Prompt,
    *,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    grammar: str | None = None,
    json_schema: JsonSchema | None = None,
    **settings: Any,
) -> Stream:
    """Like `generate`, but yield the text as it is made. The arguments are checked at once."""
    return Stream(
        *_prepare(engine, prompt, None, max_tokens, stop, seed, grammar, json_schema, settings)
    )


@overload
def generate(engine: Engine, prompt: Prompt, *, n: None = None, **options: Any) -> Generation: ...
@overload
def generate(engine: Engine, prompt: Prompt, *, n: int, **options: Any) -> list[Generation]: ...
def generate(
    engine: Engine,
    prompt: Prompt,
    *,
    n: int | None = None,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    grammar: str | None = None,
    json_schema: JsonSchema | None = None,
    **settings: Any,
) -> Generation | list[Generation]:
    """Continue a text or a list of token ids, or answer a list of chat messages.

    It ends at an end token, at a `stop` string, after `max_tokens` or when the context is full.
    The text follows `grammar` (GBNF) or `json_schema`. `settings` are those of `Sampler`, and
    `dry_breakers` and `banned_sequences` may hold strings. The engine's cache is cleared first.
    With `n`, it returns a list of that many samples, decoded together.
    An exception on the way, Ctrl-C included, carries the result so far as `.generation`.
    """
    chunks = Stream(
        *_prepare(engine, prompt, n, max_tokens, stop, seed, grammar, json_schema, settings)
    )

    def result() -> Generation | list[Generation]:
        return chunks.generation if n is None else chunks._generations()

    try:
        for _ in chunks:
            pass
    except BaseException as error:
        vars(error)["generation"] = result()
        raise
    return result()


def _prepare(
    engine: Engine,
    prompt: Prompt,
    n: int | None,
    max_tokens: int | None,
    stop: Stop,
    seed: int | None,
    grammar: str | None,
    json_schema: JsonSchema | None,
    settings: dict[str, Any],
) -> tuple[Request, list[Continuation]]:
    end_tokens = settings.get("end_tokens")
    request = Request(engine, prompt, max_tokens, stop, () if end_tokens is None else end_tokens)
    request.check_sequences("n", count := 1 if n is None else check_integer("n", n, 1))
    settings = settings | {"end_tokens": request.final_tokens}

    def continuation(sampler: Sampler) -> Continuation:
        if grammar is None and json_schema is None:
            return Continuation(request, sampler)
        return Continuation(request, sampler, engine.grammar(grammar, json_schema=json_schema))

    first = continuation(make_sampler(engine, seed, settings))
    sequences = (i + (settings.get("sequence") or 0) for i in range(1, count))
    others = (
        make_sampler(engine, first.sampler.seed, settings | {"sequence": i}) for i in sequences
    )
    return request, [first, *map(continuation, others)]
