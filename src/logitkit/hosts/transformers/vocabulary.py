"""Between text and the tokens of a transformers model."""

import json
import re
import secrets
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from logitkit.base_engine import lock_across_forks
from logitkit.hosts.chat import Template

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_switch_lock = lock_across_forks()  # Guards a backend's `encode_special_tokens`.


class Vocabulary:
    """It works on a copy: the caller's tokenizer keeps its padding, truncation and tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not isinstance(tokenizer, TokenizersBackend):
            raise ValueError(
                f"{type(tokenizer).__name__} is not backed by the tokenizers library, "
                "so the bytes of its tokens are unknown"
            )
        source = tokenizer.backend_tokenizer.to_str()
        self._backend = backend = Tokenizer.from_str(source)
        backend.no_padding()
        backend.no_truncation()
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._controls = {
            token: each.content for token, each in self._added.items() if each.special
        }
        self._unknown = tokenizer.unk_token_id
        self._spell = _speller(json.loads(source)["decoder"])
        self.size: int = max(backend.get_vocab().values()) + 1
        sample = backend.encode("a")
        pairs = zip(sample.ids, sample.special_tokens_mask, strict=True)
        self._start = [token for token, _ in takewhile(lambda pair: pair[1], pairs)]
        self._mark = secrets.token_hex(16)
        backend.add_tokens([AddedToken(self._mark, normalized=False)])

        def render(messages: list[Any]) -> str:
            return str(
                tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )

        self.chat_template: Template | None = render if tokenizer.chat_template else None

    def tokenize(self, text: str, *, start: bool = False, special: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {type(text).__name__}")
        text.encode()  # This names a lone surrogate; the library would not.
        with _switch_lock:
            self._backend.encode_special_tokens = not special
            tokens: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        if not special and not self._controls.keys().isdisjoint(tokens):
            tokens = [plain for token in tokens for plain in self._as_text(token)]
        if start and tokens[: len(self._start)] != self._start:
            return self._start + tokens
        return tokens

    def tokenize_after_control(self, text: str) -> list[int]:
        # Some tokenizers put a space before the first piece of a text, but not before later ones.
        return self.tokenize(self._mark + text)[1:]

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        if token in self._controls:
            return self._controls[token].encode() if special else b""
        piece = self._backend.id_to_token(token)
        return self._spell(piece, token in self._added) if piece else b""

    def controls_in(self, text: str) -> dict[str, int]:
        return {spelling: token for token, spelling in self._controls.items() if spelling in text}

    def swallows_space(self, token: int) -> tuple[bool, bool]:
        return self._added[token].lstrip, self._added[token].rstrip

    def _as_text(self, token: int) -> list[int]:
        """A unigram model finds control tokens among its ordinary pieces."""
        if token not in self._controls or token == self._unknown:
            return [token]
        model = self._backend.model
        return [each.id for letter in self._controls[token] for each in model.tokenize(letter)]


def _speller(decoder: dict[str, Any] | None) -> Callable[[str, bool], bytes]:
    """From a piece, and whether it was added to the vocabulary, to its bytes."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
        return lambda piece, added: (
            piece.encode()
            if added or not alphabet.keys() >= set(piece)
            else bytes(map(alphabet.__getitem__, piece))
        )

    spaces = {step["replacement"] for step in steps if step["type"] == "Metaspace"} | {
        step["pattern"].get("String") if step["content"] == " " else None
        for step in steps
        if step["type"] == "Replace"
    }
    if spaces != {"▁"} or kinds - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise ValueError(
            "the tokenizer is neither byte-level BPE nor in SentencePiece's style, so the bytes "
            f"of its tokens are unknown (its decoder: {', '.join(sorted(kinds)) or 'none'})"
        )

    def spell(piece: str, added: bool) -> bytes:
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    return spell
