"""The `stop` argument: strings before which a text ends."""

from collections.abc import Iterable
from typing import Any

from logitkit.checks import bounded_list
from logitkit.engine import Tokenizer, UnencodableError

Stop = str | Iterable[str] | None


def stop_strings(stop: Stop) -> list[str]:
    if stop is None:
        return []
    is_lone = isinstance(stop, str) or not isinstance(stop, Iterable)
    strings: list[Any] = [stop] if is_lone else bounded_list(stop, "stop")
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
        if not string:
            raise ValueError("a stop string must not be empty")
    return strings


def stop_tokens(tokenizer: Tokenizer, strings: Iterable[str]) -> set[int]:
    """The special tokens that these strings spell, which never show in the text."""
    tokens = set()
    for string in strings:
        for text, token in special_tokens_in(tokenizer, string).items():
            if text != string:
                raise ValueError(
                    f"stop {string!r} cannot match, because the special token {text} adds "
                    f"nothing to the text: stop at {text!r} alone"
                )
            tokens.add(token)
    return tokens


def special_tokens_in(tokenizer: Tokenizer, string: str) -> dict[str, int]:
    try:
        tokens = tokenizer.tokenize(string, start=False, special=True)
    except UnencodableError:
        return {}  # The model cannot write such a string, so it ends nothing.
    texts = {
        tokenizer.token_bytes(token, special=True).decode(errors="replace"): token
        for token in tokens
        if not tokenizer.token_bytes(token)
    }
    return {text: token for text, token in texts.items() if text and text in string}
