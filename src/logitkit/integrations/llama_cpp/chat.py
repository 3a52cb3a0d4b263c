"""The chats of an attached `Llama`. Its handler writes the prompt, and the messages stay text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from llama_cpp import Llama, llama_chat_format

from logitkit.decoding.stops import special_tokens_in, stop_strings, stop_tokens
from logitkit.engines.chat import Escaper
from logitkit.engines.llama_cpp.vocabulary import Vocabulary
from logitkit.integrations.llama_cpp.prompts import has_own_tokenizer
from logitkit.integrations.llama_cpp.schemas import SchemaGrammar, Schemas
from logitkit.integrations.openai_logprobs import TokenText, WithBytes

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

        schemas = Schemas(self._vocabulary, given)
        escaped = self._escape(escaper := Escaper(self._vocabulary), llama, given)
        if self._name not in _PLAIN_HANDLERS or (escaped == given and has_own_tokenizer(llama)):
            chat = _Chat(self._vocabulary, None, schemas, given["stop"], [], [])
        else:
            tools = escaped["tools"] or escaped["functions"] or []
            chat = _Chat(self._vocabulary, escaper, schemas, given["stop"], tools, [])
            given = escaped
        reply = self._handler(llama=_HandlersLlama(llama, chat), **given)
        return _for_each_choice(reply, chat.complete_choice)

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


class _Chat(NamedTuple):
    """One call of a handler."""

    vocabulary: Vocabulary
    escaper: Escaper | None
    schemas: Schemas
    stops: list[str]
    """The caller's, without those that the handler adds."""
    tools: list[Any]
    """The handler's copies."""
    finish_reasons: list[str]
    """Those of the handler's completions."""

    def note_choice(self, choice: dict[str, Any]) -> None:
        self.finish_reasons.extend(filter(None, [choice["finish_reason"]]))

    def complete_choice(self, choice: dict[str, Any]) -> None:
        # Handlers report a call even if `max_tokens` or `stop` cut its arguments short.
        if choice.get("finish_reason") == "tool_calls":
            if "length" in self.finish_reasons:
                choice["finish_reason"] = "length"
            elif self.schemas.forced and not self.schemas.forced.latest.is_finished:
                choice["finish_reason"] = "stop"
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            for each in (entry, *entry["top_logprobs"]):
                if isinstance(text := each["token"], TokenText):
                    each.update(token=str(text), bytes=list(text.piece))


class _HandlersLlama:
    """The `Llama` as one chat's handler sees it."""

    _llm: Llama
    _chat: _Chat

    def __init__(self, llm: Llama, chat: _Chat) -> None:
        vars(self).update(_llm=llm, _chat=chat)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._llm, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._llm)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        if not self._chat.escaper:
            return self._llm.tokenize(text, add_bos, special)
        # The prompt is written. The handler converts a schema next, and hangs on some.
        for tool in self._chat.tools:
            tool.get("function", tool)["parameters"] = {"type": "object"}
        return self._chat.escaper.tokenize(text.decode())

    def create_completion(self, prompt: str | list[int], *positional: Any, **given: Any) -> Any:
        chat = self._chat
        if (grammar := given.get("grammar")) and not isinstance(grammar, SchemaGrammar):
            given["grammar"] = grammar = chat.schemas.in_place_of(grammar, prompt)
        if isinstance(grammar, SchemaGrammar):
            given["stop"] = chat.stops  # A string in the JSON may spell the format's.
        if chat.escaper and isinstance(prompt, str):
            prompt = chat.escaper.tokenize(prompt)
        if isinstance(stop := given.get("stop"), list):
            given["stop"] = list(filter(self._can_match, stop))
        if isinstance(count := given.get("logprobs"), int):
            given["logprobs"] = WithBytes(count)
        completion = self._llm.create_completion(prompt, *positional, **given)
        return _for_each_choice(completion, chat.note_choice)

    __call__ = create_completion

    def _can_match(self, stop: str) -> bool:
        """The caller's stop strings were checked. A format adds such as `<end_of_turn>\\n`."""
        if not stop or has_own_tokenizer(self._llm):
            return bool(stop)
        return special_tokens_in(self._chat.vocabulary, stop).keys() <= {stop}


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
    if given["top_logprobs"] and not given["logprobs"]:
        raise ValueError("top_logprobs needs logprobs=True")


def _texts_in(value: Any) -> Iterator[str]:
    """The strings in nested lists and dicts, without the types of content parts between them."""
    if isinstance(value, Mapping):
        value = [each for key, each in value.items() if key != "type"]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_in(each)


def _for_each_choice(reply: Any, visit: Callable[[dict[str, Any]], None]) -> Any:
    """The same reply, or a stream of the same chunks."""
    if isinstance(reply, Iterator):
        return (_for_each_choice(chunk, visit) for chunk in reply)
    for choice in reply.get("choices", ()) if isinstance(reply, Mapping) else ():
        visit(choice)
    return reply
