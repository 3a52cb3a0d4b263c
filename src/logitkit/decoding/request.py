"""A prompt and the rules that end its continuations, checked against an engine."""

from collections.abc import Iterable, Mapping, Sequence

from logitkit.checks import bounded_list, check_bool, check_integer, check_tokens
from logitkit.decoding.result import FinishReason
from logitkit.decoding.stops import Stop, stop_strings, stop_tokens
from logitkit.decoding.text import TextStream
from logitkit.decoding.token_text import puts_space_before_texts
from logitkit.engine import Engine, Message, check_engine

Prompt = str | Sequence[int] | Sequence[Message]


class Request:
    """What all continuations of one prompt have in common."""

    def __init__(
        self,
        engine: Engine,
        prompt: Prompt,
        max_tokens: int | None,
        stop: Stop,
        end_tokens: Iterable[int] | None = None,
        reuse_prompt: bool = False,
    ) -> None:
        check_engine(engine)
        check_bool("reuse_prompt", reuse_prompt)
        self.engine, self.reuse_prompt = engine, reuse_prompt
        self.prompt, is_chat = tokenize_prompt(engine, prompt)
        if not self.prompt:
            raise ValueError("the prompt is empty: the model needs a token to continue from")
        self._room = engine.context_length - len(self.prompt)
        if self._room < 1:
            raise ValueError(
                f"the prompt has {len(self.prompt)} tokens, which leaves no room in a context of "
                f"{engine.context_length}: shorten it, or load the model with a larger n_ctx"
            )
        self.max_tokens = None if max_tokens is None else check_integer("max_tokens", max_tokens, 0)
        self._stop_strings = stop_strings(stop)
        self._stop_tokens = stop_tokens(engine, self._stop_strings)
        further = () if end_tokens is None else end_tokens
        self._end_tokens = engine.end_tokens.union(
            check_tokens(further, engine.vocab_size, "end_tokens")
        )
        starts_a_text = is_chat or not any(map(engine.token_bytes, self.prompt))
        self._strip_space = starts_a_text and puts_space_before_texts(engine)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens after which none comes."""
        return sorted(self._end_tokens | self._stop_tokens)

    @property
    def token_limit(self) -> int:
        return self._room if self.max_tokens is None else min(self.max_tokens, self._room)

    @property
    def has_stop_strings(self) -> bool:
        return bool(self._stop_strings)

    def is_stop_token(self, token: int) -> bool:
        return token in self._end_tokens or token in self._stop_tokens

    def check_sequences(self, name: str, count: int) -> None:
        if count > (most := min(self.engine.max_sequences, self.engine.max_outputs)):
            raise ValueError(
                f"{name} is {count}, but {self.engine.name} runs at most {most} sequences at once: "
                "load it with a larger max_sequences"
            )

    def text_stream(self) -> TextStream:
        return TextStream(self._stop_strings, strip_space=self._strip_space)

    def piece(self, token: int) -> bytes:
        """What the token adds to the text."""
        return b"" if token in self._end_tokens else self.engine.token_bytes(token)

    def finish_reason(self, token: int, count: int) -> FinishReason | None:
        """Why a continuation ends with `token` as its `count`-th, stop strings aside."""
        if token in self._end_tokens:
            return "end"
        if token in self._stop_tokens:
            return "stop"
        if count == self.max_tokens:
            return "length"
        return "context" if count == self._room else None


def tokenize_prompt(engine: Engine, prompt: Prompt) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether it is a chat."""
    if isinstance(prompt, str):
        return engine.tokenize(prompt, special=True), False
    if isinstance(prompt, Mapping | bytes | bytearray) or not isinstance(prompt, Iterable):
        raise TypeError(
            "prompt must be a text, a list of token ids or a list of messages, "
            f"got {type(prompt).__name__}"
        )
    items = bounded_list(prompt, "prompt")
    if items and isinstance(items[0], Mapping):
        return engine.tokenize_chat(items), True
    return check_tokens(items, engine.vocab_size), False
