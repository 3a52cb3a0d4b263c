"""Between text and the tokens of a llama.cpp model."""

import ctypes

import llama_cpp

from logitkit.engines import vocabulary
from logitkit.engines.llama_cpp.native import Handle, native_call
from logitkit.engines.vocabulary import AddedToken

_MAX_TEXT_BYTES = 2**30
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class Vocabulary(vocabulary.Vocabulary):
    """Token ids are not checked here: llama.cpp aborts on one that does not exist."""

    def __init__(self, model: Handle) -> None:
        self._model = model
        self.pointer = vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        assert vocab is not None
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos: int = llama_cpp.llama_vocab_bos(vocab)
        self.eos: int = llama_cpp.llama_vocab_eos(vocab)
        self.end_tokens = frozenset(
            token for token in range(self.vocab_size) if llama_cpp.llama_vocab_is_eog(vocab, token)
        )
        fim = [
            getattr(llama_cpp, f"llama_vocab_fim_{part}")(vocab) for part in ("pre", "suf", "mid")
        ]
        self.fim_tokens: list[int] | None = fim if min(fim) >= 0 else None
        """Those before the prefix, the suffix and the middle of a text to fill in."""
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
        self.suppressed_tokens: frozenset[int] = frozenset(
            suppressed[: count.value] if count else ()
        )
        self.chat_template, self.tool_template = (
            (llama_cpp.llama_model_chat_template(model.pointer, name) or b"").decode(
                errors="replace"
            )
            for name in (None, b"tool_use")
        )
        is_sentencepiece = llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_SPM
        self._short_pieces = self._read_short_pieces() if is_sentencepiece else set()
        adds_bos = self.bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab)
        super().__init__(
            self._read_added(),
            [self.bos] if adds_bos else [],
            self.chat_template + self.tool_template,
        )

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        count = -64
        while count < 0:
            buffer = ctypes.create_string_buffer(-count)
            count = llama_cpp.llama_token_to_piece(
                self.pointer, token, buffer, len(buffer), 0, special
            )
        return buffer.raw[:count]

    def token_text(self, token: int) -> str:
        """How a text or a template writes a special token; empty for -1, which stands for none."""
        return self.token_bytes(token, special=True).decode(errors="replace") if token >= 0 else ""

    def _encode(self, text: str, *, special: bool) -> list[int]:
        data = text.encode()
        if len(data) > _MAX_TEXT_BYTES:
            raise ValueError(f"the text has {len(data)} bytes; at most {_MAX_TEXT_BYTES} are read")
        count = -(len(data) + 4)
        with native_call():
            while count < 0:  # Minus the room that it takes.
                buffer = (llama_cpp.llama_token * -count)()
                count = llama_cpp.llama_tokenize(
                    self.pointer, data, len(data), buffer, len(buffer), False, special
                )
        tokens: list[int] = buffer[:count]
        return tokens

    def _find_unencodable(self, characters: set[str]) -> set[str]:
        """llama.cpp's SentencePiece tokenizer aborts on a byte that has no token."""
        if not self._short_pieces:
            return super()._find_unencodable(characters)

        def has_tokens(data: bytes) -> bool:
            return data in self._short_pieces or all(
                b"<0x%02X>" % byte in self._short_pieces for byte in data
            )

        return {each for each in characters if not has_tokens(each.replace(" ", "▁").encode())}

    def _read_short_pieces(self) -> set[bytes]:
        texts = (llama_cpp.llama_vocab_get_text(self.pointer, i) for i in range(self.vocab_size))
        return {text or b"\0" for text in texts if len(text) <= len("<0x00>")}

    def _read_added(self) -> dict[str, AddedToken]:
        added = {}
        for token in range(self.vocab_size):
            flags = llama_cpp.llama_vocab_get_attr(self.pointer, token)
            if flags & _ADDED and (text := self.token_text(token)):
                added[text] = AddedToken(
                    token,
                    bool(flags & _SPECIAL),
                    bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                    bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        return added
