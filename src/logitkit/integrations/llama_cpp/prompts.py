"""The prompt of an attached `Llama`'s completion, as tokens."""

from collections.abc import Sequence

from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.token_text import bytes_of, tokenize_mid_text


def tokenize(
    llm: Llama, vocabulary: Vocabulary, prompt: str | Sequence[int], suffix: str | None
) -> list[int]:
    if not isinstance(suffix, str | None):
        raise TypeError(f"suffix must be a str, got {type(suffix).__name__}")
    infill = None if suffix is None else vocabulary.fim_tokens
    if isinstance(prompt, str):
        vocabulary.check_encodable(prompt, "the prompt", special=True)
        tokens = llm.tokenize(prompt.encode(), add_bos=False, special=not infill) if prompt else []
    elif isinstance(prompt, bytes | bytearray):
        raise TypeError("prompt must be a str or a list of token ids, got bytes")
    else:
        tokens = _checked_ids(llm, list(prompt))
    if suffix is not None and infill:
        before, after, middle = infill
        parts = [before, *tokens], [after, *tokenize_mid_text(vocabulary, suffix, special=False)]
        first, second = parts[::-1] if llm.spm_infill else parts
        tokens = vocabulary.with_start([*first, *second, middle])
    elif isinstance(prompt, str):
        adds_eos = llm._model.add_eos_token() and vocabulary.eos >= 0
        tokens = vocabulary.with_start(tokens) + [vocabulary.eos] * adds_eos
    if not tokens:
        raise ValueError("the prompt is empty, and this model adds no token to start from")
    if len(tokens) >= (room := len(llm.input_ids)):
        # llama-cpp-python's own server knows this error by its words.
        raise ValueError(f"Requested tokens ({len(tokens)}) exceed context window of {room}")
    return tokens


def has_own_tokenizer(llm: Llama) -> bool:
    """Whether the caller has replaced the tokenizer, or the method that detokenizes."""
    modules = {
        each.__module__.partition(".")[0]
        for each in type(llm).__mro__
        if "detokenize" in vars(each)
    }
    overridden = "detokenize" in vars(llm) or not modules <= {"llama_cpp", "logitkit"}
    return overridden or type(llm.tokenizer_) is not LlamaTokenizer


def text_of(vocabulary: Vocabulary, tokens: Sequence[int]) -> str:
    # The places of an image hold whatever was in memory.
    known = (token for token in tokens if 0 <= token < vocabulary.vocab_size)
    return bytes_of(vocabulary, known).decode(errors="replace")


def _checked_ids(llm: Llama, prompt: list[int]) -> list[int]:
    """llama.cpp would blame its decoder, or wrap a large id around."""
    size = llm._n_vocab
    if prompt and not 0 <= min(prompt) <= max(prompt) < size:
        evaluated = llm.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), prompt)
        for token in prompt[evaluated:]:  # An image comes evaluated.
            if not 0 <= token < size:
                raise ValueError(
                    f"the prompt holds the id {token}, but the model has {size} tokens"
                )
    return prompt
