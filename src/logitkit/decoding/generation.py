"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any

from logitkit.decoding.loop import Continuation, decode
from logitkit.decoding.request import Prompt, Request, Stop
from logitkit.decoding.result import Generation, Timings
from logitkit.engine import Engine
from logitkit.sampler import Sampler


class Stream(Iterator[str]):
    """The chunks of one continuation. None is empty; by the end they add up to its text."""

    def __init__(self, request: Request, sampler: Sampler) -> None:
        self._continuation = Continuation(request, sampler)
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
    **settings: Any,
) -> Stream:
    """Like `generate`, but yield the text as it is made. The arguments are checked at once."""
    sampler = Sampler(seed, **settings)
    return Stream(Request(engine, prompt, max_tokens, stop), sampler)


def generate(
    engine: Engine,
    prompt: Prompt,
    *,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    **settings: Any,
) -> Generation:
    """Continue a text or a list of token ids, or answer a list of chat messages.

    It ends at an end token, at a `stop` string, after `max_tokens` or when the context is full.
    `settings` are the sampler's (`temperature`, `top_p`, ...). The engine's cache is cleared first.
    An exception on the way, Ctrl-C included, carries the result so far as `.generation`.
    """
    chunks = stream(engine, prompt, max_tokens=max_tokens, stop=stop, seed=seed, **settings)
    try:
        for _ in chunks:
            pass
    except BaseException as error:
        vars(error)["generation"] = chunks.generation
        raise
    return chunks.generation
