"""Between text and the tokens of a transformers model."""

import json
import re
import secrets
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from logitkit.base_engine import lock_across_forks
from logitkit.engines import vocabulary
from logitkit.engines.vocabulary import AddedToken

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Special tokens that llama.cpp shows in the text, since they separate the parts of an answer.
_SHOWN = {
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"),  # gpt-oss
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),  # Gemma 4
    *("<|tool_response>", "<tool_response|>"),
}
# Where one of these pairs ends a turn, `<|end|>` only ends a channel, and is shown too.
_ENDS_OF_TURN = ({"<|call|>", "<|return|>"}, {"<|calls|>", "<|flush|>"})
_switch_lock = lock_across_forks()  # Guards a backend's `encode_special_tokens`.


class ChatTemplate(NamedTuple):
    """See `logitkit.engines.chat.Template`."""

    tokenizer: PreTrainedTokenizerBase

    def source(self, tools: list[Any] | None) -> str:
        return self.tokenizer.get_chat_template(None, tools)

    def render(self, messages: list[Any], add_generation_prompt: bool, **variables: Any) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        )


class Vocabulary(vocabulary.Vocabulary):
    """It works on a copy: the caller's tokenizer keeps its padding, truncation and tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not isinstance(tokenizer, TokenizersBackend):
            raise ValueError(
                f"{type(tokenizer).__name__} is not backed by the tokenizers library, "
                "so the bytes of its tokens are unknown"
            )
        source = tokenizer.backend_tokenizer.to_str()
        self._backend = backend = tokenizers.Tokenizer.from_str(source)
        backend.no_padding()
        backend.no_truncation()
        spec = json.loads(source)
        self._decode_piece = _piece_decoder(spec["decoder"])
        self._unknown = _unknown_token(backend, spec["model"])
        self.vocab_size = max(backend.get_vocab().values()) + 1
        added = _read_added(backend)
        self._added_ids = {token.id for token in added.values()}
        self._special = {token.id: text for text, token in added.items() if token.special}
        sample = backend.encode("a")
        pairs = zip(sample.ids, sample.special_tokens_mask, strict=True)
        start = [token for token, _ in takewhile(lambda pair: pair[1], pairs)]
        super().__init__(added, start, str(tokenizer.chat_template))
        texts = self.markers.keys() - self.answer_tags
        self._never_in_text = {self.markers[text].id: text for text in texts}
        self._mark = secrets.token_hex(16)
        backend.add_tokens([tokenizers.AddedToken(self._mark, normalized=False)])
        self.chat_template = ChatTemplate(tokenizer) if tokenizer.chat_template else None

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        if token in self._special:
            return self._special[token].encode() if special else b""
        piece = self._backend.id_to_token(token)
        if not piece or (token == self._unknown and not special):
            return b""
        return self._decode_piece(piece, token in self._added_ids)

    def _encode(self, text: str, *, special: bool) -> list[int]:
        with _switch_lock:
            self._backend.encode_special_tokens = not special
            tokens: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        if special or self._never_in_text.keys().isdisjoint(tokens):
            return tokens
        return [plain for token in tokens for plain in self._as_text(token)]

    def _encode_after_marker(self, text: str) -> list[int]:
        # Some tokenizers put a space before the first piece of a text, but not before later ones.
        return self._encode(self._mark + text, special=False)[1:]

    def _as_text(self, token: int) -> list[int]:
        """A unigram model finds markers among its pieces, and a normaliser may produce one."""
        if token not in self._never_in_text or token == self._unknown:
            return [token]
        letters = self._never_in_text[token]
        return [each.id for letter in letters for each in self._backend.model.tokenize(letter)]


def _unknown_token(backend: tokenizers.Tokenizer, model: dict[str, Any]) -> int | None:
    token: int | None = model.get("unk_id")
    return backend.token_to_id(name) if (name := model.get("unk_token")) else token


def _read_added(backend: tokenizers.Tokenizer) -> dict[str, AddedToken]:
    added = backend.get_added_tokens_decoder()
    texts = {each.content for each in added.values()}
    shown = _SHOWN | ({"<|end|>"} if any(ends <= texts for ends in _ENDS_OF_TURN) else set())
    return {
        each.content: AddedToken(
            token, each.special and each.content not in shown, each.lstrip, each.rstrip
        )
        for token, each in added.items()
    }


def _piece_decoder(decoder: dict[str, Any] | None) -> Callable[[str, bool], bytes]:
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
