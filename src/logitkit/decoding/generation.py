"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any, Unpack, overload

from logitkit.checks import check_integer
from logitkit.decoding.continuation import Continuation
from logitkit.decoding.loop import decode
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply import Delta, ReplyOptions, split_reply_options
from logitkit.decoding.request import Request
from logitkit.decoding.result import Generation, Timings
from logitkit.decoding.sampling import make_sampler
from logitkit.decoding.speculation import Draft, DraftOptions, Speculation
from logitkit.decoding.stops import Stop
from logitkit.engine import Engine
from logitkit.sampler import Sampler
from logitkit.sampler.settings import SamplerOptions
from logitkit.sampler.verification import Rule


class GenerationOptions(SamplerOptions, ReplyOptions, total=False):
    """The keywords of `generate` and `stream`."""

    max_tokens: int | None
    stop: Stop
    seed: int | None
    draft: Draft
    draft_rule: Rule
    draft_length: int | None
    reuse_prompt: bool


class Stream(Iterator[str]):
    """The chunks of one continuation. None is empty; by the end they add up to its text."""

    def __init__(self, request: Request, continuations: list[Continuation]) -> None:
        self._continuations = continuations
        self._timings = Timings()
        self._chunks = decode(request, continuations, self._timings)

    def __next__(self) -> str:
        while not (text := self._next_delta().text):
            pass
        return text

    def with_reasoning(self) -> Iterator[Delta]:
        """Read the stream as (reasoning, text) pairs instead, to show a thought as it is made."""
        return iter(self._next_delta, None)

    def _next_delta(self) -> Delta:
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
        return self.generations[0]

    @property
    def generations(self) -> list[Generation]:
        """The same for each sample."""
        return [continuation.result(self._timings) for continuation in self._continuations]


def stream(engine: Engine, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
    """Like `generate`, but yield the text as it is made. The arguments are checked at once."""
    return _start(engine, prompt, 1, **options)


@overload
def generate(
    engine: Engine, prompt: Prompt, *, n: None = None, **options: Unpack[GenerationOptions]
) -> Generation: ...
@overload
def generate(
    engine: Engine, prompt: Prompt, *, n: int, **options: Unpack[GenerationOptions]
) -> list[Generation]: ...
def generate(
    engine: Engine, prompt: Prompt, *, n: int | None = None, **options: Unpack[GenerationOptions]
) -> Generation | list[Generation]:
    """Continue a text or a list of token ids, or answer a list of chat messages.

    It ends at an end token, at a `stop` string, after `max_tokens` or when the context is full.
    The text follows one of `json_schema`, `regex`, `choices`, `lark` and `grammar` (GBNF).
    A chat takes `tools`, `tool_choice`, `chat_template_kwargs`, `continue_final_message` and
    `reasoning_budget`. `seed`, `preset` and the settings are those of `Sampler`, and
    `dry_breakers` and `banned_sequences` may hold strings.
    The engine's cache is cleared first, but with `reuse_prompt` it keeps what the last call
    left of this prompt, which may change a seeded text unless the engine is invariant.
    `draft` is a smaller engine or "lookup", whose guesses are checked several at a time, by
    `draft_rule`. `draft_length` fixes their number in a round; by default it adapts.
    With `n`, it returns a list of that many samples, decoded together.
    An exception on the way, Ctrl-C included, carries the result so far as `.generation`.
    """
    chunks = _start(engine, prompt, 1 if n is None else check_integer("n", n, 1), **options)

    def result() -> Generation | list[Generation]:
        return chunks.generation if n is None else chunks.generations

    try:
        for _ in chunks:
            pass
    except BaseException as error:
        vars(error)["generation"] = result()
        raise
    return result()


def _start(
    engine: Engine,
    prompt: Prompt,
    count: int,
    /,
    *,
    max_tokens: int | None = None,
    stop: Stop = None,
    seed: int | None = None,
    draft: Draft = None,
    draft_rule: Rule = "coupled",
    draft_length: int | None = None,
    reuse_prompt: bool = False,
    **settings: Any,
) -> Stream:
    reply, settings = split_reply_options(settings)
    ends = settings.get("end_tokens")
    request = Request(engine, prompt, max_tokens, stop, ends, reuse_prompt, reply)
    drafts = DraftOptions(draft, draft_rule, draft_length)
    request.check_sequences("n", count)
    drafts.check(settings | reply, count)
    settings = request.sampler_settings(settings)

    def continuation(sampler: Sampler) -> Continuation:
        each = Continuation(request, sampler)
        if drafts.source is not None:  # The sampler's seed is settled only now.
            each.speculation = Speculation(drafts, request, sampler)
        return each

    first = continuation(make_sampler(engine, seed, settings))
    sequences = (i + (settings.get("sequence") or 0) for i in range(1, count))
    others = (
        make_sampler(engine, first.sampler.seed, settings | {"sequence": i}) for i in sequences
    )
    return Stream(request, [first, *map(continuation, others)])
