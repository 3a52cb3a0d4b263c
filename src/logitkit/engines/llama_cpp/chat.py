"""A GGUF's chat template."""

import functools
from typing import Any

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from logitkit.engines.llama_cpp.vocabulary import Vocabulary

# A template is compiled at first use, so that a broken one spoils only chats.
_formatter = functools.lru_cache(16)(Jinja2ChatFormatter)


class ChatTemplate:
    """See `logitkit.engines.chat.Template`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def source(self, tools: list[Any] | None) -> str:
        return (tools and self._vocabulary.tool_template) or self._vocabulary.chat_template

    def render(self, messages: list[Any], add_generation_prompt: bool, **variables: Any) -> str:
        vocabulary, source = self._vocabulary, self.source(variables.get("tools"))
        eos, bos = map(vocabulary.token_text, (vocabulary.eos, vocabulary.bos))
        formatter = _formatter(source, eos, bos, add_generation_prompt)
        return formatter(messages=messages, **variables).prompt
