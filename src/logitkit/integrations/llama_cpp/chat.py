"""The chats of an attached `Llama`. Its handler writes the prompt, and the messages stay text."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from llama_cpp import Llama, llama_chat_format
from llama_cpp.llama_grammar import LlamaGrammar

from logitkit.decoding.stops import special_tokens_in, stop_strings, stop_tokens
from logitkit.engines.chat import Escaper
from logitkit.engines.llama_cpp.grammar import gbnf_of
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
        self._name = getattr(self._handler, "__qualname__", type(self._handler).__name__)

    def __call__(self, *, llama: Llama, **given: Any) -> Any:
        _check(given)
        given["stop"] = stop_strings(given["stop"])
        if not has_own_tokenizer(llama):
            stop_tokens(self._vocabulary, given["stop"])
        if given["logprobs"] and given["top_logprobs"] is None:
            given["top_logprobs"] = 0  # Without a count, the handler ignores `logprobs`.

        escaped = self._escape(escaper := Escaper(self._vocabulary), llama, given)
        if self._name not in _PLAIN_HANDLERS or (escaped == given and has_own_tokenizer(llama)):
            reply = self._handler(llama=_HandlersLlama(llama, self._vocabulary, None), **given)
        else:
            reply = self._handler(llama=_HandlersLlama(llama, self._vocabulary, escaper), **escaped)
        if not given["logprobs"]:
            return reply
        return _each_with_bytes(reply) if given["stream"] else _with_bytes(reply)

    def _escape(self, escaper: Escaper, llm: Llama, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments with their markers escaped. A handler that cannot take those gets none."""
        escaped = given | {
            name: escaper.escape_markers(given[name], name) for name in ("tools", "functions")
        }

        def render(messages: list[Any]) -> str:
            if self._name not in _PLAIN_HANDLERS:
                return "".join(_texts_in(messages))
            try:
                self._handler(llama=_PromptCatcher(llm.verbose), **escaped | {"messages": messages})
            except _Caught as caught:
                return str(caught)
            raise AssertionError(f"{self._name} wrote no prompt")

        escaped["messages"] = escaper.escape_messages(given["messages"], render)
        if self._name not in _PLAIN_HANDLERS:
            for name in ("messages", "tools", "functions"):
                if list(_texts_in(escaped[name])) != list(_texts_in(given[name])):
                    raise ValueError(
                        f"{name} hold the text of a special token, and the chat handler "
                        f"{self._name} would read it as that token: remove it"
                    )
        return escaped


class _Caught(Exception):
    """Carries a prompt out of its handler."""


class _PromptCatcher(NamedTuple):
    """Stands in for a `Llama`, and ends the handler as soon as that has written its prompt."""

    verbose: bool

    def tokenize(self, text: bytes, **_: Any) -> NoReturn:
        raise _Caught(text.decode())

    def create_completion(self, prompt: str, **_: Any) -> NoReturn:
        raise _Caught(prompt)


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
        if self._escaper and (grammar := given.get("grammar")):  # It may come of a tool's schema.
            given["grammar"] = LlamaGrammar.from_string(self._escaper.unescape(gbnf_of(grammar)))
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
    messages = given["messages"]
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise TypeError(f"messages must be a list of dicts, got {messages!r:.60}")
    # The handlers would drop one of each pair.
    if given["top_logprobs"] and not given["logprobs"]:
        raise ValueError("top_logprobs needs logprobs=True")
    if (
        given["grammar"] is not None
        and (given["response_format"] or {}).get("type", "text") != "text"
    ):
        raise ValueError("give a grammar or a response_format, not both")


def _texts_in(value: Any) -> Iterator[str]:
    """The strings in nested lists and dicts, without the types of content parts between them."""
    if isinstance(value, Mapping):
        value = [each for key, each in value.items() if key != "type"]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_in(each)


def _with_bytes(reply: Any) -> Any:
    for choice in reply["choices"]:
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            for each in (entry, *entry["top_logprobs"]):
                if isinstance(text := each["token"], TokenText):
                    each.update(token=str(text), bytes=list(text.piece))
    return reply


def _each_with_bytes(chunks: Iterator[Any]) -> Iterator[Any]:
    yield from map(_with_bytes, chunks)
