"""A GGUF's chat template."""

from typing import Any

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from logitkit.hosts.llama_cpp.vocabulary import Vocabulary


class ChatTemplate:
    """It is compiled at first use, so that a broken one spoils only chats."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._formatter: Jinja2ChatFormatter | None = None

    def __call__(self, messages: list[Any]) -> str:
        self._formatter = self._formatter or Jinja2ChatFormatter(
            self._source,
            eos_token=self._vocabulary.spelling(self._vocabulary.eos),
            bos_token=self._vocabulary.spelling(self._vocabulary.bos),
        )
        return self._formatter(messages=messages).prompt
