"""From strings to the token sequences that write them."""

import weakref
from collections.abc import Iterable

from logitkit.engine import Tokenizer, UnencodableError

_pieces: weakref.WeakKeyDictionary[Tokenizer, list[bytes]] = weakref.WeakKeyDictionary()
_breakers: weakref.WeakKeyDictionary[Tokenizer, dict[str, list[list[int]]]]
_breakers = weakref.WeakKeyDictionary()


def ban_sequences(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """The tokens of the text alone, and of the text after a space, as most words occur."""
    forms = [text] if text[0].isspace() else [text, f" {text}"]
    return [tokenize_mid_text(tokenizer, form, special=True) for form in forms]


def breaker_sequences(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """As llama.cpp reads a DRY breaker: each token that holds or starts it, and then its rest."""
    known = _breakers.setdefault(tokenizer, {})
    if text not in known:
        known[text] = _find_breaker(tokenizer, text)
    return known[text]


def pieces_of(tokenizer: Tokenizer) -> list[bytes]:
    """Each token's bytes."""
    if tokenizer not in _pieces:
        tokens = range(tokenizer.vocab_size)
        _pieces[tokenizer] = [tokenizer.token_bytes(token, special=True) for token in tokens]
    return _pieces[tokenizer]


def _find_breaker(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    pieces, whole = pieces_of(tokenizer), text.encode()
    found = [[token] for token, piece in enumerate(pieces) if whole in piece]
    longest = max(map(len, pieces))
    for split in range(1, min(len(text), longest + 1)):
        start, rest = (
            text[:split].encode(),
            tokenize_mid_text(tokenizer, text[split:], special=False),
        )
        found += [
            [token, *rest]
            for token, piece in enumerate(pieces)
            if piece.endswith(start) and whole not in piece
        ]
    # Its own tokens may split a character.
    own = tokenize_mid_text(tokenizer, text, special=False)
    return found if own in found else [*found, own]


def tokenize_mid_text(tokenizer: Tokenizer, text: str, *, special: bool) -> list[int]:
    """Its tokens in the middle of a text: at the start, SentencePiece adds a space."""
    tokens = tokenizer.tokenize(text, start=False, special=special)
    if bytes_of(tokenizer, tokens) == text.encode():
        return tokens
    lead = tokenizer.tokenize("\n", start=False)
    joined = tokenizer.tokenize(f"\n{text}", start=False, special=special)
    return joined[len(lead) :] if joined[: len(lead)] == lead else tokens


def puts_space_before_texts(tokenizer: Tokenizer) -> bool:
    """SentencePiece does, and a model trained with it starts its answers with that space."""
    try:
        tokens = tokenizer.tokenize("a", start=False)
    except UnencodableError:
        return False
    return b"".join(map(tokenizer.token_bytes, tokens)) == b" a"


def lone_token(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that is this whole text, special or not."""
    try:
        tokens = tokenize_mid_text(tokenizer, text, special=True)
    except UnencodableError:
        return None
    pieces = [tokenizer.token_bytes(token, special=True) for token in tokens]
    return tokens[0] if pieces == [text.encode()] else None


def bytes_of(tokenizer: Tokenizer, tokens: Iterable[int]) -> bytes:
    """What the tokens spell, the special ones included."""
    return b"".join(tokenizer.token_bytes(token, special=True) for token in tokens)


def text_of_prompt(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """A text that `tokenize(text, special=True)` turns into these tokens again, if there is one."""
    plain = bytes_of(tokenizer, tokens).decode(errors="replace")
    if tokenizer.tokenize(plain, special=True) == tokens:
        return plain
    # SentencePiece adds a space of its own at the start, and may do so after each special token.
    pieces = [tokenizer.token_bytes(token, special=True) for token in tokens]
    starts = [i + 1 for i, token in enumerate(tokens[:-1]) if not tokenizer.token_bytes(token)]
    for spaced in {0, *starts[:1]}, {0, *starts}:
        own = (each.removeprefix(b" ") if i in spaced else each for i, each in enumerate(pieces))
        text = b"".join(own).decode(errors="replace")
        if tokenizer.tokenize(text, special=True) == tokens:
            return text
    return plain
