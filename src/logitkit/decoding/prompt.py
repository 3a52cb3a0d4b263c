"""The three forms of a prompt: a text, token ids and chat messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from logitkit.checks import bounded_list, check_tokens
from logitkit.engine import ChatOptions, Engine, Message

Prompt = str | Sequence[int] | Sequence[Message]


def tokenize_prompt(
    engine: Engine, prompt: Prompt, **options: Unpack[ChatOptions]
) -> tuple[list[int], bool]:
    """The prompt's tokens, and whether it is a chat."""
    if isinstance(prompt, Mapping | bytes | bytearray) or not isinstance(prompt, Iterable):
        raise TypeError(
            "prompt must be a text, a list of token ids or a list of messages, "
            f"got {type(prompt).__name__}"
        )
    items = [] if isinstance(prompt, str) else bounded_list(prompt, "prompt")
    if items and isinstance(items[0], Mapping):
        return engine.tokenize_chat(items, **given_chat_options(options)), True
    refuse_chat_options(options)
    if isinstance(prompt, str):
        return engine.tokenize(prompt, special=True), False
    return check_tokens(items, engine.vocab_size), False


def given_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - ChatOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if value not in (None, False, [], {})}


def refuse_chat_options(options: Mapping[str, Any]) -> None:
    for name in given_chat_options(options):
        raise ValueError(f"{name} needs a list of messages, not a text or token ids")
