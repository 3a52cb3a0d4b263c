"""The protocol between decoding methods and the engines that run models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from logitkit.checks import bounded_list, check_integer, check_tokens
from logitkit.kernels import Rows
from logitkit.kernels.head import TiledHead
from logitkit.sampler import BatchSampler

Message = Mapping[str, Any]
Tool = Mapping[str, Any]
JsonSchema = Mapping[str, Any] | str | type[Any]
"""A dict, JSON text, or the class of a pydantic model."""

MAX_SEQUENCES = 256
MAX_SLOT_LENGTH = 2**16
"""The scheduler draws for a longer text in a slot of its own, which grows."""
MAX_GRAMMAR_CHARACTERS = 2**22
LONGEST_DRAFT = 16
"""Invariance is measured for batches of a token and up to this many more."""


class UnencodableError(ValueError):
    """A text has a character that the vocabulary has no tokens for."""


class UnusedToolsError(ValueError):
    """A chat was given tools, and the model's template would not show them."""


class ChatOptions(TypedDict, total=False):
    """How messages become a prompt."""

    tools: Sequence[Tool] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


class Feed(NamedTuple):
    """Tokens to append to one sequence. The last `outputs` of them get a row of logits."""

    sequence: int
    tokens: Sequence[int]
    outputs: int = 1


class Grammar(Protocol):
    """Where one text stands in a grammar."""

    def allowed(self, tokens: NDArray[np.int64] | None, /) -> NDArray[np.bool_]:
        """Which of these tokens may come next; None asks about the whole vocabulary."""

    def accept(self, token: int) -> None:
        """Move past a token. One that is not allowed raises, and changes nothing."""


class Tokenizer(Protocol):
    """The part of an engine that knows its tokens."""

    @property
    def vocab_size(self) -> int:
        """The number of real tokens; rows may be padded beyond it."""

    @property
    def end_tokens(self) -> frozenset[int]: ...

    def tokenize(self, text: str, *, start: bool = True, special: bool = False) -> list[int]:
        """`start` adds what the model expects before a text; `special` reads special tokens."""

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """What the token adds to a text. Special tokens add nothing unless `special`."""


@runtime_checkable
class Engine(Tokenizer, Protocol):
    """A model with a cache of numbered token sequences. One thread uses it at a time.

    Bad arguments raise before anything changes. However a call ends, Ctrl-C included, `tokens`
    tells what the cache holds.

    An engine may also have `detokenize`, `bos_token`, `eos_token`, `suppressed_tokens`, and
    `cache_size`, which is the tokens that all sequences hold together. The protocols `Pipelined`,
    `Captured` and `Headed` in `logitkit.engine` describe further methods that save time.
    """

    @property
    def name(self) -> str: ...

    @property
    def context_length(self) -> int:
        """The most tokens that one sequence holds."""

    @property
    def max_sequences(self) -> int:
        """Sequences are numbered from 0 up to this."""

    @property
    def max_outputs(self) -> int:
        """The most rows that one `feed` returns."""

    @property
    def size(self) -> int:
        """The bytes of its weights, by which the cost of a step is judged without a clock."""

    @property
    def invariant(self) -> bool:
        """Whether logits were measured not to depend on the batch, or on how it is fed."""

    @property
    def version(self) -> int:
        """Grows whenever the cache changes, so that a paused loop can tell that it has."""

    def tokenize_chat(
        self, messages: Sequence[Message], **options: Unpack[ChatOptions]
    ) -> list[int]:
        """The prompt for the assistant's next turn. The messages' text stays text."""

    def grammar(self, gbnf: str | None = None, *, json_schema: JsonSchema | None = None) -> Grammar:
        """The start of a text that follows a GBNF grammar or a JSON schema."""

    def tokens(self, sequence: int) -> Sequence[int]:
        """A copy of what the cache holds for this sequence."""

    def feed(self, feeds: Sequence[Feed]) -> Rows:
        """Append any number of tokens to many sequences at once, one `Feed` for each.

        The rows are in the order of `feeds`, and expire at the next `feed` and at `close`.
        """

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`."""

    def truncate(self, sequence: int, length: int) -> int:
        """Keep the first `length` tokens, and return how many were kept.

        A model that cannot step back that far keeps fewer, and the caller feeds the rest again:
        a recurrent one, or one whose sliding window has moved on.
        """

    def close(self) -> None:
        """Release the model. Using the engine afterwards raises; closing again does nothing."""


class LoadedEngine(Engine, Protocol):
    """What logitkit's own engines add, and decoding does not need."""

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The text of these tokens. Special tokens add nothing unless `special`."""


@runtime_checkable
class Pipelined(Protocol):
    """What an Engine with rows on a device may add, so that the device never waits for the host."""

    def read_ahead(self, sequences: Sequence[int], tokens: Any) -> list[int]:
        """Queue the pass for a device array of one new token a sequence, and then read the array.

        Earlier rows expire, but the cache and `version` stay as they are. The next `feed` takes
        that pass's row for each sequence that gets just its token, and discards the others.
        """


@runtime_checkable
class Captured(Protocol):
    """What a Pipelined engine may add, to make the draw and the next pass one CUDA graph."""

    @property
    def batch_sampler(self) -> BatchSampler | None:
        """It has a slot for each sequence, of the same number."""

    def draw_ahead(self, sequences: Sequence[int], rows: Rows) -> list[int] | None:
        """Draw for each sequence from its row of the last `feed`, and go on as `read_ahead`.

        None says that this pass cannot be captured, and that nothing was drawn.
        """


@runtime_checkable
class Headed(Protocol):
    """What an Engine may add, so that many positions are scored without storing their logits."""

    def output_head(self) -> TiledHead | None:
        """What turns `feed_hidden`'s states into `feed`'s logits; None if no head does that now."""

    def feed_hidden(self, feeds: Sequence[Feed]) -> Any:
        """As `feed`, but returns the normalised hidden states, [output, feature], to keep."""


def suppressed_tokens_of(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that a model must never generate. An engine may list them as this attribute."""
    return frozenset(getattr(tokenizer, "suppressed_tokens", ()))


def cache_size_of(engine: Engine) -> int:
    """The tokens that all sequences hold together. An engine may give more as this attribute."""
    return getattr(engine, "cache_size", engine.context_length)


def own_prompt_length_of(engine: Engine) -> int:
    """The room in each sequence that a fusion's members take for prompts of their own."""
    return getattr(engine, "own_prompt_length", 0)


def why_eager_of(engine: Engine) -> str | None:
    """Why an engine on a GPU runs without CUDA graphs. It may say so as this attribute."""
    return getattr(engine, "why_eager", None)


def fallbacks_of(engine: Engine) -> Sequence[str]:
    """Why any of a fusion's members are left out now."""
    return getattr(engine, "fallbacks", ())


def check_engine(engine: object) -> None:
    if not isinstance(engine, Engine):
        raise TypeError(f"expected an engine from logitkit.load, got {type(engine).__name__}")


def check_tools(tools: Iterable[Tool]) -> list[Tool]:
    """The tools as a new list, each with its "function", as the OpenAI API has them."""
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise TypeError(f"tools must be a list of dicts, got {type(tools).__name__}")
    checked: dict[str, Tool] = {}
    for index, tool in enumerate(bounded_list(tools, "tools")):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise TypeError(f"tool {index} must be a dict whose 'function' has a 'name'")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise TypeError(f"the 'parameters' of tool {name!r} must be a dict")
        if name in checked:
            raise ValueError(f"two tools are named {name!r}")
        checked[name] = {"type": "function", "function": function}
    return list(checked.values())


def check_feeds(engine: Engine, feeds: Sequence[Feed], lengths: Sequence[int]) -> list[Feed]:
    """`feeds` as new ones that fit the engine, whose sequences hold `lengths` tokens."""
    checked: dict[int, Feed] = {}
    for feed in feeds:
        if not isinstance(feed, Feed):
            raise TypeError(f"feeds must be a list of Feed, got {feed!r} in it")
        sequence = check_integer("sequence", feed.sequence, 0, engine.max_sequences - 1)
        tokens = check_tokens(feed.tokens, engine.vocab_size)
        if sequence in checked:
            raise ValueError(f"sequence {sequence} is fed twice in one call")
        if not tokens:
            raise ValueError(f"the feed for sequence {sequence} has no tokens")
        if (length := lengths[sequence] + len(tokens)) > engine.context_length:
            raise ValueError(
                f"sequence {sequence} would have {length} tokens, "
                f"but the context holds {engine.context_length}"
            )
        outputs = check_integer("outputs", feed.outputs, 0, len(tokens))
        checked[sequence] = Feed(sequence, tokens, outputs)
    if not checked:
        raise ValueError("there is nothing to feed")
    total = sum(feed.outputs for feed in checked.values())
    check_integer("the outputs of one feed call", total, 0, engine.max_outputs)
    return list(checked.values())


def clear_cache(engine: Engine) -> None:
    """Logits depend on how the cache was filled, so reusing it would change a seeded text."""
    for sequence in range(engine.max_sequences):
        engine.truncate(sequence, 0)
