"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any

from logitkit.decoding.drawing import make_sampler
from logitkit.decoding.loop import Continuation, decode
from logitkit.decoding.request import Prompt, Request, Stop
from logitkit.decoding.result import Generation, Timings
from logitkit.engine import Engine, Grammar, JsonSchema
from logitkit.sampler import Sampler


class Stream(Iterator[str]):
    """The chunks of one continuation. None is empty; by the end they add up to its text."""

    def __init__(self, request: Request, sampler: Sampler, grammar: Grammar | None) -> None:
        self._continuation = Continuation(request, sampler, grammar)
        self._timings = Timings()
        self._chunks = decode(request, [self._continuation], self._timings)

    def __next__(self) -> str:
        try:
            return next(self._chunks)[1]
        except StopIteration:
            raise
        except Exception:
            self._continuation.finish_reason = "error"
            raise

    @property
    def generation(self) -> Generation:
        """The result so far. Until the stream ends, its finish reason is "interrupted"."""
        return self._continuation.result(self._timings)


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
    end_tokens = settings.get("end_tokens")
    request = Request(engine, prompt, max_tokens, stop, () if end_tokens is None else end_tokens)
    sampler = make_sampler(engine, seed, settings | {"end_tokens": request.final_tokens})
    if grammar is None and json_schema is None:
        return Stream(request, sampler, None)
    return Stream(request, sampler, engine.grammar(grammar, json_schema=json_schema))


def generate(
    engine: Engine,
    prompt: Prompt,
    *,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    grammar: str | None = None,
    json_schema: JsonSchema | None = None,
    **settings: Any,
) -> Generation:
    """Continue a text or a list of token ids, or answer a list of chat messages.

    It ends at an end token, at a `stop` string, after `max_tokens` or when the context is full.
    The text follows `grammar` (GBNF) or `json_schema`. `settings` are those of `Sampler`, and
    `dry_breakers` and `banned_sequences` may hold strings. The engine's cache is cleared first.
    An exception on the way, Ctrl-C included, carries the result so far as `.generation`.
    """
    chunks = stream(
        engine,
        prompt,
        max_tokens=max_tokens,
        stop=stop,
        seed=seed,
        grammar=grammar,
        json_schema=json_schema,
        **settings,
    )
    try:
        for _ in chunks:
            pass
    except BaseException as error:
        vars(error)["generation"] = chunks.generation
        raise
    return chunks.generation
