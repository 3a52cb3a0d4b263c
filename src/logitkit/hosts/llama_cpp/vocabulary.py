"""Between text and the tokens of a llama.cpp model."""

import ctypes

import llama_cpp

from logitkit.hosts.llama_cpp.native import Handle, native_call

_MAX_TEXT_BYTES = 2**30
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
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
        self._adds_bos = self.bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab)

    def tokenize(self, text: str, *, start: bool = False, special: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {type(text).__name__}")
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
        # Left to llama.cpp, a BOS in the text would be doubled, and some models would get an EOS.
        if start and self._adds_bos and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def tokenize_after_control(self, text: str) -> list[int]:
        return self.tokenize(text)

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        count = -64
        while count < 0:
            buffer = ctypes.create_string_buffer(-count)
            count = llama_cpp.llama_token_to_piece(
                self.pointer, token, buffer, len(buffer), 0, special
            )
        return buffer.raw[:count]

    def spelling(self, token: int) -> str:
        """How a text or a template writes a control token; empty for -1, which stands for none."""
        return self.token_bytes(token, special=True).decode(errors="replace") if token >= 0 else ""

    def controls_in(self, text: str) -> dict[str, int]:
        spelled = {
            self.spelling(token): token
            for token in set(self.tokenize(text, special=True))
            if self._attributes(token) & _CONTROL
        }
        return {
            spelling: token for spelling, token in spelled.items() if spelling and spelling in text
        }

    def swallows_space(self, token: int) -> tuple[bool, bool]:
        attributes = self._attributes(token)
        return (
            bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
            bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
        )

    def _attributes(self, token: int) -> int:
        return int(llama_cpp.llama_vocab_get_attr(self.pointer, token))
