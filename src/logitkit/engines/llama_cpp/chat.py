"""A GGUF's chat template."""

from typing import Any

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from logitkit.engines.llama_cpp.vocabulary import Vocabulary


class ChatTemplate:
    """It is compiled at first use, so that a broken one spoils only chats."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._formatter: Jinja2ChatFormatter | None = None

    def __call__(self, messages: list[Any]) -> str:
        self._formatter = self._formatter or Jinja2ChatFormatter(
            self._vocabulary.chat_template,
            eos_token=self._vocabulary.token_text(self._vocabulary.eos),
            bos_token=self._vocabulary.token_text(self._vocabulary.bos),
        )
        return self._formatter(messages=messages).prompt
