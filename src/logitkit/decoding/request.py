"""A prompt and the rules that end its continuations, checked against an engine."""

from collections.abc import Iterable, Mapping
from typing import Any

from logitkit.checks import check_integer, check_tokens
from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply import ReplyFormat
from logitkit.decoding.reply.answer import FinishReason
from logitkit.decoding.reply.tools import OPENING
from logitkit.decoding.stops import Stop, stop_strings, stop_tokens
from logitkit.engine import Engine


class PreparedRequest:
    """What all continuations of one prompt have in common."""

    def __init__(
        self,
        engine: Engine,
        prompt: Prompt,
        max_tokens: int | None,
        stop: Stop,
        end_tokens: Iterable[int] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are those of `ReplyOptions`."""
        self.engine = engine
        self._stop_strings = stop_strings(stop)
        self._stop_tokens = stop_tokens(engine, self._stop_strings)
        further = () if end_tokens is None else end_tokens
        self._end_tokens = engine.end_tokens.union(
            check_tokens(further, engine.vocab_size, "end_tokens")
        )
        self.reply = ReplyFormat(
            engine, prompt, options or {}, self._end_tokens, self._stop_strings
        )
        self.prompt = self.reply.prompt
        if not self.prompt:
            raise ValueError("the prompt is empty: the model needs a token to continue from")
        self._room = engine.context_length - len(self.prompt)
        if self._room < 1:
            raise ValueError(
                f"the prompt has {len(self.prompt)} tokens, which leaves no room in a context of "
                f"{engine.context_length}: shorten it, or load the model with a larger n_ctx"
            )
        self.max_tokens = None if max_tokens is None else check_integer("max_tokens", max_tokens, 0)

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

    def sampler_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's settings, with those that follow from the request."""
        result = {**settings, "end_tokens": self.stop_token_ids}
        if self.reply.bans_calls:
            banned = result.get("banned_sequences") or []
            result["banned_sequences"] = [
                *([banned] if isinstance(banned, str) else banned),
                OPENING,
            ]
        return result

    def finish_reason(self, token: int, count: int) -> FinishReason | None:
        """Why a continuation ends with `token` as its `count`-th, stop strings aside."""
        if token in self._end_tokens:
            return "end"
        if token in self._stop_tokens:
            return "stop"
        if count == self.max_tokens:
            return "length"
        return "context" if count == self._room else None
