"""The chats of an attached `Llama`. Its handler writes the prompt, and the messages stay text."""

from collections.abc import Iterator
from typing import Any

from llama_cpp import Llama, llama_chat_format

from logitkit.decoding.stops import special_tokens_in, stop_strings, stop_tokens
from logitkit.engines.chat import Escaper
from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.integrations.llama_cpp.logprobs import TokenText, WithBytes
from logitkit.integrations.llama_cpp.prompts import has_own_tokenizer

# These hand their whole prompt to the `Llama`. Others may tokenise it in ways of their own.
_PLAIN_HANDLERS = {
    "chat_formatter_to_chat_completion_handler.<locals>.chat_completion_handler",
    "chatml_function_calling",
}


class ChatHandler:
    """Wraps the handler that the `Llama` would call."""

    def __init__(self, llm: Llama, vocabulary: Vocabulary) -> None:
        self._handler, self._vocabulary = _handler_of(llm), vocabulary

    def __call__(self, *, llama: Llama, messages: list[Any], **given: Any) -> Any:
        _check(given)
        given["stop"] = stop_strings(given["stop"])
        own_tokenizer = has_own_tokenizer(llama)
        if not own_tokenizer:
            stop_tokens(self._vocabulary, given["stop"])
        if given["logprobs"] and given["top_logprobs"] is None:
            given["top_logprobs"] = 0  # Without a count, the handler ignores `logprobs`.

        escaper = Escaper(self._vocabulary)
        escaped = {"messages": escaper.escape_messages(messages)}
        escaped |= {name: _escape_tools(escaper, given[name]) for name in ("tools", "functions")}
        name = getattr(self._handler, "__qualname__", type(self._handler).__name__)
        if escaper.found_marker and name not in _PLAIN_HANDLERS:
            raise ValueError(
                f"a message spells {escaper.found_marker}, and the chat handler {name} would "
                "read that as the token: remove it from the message"
            )
        if name in _PLAIN_HANDLERS and (escaper.found_marker or not own_tokenizer):
            proxy = _HandlersLlama(llama, self._vocabulary, escaper)
            reply = self._handler(llama=proxy, **given | escaped)
        else:
            proxy = _HandlersLlama(llama, self._vocabulary, None)
            reply = self._handler(llama=proxy, messages=messages, **given)
        if not given["logprobs"]:
            return reply
        return _each_with_bytes(reply) if given["stream"] else _with_bytes(reply)


class _HandlersLlama:
    """The `Llama` as one chat's handler sees it."""

    _llm: Llama
    _vocabulary: Vocabulary
    _escaper: Escaper | None

    def __init__(self, llm: Llama, vocabulary: Vocabulary, escaper: Escaper | None) -> None:
        vars(self).update(_llm=llm, _vocabulary=vocabulary, _escaper=escaper)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._llm, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._llm)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        if self._escaper:
            return self._escaper.tokenize(text.decode())
        return self._llm.tokenize(text, add_bos, special)

    def create_completion(self, prompt: str | list[int], *positional: Any, **given: Any) -> Any:
        if self._escaper and isinstance(prompt, str):
            prompt = self._escaper.tokenize(prompt)
        if isinstance(stop := given.get("stop"), list):
            given["stop"] = list(filter(self._can_match, stop))
        if isinstance(count := given.get("logprobs"), int):
            given["logprobs"] = WithBytes(count)
        return self._llm.create_completion(prompt, *positional, **given)

    __call__ = create_completion

    def _can_match(self, stop: str) -> bool:
        """The caller's stop strings were checked. A format adds such as `<end_of_turn>\\n`."""
        if not stop or has_own_tokenizer(self._llm):
            return bool(stop)
        return special_tokens_in(self._vocabulary, stop).keys() <= {stop}


def _handler_of(llm: Llama) -> Any:
    name = llm.chat_format
    # The built-in copies of some templates drop the system message, or those of tools.
    if name == llama_chat_format.guess_chat_format_from_gguf_metadata(llm.metadata):
        name = "chat_template.default"
    return (
        llm.chat_handler
        or llm._chat_handlers.get(str(name))
        or llama_chat_format.get_chat_completion_handler(str(name))
    )


def _check(given: dict[str, Any]) -> None:
    """The handlers would drop one of each pair."""
    if given["top_logprobs"] and not given["logprobs"]:
        raise ValueError("top_logprobs needs logprobs=True")
    if (
        given["grammar"] is not None
        and (given["response_format"] or {}).get("type", "text") != "text"
    ):
        raise ValueError("give a grammar or a response_format, not both")


def _escape_tools(escaper: Escaper, tools: Any) -> Any:
    """Only their descriptions: the rest also becomes a grammar."""
    if isinstance(tools, list):
        return [_escape_tools(escaper, each) for each in tools]
    if not isinstance(tools, dict):
        return tools
    return {
        key: escaper.escape(value, "a tool's description")
        if key == "description" and isinstance(value, str)
        else _escape_tools(escaper, value)
        for key, value in tools.items()
    }


def _with_bytes(reply: Any) -> Any:
    for choice in reply["choices"]:
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            for each in (entry, *entry["top_logprobs"]):
                if isinstance(text := each["token"], TokenText):
                    each.update(token=str(text), bytes=list(text.piece))
    return reply


def _each_with_bytes(chunks: Iterator[Any]) -> Iterator[Any]:
    yield from map(_with_bytes, chunks)
