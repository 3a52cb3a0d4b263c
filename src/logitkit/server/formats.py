"""The JSON of OpenAI's replies and of their chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from logitkit.decoding.reply.answer import describe_call
from logitkit.integrations.openai_logprobs import Report, TokenLogprobs, as_logprobs
from logitkit.server.choices import Update

Json = dict[str, Any]


class Format:
    def __init__(self, model: str, *, is_chat: bool, is_stream: bool) -> None:
        self._is_chat, self._is_stream = is_chat, is_stream
        chat = "chat.completion.chunk" if is_stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def reply(self, updates: Sequence[Update], usage: Json | None = None) -> Json:
        """A chunk, or the whole."""
        return self._head | {"choices": list(map(self._choice, updates)), "usage": usage}

    def _choice(self, update: Update) -> Json:
        choice: Json = {"index": update.index, "finish_reason": update.finish_reason}
        entries = update.logprobs
        if not self._is_chat:
            logprobs = None if entries is None else as_logprobs(entries, with_bytes=False)
            return choice | {"text": update.text, "logprobs": logprobs}
        content = [_entry(each, each.report) for each in entries or () if each.report]
        choice["logprobs"] = None if entries is None else {"content": content, "refusal": None}
        return choice | {"delta" if self._is_stream else "message": self._message(update)}

    def _message(self, update: Update) -> Json:
        message: Json = {} if update.index in self._begun else {"role": "assistant"}
        self._begun.add(update.index)
        calls = list(map(describe_call, update.tool_calls))
        if self._is_stream:
            calls = [{"index": index} | call for index, call in enumerate(calls)]
            reasoning = update.reasoning
            message |= {"content": update.text} if update.text or message else {}
        else:
            reasoning = update.reasoning.strip()
            message |= {"content": update.text or (None if calls else ""), "refusal": None}
        others = {"reasoning_content": reasoning, "tool_calls": calls}
        return message | {name: value for name, value in others.items() if value}


def usage_of(prompt_tokens: int, completion_tokens: int) -> Json:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"total_tokens": prompt_tokens + completion_tokens}


def _entry(entry: TokenLogprobs, report: Report) -> Json:
    top = [
        {
            "token": piece.decode(errors="replace"),
            "logprob": report.top[token],
            "bytes": list(piece),
        }
        for token, piece in entry.top_pieces.items()
    ]
    own = {"token": entry.text, "logprob": report.logprob, "bytes": list(entry.piece)}
    return own | {"top_logprobs": top}
