"""The options of generation, and a prompt that brings its own."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Unpack

from logitkit.decoding.prompt import Prompt
from logitkit.decoding.reply import ReplyOptions
from logitkit.decoding.reply.format import CONSTRAINTS
from logitkit.decoding.speculation import Draft
from logitkit.decoding.stops import Stop
from logitkit.sampler.settings import SamplerOptions
from logitkit.sampler.verification import Rule

MAX_SAMPLES = 2**12


class GenerationOptions(SamplerOptions, ReplyOptions, total=False):
    """The keywords of `generate` and `stream` that each prompt may have for itself."""

    max_tokens: int | None
    stop: Stop
    seed: int | None
    max_support: int | None
    explain: int | None
    draft: Draft
    draft_rule: Rule
    draft_length: int | None


class Request:
    """A prompt with options of its own, which take the place of those of the call.

    It takes the options of `generate`, except `reuse_prompt` and `progress`.
    """

    __slots__ = ("options", "prompt")

    def __init__(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[GenerationOptions]
    ) -> None:
        self.prompt = prompt
        self.options: Mapping[str, Any] = MappingProxyType(
            {**options, **({} if n is None else {"n": n})}
        )

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r:.60}" for name, value in self.options.items())
        return f"Request({self.prompt!r:.60}{options})"


def with_defaults(
    prompt: Prompt | Request, defaults: Mapping[str, Any]
) -> tuple[Prompt, dict[str, Any]]:
    """The prompt and all its options. A request's constraint replaces any other kind too."""
    if not isinstance(prompt, Request):
        return prompt, dict(defaults)
    dropped = set(CONSTRAINTS if prompt.options.keys() & CONSTRAINTS else ())
    if prompt.options.get("draft", ...) is None:
        dropped |= {"draft_rule", "draft_length"}
    kept = {name: value for name, value in defaults.items() if name not in dropped}
    return prompt.prompt, {**kept, **prompt.options}
